"""Runs one poll function on the event loop, when an event or a deadline requires it."""

import asyncio
import math
from collections.abc import Callable


class PollScheduler:
    """Coalesces any number of requests into one call of the poll function, and keeps one timer."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._poll: Callable[[], float] | None = None
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._requested_time = math.inf

    @property
    def is_running(self) -> bool:
        return self._poll is not None

    def start(self, poll: Callable[[], float]) -> None:
        """Begin polling. `poll` returns the event loop time at which it must be called next."""
        self._poll = poll
        self.schedule_poll()

    def stop(self) -> None:
        self._poll = None
        if self._timer:
            self._timer.cancel()

    def schedule_poll(self) -> None:
        """Poll in the next iteration of the event loop."""
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._run_poll)

    def schedule_poll_within(self, seconds: float) -> None:
        """Poll again within `seconds` of real time. Call this from the poll function only."""
        self._requested_time = min(self._requested_time, self._loop.time() + seconds)

    def _run_poll(self) -> None:
        self._is_scheduled, self._requested_time = False, math.inf
        if self._poll is None:
            return
        deadline = min(self._poll(), self._requested_time)
        if deadline <= self._loop.time():
            self.schedule_poll()
        elif deadline < math.inf and (self._timer is None or deadline < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer = None
        self.schedule_poll()
