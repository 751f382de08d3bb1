"""A node's links: for each neighbour, its contact schedule, its control session and its data link."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from dtnd.agent.agent import Agent
from dtnd.cla.base import AdapterContext, ConvergenceLayerAdapter, Link
from dtnd.cla.control_channel import ControlSession, ControlSocket
from dtnd.cla.datagram_port import AddressTable
from dtnd.cla.registry import load_adapter_class
from dtnd.cla.sockets import Address
from dtnd.link.model import iter_link_changes
from dtnd.link.peer import Peer, compute_guard_time
from dtnd.processing.forwarding import Forwarder
from dtnd.processing.reception import BlockReceiver
from dtnd.scenario.plan import Plan, Window
from dtnd.system.log import log
from dtnd.wire.messages import Message

_START_GUARD_S = 0.02
"""A shaper on another host opens its window slightly later, and would drop the first packets."""


class ContactSchedule:
    """Follows the planned contacts to one neighbour in real time."""

    def __init__(self, peer: Peer, speed: float, now: float) -> None:
        self._peer, self._speed = peer, speed
        self.apply_plan_update(now)

    def apply_plan_update(self, now: float) -> None:
        """Follow `peer.outbound` from `now` on. An open contact that it lacks closes at `now`."""
        peer = self._peer
        closing = [(now, None)] if peer.window and not peer.outbound.get_window_at(now) else []
        self._changes: Iterator[tuple[float, Window | None]] = chain(
            closing, iter_link_changes(peer.outbound, now)
        )
        self._load_next_change(now)

    def _load_next_change(self, now: float) -> None:
        """Set `deadline` to the next link change.

        A future opening off loopback is delayed by a guard time.
        """
        self.deadline, self._next_window = next(self._changes, (math.inf, None))
        if self._next_window and self.deadline > now and not (self._peer.window or self._peer.is_loopback):
            self.deadline += compute_guard_time(self._next_window, _START_GUARD_S * self._speed)

    def advance_time(self, now: float) -> Iterator[Window | None]:
        """Set `peer.window` to each contact that has opened by `now`, or None for a closing, and yield it."""
        peer = self._peer
        while self.deadline <= now:
            window = self._next_window
            if window and window.end <= now:
                # A clock step may have skipped millions of a repeating plan's windows.
                window, self._changes = None, iter_link_changes(peer.outbound, now)
            if window != peer.window:
                if not (window and peer.window):
                    log.info("contact with %s %s at %.1f s", peer.name, "opens" if window else "ends", now)
                peer.window = window
                yield window
            self._load_next_change(now)


class Adjacency(NamedTuple):
    """One neighbour's contact schedule, control session and data link."""

    peer: Peer
    schedule: ContactSchedule
    control: ControlSession
    link: Link


class LinkManager:
    """Passes contacts, control messages and polls to each adjacency."""

    def __init__(self, context: AdapterContext, agent: Agent, is_overloaded: Callable[[], bool]) -> None:
        """Bind the node's UDP ports. While `is_overloaded()`, the LTP port is not read."""
        self._context, self._agent = context, agent
        self._ltp_port = context.open_port("ltp_port")
        self._ltp_port.should_pause = is_overloaded
        udp = context.socket_pool.acquire_socket((context.host, context.config.control_port), "control_port")
        self.control_socket = ControlSocket(context.exit_stack.enter_context(udp))
        self._control_sessions: AddressTable[ControlSession] = AddressTable(context.network)
        self._adapters: dict[type, ConvergenceLayerAdapter[Link]] = {}
        self.adjacencies: dict[int, Adjacency] = {}

    def add_neighbour(self, peer: Peer, forwarder: Forwarder, receiver: BlockReceiver) -> None:
        """Open the link to `peer` through the adapter for its transport."""
        context, clock = self._context, self._context.clock
        if (adapter_class := load_adapter_class(peer.settings.transport)) not in self._adapters:
            self._adapters[adapter_class] = adapter_class(context)
        link = self._adapters[adapter_class].open_link(peer, forwarder, receiver)
        # Every link is reachable on the LTP port, so that a transport mismatch is counted for its neighbour.
        self._ltp_port.receivers.add_peer(peer, None, link)
        control = ControlSession(peer, self._agent, context.network, clock, self.control_socket)
        self._control_sessions.add_peer(
            peer, None if peer.is_third_party else peer.config.control_port, control
        )
        self.adjacencies[peer.number] = Adjacency(
            peer, ContactSchedule(peer, clock.speed, clock.get_time()), control, link
        )

    def start_adapters(self) -> None:
        for adapter in self._adapters.values():
            adapter.start()

    @property
    def unknown_source_count(self) -> int:
        """The number of datagrams from addresses that belong to no neighbour."""
        port_counts = [port.receivers.unknown_source_count for port in self._context.ports.values()]
        return sum(port_counts) + self._control_sessions.unknown_source_count

    def update_readers(self) -> None:
        for port in self._context.ports.values():
            port.update_reader()

    def follow_plan(self, now: float) -> None:
        """Notify the agent and the links of each contact that has opened or closed by `now`."""
        for peer, schedule, control, link in self.adjacencies.values():
            for window in schedule.advance_time(now) if schedule.deadline <= now else ():
                control.clear_queue()
                self._agent.set_contact(peer.number, window, now)
                link.set_contact(window, now)

    def apply_plan_update(self, plan: Plan, now: float) -> None:
        """Replace the planned contacts of every link with those of `plan`, from `now` on."""
        for peer, schedule, control, _ in self.adjacencies.values():
            peer.outbound, peer.inbound = (
                plan[peer.local_number, peer.number],
                plan[peer.number, peer.local_number],
            )
            control.update_plan_checksum()
            schedule.apply_plan_update(now)
        self.follow_plan(now)
        for adjacency in self.adjacencies.values():
            adjacency.link.apply_plan_update(now)

    def receive_control_datagram(self, datagram: bytes, address: Address) -> None:
        if self._context.scheduler.is_running and (session := self._control_sessions.find_value(address)):
            # An advertisement counts every block acknowledged before it, so those reports must be read first.
            self._ltp_port.read_datagrams()
            session.receive_datagram(datagram, self._context.clock.get_time())

    def queue_messages(self, messages: list[tuple[int, Message]]) -> None:
        """Queue each control message for the neighbour whose node number accompanies it."""
        for number, message in messages:
            self.adjacencies[number].control.queue_message(message)

    def send_pending_data(self, now: float) -> list[float]:
        """Send what each link allows, control messages first. Return the times at which to call again."""
        adjacencies, cancelled = self.adjacencies.values(), self._agent.abandoned_transfers
        for _, _, control, link in adjacencies:
            control.send_queued_messages(now)
            link.send_pending_data(now)
        while cancelled:
            transfer = cancelled.pop()
            self.adjacencies[transfer.neighbour.number].link.cancel_transfer(transfer)
        return [
            min(schedule.deadline, control.deadline, link.deadline)
            for _, schedule, control, link in adjacencies
        ]
