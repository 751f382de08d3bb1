"""The LTP sender (RFC 5326, section 6). All data is red.

Reception claims accumulate over reports, and each report that shows missing data gets its own checkpoint.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from random import Random
from typing import Generic, Protocol, TypeVar

from dtnd.errors import DecodeError
from dtnd.link.ltp.in_flight import InFlightTracker, SentRound
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.model import MAX_DATAGRAM_BYTES, is_oversize
from dtnd.link.rate.control import RateControl, Round
from dtnd.link.retransmission import MAX_ATTEMPTS, RetransmissionTimer
from dtnd.scenario.plan import Timeline, Window
from dtnd.wire import BytesLike, ltp
from dtnd.wire.ids import RangeSet

T = TypeVar("T", bound=Hashable)

MAX_CHECKPOINT_DATA_BYTES = MAX_DATAGRAM_BYTES - 120
MAX_EXPORT_SESSIONS, _MAX_EXCESS_BYTES = 32, 1 << 20
"""Limits beyond the bandwidth-delay product. A third-party engine silently drops what exceeds its own."""
_MAX_REPORTS_PER_SESSION = 10_000
_MAX_CANCEL_BACKOFF_S = 60.0
"""In real seconds."""
_DISK_BYTES_PER_SECOND = 10e6
"""The write rate assumed for a slow receiver, which commits a block before it reports."""
_STALLS_BEFORE_RESTART = 3


class BlockSource(Protocol[T]):
    """Supplies the sender with blocks and receives their outcomes. A token identifies one block."""

    def get_next_block(self, now: float) -> tuple[T, BytesLike] | None:
        """Return the token and the data of the next block to send, or None if there is none."""

    def reload_block(self, token: T) -> BytesLike | None:
        """Return the block's data again for retransmission, or None if part of it has been deleted."""

    def on_transfer_acknowledged(self, token: T, declined: RangeSet | None, now: float) -> None:
        """Handle a block that the receiver has stored, except for the bundles at the indices `declined`."""

    def on_transfer_failed(self, token: T, timed_out: bool, now: float) -> None:
        """Handle a cancelled session. `timed_out` is True if it reached the retransmission limit."""

    def should_keep_waiting(self, token: T, now: float) -> bool:
        """Return whether a partly sent block should wait for the link's next contact."""


@dataclass(slots=True, eq=False)
class ExportSession(Generic[T]):
    """The transmission state of one block."""

    token: T
    data: BytesLike | None
    """Held only while there is data to send, because a long link holds more than fits in memory."""
    length: int
    number: int
    header_prefix: bytes
    unsent: RangeSet
    timer: RetransmissionTimer
    latest_serial: int
    """The serial number of the latest checkpoint or probe."""
    checkpoint_serial: int
    """The serial number of the latest checkpoint that ended a transmission."""
    checkpoint: ltp.Segment | None = None
    """The checkpoint to retransmit if the session is queued with nothing in `unsent`."""
    report_serial: int = 0
    """The report that the current retransmission responds to."""
    is_queued: bool = False
    is_outstanding: bool = False
    """Whether the block counts against the limit of unacknowledged bytes."""
    gap_count: int = 0
    round_bytes: int = 0
    round_start_offset: int = 0
    round_start_time: float = 0.0
    unreported_rounds: list[SentRound] = field(default_factory=list)
    # Used only by `ExtendedSender`:
    digest: bytes = b""
    """The block's SHA-256 digest, on an authenticated link."""
    repair_serial: int = -1
    """The checkpoint whose reports are being served."""
    reported_scope: RangeSet = field(default_factory=RangeSet)
    """The union of the scopes of those reports."""


@dataclass(slots=True)
class _RecoveryState:
    """The checkpoints and reports of one export session."""

    claimed: RangeSet = field(default_factory=RangeSet)
    report_serials: set[int] = field(default_factory=set)
    pending_reports: deque[tuple[int, RangeSet]] = field(default_factory=deque)
    """The serial number and the missing ranges of each report whose retransmission has not begun."""
    unreported_checkpoints: dict[int, ltp.Segment] = field(default_factory=dict)
    expired_serials: list[int] = field(default_factory=list)
    """The unreported checkpoints that are due for retransmission, oldest last."""
    claim_history: list[RangeSet] = field(default_factory=list)
    history_lengths: dict[int, int] = field(default_factory=dict)
    """The length of `claim_history` when each checkpoint was first sent."""


class Sender(Generic[T]):
    """Runs the export sessions of one link."""

    def __init__(
        self, link: LtpLinkState, source: BlockSource[T], control: RateControl, random: Random
    ) -> None:
        self._link, self._source, self.control, self._random = link, source, control, random
        self._sessions: dict[int, ExportSession[T]] = {}
        self._sessions_by_token: dict[T, ExportSession[T]] = {}
        self._recovery_states: defaultdict[int, _RecoveryState] = defaultdict(_RecoveryState)
        self._queue: deque[ExportSession[T]] = deque()
        self._timer_heap: list[tuple[float, int]] = []
        # Session and serial numbers stay below 2**32, because some implementations truncate them to 32 bits.
        self._initial_number = self._latest_number = random.randrange(1 << 28, 1 << 31)
        self._outstanding_bytes = 0
        self._excess_rtt = 0.0
        """The moving average of the measured RTT minus the planned RTT."""
        self._tracker = InFlightTracker(link.margin)
        self._stall_deadline = math.inf
        self._link_down_time = self._path_reset_time = -math.inf
        """Rounds that began before the path was reset do not describe its current state."""
        self._cancel_backoff = 0.0
        self._backoff_deadline = math.inf
        """If finite, no session starts before this time, because the receiver has cancelled one."""

    @property
    def deadline(self) -> float:
        """The time at which `handle_timer` is next due."""
        return min(
            self._timer_heap[0][0] if self._timer_heap else math.inf,
            self._stall_deadline,
            self._backoff_deadline,
        )

    def has_used_session_number(self, number: int) -> bool:
        """Return whether this sender has started a session with `number`. Numbers wrap at 32 bits."""
        initial = self._initial_number
        return (number - initial) % (1 << 32) <= (self._latest_number - initial) % (1 << 32)

    # Transmission

    def build_burst(self, window: Window, now: float) -> bytes | None:
        """Return the next data segments of one block, concatenated, or None if none may be sent now."""
        self._stall_deadline = math.inf
        while session := self._select_session(window, now):
            if not session.unsent:
                assert session.checkpoint
                return self._send_checkpoint(session, session.checkpoint, now)
            if session.data is None:
                session.data = self._source.reload_block(session.token)
            if session.data is not None:
                return self._send_data(session, session.data, now)
            self._fail_session(session, ltp.USER_CANCELLED, now)
        return None

    def _select_session(self, window: Window, now: float) -> ExportSession[T] | None:
        """Return the first queued session, else a new one. Return None if limited or without data."""
        queue = self._queue
        while queue and queue[0].number not in self._sessions:
            queue.popleft()
        if not queue and self._should_defer_new_session(window):
            return None
        # Block only between rounds, so that the last segment sent is a checkpoint, whose report unblocks.
        if not (queue and (queue[0].round_bytes or not queue[0].unsent)) and self._check_blocked(window, now):
            return None
        if queue:
            return queue[0]
        if self._outstanding_bytes >= self.control.get_max_outstanding_bytes(window) or not (
            block := self._source.get_next_block(now)
        ):
            self._tracker.idle_count += 1
            return None
        return self._start_session(*block, window)

    def _should_defer_new_session(self, window: Window) -> bool:
        """Return whether another session might overload the remote engine."""
        excess = self._outstanding_bytes - (window.rate / 4 * window.delay if window.rate < math.inf else 0)
        return (
            excess >= _MAX_EXCESS_BYTES
            or (excess > 0 and len(self._sessions) >= MAX_EXPORT_SESSIONS)
            or self._backoff_deadline < math.inf
        )

    def _start_session(self, token: T, data: BytesLike, window: Window) -> ExportSession[T]:
        number = self._latest_number = (
            self._latest_number + 1 if self._latest_number < (1 << 32) - 1 else 1 << 28
        )
        length, serial = len(data), self._random.randrange(1, 1 << 31)
        prefix = ltp.encode_data_prefix(self._link.engine_id, number)
        timer = RetransmissionTimer(is_resumable=is_oversize(length, window))
        session = ExportSession(
            token, data, length, number, prefix, RangeSet([0, length]), timer, serial, serial
        )
        self._sessions[number] = self._sessions_by_token[token] = session
        self._enqueue_session(session)
        return session

    def _expects_prompt_report(self, now: float) -> bool:
        return self._link.is_acknowledged and self._link.is_return_link_up(now)

    def _check_blocked(self, window: Window, now: float) -> bool:
        """Return whether the congestion window blocks sending, and handle repeated stalls."""
        tracker, limit = self._tracker, self.control.congestion_window
        if tracker.in_flight_bytes >= limit and not (self._sessions and self._expects_prompt_report(now)):
            tracker.clear()
        previous_stall_count = tracker.stall_count
        if tracker.check_blocked(limit, 2 * window.delay, now):
            self._stall_deadline = tracker.stall_deadline
            return True
        if tracker.stall_count > max(previous_stall_count, MAX_ATTEMPTS):
            # A session that stays blocked never sends the checkpoint whose timer would cancel it.
            for session in [session for session in self._sessions.values() if session.is_queued]:
                self._fail_session(session, ltp.RETRANSMISSION_LIMIT, now)
            self._queue.clear()
            tracker.clear()
        elif tracker.stall_count > previous_stall_count >= _STALLS_BEFORE_RESTART:
            self._path_reset_time = now
            tracker.probes.clear()
            self.control.on_report_timeout()
        return False

    def _enqueue_session(self, session: ExportSession[T]) -> None:
        if not session.is_queued:
            session.is_queued = True
            # Retransmissions go first, because the receiver cannot deliver an incomplete block.
            self._queue.appendleft(session)

    def _send_data(self, session: ExportSession[T], data: BytesLike, now: float) -> bytes:
        """Return segments from the first unsent range. The end of the last range is sent as a checkpoint."""
        boundaries = session.unsent.boundaries
        start, end = boundaries[:2]
        if not session.round_bytes:
            session.round_start_offset, session.round_start_time = start, now
        burst_end = end - MAX_CHECKPOINT_DATA_BYTES if len(boundaries) == 2 else end
        if burst_end > start:
            return self._send_range(
                session, data, start, burst_end, self._link.pacer.max_burst_datagrams, now
            )
        segment = self._end_round(session, data, start, end, now)
        session.checkpoint_serial = session.latest_serial
        return self._send_checkpoint(session, segment, now)

    def _send_range(
        self, session: ExportSession[T], data: BytesLike, start: int, end: int, max_segments: int, now: float
    ) -> bytes:
        """Return up to `max_segments` plain data segments from the beginning of `data[start:end]`."""
        burst, sent_end = ltp.encode_burst(
            session.header_prefix, data, start, end, MAX_DATAGRAM_BYTES, max_segments
        )
        self._mark_sent(session, start, sent_end)
        return burst

    def _mark_sent(self, session: ExportSession[T], start: int, end: int) -> None:
        session.unsent.discard(start, end)
        session.round_bytes += end - start
        self._tracker.total_sent_bytes += end - start

    def _end_round(
        self, session: ExportSession[T], data: BytesLike, start: int, end: int, now: float
    ) -> ltp.Segment:
        """Record the session's current round and return its checkpoint, which carries `data[start:end]`."""
        self._mark_sent(session, start, end)
        session.latest_serial += 1
        session.unreported_rounds.append(
            SentRound(
                checkpoint_serial=session.latest_serial,
                start_time=session.round_start_time,
                end_time=now,
                start_offset=session.round_start_offset,
                end_offset=end,
                sent_bytes=session.round_bytes,
                total_wire_bytes=self._link.pacer.total_wire_bytes + end - start,
                total_sent_bytes=self._tracker.total_sent_bytes,
                idle_count=self._tracker.idle_count,
            )
        )
        session.round_bytes = 0
        segment_type = ltp.END_OF_BLOCK if end == session.length else ltp.CHECKPOINT
        fields = ltp.BUNDLE_PROTOCOL, start, end - start, session.latest_serial, session.report_serial
        return ltp.Segment(segment_type, self._link.engine_id, session.number, fields, bytes(data[start:end]))

    def _send_checkpoint(self, session: ExportSession[T], segment: ltp.Segment, now: float) -> bytes:
        """Return the encoded checkpoint, and queue the session again if another retransmission is pending."""
        recovery, serial = self._recovery_states[session.number], segment.fields[3]
        recovery.unreported_checkpoints[serial] = segment
        recovery.history_lengths.setdefault(serial, len(recovery.claim_history))
        self._end_transmission(session, segment, now)
        if session.number in self._sessions and self._prepare_retransmission(session, recovery):
            self._requeue_or_fail(session, now)
        return ltp.encode(segment)

    def _end_transmission(self, session: ExportSession[T], checkpoint: ltp.Segment, now: float) -> None:
        """Dequeue the session and start its checkpoint timer (section 6.2)."""
        link, timer = self._link, session.timer
        assert link.window
        self._queue.popleft()
        session.is_queued, session.data, session.checkpoint = False, None, checkpoint
        if not link.is_acknowledged:
            self._complete_session(session, None, now)
            return
        commit_time = session.length / _DISK_BYTES_PER_SECOND * link.speed
        timer.start(now, link.window, link.inbound, link.margin, commit_time + 2 * self._excess_rtt)
        self._schedule_timer(session)
        # A block whose report must wait for a later contact does not delay new blocks.
        self._set_outstanding(session, link.is_return_link_up(now))

    def _set_outstanding(self, session: ExportSession[T], is_outstanding: bool) -> None:
        self._outstanding_bytes += session.length * (is_outstanding - session.is_outstanding)
        session.is_outstanding = is_outstanding

    # Timers and retransmission

    def _schedule_timer(self, session: ExportSession[T]) -> None:
        if session.timer.deadline < math.inf:
            heapq.heappush(self._timer_heap, (session.timer.deadline, session.number))

    def handle_timer(self, now: float) -> None:
        """Process every timer that has expired by `now`."""
        if self._backoff_deadline <= now:
            self._backoff_deadline = math.inf
        if self._stall_deadline <= now:
            self._stall_deadline = math.inf
        while self._timer_heap and self._timer_heap[0][0] <= now:
            deadline, number = heapq.heappop(self._timer_heap)
            session = self._sessions.get(number)
            if session and session.timer.deadline == deadline:
                session.timer.on_timeout()
                self._link.counts["timeouts"] += 1
                self._retransmit_checkpoints(session, now)

    def apply_plan_update(self, inbound: Timeline, now: float) -> None:
        """Recompute the checkpoint timers from the new plan of the return link."""
        self._timer_heap.clear()
        for session in self._sessions.values():
            if session.timer.apply_plan_update(inbound, now):
                # The report waits for a contact under the old or the new plan, so it is no RTT sample.
                self._set_outstanding(session, False)
            self._schedule_timer(session)

    def on_link_down(self, now: float) -> None:
        """Suspend or fail the sessions with unsent data, and all sessions if contacts are opportunistic."""
        self._tracker.clear()
        self._link_down_time = self._path_reset_time = now
        for session in list(self._sessions.values()):
            self._set_outstanding(session, False)
            if session.is_queued or self._link.inbound is None:
                session.data = None
                self._retransmit_checkpoints(session, now)

    def _retransmit_checkpoints(self, session: ExportSession[T], now: float) -> None:
        """Queue every checkpoint of the session that has no report (section 6.7)."""
        if not session.is_queued and (recovery := self._recovery_states.get(session.number)):
            recovery.expired_serials = sorted(recovery.unreported_checkpoints, reverse=True)
            self._prepare_retransmission(session, recovery)
        self._requeue_or_fail(session, now)

    def _prepare_retransmission(self, session: ExportSession[T], recovery: _RecoveryState) -> bool:
        """Load the next expired checkpoint or missing ranges into `session`. Return False if none remain."""
        while recovery.expired_serials:
            if checkpoint := recovery.unreported_checkpoints.get(recovery.expired_serials.pop()):
                session.checkpoint = checkpoint
                return True
        while recovery.pending_reports:
            serial, missing = recovery.pending_reports.popleft()
            if missing := missing - recovery.claimed:
                session.report_serial, session.unsent, session.timer.is_resumable = serial, missing, True
                self._link.counts["retransmitted_bytes"] += missing.count_values()
                return True
        return False

    def _requeue_or_fail(self, session: ExportSession[T], now: float) -> None:
        """Queue the session for this contact or the next, or fail it, by the retransmission policy."""
        timer, is_link_up = session.timer, self._link.window is not None
        timer.stop()
        if timer.should_retransmit(is_link_up, lambda: self._source.should_keep_waiting(session.token, now)):
            self._enqueue_session(session)
        else:
            reason = ltp.RETRANSMISSION_LIMIT if timer.is_exhausted else ltp.SYSTEM_CANCELLED
            self._fail_session(session, reason, now)

    # Closing and cancellation

    def _close_session(self, session: ExportSession[T]) -> None:
        del self._sessions[session.number], self._sessions_by_token[session.token]
        self._recovery_states.pop(session.number, None)
        self._set_outstanding(session, False)
        session.data = None

    def _complete_session(self, session: ExportSession[T], declined: RangeSet | None, now: float) -> None:
        self._close_session(session)
        self._source.on_transfer_acknowledged(session.token, declined, now)

    def _cancel_session(self, session: ExportSession[T], reason: int) -> None:
        self._close_session(session)
        self._link.control_queue.append(
            ltp.Segment(ltp.CANCEL_FROM_SENDER, self._link.engine_id, session.number, data=bytes([reason]))
        )

    def _fail_session(self, session: ExportSession[T], reason: int, now: float) -> None:
        self._cancel_session(session, reason)
        self._source.on_transfer_failed(session.token, reason == ltp.RETRANSMISSION_LIMIT, now)

    def cancel_transfer(self, token: T) -> None:
        """Cancel the session of `token`, if there is one, without a callback to the source."""
        if session := self._sessions_by_token.get(token):
            self._cancel_session(session, ltp.USER_CANCELLED)

    def on_cancel(self, segment: ltp.Segment, now: float) -> None:
        """Close the session that the receiver has cancelled with `segment` (section 6.17)."""
        if session := self._sessions.get(segment.session):
            if session.unreported_rounds:
                self._tracker.on_round_reported(session.unreported_rounds[-1])
            self._process_cancel(session, segment, now)

    def _process_cancel(self, session: ExportSession[T], segment: ltp.Segment, now: float) -> None:
        self._start_cancel_backoff(now)
        self._close_session(session)
        self._source.on_transfer_failed(session.token, False, now)

    def _start_cancel_backoff(self, now: float) -> None:
        """Defer new sessions, for twice as long as last time unless a block has completed since."""
        if self._backoff_deadline == math.inf:
            max_backoff = _MAX_CANCEL_BACKOFF_S * self._link.speed
            self._cancel_backoff = min(2 * self._cancel_backoff or self._link.margin, max_backoff)
            self._backoff_deadline = now + self._cancel_backoff

    # Reports

    def on_report(self, segment: ltp.Segment, now: float) -> None:
        """Process a report. Raise DecodeError if its scope is outside the block."""
        _, _, upper, lower, _, *claims = segment.fields
        if (session := self._sessions.get(segment.session)) is None:
            return
        if not lower < upper <= session.length:
            raise DecodeError(
                f"report bounds {lower} to {upper} are invalid for block length {session.length}"
            )
        missing = RangeSet([lower, upper])
        for offset, length in zip(claims[::2], claims[1::2], strict=True):
            if length:
                missing.discard(lower + offset, lower + offset + length)
        self._process_report(session, segment, missing, now)

    def _process_report(
        self, session: ExportSession[T], report: ltp.Segment, missing: RangeSet, now: float
    ) -> None:
        """Complete the session or retransmit `missing`, the gaps in `report` (sections 6.12 and 6.13)."""
        serial, checkpoint_serial, upper, lower = report.fields[:4]
        recovery = self._recovery_states[session.number]
        if serial in recovery.report_serials:
            return
        recovery.report_serials.add(serial)
        history_length = recovery.history_lengths.get(checkpoint_serial, 0) if missing else 0
        if len(recovery.report_serials) > _MAX_REPORTS_PER_SESSION or any(
            (missing - claims).boundaries != missing.boundaries
            for claims in recovery.claim_history[:history_length]
        ):
            # A receiver that lacks data it had claimed has restarted. Its old claims would free a lost block.
            self._fail_session(session, ltp.SYSTEM_CANCELLED, now)
            self._start_cancel_backoff(now)
            return
        if new_claims := RangeSet([lower, upper]) - missing - recovery.claimed:
            recovery.claim_history.append(new_claims)
            recovery.claimed.update(new_claims)
        if (
            recovery.unreported_checkpoints.pop(checkpoint_serial, None)
            and checkpoint_serial == session.checkpoint_serial
        ):
            self._update_rate_control(session, missing.count_values(), now)
            session.round_bytes = 0
        if new_claims:
            session.timer.timeout_count = 0
        if recovery.claimed.boundaries == [0, session.length]:
            self._cancel_backoff = 0.0
            self._complete_session(session, None, now)
        elif missing:
            recovery.pending_reports.append((serial, missing))
            if not session.is_queued and self._prepare_retransmission(session, recovery):
                self._requeue_or_fail(session, now)

    def _update_rate_control(
        self, session: ExportSession[T], lost_bytes: int, now: float, round_count: int | None = None
    ) -> None:
        """Pass the first `round_count` unreported rounds, by default all, to the rate control as one."""
        rounds, window, tracker = session.unreported_rounds[:round_count], self._link.window, self._tracker
        if not rounds:
            return
        del session.unreported_rounds[:round_count]
        session.gap_count += -(-lost_bytes // MAX_DATAGRAM_BYTES)
        last = rounds[-1]
        was_idle = tracker.on_round_reported(last)
        unreported_bytes = tracker.pop_unreported_bytes(session.number, last)
        is_final = last.checkpoint_serial == session.checkpoint_serial
        is_rtt_ambiguous = is_final and (session.timer.timeout_count or not session.is_outstanding)
        if not window or last.end_time < self._link_down_time or is_rtt_ambiguous:
            return
        tracker.rtt = now - last.end_time
        self._excess_rtt += (max(0.0, tracker.rtt - 2 * window.delay) - self._excess_rtt) / 4
        if rounds := [entry for entry in rounds if entry.start_time >= self._path_reset_time]:
            sent_bytes = sum([entry.sent_bytes for entry in rounds])
            self.control.on_round(
                Round(
                    start_time=rounds[0].start_time,
                    end_time=last.end_time,
                    report_time=now,
                    sent_bytes=sent_bytes + unreported_bytes,
                    lost_bytes=min(lost_bytes, sent_bytes) + unreported_bytes,
                    total_wire_bytes=last.total_wire_bytes,
                    in_flight_bytes=tracker.in_flight_bytes,
                    is_app_limited=was_idle,
                    # A block's final report waits for the commit. It is timed only if it is the first.
                    is_delayed_by_commit=is_final and not lost_bytes and last.start_offset > 0,
                )
            )
