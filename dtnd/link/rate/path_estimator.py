"""Estimates a path's RTT, capacity and loss from LTP reports. Rates are bytes per scenario second."""

import math
from collections import deque
from typing import NamedTuple

from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.control import Round

MIN_ROUND_BYTES = 4 * MAX_DATAGRAM_BYTES
HOST_DELAY_S = 0.025
"""Real seconds of delay that hosts and disks can cause, and that therefore do not indicate a queue."""
HIGH_RANDOM_LOSS = 0.03
"""Above this ratio, random loss and queue overflow are hard to distinguish."""
_MAX_RANDOM_LOSS = 0.6
_LOSS_AVERAGING_BYTES = 300 * MAX_DATAGRAM_BYTES
_BASE_RTT_WINDOW_S = 30.0


class PathFeatures(NamedTuple):
    """The state of a path at one report. It is dimensionless, so one model fits any rate and delay.

    The field names are the input names in weights files and the column names in traces.
    """

    queue: float
    """The minimum of the last three queueing delays, divided by the target delay."""
    latest: float
    """The last queueing delay, divided by the target delay."""
    trend: float
    """The growth of the queueing delay per RTT, divided by the target delay."""
    foreseen: float
    """The current queueing delay as predicted from the data in flight, divided by the target delay."""
    loss: float
    """The loss ratio in excess of random loss."""
    spread: float
    """log(arrival interval / departure interval) of the recent rounds."""
    push: float
    """log(pacing rate / capacity)."""
    height: float
    """log(capacity / capacity when the path was last saturated)."""
    depth: float
    """log(capacity / maximum capacity so far)."""
    calm: float
    """The time since the path was last saturated, divided by four RTTs."""
    jitter: float
    """The RTT jitter, divided by a quarter of the target delay."""
    length: float
    """log(base RTT / target delay)."""

    @property
    def congestion(self) -> float:
        """1 at the target delay. Loss counts as 2, because it is the only signal from a shallow buffer."""
        return max(self.queue, 2.0 if self.loss else 0.0)


TRACE_COLUMNS = "sent", "answered", *PathFeatures._fields


def _clamp_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _compute_clamped_log(ratio: float) -> float:
    """Return the natural logarithm of `ratio`, limited to [-1, 1]."""
    return math.log(_clamp_value(ratio, 1 / math.e, math.e))


class _RateSample(NamedTuple):
    send_time: float
    report_time: float
    total_wire_bytes: int
    total_sent_bytes: int
    total_lost_bytes: int


class PathEstimator:
    """The estimates for one path. Times are scenario seconds."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self.base_rtt = math.inf
        """The RTT with an empty queue."""
        self._next_base_rtt = math.inf
        self._base_rtt_expiry = -math.inf
        self.rtt = 0.0
        """The minimum of the last three samples."""
        self.target_delay = HOST_DELAY_S * speed
        """The queueing delay to stay below."""
        self.delivery_rate = 0.0
        """The rate through the bottleneck, including data that is lost at random after it."""
        self.capacity = 0.0
        """The delivery rate when the path was last saturated, or any higher one since."""
        self.is_in_startup = True
        """In startup data leaves in packet trains, and the gaps between them are excluded from the rate."""
        self.random_loss = 0.0
        self.is_app_limited = False
        """Whether a lack of data limited `delivery_rate`."""
        self._samples: deque[_RateSample] = deque()
        self._recent_rtts: deque[float] = deque(maxlen=3)
        self._send_history: deque[tuple[float, int]] = deque(maxlen=256)
        """The time of each report in the last RTT, and the total bytes sent by then."""
        self._total_sent_bytes = self._total_lost_bytes = 0
        self._loss_weight = 10.0 * MAX_DATAGRAM_BYTES
        self._is_lossy = False
        self._excess_lost_bytes = 0.0
        """A cumulative sum of loss beyond random loss. It detects overflows too small for one sample."""
        self._app_limited_time = -math.inf
        self._jitter = 0.0
        self._saturated_capacity = self._max_capacity = 0.0
        self._saturated_time = -math.inf
        self._overflow_delay = math.inf
        """The queueing delay at which the bottleneck last overflowed."""

    @property
    def queue_delay(self) -> float:
        return max(0.0, self.rtt - self.base_rtt)

    @property
    def latest_queue_delay(self) -> float:
        return self._recent_rtts[-1] - self.base_rtt

    @property
    def has_shallow_buffer(self) -> bool:
        """Whether the bottleneck overflows before its delay reaches the target."""
        return self._overflow_delay < self.target_delay

    def update_estimates(
        self, sample: Round, pacing_rate: float, was_below_capacity: bool
    ) -> PathFeatures | None:
        """Update the estimates and return the path's features, or None if too few samples give a rate.

        `was_below_capacity` is True if the round was sent too slowly to overflow a queue.
        """
        self._total_sent_bytes += sample.sent_bytes
        self._total_lost_bytes += sample.lost_bytes
        self._update_random_loss(sample, was_below_capacity)
        if sample.is_app_limited:
            self._app_limited_time = sample.end_time
        samples, host_delay = self._samples, HOST_DELAY_S * self._speed
        if sample.is_delayed_by_commit or (
            samples and sample.total_wire_bytes <= samples[-1].total_wire_bytes
        ):
            return None
        self._update_rtt(sample)
        follows_gap = samples and sample.start_time > samples[-1].send_time + max(
            self.base_rtt / 4, host_delay
        )
        if follows_gap and (sample.is_app_limited or self.is_in_startup):
            samples.clear()
        samples.append(
            _RateSample(
                sample.end_time,
                sample.report_time,
                sample.total_wire_bytes,
                self._total_sent_bytes,
                self._total_lost_bytes,
            )
        )
        while len(samples) > 4 and sample.report_time - samples[1].report_time >= max(
            self.base_rtt / 6, host_delay
        ):
            samples.popleft()
        is_too_short = sample.report_time - samples[0].report_time < host_delay / 4
        if len(samples) < 3 or is_too_short or sample.end_time <= samples[0].send_time:
            return None
        return self._update_capacity(sample, pacing_rate)

    def _update_random_loss(self, sample: Round, was_below_capacity: bool) -> None:
        """Average the loss of rounds that cannot have overflowed a queue into `random_loss`."""
        tolerated_bytes = (1.3 * self.random_loss + 0.015) * sample.sent_bytes
        self._excess_lost_bytes = max(0.0, self._excess_lost_bytes + sample.lost_bytes - tolerated_bytes)
        if was_below_capacity and self.queue_delay < self.target_delay:
            self._loss_weight = min(_LOSS_AVERAGING_BYTES, self._loss_weight + sample.sent_bytes)
            error = sample.lost_bytes - self.random_loss * sample.sent_bytes
            loss = self.random_loss + error / max(self._loss_weight, sample.sent_bytes)
            self.random_loss = min(loss, _MAX_RANDOM_LOSS)
            if loss > HIGH_RANDOM_LOSS and not self._is_lossy:
                # This loss has been misclassified as overflows, each of which lowered the capacity estimate.
                self.capacity, self._overflow_delay = max(self.capacity, 0.75 * self._max_capacity), math.inf
                self._samples.clear()
            self._is_lossy = loss > HIGH_RANDOM_LOSS / (3 if self._is_lossy else 1)

    def _update_rtt(self, sample: Round) -> None:
        rtt, recent = max(1e-6, sample.report_time - sample.end_time), self._recent_rtts
        if len(recent) > 1:
            # A queue changes the delay linearly, so the second difference isolates the jitter.
            self._jitter += (abs(rtt - 2 * recent[-1] + recent[-2]) / 2 - self._jitter) / 16
        recent.append(rtt)
        self.rtt = min(recent)
        # The base RTT is a windowed minimum, because a path may become longer.
        if sample.report_time > self._base_rtt_expiry:
            self.base_rtt, self._next_base_rtt = self._next_base_rtt, math.inf
            self._base_rtt_expiry = sample.report_time + max(_BASE_RTT_WINDOW_S * self._speed, 20 * rtt)
        self.base_rtt, self._next_base_rtt = min(self.base_rtt, rtt), min(self._next_base_rtt, rtt)

    def _detect_overflow_loss(self, sent_bytes: int, lost_bytes: int, has_new_loss: bool) -> float:
        """Return the loss ratio beyond random loss, or 0 if it is not significant.

        `has_new_loss` is True if the latest round lost data. A detection then resets the cumulative sum.
        """
        expected_packets, lost_packets = (
            self.random_loss * sent_bytes / MAX_DATAGRAM_BYTES,
            lost_bytes / MAX_DATAGRAM_BYTES,
        )
        is_sudden = lost_packets > expected_packets + 2.5 * math.sqrt(expected_packets) + 1.5
        is_sustained = (
            has_new_loss and self._excess_lost_bytes > (4 + 20 * self.random_loss) * MAX_DATAGRAM_BYTES
        )
        if not (is_sudden or is_sustained):
            return 0.0
        self._excess_lost_bytes *= not has_new_loss
        return _clamp_value(1 - (1 - lost_bytes / sent_bytes) / (1 - self.random_loss), 0.02, 0.9)

    def _update_capacity(self, sample: Round, pacing_rate: float) -> PathFeatures:
        """Update the delivery rate, the capacity and the target delay, and return the path's features."""
        first, last, host_delay = self._samples[0], self._samples[-1], HOST_DELAY_S * self._speed
        size, send_interval = last.total_wire_bytes - first.total_wire_bytes, last.send_time - first.send_time
        report_interval = max(last.report_time - first.report_time, send_interval / 2)
        sent_bytes = last.total_sent_bytes - first.total_sent_bytes
        lost_bytes = last.total_lost_bytes - first.total_lost_bytes
        loss = self._detect_overflow_loss(sent_bytes, lost_bytes, sample.lost_bytes > 0)
        max_delay = max(self._recent_rtts) - self.base_rtt
        if self.random_loss > HIGH_RANDOM_LOSS and max_delay * self.capacity < 3 * MAX_DATAGRAM_BYTES:
            loss = 0.0  # Even a shallow buffer fills before it overflows, so this loss was random.
        self.delivery_rate = size / report_interval * (1 - loss)
        loss *= bool(sample.lost_bytes)  # The overflow has ended if the latest round lost nothing.
        self.is_app_limited = self._app_limited_time > first.send_time
        if loss or self.queue_delay > self._overflow_delay:
            self._overflow_delay = max_delay
        standing_delay = min(entry.report_time - entry.send_time for entry in self._samples) - self.base_rtt
        noise = max(host_delay / 2, 2 * self._jitter)
        is_queue_growing = self.queue_delay > 2 * noise and report_interval > 1.25 * send_interval
        # While a queue persists, the delivery rate equals the capacity. Otherwise it is a lower bound.
        if loss or standing_delay > noise or is_queue_growing:
            self._saturated_time = last.report_time
            self.capacity += (self.delivery_rate - self.capacity) / (2 if self.capacity and not loss else 1)
            self._saturated_capacity = self.capacity
        else:
            delivered_ratio = _clamp_value((1 - lost_bytes / sent_bytes) / (1 - self.random_loss), 0.1, 1.0)
            self.capacity = max(self.capacity, delivered_ratio * size / max(report_interval, send_interval))
        self._max_capacity = max(self._max_capacity, self.capacity)
        min_target = max(host_delay, 2 * MAX_DATAGRAM_BYTES / self._max_capacity, 4 * self._jitter)
        self.target_delay = target = max(min_target, min(self.base_rtt / 20, self._overflow_delay / 3))
        return PathFeatures(
            queue=min(self.queue_delay / target, 4),
            latest=min(self.latest_queue_delay / target, 4),
            trend=_clamp_value(
                (report_interval - send_interval) / report_interval * self.base_rtt / target, -4, 4
            ),
            foreseen=min(self._predict_queue_delay(sample) / target, 4),
            loss=loss,
            spread=_compute_clamped_log(report_interval / send_interval),
            push=_compute_clamped_log(pacing_rate / self.capacity),
            height=_compute_clamped_log(self.capacity / self._saturated_capacity)
            if self._saturated_capacity
            else 1.0,
            depth=_compute_clamped_log(self.capacity / self._max_capacity),
            calm=min((last.report_time - self._saturated_time) / (self.base_rtt + target) / 4, 2),
            jitter=self._jitter / target * 4,
            length=math.log(max(self.base_rtt / target, 0.1)),
        )

    def _predict_queue_delay(self, sample: Round) -> float:
        """Return the current queueing delay, if the data sent since `sample` drained at `capacity`."""
        history = self._send_history
        history.append((sample.report_time, sample.total_wire_bytes + sample.in_flight_bytes))
        while history[0][0] < sample.end_time:
            history.popleft()
        time, total_bytes, delay = sample.end_time, sample.total_wire_bytes, self.latest_queue_delay
        max_delay = max(self._overflow_delay, 3 * self.target_delay)
        for next_time, next_total_bytes in history:
            service_time = (next_total_bytes - total_bytes) / self.capacity
            delay = _clamp_value(delay + service_time - (next_time - time), 0, max_delay)
            time, total_bytes = next_time, next_total_bytes
        return delay
