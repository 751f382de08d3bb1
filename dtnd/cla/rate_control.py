"""Creates an LTP link's rate control, and connects it to radio measurements and a trace file."""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from dtnd.agent.bundle import Neighbour
from dtnd.link.model import MAX_AGGREGATE_BYTES
from dtnd.link.peer import Peer
from dtnd.link.rate import registry
from dtnd.link.rate.adaptive import AdaptiveRateControl
from dtnd.link.rate.control import RateControl, Round
from dtnd.link.rate.path_estimator import TRACE_COLUMNS, PathFeatures
from dtnd.scenario.network import Network

RADIO_REPORT_LIFETIME_S = 60.0
"""Real seconds for which an application's radio report overrides the scenario's `channel`."""
MAX_TRACE_BYTES = 50_000_000


def _get_channel_state(peer: Peer, speed: float, now: float) -> tuple[float, float] | None:
    """Return the SNR in dB and the channel quality at `now`, or None if they are unknown."""
    if peer.radio_report and now - peer.radio_report.time <= RADIO_REPORT_LIFETIME_S * speed:
        return peer.radio_report[:2]
    return next(((c.snr_db, c.csi) for c in peer.settings.channel if c.start <= now < c.end), None)


class _TraceWriter:
    """Appends readings to a CSV file. It counts those that it cannot write, and never stops the link."""

    def __init__(self, path: Path, counts: Counter[str]) -> None:
        self._path, self._counts = path, counts
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            self._size = file.tell() or file.write(",".join(TRACE_COLUMNS) + "\n")

    def write_reading(self, outcome: Round, reading: PathFeatures) -> None:
        row = f"{outcome.end_time:.6f}", f"{outcome.report_time:.6f}", *(f"{value:.4g}" for value in reading)
        if self._size < MAX_TRACE_BYTES:
            with suppress(OSError):
                with self._path.open("a") as file:
                    self._size += file.write(",".join(row) + "\n")
                return
        self._counts["untraced_readings"] += 1


def create_rate_control(network: Network, peer: Peer, neighbour: Neighbour) -> RateControl:
    """Return the rate control for the link to `peer`. An adaptive one also sets `neighbour.block_bytes`."""
    name, settings = registry.select_rate_control(network, (peer.local_number, peer.number))
    speed = network.scenario.speed
    control = registry.create_rate_control(name, settings, speed, partial(_get_channel_state, peer, speed))
    if isinstance(control, AdaptiveRateControl):

        def set_block_limit(size: int) -> None:
            neighbour.max_block_bytes = min(size, MAX_AGGREGATE_BYTES)

        if not peer.is_third_party:
            control.on_block_size_limit = set_block_limit
        if settings.trace:
            path = Path(settings.trace, f"{network.names[peer.local_number]}-to-{peer.name}.csv")
            control.on_features = _TraceWriter(path, peer.counts).write_reading
    return control
