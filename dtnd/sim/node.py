"""The driver of one agent in virtual time."""

import math
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from random import Random
from typing import Any

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import TRAFFIC_SERVICE, Bundle, split_runs
from dtnd.agent.record import RunRecord
from dtnd.agent.workload import Workload
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Window
from dtnd.scenario.traffic import Message
from dtnd.sim.channel import Channel
from dtnd.sim.events import Action, EventQueue

SOCKET_BUFFER_BYTES = 16 << 20
"""The receive buffer that a daemon requests. It holds the blocks that arrive during a pause."""


class _Channels(dict[int, Channel]):
    """By neighbour. Most pairs of a large mobile network never meet, so each is built on first use."""

    def __init__(self, build_channel: Callable[[int], Channel]) -> None:
        self._build_channel = build_channel

    def __missing__(self, number: int) -> Channel:
        self[number] = channel = self._build_channel(number)
        return channel


class SimulatedNode:
    """An agent with its traffic, its outgoing channels and its faults."""

    def __init__(
        self, network: Network, name: str, events: EventQueue, nodes: dict[int, "SimulatedNode"]
    ) -> None:
        self.name = name
        self._network = network
        self.agent = Agent(network, name, Random(f"node {name} {network.scenario.seed}"))
        self.workload = Workload(self.agent, RunRecord(self.agent.number))
        self._loss_random = Random(f"loss {name} {network.scenario.seed}")
        self.channels = _Channels(
            lambda number: Channel(self, nodes[number], self._network, events, self._loss_random)
        )
        self.fault_count = 0
        """The faults that are in effect. The node runs only while this is zero."""
        self.is_paused = False
        """Whether it is stopped with its memory and its sockets intact."""
        self._deferred: list[tuple[Action, Any]] = []
        self._buffered_blocks: set[object] = set()
        self._buffered_bytes = 0.0
        self._events = events
        self._timer_deadline = math.inf
        self._missed_messages: list[Message] = []
        self._has_lost_memory = False

    def reseed_generators(self, salt: int) -> None:
        """Change the random draws of the node's algorithms and outgoing links. The traffic is unchanged."""
        for generator in (self.agent.random, self._loss_random):
            generator.seed(f"{generator.random()} {salt}")

    def apply_plan_update(self, network: Network) -> None:
        """Give the agent the planned contacts of `network`, and the outgoing channels the actual ones too."""
        self.agent.apply_plan_update(network.planned, self._events.now)
        self._network = network
        for channel in self.channels.values():
            channel.apply_plan_update(network)
        self._events.schedule_when_idle(SimulatedNode.flush_agent, self)

    def set_contact(self, number: int, window: Window | None) -> None:
        """Open the link to neighbour `number` for `window`, or close it if `window` is None."""
        channel, agent = self.channels[number], self.agent
        previous_window, channel.planned_window = channel.planned_window, window
        if window != previous_window and not self.fault_count:
            channel.set_window(window)
            if agent.control.outbox:
                self._events.schedule_at(0.0, SimulatedNode._send_messages, self)
            # Sending waits for the greetings of this instant, which makes a query unnecessary.
            if agent.ready_neighbours or agent.buffer.has_changed or agent.deadline < self._timer_deadline:
                self._events.schedule_when_idle(SimulatedNode.flush_agent, self)

    def offer_message(self, message: Message) -> None:
        """Offer a message of the scenario's traffic, or keep it until the node's faults end."""
        if self.fault_count:
            self._missed_messages.append(message)
        else:
            self.workload.offer_message(message, self._events.now)
            self.flush_agent()

    def flush_agent(self) -> None:
        """Perform the agent's pending deliveries, transfers and control messages, and arm its timer."""
        agent = self.agent
        if self.fault_count:
            return
        if agent.inbox.ready_services:
            self._consume_arrivals()
        ready, channels = agent.ready_neighbours, self.channels
        while ready:
            channel = channels[ready.pop()]
            if not channel.is_busy:
                channel.send_pending_data()
        while agent.abandoned_transfers:
            transfer = agent.abandoned_transfers.pop()
            channels[transfer.neighbour.number].abandon_transfer(transfer)
        if agent.buffer.has_changed:
            agent.control.advertise_capacity(self._events.now)
        if agent.control.outbox:
            self._send_messages()
        if (
            agent.timers.next_deadline < self._timer_deadline
            or agent.buffer.next_expiry < self._timer_deadline
        ):
            self._timer_deadline = agent.deadline
            self._events.schedule_at(self._timer_deadline, self._handle_timer, self._timer_deadline)

    def _consume_arrivals(self) -> None:
        """Deliver the scenario's traffic that waits in the inbox."""
        agent, workload, now = self.agent, self.workload, self._events.now
        if agent.inbox.completed_reassemblies:
            agent.admission.complete_reassemblies(now)
        workload.consume_bundles(workload.collect_bundles(), now)
        while agent.inbox.reassemblies and (reassembled := agent.inbox.pop_reassembled(TRAFFIC_SERVICE)):
            workload.consume_bundles([reassembled], now)
            agent.retention.remove_delivered(reassembled.fragments, now)
            workload.consume_bundles(workload.collect_bundles(), now)

    def _send_messages(self) -> None:
        outbox, self.agent.control.outbox = self.agent.control.outbox, []
        for number, entries in groupby(outbox, itemgetter(0)):
            self.channels[number].send_messages([message for _, message in entries])

    def _handle_timer(self, deadline: float) -> None:
        """Run the agent's timers, unless an earlier deadline has superseded `deadline`."""
        if deadline == self._timer_deadline:
            self._timer_deadline = math.inf
            if not self.fault_count:
                self.agent.handle_timers(self._events.now)
                self.flush_agent()

    def defer_event(self, action: Action, argument: Any) -> None:
        """Call `action(argument)` when the pause ends."""
        self._deferred.append((action, argument))

    def reserve_buffer(self, block: object, size: float) -> bool:
        """Return whether `block` fits the socket buffer of this paused node. A retransmission is free."""
        if block not in self._buffered_blocks:
            if self._buffered_bytes + size > SOCKET_BUFFER_BYTES:
                return False
            self._buffered_blocks.add(block)
            self._buffered_bytes += size
        return True

    def _run_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        self._buffered_blocks.clear()
        self._buffered_bytes = 0.0
        for action, argument in deferred:
            action(argument)

    def begin_fault(self, loses_memory: bool) -> None:
        """Stop the node until `end_fault`. Incoming packets are buffered, unless `loses_memory` is set."""
        self.fault_count += 1
        self.is_paused = not (loses_memory or self._has_lost_memory)
        if loses_memory and not self._has_lost_memory:
            self._has_lost_memory = True
            for channel in self.channels.values():
                channel.abort_sessions()
            self.agent.control.outbox.clear()
            self._run_deferred()

    def end_fault(self) -> None:
        """Resume after the last fault. Like a daemon, offer the missed messages with their original times."""
        self.fault_count -= 1
        if self.fault_count:
            return
        is_restart, self.is_paused = self._has_lost_memory, False
        if is_restart:
            self._restart_agent()
        for channel in list(self.channels.values()):
            channel.restore_planned_window()
        if is_restart:
            self.agent.control.query_neighbours(self._events.now)
        self.agent.handle_timers(self._events.now)
        self._run_deferred()
        missed_messages, self._missed_messages = self._missed_messages, []
        for message in missed_messages:
            self.offer_message(message)
        self.flush_agent()

    def _restart_agent(self) -> None:
        """Replace the agent with one that has only the state that a daemon persists."""
        old, now = self.agent, self._events.now
        self.agent = agent = Agent(self._network, self.name, old.random)
        agent.accounting.counters, agent.admission.next_id = old.accounting.counters, old.admission.next_id
        agent.restore_learned(old.save_learned())
        for until, ids in old.arrived_ids.pages.items():
            agent.history.add_arrived_ids(until, ids)
        for run in split_runs(old.buffer):
            agent.retention.add_bundles([Bundle(b.id, b.size, b.expires, b.flow, b.note) for b in run], now)
        self.workload = Workload(agent, self.workload.record)
        self._has_lost_memory = False
        for channel in list(self.channels.values()):
            channel.return_channel.discard_partial_blocks()
