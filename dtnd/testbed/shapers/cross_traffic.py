"""Simulated cross traffic, which occupies a link's bottleneck queue and is never transmitted."""

import math
from heapq import heappop, heapreplace
from random import Random

from dtnd.link.model import Bottleneck, compute_queue_limit
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair, Timeline

PACKET_BYTES = 1500
MAX_PACKET_RATE = 5000
"""Packets per real second in one stream. A faster stream uses larger packets."""


class CrossTraffic:
    """The cross-traffic streams of one link direction, each a Poisson process that is evaluated lazily."""

    def __init__(self, network: Network, pair: Pair, bottleneck: Bottleneck) -> None:
        self._streams, self._bottleneck = network.transport_settings[pair].cross_traffic, bottleneck
        self._speed, self._queue_limit = network.scenario.speed, network.transport_settings[pair].queue
        self._random = Random(f"{network.scenario.seed} cross {pair}")
        self._arrivals: list[tuple[float, float, float]] = []
        """A heap with each stream's next arrival time, end time and rate in bytes per second."""

    def apply_plan_update(self, timeline: Timeline, now: float) -> None:
        """Complete the traffic up to the scenario time `now`, and restart every stream on `timeline`."""
        self.advance_to(now)
        self._timeline: Timeline = timeline
        self._arrivals = sorted(
            (max(stream.start, now), stream.end, stream.rate / 8)
            for stream in self._streams
            if stream.rate and stream.end > now
        )

    def advance_to(self, now: float) -> None:
        """Offer the bottleneck every packet that arrives up to the scenario time `now`."""
        arrivals, bottleneck = self._arrivals, self._bottleneck
        while arrivals and arrivals[0][0] <= now:
            time, end, byte_rate = arrivals[0]
            size = max(PACKET_BYTES, byte_rate * self._speed / MAX_PACKET_RATE)
            window = self._timeline.get_next_window(time)
            next_arrival = time + self._random.expovariate(byte_rate / size)
            if window is None or window.start > time:
                next_arrival = window.start if window else math.inf
            elif free_bytes := max(
                0.0,
                compute_queue_limit(window, self._speed, self._queue_limit)
                - bottleneck.get_backlog_bytes(window, time),
            ):
                # A large packet represents several of PACKET_BYTES, of which some may fit.
                bottleneck.send(
                    window, time, size if size <= free_bytes else free_bytes // PACKET_BYTES * PACKET_BYTES
                )
            if next_arrival < end:
                heapreplace(arrivals, (next_arrival, end, byte_rate))
            else:
                heappop(arrivals)
