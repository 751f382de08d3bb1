"""Named one-shot timers in scenario time."""

import math
from collections.abc import Callable, Hashable


class Timers:
    """At most one timer for each name."""

    def __init__(self) -> None:
        self._pending: dict[Hashable, tuple[float, Callable[[float], None]]] = {}
        self.next_deadline = math.inf
        """A lower bound on the earliest deadline, in scenario seconds."""

    def __contains__(self, name: Hashable) -> bool:
        return name in self._pending

    def set(self, name: Hashable, time: float, callback: Callable[[float], None]) -> None:
        """Call `callback(now)` once, at `time` or soon after. This replaces any timer called `name`."""
        self._pending[name] = time, callback
        self.next_deadline = min(self.next_deadline, time)

    def advance_deadline(self, name: Hashable, time: float, callback: Callable[[float], None]) -> None:
        """Set the timer `name`, unless it is already due at `time` or earlier."""
        if name not in self._pending or time < self._pending[name][0]:
            self.set(name, time, callback)

    def cancel(self, name: Hashable) -> None:
        if self._pending.pop(name, None) and not self._pending:
            self.next_deadline = math.inf

    def run_due(self, now: float) -> None:
        """Run the timers that are due at `now`. Those that a callback sets wait for the next call."""
        for name, timer in list(self._pending.items()):
            if timer[0] <= now and self._pending.get(name) is timer:
                del self._pending[name]
                timer[1](now)
        self.next_deadline = min((time for time, _ in self._pending.values()), default=math.inf)
