"""A batch: bundles that are stored contiguously, with the index that restores their records on restart."""

from array import array
from collections.abc import Iterator
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from dtnd.agent.bundle import Bundle, Flow, Note
from dtnd.wire import BytesLike
from dtnd.wire.bundle import crc32c
from dtnd.wire.packing import pack

INDEX_BITS = 24
"""A bundle's address is its batch's number, followed by its index in the batch in this many low bits."""
_INDEX_MASK = (1 << INDEX_BITS) - 1
_ADDRESS_BIAS = 1 << 62
"""`Bundle.store_offset` is the address minus this bias and minus the id. It is therefore never zero, and
bundles with consecutive ids share one integer object, which saves an eighth of their memory.
"""
CHUNK_BYTES = 1 << 15
"""A batch's data has one checksum per chunk of this size."""
MAX_VALUE_BYTES = 1 << 21
"""The maximum size of one stored value of a batch's data, because LMDB needs contiguous pages for each."""
MAX_READ_BYTES = 16 << 20
"""The maximum bytes that a service inside the daemon reads from the store in one call."""
BATCHES_KEY = b"batches"
"""The META key of [next batch number, boundaries of a `RangeSet` that contains every live batch's number]."""

_get_flow_and_expiry = attrgetter("flow", "expires")


class EncodedBundles(NamedTuple):
    """Concatenated encoded bundles, with the record, the payload offset and the end offset of each."""

    data: BytesLike
    bundles: list[Bundle]
    payload_starts: list[int]
    ends: list[int]

    def list_payloads(self) -> list[memoryview]:
        """Return a view of each bundle's payload."""
        data = memoryview(self.data)
        return [
            data[start : start + bundle.size]
            for bundle, start in zip(self.bundles, self.payload_starts, strict=True)
        ]


def pack_notes(notes: list[Note | None]) -> list[tuple[int, Note | None]]:
    """Run-length encode `notes` as `(count, note)` pairs."""
    return [(len(list(run)), note) for note, run in groupby(notes)]


def unpack_notes(runs: Any) -> Iterator[Note | None]:
    """Yield one note, or None, per bundle from the deserialised output of `pack_notes`."""
    for count, note in runs:
        yield from repeat(note and Note(*note), count)


def locate_bundle(bundle: Bundle) -> tuple[int, int]:
    """Return the batch number of a stored `bundle`, and its index in that batch."""
    address = bundle.store_offset + bundle.id + _ADDRESS_BIAS
    return address >> INDEX_BITS, address & _INDEX_MASK


def compute_checksums(data: BytesLike) -> "array[int]":
    """Return the CRC-32C of each `CHUNK_BYTES` of `data`."""
    view = memoryview(data)
    return array(
        "I", [crc32c(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES)]
    )


class Batch:
    """The bundles under one index record. Removing a bundle leaves its bytes until the batch is deleted."""

    __slots__ = (
        "bundles",
        "checksums",
        "data",
        "is_written",
        "live_bytes",
        "live_count",
        "number",
        "offsets",
        "payload_starts",
    )

    def __init__(self, number: int) -> None:
        self.number = number
        self.data: BytesLike | None = None
        """The encoded bundles, or None once they are on disk."""
        self.is_written = False
        """Whether the data has been passed to a commit."""
        self.bundles: list[Bundle | None] = []
        """The record of each bundle, or None for one that has been removed."""
        self.offsets = array("I", [0])
        """Bundle `i` occupies the bytes from `offsets[i]` to `offsets[i + 1]`."""
        self.payload_starts, self.checksums = array("I"), array("I")
        self.live_count = self.live_bytes = 0
        """The number and the encoded size of the bundles that have not been removed."""

    @property
    def key(self) -> bytes:
        """The batch's key in the INDEX and NOTES tables."""
        return self.number.to_bytes(8)

    def list_data_keys(self) -> list[bytes]:
        """Return the keys of all the batch's values in the DATA table."""
        return [self.get_data_key(start) for start in range(0, self.offsets[-1], MAX_VALUE_BYTES)]

    def get_data_key(self, offset: int) -> bytes:
        """Return the key in the DATA table of the value that contains byte `offset` of the batch."""
        return (self.number << 16 | offset // MAX_VALUE_BYTES).to_bytes(10)

    def append(self, encoded: EncodedBundles) -> None:
        """Append all the data of `encoded`, and register those of its bundles that the buffer holds."""
        data, bundles, starts, ends = encoded
        if shift := self.offsets[-1]:
            if not isinstance(self.data, bytearray):
                self.data = bytearray(self.data or b"")
            self.data += data
            starts, ends = [start + shift for start in starts], [end + shift for end in ends]
        else:
            self.data = data
        self.payload_starts.extend(starts)
        self.offsets.extend(ends)
        self._register_bundles([bundle if bundle.is_stored else None for bundle in bundles])

    def _register_bundles(self, bundles: list[Bundle | None]) -> None:
        """Append the records `bundles`, whose offsets are known already, and set their `store_offset`."""
        first = len(self.bundles)
        self.bundles += bundles
        self.live_count += len(bundles)
        self.live_bytes += self.offsets[-1] - self.offsets[first]
        shared_offset = 0
        for address, bundle in enumerate(bundles, (self.number << INDEX_BITS | first) - _ADDRESS_BIAS):
            if bundle is None:
                self.remove_range(address & _INDEX_MASK, 1)
            elif (store_offset := address - bundle.id) == shared_offset:
                bundle.store_offset = shared_offset
            else:
                bundle.store_offset = shared_offset = store_offset

    def remove_range(self, first: int, count: int) -> None:
        """Mark `count` bundles from index `first` as removed."""
        self.bundles[first : first + count] = [None] * count
        self.live_count -= count
        self.live_bytes -= self.offsets[first + count] - self.offsets[first]

    def pack_note_runs(self) -> list[tuple[int, Note | None]]:
        """Return the run-length encoded notes, with None for each removed bundle."""
        return pack_notes([bundle.note if bundle else None for bundle in self.bundles])

    def pack_index(self, epoch: float) -> bytes:
        """Serialise the index record.

        Expiry is stored as `epoch` plus scenario time, in seconds since 2000, so that it stays valid under
        another time zero.
        """
        live_bundles = [bundle for bundle in self.bundles if bundle]
        runs = [
            (len(list(run)), flow, epoch + expires)
            for (flow, expires), run in groupby(live_bundles, _get_flow_and_expiry)
        ]
        ids = [bundle.id for bundle in live_bundles]
        is_consecutive = ids == list(range(ids[0], ids[0] + len(ids)))
        sizes = array("I", [bundle.size for bundle in live_bundles]).tobytes()
        return pack(
            (
                ids[0] if is_consecutive else ids,
                sizes,
                runs,
                self.offsets.tobytes(),
                self.payload_starts.tobytes(),
                self.pack_note_runs(),
                self.checksums.tobytes(),
            )
        )

    @classmethod
    def unpack(
        cls, number: int, index: Any, later_notes: Any, epoch: float, interned: dict[Any, Any]
    ) -> "Batch":
        """Rebuild batch `number` from its `index` record, and from its NOTES record `later_notes` if any.

        `interned` maps each size and flow to one shared object, which saves a third of the memory.
        """
        ids, sizes, runs, offsets, payload_starts, notes, checksums = index
        batch = cls(number)
        batch.offsets, batch.payload_starts = array("I", offsets), array("I", payload_starts)
        batch.is_written, batch.checksums = True, array("I", checksums)
        ids = iter(range(ids, ids + len(sizes)) if isinstance(ids, int) else ids)
        sizes = iter(array("I", sizes))
        intern = interned.setdefault
        records = (
            Bundle(next(ids), intern(size := next(sizes), size), expires, flow)
            for count, flow, expires in (
                (count, intern(fields, Flow(*fields)), expiry - epoch) for count, fields, expiry in runs
            )
            for _ in range(count)
        )
        bundles = [note and next(records) for note in unpack_notes(notes)]
        for bundle_index, note in enumerate(unpack_notes(later_notes or notes)):
            if note and (bundle := bundles[bundle_index]):
                bundle.note = note
            else:
                bundles[bundle_index] = None
        batch._register_bundles(bundles)
        return batch
