"""Tracks an LTP sender's bytes in flight, and blocks it at the rate control's congestion window."""

import math
from collections import deque
from typing import NamedTuple


class SentRound(NamedTuple):
    """The data of one block up to a checkpoint, since the block's previous checkpoint."""

    checkpoint_serial: int
    start_time: float
    end_time: float
    start_offset: int
    end_offset: int
    """The range of the block that contains the round's data."""
    sent_bytes: int
    total_wire_bytes: int
    """All bytes that the link had sent at `end_time`, headers included."""
    total_sent_bytes: int
    idle_count: int
    """The tracker's counters of these two names at `end_time`."""


class InFlightTracker:
    """Counts the bytes that are sent and not yet reported.

    Assumes in-order delivery: a checkpoint's report means that all earlier data has left the path.
    """

    def __init__(self, margin: float) -> None:
        self._margin = margin
        self.total_sent_bytes = 0
        self._total_reported_bytes = 0
        self.idle_count = 0
        """How often the sender had no data to send."""
        self._reported_idle_count = 0
        self.probes: deque[tuple[int, SentRound]] = deque(maxlen=1 << 16)
        """The session number and round of each probe that was sent after the last reported checkpoint."""
        self.rtt = 0.0
        self.stall_count = 0
        """Rounds sent beyond the congestion window since the last report."""
        self.stall_deadline = math.inf
        """While blocked: when to send one round regardless, in case every report was lost."""

    @property
    def in_flight_bytes(self) -> int:
        return self.total_sent_bytes - self._total_reported_bytes

    def on_round_reported(self, sent_round: SentRound) -> bool:
        """Remove the data up to `sent_round` from flight. Return whether the sender had been idle.

        The result covers the time between the previously reported round and this one.
        """
        was_idle = sent_round.idle_count > self._reported_idle_count
        self._total_reported_bytes = max(self._total_reported_bytes, sent_round.total_sent_bytes)
        self._reported_idle_count = max(self._reported_idle_count, sent_round.idle_count)
        self.stall_count, self.stall_deadline = 0, math.inf
        return was_idle

    def pop_unreported_bytes(self, session_number: int, sent_round: SentRound) -> int:
        """Remove the probes up to `sent_round`, and return the bytes in those of other sessions.

        They count as lost: a full queue can drop a whole round, and then no report shows the loss.
        """
        byte_count, probes = 0, self.probes
        while probes and probes[0][1].total_sent_bytes <= sent_round.total_sent_bytes:
            probe_session_number, probe_round = probes.popleft()
            byte_count += probe_round.sent_bytes * (probe_session_number != session_number)
        return byte_count

    def clear(self) -> None:
        """Treat all data as having left the path."""
        self.probes.clear()
        self._total_reported_bytes, self.stall_count, self.stall_deadline = self.total_sent_bytes, 0, math.inf

    def check_blocked(self, congestion_window: float, min_rtt: float, now: float) -> bool:
        """Return whether `congestion_window` bytes are in flight, unless `stall_deadline` has passed.

        Start the stall timer on blocking. Each expiry counts as a stall and lets one round through.
        """
        if self.in_flight_bytes < congestion_window:
            self.stall_deadline = math.inf
            return False
        if self.stall_deadline == math.inf:
            self.stall_deadline = now + 1.5 * max(self.rtt, min_rtt) + self._margin / 8 * 2**self.stall_count
        if now < self.stall_deadline:
            return True
        self.stall_count, self.stall_deadline = self.stall_count + 1, math.inf
        return False
