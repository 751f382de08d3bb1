"""Thresholds above which a testbed run's deviation from its plan is recorded."""

from collections.abc import Iterable

from dtnd.scenario.plan import Timeline

MAX_LATENESS_S = 0.25
"""Real seconds of lateness that are significant at any speed."""
SCHEDULING_NOISE_S = 0.05
"""Real seconds for which a healthy process may wait for a processor."""
_RELATIVE_TOLERANCE = 0.1
_MIN_DELAY_TOLERANCE_S = 2.0
"""In scenario seconds."""


def get_delay_tolerance(delay: float, speed: float) -> float:
    """Return the real seconds after which a packet is late on a link of `delay` scenario seconds.

    `speed` multiplies lateness: at 240, 58 real milliseconds turn a 1 s link into a 15 s link.
    """
    return min(MAX_LATENESS_S, max(_MIN_DELAY_TOLERANCE_S, _RELATIVE_TOLERANCE * delay) / speed)


def get_stall_threshold(timelines: Iterable[Timeline], speed: float) -> float:
    """Return the real seconds from which a stall may cost a significant part of a contact."""
    lengths = (window.end - window.start for timeline in timelines for window in timeline.windows)
    shortest = min(lengths, default=float("inf"))
    return min(MAX_LATENESS_S, max(SCHEDULING_NOISE_S, _RELATIVE_TOLERANCE * shortest / speed))
