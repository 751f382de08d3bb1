"""A competing TCP flow for the simulated bottleneck."""

import math

from dtnd.study.rate.path_simulation import TCP_PACKET_BYTES, SimulatedPath


class RenoFlow:
    """A TCP Reno model that detects each loss after one RTT and never times out. Windows are in packets."""

    def __init__(self, path: SimulatedPath) -> None:
        self._path = path
        self._congestion_window, self._slow_start_threshold, self._decrease_time = 10.0, math.inf, -math.inf
        self._in_flight_count = self.delivered_bytes = 0

    def send_data(self) -> None:
        path, config = self._path, self._path.config
        while self._in_flight_count < int(self._congestion_window):
            self._in_flight_count += 1
            arrival_time = path.enqueue_packet(TCP_PACKET_BYTES)
            is_delivered = arrival_time is not None and not path.draw_loss()
            # A drop is detected when the packets behind it have passed the full queue.
            arrival_time = arrival_time or path.now + config.delay + config.queue_bytes * 8 / path.window.rate
            path.call_at(arrival_time + config.delay, self._on_feedback, path.now, is_delivered)

    def _on_feedback(self, send_time: float, is_delivered: bool) -> None:
        self._in_flight_count -= 1
        if is_delivered:
            self.delivered_bytes += TCP_PACKET_BYTES
            self._congestion_window += (
                1 if self._congestion_window < self._slow_start_threshold else 1 / self._congestion_window
            )
        elif send_time > self._decrease_time:
            self._congestion_window = self._slow_start_threshold = max(2.0, self._congestion_window / 2)
            self._decrease_time = self._path.now
        self.send_data()
