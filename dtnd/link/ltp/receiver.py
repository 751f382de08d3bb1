"""The LTP receiver (RFC 5326, section 6). No report claims a complete block before that is committed."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple, TypeVar
from zlib import crc32

from dtnd.errors import DecodeError
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.retransmission import MAX_ATTEMPTS, compute_response_deadline
from dtnd.wire import BytesLike, ltp
from dtnd.wire.ids import RangeSet

K = TypeVar("K")
V = TypeVar("V")

MAX_IMPORT_SESSIONS = 50_000
"""Per link, the limit of incomplete blocks, and of complete blocks whose report is unacknowledged."""
MAX_PENDING_REPORTS = 10_000
_MAX_CLOSED_SESSIONS = 1024
_MAX_CLAIMS_PER_REPORT = 100
_CHUNK_OVERHEAD_BYTES = 200
"""The memory that a stored chunk needs in addition to its data."""
_ALL_BUNDLES = 0, 1 << 62

BlockSink = Callable[[int, bytes, float], None]
"""Receives a session number, its block and the time. Calls `Receiver.acknowledge_block` after the commit."""


class ImportSession:
    """The reception state of one incomplete block."""

    __slots__ = (
        *("checkpoint_serial", "chunks", "digest", "has_reported", "last_segment_time", "length"),
        *("memory_bytes", "received", "start_time"),
    )

    def __init__(self, now: float) -> None:
        self.start_time = self.last_segment_time = now
        self.chunks: dict[int, bytes] = {}
        """The received data by offset. Chunks may overlap."""
        self.received = RangeSet()
        self.memory_bytes = self.checkpoint_serial = 0
        self.length: int | None = None
        """None until the segment that ends the red part arrives."""
        self.digest = b""
        """Set only by the authentication extension."""
        self.has_reported = False

    def assemble_block(self) -> bytes:
        parts, end = [], 0
        for offset, chunk in sorted(self.chunks.items()):
            parts.append(chunk[end - offset :])
            end = max(end, offset + len(chunk))
        return b"".join(parts)


class _CompleteBlock(NamedTuple):
    length: int
    checkpoint_serial: int
    start_time: float
    declined: tuple[int, ...] | None = None
    """The range boundaries of the declined bundles' indices. None until the block is committed."""


def insert_bounded(
    table: OrderedDict[K, V], key: K, value: V, max_size: int = 2 * MAX_IMPORT_SESSIONS
) -> None:
    """Set `table[key]`, and evict the oldest entry if that exceeds `max_size`."""
    table[key] = value
    if len(table) > max_size:
        table.popitem(last=False)


class Receiver:
    """Runs the import sessions of one link."""

    def __init__(self, link: LtpLinkState, sink: BlockSink, max_block_bytes: int, random: Random) -> None:
        """Incomplete blocks may occupy twice `max_block_bytes` in total, within the link's memory budget."""
        self._link, self._sink = link, sink
        self._max_block_bytes = min(max_block_bytes, link.budget.max_bytes / 2)
        link.budget.consumers.append(self)
        self._sessions: OrderedDict[int, ImportSession] = OrderedDict()
        self._complete: OrderedDict[int, _CompleteBlock] = OrderedDict()
        self._closed: OrderedDict[int, _CompleteBlock] = OrderedDict()
        """The latest acknowledged sessions, kept to detect segments that the network has duplicated."""
        self.memory_bytes = 0
        self._report_serial = random.randrange(1, 1 << 31)
        self._bounds_by_report: OrderedDict[tuple[int, int], int] = OrderedDict()
        """By session and the report serial that a checkpoint cites: the lower bound of the next report."""
        self._bounds_by_checkpoint: OrderedDict[tuple[int, ...], int] = OrderedDict()
        """The same bound for each checkpoint received, by session, serial, offset and the CRC of its data."""
        self._report_scope = 0, 0

    def on_data(self, segment: ltp.Segment, data: bytes, now: float) -> None:
        """Process a data segment, and compute a checkpoint's report scope (section 6.11).

        `data` is the payload of `segment`, or of a burst that begins with it. Raise DecodeError for green
        data and for data beyond the block's length or the size limit.
        """
        number, (_, offset, _, *serials) = segment.session, segment.fields
        session = self._sessions.get(number)
        # ION numbers its sessions from 1 after each restart, so a known number may belong to a new block.
        if session and (chunk := session.chunks.get(offset)) and chunk[: len(data)] != data[: len(chunk)]:
            self.discard_session(number)
        if serials:
            checkpoint_serial, report_serial = serials
            key, report_key = (number, checkpoint_serial, offset, crc32(data)), (number, report_serial)
            upper = offset + len(data)
            if key not in self._bounds_by_checkpoint:
                if not report_serial:
                    self._discard_complete_block(number)
                    if not (number in self._sessions and self._sessions[number].has_reported):
                        self._bounds_by_report.pop(report_key, None)
                elif report_key not in self._bounds_by_report:
                    # The cited report was sent before this engine restarted.
                    self._cancel_session(number, ltp.SYSTEM_CANCELLED)
                    return
                insert_bounded(self._bounds_by_checkpoint, key, self._bounds_by_report.get(report_key, 0))
                if not report_serial:
                    insert_bounded(self._bounds_by_report, report_key, upper)
            lower = self._bounds_by_checkpoint[key]
            self._report_scope = lower if lower < upper else 0, upper
        self._receive_data(segment, data, now)

    def _receive_data(self, segment: ltp.Segment, data: bytes, now: float) -> None:
        """Add `data` to its session, then deliver the block if it is complete, or report on a checkpoint."""
        number, (client_service, offset, _, *serials) = segment.session, segment.fields
        if segment.type >= ltp.GREEN:
            raise DecodeError(f"segment type {segment.type} is green data, which is not supported")
        if client_service != ltp.BUNDLE_PROTOCOL:
            if serials:
                self._cancel_session(number, ltp.UNREACHABLE)
            return
        if block := self._complete.get(number) or self._closed.get(number):
            # A restarted sender may reuse a session number, but is unlikely to reuse its checkpoint serials.
            if not serials or abs(serials[0] - block.checkpoint_serial) < 1 << 12:
                if serials and block.declined is not None:
                    self._send_final_response(number, block._replace(checkpoint_serial=serials[0]))
                return
            self._discard_complete_block(number)
        session = self._sessions.get(number) or self._start_session(number, now)
        self._sessions.move_to_end(number)
        session.last_segment_time = now
        end = offset + len(data)
        if serials and serials[1] and not session.has_reported:
            # The cited report was sent before this engine restarted.
            self._cancel_session(number, ltp.SYSTEM_CANCELLED)
            return
        boundaries, is_end_of_block = session.received.boundaries, serials and segment.type != ltp.CHECKPOINT
        if end > (limit := self._max_block_bytes if session.length is None else session.length):
            self._decline_bundles(number, ltp.SYSTEM_CANCELLED, _ALL_BUNDLES)
            raise DecodeError(
                f"data ends at offset {end}, beyond the block's end mark or size limit of {limit:.0f}"
            )
        if is_end_of_block and boundaries and end < boundaries[-1]:
            # A report would claim all of a block that can never be complete.
            self._cancel_session(number, ltp.SYSTEM_CANCELLED)
            raise DecodeError(
                f"the block's end mark is at offset {end}, but its data extends to {boundaries[-1]}"
            )
        # Packet loss leaves at most one gap per two datagrams. More gaps would make each insertion slow.
        if (
            len(boundaries) > 2048 + session.memory_bytes // 512
            and offset
            and offset - 1 not in session.received
        ):
            data = b""
        if data and RangeSet([offset, end]) - session.received:
            session.chunks[offset] = data
            session.received.add(offset, end)
            session.memory_bytes += len(data) + _CHUNK_OVERHEAD_BYTES
            self.memory_bytes += len(data) + _CHUNK_OVERHEAD_BYTES
            self._link.budget.used_bytes += len(data) + _CHUNK_OVERHEAD_BYTES
        if serials:
            self._record_checkpoint(session, segment)
            if is_end_of_block and session.length is None:
                session.length = end
        if session.received.boundaries == [0, session.length]:
            self.discard_session(number)
            self._deliver_block(number, session, session.assemble_block(), now)
        elif serials:
            session.has_reported = True
            self._send_reports(number, session, session.length or end)
        while self.memory_bytes > 2 * self._max_block_bytes or len(self._sessions) > MAX_IMPORT_SESSIONS:
            self.evict_block()
        self._link.budget.enforce_limit()

    def _record_checkpoint(self, session: ImportSession, checkpoint: ltp.Segment) -> None:
        session.checkpoint_serial = checkpoint.fields[3]

    def _start_session(self, number: int, now: float) -> ImportSession:
        """Discard stale sessions and return a new one."""
        while self._sessions and self._is_stale(next(iter(self._sessions.values())), now):
            self.discard_session(next(iter(self._sessions)))
        session = self._sessions[number] = ImportSession(now)
        return session

    def _is_stale(self, session: ImportSession, now: float) -> bool:
        """Return whether the plan allowed twice the attempt limit in round trips since the last segment."""
        link, time = self._link, session.last_segment_time + 200 * self._link.margin
        for _ in range(2 * MAX_ATTEMPTS):
            if time >= now:
                return False
            if link.outbound and (window := link.outbound.get_next_window(time)):
                time = compute_response_deadline(max(time, window.start), window, link.inbound, link.margin)
        return time < now

    def _deliver_block(self, number: int, session: ImportSession, block: bytes, now: float) -> None:
        record = _CompleteBlock(len(block), session.checkpoint_serial, session.start_time)
        insert_bounded(self._complete, number, record, MAX_IMPORT_SESSIONS)
        self._sink(number, block, now)

    def get_start_time(self, number: int) -> float:
        """Return the arrival time of the first segment of the block that the sink has just received."""
        return self._complete[number].start_time

    # Reports

    def acknowledge_block(self, number: int, declined: RangeSet) -> None:
        """Report the block of session `number` as committed, except the bundles at indices `declined`."""
        if block := self._complete.get(number):
            self._complete[number] = block = block._replace(declined=tuple(declined.boundaries))
            self._send_final_response(number, block)

    def _send_final_response(self, number: int, block: _CompleteBlock) -> None:
        if block.declined:
            self._decline_bundles(number, ltp.USER_CANCELLED, block.declined)
        else:
            self._queue_report(number, block.checkpoint_serial, 0, block.length, [0, block.length])

    def _send_reports(self, number: int, session: ImportSession, known_length: int) -> None:
        """Queue the reports for a checkpoint of an incomplete block.

        They cover only the scope of section 6.11, not all `known_length` bytes: a wider scope would make the
        sender retransmit data that is still in flight.
        """
        if len(self._link.control_queue) > MAX_PENDING_REPORTS:
            return
        lower, upper = self._report_scope
        boundaries = session.received.intersect_range(lower, upper).boundaries if upper else []
        for index in range(0, len(boundaries), 2 * _MAX_CLAIMS_PER_REPORT):
            claimed = boundaries[index : index + 2 * _MAX_CLAIMS_PER_REPORT]
            self._queue_report(number, session.checkpoint_serial, lower, claimed[-1], claimed)
            insert_bounded(self._bounds_by_report, (number, self._report_serial), lower)
            lower = claimed[-1]

    def _queue_report(
        self, number: int, checkpoint_serial: int, lower: int, upper: int, claimed: list[int]
    ) -> None:
        """Queue a report segment. `claimed` holds the boundaries of the received ranges, as block offsets."""
        if self._link.is_acknowledged:
            self._report_serial = self._report_serial % ((1 << 32) - 1) + 1
            claims = [
                value
                for start, end in RangeSet(claimed).iterate_ranges()
                for value in (start - lower, end - start)
            ]
            fields = self._report_serial, checkpoint_serial, upper, lower, len(claimed) // 2, *claims
            self._link.control_queue.append(
                ltp.Segment(ltp.REPORT, self._link.peer_engine_id, number, fields)
            )

    def on_acknowledgement(self, number: int) -> None:
        """Close session `number` on a report or cancel acknowledgement, if its block is committed."""
        block = self._complete.get(number)
        if block and block.declined is not None:
            insert_bounded(self._closed, number, self._complete.pop(number), _MAX_CLOSED_SESSIONS)

    def on_retransmission_limit(self, number: int) -> None:
        """Cancel session `number`, if its block is incomplete, because a report was never acknowledged."""
        if number in self._sessions:
            self._cancel_session(number, ltp.RETRANSMISSION_LIMIT)

    # Closing and cancellation

    def has_session(self, number: int) -> bool:
        return number in self._sessions or number in self._complete or number in self._closed

    def evict_block(self) -> None:
        """Cancel the least recently active incomplete session, to free its memory."""
        self._cancel_session(next(iter(self._sessions)), ltp.SYSTEM_CANCELLED)

    def _decline_bundles(self, number: int, reason: int, boundaries: Sequence[int]) -> None:
        """Cancel the session. RFC 5326 cannot identify declined bundles, so the sender keeps them all."""
        self._cancel_session(number, ltp.SYSTEM_CANCELLED)

    def _cancel_session(self, number: int, reason: int, headers: dict[int, BytesLike] | None = None) -> None:
        self.discard_session(number)
        self._link.control_queue.append(
            ltp.Segment(
                ltp.CANCEL_FROM_RECEIVER,
                self._link.peer_engine_id,
                number,
                (),
                bytes([reason]),
                headers or {},
            )
        )

    def discard_session(self, number: int) -> None:
        """Free the incomplete block of session `number`, if there is one, without notifying the sender."""
        if session := self._sessions.pop(number, None):
            self.memory_bytes -= session.memory_bytes
            self._link.budget.used_bytes -= session.memory_bytes

    def _discard_complete_block(self, number: int) -> None:
        self._complete.pop(number, None)
        self._closed.pop(number, None)
