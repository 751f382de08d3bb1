"""Admission control: which bundles may enter this node, and which replicas it evicts for them."""

from typing import Any

from dtnd.agent.bundle import Bundle
from dtnd.agent.congestion.smart.advertisement import ADVERTISEMENT_TAG, MAX_NEXT_HOPS, Advertisement
from dtnd.agent.congestion.smart.backlogs import Backlogs
from dtnd.agent.congestion.smart.occupancy import APPLICATION, Occupancy, get_ingress
from dtnd.agent.congestion.smart.replicas import RECEIVER_COST_FACTOR, Replicas
from dtnd.agent.congestion.smart.reservations import Reservations
from dtnd.agent.congestion.smart.route_forecast import Egress, RouteForecast, is_timely
from dtnd.agent.congestion.smart.settings import SmartSettings
from dtnd.agent.node_view import NodeView
from dtnd.scenario.units import UNLIMITED


class Admission:
    def __init__(
        self,
        node: NodeView,
        settings: SmartSettings,
        occupancy: Occupancy,
        forecast: RouteForecast,
        replicas: Replicas | None,
    ) -> None:
        self._node = node
        self._settings = settings
        self._occupancy = occupancy
        self._forecast = forecast
        self._replicas = replicas
        self.reservations = Reservations(node, occupancy)
        self.backlogs = Backlogs(node, settings, occupancy, forecast)
        self._has_advertised_replicas = False
        # A node with one neighbour relays nothing, and opportunistic replicas wait for no particular node.
        self._has_reserve = settings.reserve and len(node.neighbours) > 1 and bool(node.plan or not replicas)
        self.update_exemption()

    def update_exemption(self) -> None:
        """Derive `Advertisement.is_exempt` from the current plan.

        A bundle two hops from its destination can always move if the next node reserves a slot, so only one
        of two neighbours must. The one with the longer delays is exempt, since it holds each copy longest.
        """
        node, plan = self._node, self._node.plan

        def compute_rank(number: int) -> tuple[float, int, int]:
            timelines = plan.outbound.get(number, {}).values() if plan else ()
            delay = min((line.windows[0].delay for line in timelines if line.windows), default=0.0)
            return delay, -len(node.topology.neighbours[number]), -number

        self._is_exempt = (
            self._has_reserve
            and plan is not None
            and max([node.number, *node.topology.neighbours[node.number]], key=compute_rank) == node.number
        )

    @property
    def is_loaded(self) -> bool:
        """Whether over a quarter of the buffer is used. Below that, admission takes a few comparisons."""
        buffer = self._node.buffer
        return 4 * buffer.used_bytes > buffer.capacity

    def predict_egress(self, destination: int, now: float) -> Egress:
        """Return how a bundle for `destination` would leave this node."""
        return self._forecast.predict_egress(self._node.number, destination, now, now)

    def _build_advertisement(self, size: int, now: float) -> Advertisement:
        """Return the deadlock reserve and the reservations that apply to a bundle of `size` bytes."""
        occupancy = self._occupancy
        occupancy.recount_if_stale()
        slot_bytes, slot_count, next_hops = max(size, occupancy.max_bundle_bytes), 0, set()
        if self._has_reserve:
            slot_count = _count_reserve_slots(self._node.buffer.capacity, slot_bytes)
            slot_count = slot_count if self._node.plan else min(1, slot_count)
            replicas = self._replicas if self.is_loaded else None
            for destination in (
                replicas.get_primary_destinations(now) if replicas else occupancy.by_destination
            ):
                next_hops.add(self.predict_egress(destination, now).next_hop)
                if len(next_hops) == MAX_NEXT_HOPS:
                    break
        shares = self.reservations.allocate_shares(now) if self.reservations.demands else ()
        return Advertisement(slot_bytes, slot_count, self._is_exempt, tuple(next_hops), shares)

    def get_advertisement_detail(self, now: float) -> Any:
        """Return the tagged fields of this node's `Advertisement`, or None if it imposes no limit."""
        has_limits = self._has_reserve or self.reservations.demands or self.is_loaded
        if self._node.buffer.capacity >= UNLIMITED or not has_limits:
            return None
        advertisement = self._build_advertisement(0, now)._replace(backlogs=self.backlogs.build_rows(now))
        if self._replicas and self.is_loaded:
            advertisement = advertisement._replace(
                replica_bytes=self._replicas.count_bytes(now),
                eviction_costs=self._replicas.list_eviction_costs(),
            )
            self._has_advertised_replicas |= advertisement.replica_bytes > 0
        return (ADVERTISEMENT_TAG, *advertisement)

    def retract_replicas(self) -> None:
        """Advertise again once the advertised replicas have left.

        Their removal leaves the available bytes unchanged, so it triggers no advertisement by itself.
        """
        if self._has_advertised_replicas and not self.is_loaded:
            self._has_advertised_replicas = False
            for neighbour in self._node.active_neighbours.values():
                self._node.request_advertisement(neighbour)

    def get_allowance(self, bundle: Bundle, now: float) -> int:
        """Return the bytes that `bundle` and its successors in the flow may take without an eviction."""
        buffer, demands = self._node.buffer, self.reservations.demands
        free_bytes = buffer.free_bytes
        if buffer.capacity >= UNLIMITED or (bundle.note.spare and bundle.destination != self._node.number):
            return free_bytes
        if not demands and (unrestricted_bytes := free_bytes - buffer.capacity * 3 // 4) >= bundle.size:
            return unrestricted_bytes
        queue_limit = self.backlogs.get_allowance(bundle, free_bytes, now)
        if not (self._has_reserve or demands):
            return queue_limit
        flow = bundle.flow
        egress = self.predict_egress(flow.destination, now)
        if egress.hop_count < 2 and not demands:
            return queue_limit
        advertisement = self._build_advertisement(bundle.size, now)
        is_queue_empty = (flow.destination, flow.service, flow.priority) not in self._occupancy.by_queue
        allowance = advertisement.get_allowance(
            free_bytes, queue_limit, get_ingress(bundle), bundle.size, egress, is_queue_empty
        )
        # Grant half at a time: a larger bundle later in the batch enlarges the reserve.
        return max(min(allowance, bundle.size), allowance // 2)

    def admit_bundle(self, bundle: Bundle, now: float) -> bool:
        """Return whether `bundle` may enter, after evicting replicas if needed. Record it if it may not."""
        node, occupancy = self._node, self._occupancy
        occupancy.max_bundle_bytes = max(occupancy.max_bundle_bytes, bundle.size)
        missing_bytes = bundle.size - self.get_allowance(bundle, now)
        if missing_bytes <= 0 or self._evict_for_bundle(bundle, missing_bytes, now):
            return True
        ingress, destination = get_ingress(bundle), bundle.flow.destination
        if ingress[0] != APPLICATION:
            self.backlogs.record_declined(bundle, now)
            if self._replicas:
                self._replicas.schedule_summary(now)
        elif (
            self._settings.fair
            and destination != node.number
            and (node.plan is None or is_timely(bundle, self._forecast.find_route(destination, now), now))
        ):
            next_hop = self.predict_egress(destination, now).next_hop
            self.reservations.record_application_demand(ingress, bundle.size, next_hop, now)
        return False

    def _evict_for_bundle(self, bundle: Bundle, missing_bytes: int, now: float) -> bool:
        """Evict replicas for a `bundle` that exceeds its allowance by `missing_bytes`. Return success."""
        node, replicas = self._node, self._replicas
        if replicas is None:
            return False
        if bundle.note.spare and bundle.flow.destination != node.number:
            min_cost = replicas.compute_cost(bundle, now) * RECEIVER_COST_FACTOR
            return self._settings.displace and replicas.evict_bytes(missing_bytes, min_cost, now)
        # Replicas may stay in reserved capacity, since they can be evicted at any time.
        return missing_bytes <= replicas.count_bytes(now) and replicas.evict_bytes(
            bundle.size - node.buffer.free_bytes, 0, now
        )


def _count_reserve_slots(capacity: int, slot_bytes: int) -> int:
    """Return the slots of the deadlock reserve: about a twentieth of `capacity`, and never all of it."""
    slot_count = capacity // max(1, slot_bytes)
    return max(2, min(32, slot_count // 20)) if slot_count >= 8 else int(slot_count >= 2)
