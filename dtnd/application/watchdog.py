"""Records the intervals of a run in which this node was not running or not scheduled."""

import asyncio
import math
from typing import Literal

from dtnd.agent.record import Outage, RunRecord
from dtnd.agent.workload import get_checkpoint_interval, get_recording_end
from dtnd.application.services import NodeServices
from dtnd.link.tolerance import get_stall_threshold

_MAX_OUTAGE_COUNT = 10_000
"""Limits store growth on a node that stalls continually."""


class Watchdog:
    """A periodic timer on the event loop. A late callback counts as a stall, whatever its cause."""

    def __init__(self, node: NodeServices, record: RunRecord) -> None:
        self._node, self._record = node, record
        network, speed = node.network, node.clock.speed
        timelines = [timeline for peer in node.peers.values() for timeline in (peer.outbound, peer.inbound)]
        self._threshold_s = get_stall_threshold(timelines, speed)
        self._recording_end = get_recording_end(network)
        self._checkpoint_interval = get_checkpoint_interval(network)
        self._next_checkpoint_time = 0.0
        self._due_time = math.inf
        self._outage_count = 0
        self._timer: asyncio.TimerHandle | None = None

    def start(self, now: float) -> None:
        """Record the downtime from the last checkpoint, or time zero, until `now`, and start the timer."""
        if self._record.alive_until is not None:
            self._add_outage("down", self._record.alive_until, now)
        self._handle_timer()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._measure_stall(self._node.clock.get_time())

    def report_delay(self, due_time: float, now: float) -> None:
        """Record a stall if `now` exceeds `due_time` by more than the threshold. Both are scenario times."""
        if now - due_time > self._threshold_s * self._node.clock.speed:
            self._add_outage("stall", due_time, now)

    def _add_outage(self, kind: Literal["down", "stall"], start: float, end: float) -> None:
        """Record the part of the interval from `start` to `end` that lies within the recording period."""
        start, end = max(0.0, start), min(end, self._recording_end)
        if start < end and self._outage_count < _MAX_OUTAGE_COUNT:
            self._outage_count += 1
            self._record.outages.append(Outage(kind, start, end))
            self._node.store.committer.mark_dirty()

    def _measure_stall(self, now: float) -> None:
        """Record a stall if the timer is overdue, and record that the node was running at `now`."""
        self.report_delay(self._due_time, now)
        self._record.alive_until = max(0.0, now)

    def _handle_timer(self) -> None:
        """Measure the timer's delay, request a checkpoint if one is due, and re-arm the timer."""
        node, now = self._node, self._node.clock.get_time()
        self._measure_stall(now)
        if now >= min(self._next_checkpoint_time, self._recording_end):
            self._next_checkpoint_time = now + self._checkpoint_interval
            node.store.committer.mark_dirty()
            node.scheduler.schedule_poll()
        self._timer = None
        if now < self._recording_end:
            period_s = self._threshold_s / 2
            self._due_time = now + period_s * node.clock.speed
            self._timer = asyncio.get_running_loop().call_later(period_s, self._handle_timer)
