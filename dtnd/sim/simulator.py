"""Runs a scenario in virtual time."""

import copy
import gc
import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import chain, starmap, takewhile
from operator import itemgetter
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.agent.workload import get_sampling_interval
from dtnd.backends import check_backend
from dtnd.link.model import iter_link_changes
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Plan, Timeline, Window
from dtnd.scenario.traffic import iter_messages
from dtnd.sim.events import EventQueue
from dtnd.sim.node import SimulatedNode

_LinkChange = tuple[float, Pair, Window | None]
_END_OF_STREAM: Any = (math.inf,)
_get_time = itemgetter(0)


def iter_network_changes(
    network: Network, start: float = 0.0, open_pairs: Collection[Pair] = ()
) -> Iterator[_LinkChange]:
    """Yield in time order the planned openings and closings from `start` on, given the `open_pairs`."""

    def iterate_changes(pair: Pair, timeline: Timeline) -> Iterator[_LinkChange]:
        if pair in open_pairs and not timeline.get_window_at(start):
            yield start, pair, None
        for time, window in takewhile(
            lambda change: change[0] < duration, iter_link_changes(timeline, start)
        ):
            yield time, pair, window

    duration, plan = network.duration, network.planned
    streams = starmap(iterate_changes, (plan.timelines | {pair: plan[pair] for pair in open_pairs}).items())
    if plan.period:  # Merged lazily, so that memory does not grow with the number of plan periods.
        return iter(heapq.merge(*streams, key=_get_time))
    return iter(sorted(chain.from_iterable(streams), key=_get_time))


class Simulator:
    """The nodes of one run, and the schedule of link changes, samples, faults and traffic."""

    def __init__(
        self,
        network: Network,
        learned: Mapping[str, dict[str, Any]] | None = None,
        approximate: bool = False,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        if not approximate:
            check_backend(network, "sim")
        self.network = network
        self.events = EventQueue()
        self.nodes: dict[int, SimulatedNode] = {}
        for name, config in network.nodes.items():
            node = self.nodes[config.id] = SimulatedNode(network, name, self.events, self.nodes)
            node.agent.restore_learned((learned or {}).get(name, {}))
        self._progress = progress
        self._inputs: Iterator[Any] = iter(
            heapq.merge(self._build_actions(), iter_messages(network, network.duration), key=_get_time)
        )
        self._next_input: Any = next(self._inputs, _END_OF_STREAM)
        self._schedule_link_changes()

    def _build_actions(self) -> list[tuple[float, Callable[[], None]]]:
        """Return the samples and the starts and ends of faults, each with its time, in time order."""
        duration, interval = self.network.duration, get_sampling_interval(self.network)
        actions: list[tuple[float, Callable[[], None]]] = [
            (index * interval, self._sample_nodes) for index in range(round(duration / interval))
        ]
        for fault in self.network.scenario.faults:
            node = self.nodes[self.network.nodes[fault.node].id]
            actions += (
                (fault.at, partial(node.begin_fault, fault.action != "pause")),
                (fault.end_time, node.end_fault),
            )
        return sorted((action for action in actions if action[0] < duration), key=_get_time)

    def _sample_nodes(self) -> None:
        for node in self.nodes.values():
            node.workload.record_sample(self.events.now)
        if self._progress:
            self._progress(self.events.now)

    def _schedule_link_changes(self) -> None:
        """Replace the pending link changes with those of the current plan, from the current time on."""
        open_pairs = {
            (sender, receiver): None
            for sender, node in self.nodes.items()
            for receiver, channel in node.channels.items()
            if channel.planned_window
        }
        self._changes = iter_network_changes(self.network, self.events.now, open_pairs)
        self._next_change = next(self._changes, _END_OF_STREAM)

    def apply_plan_update(self, planned: Plan, actual: Plan) -> None:
        """Replace the contacts from the current virtual time on. Call it between calls of `run_until`.

        Agents get only `planned`. An opportunistic run ignores it, since its links follow `actual`.
        A block that is already being transmitted keeps the arrival time that the previous plan gave it.
        """
        network = copy.copy(self.network)
        network.planned, network.actual = actual if network.scenario.opportunistic else planned, actual
        for node in self.nodes.values():
            node.apply_plan_update(network)
        self.network = network
        self._schedule_link_changes()

    def run_until(self, end: float) -> None:
        """Process everything before the scenario time `end`, which must not exceed the duration.

        At each instant the link changes come first, so that a contact is `[start, end)` for all else.
        """
        events, nodes = self.events, self.nodes
        while (time := min(self._next_change[0], self._next_input[0])) < end:
            if time > events.now:
                events.run(time)
            if self._next_change[0] == time:
                _, (sender, receiver), window = self._next_change
                self._next_change = next(self._changes, _END_OF_STREAM)
                nodes[sender].set_contact(receiver, window)
            else:
                entry, self._next_input = self._next_input, next(self._inputs, _END_OF_STREAM)
                if len(entry) == 2:
                    entry[1]()
                else:
                    nodes[entry.source].offer_message(entry)
        events.run(end)

    def run(self) -> list[RunRecord]:
        """Run to the scenario's duration, and return each node's record."""
        self.run_until(self.network.duration)
        for node in self.nodes.values():
            node.workload.record_sample(self.network.duration)
        return [node.workload.finish_record() for node in self.nodes.values()]


def simulate(
    network: Network,
    learned: Mapping[str, dict[str, Any]] | None = None,
    progress: Callable[[float], None] | None = None,
    salt: int = 0,
    approximate: bool = False,
) -> list[RunRecord]:
    """Run `network` and return each node's record.

    `learned` maps node names to the learned state of an earlier run. `progress` receives the scenario time.
    A non-zero `salt` changes the random draws of algorithms and links, but not the traffic or the plan.
    `approximate` ignores the settings that the simulator cannot model, which otherwise raise UserError.
    """
    # With millions of live records, the default collection thresholds cost more than the simulation.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        simulator = Simulator(network, learned, approximate, progress)
        for node in simulator.nodes.values() if salt else ():
            node.reseed_generators(salt)
        return simulator.run()
    finally:
        gc.set_threshold(*thresholds)
