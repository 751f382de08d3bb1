"""Credit-based flow control: send only what the neighbour's advertised capacity and policy admit."""

import math
from itertools import groupby
from operator import attrgetter

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion.smart.backlogs import Backlog, get_queue_key
from dtnd.agent.congestion.smart.credit import Credits
from dtnd.agent.congestion.smart.link_reliability import LinkReliability
from dtnd.agent.congestion.smart.occupancy import Occupancy
from dtnd.agent.congestion.smart.route_forecast import RouteForecast
from dtnd.agent.congestion.smart.settings import SmartSettings
from dtnd.agent.node_view import NodeView
from dtnd.scenario.units import UNLIMITED

DEMAND_TAG = "waiting"
_DEMAND_INTERVAL_S = 20.0


class FlowControl:
    def __init__(
        self,
        node: NodeView,
        settings: SmartSettings,
        occupancy: Occupancy,
        forecast: RouteForecast,
        credits: Credits,
        reliability: LinkReliability,
    ) -> None:
        self._node = node
        self._settings = settings
        self._occupancy = occupancy
        self._forecast = forecast
        self._credits = credits
        self._reliability = reliability

    def permit_bundles(self, bundles: list[Bundle], neighbour: Neighbour, now: float) -> int:
        """Return how many of the leading `bundles` `neighbour` will accept, and charge them to its credit."""
        count = self._count_within_credit(bundles, neighbour, now)
        self.charge_queue(bundles[:count], neighbour)
        return count

    def _count_within_credit(self, bundles: list[Bundle], neighbour: Neighbour, now: float) -> int:
        """Return how many of the leading `bundles` fit the credit, and arrange to retry the others."""
        node, credit, first = self._node, self._credits[neighbour.number], bundles[0]
        window, advertisement = neighbour.window, credit.advertisement
        if credit.capacity >= UNLIMITED or not self._settings.credit or window is None:
            return len(bundles)
        destination, byte_count = first.flow.destination, sum([bundle.size for bundle in bundles])
        free_bytes = neighbour.get_credit_bytes(destination)
        if 2 * (free_bytes - byte_count) > credit.capacity and not (
            advertisement.reservations or advertisement.backlogs
        ):
            return len(bundles)
        arrival_time = now + window.delay
        # On a short link, waiting for the next advertisement is better than predicting it.
        should_predict = not neighbour.can_respond or (
            self._settings.send_early
            and window.delay > node.processing_margin_s
            and self._reliability.should_send_early(neighbour)
        )
        if should_predict:
            free_bytes = credit.predict_free_bytes(destination, arrival_time)
        allowance, is_queue_empty = free_bytes, False
        if self._settings.fair and credit.has_same_controller:
            allowance, is_queue_empty = self._estimate_allowance(first, neighbour, free_bytes, now)
        if destination != neighbour.number:
            egress = self._forecast.predict_egress(neighbour.number, destination, arrival_time, now)
            allowance = advertisement.get_allowance(
                free_bytes, allowance, (node.number, first.flow.priority), first.size, egress, is_queue_empty
            )
        if byte_count <= allowance:
            return len(bundles)
        count = 0
        while (allowance := allowance - bundles[count].size) >= 0:
            count += 1
        node.schedule_query(neighbour, now)
        departure_times = [time for time, _ in credit.departures.values() if arrival_time < time < math.inf]
        if should_predict and departure_times:
            node.timers.advance_deadline(
                ("smart-credit", neighbour.number),
                min(departure_times) - window.delay + node.processing_margin_s,
                lambda _: node.router.retry(neighbour),
            )
        if self._settings.fair and node.plan and destination != neighbour.number:
            waiting = credit.waiting_destinations.setdefault(first.flow.priority, set())
            if (
                destination not in waiting
                or now > credit.last_demand_time + _DEMAND_INTERVAL_S + 2 * window.delay
            ):
                waiting.add(destination)
                self.send_demand(neighbour, now)
        return count

    def _estimate_allowance(
        self, bundle: Bundle, neighbour: Neighbour, free_bytes: int, now: float
    ) -> tuple[int, bool]:
        """Return how many of `free_bytes` `neighbour` grants the bundle's queue, and whether it is empty."""
        credit, key = self._credits[neighbour.number], get_queue_key(bundle.flow, neighbour.number)
        if key and credit.is_paused(key, now):
            return 0, False
        backlog = credit.estimate_backlog(key, free_bytes) if key else Backlog()
        is_empty, size = not backlog.byte_count, bundle.size
        if bundle.destination != neighbour.number:
            usable_bytes = credit.capacity - credit.count_blocked_bytes()
            if 2 * size > usable_bytes and usable_bytes < credit.capacity and not backlog.is_blocked:
                self._node.request_fragments(bundle, credit.capacity, now)
            return backlog.get_allowance(free_bytes, size), is_empty
        if backlog.is_blocked:
            # A service with no receiver competes with the bundles in transit.
            free_bytes -= neighbour.local_free_bytes - neighbour.free_bytes
        allowance = (
            backlog.get_allowance(free_bytes, size) if key and not bundle.flow.assembly_id else free_bytes
        )
        if allowance < size and is_empty and not backlog.is_blocked:
            allowance = min(size, free_bytes + credit.count_blocked_bytes())
        return allowance, is_empty

    def send_demand(self, neighbour: Neighbour, now: float) -> None:
        """Send `neighbour` the byte count and source count, by priority, of the bundles awaiting credit."""
        credit, demands = self._credits[neighbour.number], []
        for priority, destinations in list(credit.waiting_destinations.items()):
            flows = [
                (source, destination, byte_count)
                for (source, destination, flow_priority), byte_count in self._occupancy.by_flow.items()
                if flow_priority == priority and destination in destinations
            ]
            demands.append((priority, sum(flow[2] for flow in flows), len({flow[0] for flow in flows})))
            destinations.intersection_update(flow[1] for flow in flows)
            if not destinations:
                del credit.waiting_destinations[priority]
        credit.last_demand_time = now
        self._node.controller.tell(neighbour, (DEMAND_TAG, demands))

    def charge_queue(self, bundles: list[Bundle], neighbour: Neighbour) -> None:
        """Add `bundles`, which share a queue and join a transfer, to that queue's backlog at `neighbour`."""
        if bundles and (key := get_queue_key(bundles[0].flow, neighbour.number)):
            self._credits[neighbour.number].sent_bytes[key] += sum([bundle.size for bundle in bundles])

    def record_departures(self, transfer: Transfer, now: float) -> None:
        """Record when the bundles of `transfer` will leave the neighbour, unless it can advertise at once."""
        neighbour = transfer.neighbour
        window, credit = neighbour.window, self._credits[neighbour.number]
        if window is None or credit.capacity >= UNLIMITED or not transfer.is_move:
            return
        if (
            window.end == math.inf
            and window.delay <= self._node.processing_margin_s
            and neighbour.can_respond
        ):
            return
        for destination, run in groupby(transfer.bundles, attrgetter("flow.destination")):
            if destination == neighbour.number and credit.has_slow_receivers:
                continue
            if route := self._forecast.find_route(destination, now, via=neighbour.number):
                credit.add_departure(route, sum([bundle.size for bundle in run]), now + window.delay)
