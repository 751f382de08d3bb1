"""Detects a TCP flow in slow start, and yields bandwidth to it.

On a long path such a flow sends each window as one packet train, and the first overflow ends its slow start.
It then gains one segment per RTT, so the queue occupancy at that moment fixes its share for minutes. A train
appears as queueing delay that this sender's own data does not explain.
"""

import math
from collections import deque
from dataclasses import dataclass

from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.control import Round
from dtnd.link.rate.path_estimator import HIGH_RANDOM_LOSS, HOST_DELAY_S, PathEstimator

_YIELD_GAIN = 0.5
_YIELD_RTT_COUNT = 2.5
"""A train is detected one RTT late, when the next one leaves. This covers the two trains after that."""
_MIN_TRAIN_GROWTH = 1.4
_HISTORY_RTT_COUNT = 10
_MIN_TRAIN_BYTES = 7 * MAX_DATAGRAM_BYTES
"""TCP's initial window is ten segments."""
_MAX_RTT_S = 20.0
"""In real seconds. TCP is not expected on a longer path, where yielding would also cost minutes."""


@dataclass(slots=True)
class _HalfRttInterval:
    start_time: float
    max_capacity: float = 0.0
    max_train_delay: float = 0.0


class SlowStartDetector:
    def __init__(self, path: PathEstimator, speed: float) -> None:
        self._path, self._speed = path, speed
        self._intervals: deque[_HalfRttInterval] = deque(maxlen=2 * _HISTORY_RTT_COUNT)
        self._previous: tuple[Round, float] | None = None
        """The previous round and its queueing delay."""
        self._train_delay = 0.0
        """The queueing delay that other flows have added recently, with exponential decay."""
        self._yield_end_time = -math.inf
        self._rate_limit = math.inf

    def yield_bandwidth(self, capacity: float, now: float) -> None:
        """Limit the rate to half of `capacity` for `_YIELD_RTT_COUNT` RTTs from `now`.

        Do nothing on a very long path, where random loss would end a slow start anyway, or while this sender
        is application-limited.
        """
        path = self._path
        if (
            path.base_rtt < _MAX_RTT_S * self._speed
            and path.random_loss <= HIGH_RANDOM_LOSS
            and not path.is_app_limited
        ):
            # The capacity estimate falls while a train passes, so an active limit is never lowered.
            self._rate_limit = max(
                _YIELD_GAIN * capacity, self._rate_limit if now < self._yield_end_time else 0.0
            )
            self._yield_end_time = now + _YIELD_RTT_COUNT * path.base_rtt

    def update_rate_limit(self, sample: Round) -> float:
        """Process `sample` and return the rate limit, which is infinite unless another flow's trains grow."""
        path, intervals = self._path, self._intervals
        if not intervals or sample.end_time > intervals[-1].start_time + path.base_rtt / 2:
            intervals.append(_HalfRttInterval(sample.end_time))
        intervals[-1].max_capacity = max(intervals[-1].max_capacity, path.capacity)
        *older, previous, current = intervals[0], *intervals
        capacity = max(previous.max_capacity, current.max_capacity)
        self._update_train_delay(sample, capacity)
        current.max_train_delay = max(current.max_train_delay, self._train_delay)
        history_start = sample.end_time - _HISTORY_RTT_COUNT * path.base_rtt
        baseline = max(
            (entry.max_train_delay for entry in older if entry.start_time > history_start), default=0.0
        )
        if self._train_delay > max(
            _MIN_TRAIN_GROWTH * baseline, _MIN_TRAIN_BYTES / capacity, 2 * HOST_DELAY_S * self._speed
        ):
            self.yield_bandwidth(capacity, sample.report_time)
        return self._rate_limit if sample.report_time < self._yield_end_time else math.inf

    def _update_train_delay(self, sample: Round, capacity: float) -> None:
        """Accumulate the change in queueing delay that this sender's data does not explain."""
        delay = self._path.latest_queue_delay
        if self._previous:
            previous, previous_delay = self._previous
            elapsed = sample.end_time - previous.end_time
            service_time = (sample.total_wire_bytes - previous.total_wire_bytes) / capacity
            expected_delay = max(0.0, previous_delay + service_time - elapsed)
            decay = math.exp(-2 * elapsed / self._path.base_rtt)
            self._train_delay = max(0.0, self._train_delay * decay + delay - expected_delay)
        self._previous = sample, delay
