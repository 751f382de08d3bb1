"""Applies steps of the wall clock to the stored bundles' expiry times, and stores the clock's state."""

import math

from dtnd.agent.agent import Agent
from dtnd.processing.clock import CLOCK_KEY, Clock
from dtnd.storage.database import Change
from dtnd.storage.delivered_ids import DeliveredIdLog
from dtnd.storage.record_format import META
from dtnd.storage.store import Store
from dtnd.wire.packing import pack

_SAVE_INTERVAL_S = 600.0
"""A power cut loses the age that stored bundles gained since the last commit."""


class ClockMonitor:
    """Keeps the agent, the store and the delivered ids consistent with `clock` when it steps."""

    def __init__(self, clock: Clock, agent: Agent, store: Store, delivered_ids: DeliveredIdLog) -> None:
        self._clock, self._agent, self._store, self._delivered_ids = clock, agent, store, delivered_ids
        self._save_at = math.inf

    def get_changes(self) -> list[Change]:
        """Return the clock's state, for the commit that is beginning."""
        self._save_at = self._clock.get_time() + _SAVE_INTERVAL_S * self._clock.speed
        return [(META, CLOCK_KEY, pack(self._clock.export_state()))]

    def check_wall_clock(self, has_plan_ended: bool) -> None:
        """Follow any step of the wall clock, as `Clock.follow_wall_clock` does, and request a due commit."""
        clock, stepped_at = self._clock, self._clock.last_step_time
        if seconds := clock.follow_wall_clock(has_plan_ended):
            self._agent.shift_expiry(seconds)
            self._store.index.shift_expiry(seconds)
            self._delivered_ids.shift_expiry(seconds)
        if clock.last_step_time != stepped_at or (self._agent.buffer and clock.get_time() > self._save_at):
            self._store.committer.mark_dirty()
