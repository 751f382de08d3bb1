"""The bundle index: maps each stored bundle to its bytes, in memory or on disk."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from dtnd.agent.bundle import Bundle
from dtnd.errors import DecodeError
from dtnd.storage.batch import (
    BATCHES_KEY,
    CHUNK_BYTES,
    MAX_VALUE_BYTES,
    Batch,
    EncodedBundles,
    compute_checksums,
    locate_bundle,
)
from dtnd.storage.database import Change, ChecksumError, Database
from dtnd.storage.record_format import DATA, INDEX, META, NOTES
from dtnd.system.log import log
from dtnd.wire import BytesLike
from dtnd.wire.bundle import decode
from dtnd.wire.ids import RangeSet
from dtnd.wire.packing import pack

_MAX_SHARED_BATCH_BYTES = 1 << 18
"""Small additions share one batch up to this size."""
_MAX_WASTED_BYTES = 32 << 20
"""Compaction starts when the bytes of removed bundles exceed those of live ones by this much."""
_SMALL_BATCH_BYTES = 1 << 14
_MAX_SMALL_BATCH_COUNT = 2048
"""Compaction merges small batches at this count. A batch per bundle would triple a bundle's memory."""
_MAX_STORED_BOUNDARIES = 256
"""The limit for the set of batch numbers under `BATCHES_KEY`. The ranges beyond it are stored as one."""


class Extent(NamedTuple):
    """Bundles that are adjacent in one batch."""

    batch: Batch
    first_index: int
    bundle_count: int


def _has_valid_crcs(data: BytesLike) -> bool:
    """Return whether `data` is exactly one valid bundle, with a correct CRC on every block."""
    try:
        bundle = decode(data)
    except DecodeError:
        return False
    crc_types = [bundle.primary.crc_type, *(block.crc_type for block in bundle.blocks)]
    return bundle.end == len(data) and all(crc_types)


class BundleIndex:
    """The batches of stored bundles, and their changes since the last commit.

    `epoch` converts scenario time to stored expiry times. `on_corrupt` receives the bundles that fail their
    checksums, and must remove them.
    """

    def __init__(self, database: Database, epoch: float, on_corrupt: Callable[[list[Bundle]], None]) -> None:
        self._database, self._epoch, self._on_corrupt = database, epoch, on_corrupt
        self.pending_bytes = self.pending_bundle_count = self._committing_bytes = 0
        """`pending_*` count what was added since the last commit began."""
        self._batches: dict[int, Batch] = {}
        self._batch_numbers = RangeSet()
        self._next_number: int = (database.get(META, BATCHES_KEY) or (1,))[0]
        self._open_batch: Batch | None = None
        """The batch to which small additions are appended. No commit has seen it."""
        self._dirty_batches: dict[int, Batch] = {}
        self._committing_batches: dict[int, Batch] = {}
        self._new_batches: list[Batch] = []
        """The batches whose data the running commit writes."""

    @property
    def uncommitted_bytes(self) -> int:
        """The size of the bundles that await the next commit or are in the running one."""
        return self.pending_bytes + self._committing_bytes

    def count_bundles(self) -> int:
        return sum([batch.live_count for batch in self._batches.values()])

    def shift_expiry(self, seconds: float) -> None:
        """Follow a step of `seconds` in scenario time and in every expiry. Stored expiries stay valid."""
        self._epoch -= seconds

    # Adding and removing

    def load_bundles(self) -> Iterator[list[Bundle]]:
        """Read the index from disk, and yield the bundles of each batch in the order of arrival."""
        interned: dict[Any, Any] = {}
        notes = dict(self._database.items(NOTES))
        for key, index in self._database.items(INDEX):
            batch = Batch.unpack(int.from_bytes(key), index, notes.get(key), self._epoch, interned)
            self._register_batch(batch)
            yield [bundle for bundle in batch.bundles if bundle]

    def _register_batch(self, batch: Batch) -> None:
        self._batches[batch.number] = batch
        self._batch_numbers.add(batch.number, batch.number + 1)
        self._next_number = max(self._next_number, batch.number + 1)

    def add_bundles(self, encoded: EncodedBundles) -> None:
        """Append `encoded` to the open batch or a new one, unless the buffer holds none of its bundles."""
        if not any(bundle.is_stored for bundle in encoded.bundles):
            return
        batch = self._open_batch
        if batch is None or batch.offsets[-1] + len(encoded.data) > _MAX_SHARED_BATCH_BYTES:
            batch = self._open_batch = Batch(self._next_number)
            self._register_batch(batch)
        batch.append(encoded)
        self._dirty_batches[batch.number] = batch
        self.pending_bytes += len(encoded.data)
        self.pending_bundle_count += len(encoded.bundles)

    def remove_bundles(self, bundles: list[Bundle]) -> None:
        """Remove those of `bundles` that are stored, and delete each batch that becomes empty."""
        if stored_bundles := [bundle for bundle in bundles if bundle.store_offset]:
            for batch, first_index, bundle_count in self.find_extents(stored_bundles):
                batch.remove_range(first_index, bundle_count)
                self._dirty_batches[batch.number] = batch
                if not batch.live_count:
                    del self._batches[batch.number]
                    self._batch_numbers.discard(batch.number, batch.number + 1)
                    if batch is self._open_batch:
                        self._open_batch = None

    def mark_note_changed(self, bundle: Bundle) -> None:
        """Make the next commit write the notes of the batch that contains the stored `bundle`."""
        number, _ = locate_bundle(bundle)
        self._dirty_batches[number] = self._batches[number]

    def select_batches_to_compact(self) -> list[Batch]:
        """Return the mostly removed batches if they waste too much, else the small ones if too numerous."""
        on_disk = [batch for batch in self._batches.values() if batch.data is None]
        if sum(batch.offsets[-1] - 2 * batch.live_bytes for batch in on_disk) >= _MAX_WASTED_BYTES:
            return [batch for batch in on_disk if 2 * batch.live_bytes < batch.offsets[-1]]
        small_batches = [batch for batch in on_disk if batch.live_bytes < _SMALL_BATCH_BYTES]
        return small_batches if len(small_batches) >= _MAX_SMALL_BATCH_COUNT else []

    # Reading

    def find_extents(self, bundles: list[Bundle]) -> Iterator[Extent]:
        """Split the stored `bundles`, of which there is at least one, into extents in the same order."""
        addresses = [bundle.store_offset + bundle.id for bundle in bundles]
        splits = [0, len(addresses)]
        if addresses != list(range(addresses[0], addresses[0] + len(addresses))):
            splits[1:1] = [i for i in range(1, len(addresses)) if addresses[i] != addresses[i - 1] + 1]
        for start, end in pairwise(splits):
            number, first_index = locate_bundle(bundles[start])
            yield Extent(self._batches[number], first_index, end - start)

    def read_extent(self, extent: Extent) -> BytesLike:
        """Return the encoded bundles of `extent`. Raise ChecksumError if the data on disk is corrupt."""
        batch, first_index, bundle_count = extent
        start, end = batch.offsets[first_index], batch.offsets[first_index + bundle_count]
        if batch.data is None:
            return self._read_verified(batch, start, end)
        # Copy from the open batch, because a bytearray cannot grow while a view of it exists.
        return batch.data[start:end] if batch is self._open_batch else memoryview(batch.data)[start:end]

    def read_bundles(self, bundles: list[Bundle]) -> EncodedBundles:
        """Return the stored `bundles` with their bytes. Raise ChecksumError if the data is corrupt."""
        parts: list[BytesLike] = []
        payload_starts: list[int] = []
        ends: list[int] = []
        for extent in self.find_extents(bundles):
            batch, first_index, bundle_count = extent
            shift = (ends[-1] if ends else 0) - batch.offsets[first_index]
            for output, offsets in (
                (payload_starts, batch.payload_starts[first_index : first_index + bundle_count]),
                (ends, batch.offsets[first_index + 1 : first_index + 1 + bundle_count]),
            ):
                output += [offset + shift for offset in offsets] if shift else offsets
            parts.append(self.read_extent(extent))
        return EncodedBundles(parts[0] if len(parts) == 1 else b"".join(parts), bundles, payload_starts, ends)

    def read_bundle_header(self, bundle: Bundle) -> BytesLike:
        """Return up to 4096 unverified bytes before the payload of `bundle`: enough for its primary block."""
        number, index = locate_bundle(bundle)
        batch = self._batches[number]
        start = batch.offsets[index]
        end = min(batch.payload_starts[index], start + 4096)
        return self._read_unverified(batch, start, end) if batch.data is None else batch.data[start:end]

    def _read_unverified(self, batch: Batch, start: int, end: int) -> bytes:
        """Read bytes `start` to `end` of the batch's data from the DATA values that contain them."""
        return b"".join(
            [
                self._database.read(
                    batch.get_data_key(offset), max(0, start - offset), min(MAX_VALUE_BYTES, end - offset)
                )
                for offset in range(start - start % MAX_VALUE_BYTES, end, MAX_VALUE_BYTES)
            ]
        )

    def _read_verified(self, batch: Batch, start: int, end: int) -> BytesLike:
        """Read bytes `start` to `end` of the batch's data, and verify each chunk that they overlap."""
        first_chunk, end_chunk = start // CHUNK_BYTES, -(-end // CHUNK_BYTES)
        base = first_chunk * CHUNK_BYTES
        data = self._read_unverified(batch, base, min(end_chunk * CHUNK_BYTES, batch.offsets[-1]))
        if compute_checksums(data) != batch.checksums[first_chunk:end_chunk]:
            self._drop_corrupt_bundles(batch)
            raise ChecksumError
        return memoryview(data)[start - base : end - base]

    def _drop_corrupt_bundles(self, batch: Batch) -> None:
        """Drop each bundle in a corrupt chunk of `batch`, unless its own CRCs show that it is intact."""
        data, offsets = memoryview(self._read_unverified(batch, 0, batch.offsets[-1])), batch.offsets
        checksums = compute_checksums(data)
        suspect_indices = {
            index
            for chunk, (computed, stored) in enumerate(zip(checksums, batch.checksums, strict=True))
            if computed != stored
            for index in range(
                bisect_right(offsets, chunk * CHUNK_BYTES) - 1,
                bisect_left(offsets, (chunk + 1) * CHUNK_BYTES),
            )
            if index < len(batch.bundles)
        }
        batch.checksums = checksums
        if corrupt := [
            bundle
            for index in sorted(suspect_indices)
            if (bundle := batch.bundles[index])
            and not _has_valid_crcs(data[offsets[index] : offsets[index + 1]])
        ]:
            log.error(
                "%d bundles in %s fail their checksums, and are dropped", len(corrupt), self._database.path
            )
            self._on_corrupt(corrupt)

    # Committing

    def begin_commit(self) -> list[Change]:
        """Return the changes since the last commit. `complete_commit` or `abort_commit` must follow."""
        self._committing_batches, self._dirty_batches, self._open_batch = self._dirty_batches, {}, None
        self._committing_bytes, self.pending_bytes, self.pending_bundle_count = self.pending_bytes, 0, 0
        batches, boundaries = self._committing_batches.values(), self._batch_numbers.boundaries
        self._new_batches = [batch for batch in batches if batch.live_count and batch.data is not None]
        if len(boundaries) > _MAX_STORED_BOUNDARIES:
            boundaries = [*boundaries[: _MAX_STORED_BOUNDARIES - 1], boundaries[-1]]
        changes = [change for batch in batches for change in self._get_batch_changes(batch)]
        return [*changes, (META, BATCHES_KEY, pack((self._next_number, boundaries)))]

    def _get_batch_changes(self, batch: Batch) -> list[Change]:
        """Return the changes that delete `batch` if empty, update its notes if stored, or else write it."""
        if not batch.live_count:
            keys = [(INDEX, batch.key), (NOTES, batch.key), *((DATA, key) for key in batch.list_data_keys())]
            return [(*key, None) for key in keys] if batch.is_written else []
        if batch.data is None:
            return [(NOTES, batch.key, pack(batch.pack_note_runs()))]
        batch.is_written, batch.checksums, data = True, compute_checksums(batch.data), memoryview(batch.data)
        values = [
            (DATA, batch.get_data_key(offset), data[offset : offset + MAX_VALUE_BYTES])
            for offset in range(0, len(data), MAX_VALUE_BYTES)
        ]
        return [(INDEX, batch.key, batch.pack_index(self._epoch)), *values]

    def complete_commit(self) -> None:
        """Free the in-memory data that the commit has written."""
        for batch in self._new_batches:
            batch.data = None
        self._committing_batches, self._new_batches, self._committing_bytes = {}, [], 0

    def abort_commit(self) -> bool:
        """Queue the failed commit's batches again. Return whether any bundle exists only in memory."""
        self._dirty_batches, self._committing_bytes = self._committing_batches | self._dirty_batches, 0
        return bool(self._new_batches or self.pending_bundle_count)
