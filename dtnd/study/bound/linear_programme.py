"""The bound as a multi-commodity flow on the time-expanded graph, solved as a linear programme.

Breakpoints divide time into intervals. Within an interval, bytes pass through nodes in any order; across a
breakpoint they must fit in a buffer or be in flight on a link. Every run maps to a feasible solution: each
delivered bundle follows the path of the copy that arrived, and crosses a link at the instant when the last
byte of its block is transmitted.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dtnd.scenario.network import Network
from dtnd.study.bound.arrival import MessageArray
from dtnd.study.contacts import ContactArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]

REFINEMENT_COUNTS = (64, 24, 8)
"""How many extra breakpoints to try, at creation times and again at deadlines."""
MAX_REFINED_VARIABLES = 20_000
DEADLINE_STRIDES = (1, 4, 8, 16, 32, 64, 128, 512, 1 << 20)
"""The values of `LinearProgramme`'s `deadline_stride` to try, until the programme is small enough."""
MAX_CONTACTS = 4000
MAX_EXACT_SIZE_MESSAGES = 3000
"""Above this many messages, sizes that differ by less than 2% share a class."""


class Arcs(NamedTuple):
    """Contacts split so that each arc departs in one interval and arrives in one. Sorted by link and time."""

    sender: IndexArray
    receiver: IndexArray
    departure_interval: IndexArray
    arrival_interval: IndexArray
    capacity_bytes: FloatArray


def _deduplicate_times(times: FloatArray, tolerance: float) -> FloatArray:
    """Return `times` sorted, without those that differ from their predecessor only by rounding error."""
    times = np.unique(times)
    return times[np.diff(times, prepend=-np.inf) > tolerance / 4]


def _find_intervals(breakpoints: FloatArray, times: FloatArray) -> IndexArray:
    """Return the index of the interval that contains each of `times`."""
    return np.searchsorted(breakpoints, times, "right") - 1


def _split_contacts(
    node_ids: IndexArray, contacts: ContactArray, breakpoints: FloatArray, tolerance: float, max_arcs: int
) -> Arcs | None:
    """Split `contacts` into arcs at `breakpoints`. Return None if there are none, or over `max_arcs`."""
    arcs, arc_count = [], 0
    contacts = contacts[np.lexsort((contacts["start"], contacts["receiver"], contacts["sender"]))]
    for sender, receiver, start, end, rate, delay in zip(
        *np.searchsorted(node_ids, [contacts["sender"], contacts["receiver"]]),
        *(contacts[name] for name in ("start", "end", "rate", "delay")),
        strict=True,
    ):
        if (end := min(end, breakpoints[-1] - delay)) <= start:
            continue
        times = np.concatenate([breakpoints, breakpoints - delay])
        times = times[(times > start + tolerance / 4) & (times < end - tolerance / 4)]
        times = np.concatenate([[start], _deduplicate_times(times, tolerance), [end]])
        midpoints = (times[:-1] + times[1:]) / 2
        arcs.append(
            Arcs(
                np.full(len(midpoints), sender),
                np.full(len(midpoints), receiver),
                _find_intervals(breakpoints, midpoints),
                _find_intervals(breakpoints, midpoints + delay),
                np.diff(times) * rate / 8,
            )
        )
        if (arc_count := arc_count + len(midpoints)) > max_arcs:
            return None
    return Arcs(*map(np.concatenate, zip(*arcs, strict=True))) if arcs else None


def _to_coo(
    entries: list[tuple[ArrayLike, ...]],
) -> tuple[NDArray[np.generic], tuple[NDArray[np.generic], NDArray[np.generic]]]:
    """Return the argument of scipy's `coo_array`. Each (rows, columns, values) of `entries` is broadcast."""
    blocks = (np.broadcast_arrays(*entry) for entry in entries)
    rows, columns, values = map(np.concatenate, zip(*blocks, strict=True))
    return values, (rows, columns)


class LinearProgramme:
    """The flow problem. Messages with the same destination and last usable interval form one commodity."""

    def __init__(
        self,
        network: Network,
        node_ids: IndexArray,
        offered: MessageArray,
        breakpoints: FloatArray,
        arcs: Arcs,
        deadline_stride: int,
    ) -> None:
        """Round deadlines up to a multiple of `deadline_stride` intervals, which merges commodities."""
        self._network, self._node_ids, self._offered, self._arcs = network, node_ids, offered, arcs
        self._interval_count = interval_count = len(breakpoints)
        self._creation_interval = _find_intervals(breakpoints, offered["time"])
        destination = np.searchsorted(node_ids, offered["destination"])
        # A deadline only determines which arcs into the destination are usable, so move it to the last one.
        arrivals = np.zeros((len(node_ids), interval_count), np.intp)
        arrivals[arcs.receiver, arcs.arrival_interval] = arcs.arrival_interval
        deadline = -(-_find_intervals(breakpoints, offered["deadline"]) // deadline_stride) * deadline_stride
        last = np.maximum.accumulate(arrivals, axis=1)[destination, deadline.clip(max=interval_count - 1)]
        keys, self._commodity = np.unique(
            destination * interval_count + np.maximum(last, self._creation_interval), return_inverse=True
        )
        self._destination, self._last_interval = np.divmod(keys, interval_count)
        self._first_interval = self._last_interval.copy()
        np.minimum.at(self._first_interval, self._commodity, self._creation_interval)
        departures = np.sort(arcs.departure_interval)
        flow_counts = np.searchsorted(departures, self._last_interval, "right") - np.searchsorted(
            departures, self._first_interval
        )
        self.variable_count = int(
            flow_counts.sum() + (self._last_interval - self._first_interval).sum() * (len(node_ids) - 1)
        )
        """An estimate of the number of variables that `compute_maxima` uses."""

    def _group_messages(self) -> tuple[IndexArray, IndexArray, FloatArray, FloatArray]:
        """Group messages into classes of equal commodity, creation interval, source and size.

        Return, per class: the index of one member, the message count, the total bytes and the minimum size.
        """
        size = self._offered["size"]
        source = np.searchsorted(self._node_ids, self._offered["source"])
        origin = self._commodity * self._interval_count + self._creation_interval
        origin = np.unique(origin * len(self._node_ids) + source, return_inverse=True)[1]
        size_keys, size_index = np.unique(
            size if len(size) <= MAX_EXACT_SIZE_MESSAGES else np.log1p(size) // 0.02, return_inverse=True
        )
        _, members, class_index, counts = np.unique(
            origin * len(size_keys) + size_index, return_index=True, return_inverse=True, return_counts=True
        )
        min_sizes = np.full(len(counts), np.inf)
        np.minimum.at(min_sizes, class_index, size.astype(float))
        return members, counts, np.bincount(class_index, size).astype(float), min_sizes

    def compute_maxima(self, timeout_s: float) -> tuple[int, int] | None:
        """Return the maximum deliverable (bundles, bytes), or None if either solve exceeds `timeout_s`."""
        from scipy.optimize import linprog
        from scipy.sparse import coo_array

        network, arcs = self._network, self._arcs
        node_count, interval_count = len(self._node_ids), self._interval_count
        members, class_counts, class_bytes, min_sizes = self._group_messages()
        buffers = np.array([network.nodes[network.names[number]].buffer for number in self._node_ids], float)
        # The columns are the delivered amount of each class, then flow, storage and carry-over variables.
        # `conservation` has a row per commodity, node and interval. `capacity` has a row per arc, then per
        # buffer and interval, then per carry-over that crosses a breakpoint.
        conservation: list[tuple[ArrayLike, ...]] = []
        capacity: list[tuple[ArrayLike, ...]] = []
        first_buffer_row = len(arcs.sender)
        first_carry_row = first_buffer_row + node_count * interval_count
        spans = self._last_interval - self._first_interval + 1
        row_offsets = np.cumsum(spans * node_count) - spans * node_count - self._first_interval
        column_count = class_count = len(class_counts)

        def allocate_columns(count: int) -> IndexArray:
            nonlocal column_count
            column_count += count
            return np.arange(column_count - count, column_count)

        storage_variables = []
        for destination, first, last, span, offset in zip(
            self._destination, self._first_interval, self._last_interval, spans, row_offsets, strict=True
        ):
            arc = np.flatnonzero(
                (arcs.departure_interval >= first)
                & (arcs.arrival_interval <= last)
                & (arcs.sender != destination)
            )
            flow = allocate_columns(len(arc))
            capacity.append((arc, flow, 1))
            conservation.append((offset + arcs.sender[arc] * span + arcs.departure_interval[arc], flow, -1))
            # The destination delivers to the application, so it has no conservation row and uses no buffer.
            is_relayed = arcs.receiver[arc] != destination
            arrival_rows = offset + arcs.receiver[arc] * span + arcs.arrival_interval[arc]
            conservation.append((arrival_rows[is_relayed], flow[is_relayed], 1))
            node, interval = (
                grid.ravel()
                for grid in np.meshgrid(np.delete(np.arange(node_count), destination), np.arange(first, last))
            )
            storage = allocate_columns(len(node))
            conservation.append((offset + node * span + interval, storage, -1))
            conservation.append((offset + node * span + interval + 1, storage, 1))
            storage_variables.append((node * interval_count + interval, storage))
        buffer_index, storage = map(np.concatenate, zip(*storage_variables, strict=True))
        capacity.append((first_buffer_row + buffer_index, storage, 1))

        # Transmitting a block may span several arcs, so capacity carries over to a link's next arc. The
        # sender stores a block until it is fully transmitted, so the carry-over across a breakpoint is at
        # most the sender's stored bytes there.
        is_same_link = (np.diff(arcs.sender) == 0) & (np.diff(arcs.receiver) == 0)
        arc = np.flatnonzero(is_same_link & (arcs.capacity_bytes[1:] < class_bytes.sum()))
        carry_over = allocate_columns(len(arc))
        capacity.append((arc, carry_over, 1))
        capacity.append((arc + 1, carry_over, -1))
        is_crossing = arcs.departure_interval[arc] < arcs.departure_interval[arc + 1]
        carry_rows = first_carry_row + np.arange(is_crossing.sum())
        capacity.append((carry_rows, carry_over[is_crossing], 1))
        order = np.argsort(buffer_index)
        sender_buffers = (arcs.sender[arc] * interval_count + arcs.departure_interval[arc])[is_crossing]
        for row, low, high in zip(
            carry_rows,
            *np.searchsorted(buffer_index[order], [sender_buffers, sender_buffers + 1]),
            strict=True,
        ):
            capacity.append((row, storage[order[low:high]], -1))

        limits = np.concatenate(
            [arcs.capacity_bytes, buffers.repeat(interval_count), np.zeros(len(carry_rows))]
        )
        binding_rows = np.flatnonzero(limits <= class_bytes.sum())
        commodity = self._commodity[members]
        source = np.searchsorted(self._node_ids, self._offered["source"][members])
        supply_rows = row_offsets[commodity] + source * spans[commodity] + self._creation_interval[members]
        # The solver's tolerances are absolute, so scale bytes by a typical message size.
        unit_bytes = math.sqrt(max(1.0, min_sizes.min()) * max(1.0, min_sizes.max()))
        shape = int((spans * node_count).sum()), column_count
        equalities = coo_array(_to_coo(conservation), shape=shape)
        inequalities = coo_array(_to_coo(capacity), shape=(len(limits), column_count)).tocsr()[binding_rows]

        def maximise_delivery(weights: FloatArray, offered: FloatArray) -> float | None:
            """Maximise the items delivered. Each class has `offered` items, of `weights` units each."""
            cost, bounds = np.zeros(column_count), np.tile([0, np.inf], (column_count, 1))
            cost[:class_count], bounds[:class_count, 1] = -1, offered
            result = linprog(
                cost,
                A_ub=inequalities,
                b_ub=limits[binding_rows] / unit_bytes,
                A_eq=equalities + coo_array((weights, (supply_rows, np.arange(class_count))), shape=shape),
                b_eq=np.zeros(shape[0]),
                bounds=bounds,
                options={"time_limit": timeout_s},
            )
            return float(-result.fun) * (1 + 1e-9) if result.status == 0 else None

        if (max_units := maximise_delivery(np.ones(class_count), class_bytes / unit_bytes)) is None or (
            max_bundles := maximise_delivery(min_sizes / unit_bytes, class_counts.astype(float))
        ) is None:
            return None
        return min(int(class_counts.sum()), math.floor(max_bundles + 1e-4)), round(max_units * unit_bytes)


def _select_quantiles(times: FloatArray, count: int) -> FloatArray:
    """Return `count` of the distinct `times`, evenly spaced by rank."""
    times = np.unique(times)
    return times.take(np.rint(np.linspace(0, len(times) - 1, count)).astype(np.intp))


def build_programme(
    network: Network,
    contacts: ContactArray,
    offered: MessageArray,
    until: float,
    tolerance: float,
    max_variables: int,
) -> LinearProgramme | None:
    """Return a programme with a breakpoint at each contact's start and end, and more if it stays small.

    Return None if there are over MAX_CONTACTS contacts, none is usable, or it exceeds `max_variables`.
    """
    node_ids, horizon = np.array(sorted(network.names)), until + tolerance
    if len(contacts) > MAX_CONTACTS:
        return None
    boundaries = np.concatenate([contacts["start"], contacts["end"]])
    required_times = np.concatenate([[0, horizon], boundaries, boundaries + np.tile(contacts["delay"], 2)])

    def build_within_limit(
        times: list[FloatArray], strides: Iterable[int], limit: int
    ) -> LinearProgramme | None:
        """Break at `times`, and use the first of `strides` that needs at most `limit` variables."""
        breakpoints = _deduplicate_times(np.concatenate(times).clip(max=horizon), tolerance)
        if not (arcs := _split_contacts(node_ids, contacts, breakpoints, tolerance, limit)):
            return None
        programmes = (LinearProgramme(network, node_ids, offered, breakpoints, arcs, s) for s in strides)
        return next((programme for programme in programmes if programme.variable_count <= limit), None)

    coarse = build_within_limit([required_times], DEADLINE_STRIDES, max_variables)
    for count in REFINEMENT_COUNTS if coarse and coarse.variable_count < MAX_REFINED_VARIABLES else ():
        extra_times = [
            _select_quantiles(t, count) for t in (offered["time"], offered["deadline"] + tolerance)
        ]
        if refined := build_within_limit([required_times, *extra_times], [1], MAX_REFINED_VARIABLES):
            return refined
    return coarse
