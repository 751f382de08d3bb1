"""The incoming transfers of a TCPCLv4 session (RFC 9174, section 5.2)."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike, tcpcl
from dtnd.wire.ids import RangeSet

MAX_UNACKNOWLEDGED_BYTES = 32 << 20
MAX_UNACKNOWLEDGED_SEGMENTS = 20_000


@dataclass(slots=True)
class ReceivedSegment:
    """A received segment whose response has not been sent."""

    ack: tcpcl.Ack
    response: tcpcl.Message | None = None
    """None until the transfer that the segment completes is accepted or refused."""


class Receiver:
    """Reassembles transfers. Responses keep segment order, so one that awaits a commit blocks later ones."""

    def __init__(self, transfer_mru: int, queue_message: Callable[[tcpcl.Message], None]) -> None:
        self._transfer_mru, self._queue_message = transfer_mru, queue_message
        self._header = tcpcl.Segment(tcpcl.END, 0, 0)
        self._data = BytesIO()
        self._declared_length: int | None = None
        self._refusal_reason: int | None = None
        self._pending: deque[ReceivedSegment] = deque()
        self._unacknowledged_bytes = 0
        self.remaining_bytes = 0
        """The data of the current segment that has not arrived."""

    @property
    def is_congested(self) -> bool:
        return (
            self._unacknowledged_bytes > MAX_UNACKNOWLEDGED_BYTES
            or len(self._pending) > MAX_UNACKNOWLEDGED_SEGMENTS
        )

    @property
    def memory_bytes(self) -> int:
        """The memory that the incomplete transfer occupies, in bytes."""
        return self._data.tell()

    def discard_transfer(self) -> None:
        """Discard the incomplete transfer, and refuse its remaining segments."""
        self._data, self._refusal_reason = BytesIO(), tcpcl.NO_RESOURCES

    @property
    def is_idle(self) -> bool:
        """Whether no transfer is in progress and no response is pending."""
        expects_segment = not self._header.flags & tcpcl.END and self._refusal_reason is None
        return not (self._pending or self.remaining_bytes or expects_segment)

    def start_segment(self, header: tcpcl.Segment, is_session_ending: bool) -> None:
        """Process an XFER_SEGMENT header. Raise DecodeError if it continues no transfer in progress."""
        if header.flags & tcpcl.START:
            # This discards any incomplete transfer, which is safe because it was never fully acknowledged.
            self._data, self._declared_length = BytesIO(), None
            self._refusal_reason = (
                tcpcl.SESSION_TERMINATING if is_session_ending else self._read_extension_items(header)
            )
        elif header.transfer != self._header.transfer or self._header.flags & tcpcl.END:
            raise DecodeError(f"XFER_SEGMENT continues transfer {header.transfer}, which is not in progress")
        self._header, self.remaining_bytes = header, header.length
        if self._refusal_reason is None:
            total, declared = self._data.tell() + header.length, self._declared_length
            if max(total, declared or 0) > self._transfer_mru:
                self._refusal_reason = tcpcl.NO_RESOURCES
            elif declared is not None and (
                total > declared or (header.flags & tcpcl.END and total < declared)
            ):
                self._refusal_reason = tcpcl.NOT_ACCEPTABLE

    def _read_extension_items(self, header: tcpcl.Segment) -> int | None:
        """Record the Transfer Length extension (section 5.2.5.1). Return a refusal reason, or None."""
        for flags, item_type, value in header.items:
            if item_type == tcpcl.TRANSFER_LENGTH and len(value) == 8 and self._declared_length is None:
                self._declared_length = int.from_bytes(value)
            elif item_type == tcpcl.TRANSFER_LENGTH or flags & tcpcl.CRITICAL:
                return tcpcl.EXTENSION_FAILURE
        return None

    def append_data(self, data: BytesLike) -> tuple[bytes, ReceivedSegment] | None:
        """Add at most `remaining_bytes` to the current segment. Return the transfer if that completes it.

        The caller must pass the returned segment to `accept_transfer` or `refuse_transfer`.
        """
        self.remaining_bytes -= len(data)
        if self._refusal_reason is None:
            self._data.write(data)
        if self.remaining_bytes:
            return None
        segment = ReceivedSegment(tcpcl.Ack(self._header.flags, self._header.transfer, self._data.tell()))
        self._pending.append(segment)
        if self._refusal_reason is not None:
            self._data, segment.response = (
                BytesIO(),
                tcpcl.Refuse(self._refusal_reason, self._header.transfer),
            )
        elif self._header.flags & tcpcl.END:
            block, self._data = self._data.getvalue(), BytesIO()
            self._unacknowledged_bytes += len(block)
            return block, segment
        else:
            segment.response = segment.ack
        self._flush_responses()
        return None

    def accept_transfer(self, segment: ReceivedSegment, declined: RangeSet | None = None) -> None:
        """Acknowledge the transfer that `segment` completed, except the bundles at the indices `declined`.

        Only a session that negotiated the block extension may decline bundles.
        """
        if declined and len(declined.boundaries) > tcpcl.MAX_BOUNDARIES:
            self.refuse_transfer(segment, tcpcl.NO_RESOURCES)
        else:
            self._set_response(
                segment,
                tcpcl.Decline(segment.ack.transfer, tuple(declined.boundaries)) if declined else segment.ack,
            )

    def refuse_transfer(self, segment: ReceivedSegment, reason: int) -> None:
        """Refuse the transfer that `segment` completed, with the XFER_REFUSE reason code `reason`."""
        self._set_response(segment, tcpcl.Refuse(reason, segment.ack.transfer))

    def _set_response(self, segment: ReceivedSegment, response: tcpcl.Message) -> None:
        segment.response = response
        self._unacknowledged_bytes -= segment.ack.length
        self._flush_responses()

    def _flush_responses(self) -> None:
        while self._pending and (response := self._pending[0].response) is not None:
            self._pending.popleft()
            self._queue_message(response)
