"""Random waypoint and random walk: straight legs in a rectangular area, with times in seconds."""

from collections.abc import Callable

import numpy as np

from dtnd.scenario.mobility.trajectory import (
    MAX_LEGS,
    MAX_POINTS,
    Positions,
    Trajectory,
    build_leg_limit_error,
)
from dtnd.scenario.model import Mobility


def _draw_positions(mobility: Mobility, random: np.random.Generator) -> Positions:
    """Return a uniformly random position in the area for each moving node."""
    width, height = mobility.area
    return random.uniform(0, width, mobility.nodes) + 1j * random.uniform(0, height, mobility.nodes)


def _generate_legs(
    mobility: Mobility,
    duration: float,
    random: np.random.Generator,
    choose_targets: Callable[[Positions], Positions],
) -> list[Trajectory]:
    """Return trajectories in which each node repeatedly pauses, then moves straight to a target.

    `choose_targets` maps the nodes' positions to their next targets. Each leg has a random speed. All nodes
    draw one leg per iteration, so a longer `duration` begins with the same movements.
    """
    origins, now = _draw_positions(mobility, random), np.zeros(mobility.nodes)
    times, positions = [now], [origins]
    max_point_count = min(MAX_POINTS // mobility.nodes, 2 * MAX_LEGS)
    while (simulated_time := now.min()) < duration:
        if len(times) > 400 and len(times) * duration > max_point_count * simulated_time:
            raise build_leg_limit_error()
        departures, targets = now + random.uniform(*mobility.pause, mobility.nodes), choose_targets(origins)
        now = departures + np.abs(targets - origins) / random.uniform(*mobility.speed, mobility.nodes)
        times += departures, now
        positions += origins, targets
        origins = targets
    return list(zip(np.array(times).T, np.array(positions).T, strict=True))


def generate_waypoint_trajectories(
    mobility: Mobility, duration: float, random: np.random.Generator
) -> list[Trajectory]:
    """Model random waypoint: each target is drawn uniformly from the area."""
    return _generate_legs(mobility, duration, random, lambda _: _draw_positions(mobility, random))


def generate_walk_trajectories(
    mobility: Mobility, duration: float, random: np.random.Generator
) -> list[Trajectory]:
    """Model ONE's random walk: a short leg in a random direction, redrawn if it leaves the area."""
    width, height = mobility.area
    # With this limit a quarter of all directions stay inside from any position, so redrawing terminates.
    if not 0 < mobility.leg[1] <= min(width, height) / 2:
        raise ValueError("the longest leg must be above 0, and at most half the area's shorter side")

    def choose_targets(origins: Positions) -> Positions:
        targets, pending = origins.copy(), np.arange(len(origins))
        while pending_count := len(pending):
            drawn = origins[pending] + random.uniform(*mobility.leg, pending_count) * np.exp(
                2j * np.pi * random.random(pending_count)
            )
            targets[pending] = drawn
            pending = pending[
                (drawn.real < 0) | (drawn.real > width) | (drawn.imag < 0) | (drawn.imag > height)
            ]
        return targets

    return _generate_legs(mobility, duration, random, choose_targets)
