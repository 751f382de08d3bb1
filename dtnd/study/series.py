"""Time series of a run, resampled to a fixed number of points regardless of its duration.

`bin_edges` holds N + 1 ascending times that delimit N bins.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from dtnd.agent.record import RunRecord, Sample
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import iter_messages
from dtnd.study.delivery_table import CHUNK_ROWS, DeliveryTable

FloatArray = NDArray[np.float64]


def _find_bins(times: FloatArray, bin_edges: FloatArray) -> NDArray[np.intp]:
    """Return the bin index of each time. A time out of range maps to the first or last bin."""
    return (np.searchsorted(bin_edges, times, "right") - 1).clip(0, len(bin_edges) - 2)


def _sum_per_bin(times: FloatArray, bin_edges: FloatArray, weights: FloatArray | None = None) -> FloatArray:
    """Return the sum of `weights` in each bin, or the number of `times` if `weights` is None."""
    return np.bincount(_find_bins(times, bin_edges), weights, len(bin_edges) - 1).astype(float)


def bin_offered(network: Network, bin_edges: FloatArray) -> FloatArray:
    """Return the number of messages offered in each bin."""
    counts = np.zeros(len(bin_edges) - 1)
    times = (message.time for message in iter_messages(network, bin_edges[-1]))
    while len(chunk := np.fromiter(islice(times, CHUNK_ROWS), float)):
        counts += _sum_per_bin(chunk, bin_edges)
    return counts


def bin_created(deliveries: DeliveryTable, bin_edges: FloatArray) -> FloatArray:
    """Return the number of bundles created in each bin."""
    return sum(
        (_sum_per_bin(chunk.created, bin_edges) for chunk in deliveries.iterate_created()),
        np.zeros(len(bin_edges) - 1),
    )


def bin_delivered(deliveries: DeliveryTable, bin_edges: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the number of deliveries in each bin, and their mean latency (NaN for an empty bin)."""
    counts, latency_sums = np.zeros((2, len(bin_edges) - 1))
    for chunk in deliveries.iterate_delivered():
        counts += _sum_per_bin(chunk.delivered, bin_edges)
        latency_sums += _sum_per_bin(chunk.delivered, bin_edges, chunk.latency)
    return counts, latency_sums / np.where(counts, counts, np.nan)


def bin_peaks(samples: Sequence[Sample], values: Iterable[float], bin_edges: FloatArray) -> FloatArray:
    """Return the maximum in each bin of a step function that is 0 before the first sample.

    `values` gives the function's value from each of `samples` until the next.
    """
    times = np.fromiter((sample.time for sample in samples), float)
    step_values = np.concatenate([[0], np.fromiter(values, float)])
    peaks = step_values[np.searchsorted(times, bin_edges[:-1], "right")]
    is_in_range = times <= bin_edges[-1]
    np.maximum.at(peaks, _find_bins(times[is_in_range], bin_edges), step_values[1:][is_in_range])
    return peaks


def _find_latest_samples(record: RunRecord, times: FloatArray) -> list[Sample]:
    """Return the latest sample at or before each of `times`, or an empty sample if there is none."""
    empty, sample_times = Sample(0, 0, "", 0, {}), [sample.time for sample in record.samples]
    return [record.samples[i - 1] if (i := bisect_right(sample_times, t)) else empty for t in times.tolist()]


def sample_stored_bytes(records: Iterable[RunRecord], times: FloatArray) -> FloatArray:
    """Return the total bytes in all buffers at each of `times`."""
    return sum(
        (np.array([sample.used for sample in _find_latest_samples(record, times)]) for record in records),
        np.zeros(len(times)),
    )


def select_learner_records(records: Iterable[RunRecord]) -> list[RunRecord]:
    """Return the records of the nodes that sampled a reward or Q-values."""
    return [record for record in records if any(s.q or s.reward for s in reversed(record.samples))]


def sample_reward(record: RunRecord, times: FloatArray) -> FloatArray:
    """Return the node's cumulative reward at each of `times`."""
    return np.array([sample.reward for sample in _find_latest_samples(record, times)], float)


def sample_q_values(records: Iterable[RunRecord], times: FloatArray) -> dict[str, FloatArray]:
    """Return each "STATE/action" Q-value at `times`, averaged over the nodes that have it; else NaN."""
    sums: dict[str, FloatArray] = defaultdict(lambda: np.zeros((2, len(times))))
    for record in records:
        q_tables = [sample.q for sample in _find_latest_samples(record, times)]
        for key in set().union(*q_tables):
            values = np.array([q_table.get(key, np.nan) for q_table in q_tables])
            sums[key] += [np.nan_to_num(values), ~np.isnan(values)]
    return {key: total / np.where(count, count, np.nan) for key, (total, count) in sorted(sums.items())}
