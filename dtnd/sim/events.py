"""The event queue that advances virtual time."""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Any

Action = Callable[[Any], None]


class EventQueue:
    """The pending events and the current virtual time.

    Events at the same instant run in the order in which they were scheduled.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._future: list[tuple[float, int, Action, Any]] = []
        self._immediate: deque[tuple[Action, Any]] = deque()
        self._idle: deque[tuple[Action, Any]] = deque()
        self._sequence_number = 0

    def schedule_at(self, time: float, action: Action, argument: Any = None) -> None:
        """Call `action(argument)` at the scenario time `time`, or at this instant if that has passed."""
        if time <= self.now:
            self._immediate.append((action, argument))
        else:
            self._sequence_number += 1
            heapq.heappush(self._future, (time, self._sequence_number, action, argument))

    def schedule_when_idle(self, action: Action, argument: Any = None) -> None:
        """Call `action(argument)` at this instant, after the immediate events and those that they cause."""
        self._idle.append((action, argument))

    def run(self, until: float) -> None:
        """Run every event before the time `until`, and advance `now` to it."""
        future, immediate, idle, pop = self._future, self._immediate, self._idle, heapq.heappop
        while self.now < until:
            if immediate or idle:
                action, argument = (immediate or idle).popleft()
            elif future and future[0][0] < until:
                self.now, _, action, argument = pop(future)
            else:
                self.now = until
                return
            action(argument)
