"""Groups an application's payloads into frames."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dtnd.application import protocol
from dtnd.wire import BytesLike

_FRAME_BYTES = 1 << 20


class StreamedPayload(NamedTuple):
    """A payload of `size` bytes that is read as it is sent. `read(n)` returns its next `n` bytes."""

    size: int
    read: Callable[[int], BytesLike]


def group_payloads(
    payloads: Iterable[BytesLike | StreamedPayload],
) -> Iterator[tuple[list[BytesLike], list[int]] | StreamedPayload]:
    """Yield the small payloads of each frame with their sizes, and each large one as a `StreamedPayload`."""
    group: list[BytesLike] = []
    sizes: list[int] = []
    free_bytes, max_small_bytes = _FRAME_BYTES, protocol.LARGE_PAYLOAD_BYTES
    for payload in payloads:
        if type(payload) is bytes:
            size = len(payload)
        elif isinstance(payload, StreamedPayload) and payload.size > max_small_bytes:
            size = payload.size
        else:
            payload = memoryview(
                payload.read(payload.size) if isinstance(payload, StreamedPayload) else payload
            ).cast("B")
            size = len(payload)
        # Count 80 bytes for each bundle's blocks, so that a frame fits in one link block and has at most
        # `protocol.MAX_BUNDLES_PER_FRAME` payloads.
        free_bytes -= size + 80
        if free_bytes < 0:
            if group:
                yield group, sizes
            group, sizes, free_bytes = [], [], _FRAME_BYTES - size - 80
        if size > max_small_bytes:
            yield payload if isinstance(payload, StreamedPayload) else _wrap_buffer(memoryview(payload))
            free_bytes = _FRAME_BYTES
        else:
            group.append(payload)  # type: ignore[arg-type]
            sizes.append(size)
    if group:
        yield group, sizes


def _wrap_buffer(data: memoryview) -> StreamedPayload:
    """Wrap `data`, so that it is sent in slices without being copied."""
    offset = 0

    def read(size: int) -> memoryview:
        nonlocal offset
        offset += size
        return data[offset - size : offset]

    return StreamedPayload(len(data), read)
