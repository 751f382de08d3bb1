"""An upper bound on what any algorithm can deliver. Every relaxation in this package may only raise it."""

import math
from importlib.util import find_spec
from itertools import islice
from typing import NamedTuple

import numpy as np

from dtnd.scenario.limits import check_traffic_size
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import iter_messages
from dtnd.study.bound.arrival import EarliestArrivalSearch, MessageArray, find_deliverable
from dtnd.study.contacts import build_contact_array, unroll_contacts
from dtnd.study.extras import require_extra
from dtnd.study.results import Bound

_MESSAGE_DTYPE = np.dtype(
    [("time", "f8"), ("deadline", "f8"), ("source", "u4"), ("destination", "u4"), ("size", "i8")]
)


class SolverLimits(NamedTuple):
    """Limits on the computation. Only `timeout_s` can make the result differ between machines."""

    max_variables: int
    """The size of the largest linear programme."""
    max_search_steps: int
    """The budget of the earliest-arrival search. Messages that it leaves undecided count as deliverable."""
    timeout_s: float
    """The wall-clock limit of each of the two solves. Whether it is reached depends on the machine's load."""


FULL_LIMITS = SolverLimits(max_variables=150_000, max_search_steps=3_000_000, timeout_s=600)
CHEAP_LIMITS = SolverLimits(max_variables=80_000, max_search_steps=150_000, timeout_s=3)
MAX_CHEAP_MESSAGES = 200_000
MAX_CHEAP_CONTACTS = 200_000


def _build_message_array(network: Network, until: float) -> MessageArray:
    """Return the messages offered before `until`, with their deadlines capped at `until`."""
    rows = (
        (m.time, min(m.time + m.lifetime, until), m.source, m.destination, m.size)
        for m in iter_messages(network, until)
    )
    return np.fromiter(rows, _MESSAGE_DTYPE)


def _compute_within_limits(network: Network, until: float, limits: SolverLimits) -> Bound | None:
    """Return the bound, or None if `limits` are too low to give the same result as FULL_LIMITS."""
    from dtnd.study.bound.linear_programme import build_programme

    # A deadline is inclusive, and sums of times have rounding error.
    tolerance = max(4e-9, 32 * math.ulp(until))
    offered = _build_message_array(network, until)
    offered["deadline"] += tolerance
    contacts = build_contact_array(network.actual)
    contacts = contacts[contacts["loss"] < 1]
    unrolled = unroll_contacts(contacts, until)
    if unrolled is None:
        contacts["end"] = np.inf  # Too many repetitions: relax each contact to stay open.
    search = EarliestArrivalSearch(
        network, contacts if unrolled is None else unrolled, limits.max_search_steps
    )
    is_deliverable = find_deliverable(network, offered, search)
    if search.is_exhausted and limits != FULL_LIMITS:
        return None
    offered_totals = len(offered), int(offered["size"].sum())
    offered = offered[is_deliverable]
    arrival_bound = Bound(len(offered), int(offered["size"].sum()), "earliest-arrival", *offered_totals)
    if unrolled is None or not len(offered):
        return arrival_bound
    programme = build_programme(network, unrolled, offered, until, tolerance, FULL_LIMITS.max_variables)
    if programme and programme.variable_count > limits.max_variables:
        return None
    if programme and (solution := programme.compute_maxima(limits.timeout_s)):
        max_bundles, max_bytes = solution
        # The delivered bytes cannot exceed the total size of the `max_bundles` largest messages.
        largest_bytes = int(np.sort(offered["size"])[::-1][:max_bundles].sum())
        return Bound(max_bundles, min(max_bytes, largest_bytes), "linear-programme", *offered_totals)
    return None if programme and limits != FULL_LIMITS else arrival_bound


def compute_bound(network: Network) -> Bound:
    """Return the upper bound on delivery over the actual contacts of `network`, for its full duration."""
    require_extra("study", "the bound")
    check_traffic_size(network)
    result = _compute_within_limits(network, network.duration, FULL_LIMITS)
    assert result
    return result


def compute_bound_if_cheap(network: Network, until: float, offered_count: int) -> Bound | None:
    """Return the bound for a run that ends at `until`, or None if it takes over a few seconds.

    `offered_count` is the number of messages offered by then. Also return None if scipy is not installed.
    """
    windows = (
        w for timeline in network.actual.timelines.values() for w in timeline.iter_windows_between(0, until)
    )
    if (
        offered_count > MAX_CHEAP_MESSAGES
        or next(islice(windows, MAX_CHEAP_CONTACTS, None), None)
        or not find_spec("scipy")
    ):
        return None
    return _compute_within_limits(network, until, CHEAP_LIMITS)
