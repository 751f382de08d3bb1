"""Node trajectories: straight legs between timed points.

A position is the complex number x + iy, in metres.
"""

import numpy as np
from numpy.typing import NDArray

MAX_POINTS = 20_000_000
MAX_LEGS = 300_000
"""The limit for each node. MAX_POINTS is the limit over all nodes."""

Positions = NDArray[np.complex128]
Times = NDArray[np.float64]
Trajectory = tuple[Times, Positions]
"""One node's times and positions, from time 0. The node stays at the last position."""


def build_leg_limit_error() -> ValueError:
    return ValueError(
        f"the nodes would travel more than {MAX_LEGS:,} legs each, or {MAX_POINTS // 2:,} in total; "
        "shorten the run, or give them longer legs or pauses"
    )
