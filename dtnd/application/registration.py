"""A registration (RFC 9171, section 3.1): delivers one service's bundles to one application."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from dtnd.agent.bundle import Bundle
from dtnd.agent.inbox import ReassemblyState
from dtnd.application.protocol import MAX_BUNDLES_PER_FRAME
from dtnd.application.services import NodeServices
from dtnd.errors import DecodeError
from dtnd.processing.delivery import read_deliverable_bundles
from dtnd.wire import BytesLike

_FRAME_BYTES = 1 << 20
_MAX_UNACKNOWLEDGED_BYTES = 8 << 20
_MAX_UNACKNOWLEDGED_BUNDLES = 4 * MAX_BUNDLES_PER_FRAME
_MAX_CHUNKS_PER_POLL = 4
_PROGRESS_INTERVAL_S = 0.2
_MAX_SCANNED_REASSEMBLIES = 64


class Registration:
    """One application's subscription to one service.

    The application acknowledges bundles in the order of delivery. Until then they stay in the store.
    """

    def __init__(self, node: NodeServices, service: int, write_frame: Callable[..., None]) -> None:
        self._node, self._service, self._write_frame = node, service, write_frame
        self.requested_count: float = 0
        """How many more bundles the application has asked for."""
        self._unacknowledged: deque[Bundle] = deque()
        """A reassembled bundle that is being streamed is the last."""
        self._unacknowledged_bytes = self._reassembled_count = 0
        self._stream: Iterator[BytesLike] | None = None
        self._stream_remaining_bytes = 0
        self._progress_time, self._progress_bytes = 0.0, 0
        node.agent.inbox.receiver_counts[service] += 1

    def close(self) -> None:
        """Requeue the unacknowledged bundles for the next receiver."""
        inbox = self._node.agent.inbox
        inbox.requeue_bundles(self._service, list(self._unacknowledged))
        inbox.receiver_counts -= Counter([self._service])

    def on_node_restarted(self, node: NodeServices) -> None:
        """Continue with `node`, which has new records of the same bundles."""
        if self._stream:
            self._abort_stream()
        self._node, inbox = node, node.agent.inbox
        inbox.receiver_counts[self._service] += 1
        waiting = {bundle.id: bundle for bundle in inbox.pop_all(self._service)}
        self._unacknowledged = deque(
            waiting.pop(old.id, Bundle(old.id, old.size, old.expires, old.flow))
            for old in self._unacknowledged
        )
        self._reassembled_count = sum(isinstance(bundle, ReassemblyState) for bundle in self._unacknowledged)
        inbox.requeue_bundles(self._service, list(waiting.values()))

    def acknowledge_bundles(self, count: int, now: float) -> None:
        """Count the oldest `count` unacknowledged bundles as delivered, which removes them."""
        if count > (max_count := len(self._unacknowledged) - bool(self._stream)):
            raise DecodeError(f"acknowledged {count} bundles, but only {max_count} are unacknowledged")
        bundles = [self._unacknowledged.popleft() for _ in range(count)]
        self._unacknowledged_bytes -= sum([bundle.size for bundle in bundles])
        for bundle in (
            [b for b in bundles if isinstance(b, ReassemblyState)] if self._reassembled_count else ()
        ):
            self._reassembled_count -= 1
            bundles += bundle.fragments
        self._node.agent.retention.remove_delivered(bundles, now)

    def deliver_bundles(self, is_writable: Callable[[], bool]) -> None:
        """Write waiting bundles to the application while `is_writable()` and the limits allow."""
        node, service, chunk_count = self._node, self._service, 0
        while is_writable():
            if self._stream:
                if (chunk_count := chunk_count + 1) > _MAX_CHUNKS_PER_POLL:
                    node.scheduler.schedule_poll()
                    return
                self._write_next_chunk(self._stream)
                continue
            free_slots = _MAX_UNACKNOWLEDGED_BUNDLES - len(self._unacknowledged)
            max_count = min(self.requested_count, MAX_BUNDLES_PER_FRAME, free_slots)
            if self._unacknowledged_bytes >= _MAX_UNACKNOWLEDGED_BYTES or max_count <= 0:
                return
            encoded = read_deliverable_bundles(node.agent.inbox, node.store, service, _FRAME_BYTES, max_count)
            if encoded.bundles:
                sizes = self._add_unacknowledged(encoded.bundles)
                fields = {"op": "bundles", "service": service, "runs": node.decoder.list_public_ids(encoded)}
                self._write_frame(fields | {"starts": encoded.payload_starts, "sizes": sizes}, encoded.data)
            elif reassembled := node.agent.inbox.pop_reassembled(service):
                self._begin_stream(reassembled)
            else:
                self._report_progress()
                return

    def _add_unacknowledged(self, bundles: list[Bundle]) -> list[int]:
        """Mark `bundles` as unacknowledged, count them against `requested_count`, and return their sizes."""
        sizes = [bundle.size for bundle in bundles]
        self.requested_count -= len(bundles)
        self._unacknowledged += bundles
        self._unacknowledged_bytes += sum(sizes)
        return sizes

    def _begin_stream(self, bundle: ReassemblyState) -> None:
        """Write the `begin` frame of the reassembled `bundle`, and start reading its payload in chunks."""
        if primary := self._node.reassembler.read_primary_block(bundle):
            self._add_unacknowledged([bundle])
            self._reassembled_count += 1
            self._stream = self._node.reassembler.read_payload_chunks(bundle)
            self._stream_remaining_bytes = bundle.size
            public_id = str(primary.source), primary.creation_time, primary.sequence
            self._write_frame(
                {"op": "begin", "service": self._service, "stamp": public_id, "size": bundle.size}
            )

    def _write_next_chunk(self, stream: Iterator[BytesLike]) -> None:
        """Write the next chunk of `stream`, or abort the stream if the bundle has lost a fragment."""
        if (chunk := next(stream, None)) is None:
            self._abort_stream()
            return
        self._write_frame({"op": "piece", "service": self._service}, chunk)
        self._stream_remaining_bytes -= len(chunk)
        if not self._stream_remaining_bytes:
            self._stream = None

    def _abort_stream(self) -> None:
        """Tell the application to discard the chunks that it has of the bundle being streamed."""
        self._stream = None
        self.requested_count += 1
        self._reassembled_count -= 1
        self._unacknowledged_bytes -= self._unacknowledged.pop().size
        self._write_frame({"op": "void", "service": self._service})

    def _report_progress(self) -> None:
        """Write an `arriving` frame for the largest bundle of which fragments are still missing."""
        reassemblies, now = self._node.agent.inbox.reassemblies, time.monotonic()
        if not reassemblies or now < self._progress_time + _PROGRESS_INTERVAL_S:
            return
        scanned = islice(reassemblies.values(), _MAX_SCANNED_REASSEMBLIES)
        incomplete = (
            state for state in scanned if state.flow.service == self._service and not state.is_complete
        )
        if bundle := max(incomplete, key=attrgetter("size"), default=None):
            if (stored_bytes := min(bundle.stored_bytes, bundle.size)) != self._progress_bytes:
                fields = {"service": self._service, "done": stored_bytes, "size": bundle.size}
                self._write_frame({"op": "arriving"} | fields)
            self._progress_time, self._progress_bytes = now, stored_bytes
