"""The learner: two action values for each of a node's links, rewarded by the bytes delivered across it.

`rely` is the share of the bytes waiting for a planned contact that the contact delivered. Low values are
gossiped, and routes over such a link are charged the expected wait for another contact.
`send-early` is the gain from sending before the neighbour's advertisement: the share of such bytes that it
would have accepted, less the share that it would have declined. Waiting has the value zero.

Both start at 1, which equals the fixed rules. Neighbours advertise at every contact, so each value is
updated whichever action was taken, and no bundle is spent on exploration.
"""

import math
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from typing import Any

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Neighbour, Transfer
from dtnd.agent.congestion.smart.credit import Credits
from dtnd.agent.congestion.smart.occupancy import Occupancy
from dtnd.agent.congestion.smart.route_forecast import RouteForecast
from dtnd.agent.node_view import NodeView
from dtnd.agent.routing.cgr import Cgr
from dtnd.link.model import compute_remaining_volume
from dtnd.scenario.plan import Pair, Window
from dtnd.wire.messages import Availability, Message

LINKS_TAG = "links"
RELY, SEND_EARLY = "rely", "send-early"
_PRIOR_VISIT_COUNT = 2
_MIN_LEARNING_RATE = 0.15
"""A floor for the rate of Equation 3, so that the values follow a link that changes."""
_UNRELIABLE_THRESHOLD = 0.85
_MIN_RELIABILITY = 0.02
_MAX_REPORTS = 40
"""The number that fits a datagram."""
_MAX_UNANSWERED_QUERIES = 2


@dataclass(slots=True, eq=False)
class _Measurement:
    """The outcome of one planned contact."""

    window: Window
    send_deadline: float
    """A block sent later cannot be acknowledged in this contact."""
    unacknowledged_count: int = 0
    """Of the bundles sent before `send_deadline`."""
    acknowledged_bytes: int = 0


class LinkReliability(Hooks):
    def __init__(
        self, node: NodeView, occupancy: Occupancy, forecast: RouteForecast, credits: Credits
    ) -> None:
        self._node = node
        self._occupancy = occupancy
        self._forecast = forecast
        self._credits = credits
        self._has_cgr = isinstance(node.router, Cgr)
        """Other routers detect failed links by trying them."""
        self.unreliable_links: dict[Pair, float] = {}
        """The value of `Controller.doubts`."""
        self._values: dict[tuple[int, str], tuple[float, int]] = {}
        """By neighbour and action: the value and its visit count."""
        self._reports: dict[Pair, tuple[float, float]] = {}
        """By link, of any node, that was ever unreliable: its `rely` value and the time of measurement."""
        self._measurements: dict[int, _Measurement] = {}
        self._presumed_free_bytes: dict[int, int] = {}
        """By neighbour that has not yet advertised in the open contact."""

    def _update_value(self, number: int, action: str, reward: float) -> float:
        """Move the value of `action` for neighbour `number` towards `reward`, and return it."""
        value, visit_count = self._values.get((number, action), (1.0, 0))
        value += max(_MIN_LEARNING_RATE, 1 / (_PRIOR_VISIT_COUNT + visit_count + 1)) * (reward - value)
        self._values[number, action] = value, visit_count + 1
        return value

    def should_send_early(self, neighbour: Neighbour) -> bool:
        return self._values.get((neighbour.number, SEND_EARLY), (1.0, 0))[0] >= 0

    def should_await_advertisement(self, neighbour: Neighbour) -> bool:
        """Return whether to delay sending: a block sent into a missed contact waits for its timeout."""
        return (
            self._has_cgr
            and neighbour.number in self._presumed_free_bytes
            and not self.should_send_early(neighbour)
            and neighbour.can_respond
            and neighbour.query_count < _MAX_UNANSWERED_QUERIES
        )

    def on_message(self, neighbour: Neighbour, message: Message, now: float) -> None:
        if type(message) is Availability and neighbour.number in self._presumed_free_bytes:
            presumed_bytes = self._presumed_free_bytes.pop(neighbour.number)
            share = min(1.0, max(0, message.free) / presumed_bytes) if presumed_bytes > 0 else 1.0
            self._update_value(neighbour.number, SEND_EARLY, 2 * share - 1)
            self._publish_reliability((self._node.number, neighbour.number))

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        node, window, margin_s = self._node, neighbour.window, self._node.processing_margin_s
        assert window and node.plan
        return_window = node.plan[neighbour.number, node.number].get_next_window(now)
        if neighbour.last_received_time < now - margin_s:
            self._presumed_free_bytes[neighbour.number] = (
                self._credits[neighbour.number].predict_free_bytes(0, now) + neighbour.in_flight_bytes
            )
        self._publish_reliability((node.number, neighbour.number))
        if (
            neighbour.can_respond
            and return_window
            and window.end < math.inf
            and now - window.start <= margin_s
        ):
            send_deadline = min(window.end, return_window.end - window.delay) - margin_s
            self._measurements[neighbour.number] = _Measurement(window, send_deadline)

    def on_plan_update(self, now: float) -> None:
        """Discard the open measurements, whose windows may no longer be in the plan."""
        self._measurements.clear()

    def on_send(self, transfer: Transfer, now: float) -> None:
        measurement = self._measurements.get(transfer.neighbour.number)
        if measurement and now < measurement.send_deadline:
            measurement.unacknowledged_count += len(transfer.bundles)

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        measurement = self._measurements.get(transfer.neighbour.number)
        if (
            measurement
            and transfer.neighbour.last_received_time == now
            and transfer.start_time >= measurement.window.start
        ):
            measurement.unacknowledged_count -= (
                len(transfer.bundles) if transfer.start_time < measurement.send_deadline else 0
            )
            measurement.acknowledged_bytes += transfer.size

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        node, number = self._node, neighbour.number
        self._presumed_free_bytes.pop(number, None)
        self._publish_reliability((node.number, number))
        if measurement := self._measurements.get(number):
            self._occupancy.recount_if_stale()
            waiting_bytes = sum(
                byte_count
                for destination, byte_count in self._occupancy.by_destination.items()
                if self._forecast.find_route(destination, now, via=number)
            )
            node.timers.set(
                ("smart-measurement", measurement),
                now + 2 * measurement.window.delay + node.processing_margin_s,
                partial(self._evaluate_contact, neighbour, measurement, waiting_bytes),
            )

    def _evaluate_contact(
        self, neighbour: Neighbour, measurement: _Measurement, waiting_bytes: int, now: float
    ) -> None:
        """Update `rely` a round trip after a contact that left `waiting_bytes` for `neighbour` unsent."""
        node, number, window = self._node, neighbour.number, measurement.window
        if self._measurements.get(number) is not measurement:
            return
        del self._measurements[number]
        reward = 1.0
        if neighbour.last_received_time < window.start:
            # No response implies a missed contact only if a block was sent or an advertisement was due.
            return_window = (
                node.plan[number, node.number].get_next_window(window.start) if node.plan else None
            )
            is_return_due = return_window and return_window.start >= window.start
            if not (
                measurement.unacknowledged_count
                or (is_return_due and self._credits[number].has_same_controller)
            ):
                return
            reward = 0.0
            self._update_value(number, SEND_EARLY, -1.0)
        elif measurement.unacknowledged_count:
            expected_bytes = min(
                compute_remaining_volume(window, window.start), measurement.acknowledged_bytes + waiting_bytes
            )
            reward = min(1.0, measurement.acknowledged_bytes / expected_bytes) if expected_bytes else 1.0
        node.controller.reward += reward
        self._record_report((node.number, number), self._update_value(number, RELY, reward), now)

    def _record_report(self, pair: Pair, value: float, time: float) -> None:
        """Store and gossip a `rely` value from `time`, unless stale or the link was never unreliable."""
        node, previous = self._node, self._reports.get(pair)
        if (previous and time <= previous[1]) or (not previous and value >= _UNRELIABLE_THRESHOLD):
            return
        self._reports[pair] = value, time
        node.timers.advance_deadline("smart-links", time + node.processing_margin_s, self._broadcast_reports)
        self._publish_reliability(pair)

    def _publish_reliability(self, pair: Pair) -> None:
        """Update `unreliable_links[pair]`. A link counts as reliable in a contact known to be open."""
        node, previous = self._node, self.unreliable_links.pop(pair, None)
        value = self._reports.get(pair, (1.0, 0.0))[0]
        if value < _UNRELIABLE_THRESHOLD and not (
            pair[0] == node.number
            and pair[1] in node.active_neighbours
            and pair[1] not in self._presumed_free_bytes
        ):
            self.unreliable_links[pair] = max(_MIN_RELIABILITY, value)
        if self.unreliable_links.get(pair) != previous and self._has_cgr:
            for neighbour in node.active_neighbours.values():
                node.router.reconsider(neighbour)

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        if newest := nlargest(_MAX_REPORTS, self._reports.items(), key=lambda report: report[1][1]):
            self._node.controller.tell(neighbour, (LINKS_TAG, [(*pair, *report) for pair, report in newest]))

    def _broadcast_reports(self, now: float) -> None:
        for neighbour in self._node.active_neighbours.values():
            self.on_greeting(neighbour, now)

    def merge_reports(self, reports: Any) -> None:
        """Record a neighbour's reports, except those for unknown links and this node's own."""
        for sender, receiver, value, time in reports:
            if sender != self._node.number and (sender, receiver) in self._node.topology.is_acknowledged:
                self._record_report((sender, receiver), value, time)

    def get_q_values(self) -> dict[str, float]:
        names = self._node.topology.names
        return {
            f"to {names[number]}/{action}": value for (number, action), (value, _) in self._values.items()
        }

    def save(self) -> dict[str, Any]:
        return {
            "values": [[*key, *entry] for key, entry in self._values.items()],
            "reports": [[*pair, value] for pair, (value, _) in self._reports.items()],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Load a result of `save`. Reports get the time -1, since the clock may have restarted."""
        for number, action, value, visit_count in saved["values"]:
            if number in self._node.neighbours:
                self._values[number, action] = float(value), int(visit_count)
        for sender, receiver, value in saved["reports"]:
            if (sender, receiver) in self._node.topology.is_acknowledged:
                self._record_report((sender, receiver), float(value), -1.0)
