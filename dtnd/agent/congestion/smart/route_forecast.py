"""The routes that the contact plan predicts for this node's bundles."""

import math
from typing import NamedTuple

from dtnd.agent.bundle import Bundle
from dtnd.agent.node_view import NodeView
from dtnd.agent.routes import Route


class Egress(NamedTuple):
    """How a bundle would leave the node that it enters."""

    hop_count: int
    next_hop: int
    """Without a route, the destination."""
    departure_time: float


class _Search(NamedTuple):
    """The result of one route search. Both dictionaries are keyed by destination."""

    time: float
    routes: dict[int, Route]
    validity_ends: dict[int, float]


def is_timely(bundle: Bundle, route: Route | None, now: float) -> bool:
    """Return whether `route` exists and arrives before `bundle` expires."""
    return route is not None and route.get_arrival_time(now) < bundle.expires


class RouteForecast:
    """Cached earliest-arrival routes.

    They ignore bundle size, booked volume, silent neighbours and link reliability, so their arrival times are
    lower bounds.
    """

    def __init__(self, node: NodeView) -> None:
        self._node = node
        self.cache: dict[tuple[int, int], _Search] = {}
        """By the `via` and `avoid` of `find_route`. Clear it when a link or the plan changes."""

    def find_route(self, destination: int, now: float, via: int = 0, avoid: int = 0) -> Route | None:
        """Return the best route to `destination`, or None if there is none or no plan.

        The route starts with neighbour `via`, or does not start in the open contact with neighbour `avoid`.
        """
        node = self._node
        if node.plan is None:
            return None
        if search := self.cache.get((via, avoid)):
            route = search.routes.get(destination)
            if route is None or now == search.time:
                return route
            if destination not in search.validity_ends:
                search.validity_ends[destination] = node.routes.get_validity_end(route, search.time)
            if now < search.validity_ends[destination]:
                return route
        first_hops = [(via, now)] if via else None
        if avoid:
            window = node.neighbours[avoid].window
            first_hops = [(n, window.end if window and n == avoid else now) for n in node.neighbours]
        routes = node.routes.find_routes(now, first_hops=first_hops)
        self.cache[via, avoid] = _Search(now, routes, {})
        return routes.get(destination)

    def predict_egress(self, holder: int, destination: int, arrival_time: float, now: float) -> Egress:
        """Return how a bundle would leave `holder`: this node, or a neighbour reached at `arrival_time`."""
        plan, is_local = self._node.plan, holder == self._node.number
        if destination == holder:
            return Egress(0, destination, math.inf)
        route = self.find_route(destination, now, via=0 if is_local else holder)
        if plan is None or route is None:
            return Egress(1 if plan else 2, destination, math.inf)
        legs = route.legs if is_local else route.legs[1:]
        # A direct contact with the destination drains the holder without using another relay's buffer.
        is_direct = len(legs) == 1 or plan[holder, destination].get_next_window(arrival_time)
        return Egress(1 if is_direct else len(legs), legs[0].pair[1], max(arrival_time, legs[0].departure))
