"""Detects a competing loss-based flow, such as Reno or Cubic, and competes with it.

A delay-based sender would starve beside such a flow. If the queue stays long although the sender backs off,
the sender switches to Reno's AIMD rule. It periodically shrinks its window, to test whether the other flow
has ended and the queue is its own.
"""

import math

from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.control import Round
from dtnd.link.rate.path_estimator import HOST_DELAY_S, MIN_ROUND_BYTES, PathEstimator

_DETECTION_RTT_COUNT = 4
_TEST_INTERVAL_RTT_COUNT = 30
_MIN_WINDOW_BYTES = 2 * MIN_ROUND_BYTES


class CompetingFlowDetector:
    def __init__(self, path: PathEstimator, speed: float) -> None:
        self._path = path
        self._min_rtt = 4 * HOST_DELAY_S * speed
        self._queue_start_time = math.inf
        """Since when the queueing delay has exceeded the target without falling."""
        self._peak_delay = 0.0
        self._window_bytes = 0.0
        """Reno's congestion window, or 0 while no flow competes."""
        self._decrease_time = self._test_time = -math.inf

    def update_window(self, sample: Round) -> float:
        """Process `sample` and return the congestion window in bytes, or 0 if no flow competes."""
        path, now = self._path, sample.report_time
        rtt = max(path.rtt, self._min_rtt)
        if path.queue_delay < path.target_delay * (0.5 if self._window_bytes else 1) or path.is_app_limited:
            self._queue_start_time, self._window_bytes = math.inf, 0.0
        elif not self._window_bytes:
            if self._queue_start_time == math.inf or path.queue_delay < 0.7 * self._peak_delay:
                self._queue_start_time, self._peak_delay = now, path.queue_delay
            self._peak_delay = max(self._peak_delay, path.queue_delay)
            if now > self._queue_start_time + _DETECTION_RTT_COUNT * rtt:
                self._window_bytes = max(2 * _MIN_WINDOW_BYTES, path.capacity * path.rtt)
                self._test_time = now + _TEST_INTERVAL_RTT_COUNT * rtt
        elif now > self._test_time + 2.5 * rtt:
            self._test_time = now + _TEST_INTERVAL_RTT_COUNT * rtt
        elif now > self._test_time:
            return max(MIN_ROUND_BYTES, self._window_bytes * path.base_rtt / path.rtt / 2)
        elif (
            sample.lost_bytes > 2 * path.random_loss * sample.sent_bytes
            and sample.start_time > self._decrease_time
        ):
            self._window_bytes, self._decrease_time = max(_MIN_WINDOW_BYTES, self._window_bytes / 2), now
        else:
            self._window_bytes += MAX_DATAGRAM_BYTES * min(1.0, sample.sent_bytes / self._window_bytes)
        return self._window_bytes
