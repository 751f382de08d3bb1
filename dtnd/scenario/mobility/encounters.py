"""Finds the steps at which two nodes enter or leave each other's radio range.

The result equals that of testing every pair at every step. Two bounds avoid nearly all of those tests. For
each chunk of steps, only nodes with nearby bounding boxes are paired. A pair is then tested step by step only
in the blocks of the chunk where its distance could cross the range.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dtnd.scenario.mobility.trajectory import Positions, Times, Trajectory

MAX_CONTACTS = 5_000_000
_BLOCK_STEPS = 16
_CHUNK_STEPS = 16 * _BLOCK_STEPS
_BATCH_PAIRS = 4096
"""The number of pairs processed at once, which bounds memory and keeps the data in the CPU cache."""

Integers = NDArray[np.int64]


def _iter_nearby_pairs(positions: Positions, radio_range: float) -> Iterator[tuple[Integers, Integers]]:
    """Yield batches of node indexes (a, b), a < b, whose bounding boxes are within `radio_range`.

    This is sweep and prune along the x axis. `positions` has a row per node and a column per step.
    """
    left, right = positions.real.min(1), positions.real.max(1) + radio_range
    low, high = positions.imag.min(1), positions.imag.max(1) + radio_range
    order = np.argsort(left)
    counts = np.searchsorted(left[order], right[order], "right") - np.arange(1, len(order) + 1)
    ends = np.cumsum(counts)
    for first in range(0, ends[-1], _BATCH_PAIRS):
        serial = np.arange(first, min(first + _BATCH_PAIRS, ends[-1]))
        rank = np.searchsorted(ends, serial, "right")
        a, b = order[rank], order[rank + 1 + serial - (ends - counts)[rank]]
        is_near = (low[a] <= high[b]) & (low[b] <= high[a])
        yield np.minimum(a, b)[is_near], np.maximum(a, b)[is_near]


def _is_in_range(displacement: Positions, radio_range: float) -> NDArray[np.bool_]:
    return displacement.real**2 + displacement.imag**2 <= radio_range**2


def find_link_changes(
    trajectories: list[Trajectory], step_count: int, radio_range: float
) -> tuple[Integers, Integers]:
    """Return parallel arrays of the pair and the step of every link change before `step_count`, sorted.

    A pair is `a * node_count + b` with a < b. Its changes alternate, starting with up. Trajectory times are
    in steps. Raise ValueError if the contacts would exceed MAX_CONTACTS.
    """
    node_count, stride = len(trajectories), step_count + _CHUNK_STEPS + 2
    # The trajectories are concatenated on one time axis, so that one call interpolates all of them.
    offsets = np.arange(node_count) * stride
    time_parts: list[Times] = []
    position_parts: list[Positions] = []
    for offset, (times, positions) in zip(offsets, trajectories, strict=True):
        is_inside = times < stride - 1
        time_parts += times[is_inside] + offset, np.array([offset + stride - 1])
        position_parts += positions[is_inside], np.interp([stride - 1], times, positions)
    all_times, all_positions = np.concatenate(time_parts), np.concatenate(position_parts)
    change_keys, change_count = [np.zeros(0, np.int64)], 0
    for start in range(0, step_count, _CHUNK_STEPS):
        positions = np.interp(
            offsets[:, None] + np.arange(start, start + _CHUNK_STEPS + 1.0), all_times, all_positions
        )
        blocks = sliding_window_view(positions, _BLOCK_STEPS + 1, axis=1)[:, ::_BLOCK_STEPS]
        midpoints = np.ascontiguousarray(blocks[:, :, _BLOCK_STEPS // 2])
        radii = np.abs(blocks - midpoints[:, :, None]).max(2) + 1e-6
        for a, b in _iter_nearby_pairs(positions, radio_range + 1e-6):
            keys = (a * node_count + b) * stride
            if start == 0:
                change_keys.append(keys[_is_in_range(positions[a, 0] - positions[b, 0], radio_range)])
            pair, block = np.nonzero(
                np.abs(np.abs(midpoints[a] - midpoints[b]) - radio_range) <= radii[a] + radii[b]
            )
            is_linked = _is_in_range(blocks[a[pair], block] - blocks[b[pair], block], radio_range)
            row, column = np.nonzero(is_linked[:, 1:] != is_linked[:, :-1])
            change_steps = start + block[row] * _BLOCK_STEPS + column + 1
            change_keys.append((keys[pair[row]] + change_steps)[change_steps < step_count])
            change_count += len(row)
            # Fail early: after a tenth of the limit, extrapolate the count to the end of the run.
            if change_count > MAX_CONTACTS // 5 and change_count * step_count > 2 * MAX_CONTACTS * min(
                step_count, start + _CHUNK_STEPS
            ):
                raise ValueError(
                    f"the model generates more than {MAX_CONTACTS:,} contacts; "
                    "use fewer nodes or a shorter duration"
                )
    return np.divmod(np.sort(np.concatenate(change_keys)), stride)
