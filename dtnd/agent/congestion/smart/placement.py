"""Under a plan, the choice of where bundles wait when buffers are scarce: here, or at which neighbour."""

import math
from itertools import islice

from dtnd.agent.bundle import Bundle
from dtnd.agent.congestion.notifications import CongestionNotifications
from dtnd.agent.congestion.smart.backlogs import get_headroom
from dtnd.agent.congestion.smart.credit import Credits
from dtnd.agent.congestion.smart.occupancy import InflowHistory, Occupancy
from dtnd.agent.congestion.smart.route_forecast import RouteForecast, is_timely
from dtnd.agent.node_view import NodeView
from dtnd.agent.routes import Route

_MAX_LOOKAHEAD_CONTACTS = 32
"""For one link."""


class Placement:
    def __init__(
        self,
        node: NodeView,
        occupancy: Occupancy,
        inflow: InflowHistory,
        forecast: RouteForecast,
        notifications: CongestionNotifications,
        credits: Credits,
    ) -> None:
        self._node = node
        self._occupancy = occupancy
        self._inflow = inflow
        self._find_route = forecast.find_route
        self._notifications = notifications
        self._credits = credits

    def _is_full(self, number: int, time: float) -> bool:
        """Return whether neighbour `number`'s ICN applies at `time`, with no departure predicted earlier."""
        return self._notifications.expects_full(number, time) and (
            self._credits[number].predict_free_bytes(0, time)
            <= self._node.neighbours[number].get_credit_bytes(0)
        )

    def _will_relay_overflow(self, route: Route, now: float) -> bool:
        """Return whether the first relay of `route` is offered more than it can hold before it forwards."""
        if len(route.legs) < 2:
            return False
        node, number, first_leg = self._node, route.first_hop, route.legs[0]
        arrival_time = max(now, first_leg.departure) + first_leg.window.delay
        if self._is_full(number, arrival_time):
            return True
        credit = self._credits[number]
        free_bytes = (
            credit.predict_free_bytes(0, arrival_time)
            + node.neighbours[number].in_flight_bytes
            - get_headroom(credit.capacity)
        )
        inflow_bytes = self._inflow.forecast_bytes(self._find_last_departure(route, now) - now, now)
        if node.buffer.used_bytes + inflow_bytes <= free_bytes:
            return False
        destinations = [
            destination
            for destination in self._inflow.by_destination
            if (best := self._find_route(destination, now)) and best.first_hop == number
        ]
        stored_bytes = sum(self._occupancy.by_destination.get(destination, 0) for destination in destinations)
        return stored_bytes + inflow_bytes * self._inflow.compute_share(destinations) > free_bytes

    def _find_last_departure(self, route: Route, now: float) -> float:
        """Return the latest time at which a bundle can leave this node for the second contact of `route`."""
        assert self._node.plan
        timeline, deadline = self._node.plan[route.legs[0].pair], route.legs[1].departure
        windows = islice(timeline.iter_windows_between(now, deadline), _MAX_LOOKAHEAD_CONTACTS)
        return max((min(window.end, deadline) for window in windows), default=now)

    def will_overflow(self, route: Route, now: float) -> bool:
        """Return whether this node or the first relay is forecast to overflow if bundles wait for `route`."""
        buffer, first_leg = self._node.buffer, route.legs[0]
        inflow_bytes = self._inflow.forecast_bytes(
            first_leg.departure + 2 * first_leg.window.delay - now, now
        )
        return inflow_bytes > buffer.free_bytes - get_headroom(buffer.capacity) or self._will_relay_overflow(
            route, now
        )

    def can_spill(self, bundle: Bundle, route: Route, best: Route, is_congested: bool, now: float) -> bool:
        """Return whether `route` may replace the faster `best`. An ICN is ignored only if `is_congested`.

        CGR itself checks the bundle's lifetime.
        """
        return len(route.legs) <= len(best.legs) + 1 and (
            is_congested
            or route.first_hop == bundle.flow.destination
            or not self._is_full(route.first_hop, now)
        )

    def should_avoid_relay(self, bundle: Bundle, route: Route, now: float) -> bool:
        """Return whether an ICN applies to the first relay of `route`, and `bundle` has an alternative."""
        if len(route.legs) < 2 or not self._is_full(route.first_hop, now + route.legs[0].window.delay):
            return False
        alternative = self._find_route(bundle.flow.destination, now, avoid=route.first_hop)
        if alternative is None or alternative.first_hop in (route.first_hop, *bundle.note.path):
            return False
        return is_timely(bundle, alternative, now) and not self.will_overflow(alternative, now)

    def should_defer(self, bundle: Bundle, route: Route, now: float) -> bool:
        """Return whether to withhold `bundle` from an overflowing relay, for one that would be underused."""
        node, inflow, destination = self._node, self._inflow, bundle.flow.destination
        if len(route.legs) < 2 or route.legs[1].departure <= route.legs[0].window.end:
            return False
        contact_end, last_departure = route.legs[0].window.end, self._find_last_departure(route, now)
        if last_departure <= contact_end or not self._will_relay_overflow(route, now):
            return False
        for number in node.neighbours:
            alternative = self._find_route(destination, now, via=number)
            if number == route.first_hop or number in bundle.note.path or not alternative:
                continue
            leg = alternative.legs[0]
            if not (leg.departure < last_departure and is_timely(bundle, alternative, now)):
                continue
            share = inflow.compute_share(d for d in inflow.by_destination if self._find_route(d, now, number))
            later_bytes = (
                inflow.forecast_bytes(min(leg.window.end, last_departure) - contact_end, now) * share
            )
            free_bytes = self._credits[number].predict_free_bytes(
                destination, leg.departure + leg.window.delay
            )
            # Deferring may refuse some inflow, but less than it gains if all that inflow fits the buffer.
            inflow_bytes = inflow.forecast_bytes(leg.departure + 2 * leg.window.delay - now, now)
            if later_bytes < free_bytes and inflow_bytes < node.buffer.capacity:
                return True
        return False

    def compute_precedence(self, bundle: Bundle, number: int, now: float) -> float:
        """Return the key by which to sort bundles for neighbour `number`, lowest first.

        Bundles without a timely alternative to this contact lead, then those that leave the neighbour first.
        """
        route = self._find_route(bundle.flow.destination, now, via=number)
        alternative = self._find_route(bundle.flow.destination, now, avoid=number)
        if route is None or not is_timely(bundle, route, now):
            return math.inf
        wait_s = max(0, route.legs[1].departure - now) if len(route.legs) > 1 else 0
        return wait_s if is_timely(bundle, alternative, now) else -1 / (1 + wait_s)
