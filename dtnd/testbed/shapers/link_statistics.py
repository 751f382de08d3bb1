"""A shaper's measurements of one link direction."""

from bisect import bisect_left
from copy import deepcopy
from typing import Any

from dtnd.link.tolerance import MAX_LATENESS_S, get_delay_tolerance, get_stall_threshold
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Timeline

LATENESS_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, MAX_LATENESS_S, 1.0, 5.0)
DROP_REASONS = ("closed", "queue", "loss", "overrun")
"""The first three follow from the plan. An overrun is a failure of the shaper."""
_MAX_LATE_INTERVALS = 100
_STORED_ATTRIBUTES = {
    "packets": "forwarded_count",
    "dropped": "drop_counts",
    "lateness": "lateness_histogram",
    "over_tolerance": "_over_tolerance_count",
    "late_intervals": "late_intervals",
    "late_sum": "lateness_sum_s",
    "late_max": "_max_lateness_s",
    "_queued": "_enqueued_count",
    "_bytes": "_enqueued_bytes",
    "_waited": "_queue_delay_sum_s",
    "_timed": "_delay_sample_count",
    "_planned_sum": "_planned_delay_sum_s",
    "_measured_sum": "_measured_delay_sum_s",
}
"""Maps the keys in a report's `state`, from which a restarted shaper resumes, to attribute names."""


class LinkStatistics:
    """Counts the packets, drops, delay and lateness of one link direction against its `timeline`."""

    def __init__(self, network: Network, pair: Pair) -> None:
        self.sender, self.receiver = (network.names[number] for number in pair)
        self._speed = network.scenario.speed
        self.has_contacts = False
        """Whether any timeline so far has had a window. Reports omit the other directions."""
        self.set_timeline(network.actual[pair])
        self.drop_counts = dict.fromkeys(DROP_REASONS, 0)
        self.lateness_histogram = [0] * (len(LATENESS_BOUNDS_S) + 1)
        """Packet counts by lateness: up to each of LATENESS_BOUNDS_S, and above the last."""
        self.late_intervals: list[list[float]] = []
        """The longest intervals of scenario time in which packets were overdue."""
        self.forwarded_count = self._over_tolerance_count = self._delay_sample_count = 0
        self._enqueued_count = self._enqueued_bytes = 0
        self.lateness_sum_s = self._max_lateness_s = self._queue_delay_sum_s = 0.0
        self._planned_delay_sum_s = self._measured_delay_sum_s = 0.0

    def set_timeline(self, timeline: Timeline) -> None:
        """Measure against `timeline` from now on, keeping the counts so far."""
        self.timeline = timeline
        self.has_contacts |= bool(timeline.windows)
        self._stall_threshold_s = get_stall_threshold([timeline], self._speed)

    def record_enqueued(self, packet_count: int, byte_count: int, queue_delay_s: float) -> None:
        """Count packets that the bottleneck accepted. netem provides neither bytes nor queueing delay."""
        self._enqueued_count += packet_count
        self._enqueued_bytes += byte_count
        self._queue_delay_sum_s += queue_delay_s * packet_count

    def record_forwarded(self, packet_count: int, lateness_s: float, delay: float, now: float) -> None:
        """Count packets sent `lateness_s` real seconds late. `delay` and `now` are in scenario seconds."""
        self.forwarded_count += packet_count
        self.lateness_histogram[bisect_left(LATENESS_BOUNDS_S, lateness_s)] += packet_count
        self.lateness_sum_s += lateness_s * packet_count
        if lateness_s > self._max_lateness_s:
            self._max_lateness_s = lateness_s
        if lateness_s > get_delay_tolerance(delay, self._speed):
            self._over_tolerance_count += packet_count
        if lateness_s > self._stall_threshold_s:
            self._add_late_interval(max(0.0, now - lateness_s * self._speed), now)

    def _add_late_interval(self, start: float, end: float) -> None:
        """Extend the last interval if it overlaps, else append one, evicting the shortest at the limit."""
        intervals = self.late_intervals
        if intervals and start <= intervals[-1][1]:
            intervals[-1][1] = end
            return
        if len(intervals) >= _MAX_LATE_INTERVALS:
            intervals.remove(min(intervals, key=lambda interval: interval[1] - interval[0]))
        intervals.append([start, end])

    def record_delay(self, packet_count: int, planned: float, measured: float) -> None:
        """Add samples of the one-way delay, in scenario seconds and excluding the queueing delay."""
        self._delay_sample_count += packet_count
        self._planned_delay_sum_s += planned * packet_count
        self._measured_delay_sum_s += measured * packet_count

    def save_state(self) -> dict[str, Any]:
        return {key: deepcopy(getattr(self, name)) for key, name in _STORED_ATTRIBUTES.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        vars(self).update({_STORED_ATTRIBUTES[key]: value for key, value in state.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return this direction's entry in a report's `links`."""
        sample_count = self._delay_sample_count
        # Windows may have different delays, so the planned delay is a mean over the same samples.
        first_delay = next((window.delay for window in self.timeline.windows), 0.0)
        return {
            "from": self.sender,
            "to": self.receiver,
            "planned_delay_s": round(
                self._planned_delay_sum_s / sample_count if sample_count else first_delay, 9
            ),
            "measured_delay_s": self._measured_delay_sum_s / sample_count if sample_count else None,
            "packets": self.forwarded_count,
            "bytes": self._enqueued_bytes if self._enqueued_count or not self.forwarded_count else None,
            "queue_delay_s": self._queue_delay_sum_s / self._enqueued_count if self._enqueued_count else None,
            "lost": sum(self.drop_counts.values()),
            "dropped": dict(self.drop_counts),
            "late": self._over_tolerance_count,
            "late_share": self._over_tolerance_count / max(1, self.forwarded_count),
            "late_over_limit": sum(self.lateness_histogram[LATENESS_BOUNDS_S.index(MAX_LATENESS_S) + 1 :]),
            "late_mean_s": self.lateness_sum_s / max(1, self.forwarded_count),
            "late_max_s": self._max_lateness_s,
        }
