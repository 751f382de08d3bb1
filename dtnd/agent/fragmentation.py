"""Decides when a stored bundle is fragmented (RFC 9171, section 5.8), and builds the fragments' records."""

import math
from collections.abc import Callable
from functools import cache

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Flow, Neighbour, Transfer
from dtnd.agent.deferral import Deferral
from dtnd.agent.retention import Retention
from dtnd.agent.routes import RouteSearch
from dtnd.agent.state import AgentState
from dtnd.agent.topology import Topology
from dtnd.agent.transfer_manager import TransferManager
from dtnd.link.model import BUNDLE_OVERHEAD, compute_remaining_volume
from dtnd.wire.ids import compute_hashed_id

MAX_FRAGMENT_BYTES = 1_000_000
"""The largest fragment that a node makes by choice. It fits one block."""
FRAGMENTS_PER_BUFFER = 32
"""With this divisor, two fragments fit the headroom that a relay keeps free beside a backlog."""
_MIN_FRAGMENT_BYTES = 128
_FRAGMENTS_PER_CONTACT = 8
_MAX_FRAGMENT_COUNT = 4096
"""For one fragmentation step. Beyond it, larger fragments are made first and are fragmented again."""
_MIN_FAILURE_COUNT, _MAX_FAILURE_COUNT = 2, 8
_FAST_LINK_BYTES = 1 << 17
"""On a link with no known rate, the end of a contact is not counted as a failure of a smaller bundle."""
_MAX_TRACKED_FAILURES = 10_000
_RETRY_MARGIN_COUNT = 60
"""The delay before a failed fragmentation is retried, in processing margins."""
_TIMER, _RECHECK_TIMER = "fragmentation", "fragmentation-recheck"


def build_fragment(flow: Flow, offset: int, size: int, expires: float) -> Bundle:
    """Return the record of `size` bytes at `offset` of `flow.assembly_id`. Every node derives the same id."""
    index, remainder = divmod(offset, size or 1)
    bundle_id = compute_hashed_id((flow.assembly_id, size, remainder)) | index
    return Bundle(
        bundle_id,
        size,
        expires,
        flow if remainder == flow.offset_remainder else flow._replace(offset_remainder=remainder),
    )


def _choose_fragment_size(relay_capacity: int) -> int:
    return max(_MIN_FRAGMENT_BYTES, min(MAX_FRAGMENT_BYTES, relay_capacity // FRAGMENTS_PER_BUFFER))


def limit_fragment_count(bundle_size: int, fragment_size: int) -> int:
    """Return `fragment_size`, or a multiple of it that gives at most `_MAX_FRAGMENT_COUNT` fragments."""
    while bundle_size > fragment_size * _MAX_FRAGMENT_COUNT:
        fragment_size *= 64
    return fragment_size


class Fragmentation(Hooks):
    """Fragments bundles that exceed a relay's buffer or a contact's volume."""

    def __init__(
        self,
        state: AgentState,
        retention: Retention,
        transfers: TransferManager,
        deferral: Deferral,
        topology: Topology,
        routes: RouteSearch | None,
    ) -> None:
        self._state, self._retention, self._transfers, self._deferral = state, retention, transfers, deferral
        self._topology = topology
        self.routes = routes
        """The route search over the current plan. None in an opportunistic run."""
        self.split_bundle: Callable[[Bundle, int, float], bool] = self._split_record
        """`split_bundle(bundle, fragment_size, now)` returns False if the bundle cannot be fragmented.

        A daemon replaces it with a function that also fragments the encoded bytes."""
        self._large_bundles: dict[Bundle, None] = {}
        """Stored bundles that exceed the buffer of some node."""
        self._unchecked_bundles: list[Bundle] = []
        self._requested_sizes: dict[Bundle, int] = {}
        self.oversized_bundles: dict[Bundle, None] = {}
        """Large bundles that can neither be routed unfragmented nor be fragmented."""
        self._contact_rates: dict[int, float] = {}
        """By neighbour, the rate of the latest contact in bit/s."""
        self._max_contact_volume = 0.0
        self._failures: dict[int, tuple[int, float]] = {}
        """By bundle id, how many contacts ended during its transfer, and the largest volume among them."""

    # Replacing a bundle

    def _split_record(self, bundle: Bundle, fragment_size: int, now: float) -> bool:
        """Fragment only the metadata of `bundle`, which is all that the simulator has."""
        flow = bundle.flow
        if not flow.assembly_id:
            flow = flow._replace(
                assembly_id=compute_hashed_id((bundle.id,)), original_id=bundle.id, total_bytes=bundle.size
            )
        self.replace_bundle(bundle, flow, limit_fragment_count(bundle.size, fragment_size), now)
        return True

    def replace_bundle(self, bundle: Bundle, flow: Flow, fragment_size: int, now: float) -> list[Bundle]:
        """Replace `bundle` with fragments of `flow`, and return them all in order.

        A returned fragment that duplicates a stored one has `is_stored` false.
        """
        self._failures.pop(bundle.id, None)
        offset = bundle.offset if bundle.flow.assembly_id else 0
        flow = flow._replace(offset_remainder=offset % fragment_size)
        fragments = [
            build_fragment(flow, offset + start, min(fragment_size, bundle.size - start), bundle.expires)
            for start in range(0, bundle.size, fragment_size)
        ]
        new_fragments = []
        for fragment in fragments:
            fragment.note = bundle.note
            if (stored := self._state.buffer.bundles.get(fragment.id)) is None:
                new_fragments.append(fragment)
            elif stored.note.spare and not bundle.note.spare:
                self._retention.replace_note(stored, stored.note._replace(spare=False))
        self._retention.replace_with_fragments(bundle, new_fragments, now)
        return fragments

    # Relays with small buffers

    def watch_bundles(self, bundles: list[Bundle], now: float) -> None:
        """Schedule a route check for those of the newly queued `bundles` that exceed some node's buffer."""
        min_capacity = self._topology.min_capacity
        if large_bundles := [bundle for bundle in bundles if bundle.size > min_capacity]:
            self._large_bundles.update(dict.fromkeys(large_bundles))
            self._unchecked_bundles += large_bundles
            self._state.timers.advance_deadline(_TIMER, now, self._check_large_bundles)

    def request_fragments(self, bundle: Bundle, relay_capacity: int, now: float) -> None:
        """Schedule fragmentation of `bundle`, for which a blocked backlog leaves a relay too few bytes."""
        size = _choose_fragment_size(relay_capacity)
        if size < bundle.size and bundle not in self.oversized_bundles:
            self._requested_sizes[bundle] = size
            self._state.timers.advance_deadline(_TIMER, now, self._check_large_bundles)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        for bundle in bundles if self._large_bundles or self.oversized_bundles else ():
            self._large_bundles.pop(bundle, None)
            self.oversized_bundles.pop(bundle, None)

    def _recheck_large_bundles(self, now: float) -> None:
        self._unchecked_bundles, self.oversized_bundles = list(self._large_bundles), {}
        self._check_large_bundles(now)

    def _check_large_bundles(self, now: float) -> None:
        """Fragment the requested bundles, and the unchecked ones that cannot arrive in time unfragmented."""
        bundles, self._unchecked_bundles = self._unchecked_bundles, []
        sizes, self._requested_sizes = self._requested_sizes, {}
        find_arrival, find_size = cache(self._find_arrival_time), cache(self._find_fragment_size)
        for bundle in bundles:
            destination_capacity = self._topology.capacities.get(bundle.destination)
            if not bundle.is_stored or destination_capacity is None:
                continue
            if max(bundle.size, bundle.flow.total_bytes) > destination_capacity:
                self.oversized_bundles[bundle] = None
            # One cached search for the next power of two decides most bundles of about this size.
            elif all(
                find_arrival(bundle.destination, size, now) >= bundle.expires
                for size in (1 << bundle.size.bit_length(), bundle.size)
            ):
                sizes[bundle] = find_size(bundle.destination, bundle.size, now)
        for bundle, size in sizes.items():
            if (
                size
                and bundle.is_stored
                and not (bundle.active_transfers or self.split_bundle(bundle, size, now))
            ):
                self.oversized_bundles[bundle] = None
                retry_time = now + _RETRY_MARGIN_COUNT * self._state.processing_margin_s
                self._state.timers.advance_deadline(_RECHECK_TIMER, retry_time, self._recheck_large_bundles)

    def _find_arrival_time(self, destination: int, size: int, now: float) -> float:
        """Return the earliest arrival through relays that can store `size` bytes, else infinity."""
        if self.routes:
            route = self.routes.find_routes(now, size, target=destination).get(destination)
            return route.arrival if route else math.inf
        reached, frontier = {self._state.number}, [self._state.number]
        while frontier and destination not in reached:
            for number in self._topology.neighbours[frontier.pop()]:
                if number not in reached and self._topology.capacities[number] >= size:
                    reached.add(number)
                    frontier.append(number)
        return now if destination in reached else math.inf

    def _find_fragment_size(self, destination: int, size: int, now: float) -> int:
        """Return a size that the relays can store, or 0 if fragmenting `size` bytes gains nothing."""
        min_capacity = self._topology.min_relay_capacity
        if self.routes:
            route = self.routes.find_routes(now, _MIN_FRAGMENT_BYTES, target=destination).get(destination)
            relays = [leg.pair[0] for leg in route.legs[1:]] if route else []
            min_capacity = min((self._topology.capacities[number] for number in relays), default=size)
        return _choose_fragment_size(min_capacity) if _MIN_FRAGMENT_BYTES <= min_capacity < size else 0

    # Contacts that are too short

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        self._contact_rates[neighbour.number] = neighbour.window.rate if neighbour.window else math.inf
        if self._large_bundles and self.routes:
            self._state.timers.advance_deadline(_RECHECK_TIMER, now, self._recheck_large_bundles)

    def _get_contact_volume(self, neighbour: Neighbour, now: float) -> float:
        """Return the bytes that the latest contact with `neighbour` could carry up to `now`."""
        return max(now - neighbour.contact_start, 1e-6) * self._contact_rates[neighbour.number] / 8

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        self._max_contact_volume = max(self._max_contact_volume, self._get_contact_volume(neighbour, now))

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        """Count a contact that ended during a large bundle: without a correct plan, no other sign exists."""
        neighbour = transfer.neighbour
        if (
            len(transfer.bundles) != 1
            or not transfer.returned
            or (neighbour.window and now < neighbour.window.end)
        ):
            return
        bundle, volume = transfer.returned[0], self._get_contact_volume(neighbour, now)
        if bundle.size >= (volume / 2 if volume < math.inf else _FAST_LINK_BYTES):
            if len(self._failures) >= _MAX_TRACKED_FAILURES:
                self._failures.clear()
            failure_count, max_volume = self._failures.get(bundle.id, (0, 0.0))
            self._failures[bundle.id] = failure_count + 1, max(max_volume, volume)

    def _get_contact_limit(self, bundle: Bundle, neighbour: Neighbour) -> float:
        """Return the volume of the contacts that were or will be too short for `bundle`, else infinity."""
        if bundle.id in self._failures:
            failure_count, max_volume = self._failures[bundle.id]
            # While some contacts are long enough, waiting is better: one lost fragment wastes the others.
            never_fits = 2 * bundle.size > self._max_contact_volume or max_volume == math.inf
            if failure_count >= (_MIN_FAILURE_COUNT if never_fits else _MAX_FAILURE_COUNT):
                return min(max_volume, bundle.size)
        if self.routes and (window := neighbour.window) and not neighbour.resumes_transfers:
            volume = compute_remaining_volume(window, window.start)
            return volume if bundle.size + BUNDLE_OVERHEAD > volume else math.inf
        return math.inf

    def intercept_transfer(self, transfer: Transfer, now: float) -> bool:
        """Cancel a transfer of one bundle that exceeds the contact, and return whether it was cancelled."""
        neighbour, bundle = transfer.neighbour, transfer.bundles[0]
        volume = self._get_contact_limit(bundle, neighbour)
        if volume == math.inf or bundle.size <= _MIN_FRAGMENT_BYTES:
            return False
        self._transfers.cancel_transfer(transfer, now)
        size = int(min(max(volume / _FRAGMENTS_PER_CONTACT, _MIN_FRAGMENT_BYTES), MAX_FRAGMENT_BYTES))
        if not self.split_bundle(bundle, size, now):
            # The bundle must not block the others, and a later contact may be longer.
            self._failures.pop(bundle.id, None)
            self._deferral.skip_contact(bundle, neighbour, now)
        return True
