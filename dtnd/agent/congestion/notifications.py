"""Increased and Decreased Congestion Notifications: ICN and DCN (Smart-DTN-CC, Algorithms 2 to 6)."""

import math

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.node_view import NodeView
from dtnd.wire.messages import Dcn, Icn, Message

_RATE_TIME_CONSTANT_S = 300.0


class CongestionNotifications(Hooks):
    """Builds this node's ICNs, and keeps each neighbour's for `lifetime_s` or until its DCN."""

    def __init__(self, node: NodeView, lifetime_s: float) -> None:
        self._node = node
        self._lifetime_s = lifetime_s
        self._net_input_bytes = 0.0
        """The exponentially decaying sum of the changes in used bytes, as of `_sample_time`."""
        self._sample_time = 0.0
        self._sample_bytes = 0
        self.icn_intervals: dict[int, tuple[float, float]] = {}
        """By neighbour: when its buffer will be full, and when its ICN expires."""
        node.add_hooks(self)

    def _get_net_input_rate(self, now: float) -> float:
        """Return the recent input rate less the output rate, in bytes per second."""
        decay = math.exp(min(0.0, self._sample_time - now) / _RATE_TIME_CONSTANT_S)
        return self._net_input_bytes * decay / _RATE_TIME_CONSTANT_S

    def _sample_occupancy(self, now: float) -> None:
        change_bytes = self._node.buffer.used_bytes - self._sample_bytes
        self._net_input_bytes = self._get_net_input_rate(now) * _RATE_TIME_CONSTANT_S + change_bytes
        self._sample_time = now
        self._sample_bytes += change_bytes

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        self._sample_occupancy(now)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        self._sample_occupancy(now)

    def build_icn(self, is_congested: bool, now: float) -> Icn:
        """Return an ICN with the seconds until the buffer is full, possibly infinite (Algorithm 2)."""
        if is_congested:
            return Icn(0.0)
        rate = self._get_net_input_rate(now)
        return Icn(max(0, self._node.buffer.free_bytes) / rate if rate > 0 else math.inf)

    def broadcast_message(self, message: Icn | Dcn) -> None:
        for neighbour in self._node.active_neighbours.values():
            self._node.send_message(neighbour, message)

    def on_message(self, neighbour: Neighbour, message: Message, now: float) -> None:
        if type(message) is Icn:  # Algorithm 3
            self.icn_intervals[neighbour.number] = now + message.time_for_buffer_fill, now + self._lifetime_s
        elif type(message) is Dcn and neighbour.number in self.icn_intervals:  # Algorithm 6
            del self.icn_intervals[neighbour.number]
            self._node.router.retry(neighbour)

    def expects_full(self, number: int, time: float) -> bool:
        """Return whether an unexpired ICN predicts that neighbour `number` is full at `time`."""
        full_time, expiry_time = self.icn_intervals.get(number, (math.inf, math.inf))
        return full_time <= time < expiry_time

    def is_blocked(self, neighbour: Neighbour, now: float) -> bool:
        """Return whether an ICN blocks `neighbour` (Algorithm 4). If so, schedule a retry for its expiry."""
        if not self.expects_full(neighbour.number, now):
            return False
        self._node.timers.set(
            ("icn", neighbour.number),
            self.icn_intervals[neighbour.number][1],
            lambda _: self._node.router.retry(neighbour),
        )
        return True
