"""The Accelerated Ants paper's grid: at each step, with probability MO, one node moves by one cell."""

import numpy as np

from dtnd.scenario.mobility.trajectory import MAX_POINTS, Trajectory, build_leg_limit_error
from dtnd.scenario.model import Mobility

_MOVES = (1, -1, 1j, -1j)


def generate_trajectories(
    mobility: Mobility, duration: float, random: np.random.Generator
) -> list[Trajectory]:
    """Return the moving nodes' trajectories, with times in steps so that each sample is exactly on a cell."""
    width, height = mobility.area
    if width % 1 or height % 1:
        raise ValueError("a grid's area counts cells; write integers, such as area = [8, 8]")
    step_count = int(duration / mobility.step)
    if step_count > MAX_POINTS // 2:
        raise build_leg_limit_error()
    cells = random.integers(0, [int(width), int(height)], (mobility.nodes, 2))
    times, positions = [[0] for _ in cells], [[complex(x, y)] for x, y in cells]
    move_draws, node_draws, direction_draws = random.random((step_count, 3)).T
    for step in np.flatnonzero(move_draws < mobility.mo).tolist():
        node = int(node_draws[step] * mobility.nodes)
        origin = positions[node][-1]
        target = origin + _MOVES[int(direction_draws[step] * 4)]
        if 0 <= target.real < width and 0 <= target.imag < height:
            times[node] += step, step + 1
            positions[node] += origin, target
    return [(np.array(t, float), np.array(p)) for t, p in zip(times, positions, strict=True)]
