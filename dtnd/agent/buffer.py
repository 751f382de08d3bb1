"""The copies that a node stores, and their expiry."""

import heapq
import math
from collections.abc import Iterator

from dtnd.agent.bundle import Bundle

MAX_BUNDLES = 4_000_000
"""A buffer with this many bundles is full whatever its capacity, which bounds the memory of their records."""
_MAX_REASSEMBLED_SHARE = 7 / 8


class BufferView:
    """The read-only interface of the buffer. It has a length, and iterates over bundles in arrival order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The payload bytes that the node may store."""
        self.used_bytes = 0
        """The payload bytes of all stored bundles."""
        self.reassembly_bytes = 0
        """The bytes of `used_bytes` that count against the reassembly space and not against `capacity`."""
        self.bundles: dict[int, Bundle] = {}
        """The stored bundles by id, in order of arrival."""
        self.next_expiry = math.inf
        """A lower bound on the earliest expiry, in scenario seconds."""

    def __len__(self) -> int:
        return len(self.bundles)

    def __iter__(self) -> Iterator[Bundle]:
        return iter(self.bundles.values())

    @property
    def free_bytes(self) -> int:
        """The payload bytes that still fit. Negative if the buffer is over capacity or has `MAX_BUNDLES`."""
        return (
            self.capacity - self.used_bytes + self.reassembly_bytes if len(self.bundles) < MAX_BUNDLES else -1
        )


class Buffer(BufferView):
    """The mutable buffer, with a heap of expiry times.

    The expiry heap has only the bundles that expire soonest, so most bundles never enter it.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.has_changed = False
        """Whether the free capacity may need advertising. The control protocol clears it."""
        self._expiry_heap: list[tuple[float, int]] = []
        self._horizon = math.inf
        """Every bundle that expires before this time is in `_expiry_heap`."""

    def add(self, bundles: list[Bundle]) -> None:
        stored, used, min_expiry = self.bundles, self.used_bytes, math.inf
        for bundle in bundles:
            stored[bundle.id] = bundle
            bundle.is_stored = True
            used += bundle.size
            if bundle.expires < min_expiry:
                min_expiry = bundle.expires
        self.used_bytes, self.has_changed = used, True
        if min_expiry < self._horizon:
            if not self._expiry_heap or len(self._expiry_heap) > len(stored) + 64:
                self._horizon = min(min_expiry, self.next_expiry)
                self._expiry_heap.clear()
            else:
                for bundle in bundles:
                    if bundle.expires < self._horizon:
                        heapq.heappush(self._expiry_heap, (bundle.expires, bundle.id))
            self.next_expiry = min(min_expiry, self.next_expiry)

    def remove(self, bundles: list[Bundle]) -> None:
        stored, used = self.bundles, self.used_bytes
        for bundle in bundles:
            del stored[bundle.id]
            bundle.is_stored = False
            used -= bundle.size
        self.used_bytes, self.has_changed = used, True

    def update_reassembly_bytes(
        self, partial_bytes: int, reassembled_bytes: int, deliverable_bytes: int
    ) -> None:
        """Charge the `partial_bytes` of incomplete bundles to the reassembly space.

        Also charge as many of `reassembled_bytes` as keeps `deliverable_bytes`, which includes them, within
        `_MAX_REASSEMBLED_SHARE` of the capacity.
        """
        excess_bytes = deliverable_bytes - int(self.capacity * _MAX_REASSEMBLED_SHARE)
        self.reassembly_bytes = partial_bytes + max(0, min(reassembled_bytes, excess_bytes))

    def shift_expiry(self, seconds: float) -> None:
        """Add `seconds` to the expiry time of every stored bundle."""
        for bundle in self:
            bundle.expires += seconds
        self._expiry_heap = [(time + seconds, bundle_id) for time, bundle_id in self._expiry_heap]
        self._horizon += seconds
        self.next_expiry += seconds

    def pop_expired(self, now: float) -> list[Bundle]:
        """Take the bundles that have expired at `now` off the heap, and return them for removal."""
        if now < self.next_expiry:
            return []
        if now >= self._horizon:
            self._refill_heap(now)
        candidates: dict[int, Bundle] = {}
        heap, stored = self._expiry_heap, self.bundles
        while heap and (heap[0][0] <= now or heap[0][1] not in stored):
            if bundle := stored.get(heapq.heappop(heap)[1]):
                candidates[bundle.id] = bundle
        self.next_expiry = heap[0][0] if heap else self._horizon
        return [bundle for bundle in candidates.values() if bundle.expires <= now]

    def _refill_heap(self, now: float) -> None:
        """Move the horizon past the next eighth of the expiries, so that scans cost O(1) per bundle."""
        expiries = sorted([bundle.expires for bundle in self if bundle.expires > now])
        max_expiry = expiries[min(len(expiries) - 1, 64 + len(expiries) // 8)] if expiries else now
        self._horizon = math.nextafter(max_expiry, math.inf) if expiries else math.inf
        self._expiry_heap = sorted((b.expires, b.id) for b in self if b.expires <= max_expiry)
