"""Generates the contacts of a `[mobility]` table."""

import math
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np

from dtnd.scenario.mobility import grid, open_area, shortest_path
from dtnd.scenario.mobility.encounters import find_link_changes
from dtnd.scenario.mobility.trajectory import Trajectory
from dtnd.scenario.model import Mobility
from dtnd.scenario.plan import Window

MAX_SAMPLES = 2_000_000_000
"""The limit on the node count times the step count."""
MAX_STEPS = 50_000_000


def build_trajectories(
    mobility: Mobility, duration: float, seed: int, directory: Path, warnings: list[str]
) -> list[Trajectory]:
    """Return the trajectories of the moving nodes and then the stationary ones, with times in steps."""
    random = np.random.default_rng(Random(f"mobility {seed}").getrandbits(128))
    fixed = [(np.zeros(1), np.array([complex(x, y)])) for x, y in mobility.fixed]
    if mobility.model == "grid":
        return grid.generate_trajectories(mobility, duration, random) + fixed
    if mobility.model == "shortest-path":
        streets = shortest_path.load_street_map(mobility, seed, directory, warnings)
        trajectories = shortest_path.generate_trajectories(mobility, duration, seed, streets)
    elif mobility.model == "random-walk":
        trajectories = open_area.generate_walk_trajectories(mobility, duration, random)
    else:
        trajectories = open_area.generate_waypoint_trajectories(mobility, duration, random)
    return [(times / mobility.step, positions) for times, positions in trajectories] + fixed


def generate_contacts(
    mobility: Mobility, duration: float, seed: int, directory: Path, warnings: list[str]
) -> dict[tuple[str, str], list[Window]]:
    """Return the windows by (sender, receiver) name. Raise ValueError if a limit is exceeded.

    Both directions share one list. A contact that is open at `duration` has no end. `directory` is the base
    of the map's path.
    """
    names = mobility.names
    if duration / mobility.step > min(MAX_STEPS, MAX_SAMPLES / len(names)):
        raise ValueError(
            f"a run may have at most {MAX_STEPS:,} steps, and {MAX_SAMPLES:,} over all nodes; raise 'step'"
        )
    trajectories = build_trajectories(mobility, duration, seed, directory, warnings)
    pairs, steps = find_link_changes(trajectories, math.ceil(duration / mobility.step), mobility.range)
    times = np.round(steps * mobility.step, 9)
    rate, delay, loss = mobility.rate, mobility.delay, mobility.loss
    contacts = {}
    for first_index, end_index in pairwise(
        [*np.flatnonzero(np.diff(pairs, prepend=-1)).tolist(), len(pairs)]
    ):
        a, b = divmod(int(pairs[first_index]), len(names))
        boundaries = iter([*times[first_index:end_index].tolist(), math.inf])
        windows = [
            Window(start, end, rate, delay, loss) for start, end in zip(boundaries, boundaries, strict=False)
        ]
        contacts[names[a], names[b]] = contacts[names[b], names[a]] = windows
    return contacts
