"""The base of the adaptive rate controls: startup, pacing, the congestion window and fairness to TCP.

A subclass only maps path features to a gain. Rates in this module are bytes per scenario second, and
constants of time are real seconds.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from dtnd.link.model import MAX_AGGREGATE_BYTES, MAX_DATAGRAM_BYTES
from dtnd.link.rate.competing_flows import CompetingFlowDetector
from dtnd.link.rate.control import HOST_BUFFER_BYTES, RateControl, Round
from dtnd.link.rate.path_estimator import (
    HIGH_RANDOM_LOSS,
    HOST_DELAY_S,
    MIN_ROUND_BYTES,
    PathEstimator,
    PathFeatures,
)
from dtnd.link.rate.slow_start import SlowStartDetector
from dtnd.scenario.plan import Window

_INITIAL_WINDOW_BYTES = 32 * MAX_DATAGRAM_BYTES
_INITIAL_RATE = 10e6 / 8
"""Bytes per real second, for the initial window, and for all data on a link that returns no reports."""
_MIN_REPORT_INTERVAL_S = 0.008
"""Bounds the overhead of reports on a fast link."""
_BLOCK_TRANSMISSION_S = 0.5
_DRAIN_INTERVAL_S = 15.0
_OVERFLOW_RECOVERY_S = 5.0
_LOSS_GAIN = 0.85
_HOST_LIMITED_QUEUE_S = 3 * HOST_DELAY_S


class AdaptiveRateControl(RateControl, ABC):
    """Starts at the planned rate and never exceeds it. Without a planned rate it starts with a slow start."""

    def __init__(self, speed: float) -> None:
        super().__init__(speed)
        self.on_features: Callable[[Round, PathFeatures], None] | None = None
        """Called with each round and its features, to record a trace."""
        self.on_block_size_limit: Callable[[int], object] | None = None
        """Called with the block size in bytes above which urgent bundles would wait too long."""
        self._window = Window(0, 0)
        self._reset_state()

    @abstractmethod
    def compute_gain(self, features: PathFeatures) -> float:
        """Return the pacing rate as a multiple of the estimated capacity."""

    def get_rate(self, window: Window) -> float:
        return self._rate * 8

    def get_max_outstanding_bytes(self, window: Window) -> float:
        # A block that needs retransmission stays unacknowledged for several round trips.
        return super().get_max_outstanding_bytes(window) + (
            4 * self._path.capacity * self._path.base_rtt if self._path.capacity else 0
        )

    def get_metrics(self) -> dict[str, float]:
        return {
            "rate_bytes_per_second": self._rate,
            "round_trip_seconds": self._path.rtt,
            "queueing_delay_seconds": self._path.queue_delay,
            "random_loss_ratio": self._path.random_loss,
        }

    def on_contact(self, window: Window) -> None:
        is_same_path = (window.rate, window.delay) == (self._window.rate, self._window.delay)
        self._window = window
        if not is_same_path:
            self._reset_state()

    def on_report_timeout(self) -> None:
        self._reset_state()

    def _reset_state(self) -> None:
        """Discard all estimates, and return to the planned rate or to startup."""
        self._path = PathEstimator(self.speed)
        self._competing_flows = CompetingFlowDetector(self._path, self.speed)
        self._slow_starts = SlowStartDetector(self._path, self.speed)
        self._below_capacity_history: deque[tuple[float, bool]] = deque([(-math.inf, False)])
        """The times at which the rate became, or ceased to be, too low to overflow a queue."""
        self._overflow_time = self._loss_test_time = self._next_drain_time = self._drain_end_time = -math.inf
        rtt = 2 * self._window.delay + HOST_DELAY_S * self.speed / 4
        self._path.is_in_startup = self._window.rate == math.inf
        if self._path.is_in_startup:
            self._set_limits(_INITIAL_RATE / self.speed, _INITIAL_WINDOW_BYTES, 0.0)
        else:
            congestion_window = _INITIAL_WINDOW_BYTES + 1.5 * self._window.rate / 8 * rtt
            self._set_limits(self._window.rate / 8, congestion_window, rtt)

    def _set_limits(self, rate: float, congestion_window: float, rtt: float) -> None:
        """Set the pacing rate and the congestion window, and derive the round and block sizes from them."""
        self._rate = rate = min(max(rate, MAX_DATAGRAM_BYTES / max(rtt, self.speed)), self._window.rate / 8)
        interval_bytes = rate * max(rtt / 16, _MIN_REPORT_INTERVAL_S * self.speed)
        max_round_bytes = congestion_window / (8 if congestion_window < MAX_AGGREGATE_BYTES else 3)
        self.round_bytes = max(MIN_ROUND_BYTES, min(interval_bytes, max_round_bytes))
        self.congestion_window = congestion_window
        if self.on_block_size_limit:
            size = (
                congestion_window if self._path.is_in_startup else rate * _BLOCK_TRANSMISSION_S * self.speed
            )
            self.on_block_size_limit(int(max(4 * self.round_bytes, size)))

    def _was_below_capacity(self, sample: Round) -> bool:
        """Return whether the rate at the start of `sample` was too low to overflow a queue."""
        history = self._below_capacity_history
        while len(history) > 1 and history[1][0] <= sample.start_time:
            history.popleft()
        return history[0][1]

    def on_round(self, sample: Round) -> None:
        path = self._path
        features = path.update_estimates(sample, self._rate, self._was_below_capacity(sample))
        if path.is_in_startup:
            self._update_startup(sample, features)
        if features and not path.is_in_startup:
            if self.on_features:
                self.on_features(sample, features)
            self._update_steady_state(sample, features)
        is_below_capacity = not path.is_in_startup and self._rate < 0.9 * min(
            path.capacity, path.delivery_rate
        )
        if is_below_capacity != self._below_capacity_history[-1][1]:
            self._below_capacity_history.append((sample.report_time, is_below_capacity))

    def _update_startup(self, sample: Round, features: PathFeatures | None) -> None:
        """Grow the congestion window by the reported bytes, or leave startup once a queue or loss appears.

        Each report releases twice its data. These packet trains queue up, which reveals the capacity early.
        """
        path, window_bytes = self._path, self.congestion_window
        has_queue = path.queue_delay > 2 * HOST_DELAY_S * self.speed
        is_host_limited = self._is_host_limited(sample.report_time)
        if features and (
            (has_queue and (is_host_limited or features.spread > 0.3))
            or features.queue > 1 + is_host_limited
            or features.loss > 0.3
        ):
            path.is_in_startup = False
            # This sender's own packet trains have masked those of any other flow.
            self._slow_starts.yield_bandwidth(path.capacity, sample.report_time)
        elif path.rtt:
            max_window_bytes = max(window_bytes, 4 * (sample.in_flight_bytes + sample.sent_bytes))
            window_bytes = window_bytes + sample.sent_bytes - 2.5 * sample.lost_bytes
            window_bytes = min(max(window_bytes, _INITIAL_WINDOW_BYTES / 2), max_window_bytes)
            min_rate = self._rate * (0.8 if 3 * sample.lost_bytes > sample.sent_bytes else 1)
            self._set_limits(max(min_rate, 2 * window_bytes / path.base_rtt), window_bytes, path.base_rtt)

    def _update_steady_state(self, sample: Round, features: PathFeatures) -> None:
        """Set the limits for a host-limited path, for competition with TCP, or else from the gain."""
        path, now = self._path, sample.report_time
        if features.loss:
            self._overflow_time = now
        if self._is_host_limited(now):
            delay = _HOST_LIMITED_QUEUE_S * self.speed
            window_bytes = max(
                path.capacity * delay, _INITIAL_WINDOW_BYTES, self.congestion_window * path.is_app_limited
            )
            self._set_limits(8 * window_bytes / delay, min(window_bytes, HOST_BUFFER_BYTES), path.base_rtt)
            return
        if window_bytes := self._competing_flows.update_window(sample):
            self._set_limits(1.25 * window_bytes / path.rtt, window_bytes, path.base_rtt)
            return
        rtt = path.base_rtt + path.target_delay
        gain = min(self.compute_gain(features), self._update_gain_limit(now, rtt))
        if features.loss:
            # Loss always reduces the rate, because only a reduction shows whether the loss is random.
            gain = min(gain, _LOSS_GAIN)
        rate = gain * path.capacity
        # The data of a lost report still counts as in flight.
        unreported_bytes = (3 + 12 * path.random_loss) * self.round_bytes
        if path.is_app_limited:
            # An application-limited delivery rate underestimates the capacity.
            rate = max(rate, self._rate * min(1.0, gain))
        rate = min(rate, self._slow_starts.update_rate_limit(sample))
        window_bytes = max(rate, path.capacity) * (1.5 * rtt + path.target_delay) + unreported_bytes
        self._set_limits(rate, window_bytes, path.base_rtt)

    def _is_host_limited(self, now: float) -> bool:
        """Return whether the hosts limit throughput on a short path without overflows or competing flows.

        Such a limit varies faster than a pacing rate can follow, so only the congestion window applies.
        """
        path = self._path
        return (
            path.base_rtt < 0.4 * HOST_DELAY_S * self.speed
            and path.queue_delay < 3 * _HOST_LIMITED_QUEUE_S * self.speed
            and path.random_loss <= HIGH_RANDOM_LOSS
            and now > self._overflow_time + 6 * _OVERFLOW_RECOVERY_S * self.speed
        )

    def _update_gain_limit(self, now: float, rtt: float) -> float:
        """Return the gain limit of the current phase: queue drain, random loss test or overflow recovery."""
        path = self._path
        if now > self._next_drain_time:
            # A standing queue would eventually be absorbed into the base RTT.
            self._drain_end_time = now + 4 * max(0.0, path.rtt - 2 * self._window.delay)
            self._next_drain_time = self._drain_end_time + max(_DRAIN_INTERVAL_S * self.speed, 10 * rtt)
        if now < self._drain_end_time:
            return 0.75
        if path.random_loss > HIGH_RANDOM_LOSS and now > self._loss_test_time:
            if now > self._loss_test_time + rtt:
                # On a slow, lossy link, the report interval exceeds the RTT.
                report_interval = self.round_bytes / self._rate / (1 - path.random_loss) ** 2
                self._loss_test_time = now + 10 * max(rtt, report_interval)
            return 0.75  # Random loss persists at this gain, and overflow loss stops.
        # A shallow buffer overflows before its delay is measurable, so the rate is raised only slowly.
        since_overflow_s = (now - self._overflow_time) / self.speed
        if since_overflow_s < 10 * HOST_DELAY_S + rtt / self.speed:
            return _LOSS_GAIN if path.has_shallow_buffer else 1.0
        is_recovering = since_overflow_s < _OVERFLOW_RECOVERY_S and path.has_shallow_buffer
        return 1 + rtt / self.speed if is_recovering else math.inf
