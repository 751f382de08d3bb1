"""The LTP engine (RFC 5326) for one neighbour.

The caller passes in datagrams with `receive_datagrams`, sends what `build_burst` returns, and calls
`handle_timer` at `deadline`. `set_contact` provides the link state cues.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable
from random import Random
from typing import Any, Generic

from dtnd.errors import DecodeError
from dtnd.link.authentication import DatagramRejectedError
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.ltp.receiver import MAX_PENDING_REPORTS, BlockSink, Receiver, insert_bounded
from dtnd.link.ltp.sender import BlockSource, Sender, T
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.control import RateControl
from dtnd.link.retransmission import MAX_ATTEMPTS, RetransmissionTimer
from dtnd.scenario.plan import Timeline, Window
from dtnd.wire import ltp

_TYPES_FROM_RECEIVER = ltp.REPORT, ltp.CANCEL_FROM_RECEIVER, ltp.CANCEL_ACK_TO_SENDER
_ACKNOWLEDGEMENT_TYPES = {
    ltp.REPORT: ltp.REPORT_ACK,
    ltp.CANCEL_FROM_SENDER: ltp.CANCEL_ACK_TO_SENDER,
    ltp.CANCEL_FROM_RECEIVER: ltp.CANCEL_ACK_TO_RECEIVER,
}


class LtpEngine(Generic[T]):
    """Dispatches segments to the sender and the receiver, and retransmits reports and cancel segments."""

    _sender_class: type[Sender[Any]] = Sender
    _receiver_class = Receiver
    _MIN_MARGIN_S = 1.0
    """Real seconds for the remote engine's scheduling. ION's timers have a resolution of one second."""

    def __init__(
        self,
        link: LtpLinkState,
        source: BlockSource[T],
        sink: BlockSink,
        on_rejected: Callable[[str, str], None],
        control: RateControl,
        max_block_bytes: int,
        random: Random,
    ) -> None:
        """`on_rejected` is called with the reason and a description for each discarded datagram."""
        link.margin = max(link.margin, self._MIN_MARGIN_S * link.speed)
        self.link = link
        self.sender: Sender[T] = self._sender_class(link, source, control, random)
        self.receiver: Receiver = self._receiver_class(link, sink, max_block_bytes, random)
        self._on_rejected = on_rejected
        self._unacknowledged: OrderedDict[tuple[int, ...], tuple[ltp.Segment, RetransmissionTimer]] = (
            OrderedDict()
        )
        """Sent control segments, by the type, session number and fields of the expected acknowledgement."""
        self._timer_heap: list[tuple[float, tuple[int, ...]]] = []

    # Contacts

    def set_contact(self, window: Window | None, now: float) -> None:
        """Start transmission in the outbound contact `window`, or stop it if None (sections 6.1 and 6.4)."""
        self.link.window = window
        if window:
            self.sender.control.on_contact(window)
            self.link.pacer.set_rate(window, self.sender.control.get_rate(window))
        else:
            self.sender.on_link_down(now)

    def apply_plan_update(self, outbound: Timeline, inbound: Timeline, now: float) -> None:
        """Replace the plan of both directions from `now` on, and recompute every timer derived from it.

        Call `set_contact` if the current outbound contact differs in the new plan. The caller still signals
        later contacts. An engine with opportunistic contacts has no plan, and ignores the update.
        """
        link = self.link
        if link.inbound is None:
            return
        link.outbound, link.inbound = outbound, inbound
        self.sender.apply_plan_update(inbound, now)
        for _, timer in self._unacknowledged.values():
            timer.apply_plan_update(inbound, now)
        self._rebuild_timer_heap()
        if (window := outbound.get_window_at(now)) != link.window:
            self.set_contact(window, now)

    # Transmission

    def build_burst(self, now: float) -> bytes | None:
        """Return concatenated datagrams to send, or None if nothing may be sent at `now`.

        Each datagram has `MAX_DATAGRAM_BYTES`, except that the last may be shorter.
        """
        link, window = self.link, self.link.window
        if window is None or now >= window.end or link.pacer.next_send_time > now:
            return None
        if (rate := self.sender.control.get_rate(window)) != link.pacer.rate:
            link.pacer.set_rate(window, rate)
        burst = (
            self._send_control_segment(link.control_queue.popleft(), window, now)
            if link.control_queue
            else self.sender.build_burst(window, now)
        )
        if burst:
            link.pacer.on_datagrams_sent(len(burst), -(-len(burst) // MAX_DATAGRAM_BYTES), now)
        return burst

    def _send_control_segment(self, segment: ltp.Segment, window: Window, now: float) -> bytes:
        """Return the encoded segment, and start a report's or a cancel's timer (sections 6.3 and 6.15)."""
        if segment.type in _ACKNOWLEDGEMENT_TYPES:
            key = _ACKNOWLEDGEMENT_TYPES[segment.type], segment.session, *segment.fields[:1]
            timer = RetransmissionTimer()
            if key in self._unacknowledged:
                timer.timeout_count = self._unacknowledged[key][1].timeout_count + 1
            timer.start(now, window, self.link.inbound, self.link.margin)
            insert_bounded(self._unacknowledged, key, (segment, timer), MAX_PENDING_REPORTS)
            heapq.heappush(self._timer_heap, (timer.deadline, key))
            if len(self._timer_heap) > 2 * MAX_PENDING_REPORTS:
                self._rebuild_timer_heap()
        return ltp.encode(segment)

    # Timers

    @property
    def deadline(self) -> float:
        """The time at which `handle_timer` is next due."""
        return min(self.sender.deadline, self._timer_heap[0][0] if self._timer_heap else math.inf)

    def _rebuild_timer_heap(self) -> None:
        self._timer_heap = sorted((timer.deadline, key) for key, (_, timer) in self._unacknowledged.items())

    def handle_timer(self, now: float) -> None:
        """Retransmit the checkpoints, reports and cancels that have timed out (sections 6.7, 6.8, 6.16)."""
        self.sender.handle_timer(now)
        while self._timer_heap and self._timer_heap[0][0] <= now:
            deadline, key = heapq.heappop(self._timer_heap)
            if key not in self._unacknowledged or self._unacknowledged[key][1].deadline != deadline:
                continue
            segment, timer = self._unacknowledged[key]
            timer.stop()
            is_report = segment.type == ltp.REPORT
            if timer.timeout_count + 1 < MAX_ATTEMPTS and (
                not is_report or self.receiver.has_session(segment.session)
            ):
                self.link.control_queue.append(segment)
                continue
            del self._unacknowledged[key]
            if is_report:
                self.receiver.on_retransmission_limit(segment.session)

    # Reception

    def owns_datagram(self, datagram: memoryview) -> bool:
        """Return whether `datagram` belongs to a session with this neighbour, whatever its source port."""
        try:
            (originator, number), _ = ltp.read_sdnvs(datagram, 1, 2)
        except DecodeError:
            return False
        return originator == self.link.peer_engine_id or (
            originator == self.link.engine_id and self.sender.has_used_session_number(number)
        )

    def receive_datagrams(self, datagrams: memoryview, datagram_size: int, now: float) -> bool:
        """Process concatenated `datagrams` of `datagram_size` bytes each. The last may be shorter.

        Return whether any of them proves that the neighbour is alive. On an authenticated link a plain data
        segment does not, because it has no authentication tag.
        """
        is_alive, offset = False, 0
        while True:
            datagram, count = datagrams[offset : offset + datagram_size], 1
            try:
                segment = self._decode_segment(datagram)
                is_alive = is_alive or segment.type != ltp.DATA or not self.link.is_authenticated
                if segment.type >= ltp.REPORT:
                    self._on_control_segment(segment, now)
                else:
                    is_burst = not offset and len(datagrams) >= 2 * datagram_size
                    burst = ltp.decode_burst(segment, datagrams, datagram_size) if is_burst else None
                    data, count = burst or (bytes(segment.data), 1)
                    self.receiver.on_data(segment, data, now)
            except DecodeError as error:
                self._on_rejected("malformed", str(error))
            except DatagramRejectedError as error:
                self._on_rejected(str(error), "an LTP segment")
            offset += count * datagram_size
            if offset >= len(datagrams):
                return is_alive

    def _decode_segment(self, datagram: memoryview) -> ltp.Segment:
        """Return the segment in `datagram`. Raise DecodeError if it is malformed or from another link."""
        segment = ltp.decode(datagram)
        expected = self.link.engine_id if segment.type in _TYPES_FROM_RECEIVER else self.link.peer_engine_id
        if segment.originator != expected:
            raise DecodeError(
                f"session originator is engine {segment.originator}, expected engine {expected}"
            )
        return segment

    def _on_control_segment(self, segment: ltp.Segment, now: float) -> None:
        """Acknowledge a report or a cancel segment, or stop an acknowledged one's timer. Then dispatch."""
        self._unacknowledged.pop((segment.type, segment.session, *segment.fields[:1]), None)
        if response_type := _ACKNOWLEDGEMENT_TYPES.get(segment.type):
            self.link.control_queue.append(
                ltp.Segment(response_type, segment.originator, segment.session, segment.fields[:1])
            )
        if segment.type == ltp.REPORT:
            self.sender.on_report(segment, now)
        elif segment.type == ltp.CANCEL_FROM_RECEIVER:
            self.sender.on_cancel(segment, now)
        elif segment.type == ltp.CANCEL_FROM_SENDER:
            self.receiver.discard_session(segment.session)
        elif segment.type != ltp.CANCEL_ACK_TO_SENDER:
            self.receiver.on_acknowledgement(segment.session)
