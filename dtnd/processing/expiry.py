"""Computes the expiry time of a received bundle.

A bundle's age is the sum of the storage times that nodes measured and the link delays. Its creation time is
used only if it matches that age, or if a third-party node reports no age.
"""

from typing import NamedTuple

from dtnd.processing.clock import CLOCK_TOLERANCE_S, Clock

_LIFETIME_TOLERANCE_DIVISOR = 16
"""A clock error within the tolerance may cost at most 1/16 of the remaining lifetime."""


class Expiry(NamedTuple):
    """A bundle's expiry time, and whether it derives from the creation time or from the measured age."""

    time: float
    """In scenario seconds."""
    is_by_creation_time: bool


class BlockArrival:
    """The timing that all bundles of one received block share."""

    def __init__(self, clock: Clock, start_time: float, delay: float) -> None:
        """The block's first byte arrived at `start_time`, over a link whose planned delay is `delay`."""
        self._clock = clock
        self._start_time = start_time
        self._delay = delay
        self._tolerance = CLOCK_TOLERANCE_S * clock.speed
        self._unmeasured_durations = [0.0]

    def add_unmeasured_durations(self, sender_time: float, durations: list[float]) -> None:
        """Accept `durations` as the sender's possible power-off times, if its clock matches this node's.

        `sender_time` is the sender's DTN time at transmission, in seconds.
        """
        transit_s = self._clock.epoch + self._start_time - sender_time
        if -self._tolerance <= transit_s <= self._delay + self._tolerance:
            self._unmeasured_durations += durations

    def get_measured_expiry(self, remaining_s: float) -> float:
        """Return the expiry of a bundle that had `remaining_s` of lifetime left at transmission."""
        return self._start_time - self._delay + remaining_s

    def compute_expiry(self, creation_time_ms: int, lifetime: float, remaining_s: float | None) -> Expiry:
        """Return the expiry by creation time if that is plausible, else by measured age.

        `remaining_s` is the lifetime left at transmission, or None if the sender reported no age.
        """
        timestamp_expiry = creation_time_ms / 1000 - self._clock.epoch + lifetime
        if remaining_s is None:
            is_in_future = timestamp_expiry - lifetime > self._start_time + self._tolerance
            if creation_time_ms and not (is_in_future or self._clock.may_be_ahead(self._start_time)):
                return Expiry(timestamp_expiry, True)
            return Expiry(self.get_measured_expiry(lifetime), False)
        measured_expiry = self.get_measured_expiry(min(remaining_s, lifetime))
        tolerance = min(self._tolerance, abs(remaining_s) / _LIFETIME_TOLERANCE_DIVISOR)
        for duration in self._unmeasured_durations if creation_time_ms else ():
            # An unshaped link does not add its planned delay, so allow for any delay up to that.
            if -tolerance <= timestamp_expiry - (measured_expiry - duration) <= self._delay + tolerance:
                return Expiry(timestamp_expiry, True)
        return Expiry(measured_expiry, False)
