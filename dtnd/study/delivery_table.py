"""Joins the sources' creation records with the destinations' delivery records, one row per bundle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dtnd.agent.record import RunRecord

CHUNK_ROWS = 1 << 16
"""Rows processed at a time. This bounds the temporary arrays of a run with millions of bundles."""


@dataclass(frozen=True)
class DeliveryChunk:
    """Rows of one source's bundles. `message`, `size` and `created` are views of its `RunRecord`."""

    source: int
    message: NDArray[np.int64]
    """The number of the scenario's message that the bundle carries."""
    size: NDArray[np.uint32]
    created: NDArray[np.float64]
    """The creation time."""
    delivered: NDArray[np.float64]
    """The time of the first intact arrival; infinite if there was none."""
    destination: NDArray[np.uint32]

    def select_rows(self, rows: slice | NDArray[np.bool_]) -> "DeliveryChunk":
        return DeliveryChunk(
            self.source,
            self.message[rows],
            self.size[rows],
            self.created[rows],
            self.delivered[rows],
            self.destination[rows],
        )

    @property
    def latency(self) -> NDArray[np.float64]:
        return self.delivered - self.created


class DeliveryTable:
    """Every bundle created by scenario time `until`, with its delivery if that also occurred by `until`."""

    def __init__(self, records: Sequence[RunRecord], until: float) -> None:
        self.until = until
        self.corrupted_count = 0
        """Arrivals whose payload checksum differs from the source's. They do not count as deliveries."""
        self.unmatched_count = 0
        """Arrivals that match no source's creation record. They do not count as deliveries."""
        self._source_records = sorted((r for r in records if len(r.created)), key=lambda r: r.node)
        self._row_offsets = np.cumsum([0] + [len(r.created) for r in self._source_records])
        self._delivery_times = np.full(self._row_offsets[-1], np.inf)
        self._destinations = np.zeros(self._row_offsets[-1], np.uint32)
        intact_count = self._join_arrivals(records)
        self.duplicate_count = intact_count - int(np.count_nonzero(self._delivery_times < np.inf))
        """Intact arrivals after a bundle's first."""

    def _join_arrivals(self, records: Sequence[RunRecord]) -> int:
        """Match each arrival in `records` to its bundle's row, and return the number of intact arrivals."""
        sources = self._source_records
        if not sources:
            self.unmatched_count = sum(
                int(np.sum(np.asarray(record.delivered.time) <= self.until)) for record in records
            )
            return 0
        # Concatenate the sources' sequence number ranges into one sorted key, so that a single binary
        # search handles arrivals from any mix of sources.
        nodes = np.array([record.node for record in sources])
        min_sequence = np.array([record.created.sequence[0] for record in sources])
        max_sequence = np.array([record.created.sequence[-1] for record in sources])
        key_offsets = np.cumsum(max_sequence - min_sequence + 1) - max_sequence - 1
        keys = np.empty(self._row_offsets[-1], np.int64)
        for index, record in enumerate(sources):
            source_keys = keys[self._row_offsets[index] : self._row_offsets[index + 1]]
            np.add(np.asarray(record.created.sequence), key_offsets[index], out=source_keys)
        checksums = np.concatenate([np.asarray(record.created.checksum) for record in sources])
        intact_count = 0
        for record in records:
            rows = record.delivered
            columns = [np.asarray(c) for c in (rows.source, rows.sequence, rows.time, rows.checksum)]
            for start in range(0, len(rows), CHUNK_ROWS):
                source, sequence, time, checksum = (column[start : start + CHUNK_ROWS] for column in columns)
                source_index = np.searchsorted(nodes, source).clip(max=len(nodes) - 1)
                key = sequence + key_offsets[source_index]
                row = np.searchsorted(keys, key).clip(max=len(keys) - 1)
                is_matched = (
                    (nodes[source_index] == source)
                    & (min_sequence[source_index] <= sequence)
                    & (sequence <= max_sequence[source_index])
                    & (keys[row] == key)
                )
                is_within_run = time <= self.until
                is_intact = is_within_run & is_matched & (checksums[row] == checksum)
                self.unmatched_count += int(np.sum(is_within_run & ~is_matched))
                self.corrupted_count += int(np.sum(is_within_run & is_matched & ~is_intact))
                np.minimum.at(self._delivery_times, row[is_intact], time[is_intact])
                self._destinations[row[is_intact]] = record.node
                intact_count += int(is_intact.sum())
        return intact_count

    def iterate_created(self) -> Iterator[DeliveryChunk]:
        """Yield all rows in chunks of at most CHUNK_ROWS, ordered by source and then by creation."""
        for record, offset in zip(self._source_records, self._row_offsets, strict=False):
            rows, table_rows = record.created, slice(offset, offset + len(record.created))
            source_rows = DeliveryChunk(
                record.node,
                np.asarray(rows.message),
                np.asarray(rows.size),
                np.asarray(rows.time),
                self._delivery_times[table_rows],
                self._destinations[table_rows],
            )
            for start in range(0, len(rows), CHUNK_ROWS):
                chunk = source_rows.select_rows(slice(start, start + CHUNK_ROWS))
                yield chunk.select_rows(chunk.created <= self.until)

    def iterate_delivered(self) -> Iterator[DeliveryChunk]:
        """Yield the rows of delivered bundles, in the order of `iterate_created`."""
        return (chunk.select_rows(chunk.delivered < np.inf) for chunk in self.iterate_created())

    def compute_latencies(self) -> NDArray[np.float64]:
        """Return the latency in seconds of every delivered bundle, in a new array."""
        latencies, row_count = np.empty(len(self._delivery_times)), 0
        for chunk in self.iterate_delivered():
            latencies[row_count : row_count + len(chunk.size)] = chunk.latency
            row_count += len(chunk.size)
        return latencies[:row_count]
