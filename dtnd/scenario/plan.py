"""Contact plans: when each link direction is up, and its rate, delay and loss."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from dtnd.errors import UserError

MAX_PARALLEL_WINDOWS = 256

Pair = tuple[int, int]
"""One direction of a link: the sender's node number and the receiver's."""


class Window(NamedTuple):
    """A contact of one direction: the sender may transmit during `[start, end)`.

    Times and `delay` are in seconds. `rate` is in bit/s and may be infinite. `loss` is a probability per
    packet.
    """

    start: float
    end: float
    rate: float = math.inf
    delay: float = 0.0
    loss: float = 0.0


def _merge_overlaps(windows: list[Window]) -> list[Window]:
    """Split sorted, possibly overlapping windows into disjoint segments.

    Overlapping windows are parallel channels. A segment has the sum of their rates, their maximum delay, and
    their loss averaged by rate.
    """
    if len(windows) < 2 or all(a.end <= b.start for a, b in pairwise(windows)):
        return windows
    segments: list[Window] = []
    active: list[Window] = []
    pending = windows[::-1]
    for start, end in pairwise(sorted({t for w in windows for t in w[:2]})):
        while pending and pending[-1].start <= start:
            active.append(pending.pop())
        if active := [w for w in active if w.end > start]:
            if len(active) > MAX_PARALLEL_WINDOWS:
                raise UserError(
                    f"more than {MAX_PARALLEL_WINDOWS} contacts of one link are open at {start:g} s; "
                    "merge them"
                )
            rate = sum(w.rate for w in active)
            if rate < math.inf:
                loss = sum(w.loss * w.rate for w in active) / rate
            else:
                loss = min(w.loss for w in active if w.rate == math.inf)
            segments.append(Window(start, end, rate, max(w.delay for w in active), loss))
    return segments


class Timeline:
    """The sorted, disjoint windows of one direction, which repeat every `period` seconds if that is set.

    With a period, a window with no end closes at the period's end, and the last window may extend into the
    next period.
    """

    __slots__ = ("_ends", "period", "windows")

    def __init__(self, windows: Iterable[Window] = (), period: float | None = None) -> None:
        if period:
            windows = [
                w._replace(end=period) if w.end == math.inf else w for w in windows if w.start < period
            ]
        self.windows = _merge_overlaps(sorted([w for w in windows if w.start < w.end]))
        if period and len(self.windows) == 1 and self.windows[0].start <= 0 and self.windows[0].end >= period:
            self.windows, period = [self.windows[0]._replace(end=math.inf)], None
        self.period = period if self.windows else None
        self._ends = [w.end for w in self.windows]

    def get_next_window(self, time: float) -> Window | None:
        """Return the window that is open at `time`, or else the first later one, or None."""
        if self.period is None:
            index = bisect_right(self._ends, time)
            return self.windows[index] if index < len(self._ends) else None
        return next(self.iter_windows_after(time), None)

    def get_window_at(self, time: float) -> Window | None:
        """Return the window that is open at `time`, or None."""
        window = self.get_next_window(time)
        return window if window and window.start <= time else None

    def iter_windows_after(self, time: float) -> Iterator[Window]:
        """Iterate in order over the windows that end after `time`, without end if the plan repeats."""
        if self.period is None:
            return map(self.windows.__getitem__, range(bisect_right(self._ends, time), len(self._ends)))
        return self._iter_repeated_windows(time, self.period) if time < math.inf else iter(())

    def _iter_repeated_windows(self, time: float, period: float) -> Iterator[Window]:
        windows, period_index = self.windows, max(0, int(time // period))
        if period_index and self._ends[-1] > period:
            period_index -= 1  # The previous period's last window may still be open.
        # Shifting rounds the end times, so start one window early and compare after the shift.
        first_index = max(0, bisect_right(self._ends, time - period_index * period) - 1)
        while True:
            shift = period_index * period
            for i in range(first_index, len(windows)):
                start, end, rate, delay, loss = windows[i]
                if end + shift > time:
                    yield Window(start + shift, end + shift, rate, delay, loss)
            period_index, first_index = period_index + 1, 0

    def iter_windows_between(self, start: float, end: float) -> Iterator[Window]:
        """Iterate over the windows that overlap `[start, end)`, without clipping them."""
        for window in self.iter_windows_after(start):
            if window.start >= end:
                return
            yield window


_EMPTY_TIMELINE = Timeline()


class Plan:
    """The timeline of each link direction. `plan[pair]` is empty for a direction with no link."""

    def __init__(self, windows: dict[Pair, list[Window]], period: float | None = None) -> None:
        self.period = period
        self.timelines: dict[Pair, Timeline] = {}
        self.outbound: dict[int, dict[int, Timeline]] = defaultdict(dict)
        """Timelines by sender, then by receiver."""
        # The two directions of a link often share one list, and then share one timeline.
        timeline_by_list_id: dict[int, Timeline] = {}
        for pair, pair_windows in windows.items():
            if (timeline := timeline_by_list_id.get(id(pair_windows))) is None:
                timeline = timeline_by_list_id[id(pair_windows)] = Timeline(pair_windows, period)
            self.timelines[pair] = self.outbound[pair[0]][pair[1]] = timeline

    def __getitem__(self, pair: Pair) -> Timeline:
        return self.timelines.get(pair, _EMPTY_TIMELINE)
