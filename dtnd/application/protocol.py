"""Framing on the application socket: two 32-bit lengths, a msgpack map of fields, and raw data."""

import asyncio
import mmap
import socket
import struct
from typing import Any, cast

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike
from dtnd.wire.ids import SEQUENCE_MASK
from dtnd.wire.packing import pack, unpack

VERSION = 2
MAX_PAYLOAD_BYTES = 2_000_000_000
"""The maximum payload of an unfragmented bundle."""
MAX_TOTAL_BYTES = SEQUENCE_MASK
"""The maximum payload of a bundle stored as fragments."""
LARGE_PAYLOAD_BYTES = 4 << 20
"""A larger payload is submitted in several frames."""
MAX_BUNDLES_PER_FRAME = 16_384
"""The maximum number of bundles in one frame."""
MAX_QUEUED_BYTES = 10 << 20
"""The node stops reading a connection whose unanswered `send` frames exceed this size."""
_MAX_FIELD_BYTES = 16 << 20
_HEADER = struct.Struct(">II")


class FrameProtocol(asyncio.BufferedProtocol):
    """One end of a framed connection. A frame larger than the read buffer gets a dedicated buffer."""

    def __init__(self, max_data_bytes: int) -> None:
        self._max_data_bytes = max_data_bytes
        self._buffer = self._shared_buffer = memoryview(bytearray(1 << 14))
        """`_buffer` is the shared buffer, or a dedicated one of exactly the size of the frame being read."""
        self._filled_bytes = 0

    def on_frame_received(self, fields: dict[str, Any], data: memoryview) -> None:
        raise NotImplementedError

    def on_invalid_frame(self, error: DecodeError) -> None:
        """Handle an invalid frame by closing the connection."""
        self.transport.close()

    def _should_dispatch(self) -> bool:
        """Return whether to dispatch further frames."""
        return not self.transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)

    def write_frame(self, fields: dict[str, Any], data: BytesLike = b"") -> None:
        """Send one frame, unless the connection is closing. Large `data` is not copied."""
        if self.transport.is_closing():
            return
        packed_fields = pack(fields)
        header_and_fields = _HEADER.pack(len(packed_fields), len(data)) + packed_fields
        if len(data) < 1 << 14:
            self.transport.write(header_and_fields + data)
        else:
            self.transport.write(header_and_fields)
            self.transport.write(memoryview(data))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled_bytes :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled_bytes += nbytes
        try:
            if self._buffer is self._shared_buffer:
                self._parse_frames()
            elif self._filled_bytes == len(self._buffer):
                frame, self._buffer, self._filled_bytes = self._buffer, self._shared_buffer, 0
                self._dispatch_frame(frame)
        except DecodeError as error:
            self._buffer, self._filled_bytes = self._shared_buffer, 0
            self.on_invalid_frame(error)

    def _parse_frames(self) -> None:
        """Dispatch each complete frame in the shared buffer, and keep the incomplete remainder."""
        buffer, offset = self._buffer, 0
        try:
            while self._filled_bytes - offset >= _HEADER.size and self._should_dispatch():
                field_bytes, data_bytes = _HEADER.unpack_from(buffer, offset)
                if field_bytes > _MAX_FIELD_BYTES or data_bytes > self._max_data_bytes:
                    raise DecodeError(
                        f"frame has {field_bytes} bytes of fields and {data_bytes} of data; "
                        f"a frame may have at most {_MAX_FIELD_BYTES} and {self._max_data_bytes}"
                    )
                size = _HEADER.size + field_bytes + data_bytes
                if size > len(buffer):
                    self._buffer = _allocate_buffer(size)
                    break
                if self._filled_bytes - offset < size:
                    break
                offset += size
                self._dispatch_frame(memoryview(bytes(buffer[offset - size : offset])))
        finally:  # No frame is dispatched twice, even if its handler raises.
            self._buffer[: self._filled_bytes - offset] = buffer[offset : self._filled_bytes]
            self._filled_bytes -= offset

    def _dispatch_frame(self, frame: memoryview) -> None:
        data_offset = _HEADER.size + _HEADER.unpack_from(frame)[0]
        fields = unpack(frame[_HEADER.size : data_offset])
        if not isinstance(fields, dict):
            raise DecodeError(f"a frame's fields must be a map, not {type(fields).__name__}")
        self.on_frame_received(fields, frame[data_offset:])


def _allocate_buffer(size: int) -> memoryview:
    """Return a buffer of `size` bytes. A large one is mapped, so it uses memory only as data arrives."""
    return memoryview(bytearray(size) if size < 8 << 20 else mmap.mmap(-1, size))


def check_payload_size(size: int, capacity: int, is_unfragmented: bool = True) -> str:
    """Return why a payload of `size` bytes cannot be sent, or an empty string if it can.

    `capacity` is the source node's buffer capacity. `is_unfragmented` selects the single-bundle limit.
    """
    if size > (max_bytes := MAX_PAYLOAD_BYTES if is_unfragmented else MAX_TOTAL_BYTES):
        subject = "an unfragmented bundle" if is_unfragmented else "a bundle"
        return f"{size} bytes are more than the {max_bytes} that {subject} may carry; split the data"
    if size > capacity:
        return f"{size} bytes are more than the node's buffer of {capacity}; raise 'buffer' in the scenario"
    return ""
