"""`smart`: Smart-DTN-CC's four states and notifications, with actions that never drop a primary copy."""

import math
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, TypeAdapter

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion.actions import A2, A9
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.congestion.notifications import CongestionNotifications
from dtnd.agent.congestion.smart.admission import Admission
from dtnd.agent.congestion.smart.advertisement import DETAIL_SCHEMAS
from dtnd.agent.congestion.smart.backlogs import get_headroom, get_queue_key
from dtnd.agent.congestion.smart.credit import Credits
from dtnd.agent.congestion.smart.encounters import Encounters
from dtnd.agent.congestion.smart.flow_control import DEMAND_TAG, FlowControl
from dtnd.agent.congestion.smart.link_reliability import LINKS_TAG, LinkReliability
from dtnd.agent.congestion.smart.occupancy import InflowHistory, Occupancy, get_ingress
from dtnd.agent.congestion.smart.placement import Placement
from dtnd.agent.congestion.smart.replicas import SENDER_COST_FACTOR, Replicas
from dtnd.agent.congestion.smart.route_forecast import RouteForecast, is_timely
from dtnd.agent.congestion.smart.settings import SmartSettings
from dtnd.agent.congestion.states import DC, NC, C, StateMachine
from dtnd.agent.routes import Route
from dtnd.agent.schema_types import Finite, NonNegative, Priority, Probability, Signed, Unsigned
from dtnd.scenario.units import UNLIMITED
from dtnd.wire.messages import Availability, Dcn, Message

_ENCOUNTERS_TAG, _COPIES_TAG = "encounters", "copies"
_SHORT_CONTACT_DELAY_COUNT = 20
"""In a contact shorter than this many one-way delays, many acknowledgements miss its end."""
_ENCOUNTER_BROADCAST_DELAY_S = 1.0
_UNLOADED_CAPACITY_FACTOR = 256
"""No rule limits sending while this node and the neighbour can hold this many times the stored bytes."""

STATE_SCHEMAS: dict[str, Any] = {
    LINKS_TAG: tuple[tuple[Unsigned, Unsigned, Probability, Finite], ...],
    DEMAND_TAG: tuple[tuple[Priority, NonNegative, Unsigned], ...],
    _COPIES_TAG: tuple[tuple[Unsigned, Unsigned], ...],
    _ENCOUNTERS_TAG: tuple[
        Annotated[float, Field(ge=1e-12, le=1e18)], tuple[tuple[Unsigned, Signed, Unsigned], ...]
    ],
}
"""By the tag of a state message, the type of its content."""
_get_type_adapter = cache(TypeAdapter)


def _validate_content(body: tuple[str, Any]) -> Any:
    """Validate the content of `body` against its tag's schema. `on_state` ignores an unknown tag."""
    return _get_type_adapter(STATE_SCHEMAS.get(body[0], Any)).validate_python(body[1], strict=True)


class Smart(Controller):
    mark_schemas: ClassVar = {"replicas": Unsigned}
    state_schema = Annotated[tuple[str, Any], AfterValidator(_validate_content)]
    detail_schemas = DETAIL_SCHEMAS
    Settings = SmartSettings
    settings: SmartSettings
    advertises = True
    state = NC

    def setup(self) -> None:
        node, settings = self.node, self.settings
        self._machine = StateMachine(settings.alpha, settings.threshold)
        self._notifications = CongestionNotifications(node, math.inf)
        self._notified_numbers: set[int] = set()
        """The neighbours that were sent an ICN, and no DCN since."""
        self._occupancy = occupancy = Occupancy(node.buffer)
        self._inflow = InflowHistory()
        self._forecast = forecast = RouteForecast(node)
        self._credits = credits = Credits(node)
        self._has_finite_buffers = node.topology.min_capacity < UNLIMITED
        self._encounters = Encounters(node, settings.learning and node.plan is None)
        self._replicas = None
        if self._has_finite_buffers and node.router.replicates:
            self._replicas = Replicas(node, forecast, self._encounters)
            node.add_hooks(self._replicas)
        self._reliability = LinkReliability(node, occupancy, forecast, credits)
        self._is_learning_links = settings.learning and node.plan is not None
        if self._is_learning_links:
            node.add_hooks(self._reliability)
            self.doubts = self._reliability.unreliable_links
        self._admission = Admission(node, settings, occupancy, forecast, self._replicas)
        self._flow_control = FlowControl(node, settings, occupancy, forecast, credits, self._reliability)
        self._placement = Placement(node, occupancy, self._inflow, forecast, self._notifications, credits)
        self._last_event_time = 0.0
        """For `order`, which has no `now` parameter."""

    def wants_receipts(self) -> bool:
        """Return True if some copies are never acknowledged, or not before their link's next contact."""
        if self.node.router.replicates:
            return True
        if (plan := self.node.plan) is None:
            return self.node.topology.has_unidirectional_link
        return any(
            plan[receiver, sender].get_next_window(timeline.windows[-1].start) is None
            or (
                self._has_finite_buffers
                and any(w.end - w.start < _SHORT_CONTACT_DELAY_COUNT * w.delay for w in timeline.windows)
            )
            for (sender, receiver), timeline in plan.timelines.items()
            if timeline.windows
        )

    # States and notifications

    def _update_state(self, now: float) -> None:
        """Derive the congestion state from the buffer's occupancy, and notify neighbours if it changed."""
        buffer, previous_state = self.node.buffer, self.state
        occupancy = buffer.used_bytes / buffer.capacity
        is_full = buffer.free_bytes - get_headroom(buffer.capacity) < min(
            2 * self._occupancy.max_bundle_bytes, buffer.used_bytes
        )
        if previous_state == NC and not is_full and occupancy < self._machine.threshold:
            self._machine.average_occupancy = occupancy
            return
        self.state = self._machine.update_state(occupancy, is_full)
        if self.state != previous_state:
            for neighbour in self.node.active_neighbours.values():
                self._send_notification(neighbour, now, should_repeat=False)

    def _send_notification(self, neighbour: Neighbour, now: float, should_repeat: bool) -> None:
        """Send the ICN or DCN that the state calls for. Only nodes with a plan use them.

        Unless `should_repeat`, a node that stays above the threshold sends only one ICN.
        """
        node, number = self.node, neighbour.number
        if not (self.settings.notices and node.plan):
            return
        if self.state == NC:
            if number in self._notified_numbers:
                self._notified_numbers.remove(number)
                node.count_action(A9)
                node.send_message(neighbour, Dcn())
        elif should_repeat or (self.state != DC and number not in self._notified_numbers):
            icn = self._notifications.build_icn(self.state == C, now)
            if icn.time_for_buffer_fill < math.inf:
                self._notified_numbers.add(number)
                node.count_action(A2)
                node.send_message(neighbour, icn)

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        self._last_event_time = now
        if self._has_finite_buffers:
            self._record_inflow(bundles[0].flow.destination, self._occupancy.add(bundles), now)
            if sender is None and self._admission.reservations.demands:
                next_hop = self._admission.predict_egress(bundles[0].flow.destination, now).next_hop
                self._admission.reservations.renew_application_demand(get_ingress(bundles[0]), next_hop, now)
            self._update_state(now)

    def _record_inflow(self, destination: int, byte_count: int, now: float) -> None:
        if self.node.plan and destination != self.node.number and destination in self.node.topology.names:
            self._inflow.add(destination, byte_count, now)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        if self._has_finite_buffers:
            self._occupancy.remove(bundles)
            self._admission.retract_replicas()
            self._update_state(now)

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        self._last_event_time = now
        self._forecast.cache.clear()
        if self._has_finite_buffers:
            self._occupancy.recount_if_stale()
            self._update_state(now)

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        self._forecast.cache.clear()

    def on_plan_update(self, now: float) -> None:
        self._forecast.cache.clear()
        self._admission.update_exemption()
        for credit in self._credits.values():
            credit.departures.clear()

    # State exchange

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        node = self.node
        if node.plan:
            self._send_notification(neighbour, now, should_repeat=True)
            if self._credits[neighbour.number].waiting_destinations:
                self._flow_control.send_demand(neighbour, now)
        if self._replicas and self._admission.is_loaded:
            if copy_counts := self._replicas.list_copy_counts():
                self.tell(neighbour, (_COPIES_TAG, copy_counts))
            if not node.plan:
                self.tell(neighbour, (_ENCOUNTERS_TAG, self._encounters.build_report(now)))
                if len(node.active_neighbours) > 1:
                    node.timers.advance_deadline(
                        "smart-encounters", now + _ENCOUNTER_BROADCAST_DELAY_S, self._broadcast_encounters
                    )

    def _broadcast_encounters(self, now: float) -> None:
        """Report a new contact to the other active neighbours, which can now reach it through this node."""
        report = self._encounters.build_report(now)
        for neighbour in self.node.active_neighbours.values():
            self.tell(neighbour, (_ENCOUNTERS_TAG, report))

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        tag, content = body
        if tag == LINKS_TAG and self._is_learning_links:
            self._reliability.merge_reports(content)
        elif tag == DEMAND_TAG and self.settings.fair:
            for priority, byte_count, source_count in content:
                self._admission.reservations.record_neighbour_demand(
                    (neighbour.number, priority), byte_count, source_count, now
                )
        elif tag == _COPIES_TAG and self._replicas:
            self._replicas.merge_copy_counts(content)
        elif tag == _ENCOUNTERS_TAG and self._replicas:
            self._encounters.merge_report(neighbour.number, content, now)
            self._replicas.is_ranking_stale = True
            self.node.router.retry(neighbour)

    def on_message(self, neighbour: Neighbour, message: Message, now: float) -> None:
        self._last_event_time = now
        if type(message) is Availability:
            credit = self._credits[neighbour.number]
            credit.apply_advertisement(now)
            if message.free > (1 - self.settings.threshold) * credit.capacity:
                self._notifications.icn_intervals.pop(neighbour.number, None)  # Its DCN may have been lost.

    # Admission

    def room(self, now: float) -> int:
        """Return the free bytes plus those of evictable replicas."""
        available_bytes = self.node.buffer.free_bytes
        if self._replicas and self._admission.is_loaded and available_bytes >= 0:
            available_bytes += self._replicas.count_bytes(now)
        return min(available_bytes, self.node.buffer.capacity)

    def get_advertisement_detail(self, now: float) -> Any:
        return self._admission.get_advertisement_detail(now)

    def allowance(self, bundle: Bundle, now: float) -> int:
        return self._admission.get_allowance(bundle, now)

    def limit_backlog(self, bundle: Bundle, free_bytes: int, now: float) -> int:
        allowance = self._admission.backlogs.get_allowance(bundle, free_bytes, now)
        if allowance < bundle.size:
            self._admission.backlogs.record_declined(bundle, now)
        return allowance

    def admit(self, bundle: Bundle, now: float) -> bool:
        is_admitted = self._admission.admit_bundle(bundle, now)
        if not is_admitted and not bundle.note.path:
            self._record_inflow(bundle.flow.destination, bundle.size, now)
        return is_admitted

    # Flow control

    def permit(self, bundles: list[Bundle], transfer: Transfer, now: float) -> int:
        neighbour, buffer = transfer.neighbour, self.node.buffer
        if self._is_learning_links and self._reliability.should_await_advertisement(neighbour):
            self.node.schedule_query(neighbour, now)
            return 0
        is_unloaded = (
            neighbour.free_bytes - neighbour.in_flight_bytes
            > _UNLOADED_CAPACITY_FACTOR * buffer.used_bytes
            < buffer.capacity
        )
        if is_unloaded and not (neighbour.detail and self._credits[neighbour.number].advertisement.backlogs):
            if transfer.is_move:
                self._flow_control.charge_queue(bundles, neighbour)
            return len(bundles)
        if transfer.is_move or not self._replicas or bundles[0].flow.destination == neighbour.number:
            return self._flow_control.permit_bundles(bundles, neighbour, now)
        for count, bundle in enumerate(bundles):
            if not self._permit_copy(bundle, transfer, self._replicas, now):
                return count
        return len(bundles)

    def _permit_copy(self, bundle: Bundle, transfer: Transfer, replicas: Replicas, now: float) -> bool:
        """Return whether a copy of `bundle` may join `transfer`, and record it if it is the primary copy."""
        node, neighbour, settings = self.node, transfer.neighbour, self.settings
        is_hand_over = (
            not bundle.note.spare
            and not replicas.is_handing_over(bundle)
            and self._should_hand_over(bundle, neighbour.number, now)
        )
        if is_hand_over and node.plan:
            if not self._flow_control.permit_bundles([bundle], neighbour, now):
                return False
        elif settings.credit:
            credit = self._credits[neighbour.number]
            missing_bytes = (
                bundle.size
                + credit.advertisement.replica_bytes
                - neighbour.get_credit_bytes(bundle.destination)
            )
            if missing_bytes > 0 and credit.capacity < UNLIMITED:
                min_cost = replicas.compute_cost(bundle, now, neighbour.number) * SENDER_COST_FACTOR
                if not settings.displace or missing_bytes > credit.advertisement.count_evictable_bytes(
                    min_cost
                ):
                    if node.plan:
                        node.schedule_query(neighbour, now)
                    return False
        if is_hand_over:
            replicas.hand_overs[bundle.id] = transfer
        return True

    def _should_hand_over(self, bundle: Bundle, number: int, now: float) -> bool:
        """Return whether neighbour `number` should hold the primary copy of `bundle`."""
        node, encounters, destination = self.node, self._encounters, bundle.flow.destination
        if not (
            self.settings.hand_over
            and node.topology.is_acknowledged[node.number, number]
            and self._credits[number].has_same_controller  # Another controller might drop the bundle.
        ):
            return False
        if not node.plan:
            own_likelihood = encounters.estimate_likelihood(destination, now)
            return encounters.get_reported_likelihood(number, destination) > own_likelihood
        best = self._forecast.find_route(destination, now)
        route = self._forecast.find_route(destination, now, via=number)
        if not (best and route and is_timely(bundle, route, now)):
            return False
        return best.first_hop == number or (
            number not in bundle.note.path
            and self.spills(best, now)
            and self.follows(bundle, route, best, now)
        )

    def on_send(self, transfer: Transfer, now: float) -> None:
        if self.node.plan:
            self._flow_control.record_departures(transfer, now)

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        if transfer.returned:
            number = transfer.neighbour.number
            keys = (get_queue_key(flow, number) for flow, _ in groupby(transfer.returned, attrgetter("flow")))
            self._credits[number].departures.clear()
            self._credits[number].pause_queues(filter(None, keys), now)

    # Bundle and route selection

    def order(self, bundles: list[Bundle], neighbour: Neighbour) -> list[Bundle]:
        replicas, now, number = self._replicas, self._last_event_time, neighbour.number
        if len(bundles) < 2 or not (self._has_finite_buffers and self.settings.triage):
            return bundles
        if (
            neighbour.free_bytes - self._credits[number].advertisement.replica_bytes
            > self.node.buffer.used_bytes
        ):
            return bundles
        if self.node.plan:
            return sorted(bundles, key=lambda b: (b.note.spare, self.precedence(b, neighbour, now)))
        return sorted(bundles, key=lambda b: replicas.compute_cost(b, now, number)) if replicas else bundles

    def precedence(self, bundle: Bundle, neighbour: Neighbour, now: float) -> float:
        if not (self._has_finite_buffers and self.settings.triage):
            return 0.0
        return self._placement.compute_precedence(bundle, neighbour.number, now)

    def spills(self, best: Route, now: float) -> bool:
        return (
            self._has_finite_buffers
            and self.settings.spill
            and (self.state != NC or self._placement.will_overflow(best, now))
        )

    def follows(self, bundle: Bundle, route: Route, best: Route, now: float) -> bool:
        if not (self._has_finite_buffers and self.settings.spill):
            return True
        placement, is_congested = self._placement, self.state != NC
        return (
            (is_congested or not placement.should_avoid_relay(bundle, route, now))
            and (route is best or placement.can_spill(bundle, route, best, is_congested, now))
            and not (self.settings.triage and placement.should_defer(bundle, route, now))
        )

    # Learned state

    def q_values(self) -> dict[str, float]:
        return self._reliability.get_q_values()

    def save(self) -> Any:
        if not self.settings.learning:
            return None
        return self._reliability.save() | {"meetings": self._encounters.save()}

    def restore(self, saved: Any) -> None:
        if self._is_learning_links:
            self._reliability.restore(saved)
        self._encounters.restore(saved["meetings"])
