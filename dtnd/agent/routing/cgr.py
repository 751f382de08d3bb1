"""Contact graph routing: a single copy takes the earliest-arrival route that has residual volume.

A volume is a number of bytes that includes `BUNDLE_OVERHEAD` for each bundle.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import groupby
from typing import ClassVar

from dtnd.agent.bundle import Bundle, Neighbour, Note, Transfer, get_flow_and_note, split_runs
from dtnd.agent.routes import ReservedVolumes, Route
from dtnd.agent.routing.bundle_queue import BundleQueue, RouteKey
from dtnd.agent.routing.router import Router, map_notes
from dtnd.agent.schema_types import Unsigned
from dtnd.errors import UserError
from dtnd.link.model import BUNDLE_OVERHEAD
from dtnd.scenario.model import PRIORITIES

_MAX_ROUTES = 16
"""The length limit of a route list."""
_MAX_ROUTE_LISTS = 10_000
_MAX_LOOKAHEAD_BUNDLES = 4096
"""The bundles at the front of a queue that are examined for one block."""
_QUANTUM_BYTES = 1 << 15
"""In fair queueing, the volume that one source sends before the next is selected."""
_VIRTUAL_TIME = -1
"""The key, among source node numbers, of the start tag of the most recent quantum."""
_PROBE_INTERVAL_MARGINS = 30
"""The interval between queries to a silent neighbour, in multiples of the processing margin."""

_QueueKey = tuple[RouteKey, int, int]
"""The route key, the source, and the service, so that its backlog blocks no other service."""


@dataclass(slots=True)
class _Allocation:
    """A route and the residual volume that this node may use on it."""

    route: Route
    first_hop: int
    volume: float
    avoided_relay: int = 0
    """For a detour, the relay that it bypasses. Zero for none."""


_Candidate = tuple[BundleQueue, _Allocation, float]
"""A queue, its route through the transfer's neighbour, and the volume that it may send on that route."""


@dataclass(slots=True)
class _RouteList:
    """The cached best routes for a route key. Each carries the backlog that the preceding ones cannot."""

    bundle_size: int
    key: RouteKey
    reservation_version: int
    valid_until: float = math.inf
    allocations: list[_Allocation] = field(default_factory=list)
    is_exhausted: bool = False
    """Whether the backlog exceeded the routes' total volume, so that a new search would add no route."""
    detours: dict[int, _Allocation | None] = field(default_factory=dict)
    """By first hop, the results of `Cgr._find_detour`."""


def _compute_volume(bundles: list[Bundle]) -> int:
    return sum([bundle.size for bundle in bundles]) + BUNDLE_OVERHEAD * len(bundles)


class Cgr(Router):
    mark_schemas: ClassVar = {"avoid": Unsigned}
    """The relay that a detour bypasses. Without it, the next node would route the bundle to that relay."""

    def setup(self) -> None:
        if self.node.plan is None:
            raise UserError(
                f"{self.node.topology.scenario_name}: router: "
                "cgr needs a plan, and these contacts are opportunistic; use another, such as epidemic"
            )
        self._queues: dict[_QueueKey, BundleQueue] = {}
        self._backlog: Counter[tuple[int, int]] = Counter()
        """By destination and priority, the queued volume of that priority or a higher one."""
        self._route_lists: dict[tuple[RouteKey, int], _RouteList] = {}
        """By route key and bit length of the size, so that an unroutable large bundle blocks no small one."""
        self._reserved_volumes: list[ReservedVolumes] = [{} for _ in PRIORITIES]
        """By priority, the volume of that priority or a higher one that this node has sent towards other
        nodes' contacts. The reservations of other nodes are unknown."""
        self._reservations: dict[Transfer, list[tuple[Route, float, int]]] = {}
        """By open transfer, the route, volume and priority of each reservation."""
        self._reservation_version = 0
        self._detour_ranges: list[tuple[slice, int]] = []
        """In the transfer being filled, the indices of bundles on a detour, and the relay that they avoid."""
        self._finish_tags: dict[int, dict[int, float]] = {}
        """By neighbour and source, the virtual time in bytes at which the source's last quantum ended."""

    def _group_by_queue(self, bundles: list[Bundle]) -> dict[_QueueKey, list[Bundle]]:
        limits = self.node.routes.size_limits
        groups: dict[_QueueKey, list[Bundle]] = {}
        for run in split_runs(bundles, get_flow_and_note):
            flow, note = get_flow_and_note(run[0])
            size_classes = {bisect_left(limits, size) for size in {bundle.size for bundle in run}}
            excluded = (note.marks["avoid"], *note.path) if "avoid" in note.marks else note.path
            for size_class in size_classes:
                key = (
                    RouteKey(flow.destination, excluded, size_class, flow.priority),
                    flow.source,
                    flow.service,
                )
                groups.setdefault(key, []).extend(
                    run
                    if len(size_classes) == 1
                    else [b for b in run if bisect_left(limits, b.size) == size_class]
                )
        return groups

    def _add_backlog(self, key: RouteKey, volume: int) -> None:
        for priority in range(key.priority + 1):
            self._backlog[key.destination, priority] += volume

    def _reserve_volume(self, route: Route, volume: float, priority: int) -> None:
        """Reserve `volume` on the contacts of `route` after the first. A negative `volume` releases it."""
        self._reservation_version += 1
        for reserved_volumes in self._reserved_volumes[: priority + 1]:
            route.reserve_volume(volume, reserved_volumes, first_leg=1)

    def queue_bundles(self, bundles: list[Bundle], now: float) -> None:
        for key, run in self._group_by_queue(bundles).items():
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = BundleQueue(*key, now)
            queue.add(run)
            self._add_backlog(queue.route_key, _compute_volume(run))
            if self.node.active_neighbours:
                self.node.ready_neighbours.update(
                    [allocation.first_hop for allocation, _ in self._iter_open_routes(queue, now)]
                )

    def withdraw_bundles(self, bundles: list[Bundle]) -> None:
        for key, run in self._group_by_queue(bundles).items():
            self._queues[key].remove(run)
            self._account_removal(self._queues[key], _compute_volume(run))

    def _account_removal(self, queue: BundleQueue, volume: int) -> None:
        """Deduct `volume`, which has left `queue`, from the backlog. Delete `queue` if it is empty."""
        self._add_backlog(queue.route_key, -volume)
        if not queue:
            del self._queues[queue.route_key, queue.source, queue.service]

    def reconsider(self, neighbour: Neighbour) -> None:
        self._route_lists.clear()
        self.node.ready_neighbours.update(self.node.active_neighbours)

    def retry(self, neighbour: Neighbour) -> None:
        if self._queues:
            self.node.ready_neighbours.add(neighbour.number)

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        """Discard the reservations of ended contacts and closed transfers."""
        self._reserved_volumes = [
            {contact: volume for contact, volume in volumes.items() if contact[1].end > now}
            for volumes in self._reserved_volumes
        ]
        self._reservations = {
            transfer: entries for transfer, entries in self._reservations.items() if transfer.is_open
        }

    def should_wait_for_neighbour(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        routes = self.node.routes.find_routes(
            now, first_hops=[(neighbour.number, now)], target=bundle.destination
        )
        return bundle.destination in routes and routes[bundle.destination].arrival < bundle.expires

    def fill_transfer(self, transfer: Transfer, now: float) -> None:
        candidates: list[_Candidate] = []
        for queue in list(self._queues.values()):
            for allocation, max_volume in self._iter_open_routes(queue, now):
                if allocation.first_hop == transfer.neighbour.number:
                    candidates.append((queue, allocation, max_volume))
                    break
        if len(candidates) > 1:
            candidates.sort(key=lambda candidate: self._get_sort_key(candidate, transfer.neighbour, now))
        for _, group in groupby(candidates, lambda candidate: candidate[0].route_key.priority):
            self._fill_fairly(transfer, group, now)
            if transfer.is_full:
                return

    def _get_sort_key(
        self, candidate: _Candidate, neighbour: Neighbour, now: float
    ) -> tuple[int, float, float]:
        """Order by priority, then by the precedence and expiry of the first bundle that arrives in time."""
        queue, allocation, _ = candidate
        (first,) = queue.peek(queue.find_index_after(allocation.route.get_arrival_time(now)), 1) or (
            queue.last,
        )
        return (
            -queue.route_key.priority,
            self.node.controller.precedence(first, neighbour, now),
            first.expires,
        )

    def _fill_fairly(self, transfer: Transfer, candidates: Iterator[_Candidate], now: float) -> None:
        """Share `transfer` between the sources of `candidates` by start-time fair queueing.

        The source that has sent the fewest bytes on this link goes next. An idle source accrues no credit.
        """
        by_source: dict[int, deque[_Candidate]] = {}
        for candidate in candidates:
            by_source.setdefault(candidate[0].source, deque()).append(candidate)
        finish_tags = self._finish_tags.setdefault(transfer.neighbour.number, {})
        virtual_time = finish_tags.get(_VIRTUAL_TIME, 0.0)
        heap = [(max(virtual_time, finish_tags.get(source, 0.0)), source) for source in by_source]
        heapify(heap)
        while heap and not transfer.is_full:
            start_tag, source = heappop(heap)
            queue, allocation, max_volume = by_source[source].popleft()
            quantum = min(max_volume, _QUANTUM_BYTES) if heap else max_volume
            added_volume, is_blocked = self._fill_from_queue(transfer, queue, allocation, quantum, now)
            if added_volume:
                finish_tags[_VIRTUAL_TIME], finish_tags[source] = start_tag, start_tag + added_volume
            if not is_blocked and added_volume < max_volume:
                by_source[source].appendleft((queue, allocation, max_volume - added_volume))
            if by_source[source]:
                heappush(heap, (start_tag + added_volume, source))

    def _fill_from_queue(
        self, transfer: Transfer, queue: BundleQueue, allocation: _Allocation, quantum: float, now: float
    ) -> tuple[int, bool]:
        """Move about `quantum` bytes of the bundles that arrive in time from `queue` to `transfer`.

        Return the added volume, and whether `queue` is blocked: it is empty, or a bundle was not accepted.
        """
        key, route = queue.route_key, allocation.route
        index = queue.find_index_after(route.get_arrival_time(now))
        count, volume, is_blocked = 0, 0, False
        quantum = min(quantum, allocation.volume)
        while volume < quantum and not transfer.is_full and (head := queue.peek(index + count, 1)):
            free_bytes = min(transfer.remaining_bytes, quantum - volume)
            batch = queue.peek(index + count, max(1, int(free_bytes // (head[0].size + BUNDLE_OVERHEAD))))
            while len(batch) > 1 and _compute_volume(batch) > quantum - volume:
                del batch[len(batch) // 2 :]
            # The first bundle may exceed `quantum`, and in an empty transfer the route's volume too.
            max_volume = quantum - volume if volume else allocation.volume
            if transfer.bundles and _compute_volume(batch) > max_volume:
                break
            added_count = transfer.add(batch)
            count += added_count
            volume += _compute_volume(batch[:added_count])
            if is_blocked := added_count < len(batch):
                if not transfer.is_full:
                    self._schedule_poll(self._get_route_list(key, head[0].size, now).valid_until, now)
                break
        if not count:
            return 0, True
        queue.replace_range(index, index + count, [])
        self._account_removal(queue, volume)
        if allocation.avoided_relay:
            end = len(transfer.bundles)
            self._detour_ranges.append((slice(end - count, end), allocation.avoided_relay))
        if allocation.volume < math.inf and len(route.legs) > 1:
            self._reserve_volume(route, volume, key.priority)
            self._reservations.setdefault(transfer, []).append((route, volume, key.priority))
        allocation.volume -= volume
        return volume, is_blocked or not queue

    def on_send(self, transfer: Transfer, now: float) -> None:
        while self._detour_ranges:
            indices, relay = self._detour_ranges.pop()
            transfer.notes[indices] = map_notes(partial(Note.marked, avoid=relay), transfer.notes[indices])

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        """Release reservations in proportion to the returned bundles, and probe a silent neighbour."""
        reservations = self._reservations.pop(transfer, None)
        if reservations and transfer.returned:
            for route, volume, priority in reservations:
                self._reserve_volume(
                    route, -volume * len(transfer.returned) / len(transfer.bundles), priority
                )
            self._route_lists.clear()
        self._probe_neighbour(transfer.neighbour, now)

    def _probe_neighbour(self, neighbour: Neighbour, now: float) -> None:
        """Query `neighbour` periodically while it is silent, since no transfer can detect its recovery."""
        if neighbour.is_silent:
            self.node.schedule_query(neighbour, now)
            deadline = now + _PROBE_INTERVAL_MARGINS * self.node.processing_margin_s
            self.node.timers.set(
                ("cgr", neighbour.number), deadline, partial(self._probe_neighbour, neighbour)
            )

    def _iter_open_routes(self, queue: BundleQueue, now: float) -> Iterator[tuple[_Allocation, float]]:
        """Yield the routes on which bundles of `queue` may depart now, each with the permitted volume."""
        node, key, size = self.node, queue.route_key, queue.first.size
        route_list = self._get_route_list(key, size, now)
        if key.excluded_nodes and not (
            route_list.allocations and route_list.allocations[0].route.arrival < queue.last.expires
        ):
            # Only a route through a visited node can be in time. Exponential backoff limits a loop's cost.
            revisit_count = len(key.excluded_nodes) - len(set(key.excluded_nodes))
            backoff_end = queue.created_time + node.processing_margin_s * 2 ** min(10, revisit_count)
            if now < backoff_end:
                self._schedule_poll(backoff_end, now)
                return
            route_list = self._get_route_list(key._replace(excluded_nodes=()), size, now)
        if not route_list.allocations:
            return
        backlog: float = self._backlog[key.destination, key.priority]
        for allocation in route_list.allocations:
            if backlog <= 0:
                break
            route = allocation.route
            is_open = allocation.first_hop in node.active_neighbours and route.legs[0].window.start <= now
            if is_open and (volume := self._get_permitted_volume(queue, allocation, route, now)):
                yield allocation, min(backlog, volume)
            backlog -= allocation.volume
        best = route_list.allocations[0].route
        other_hops = [number for number in node.active_neighbours if number != best.first_hop]
        # If the backlog exceeds even the longest route list, any route is acceptable.
        is_saturated = route_list.is_exhausted and len(route_list.allocations) == _MAX_ROUTES
        should_spill = bool(other_hops) and (is_saturated or node.controller.spills(best, now))
        needs_detours = should_spill or (node.controller.doubts and queue.first.expires <= best.arrival)
        for number in other_hops if needs_detours else ():
            if not (detour := self._find_detour(route_list, number, now)):
                continue
            if should_spill and (volume := self._get_permitted_volume(queue, detour, best, now)):
                yield detour, volume
            elif (high := queue.find_index_after(best.arrival)) > (
                low := queue.find_index_after(detour.route.get_arrival_time(now))
            ):
                # These bundles expire before the reliable route arrives, so they take the unreliable one.
                bundles = queue.peek(low, min(high - low, _MAX_LOOKAHEAD_BUNDLES))
                yield detour, min(detour.volume, _compute_volume(bundles))

    def _get_permitted_volume(
        self, queue: BundleQueue, allocation: _Allocation, best: Route, now: float
    ) -> float:
        """Return the volume that the controller permits on a route: all, or the earliest-expiring bundles."""
        follows, route = self.node.controller.follows, allocation.route
        if follows(queue.last, route, best, now):
            return allocation.volume
        index = queue.find_index_after(route.get_arrival_time(now))
        if not any(follows(bundle, route, best, now) for bundle in queue.peek(index, 1)):
            return 0
        bundles = queue.peek(index, _MAX_LOOKAHEAD_BUNDLES)
        count = bisect_left(bundles, True, key=lambda bundle: not follows(bundle, route, best, now))
        return min(allocation.volume, _compute_volume(bundles[:count]))

    def _find_detour(self, route_list: _RouteList, first_hop: int, now: float) -> _Allocation | None:
        """Return a route through `first_hop` that departs now, or None. Avoid the best relay if possible."""
        detour, reserved = route_list.detours.get(first_hop), self._reserved_volumes[route_list.key.priority]
        if first_hop not in route_list.detours or (detour and detour.volume < route_list.bundle_size):
            first_hops = [hop for hop in self._get_first_hops(now) if hop[0] == first_hop]
            relay, route = route_list.allocations[0].first_hop, None
            if route_list.key.destination not in (relay, first_hop):
                route = self._find_route(route_list, reserved, first_hops, now, relay)
            if route is None:
                relay, route = 0, self._find_route(route_list, reserved, first_hops, now)
            detour = None
            if route and route.legs[0].window.start <= now:
                detour = _Allocation(route, first_hop, route.get_remaining_volume(reserved), relay)
                route_list.valid_until = min(
                    route_list.valid_until, self.node.routes.get_validity_end(route, now)
                )
            route_list.detours[first_hop] = detour
        return detour

    def _get_route_list(self, key: RouteKey, size: int, now: float) -> _RouteList:
        """Return the routes for bundles of about `size` bytes, from the cache while they have the volume."""
        cache_key = key, size.bit_length()
        cached, backlog = self._route_lists.get(cache_key), self._backlog[key.destination, key.priority]
        if cached and now < cached.valid_until:
            if not cached.allocations or cached.allocations[0].volume == math.inf:
                return cached
            if cached.reservation_version != self._reservation_version:
                # Bundles with other route keys may have reserved the same contacts.
                cached.reservation_version = self._reservation_version
                for allocation in cached.allocations:
                    allocation.volume = min(
                        allocation.volume,
                        allocation.route.get_remaining_volume(self._reserved_volumes[key.priority]),
                    )
            volumes = [allocation.volume for allocation in cached.allocations]
            if min(volumes) >= size + BUNDLE_OVERHEAD and (cached.is_exhausted or backlog <= sum(volumes)):
                return cached
        if len(self._route_lists) >= _MAX_ROUTE_LISTS:
            self._route_lists.clear()
        route_list = self._route_lists[cache_key] = self._build_route_list(key, size, backlog, now)
        if cached and {a.first_hop for a in cached.allocations} != {
            a.first_hop for a in route_list.allocations
        }:
            self._schedule_poll(now, now)
        return route_list

    def _build_route_list(self, key: RouteKey, size: int, backlog: float, now: float) -> _RouteList:
        """Find routes, reserving each one's volume provisionally, until they can carry `backlog` bytes."""
        route_list = _RouteList(size, key, self._reservation_version)
        reserved, first_hops = dict(self._reserved_volumes[key.priority]), self._get_first_hops(now)
        while (
            backlog > 0
            and len(route_list.allocations) < _MAX_ROUTES
            and (route := self._find_route(route_list, reserved, first_hops, now))
        ):
            volume = max(route.get_remaining_volume(reserved), size + BUNDLE_OVERHEAD)
            route_list.allocations.append(_Allocation(route, route.first_hop, volume))
            route_list.valid_until = min(
                route_list.valid_until, self.node.routes.get_validity_end(route, now)
            )
            route.reserve_volume(volume, reserved)
            backlog -= volume
        route_list.is_exhausted = backlog > 0
        return route_list

    def _find_route(
        self,
        route_list: _RouteList,
        reserved: ReservedVolumes,
        first_hops: list[tuple[int, float]],
        now: float,
        avoided_relay: int = 0,
    ) -> Route | None:
        """Return the best route for the key and bundle size of `route_list`, or None."""
        node, destination = self.node, route_list.key.destination
        excluded = (*route_list.key.excluded_nodes, avoided_relay)
        return node.routes.find_routes(
            now, route_list.bundle_size, excluded, reserved, first_hops, node.controller.doubts, destination
        ).get(destination)

    def _get_first_hops(self, now: float) -> list[tuple[int, float]]:
        """Return each neighbour with its earliest departure time: for a silent one, its contact's end."""
        return [
            (number, neighbour.window.end if neighbour.is_silent and neighbour.window else now)
            for number, neighbour in self.node.neighbours.items()
        ]

    def _schedule_poll(self, time: float, now: float) -> None:
        """Mark all active neighbours ready at `time`, but no sooner than one processing margin from `now`."""
        node = self.node
        if time < math.inf:
            node.timers.advance_deadline(
                "cgr",
                max(time, now + node.processing_margin_s),
                lambda _: node.ready_neighbours.update(node.active_neighbours),
            )
