"""Earliest-arrival route search over the contact plan, within the contacts' residual volumes."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from functools import cache, cached_property
from itertools import accumulate, islice
from typing import NamedTuple

from dtnd.agent.topology import get_topology
from dtnd.link.model import BUNDLE_OVERHEAD, compute_remaining_volume
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Plan, Timeline, Window

ReservedVolumes = dict[tuple[Pair, Window], float]
"""By contact, the bytes that this node has reserved."""
_MAX_CONTACTS_SPANNED = 1000
_TIE_TOLERANCE_S = 1e-9
"""Arrival times that are this close differ only by floating-point rounding."""


class Leg(NamedTuple):
    """One hop of a route: a link direction, its contact, and the time at which transmission starts."""

    pair: Pair
    window: Window
    departure: float


class Route(NamedTuple):
    arrival: float
    """The scenario time at which the last byte reaches the destination."""
    transit_s: float
    """The sum of propagation delays and transmission times, without waits for contacts."""
    legs: tuple[Leg, ...]
    expected_wait_s: float = 0.0
    """The expected additional delay from contacts that fail."""

    @property
    def first_hop(self) -> int:
        return self.legs[0].pair[1]

    def get_arrival_time(self, now: float) -> float:
        """Return the arrival time of a bundle that is ready at `now`, which may be after the search."""
        return max(self.arrival, now + self.transit_s)

    def get_remaining_volume(self, reserved: ReservedVolumes) -> float:
        """Return the minimum residual volume of the route's contacts, in bytes."""
        return min(_compute_residual_volume(*leg, reserved) for leg in self.legs)

    def reserve_volume(self, volume: float, reserved: ReservedVolumes, first_leg: int = 0) -> None:
        """Add `volume` bytes to `reserved` for each contact of finite volume from index `first_leg` on."""
        for pair, window, _ in self.legs[first_leg:]:
            if window.end < math.inf and window.rate < math.inf:
                reserved[pair, window] = reserved.get((pair, window), 0) + volume


def _compute_residual_volume(
    pair: Pair, window: Window, departure: float, reserved: ReservedVolumes
) -> float:
    """Return the bytes that a contact can carry from `departure` on, at most its unreserved volume."""
    volume = compute_remaining_volume(window, departure)
    if reserved and (pair, window) in reserved:
        return min(volume, compute_remaining_volume(window, window.start) - reserved[pair, window])
    return volume


def _compute_max_volume(timeline: Timeline) -> float:
    """Return a volume that the largest contact of `timeline` can carry in every plan period."""
    # Shifting a repeated window rounds its times. Without the 0.1% margin, a search might never end.
    return 0.999 * max((compute_remaining_volume(w, w.start) for w in timeline.windows), default=0)


def _compute_best_case(timeline: Timeline) -> tuple[float, float]:
    """Return the minimum delay and the maximum rate of the contacts of `timeline`."""
    return min(w.delay for w in timeline.windows), max(w.rate for w in timeline.windows)


def _find_spanning_leg(
    pair: Pair, timeline: Timeline, ready_time: float, volume: float
) -> tuple[Leg, float] | None:
    """Return the first leg and the arrival time of `volume` bytes sent over successive contacts, or None."""
    first_leg = None
    for window in islice(timeline.iter_windows_after(ready_time), _MAX_CONTACTS_SPANNED):
        departure = max(ready_time, window.start)
        first_leg = first_leg or Leg(pair, window, departure)
        contact_volume = compute_remaining_volume(window, departure)
        if volume <= contact_volume:
            return first_leg, departure + volume * 8 / window.rate + window.delay
        volume -= contact_volume
    return None


class RouteSearch:
    def __init__(self, network: Network, origin: int, plan: Plan | None = None) -> None:
        """Search from node `origin` over `plan`, by default the planned contacts. `network` is not kept."""
        self._plan = plan or network.planned
        self._origin = origin
        self._capacities = get_topology(network).capacities
        # The caches belong to the instance, so that a replaced plan is freed.
        self._get_max_volume = cache(_compute_max_volume)
        self._get_best_case = cache(_compute_best_case)

    def find_routes(
        self,
        now: float,
        size: int = 0,
        excluded: Collection[int] = (),
        reserved_volumes: ReservedVolumes | None = None,
        first_hops: Iterable[tuple[int, float]] | None = None,
        success_probabilities: Mapping[Pair, float] | None = None,
        target: int | None = None,
    ) -> dict[int, Route]:
        """Return, by destination, the best route for `size` payload bytes that avoids the nodes `excluded`.

        The cost of a route is its arrival time plus the wait that `success_probabilities` predict.
        `first_hops` lists the neighbours to try, each with its earliest departure time. With a `target` the
        search is pruned, and only the route to that node is optimal.

        This is Bellman-Ford: round k finds the best routes of at most k hops, so fewer hops win a tie.
        """
        plan, origin, reserved_volumes, inf = self._plan, self._origin, reserved_volumes or {}, math.inf
        best: dict[int, Route] = {}
        costs, target_cost = dict.fromkeys((origin, *excluded), -inf), inf
        if first_hops is None:
            first_hops = ((number, now) for number in plan.outbound.get(origin, ()))
        empty_route = Route(now, 0.0, ())
        frontier = [
            (origin, time, empty_route, {number: plan[origin, number]}) for number, time in first_hops
        ]
        while frontier:
            improved: dict[int, Route] = {}
            for sender, ready_time, route, timelines in frontier:
                for receiver, timeline in timelines.items():
                    old_cost = costs.get(receiver, inf)
                    deadline = (old_cost if old_cost < target_cost else target_cost) - route.expected_wait_s
                    if (
                        deadline <= ready_time
                        or not (window := timeline.get_next_window(ready_time))
                        or deadline <= window.start
                        or size > self._capacities[receiver]
                    ):
                        continue
                    if hop := self._find_leg(
                        (sender, receiver), timeline, ready_time, size, reserved_volumes
                    ):
                        leg, arrival = hop
                        wait_s = route.expected_wait_s
                        if success_probabilities and leg.pair in success_probabilities:
                            wait_s += (1 / success_probabilities[leg.pair] - 1) * self._get_failure_delay(leg)
                        if old_cost == inf or arrival + wait_s < old_cost - _TIE_TOLERANCE_S:
                            transit_s = route.transit_s + leg.window.delay + size * 8 / leg.window.rate
                            best[receiver] = improved[receiver] = Route(
                                arrival, transit_s, (*route.legs, leg), wait_s
                            )
                            costs[receiver] = arrival + wait_s
                            if receiver == target:
                                target_cost = arrival + wait_s
            frontier = [(n, route.arrival, route, plan.outbound.get(n, {})) for n, route in improved.items()]
        return best

    def _get_failure_delay(self, leg: Leg) -> float:
        """Return the seconds from the start of the contact of `leg` to that of the link's next contact.

        For a link's last contact, return the length of the plan up to that contact's end.
        """
        next_window = self._plan[leg.pair].get_next_window(leg.window.end)
        return next_window.start - leg.window.start if next_window else min(self._horizon, leg.window.end)

    def _find_leg(
        self, pair: Pair, timeline: Timeline, ready_time: float, size: int, reserved: ReservedVolumes
    ) -> tuple[Leg, float] | None:
        """Return the earliest-arrival leg over `pair` for `size` payload bytes and its arrival, or None."""
        volume = size + BUNDLE_OVERHEAD if size else 0
        if volume and volume > self._get_max_volume(timeline):
            return _find_spanning_leg(pair, timeline, ready_time, volume)
        best: tuple[Leg, float] | None = None
        for window in timeline.iter_windows_after(ready_time):
            departure = max(ready_time, window.start)
            if best:
                # A later contact arrives first only if it has a higher rate or a shorter delay.
                min_delay, max_rate = self._get_best_case(timeline)
                if departure + (min_delay + size * 8 / max_rate) >= best[1] - _TIE_TOLERANCE_S:
                    break
            if (
                not (volume or reserved)
                or _compute_residual_volume(pair, window, departure, reserved) >= volume
            ):
                arrival = departure + size * 8 / window.rate + window.delay
                if best is None or arrival < best[1]:
                    best = Leg(pair, window, departure), arrival
                    if arrival <= window.end:
                        break
        return best

    @cached_property
    def size_limits(self) -> list[float]:
        """The sorted bounds of the size classes. Bundles of a class fit about the same nodes and contacts."""
        volumes = (
            compute_remaining_volume(w, w.start) for t in self._plan.timelines.values() for w in t.windows
        )
        powers_of_two = {2 ** int(volume).bit_length() // 2 for volume in volumes if volume < math.inf}
        return sorted(powers_of_two | set(self._capacities.values()))

    @cached_property
    def _start_times(self) -> list[float]:
        return sorted({w.start for timeline in self._plan.timelines.values() for w in timeline.windows})

    def get_validity_end(self, route: Route, now: float) -> float:
        """Return the time until which `route`, the best at `now`, may be reused without a new search.

        That is at most halfway to the last departure that reaches all of its contacts. Any contact that
        opens may also give a better route, but not while `route` is still waiting for its own contacts.
        """
        period, starts = self._plan.period, self._start_times
        shift = now // period * period if period else 0
        index = bisect_right(starts, now - shift)
        next_start = shift + (starts[index] if index < len(starts) else period or math.inf)
        superseded_time = max(
            next_start - route.transit_s, route.arrival - route.transit_s, now + route.transit_s / 16
        )
        upstream_delays = accumulate([leg.window.delay for leg in route.legs], initial=0.0)
        last_departure = min(
            leg.window.end - delay for leg, delay in zip(route.legs, upstream_delays, strict=False)
        )
        return min(superseded_time, (now + last_departure) / 2)

    @cached_property
    def _horizon(self) -> float:
        """The last finite contact end in the plan, or infinity if the plan repeats."""
        ends = (w.end for timeline in self._plan.timelines.values() for w in timeline.windows)
        return math.inf if self._plan.period else max((end for end in ends if end < math.inf), default=0.0)
