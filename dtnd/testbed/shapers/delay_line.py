"""Applies the link model to packets that are buffered in user space, for the relay and the TUN shaper."""

import math
import random
import time
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count, pairwise

from dtnd.link.model import Bottleneck, compute_queue_limit
from dtnd.link.tolerance import MAX_LATENESS_S
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Plan, Timeline
from dtnd.testbed.shapers.cross_traffic import CrossTraffic
from dtnd.testbed.shapers.link_statistics import LinkStatistics
from dtnd.testbed.shapers.shaper import Shaper

MAX_IN_FLIGHT_BYTES = 4 * 2**30
"""The limit of one shaper. Further packets are dropped as overruns."""
BATCH_INTERVAL_S = 0.001
"""Packets that depart within this many real seconds are sent as one batch, when the last is due."""
MAX_SEND_TIME_S = 0.002
"""The longest that the shaper sends before it reads again."""

SendBatch = Callable[[bytes, int], object]
"""Transmits a batch, given the concatenated packets and the size of each but the last."""


class DelayLine:
    """The state of one link direction."""

    def __init__(self, network: Network, pair: Pair, now: float) -> None:
        self.statistics = LinkStatistics(network, pair)
        self.queue_limit = network.transport_settings[pair].queue
        self.bottleneck = Bottleneck()
        self.cross_traffic = CrossTraffic(network, pair, self.bottleneck)
        self.draw_random = random.Random(f"{network.scenario.seed} loss {pair}").random
        self.apply_plan_update(network.actual[pair], now)

    def apply_plan_update(self, timeline: Timeline, now: float) -> None:
        """Use `timeline` for the packets that are sent from the scenario time `now`."""
        # Packets sent before `now` may still be unread.
        self.previous_timeline, self.updated_at = self.statistics.timeline, now
        self.statistics.set_timeline(timeline)
        self.cross_traffic.apply_plan_update(timeline, now)


class UserspaceShaper(Shaper):
    """Buffers each packet in a heap until its arrival time. Subclasses read and transmit the packets."""

    def __init__(self, network: Network, start: float) -> None:
        super().__init__(network, start)
        self._in_flight: list[tuple[float, int, bytes, int, SendBatch, LinkStatistics, float]] = []
        """A heap of (due Unix time, sequence number, batch, packet size, sender, statistics, delay)."""
        self._sequence_numbers = count()
        self._in_flight_bytes = 0
        self._lines: dict[Pair, DelayLine] = {}
        self._cross_traffic: list[CrossTraffic] = []

    def add_delay_line(self, pair: Pair) -> DelayLine:
        """Create and return the state of the link direction `pair`."""
        self._lines[pair] = line = DelayLine(self.network, pair, self.to_scenario_time(time.time()))
        if self.network.transport_settings[pair].cross_traffic:
            self._cross_traffic.append(line.cross_traffic)
        self.link_statistics.append(line.statistics)
        return line

    def apply_plan_update(self, plan: Plan, now: float) -> None:
        for pair, line in self._lines.items():
            line.apply_plan_update(plan[pair], now)

    def enqueue_packets(
        self, line: DelayLine, sent_at: float, data: bytes, size: int, header_bytes: int, send: SendBatch
    ) -> None:
        """Drop or schedule the packets in `data`, which were sent at the Unix time `sent_at`.

        Each packet but the last has `size` bytes, and occupies `header_bytes` more on the link.
        """
        now, statistics, bottleneck = self.to_scenario_time(sent_at), line.statistics, line.bottleneck
        packet_count = -(-len(data) // size) or 1
        window = (statistics.timeline if now >= line.updated_at else line.previous_timeline).get_window_at(
            now
        )
        if window is None or self._in_flight_bytes > MAX_IN_FLIGHT_BYTES:
            statistics.drop_counts["overrun" if window else "closed"] += packet_count
            return
        line.cross_traffic.advance_to(now)
        free_bytes = compute_queue_limit(window, self.speed, line.queue_limit) - bottleneck.get_backlog_bytes(
            window, now
        )
        if len(data) + packet_count * header_bytes > free_bytes and window.rate < math.inf:
            # An idle transmitter accepts one packet, however small the queue is.
            accepted_count = max(int(free_bytes // (size + header_bytes)), bottleneck.idle_time <= now)
            statistics.drop_counts["queue"] += packet_count - accepted_count
            packet_count, data = accepted_count, data[: accepted_count * size]
        max_batch_count = 1
        if packet_count > 1:
            max_batch_count = int(
                min(packet_count, 1 + window.rate * self.speed * BATCH_INTERVAL_S / 8 / (size + header_bytes))
            )
        for first in range(0, packet_count, max_batch_count):
            batch = data[first * size : (first + max_batch_count) * size]
            batch_count = min(max_batch_count, packet_count - first)
            wire_size = len(batch) + batch_count * header_bytes
            statistics.record_enqueued(batch_count, wire_size, max(0.0, bottleneck.idle_time - now))
            due = self.to_unix_time(bottleneck.send(window, now, wire_size))
            lost = [i for i in range(batch_count) if line.draw_random() < window.loss] if window.loss else []
            statistics.drop_counts["loss"] += len(lost)
            for previous_lost, next_lost in pairwise([-1, *lost, batch_count]):
                if next_lost > previous_lost + 1:
                    packets = batch[(previous_lost + 1) * size : next_lost * size]
                    self._in_flight_bytes += len(packets)
                    entry = due, next(self._sequence_numbers), packets, size, send, statistics, window.delay
                    heappush(self._in_flight, entry)

    def send_due_packets(self) -> float:
        """Transmit due packets for up to MAX_SEND_TIME_S, and return the Unix time when the next is due."""
        in_flight, now = self._in_flight, time.time()
        for cross_traffic in self._cross_traffic:
            # Keeps an idle link from accumulating work. Unread packets are younger than MAX_LATENESS_S.
            cross_traffic.advance_to(self.to_scenario_time(now - MAX_LATENESS_S))
        deadline = time.time() + MAX_SEND_TIME_S
        while in_flight and in_flight[0][0] <= now < deadline:
            due, _, batch, size, send, statistics, delay = heappop(in_flight)
            self._in_flight_bytes -= len(batch)
            packet_count = -(-len(batch) // size) or 1
            try:
                send(batch, size)
            except OSError:
                statistics.drop_counts["overrun"] += packet_count
                continue
            now = time.time()
            statistics.record_forwarded(packet_count, max(0.0, now - due), delay, self.to_scenario_time(now))
            statistics.record_delay(packet_count, delay, delay + (now - due) * self.speed)
        return in_flight[0][0] if in_flight else math.inf
