"""The limit on each queue's backlog, which keeps one destination or service from blocking the others.

A queue is the bundles for one endpoint at one priority. It is a dynamic threshold: a queue may grow to its
weight times the capacity that stays free. An empty queue takes one bundle of any size that fits.
"""

import math
from heapq import nlargest
from itertools import islice
from typing import NamedTuple

from dtnd.agent.bundle import NORMAL_PRIORITY, TRAFFIC_SERVICE, Bundle, Flow
from dtnd.agent.congestion.smart.occupancy import Occupancy, QueueKey
from dtnd.agent.congestion.smart.route_forecast import RouteForecast
from dtnd.agent.congestion.smart.settings import SmartSettings
from dtnd.agent.node_view import NodeView

DRAINING_WEIGHT = 15
"""A queue that drains may take 15/16 of what the others leave. So may all blocked queues together."""
_BLOCKED_WEIGHT = 7
"""For a queue with no receiver, or whose only next hop is unresponsive."""
_NO_ROUTE_WEIGHT = 1
_DESTINATION_WEIGHT = 31
"""For all queues of one destination node together. It does not limit urgent bundles."""
MAX_ADVERTISED_QUEUES = 8
_ANY_PRIORITY = 0


class Backlog(NamedTuple):
    byte_count: int = 0
    weight: int = DRAINING_WEIGHT
    is_blocked: bool = False

    def get_allowance(self, free_bytes: int, bundle_size: int) -> int:
        """Return how many of `free_bytes` the queue may take. Its next bundle has `bundle_size` bytes."""
        allowance = (self.weight * free_bytes - self.byte_count) // (self.weight + 1)
        return allowance if self.byte_count else max(allowance, min(bundle_size, free_bytes))


def get_headroom(capacity: int) -> int:
    """Return the bytes of a buffer that one draining queue leaves free."""
    return capacity // (DRAINING_WEIGHT + 1)


def get_queue_key(flow: Flow, node_number: int) -> QueueKey | None:
    """Return the flow's queue at that node, or None for scenario traffic that the node consumes at once."""
    if flow.destination != node_number:
        return flow.destination, flow.service, flow.priority
    return None if flow.service == TRAFFIC_SERVICE else (node_number, flow.service, _ANY_PRIORITY)


class Backlogs:
    """This node's own queues."""

    def __init__(
        self, node: NodeView, settings: SmartSettings, occupancy: Occupancy, forecast: RouteForecast
    ) -> None:
        self._node = node
        self._settings = settings
        self._occupancy = occupancy
        self._forecast = forecast
        self._declined_keys: dict[QueueKey, None] = {}
        """Queues that last declined a neighbour's bundle, oldest first."""
        self._next_advertisement_time = -math.inf

    def get_backlog(self, key: QueueKey, now: float) -> Backlog:
        """Return the queue's own backlog, or that of a group of queues which limits it more."""
        destination, service, priority = key
        inbox = self._node.inbox
        self._occupancy.recount_if_stale()
        if destination != self._node.number:
            byte_count, weight = self._occupancy.by_queue.get(key, 0), self._get_weight(destination, now)
        elif service in inbox.receiver_counts:
            byte_count, weight = inbox.deliverable_bytes[service], DRAINING_WEIGHT
        else:
            byte_count = inbox.deliverable_bytes[service] + inbox.incomplete_bytes[service]
            weight = _BLOCKED_WEIGHT
        is_blocked = weight != DRAINING_WEIGHT
        backlogs = [Backlog(byte_count, weight, is_blocked)]
        if is_blocked:
            backlogs.append(Backlog(self._count_blocked_bytes(now), DRAINING_WEIGHT, is_blocked))
        destination_bytes = self._occupancy.by_destination.get(destination, 0)
        if (
            destination != self._node.number
            and priority <= NORMAL_PRIORITY
            and destination_bytes > byte_count
        ):
            other_keys = (other for other in self._occupancy.by_queue if other[0] == destination)
            # A single backlog never blocks the first bundle of another service.
            if byte_count or len(list(islice(other_keys, 2))) > 1:
                backlogs.append(Backlog(destination_bytes, _DESTINATION_WEIGHT, is_blocked))
        return max(backlogs, key=lambda backlog: backlog.byte_count / backlog.weight)

    def _get_weight(self, destination: int, now: float) -> int:
        """Return the weight of the queues for another node, from the state of its route."""
        node = self._node
        route = self._forecast.find_route(destination, now)
        if route is None:
            has_no_route = node.plan is not None or destination not in node.topology.names
            return _NO_ROUTE_WEIGHT if has_no_route and self._settings.purge else DRAINING_WEIGHT
        is_blocked = (
            node.is_unresponsive(node.neighbours[route.first_hop], now)
            and self._forecast.find_route(destination, now, avoid=route.first_hop) is None
        )
        return _BLOCKED_WEIGHT if is_blocked else DRAINING_WEIGHT

    def _count_blocked_bytes(self, now: float) -> int:
        node = self._node
        return node.inbox.unread_bytes + sum(
            byte_count
            for destination, byte_count in self._occupancy.by_destination.items()
            if destination != node.number and self._get_weight(destination, now) != DRAINING_WEIGHT
        )

    def get_allowance(self, bundle: Bundle, free_bytes: int, now: float) -> int:
        """Return how many of `free_bytes` the bundle and those that follow it in its flow may take."""
        flow, path, number = bundle.flow, bundle.note.path, self._node.number
        # On a link without acknowledgements, the sender has already deleted its copy.
        can_decline = not path or self._node.topology.is_acknowledged[path[-1], number]
        if not (self._settings.fair and can_decline):
            return free_bytes
        # A payload's fragments stay at its source or destination until all arrive, so admit them as a unit.
        is_atomic = flow.assembly_id and (flow.destination == number or not path)
        if is_atomic and bundle.offset and flow.destination != number:
            return free_bytes
        size, key = flow.total_bytes if is_atomic else bundle.size, get_queue_key(flow, number)
        backlog = self.get_backlog(key, now) if key else Backlog()
        allowance = backlog.get_allowance(free_bytes, size) if key else free_bytes
        if allowance < size and flow.destination == number and not (backlog.byte_count or backlog.is_blocked):
            # A receiver with no backlog gets its next bundle, whatever the unread services hold.
            allowance = min(size, free_bytes + self._node.inbox.unread_bytes)
        return allowance if allowance >= size or not is_atomic else 0

    def record_declined(self, bundle: Bundle, now: float) -> None:
        """List the queue of a neighbour's declined `bundle` in the next advertisements."""
        node, keys = self._node, self._declined_keys
        if not bundle.note.path or not (key := get_queue_key(bundle.flow, node.number)):
            return
        # The sender pauses the whole link until it learns which queue is blocked.
        if key not in keys and now >= self._next_advertisement_time and self.get_backlog(key, now).is_blocked:
            self._next_advertisement_time = now + node.processing_margin_s
            node.request_advertisement(node.neighbours[bundle.note.path[-1]])
        keys.pop(key, None)
        keys[key] = None
        if len(keys) > MAX_ADVERTISED_QUEUES // 2:
            del keys[next(iter(keys))]

    def build_rows(self, now: float) -> tuple[tuple[int, ...], ...]:
        """Return `Advertisement.backlogs`, for the queues that declined bundles and the largest ones."""
        node, by_queue = self._node, self._occupancy.by_queue
        if not self._settings.fair or 4 * node.buffer.used_bytes < node.buffer.capacity:
            self._declined_keys.clear()
            return ()
        largest = nlargest(MAX_ADVERTISED_QUEUES - len(self._declined_keys), by_queue, by_queue.__getitem__)
        keys = dict(self._declined_keys)
        for destination, service, priority in largest:
            # A smaller queue is near its limit only in a buffer that is nearly full.
            if 16 * by_queue[destination, service, priority] > node.buffer.free_bytes and (
                key := get_queue_key(Flow(0, destination, service, 0, priority), node.number)
            ):
                keys[key] = None
        return tuple((*key, *self.get_backlog(key, now)) for key in keys)
