"""Under a replicating router: the eviction order of replicas, and the hand-over of primary copies."""

import math
from operator import itemgetter
from typing import Any

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion.smart.encounters import Encounters
from dtnd.agent.congestion.smart.route_forecast import RouteForecast, is_timely
from dtnd.agent.node_view import NodeView
from dtnd.wire.ids import ID_LIMIT
from dtnd.wire.messages import Summary

SENDER_COST_FACTOR = 2.0
"""A replica is sent to evict only replicas of this many times its cost, which prevents oscillation."""
RECEIVER_COST_FACTOR = 1.5
"""Lower than the sender's, whose information is slightly stale, and the bytes are already transmitted."""
_COST_FACTOR_PER_HOP = 4.0
_UNDELIVERABLE_COST = 1e30
_LOW_OCCUPANCY_DIVISOR = 64
_MAX_REPORTED_COUNTS = 100
_MAX_COST_STEPS = 12
_SCAN_BUDGET_PER_CALL = 64
"""In bundles."""
_ID_MODULUS = 2**31 - 1
"""Bundle ids are too wide for msgpack. A collision only distorts an estimate."""
_SUMMARY_DELAY_S = 60.0


class Replicas(Hooks):
    def __init__(self, node: NodeView, forecast: RouteForecast, encounters: Encounters) -> None:
        self._node = node
        self._forecast = forecast
        self._encounters = encounters
        self._copy_counts: dict[int, int] = {}
        self.hand_overs: dict[int, Transfer] = {}
        """By bundle id, the transfer with its primary copy. Its acknowledgement makes ours a replica."""
        self._ranking: list[tuple[float, Bundle]] = []
        """The stored replicas, by ascending cost."""
        self._replica_bytes = 0
        self._primary_destinations: set[int] = set()
        self._scan_budget = math.inf
        self.is_ranking_stale = True

    def _estimate_copy_count(self, bundle: Bundle) -> int:
        return self._copy_counts.get(bundle.id) or bundle.note.marks.get("replicas") or 1 + bundle.note.hops

    def _should_count_copies(self, neighbour: Neighbour) -> bool:
        """Return False while both buffers are nearly empty: the hop count is then a sufficient estimate."""
        buffer = self._node.buffer
        return _LOW_OCCUPANCY_DIVISOR * buffer.used_bytes > min(buffer.capacity, neighbour.free_bytes)

    def compute_cost(self, bundle: Bundle, now: float, via: int = 0) -> float:
        """Return the cost of this node's copy of `bundle`, or of a new copy at neighbour `via`.

        The cost is the estimated copy count over the holder's likelihood of delivery. Each priority level
        divides it by eight.
        """
        destination, added_count = bundle.flow.destination, 1 if via else 0
        copy_count, weight = self._estimate_copy_count(bundle) + added_count, 1 << 3 * bundle.flow.priority
        if self._node.plan is None:
            likelihood = (
                self._encounters.get_reported_likelihood(via, destination)
                if via
                else self._encounters.estimate_likelihood(destination, now)
            )
            return copy_count / likelihood / weight
        route = self._forecast.find_route(destination, now, via)
        if not (route and is_timely(bundle, route, now)):
            return _UNDELIVERABLE_COST
        return copy_count * _COST_FACTOR_PER_HOP ** min(32, len(route.legs) - added_count) / weight

    def _update_ranking(self, now: float) -> None:
        """Rescan the buffer if it changed. The scan is amortised over calls, so a large ranking lags."""
        node = self._node
        self._scan_budget += _SCAN_BUDGET_PER_CALL
        if self.is_ranking_stale and self._scan_budget >= len(node.buffer):
            replicas = [b for b in node.buffer if b.note.spare and b.flow.destination != node.number]
            self._ranking = sorted([(self.compute_cost(b, now), b) for b in replicas], key=itemgetter(0))
            self._replica_bytes = sum([bundle.size for bundle in replicas])
            self._primary_destinations = {b.flow.destination for b in node.buffer if not b.note.spare}
            self._scan_budget, self.is_ranking_stale = 0, False

    def count_bytes(self, now: float) -> int:
        """Return the bytes of the evictable replicas."""
        self._update_ranking(now)
        return self._replica_bytes

    def get_primary_destinations(self, now: float) -> set[int]:
        """Return the destinations of the stored primary copies."""
        self._update_ranking(now)
        return self._primary_destinations

    def list_eviction_costs(self) -> list[tuple[float, int]]:
        """Return the value of `Advertisement.eviction_costs`."""
        costliest = self._ranking[: -_MAX_COST_STEPS * _SCAN_BUDGET_PER_CALL - 1 : -1]
        stride, steps, byte_count = len(costliest) // _MAX_COST_STEPS + 1, [], 0
        for rank, (cost, bundle) in enumerate(costliest, 1):
            byte_count += bundle.size * bundle.is_stored
            if rank % stride == 0 or rank == len(costliest):
                steps.append((cost, byte_count))
        return steps

    def evict_bytes(self, byte_count: int, min_cost: float, now: float) -> bool:
        """Drop `byte_count` bytes of replicas that cost over `min_cost`. If too few, drop none and fail."""
        self._update_ranking(now)
        node, ranking, victims = self._node, self._ranking, []
        index = len(ranking)
        while byte_count > 0 and index and ranking[index - 1][0] > min_cost:
            index -= 1
            bundle = ranking[index][1]
            if not bundle.is_stored:
                del ranking[index]
            elif bundle.note.spare and not bundle.active_transfers:
                victims.append(bundle)
                byte_count -= bundle.size
        if byte_count <= 0 and victims:
            del ranking[index:]
            self._replica_bytes -= sum([bundle.size for bundle in victims])
            node.drop(victims, "spare-replica", now)
            if node.seen_ids:
                # Accept them again later: this node may be on the only route to their destination.
                for bundle in victims:
                    node.seen_ids.ids.discard(bundle.id, bundle.id + 1)
            self.schedule_summary(now)
        return byte_count <= 0

    def schedule_summary(self, now: float) -> None:
        """Schedule a new summary vector. Without one, a neighbour offers each replica only once a contact."""
        delay_s = max(_SUMMARY_DELAY_S, len(self._node.buffer) / 1000)
        self._node.timers.advance_deadline("smart-summary", now + delay_s, self._broadcast_summary)

    def _broadcast_summary(self, now: float) -> None:
        if seen_ids := self._node.seen_ids:
            for neighbour in self._node.active_neighbours.values():
                self._node.send_message(neighbour, Summary(0, ID_LIMIT, seen_ids.ids.boundaries[:]))

    def list_copy_counts(self) -> list[tuple[int, int]]:
        """Return each bundle's shortened id and copy count, or nothing if they exceed one datagram."""
        buffer = self._node.buffer
        bundles = buffer if len(buffer) <= _MAX_REPORTED_COUNTS else ()
        return [(bundle.id % _ID_MODULUS, self._estimate_copy_count(bundle)) for bundle in bundles]

    def merge_copy_counts(self, rows: Any) -> None:
        """Raise the estimates to those in a neighbour's `list_copy_counts`."""
        if len(self._node.buffer) <= _MAX_REPORTED_COUNTS:
            counts = dict(rows)
            for bundle in self._node.buffer:
                if (count := counts.get(bundle.id % _ID_MODULUS)) and count > self._estimate_copy_count(
                    bundle
                ):
                    self._copy_counts[bundle.id] = count
                    self.is_ranking_stale = True

    def is_handing_over(self, bundle: Bundle) -> bool:
        return bundle.id in self.hand_overs and self.hand_overs[bundle.id].is_open

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        self._encounters.record_encounter(neighbour.number)
        self.is_ranking_stale, self._scan_budget = True, math.inf

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        self._encounters.record_contact_end(neighbour.number, now)
        self.is_ranking_stale = True

    def on_send(self, transfer: Transfer, now: float) -> None:
        if transfer.is_move or not (self.hand_overs or self._should_count_copies(transfer.neighbour)):
            return
        for index, bundle in enumerate(transfer.bundles):
            note, copy_count = transfer.notes[index], self._estimate_copy_count(bundle) + 1
            if copy_count != note.marks.get("replicas", note.hops + 2):
                note = note.marked(replicas=copy_count)
            is_primary = self.hand_overs.get(bundle.id) is transfer
            transfer.notes[index] = note._replace(spare=False) if is_primary else note

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        for bundle in (
            transfer.taken if self.hand_overs or self._should_count_copies(transfer.neighbour) else ()
        ):
            self._copy_counts[bundle.id] = self._estimate_copy_count(bundle) + 1
            if self.hand_overs.get(bundle.id) is transfer:
                del self.hand_overs[bundle.id]
                self._node.renote(bundle, bundle.note._replace(spare=True))
        self.is_ranking_stale = True

    def on_duplicate(self, held: Bundle, copy: Bundle, sender: Neighbour, now: float) -> None:
        if not copy.note.spare:
            # The primary copy returned, possibly before its hand-over was acknowledged.
            self.hand_overs.pop(held.id, None)
            self.is_ranking_stale = True

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        self.is_ranking_stale = True

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        self.is_ranking_stale = True
        for bundle in bundles if self._copy_counts or self.hand_overs else ():
            self._copy_counts.pop(bundle.id, None)
            self.hand_overs.pop(bundle.id, None)
