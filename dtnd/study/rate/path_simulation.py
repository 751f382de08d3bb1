"""A packet-level simulation of two LTP engines and a bottleneck, in virtual time. Times are seconds."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, pairwise
from random import Random
from typing import Any, NamedTuple

from dtnd.link.authentication import DatagramAuthenticator
from dtnd.link.ltp.extensions.engine import ExtendedLtpEngine
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.ltp.sender import BlockSource
from dtnd.link.model import MAX_AGGREGATE_BYTES, MAX_DATAGRAM_BYTES, UDP_OVERHEAD, Bottleneck
from dtnd.link.pacer import Pacer
from dtnd.link.rate.adaptive import AdaptiveRateControl
from dtnd.link.rate.control import RateControl
from dtnd.scenario.plan import Window
from dtnd.wire import ltp
from dtnd.wire.ids import RangeSet

_MARGIN_S = 0.2
TCP_PACKET_BYTES = 1500

_Token = tuple[int, int]
"""A block's sequence number and its size in bytes."""


@dataclass(frozen=True)
class PathConfig:
    """A network path and the duration for which to simulate it."""

    rate_schedule: tuple[tuple[float, float], ...]
    """`(start time, bit/s)` for each capacity. The first time is 0."""
    delay: float
    queue_bytes: float
    duration: float
    loss: float = 0.0
    """The random loss ratio in each direction."""
    jitter: float = 0.0
    """The mean extra delay of reports, which are not reordered."""
    commit_time: float = 0.003
    """The mean time to store a block."""
    cross_traffic_ratio: float = 0.0
    """The fraction of the capacity that Poisson cross traffic uses."""
    planned_rate: float = math.inf
    min_block_bytes: int = 0
    seed: int = 0

    def compute_capacity_bytes(self) -> float:
        """Return the bytes that the bottleneck can carry during the simulation."""
        changes = pairwise([*self.rate_schedule, (self.duration, 0.0)])
        return sum(max(0.0, end - start) * rate / 8 for (start, rate), (end, _) in changes)


class PathResult(NamedTuple):
    utilisation: float
    """The sender's fraction of the capacity that cross traffic leaves."""
    drop_ratio: float
    """The fraction of the sender's packets that the full queue dropped."""
    queue_delay: float
    """The mean over the sender's packets."""
    delivered_bytes: int
    """The total size of the complete blocks."""

    @property
    def score(self) -> float:
        return self.utilisation - 5 * self.drop_ratio


class _SaturatingSource(BlockSource[_Token]):
    """A block source that always has a block, and ignores outcomes."""

    def __init__(self, min_block_bytes: int) -> None:
        self._min_block_bytes = min_block_bytes
        self._zeros = memoryview(bytes(max(min_block_bytes, MAX_AGGREGATE_BYTES)))
        self._block_bytes = len(self._zeros)
        self._sequence_numbers = count()

    def set_block_size(self, size: int) -> None:
        self._block_bytes = max(self._min_block_bytes, min(size, MAX_AGGREGATE_BYTES))

    def get_next_block(self, now: float) -> tuple[_Token, memoryview]:
        token = next(self._sequence_numbers), self._block_bytes
        return token, self.reload_block(token)

    def reload_block(self, token: _Token) -> memoryview:
        return self._zeros[: token[1]]

    def on_transfer_acknowledged(self, token: _Token, declined: RangeSet | None, now: float) -> None:
        """Ignore the outcome: the receiving engine counts deliveries."""

    def on_transfer_failed(self, token: _Token, timed_out: bool, now: float) -> None:
        """Ignore the outcome: a failed block is not sent again."""

    def should_keep_waiting(self, token: _Token, now: float) -> bool:
        return True


class SimulatedPath:
    """The event queue, the bottleneck and the random loss that all flows share."""

    def __init__(self, config: PathConfig) -> None:
        self.config, self.random = config, Random(config.seed)
        self.now = 0.0
        self.bottleneck = Bottleneck()
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence_numbers = count()
        self._windows = [Window(0, math.inf, rate, config.delay) for _, rate in config.rate_schedule]

    def call_at(self, time: float, callback: Callable[..., None], *arguments: Any) -> None:
        heappush(self._events, (time, next(self._sequence_numbers), callback, arguments))

    def run(self) -> None:
        while self._events and self._events[0][0] < self.config.duration:
            self.now, _, callback, arguments = heappop(self._events)
            callback(*arguments)

    @property
    def window(self) -> Window:
        return self._windows[bisect_right(self.config.rate_schedule, (self.now, math.inf)) - 1]

    def enqueue_packet(self, size: int) -> float | None:
        """Return the arrival time of a packet of `size` bytes, or None if the queue is full."""
        window = self.window
        if self.bottleneck.get_backlog_bytes(window, self.now) + size > self.config.queue_bytes:
            return None
        return self.bottleneck.send(window, self.now, size)

    def draw_loss(self) -> bool:
        """Return whether the next packet is lost at random."""
        return self.random.random() < self.config.loss

    def send_cross_traffic(self) -> None:
        """Enqueue one packet of cross traffic and schedule the next."""
        self.enqueue_packet(TCP_PACKET_BYTES)
        packet_rate = self.config.cross_traffic_ratio * self.window.rate / 8 / TCP_PACKET_BYTES
        self.call_at(self.now + self.random.expovariate(packet_rate), self.send_cross_traffic)


class _LtpFlow:
    """A sending and a receiving engine. Only the data direction passes through the bottleneck."""

    def __init__(self, path: SimulatedPath, control: RateControl) -> None:
        self._path = path
        self._last_report_time = self.total_queue_delay = 0.0
        self._timer_deadline = math.inf
        self.packet_count = self.drop_count = self.carried_bytes = self.delivered_bytes = 0
        source = _SaturatingSource(path.config.min_block_bytes)
        if isinstance(control, AdaptiveRateControl):
            control.on_block_size_limit = source.set_block_size
        self._sending_engine = self._create_engine(1, 2, source, control)
        self._receiving_engine = self._create_engine(2, 1, source, RateControl(1))
        self._sending_engine.set_contact(Window(0, math.inf, path.config.planned_rate, path.config.delay), 0)

    def _create_engine(
        self, engine_id: int, peer_id: int, source: _SaturatingSource, control: RateControl
    ) -> ExtendedLtpEngine[_Token]:
        def on_rejected(reason: str, detail: str) -> None:
            raise AssertionError(detail)

        link = LtpLinkState(
            engine_id,
            peer_id,
            None,
            None,
            1,
            _MARGIN_S,
            Pacer(1, None),
            DatagramAuthenticator(None, b"ltp", engine_id, peer_id, 1),
        )
        return ExtendedLtpEngine(
            link, source, self._on_block_received, on_rejected, control, 1 << 30, self._path.random
        )

    def _handle_timer(self) -> None:
        if self._path.now >= self._timer_deadline:
            self._timer_deadline = math.inf
            self.send_data()

    def send_data(self) -> None:
        """Send all that the engine allows now, and set the timer for its next deadline."""
        engine, now = self._sending_engine, self._path.now
        engine.handle_timer(now)
        while burst := engine.build_burst(now):
            for start in range(0, len(burst), MAX_DATAGRAM_BYTES):
                self._send_datagram(memoryview(burst)[start : start + MAX_DATAGRAM_BYTES])
        next_send_time = engine.link.pacer.next_send_time
        deadline = min(engine.deadline, next_send_time if next_send_time > now else math.inf)
        if deadline < self._timer_deadline:
            self._timer_deadline = deadline
            self._path.call_at(deadline, self._handle_timer)

    def _send_datagram(self, datagram: memoryview) -> None:
        path, size = self._path, len(datagram) + UDP_OVERHEAD
        self.packet_count += 1
        queue_delay = max(0.0, path.bottleneck.idle_time - path.now)
        if (arrival_time := path.enqueue_packet(size)) is None:
            self.drop_count += 1
            return
        self.total_queue_delay += queue_delay
        self.carried_bytes += size * (path.now + queue_delay < path.config.duration)
        if not path.draw_loss():
            path.call_at(arrival_time, self._receive_data, datagram)

    def _receive_data(self, datagram: memoryview) -> None:
        self._receiving_engine.receive_datagrams(datagram, len(datagram), self._path.now)
        self._send_reports()

    def _on_block_received(self, session_number: int, block: bytes, now: float) -> None:
        self.delivered_bytes += len(block)
        commit_time = self._path.config.commit_time * self._path.random.expovariate(1)
        self._path.call_at(now + commit_time, self._on_block_committed, session_number)

    def _on_block_committed(self, session_number: int) -> None:
        self._receiving_engine.receiver.acknowledge_block(session_number, RangeSet())
        self._send_reports()

    def _send_reports(self) -> None:
        path, segments = self._path, self._receiving_engine.link.control_queue
        while segments:
            datagram = memoryview(ltp.encode(segments.popleft()))
            send_time = path.now + path.config.jitter * path.random.expovariate(1)
            self._last_report_time = max(self._last_report_time, send_time)
            if not path.draw_loss():
                path.call_at(self._last_report_time + path.config.delay, self._receive_report, datagram)

    def _receive_report(self, datagram: memoryview) -> None:
        self._sending_engine.receive_datagrams(datagram, len(datagram), self._path.now)
        self.send_data()


def simulate_path(config: PathConfig, control: RateControl) -> PathResult:
    """Run an LTP sender that always has data under `control`, and return its measurements."""
    return measure_flow(SimulatedPath(config), control)


def measure_flow(path: SimulatedPath, control: RateControl) -> PathResult:
    """Run `simulate_path` on an existing `path`, on which the caller may have scheduled other flows."""
    flow, config = _LtpFlow(path, control), path.config
    path.call_at(0, flow.send_data)
    if config.cross_traffic_ratio:
        path.call_at(0, path.send_cross_traffic)
    path.run()
    return PathResult(
        flow.carried_bytes / config.compute_capacity_bytes() / (1 - config.cross_traffic_ratio),
        flow.drop_count / max(1, flow.packet_count),
        flow.total_queue_delay / max(1, flow.packet_count - flow.drop_count),
        flow.delivered_bytes,
    )
