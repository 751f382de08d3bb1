"""Maps bundle ids to RFC 9171's bundle identity (source and creation timestamp) at the destination.

A bundle with an origin block has a native id, built from its source's incarnation and its sequence number.
Any relay may remove that block; the bundle then has a hashed id. The range of creation times seen from each
incarnation links the two ids, and distinguishes two bundles to which a source assigned the same native id.
"""

import struct
from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache

from dtnd.agent.expiring_ids import ExpiringIdSet
from dtnd.storage.database import Change, Database
from dtnd.storage.record_format import META
from dtnd.wire.eid import Eid
from dtnd.wire.ids import (
    SEQUENCE_BITS,
    SEQUENCE_MASK,
    compute_hashed_id,
    get_first_id,
    is_hashed_id,
    split_id,
)
from dtnd.wire.packing import pack
from dtnd.wire.runs import Rows

_KEY = struct.Struct(">2sII")
_KEY_PREFIX = b"i:"
_UNBOUNDED_TIME_RANGE = 0, (1 << 64) - 1
_MIN_PRUNING_INTERVAL = 64


@lru_cache(maxsize=64)
def _get_first_hashed_id(source: Eid, creation_time: int, high_bits: int) -> int:
    return compute_hashed_id((source, creation_time, high_bits))


def compute_hashed_ids(source: Eid, rows: Rows) -> list[int]:
    """Return the hashed id of each bundle in `rows`."""
    return [
        _get_first_hashed_id(source, time, sequence >> SEQUENCE_BITS) | sequence & SEQUENCE_MASK
        for time, sequence in zip(rows.creation_times, rows.sequences, strict=True)
    ]


class IncarnationIndex:
    """The creation time range of each source incarnation, for duplicate detection across both id forms."""

    def __init__(self, arrived_ids: ExpiringIdSet, database: Database) -> None:
        """`arrived_ids` holds the ids of bundles received for this node, as restored from `database`."""
        self._arrived_ids = arrived_ids
        self._time_ranges: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        """The earliest and latest creation time seen, by source node and incarnation."""
        self._dirty_keys: set[tuple[int, int]] = set()
        self._block_ids: set[int] = set()
        """The ids in the block being decoded, which are not yet in `_arrived_ids`."""
        self._block_has_hashed_ids = False
        for key, time_range in database.items(META):
            if key.startswith(_KEY_PREFIX):
                _, node, incarnation = _KEY.unpack(key)
                self._time_ranges[node][incarnation] = tuple(time_range)
        boundaries, index = arrived_ids.ids.boundaries, 0
        while index < len(boundaries) and not is_hashed_id(boundaries[index]):
            incarnation, node, _ = split_id(boundaries[index])
            self._time_ranges[node].setdefault(incarnation, _UNBOUNDED_TIME_RANGE)
            # Skip to the first range of the next incarnation. Range starts have even indices.
            index = bisect_right(boundaries, boundaries[index] | SEQUENCE_MASK) + 1 & ~1
        self._additions_until_pruning = 0

    def begin_block(self) -> None:
        self._block_ids.clear()
        self._block_has_hashed_ids = False

    def _is_known(self, bundle_id: int) -> bool:
        return bundle_id in self._block_ids or bundle_id in self._arrived_ids.ids

    def resolve_native_ids(self, ids: list[int], source: Eid, rows: Rows) -> list[int]:
        """Return the final ids of bundles with an origin block, whose native ids are `ids`.

        Use the hashed id if a copy arrived under it, or if a different bundle had the same native id.
        """
        incarnation, node, _ = split_id(ids[0])
        time_range = self._time_ranges[node].get(incarnation)
        known_ids, times = self._arrived_ids.ids, rows.creation_times
        has_hashed_ids = self._block_has_hashed_ids or (known_ids and is_hashed_id(known_ids.boundaries[-1]))
        if (time_range and known_ids.intersect_range(min(ids), max(ids) + 1)) or (
            has_hashed_ids and self._may_have_hashed_ids(source, times)
        ):
            earliest, latest = time_range or _UNBOUNDED_TIME_RANGE
            ids = [
                hashed_id
                if self._is_known(hashed_id) or (native_id in known_ids and not earliest <= time <= latest)
                else native_id
                for native_id, hashed_id, time in zip(
                    ids, compute_hashed_ids(source, rows), times, strict=True
                )
            ]
            times = [time for time, bundle_id in zip(times, ids, strict=True) if not is_hashed_id(bundle_id)]
        if times:
            self._extend_time_range(node, incarnation, min(times), max(times))
        self._block_ids.update(ids)
        return ids

    def _may_have_hashed_ids(self, source: Eid, creation_times: list[int]) -> bool:
        """Return whether a bundle of `source` with one of `creation_times` may be known by a hashed id."""
        first_ids = (_get_first_hashed_id(source, time, 0) for time in set(creation_times))
        return self._block_has_hashed_ids or any(
            self._arrived_ids.ids.intersect_range(start_id, start_id + SEQUENCE_MASK + 1)
            for start_id in first_ids
        )

    def resolve_hashed_ids(self, ids: list[int], node: int, rows: Rows) -> list[int]:
        """Return the final ids of bundles from `node` without an origin block, whose hashed ids are `ids`.

        Replace an id in place with the native id if a copy arrived under that.
        """
        for incarnation, (earliest, latest) in self._time_ranges.get(node, {}).items():
            for index, (time, sequence) in enumerate(zip(rows.creation_times, rows.sequences, strict=True)):
                native_id = get_first_id(node, incarnation) | sequence
                if earliest <= time <= latest and sequence <= SEQUENCE_MASK and self._is_known(native_id):
                    ids[index] = native_id
        self._block_ids.update(ids)
        self._block_has_hashed_ids = True
        return ids

    def _extend_time_range(self, node: int, incarnation: int, earliest: int, latest: int) -> None:
        """Widen the creation time range of the incarnation to include `earliest` and `latest`."""
        time_range = self._time_ranges[node].get(incarnation)
        self._additions_until_pruning -= time_range is None
        new_range = (
            (min(time_range[0], earliest), max(time_range[1], latest)) if time_range else (earliest, latest)
        )
        if new_range != time_range:
            self._time_ranges[node][incarnation] = new_range
            self._dirty_keys.add((node, incarnation))

    def _prune_time_ranges(self) -> None:
        """Delete the time ranges of incarnations that have no id left in `_arrived_ids`."""
        keys = [
            (node, incarnation)
            for node, time_ranges in self._time_ranges.items()
            for incarnation in time_ranges
        ]
        for node, incarnation in keys:
            start_id = get_first_id(node, incarnation)
            if not self._arrived_ids.ids.intersect_range(start_id, start_id + SEQUENCE_MASK + 1):
                del self._time_ranges[node][incarnation]
                self._dirty_keys.add((node, incarnation))
        self._time_ranges = defaultdict(
            dict, {node: time_ranges for node, time_ranges in self._time_ranges.items() if time_ranges}
        )
        self._additions_until_pruning = max(_MIN_PRUNING_INTERVAL, sum(map(len, self._time_ranges.values())))

    def get_changes(self) -> list[Change]:
        """Return the database changes for the time ranges modified since the last call."""
        if self._additions_until_pruning <= 0:
            self._prune_time_ranges()
        dirty_keys, self._dirty_keys = self._dirty_keys, set()
        time_ranges = {key: self._time_ranges.get(key[0], {}).get(key[1]) for key in dirty_keys}
        return [
            (META, _KEY.pack(_KEY_PREFIX, *key), pack(time_range) if time_range else None)
            for key, time_range in time_ranges.items()
        ]
