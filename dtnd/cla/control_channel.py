"""The control channel: pacing, authentication, limits, and clock and plan checks of control messages."""

import math
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast
from zlib import crc32

import asyncio_dgram

from dtnd.agent.agent import Agent
from dtnd.agent.hearsay import filter_unknown_nodes, get_schema_name, validate_detail, validate_state
from dtnd.cla.sockets import Address
from dtnd.errors import DecodeError
from dtnd.link.authentication import DatagramRejectedError
from dtnd.link.peer import Peer
from dtnd.processing.clock import CLOCK_TOLERANCE_S, Clock
from dtnd.scenario.network import Network
from dtnd.system.log import log
from dtnd.wire import control
from dtnd.wire.ids import RangeSet
from dtnd.wire.messages import Availability, Dcn, Icn, Message, Query, Receipts, State, Summary
from dtnd.wire.packing import pack

_MAX_QUEUED_MESSAGES = 4000
_MAX_ID_RANGES = 250_000
"""In a neighbour's summary, and in the node's delivery receipts."""
_MAX_RECEIPT_PAGES = 1024
_MAX_CPU_SHARE, _MAX_CPU_BURST_S = 0.5, 2.0
"""The CPU time that one neighbour's control messages may use. Further ones are ignored, as if lost."""
_ORDERED_KINDS: dict[type, type] = {Availability: Availability, Icn: Icn, Dcn: Icn}
"""A message of one of these types is ignored if a later one with the same value here has arrived."""


class ControlSocket:
    """The node's `control_port`."""

    def __init__(self, udp: socket.socket) -> None:
        self._socket = udp

    def send_datagram(self, datagram: bytes, address: Address) -> None:
        """Ignore a send error: control messages are soft state, and tolerate loss."""
        with suppress(OSError):
            self._socket.sendto(datagram, address)

    async def read_datagrams(self, on_datagram: Callable[[bytes, Address], None]) -> None:
        """Pass each datagram and its source address to `on_datagram`, until cancelled."""
        stream = await asyncio_dgram.from_socket(self._socket)
        try:
            # The stream's queue is unbounded, so this loop awaits nothing else.
            while True:
                with suppress(OSError):
                    datagram, address = await stream.recv()
                    on_datagram(datagram, cast(Address, address))
        finally:
            stream.close()


class ControlSession:
    """The control messages to and from one neighbour."""

    def __init__(
        self, peer: Peer, agent: Agent, network: Network, clock: Clock, control_socket: ControlSocket
    ) -> None:
        self._peer, self._agent, self._clock, self._socket = peer, agent, clock, control_socket
        self._node_names, self._time_zero = network.names, clock.time_zero if network.is_timed else 0
        self._authenticator = peer.create_authenticator("control")
        self._newest_serials: dict[type, int] = {}
        self._queue: deque[Message] = deque(maxlen=_MAX_QUEUED_MESSAGES)
        self._cpu_budget_time = 0.0
        self.clock_offset_s = 0.0
        """By how many real seconds the neighbour's clock appears to be ahead."""
        self.has_plan_mismatch = False
        self.update_plan_checksum()

    def update_plan_checksum(self) -> None:
        """Compute the checksum of the link's plan, speed and time zero, which both ends must agree on."""
        peer = self._peer
        timelines = [peer.outbound, peer.inbound][:: 1 if peer.local_number < peer.number else -1]
        values = [self._time_zero, self._clock.speed, *(timeline.period or 0 for timeline in timelines)]
        values += [value for timeline in timelines for window in timeline.windows for value in window]
        self._plan_checksum = crc32(pack([float(value) for value in values]))

    @property
    def has_clock_mismatch(self) -> bool:
        return abs(self.clock_offset_s) > CLOCK_TOLERANCE_S

    # Sending

    @property
    def deadline(self) -> float:
        return self._peer.pacer.next_send_time if self._queue else math.inf

    def queue_message(self, message: Message) -> None:
        """Queue `message`, split into datagrams, if a contact is open."""
        if self._peer.window:
            self._queue += control.split_into_pages(message)

    def clear_queue(self) -> None:
        self._queue.clear()

    def send_queued_messages(self, now: float) -> None:
        """Send as many as the link's pacer allows."""
        peer, epoch = self._peer, self._clock.epoch
        while self._queue and peer.pacer.next_send_time <= now:
            message = self._queue.popleft()
            if type(message) is Receipts:
                message = Receipts(message.until + epoch, message.boundaries)
            envelope = control.Envelope(peer.local_number, epoch + now, self._plan_checksum, message)
            datagram = self._authenticator.sign_datagram(control.encode(envelope))
            peer.pacer.on_datagrams_sent(len(datagram), 1, now)
            self._socket.send_datagram(datagram, (peer.host, peer.config.control_port))

    # Receiving

    def receive_datagram(self, datagram: bytes, now: float) -> None:
        """Pass the message in `datagram` to the agent, or count why it is rejected."""
        peer = self._peer
        try:
            if peer.is_third_party:
                raise DecodeError(
                    f"a control message, though its implementation is '{peer.config.implementation}'"
                )
            envelope = control.decode(datagram)
            # Only authenticated messages are charged, so that a forger cannot use up the neighbour's share.
            serial, wall_time, cpu_time = (
                self._authenticator.verify_datagram(datagram),
                time.monotonic(),
                time.thread_time(),
            )
            if self._cpu_budget_time > wall_time + _MAX_CPU_BURST_S / _MAX_CPU_SHARE:
                raise DatagramRejectedError("excess")
            try:
                self._handle_envelope(envelope, serial, now)
            finally:
                cost = (time.thread_time() - cpu_time) / _MAX_CPU_SHARE
                self._cpu_budget_time = max(self._cpu_budget_time, wall_time) + cost
        except DecodeError as error:
            peer.record_rejection("malformed", str(error))
        except DatagramRejectedError as error:
            peer.record_rejection(str(error), "a control message")
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            peer.record_rejection("malformed", f"an algorithm cannot process the message: {error!r}")

    def _handle_envelope(self, envelope: control.Envelope, serial: int, now: float) -> None:
        """Pass the message to the agent, unless it is from another sender or a later one supersedes it."""
        message, number = envelope.message, self._peer.number
        if envelope.sender != number:
            self._peer.record_rejection(
                "stranger", f"the sender is ipn:{envelope.sender}, expected ipn:{number}"
            )
            return
        self._check_clock_and_plan(envelope, now)
        if kind := _ORDERED_KINDS.get(type(message)):
            # Compare within one boot only: without a key, serial numbers are not authenticated.
            newest = self._newest_serials.get(kind, 0)
            if serial < newest and serial >> 64 == newest >> 64:
                return
            self._newest_serials[kind] = serial
        if type(message) is Receipts:
            message = Receipts(float(round(message.until - self._clock.epoch)), message.boundaries)
        self._agent.control.receive_messages(number, [self._validate_message(message)], now)

    def _validate_message(self, message: Message) -> Message:
        """Return `message`, reduced to what the agent may keep. Raise if it is invalid or exceeds a limit."""
        agent = self._agent
        if type(message) is Availability:
            validate_detail(message.detail)
        elif type(message) is State:
            schema = get_schema_name(message.algorithm, (agent.router, agent.controller))
            validate_state(schema, message.body)
            return State(message.algorithm, filter_unknown_nodes(schema, message.body, self._node_names))
        elif type(message) is Query and len(self._queue) > _MAX_QUEUED_MESSAGES // 4:
            raise DatagramRejectedError("excess")  # The previous response is still being sent.
        elif (
            type(message) is Summary
            and len(agent.neighbours[self._peer.number].known_ids.boundaries) > 2 * _MAX_ID_RANGES
        ):
            # Ignore the further ranges. The neighbour drops the resulting duplicates.
            return message._replace(boundaries=[])
        elif type(message) is Receipts and agent.history.receipts:
            pages = agent.history.receipts.pages
            if (len(pages) >= _MAX_RECEIPT_PAGES and message.until not in pages) or (
                sum([len(page.boundaries) for page in pages.values()]) > 2 * _MAX_ID_RANGES
            ):
                raise DatagramRejectedError("excess")
        return message

    def prune_summary(self) -> None:
        """Bound the ids that the neighbour is known to have, which only grow during a permanent contact."""
        neighbour = self._agent.neighbours[self._peer.number]
        if len(neighbour.known_ids.boundaries) > 4 * _MAX_ID_RANGES:
            neighbour.known_ids, neighbour.has_summary = RangeSet(), False

    def _check_clock_and_plan(self, envelope: control.Envelope, now: float) -> None:
        """Update `clock_offset_s` and `has_plan_mismatch`, and log a mismatch when it begins."""
        name, had_clock_mismatch = self._peer.name, self.has_clock_mismatch
        sent_at = envelope.time - self._clock.epoch
        # A link without a shaper lacks its planned delay, so any age from zero to that delay is on time.
        age = now - sent_at
        self.clock_offset_s = (
            -(age - min(max(age, 0), self._peer.get_inbound_delay(sent_at))) / self._clock.speed
        )
        self._clock.record_neighbour_offset(self.clock_offset_s)
        if self.has_clock_mismatch and not had_clock_mismatch:
            log.warning(
                "%s's clock is %+.1f s from this node's; check both, and --start", name, self.clock_offset_s
            )
        if envelope.plan_checksum != self._plan_checksum and not self.has_plan_mismatch:
            log.warning("%s has another plan, speed or time zero for this link; give both the same", name)
        self.has_plan_mismatch = envelope.plan_checksum != self._plan_checksum
