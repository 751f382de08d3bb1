"""Paces a node's datagrams to the rate of their link."""

import math

from dtnd.link.model import MAX_DATAGRAM_BYTES, UDP_OVERHEAD, compute_queue_limit
from dtnd.scenario.plan import Window

_MAX_OFFLOAD_DATAGRAMS = 46
"""The limit of one send call with UDP segmentation offload."""
_BURST_S = 0.004
_MAX_CATCH_UP_S = 0.02
"""Both in real seconds."""


class Pacer:
    """A leaky bucket. A sender that is scheduled late may catch up by at most half the bottleneck queue."""

    def __init__(self, speed: float, queue_limit_bytes: int | None) -> None:
        self._speed = speed
        self._queue_limit_bytes = queue_limit_bytes
        self.rate = math.inf
        self.next_send_time = -math.inf
        """The earliest time for the next burst, in scenario seconds."""
        self.max_burst_datagrams = _MAX_OFFLOAD_DATAGRAMS
        self._catch_up_time = 0.0
        self.total_wire_bytes = 0

    def set_rate(self, window: Window, rate: float) -> None:
        """Pace at `rate` bit/s in the contact `window`. An infinite rate disables pacing."""
        self.rate = rate
        if rate == math.inf:
            self.max_burst_datagrams, self._catch_up_time, self.next_send_time = (
                _MAX_OFFLOAD_DATAGRAMS,
                0.0,
                -math.inf,
            )
            return
        queue_share_bytes = (
            compute_queue_limit(window._replace(rate=rate), self._speed, self._queue_limit_bytes) / 4
        )
        burst_bytes = min(queue_share_bytes, rate / 8 * self._speed * _BURST_S)
        self.max_burst_datagrams = max(1, min(_MAX_OFFLOAD_DATAGRAMS, int(burst_bytes // MAX_DATAGRAM_BYTES)))
        self._catch_up_time = min(queue_share_bytes * 8 / rate, _MAX_CATCH_UP_S * self._speed)

    def on_datagrams_sent(self, payload_bytes: int, datagram_count: int, now: float) -> None:
        """Account for `datagram_count` datagrams with `payload_bytes` in total, and advance the next send."""
        size = payload_bytes + datagram_count * UDP_OVERHEAD
        self.total_wire_bytes += size
        if self.rate < math.inf:
            self.next_send_time = max(self.next_send_time, now - self._catch_up_time) + size * 8 / self.rate
