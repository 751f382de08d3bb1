"""A neighbour's free capacity: its last advertisement, plus what the plan predicts has left it since."""

import math
from collections import Counter
from collections.abc import Iterable

from dtnd.agent.bundle import Neighbour
from dtnd.agent.congestion.smart.advertisement import Advertisement
from dtnd.agent.congestion.smart.backlogs import MAX_ADVERTISED_QUEUES, Backlog
from dtnd.agent.congestion.smart.occupancy import QueueKey
from dtnd.agent.node_view import NodeView
from dtnd.agent.routes import Route
from dtnd.scenario.units import UNLIMITED

_MAX_DEPARTURES = 64
_PAUSE_MARGIN_COUNT = 50
"""A declined queue is paused for this many processing margins, plus a round trip."""


class Credit:
    """This node's model of one neighbour's buffer."""

    def __init__(self, node: NodeView, neighbour: Neighbour) -> None:
        self._node = node
        self._neighbour = neighbour
        controllers = node.topology.controller_names
        self.capacity = UNLIMITED if neighbour.is_third_party else node.topology.capacities[neighbour.number]
        self.has_same_controller = (
            not neighbour.is_third_party and controllers[neighbour.number] == controllers[node.number]
        )
        self.advertisement = Advertisement()
        self.has_slow_receivers = False
        """Whether its applications lag, so that the plan does not predict when its own bundles leave."""
        self.waiting_destinations: dict[int, set[int]] = {}
        """By priority, the destinations of the bundles that had to wait for credit."""
        self.last_demand_time = -math.inf
        self.sent_bytes: Counter[QueueKey] = Counter()
        """By queue, the bytes sent to it that its last advertisement may not include."""
        self.departures: dict[float, tuple[float, int]] = {}
        """By the start of an onward contact, the departure time and bytes of what was sent to the neighbour.

        Departures that its last advertisement includes are removed.
        """
        self._backlogs: dict[tuple[int, ...], Backlog] = {}
        self._paused_until: dict[QueueKey, float] = {}
        """By queue that it declined, the time before which that queue is not offered again."""

    def apply_advertisement(self, now: float) -> None:
        """Update the model from the advertisement that has just arrived."""
        node, neighbour = self._node, self._neighbour
        self.advertisement = Advertisement.from_plain(neighbour.detail)
        self._backlogs = {tuple(row[:3]): Backlog(*row[3:]) for row in self.advertisement.backlogs}
        if self.sent_bytes:
            self.sent_bytes &= Counter(dict.fromkeys(self.sent_bytes, neighbour.in_flight_bytes))
        self.has_slow_receivers = 2 * neighbour.local_free_bytes < self.capacity
        if self.departures and node.plan:
            window = neighbour.window or node.plan[neighbour.number, node.number].get_next_window(now)
            sent_time = now - (window.delay if window else 0) + node.processing_margin_s
            self.departures = {start: item for start, item in self.departures.items() if item[0] > sent_time}

    def count_blocked_bytes(self) -> int:
        """Return a lower bound on the bytes that cannot leave the neighbour."""
        return max(
            (backlog.byte_count for backlog in self._backlogs.values() if backlog.is_blocked), default=0
        )

    def pause_queues(self, keys: Iterable[QueueKey], now: float) -> None:
        """Record that the neighbour declined bundles of the queues `keys`."""
        window = self._neighbour.window
        end_time = (
            now + _PAUSE_MARGIN_COUNT * self._node.processing_margin_s + (2 * window.delay if window else 0)
        )
        self._paused_until = {key: time for key, time in self._paused_until.items() if time > now}
        self._paused_until |= dict.fromkeys(keys, end_time)

    def is_paused(self, key: QueueKey, now: float) -> bool:
        """Return whether the queue was declined recently, and the advertisement may have had to omit it."""
        return (
            self._paused_until.get(key, now) > now
            and key not in self._backlogs
            and 2 * sum(backlog.is_blocked for backlog in self._backlogs.values()) >= MAX_ADVERTISED_QUEUES
        )

    def estimate_backlog(self, key: QueueKey, free_bytes: int) -> Backlog:
        """Return the queue's backlog at the neighbour, at a time when it has `free_bytes` free."""
        backlog = self._backlogs.get(key) or Backlog()
        byte_count = min(backlog.byte_count + self.sent_bytes[key], self.capacity - free_bytes)
        return backlog._replace(byte_count=max(0, byte_count))

    def add_departure(self, route: Route, byte_count: int, arrival_time: float) -> None:
        """Record when `byte_count` bytes that reach the neighbour at `arrival_time` leave it on `route`."""
        leg = route.legs[min(1, len(route.legs) - 1)]
        start = leg.window.start
        time, previous_bytes = self.departures.get(start, (0.0, 0))
        if previous_bytes or len(self.departures) < _MAX_DEPARTURES:
            self.departures[start] = max(time, leg.departure, arrival_time), previous_bytes + byte_count

    def predict_free_bytes(self, destination: int, time: float) -> int:
        """Return the credit for bundles to `destination` that arrive at `time`, if the plan is accurate."""
        freed_bytes = sum(size for departure_time, size in self.departures.values() if departure_time <= time)
        return min(self.capacity, self._neighbour.get_credit_bytes(destination) + freed_bytes)


class Credits(dict[int, Credit]):
    """By neighbour number, created on first use: a mobile node may have thousands that it never meets."""

    def __init__(self, node: NodeView) -> None:
        self._node = node

    def __missing__(self, number: int) -> Credit:
        return self.setdefault(number, Credit(self._node, self._node.neighbours[number]))
