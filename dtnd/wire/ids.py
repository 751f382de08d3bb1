"""Bundle ids, and sets of integers stored as ranges.

An id is an integer. Its low bits are the source's persistent sequence counter, so the bundles of one dtnd
node have consecutive ids. The next bits are the node number, then the incarnation: a random number that a
node chooses at each start, so that a wiped, restored or cloned store repeats no id.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from typing import Self

from dtnd.wire.canonical import encode_canonical

SEQUENCE_BITS = 40
SEQUENCE_MASK = (1 << SEQUENCE_BITS) - 1
FIRST_HASHED_ID = 1 << 120
ID_LIMIT = 2 * FIRST_HASHED_ID


def get_first_id(node: int, incarnation: int = 0) -> int:
    """Return the id that has sequence number 0 for `node` and `incarnation`."""
    return (incarnation << 32 | node) << SEQUENCE_BITS


def split_id(bundle_id: int) -> tuple[int, int, int]:
    """Return the incarnation, the node and the sequence number of an id that is not hashed."""
    return *divmod(bundle_id >> SEQUENCE_BITS, 1 << 32), bundle_id & SEQUENCE_MASK


def compute_hashed_id(identity: object) -> int:
    """Return the hashed id for `identity`.

    Fragments have hashed ids, and so do third-party bundles, whose sequence numbers may restart at any time.
    The low `SEQUENCE_BITS` are zero. Bundles that share an identity are numbered in them, and so form ranges.
    """
    digest = blake2b(encode_canonical(identity).encode(), digest_size=10).digest()
    return FIRST_HASHED_ID | int.from_bytes(digest) << SEQUENCE_BITS


def is_hashed_id(bundle_id: int) -> bool:
    """Return whether `bundle_id` comes from `compute_hashed_id`."""
    return bundle_id >= FIRST_HASHED_ID


class RangeSet:
    """A set of non-negative integers. `boundaries` is [start, end, ...] of half-open ranges, ascending."""

    __slots__ = ("boundaries",)

    def __init__(self, boundaries: list[int] | None = None) -> None:
        self.boundaries = [] if boundaries is None else boundaries

    @classmethod
    def from_values(cls, values: Iterable[int]) -> Self:
        """Return the set of `values`, which may be unsorted and contain duplicates."""
        boundaries: list[int] = []
        end = -1
        for value in sorted(values):
            if value > end:
                boundaries += (end, value)
            end = value + 1
        boundaries.append(end)
        return cls(boundaries[1:])

    def __contains__(self, value: int) -> bool:
        return bisect_right(self.boundaries, value) & 1 == 1

    def __bool__(self) -> bool:
        return bool(self.boundaries)

    def iterate_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the `(start, end)` of each range, in ascending order."""
        boundaries = iter(self.boundaries)
        return zip(boundaries, boundaries, strict=True)

    def count_values(self) -> int:
        """Return the number of integers in the set."""
        return sum(self.boundaries[1::2]) - sum(self.boundaries[::2])

    def add(self, start: int, end: int) -> None:
        """Add the range `[start, end)`."""
        boundaries = self.boundaries
        low, high = bisect_left(boundaries, start), bisect_right(boundaries, end)
        boundaries[low:high] = (start, end)[low & 1 : 2 - (high & 1)]

    def discard(self, start: int, end: int) -> None:
        """Remove the range `[start, end)`."""
        boundaries = self.boundaries
        low, high = bisect_left(boundaries, start), bisect_right(boundaries, end)
        boundaries[low:high] = (start, end)[1 - (low & 1) : 1 + (high & 1)]

    def update(self, other: "RangeSet") -> None:
        self._apply_ranges(other, RangeSet.add)

    def difference_update(self, other: "RangeSet") -> None:
        self._apply_ranges(other, RangeSet.discard)

    def _apply_ranges(self, other: "RangeSet", operation: Callable[["RangeSet", int, int], None]) -> None:
        """Call `operation` for each range of `other`.

        Insertion into a list takes linear time, so each chunk of ranges is applied to a copy of the slice
        that it overlaps.
        """
        other_boundaries = other.boundaries
        if len(other_boundaries) == 2:
            operation(self, *other_boundaries)
            return
        for first in range(0, len(other_boundaries), 512):
            chunk = RangeSet(other_boundaries[first : first + 512])
            low = bisect_left(self.boundaries, chunk.boundaries[0]) & ~1
            high = (bisect_right(self.boundaries, chunk.boundaries[-1]) + 1) & ~1
            overlap = RangeSet(self.boundaries[low:high])
            for start, end in chunk.iterate_ranges():
                operation(overlap, start, end)
            self.boundaries[low:high] = overlap.boundaries

    def intersect_range(self, start: int, end: int) -> "RangeSet":
        """Return the intersection with the range `[start, end)`."""
        boundaries = self.boundaries
        low, high = bisect_right(boundaries, start), bisect_left(boundaries, end)
        return RangeSet([start] * (low & 1) + boundaries[low:high] + [end] * (high & 1))

    def __sub__(self, other: "RangeSet") -> "RangeSet":
        if self.boundaries == other.boundaries:
            return RangeSet()
        other_boundaries, boundaries = other.boundaries, []
        for start, end in self.iterate_ranges():
            low = bisect_right(other_boundaries, start)
            if not (low & 1 and other_boundaries[low] >= end):
                high = bisect_left(other_boundaries, end, low)
                boundaries += (
                    [start] * (1 - (low & 1)) + other_boundaries[low:high] + [end] * (1 - (high & 1))
                )
        return RangeSet(boundaries)
