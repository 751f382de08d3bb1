"""A contact plan as a numpy array, so that the bound and the report can process a million contacts."""

import math

import numpy as np
from numpy.typing import NDArray

from dtnd.scenario.plan import Plan

ContactArray = NDArray[np.void]
"""One-way contacts, as a structured array of `_CONTACT_DTYPE`. Times are in seconds, `rate` in bit/s."""
_CONTACT_DTYPE = np.dtype(
    [("sender", "u4"), ("receiver", "u4")]
    + [(name, "f8") for name in ("period", "start", "end", "rate", "delay", "loss")]
)
MAX_UNROLLED_CONTACTS = 3_000_000


def build_contact_array(plan: Plan) -> ContactArray:
    """Return one row per window of the first plan period. `period` is infinite if it does not repeat."""
    rows = (
        (sender, receiver, timeline.period or math.inf, *window[:5])
        for (sender, receiver), timeline in plan.timelines.items()
        for window in timeline.windows
    )
    return np.fromiter(rows, _CONTACT_DTYPE)


def unroll_contacts(contacts: ContactArray, until: float) -> ContactArray | None:
    """Expand periodic `contacts` into one row per occurrence that starts by `until`.

    Return None if the repetitions would bring the row count above MAX_UNROLLED_CONTACTS.
    """
    contacts = contacts[contacts["start"] <= until]
    period_counts = np.floor((until - contacts["start"]) / contacts["period"]) + 1
    if period_counts.sum() > max(MAX_UNROLLED_CONTACTS, len(contacts)):
        return None
    counts = period_counts.astype(np.int64)
    unrolled = np.repeat(contacts, counts)
    period_index = np.arange(len(unrolled)) - np.repeat(np.cumsum(counts) - counts, counts)
    time_offset = period_index * np.where(period_index > 0, unrolled["period"], 0)
    unrolled["start"] += time_offset
    unrolled["end"] += time_offset
    return unrolled


def _sum_event_ages(event_times: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each of `times`, the total time elapsed since each of the earlier `event_times`."""
    event_times = np.sort(event_times[event_times < np.inf])
    counts = np.searchsorted(event_times, times)
    ages: NDArray[np.float64] = counts * times - np.concatenate([[0], np.cumsum(event_times)])[counts]
    return ages


def count_open_contacts(contacts: ContactArray, bin_edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the time-averaged number of open `contacts` in each bin between consecutive `bin_edges`."""
    cumulative_open_time = np.zeros(len(bin_edges))
    for period in np.unique(contacts["period"]):
        rows = contacts["period"] == period
        start, end = contacts["start"][rows], contacts["end"][rows]
        period_counts, phases = np.divmod(bin_edges, period)
        cumulative_open_time += _sum_event_ages(start, phases) - _sum_event_ages(end, phases)
        if period < np.inf:
            cumulative_open_time += period_counts * (end - start).sum()
    return (np.diff(cumulative_open_time) / np.diff(bin_edges)).round(6).clip(min=0)
