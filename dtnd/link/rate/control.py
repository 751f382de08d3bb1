"""The interface between an LTP sender and its rate control. The base class implements `planned`."""

import math
from typing import NamedTuple

from dtnd.scenario.plan import Window

HOST_BUFFER_BYTES = 8 << 20
"""Unacknowledged data beyond the bandwidth-delay product, which covers the latency of hosts and disks."""


class Round(NamedTuple):
    """The data between two checkpoints of a block, and its report. Times are scenario seconds."""

    start_time: float
    end_time: float
    report_time: float
    sent_bytes: int
    lost_bytes: int
    total_wire_bytes: int = 0
    """All bytes that the link had sent at `end_time`, headers included."""
    in_flight_bytes: int = 0
    """The data sent between `end_time` and `report_time`."""
    is_app_limited: bool = False
    """Whether the sender had run out of data since the previous checkpoint."""
    is_delayed_by_commit: bool = False
    """Whether the report waited for the receiver's disk, which makes it invalid as an RTT sample."""


class RateControl:
    """Sends at the planned rate, with a bounded excess over the bandwidth-delay product."""

    def __init__(self, speed: float) -> None:
        self.speed = speed
        """Scenario seconds per real second."""
        self.round_bytes = math.inf
        """The data between two probes within a block."""
        self.congestion_window = math.inf
        """The bytes sent after the latest reported checkpoint at which the sender blocks."""

    def get_rate(self, window: Window) -> float:
        """Return the pacing rate for the contact `window`, in bit/s."""
        return window.rate

    def get_max_outstanding_bytes(self, window: Window) -> float:
        """Return the total size of unacknowledged blocks at which the sender starts no new block."""
        rate = self.get_rate(window)
        return HOST_BUFFER_BYTES + (rate / 8 * 2 * window.delay if rate < math.inf else 0)

    def get_metrics(self) -> dict[str, float]:
        """Return the current values of this rate control's metrics, by name."""
        return {}

    def on_contact(self, window: Window) -> None:
        """Handle the start of the contact `window`."""

    def on_round(self, sample: Round) -> None:
        """Handle the report for a round."""

    def on_report_timeout(self) -> None:
        """Handle several consecutive checkpoints without a report, while the sender was blocked."""
