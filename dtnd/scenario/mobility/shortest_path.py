"""Map-based movement: each node pauses, then follows the shortest path to a random point of the map."""

from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np

from dtnd.errors import UserError
from dtnd.scenario.mobility.streets import StreetMap, generate_streets, read_wkt
from dtnd.scenario.mobility.trajectory import MAX_LEGS, MAX_POINTS, Trajectory, build_leg_limit_error
from dtnd.scenario.model import Mobility


def load_street_map(mobility: Mobility, seed: int, directory: Path, warnings: list[str]) -> StreetMap:
    """Read `mobility.map`, relative to `directory`, or generate a map from `seed` if it is unset."""
    if mobility.map is None:
        return StreetMap(generate_streets(*mobility.area, Random(f"map {seed}")))
    path = directory / mobility.map
    streets = StreetMap(read_wkt(path, warnings))
    if not streets.connected:
        raise UserError(f"{path}: contains no street; a map is WKT, such as LINESTRING (0 0, 100 0)")
    if disconnected_count := len(streets.positions) - len(streets.connected):
        warnings.append(
            f"{path}: {disconnected_count} points are not connected to the largest part of the map, "
            "and are ignored"
        )
    if max(abs(position - streets.positions[0]) for position in streets.positions) < 2:
        raise UserError(f"{path}: the map is under 2 m across; project degrees to metres, as UTM does")
    return streets


def generate_trajectories(
    mobility: Mobility, duration: float, seed: int, streets: StreetMap
) -> list[Trajectory]:
    """Return the moving nodes' trajectories on `streets`, with times in seconds."""
    trajectories = []
    max_point_count = min(MAX_POINTS // mobility.nodes, MAX_LEGS)
    for node in range(mobility.nodes):
        random = Random(f"streets {node} {seed}")
        origin = random.choice(streets.connected)
        times, positions = [0.0], [streets.positions[origin]]
        while times[-1] < duration:
            if len(times) > 5000 and len(times) * duration > max_point_count * times[-1]:
                raise build_leg_limit_error()
            times.append(times[-1] + random.uniform(*mobility.pause))
            positions.append(positions[-1])
            target, speed = random.choice(streets.connected), random.uniform(*mobility.speed)
            for a, b in pairwise(streets.find_shortest_path(origin, target)):
                times.append(times[-1] + abs(b - a) / speed)
                positions.append(b)
            origin = target
        trajectories.append((np.array(times), np.array(positions)))
    return trajectories
