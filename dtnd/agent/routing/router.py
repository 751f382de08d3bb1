"""The base class of routers, with a default transmission queue for each neighbour."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, ClassVar

from dtnd.agent.algorithm import Algorithm
from dtnd.agent.bundle import Bundle, Neighbour, Note, Transfer
from dtnd.agent.node_view import NodeView

_MAX_DEFERRALS = 64
"""For one block and one queue. After the controller defers this many bundles, the rest are not offered."""


def map_notes(transform: Callable[[Note], Note], notes: list[Note]) -> list[Note]:
    """Return `transform(note)` for each of `notes`. Equal consecutive notes share one result."""
    return list(chain.from_iterable([transform(note)] * len(list(run)) for note, run in groupby(notes)))


def _get_queue_key(bundle: Bundle, neighbour: Neighbour) -> tuple[int, int]:
    """Return the rank and the service of `bundle`. The lowest rank is sent first.

    Ranks order by priority. Within a priority, the rank is even if `neighbour` is the destination, else odd.
    """
    flow = bundle.flow
    return (flow.destination != neighbour.number) - 2 * flow.priority, flow.service


def _has_conflicting_transfer(bundle: Bundle, transfer: Transfer) -> bool:
    """Return whether an active transfer of `bundle` prevents adding it to `transfer`.

    A copy may be replicated to several neighbours at once, but moves to only one.
    """
    return transfer.is_move or any(
        other.is_move or other.neighbour is transfer.neighbour for other in bundle.active_transfers
    )


class _Candidates:
    """The bundles to consider for one neighbour. Entries that are no longer stored are skipped lazily."""

    def __init__(self) -> None:
        self.queues: defaultdict[tuple[int, int], deque[Bundle]] = defaultdict(deque)
        """By rank and service. Within a rank, the service that most recently filled a block comes last."""
        self.deferred: list[Bundle] = []
        """The bundles that the controller did not permit. They wait for `Router.retry`."""
        self.added_count = 0
        """The bundles ever queued, which bounds the number of stale entries."""


class Router(Algorithm):
    """Override `forwards`. With its own index, a router overrides `queue_bundles` to `fill_transfer`."""

    replicates: ClassVar[bool] = False
    """Whether a neighbour gets a replica while this node keeps its copy. Otherwise the only copy moves."""

    def __init__(self, node: NodeView, name: str, settings: Any) -> None:
        self._candidates: dict[int, _Candidates] = {}
        super().__init__(node, name, settings)

    def forwards(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        """Return whether to send `bundle` to `neighbour`, which is in contact and is not its destination.

        It is called once per contact for each bundle. Call `reconsider` when the results may have changed.
        """
        return False

    def candidates(self, neighbour: Neighbour) -> Iterable[Bundle]:
        """Return the stored bundles to consider when a contact opens, best first. A subset saves time."""
        return self.node.buffer.bundles.values()

    def should_wait_for_neighbour(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        """Return whether partly sent `bundle` resumes in the next contact, instead of being rerouted."""
        plan = self.node.plan
        window = plan[self.node.number, neighbour.number].get_next_window(now) if plan else None
        return window is not None and window.start < bundle.expires

    def queue_bundles(self, bundles: list[Bundle], now: float) -> None:
        """Queue `bundles` for forwarding. They are newly stored, or a transfer returned them."""
        node = self.node
        for number, candidates in list(self._candidates.items()):
            if candidates.added_count > 2 * len(node.buffer) + 1000:
                del self._candidates[number]  # Frees the stale entries; `fill_transfer` rebuilds the rest.
            elif self._add_candidates(candidates, bundles, node.neighbours[number]):
                node.ready_neighbours.add(number)
        node.ready_neighbours.update(node.active_neighbours.keys() - self._candidates.keys())

    def withdraw_bundles(self, bundles: list[Bundle]) -> None:
        """Dequeue `bundles`, which were dropped or sent without this router. The default queues skip them."""

    def reconsider(self, neighbour: Neighbour) -> None:
        """Evaluate every stored bundle again for `neighbour`."""
        self._candidates.pop(neighbour.number, None)
        if neighbour.window:
            self.node.ready_neighbours.add(neighbour.number)

    def retry(self, neighbour: Neighbour) -> None:
        """Requeue the bundles that the controller deferred: the free capacity of `neighbour` has changed."""
        if candidates := self._candidates.get(neighbour.number):
            while candidates.deferred:
                bundle = candidates.deferred.pop()
                candidates.queues[_get_queue_key(bundle, neighbour)].appendleft(bundle)
        self.node.ready_neighbours.add(neighbour.number)

    def fill_transfer(self, transfer: Transfer, now: float) -> None:
        """Add to `transfer` the next bundles for its neighbour."""
        neighbour = transfer.neighbour
        candidates = self._candidates.get(neighbour.number)
        if candidates is None:
            candidates = self._candidates[neighbour.number] = _Candidates()
            self._add_candidates(candidates, self.candidates(neighbour), neighbour)
        arrival = now + (neighbour.window.delay if neighbour.window else 0)
        for key in sorted(candidates.queues, key=itemgetter(0)):
            is_relayed, queue, remaining_deferrals = key[0] & 1, candidates.queues[key], _MAX_DEFERRALS
            while queue and remaining_deferrals:
                bundle = queue.popleft()
                if (
                    not bundle.is_stored
                    or (bundle.active_transfers and _has_conflicting_transfer(bundle, transfer))
                    or bundle.expires <= arrival
                    or (self.replicates and bundle.id in neighbour.known_ids)
                    or (is_relayed and not self.forwards(bundle, neighbour, now))
                ):
                    continue
                if not transfer.add([bundle]):
                    if transfer.is_full:
                        queue.appendleft(bundle)
                    else:
                        candidates.deferred.append(bundle)
                        remaining_deferrals -= 1
                if transfer.is_full:
                    candidates.queues[key] = candidates.queues.pop(key)  # Round robin between services.
                    return

    def _add_candidates(
        self, candidates: _Candidates, bundles: Iterable[Bundle], neighbour: Neighbour
    ) -> bool:
        """Queue those of `bundles` for other nodes that `neighbour` lacks. Return whether there were any."""
        number, boundaries = self.node.number, neighbour.known_ids.boundaries
        # This inlines `b.id not in neighbour.known_ids`, since it may run over the whole buffer.
        missing = [
            b for b in bundles if not bisect_right(boundaries, b.id) & 1 and b.flow.destination != number
        ]
        if missing:
            candidates.added_count += len(missing)
            for bundle in self.node.controller.order(missing, neighbour):
                candidates.queues[_get_queue_key(bundle, neighbour)].append(bundle)
        return bool(missing)
