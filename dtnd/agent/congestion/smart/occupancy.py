"""Running totals of the buffer's contents, and a forecast of the bytes that will be offered to it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

from dtnd.agent.buffer import BufferView
from dtnd.agent.bundle import Bundle, get_flow_and_note, split_runs
from dtnd.agent.totals import add_to_total

APPLICATION = 0
Ingress = tuple[int, int]
"""The number of the neighbour that sent a bundle, or `APPLICATION`, and the bundle's priority."""
QueueKey = tuple[int, int, int]
"""A destination node, a service and a priority."""

_MAX_SAMPLES = 1024
_MIN_SAMPLE_INTERVAL_S = 0.01
_SAMPLE_AGE_TO_SPACING_RATIO = 24
_MAX_EXTRAPOLATION_FACTOR = 16


def get_ingress(bundle: Bundle) -> Ingress:
    path = bundle.note.path
    return path[-1] if path else APPLICATION, bundle.flow.priority


class Occupancy:
    """The stored payload bytes, grouped by several keys. A key whose total is zero is absent."""

    def __init__(self, buffer: BufferView) -> None:
        self._buffer = buffer
        self._total_bytes = 0
        self.by_destination: dict[int, int] = {}
        self.by_ingress: dict[Ingress, int] = {}
        self.by_flow: dict[tuple[int, int, int], int] = {}
        """By source, destination and priority."""
        self.by_queue: dict[QueueKey, int] = {}
        self.max_bundle_bytes = 0
        """The size of the largest bundle stored or offered since the buffer was last empty."""

    def add(self, bundles: list[Bundle]) -> int:
        """Count `bundles`, which share a flow and an ingress, and return their total bytes."""
        sizes = [bundle.size for bundle in bundles]
        byte_count = sum(sizes)
        self.max_bundle_bytes = max(self.max_bundle_bytes if self._total_bytes else 0, max(sizes))
        self._add_bytes(bundles[0], byte_count)
        self.recount_if_stale()
        return byte_count

    def remove(self, bundles: list[Bundle]) -> None:
        self._add_runs(bundles, -1)
        self.recount_if_stale()

    def recount_if_stale(self) -> None:
        """Rebuild totals that differ from the buffer's: a restarted daemon loads bundles without hooks."""
        if self._total_bytes != self._buffer.used_bytes:
            self._total_bytes = 0
            self.by_destination, self.by_ingress, self.by_flow, self.by_queue = {}, {}, {}, {}
            self._add_runs(self._buffer, 1)
            self.max_bundle_bytes = max((bundle.size for bundle in self._buffer), default=0)

    def _add_runs(self, bundles: Iterable[Bundle], sign: int) -> None:
        for run in split_runs(bundles, get_flow_and_note):
            self._add_bytes(run[0], sign * sum([bundle.size for bundle in run]))

    def _add_bytes(self, bundle: Bundle, byte_count: int) -> None:
        """Add `byte_count` to each total that `bundle` belongs to."""
        flow = bundle.flow
        self._total_bytes += byte_count
        add_to_total(self.by_destination, flow.destination, byte_count)
        add_to_total(self.by_ingress, get_ingress(bundle), byte_count)
        add_to_total(self.by_flow, (flow.source, flow.destination, flow.priority), byte_count)
        add_to_total(self.by_queue, (flow.destination, flow.service, flow.priority), byte_count)


class InflowHistory:
    """The bytes offered to this node for other nodes, including those that it refused."""

    def __init__(self) -> None:
        self.by_destination: Counter[int] = Counter()
        self._total_bytes = 0
        self._bytes_before: dict[float, int] = {}
        """By sample time, the total bytes offered earlier."""
        self._times: list[float] = []
        """The keys of `_bytes_before` in ascending order, for bisection."""

    def add(self, destination: int, byte_count: int, now: float) -> None:
        if not self._times or now > self._times[-1] + _MIN_SAMPLE_INTERVAL_S:
            if len(self._times) >= _MAX_SAMPLES:
                self._downsample_history(now)
            self._times.append(now)
            self._bytes_before[now] = self._total_bytes
        self._total_bytes += byte_count
        self.by_destination[destination] += byte_count

    def _downsample_history(self, now: float) -> None:
        """Discard samples so that the spacing of the rest is proportional to their age."""
        kept_times = self._times[:1]
        for time in self._times:
            if (time - kept_times[-1]) * _SAMPLE_AGE_TO_SPACING_RATIO > now - time:
                kept_times.append(time)
        self._times = kept_times
        self._bytes_before = {time: self._bytes_before[time] for time in kept_times}

    def _get_bytes_until(self, time: float) -> int:
        index = bisect_right(self._times, time)
        return self._bytes_before[self._times[index]] if index < len(self._times) else self._total_bytes

    def forecast_bytes(self, duration_s: float, now: float) -> float:
        """Return the bytes expected in the next `duration_s`, extrapolated from an equally long history.

        The slower half of that history caps the result, so that a burst is not mistaken for a steady flow.
        """
        history_s = min(duration_s, now - self._times[0]) if self._times else 0
        if history_s <= 0 or history_s * _MAX_EXTRAPOLATION_FACTOR < duration_s:
            return 0
        midpoint_bytes = self._get_bytes_until(now - history_s / 2)
        older_bytes = midpoint_bytes - self._get_bytes_until(now - history_s)
        newer_bytes = self._total_bytes - midpoint_bytes
        return min(older_bytes + newer_bytes, 3 * older_bytes, 3 * newer_bytes) * duration_s / history_s

    def compute_share(self, destinations: Iterable[int]) -> float:
        """Return the fraction of all offered bytes that was addressed to `destinations`."""
        return sum(self.by_destination[number] for number in destinations) / max(1, self._total_bytes)
