"""One direction of a link in virtual time: blocks, reports and retransmission.

It follows the rules of the LTP engine, but models the segments of a block as one byte count.
"""

import math
from collections.abc import Mapping
from random import Random
from typing import Any, Protocol

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Transfer
from dtnd.link.model import MAX_DATAGRAM_BYTES, compute_block_wire_bytes, compute_udp_wire_bytes, is_oversize
from dtnd.link.retransmission import RetransmissionTimer
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Window
from dtnd.sim.events import Action, EventQueue
from dtnd.wire.ids import RangeSet
from dtnd.wire.messages import Message


class Endpoint(Protocol):
    """The members of `SimulatedNode` that a channel uses at each of its ends."""

    agent: Agent
    fault_count: int
    is_paused: bool

    @property
    def channels(self) -> Mapping[int, "Channel"]:
        """The node's outbound channels, by neighbour number."""

    def flush_agent(self) -> None:
        """Carry out what the agent has decided: transfers, control messages and timers."""

    def defer_event(self, action: Action, argument: Any) -> None:
        """Call `action(argument)` when the paused node resumes."""

    def reserve_buffer(self, block: object, size: float) -> bool:
        """Return whether the paused node's socket buffer can hold the `size` bytes of `block`."""


class _Session:
    """The sender's and the receiver's state for one block. Sizes are bytes on the wire."""

    __slots__ = ("declined_indices", "missing_bytes", "timer", "total_bytes", "transfer", "unsent_bytes")

    def __init__(self, transfer: Transfer, total_bytes: float, is_resumable: bool) -> None:
        self.transfer = transfer
        self.total_bytes = self.unsent_bytes = self.missing_bytes = total_bytes
        """`unsent_bytes` remain to be sent before the next checkpoint. The receiver lacks `missing_bytes`."""
        self.timer = RetransmissionTimer(is_resumable)
        self.declined_indices: list[int] | None = None
        """The bundles that the receiver declined. None until it has the whole block."""


class Channel:
    def __init__(
        self, sender: Endpoint, receiver: Endpoint, network: Network, events: EventQueue, random: Random
    ) -> None:
        self.sender, self.receiver, self._events, self._random = sender, receiver, events, random
        self.window: Window | None = None
        """The contact that the sender considers open."""
        self.planned_window: Window | None = None
        """The open contact of the plan. Unlike `window`, it is also updated during the sender's faults."""
        self.is_busy = False
        """Whether a transmission is in progress."""
        self._settings = network.transport_settings[sender.agent.number, receiver.agent.number]
        self._sessions: dict[Transfer, _Session] = {}
        self._retransmission_queue: list[_Session] = []
        self._pending_reports: dict[_Session, float] = {}
        """By session of the return channel, the missing bytes to report when this channel opens."""
        self.apply_plan_update(network)

    def apply_plan_update(self, network: Network) -> None:
        """Read the contacts from `network`, and recompute the running retransmission timers."""
        pair = self.sender.agent.number, self.receiver.agent.number
        self._actual_timeline = None if network.actual is network.planned else network.actual[pair]
        """None if the actual contacts are the planned ones."""
        self._return_timeline = None if network.scenario.opportunistic else network.planned[pair[::-1]]
        """The planned contacts of the return link. None in an opportunistic run."""
        for session in self._sessions.values():
            if self._return_timeline and session.timer.apply_plan_update(
                self._return_timeline, self._events.now
            ):
                self._schedule_timeout(session)

    def _schedule_timeout(self, session: _Session) -> None:
        if session.timer.deadline < math.inf:
            self._events.schedule_at(session.timer.deadline, self._handle_timeout, session)

    @property
    def return_channel(self) -> "Channel":
        return self.receiver.channels[self.sender.agent.number]

    def set_window(self, window: Window | None) -> None:
        """Open the channel for `window` and send the pending reports, or close it if `window` is None."""
        self.window = window
        self.sender.agent.set_contact(self.receiver.agent.number, window, self._events.now)
        if window:
            for session, missing_bytes in self._pending_reports.items():
                self._send_report(session, missing_bytes)
            self._pending_reports.clear()
        elif self._sessions:
            queued, self._retransmission_queue = self._retransmission_queue, []
            # Without a plan, no report can be expected in a later contact.
            for session in queued if self._return_timeline else list(self._sessions.values()):
                self._requeue_or_fail(session)

    def abort_sessions(self) -> None:
        """Fail every transfer and close the channel, because the sender has lost its memory."""
        sessions, self._sessions = self._sessions, {}
        self._pending_reports.clear()
        for transfer in sessions:
            self.sender.agent.transfers.fail_transfer(transfer, self._events.now)
        self.set_window(None)

    def restore_planned_window(self) -> None:
        """Apply the link changes that the sender missed during a fault."""
        if self.window != self.planned_window:
            if self.window and self.planned_window and self.window.end < self.planned_window.start:
                self.set_window(None)
            self.set_window(self.planned_window)

    def discard_partial_blocks(self) -> None:
        """Discard the received bytes of incomplete blocks, because the receiver has lost its memory."""
        for session in self._sessions.values():
            if session.declined_indices is None:
                session.missing_bytes = session.total_bytes

    def _get_actual_window(self, time: float) -> Window | None:
        return self.window if self._actual_timeline is None else self._actual_timeline.get_window_at(time)

    def _draw_loss(self, window: Window) -> bool:
        """Return whether one packet is lost in `window`."""
        return window.loss > 0 and self._random.random() < window.loss

    # Control messages

    def send_messages(self, messages: list[Message]) -> None:
        """Deliver `messages` one delay later, except those that are lost. They use no link volume."""
        if window := self._get_actual_window(self._events.now):
            if window.loss:
                messages = [message for message in messages if not self._draw_loss(window)]
            if messages:
                self._events.schedule_at(self._events.now + window.delay, self._receive_messages, messages)

    def _receive_messages(self, messages: list[Message]) -> None:
        if self.receiver.is_paused:
            self.receiver.defer_event(self._receive_messages, messages)
        elif not self.receiver.fault_count:
            self.receiver.agent.control.receive_messages(self.sender.agent.number, messages, self._events.now)
            self.receiver.flush_agent()

    # Sending

    def send_pending_data(self) -> None:
        """Start a transmission on this idle channel: a queued retransmission, or else a new block."""
        window, now = self.window, self._events.now
        if window is None or now >= window.end:
            return
        while self._retransmission_queue:
            session = self._retransmission_queue.pop(0)
            if session.transfer in self._sessions:
                break
        else:
            transfer = self.sender.agent.build_transfer(self.receiver.agent.number, now)
            if transfer is None:
                return
            wire_bytes = (
                compute_udp_wire_bytes(transfer.size)
                if self._settings.has_bundle_per_datagram
                else compute_block_wire_bytes(transfer.size, len(transfer.bundles))
            )
            session = self._sessions[transfer] = _Session(
                transfer, wire_bytes, is_oversize(transfer.size, window)
            )
        self.is_busy = True
        if window.rate == math.inf and (actual_window := self._get_actual_window(now)):
            # With no planned rate, the sender's rate control converges to the actual rate.
            window = window._replace(rate=actual_window.rate)
        end = now + session.unsent_bytes * 8 / window.rate
        sent_bytes = session.unsent_bytes if end <= window.end else (window.end - now) * window.rate / 8
        end = min(end, window.end)
        session.unsent_bytes -= sent_bytes
        session.timer.stop()
        arrival = self._transmit_bytes(session, window, sent_bytes, now, end)
        if arrival is not None and not session.unsent_bytes:
            self._events.schedule_at(arrival, self._receive_checkpoint, session)
        self._events.schedule_at(end, self._finish_transmission, (session, window))

    def _transmit_bytes(
        self, session: _Session, window: Window, byte_count: float, start: float, end: float
    ) -> float | None:
        """Send `byte_count` bytes from `start` to `end`, and deduct those that arrive from `missing_bytes`.

        Return the arrival time of the last segment, or None if it is lost.
        """
        received_bytes = byte_count
        last_window: Window | None = window
        if self._actual_timeline is not None:
            last_window = self._actual_timeline.get_window_at(max(start, math.nextafter(end, 0)))
            if end > start:
                # The time for which the actual link is up, weighted by its fraction of the sending rate.
                effective_s = sum(
                    (min(end, w.end) - max(start, w.start)) * min(1, w.rate / window.rate)
                    for w in self._actual_timeline.iter_windows_between(start, end)
                )
                received_bytes *= min(1.0, round(effective_s / (end - start), 9))
            elif last_window is None:
                return None
        arrival = end + last_window.delay if last_window else None
        if last_window and last_window.loss:
            if is_last_lost := self._draw_loss(last_window):
                arrival = None
            if segment_count := math.ceil(byte_count / MAX_DATAGRAM_BYTES):
                lost_count = is_last_lost + self._draw_loss_count(segment_count - 1, last_window.loss)
                received_bytes *= 1 - lost_count / segment_count
        session.missing_bytes -= received_bytes
        return arrival

    def _draw_loss_count(self, segment_count: int, loss: float) -> int:
        """Return a binomial sample of the lost segments, by drawing the geometric gaps between losses."""
        if loss >= 1:
            return segment_count
        lost_count, scale = -1, math.log1p(-loss)
        while segment_count >= 0:
            segment_count -= 1 + int(math.log1p(-self._random.random()) / scale)
            lost_count += 1
        return lost_count

    def _finish_transmission(self, transmission: tuple[_Session, Window]) -> None:
        """Make the channel idle, and start the session's timer if its checkpoint has been sent."""
        if self.sender.is_paused:
            self.sender.defer_event(self._finish_transmission, transmission)
            return
        session, window = transmission
        now, agent = self._events.now, self.sender.agent
        self.is_busy = False
        if session.transfer in self._sessions:
            if session.unsent_bytes:
                self._requeue_or_fail(session)
            elif not self._settings.acknowledge:
                del self._sessions[session.transfer]
                agent.transfers.acknowledge_transfer(session.transfer, None, now)
            elif session not in self._retransmission_queue:
                session.timer.start(now, window, self._return_timeline, agent.processing_margin_s)
                self._schedule_timeout(session)
        agent.ready_neighbours.add(self.receiver.agent.number)
        self.sender.flush_agent()

    def _handle_timeout(self, session: _Session) -> None:
        """Retransmit the checkpoint or fail the transfer, unless the timer was stopped or postponed."""
        if self.sender.is_paused:
            self.sender.defer_event(self._handle_timeout, session)
        elif session.timer.deadline <= self._events.now and session.transfer in self._sessions:
            session.timer.on_timeout()
            self._requeue_or_fail(session)
            self.sender.flush_agent()

    def _requeue_or_fail(self, session: _Session) -> None:
        """Queue the incomplete `session` for this contact or the next, or else fail its transfer."""
        agent, now, transfer = self.sender.agent, self._events.now, session.transfer
        if transfer not in self._sessions:
            return
        session.timer.stop()
        if session.timer.should_retransmit(
            self.window is not None, lambda: agent.transfers.should_resume_transfer(transfer, now)
        ):
            self._retransmission_queue.append(session)
            agent.ready_neighbours.add(self.receiver.agent.number)
        else:
            del self._sessions[transfer]
            agent.transfers.fail_transfer(transfer, now, session.timer.is_exhausted)

    def abandon_transfer(self, transfer: Transfer) -> None:
        """Discard the session of `transfer` and its pending report: the return link may never open."""
        if session := self._sessions.pop(transfer, None):
            self.return_channel._pending_reports.pop(session, None)

    # Receiving

    def _receive_checkpoint(self, session: _Session) -> None:
        """Pass the block to the receiver's agent if it is newly complete, and respond with a report."""
        receiver = self.receiver
        if receiver.is_paused:
            if receiver.reserve_buffer(session, session.total_bytes):
                receiver.defer_event(self._receive_checkpoint, session)
            elif session.declined_indices is None:
                session.missing_bytes = session.total_bytes
        elif not receiver.fault_count:
            if session.missing_bytes < 1 and session.declined_indices is None:
                copies = [
                    Bundle(bundle.id, bundle.size, bundle.expires, bundle.flow, note)
                    for bundle, note in zip(session.transfer.bundles, session.transfer.notes, strict=True)
                ]
                session.declined_indices = receiver.agent.admission.receive_bundles(
                    self.sender.agent.number, copies, self._events.now
                )
            if self._settings.acknowledge:
                self.return_channel._send_report(session, session.missing_bytes)
            receiver.flush_agent()

    def _send_report(self, session: _Session, missing_bytes: float) -> None:
        """Report on a `session` of the return channel. With a plan, queue the report until link up."""
        if self.window is None:
            if self._return_timeline and session.transfer in self.return_channel._sessions:
                self._pending_reports[session] = missing_bytes
        elif (window := self._get_actual_window(self._events.now)) and not self._draw_loss(window):
            self._events.schedule_at(
                self._events.now + window.delay, self.return_channel._receive_report, (session, missing_bytes)
            )

    def _receive_report(self, report: tuple[_Session, float]) -> None:
        """Complete the transfer if no byte is missing, or else retransmit the missing bytes."""
        session, missing_bytes = report
        if self.sender.is_paused:
            self.sender.defer_event(self._receive_report, report)
        elif session.transfer in self._sessions:
            agent, now, declined = self.sender.agent, self._events.now, session.declined_indices
            if missing_bytes < 1:
                del self._sessions[session.transfer]
                agent.transfers.acknowledge_transfer(
                    session.transfer, RangeSet.from_values(declined) if declined else None, now
                )
            elif not session.unsent_bytes:
                agent.control.record_activity(self.receiver.agent.number, now)
                session.unsent_bytes = missing_bytes
                session.timer.on_partial_response()
                self._requeue_or_fail(session)
            self.sender.flush_agent()
