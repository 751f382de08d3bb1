"""Max-min fair shares of the buffer, reserved for neighbours and applications that had to wait for it."""

import math
from itertools import islice
from typing import NamedTuple

from dtnd.agent.congestion.smart.backlogs import get_headroom
from dtnd.agent.congestion.smart.occupancy import APPLICATION, Ingress, Occupancy
from dtnd.agent.node_view import NodeView
from dtnd.scenario.plan import Pair

_DEMAND_LIFETIME_S = 60.0
"""While the link is up. A sender that still waits repeats its demand."""
_MAX_DEMANDS = 24
"""The number of reservations that fits an advertisement."""
_MAX_PRIORITY_SHARE = 7 / 8
"""For one priority, of the capacity that higher ones leave. The rest prevents starvation of lower ones."""


class _Demand(NamedTuple):
    byte_count: int
    """Both stored and waiting."""
    source_count: int
    expiry_time: float


class Reservations:
    def __init__(self, node: NodeView, occupancy: Occupancy) -> None:
        self._node = node
        self._occupancy = occupancy
        self.demands: dict[Ingress, _Demand] = {}

    def record_neighbour_demand(
        self, ingress: Ingress, waiting_bytes: int, source_count: int, now: float
    ) -> None:
        """Record that a neighbour holds `waiting_bytes` from `source_count` sources for this node."""
        previous = self.demands.pop(ingress, None)
        if waiting_bytes > 0:
            if self.demands and (previous is None or previous.expiry_time <= now):
                # It knows only the other senders' reservations, which may leave it less than one bundle.
                self._node.request_advertisement(self._node.neighbours[ingress[0]])
            byte_count = self._occupancy.by_ingress.get(ingress, 0) + waiting_bytes
            expiry_time = self._compute_expiry((ingress[0], self._node.number), now)
            self._add_demand(ingress, _Demand(byte_count, max(1, source_count), expiry_time))

    def record_application_demand(self, ingress: Ingress, size: int, next_hop: int, now: float) -> None:
        """Record the refusal of an application's bundle of `size` bytes, which would leave by `next_hop`."""
        previous = self.demands.pop(ingress, None)
        size += max(previous.byte_count if previous else 0, self._occupancy.by_ingress.get(ingress, 0))
        expiry_time = self._compute_expiry((self._node.number, next_hop), now)
        self._add_demand(ingress, _Demand(min(size, self._node.buffer.capacity), 1, expiry_time))

    def renew_application_demand(self, ingress: Ingress, next_hop: int, now: float) -> None:
        """Extend the demand of an application whose stored bundles fill more than half of it."""
        demand = self.demands.get(ingress)
        if demand and 2 * self._occupancy.by_ingress.get(ingress, 0) > demand.byte_count:
            self.demands[ingress] = demand._replace(
                expiry_time=self._compute_expiry((self._node.number, next_hop), now)
            )

    def _add_demand(self, ingress: Ingress, demand: _Demand) -> None:
        """Store `demand`. Beyond `_MAX_DEMANDS`, evict the oldest of the lowest priority."""
        self.demands[ingress] = demand
        if len(self.demands) > _MAX_DEMANDS:
            del self.demands[min(self.demands, key=lambda other: other[1])]

    def _compute_expiry(self, pair: Pair, now: float) -> float:
        """Return a time shortly into the next contact of link `pair`, or after `now` if it has no next."""
        plan, time = self._node.plan, now
        for window in islice(plan[pair].iter_windows_after(now), 2) if plan else ():
            time = max(now, window.start) + 4 * window.delay
        return time + _DEMAND_LIFETIME_S

    def allocate_shares(self, now: float) -> list[tuple[int, int, int, float]]:
        """Return `Advertisement.reservations`: max-min shares per source, less the bytes already stored.

        Priorities are served in descending order. Expired demands are discarded.
        """
        capacity, stored_bytes = self._node.buffer.capacity, self._occupancy.by_ingress
        demands = self.demands = {key: d for key, d in self.demands.items() if d.expiry_time > now}
        priorities = sorted({priority for _, priority in demands}, reverse=True)
        reservations, unallocated_bytes = [], float(capacity - get_headroom(capacity))
        for priority in priorities:
            group = [(ingress, demand) for ingress, demand in demands.items() if ingress[1] == priority]
            source_count = sum(demand.source_count for _, demand in group)
            is_uncapped = len(group) > 1 and priority == priorities[-1]
            pool_bytes = unallocated_bytes * (1 if is_uncapped else _MAX_PRIORITY_SHARE)
            for ingress, demand in sorted(group, key=lambda item: item[1].byte_count / item[1].source_count):
                share_bytes = min(demand.byte_count, pool_bytes * demand.source_count / source_count)
                pool_bytes, unallocated_bytes = pool_bytes - share_bytes, unallocated_bytes - share_bytes
                source_count -= demand.source_count
                if (missing_bytes := int(share_bytes) - stored_bytes.get(ingress, 0)) > 0:
                    reservations.append((*ingress, missing_bytes, self._predict_arrival(ingress[0], now)))
        return reservations

    def _predict_arrival(self, sender: int, now: float) -> float:
        """Return the earliest time at which bundles from `sender` can arrive, or 0 if they can now."""
        plan = self._node.plan
        if sender == APPLICATION or plan is None:
            return 0.0
        window = plan[sender, self._node.number].get_next_window(now)
        return math.inf if window is None else window.start + window.delay if window.start > now else 0.0
