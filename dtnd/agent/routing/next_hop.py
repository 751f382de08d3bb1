"""The base class of the learning routers: a single copy, whose next hop is selected anew for each block."""

import heapq
from collections import OrderedDict
from itertools import count, islice
from typing import Any, Literal, NamedTuple

from dtnd.agent.bundle import Bundle, Neighbour, Transfer, get_flow_and_note, split_runs
from dtnd.agent.routing.router import Router
from dtnd.scenario.model import Table, TimerPeriod

_HOPS_PER_LIFETIME = 255
"""The hop count at which the loop backoff reaches the bundle's whole lifetime."""


class _QueueKey(NamedTuple):
    """The inputs of next hop selection, and the service, so that its backlog blocks no other service."""

    priority: int
    destination: int
    previous_hop: int
    """The node that sent the bundles, or 0 at their source."""
    service: int


def _get_queue_key(bundle: Bundle) -> _QueueKey:
    flow, path = bundle.flow, bundle.note.path
    return _QueueKey(flow.priority, flow.destination, path[-1] if path else 0, flow.service)


class NextHopSettings(Table):
    memory: Literal["remember", "reset"] = "remember"
    """At a contact's end, "remember" keeps the neighbour's learned values and "reset" discards them."""
    direct: bool = True
    """Whether a destination that is in contact is always the next hop, regardless of the learned values."""
    longest_rest: TimerPeriod = 60.0
    """Maximum backoff of a looping bundle at one node. A new contact ends the backoff early."""


class NextHopRouter(Router):
    """Override `choose`. Bundles wait in queues, and each queue has at most one selected next hop."""

    settings: NextHopSettings

    def __init__(self, *arguments: Any) -> None:
        self.hold_time_s = 0.0
        """The queueing delay of the bundle that was sent last."""
        self._queues: dict[_QueueKey, OrderedDict[Bundle, float]] = {}
        """Each queue maps its bundles to the times at which they entered it."""
        self._next_hops: dict[_QueueKey, int] = {}
        self._deferred: dict[Bundle, None] = {}
        """An ordered set of the bundles that are in backoff, and so in no queue."""
        self._backoff_heap: list[tuple[float, int, Bundle]] = []
        self._sequence_numbers = count()
        super().__init__(*arguments)

    def choose(self, destination: int, previous: int, neighbours: list[int]) -> int:
        """Return one of the active `neighbours`. `previous` is the previous hop, or 0 at the source."""
        raise NotImplementedError

    def reset_neighbour(self, number: int) -> None:
        """Discard the learned values of neighbour `number`."""

    def queue_bundles(self, bundles: list[Bundle], now: float) -> None:
        node, settings = self.node, self.settings
        for run in split_runs(bundles, get_flow_and_note):
            flow, note = get_flow_and_note(run[0])
            is_looping = node.number in note.path or note.hops >= len(node.topology.names)
            if is_looping and not (settings.direct and flow.destination in node.active_neighbours):
                # Without backoff, a bundle with no route would loop at the full link rate. The fourth
                # power makes the backoff negligible for the first few loops, which learning needs.
                reserved_s = flow.lifetime * (1 - min(1.0, note.hops / _HOPS_PER_LIFETIME) ** 4)
                for bundle in run:
                    if bundle.expires - reserved_s > now:
                        self._defer_bundle(
                            bundle, min(bundle.expires - reserved_s, now + settings.longest_rest)
                        )
                run = [bundle for bundle in run if bundle.expires - reserved_s <= now]
            if run:
                self._enqueue_run(run, now)

    def _enqueue_run(self, run: list[Bundle], now: float) -> None:
        """Append `run`, whose bundles share a flow and a note, to its queue."""
        key = _get_queue_key(run[0])
        self._queues.setdefault(key, OrderedDict()).update(dict.fromkeys(run, now))
        if key not in self._next_hops:
            self._select_next_hop(key)

    def _select_next_hop(self, key: _QueueKey) -> None:
        """Select the next hop of the queue `key`, if any contact is open. Prefer responsive neighbours."""
        node, active = self.node, self.node.active_neighbours
        if not active:
            return
        responsive = [number for number, neighbour in active.items() if not neighbour.is_silent]
        if len(responsive) < len(active):
            node.ready_neighbours.update(active)  # This makes the agent query the silent neighbours.
        neighbours = responsive or list(active)
        is_direct = self.settings.direct and key.destination in neighbours
        self._next_hops[key] = next_hop = (
            key.destination if is_direct else self.choose(key.destination, key.previous_hop, neighbours)
        )
        node.ready_neighbours.add(next_hop)

    def _defer_bundle(self, bundle: Bundle, until: float) -> None:
        """Keep `bundle` out of the queues until the time `until`, or until a contact opens."""
        self._deferred[bundle] = None
        heapq.heappush(self._backoff_heap, (until, next(self._sequence_numbers), bundle))
        self.node.timers.advance_deadline("backoff", until, self._requeue_due_bundles)

    def _requeue_due_bundles(self, now: float) -> None:
        heap = self._backoff_heap
        while heap and heap[0][0] <= now:
            bundle = heapq.heappop(heap)[2]
            if bundle in self._deferred:
                del self._deferred[bundle]
                self._enqueue_run([bundle], now)
        if heap:
            self.node.timers.set("backoff", heap[0][0], self._requeue_due_bundles)

    def withdraw_bundles(self, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            key = _get_queue_key(bundle)
            self._deferred.pop(bundle, None)
            if queue := self._queues.get(key):
                queue.pop(bundle, None)
                if not queue:
                    del self._queues[key]
                    self._next_hops.pop(key, None)

    def reconsider(self, neighbour: Neighbour) -> None:
        # `active_neighbours` is not updated yet, so `fill_transfer` selects the new next hops.
        self._next_hops.clear()
        if self._queues:
            self.node.ready_neighbours.update(self.node.active_neighbours)
        super().reconsider(neighbour)

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        for run in split_runs(self._deferred, get_flow_and_note):
            self._enqueue_run(run, now)
        self._deferred.clear()
        self._backoff_heap.clear()

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        if self.settings.memory == "reset":
            self.reset_neighbour(neighbour.number)

    def retry(self, neighbour: Neighbour) -> None:
        if self._queues:
            self.node.ready_neighbours.add(neighbour.number)

    def fill_transfer(self, transfer: Transfer, now: float) -> None:
        if len(self._next_hops) < len(self._queues):
            for key in [key for key in self._queues if key not in self._next_hops]:
                self._select_next_hop(key)
        keys = [key for key, number in self._next_hops.items() if number == transfer.neighbour.number]
        # A served queue is reinserted last in `_next_hops`, which gives round robin within a priority.
        for key in sorted(keys, key=lambda key: -key.priority):
            queue = self._queues[key]
            initial_length = len(queue)
            self._fill_from_queue(transfer, queue, now)
            if len(queue) < initial_length:
                del self._next_hops[key]
                if queue:
                    self._select_next_hop(key)
                else:
                    del self._queues[key]
            if transfer.is_full:
                return

    def _fill_from_queue(self, transfer: Transfer, queue: OrderedDict[Bundle, float], now: float) -> None:
        """Move bundles from the front of `queue` to `transfer`. Defer those that would expire in transit."""
        window = transfer.neighbour.window
        arrival = now + (window.delay if window else 0.0)
        batch_size = 2
        while queue and not transfer.is_full:
            batch_size *= 2  # The number of bundles examined stays proportional to the number added.
            batch = []
            for bundle in list(islice(queue, batch_size)):
                if bundle.expires > arrival:
                    batch.append(bundle)
                else:
                    del queue[bundle]
                    self._defer_bundle(bundle, bundle.expires)
            added_count = transfer.add(batch) if batch else 0
            for bundle in batch[:added_count]:
                self.hold_time_s = now - queue.pop(bundle)
            if added_count < len(batch):
                return
