"""Applies a scenario's [[faults]] by signalling its nodes' processes."""

import math
import time
from collections import defaultdict
from dataclasses import replace
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from dtnd.scenario.model import Fault
from dtnd.scenario.network import Network
from dtnd.testbed.observations import FaultInterval
from dtnd.testbed.places import Place

_RESTART_RETRY_S = 0.02


def check_fault_support(network: Network, backend_class: type[Place]) -> None:
    """Raise UserError if the scenario has faults and `backend_class` cannot signal nodes."""
    if network.scenario.faults and backend_class.signal is Place.signal:
        raise network.build_config_error(
            "faults", "this backend cannot apply them; use --on local, or 'dtnd sim'"
        )


class FaultInjector:
    """Keeps a node down or paused while any of its faults lasts. Times are scenario seconds."""

    def __init__(self, backend: Place) -> None:
        self._backend = backend
        self._pending = sorted(backend.network.scenario.faults, key=lambda fault: -fault.at)
        self._speed = backend.network.scenario.speed
        self._down_until: dict[str, float] = {}
        self._paused_until: dict[str, float] = defaultdict(float)
        self._suspended: set[str] = set()
        self._started_at: dict[int, float] = {}
        self._ended_at: dict[int, float] = {}
        """The times at which faults were actually applied and lifted, by `id` of the fault."""
        self._active: list[Fault] = []

    def get_fault_state(self, name: str) -> str:
        """Return "down" or "paused" if a fault affects node `name`, else ""."""
        return "down" if name in self._down_until else "paused" if name in self._suspended else ""

    def _start_fault(self, fault: Fault) -> None:
        name = fault.node
        if fault.action == "pause":
            self._paused_until[name] = max(self._paused_until[name], fault.end_time)
            return
        if name not in self._down_until:
            self._backend.signal(name, SIGKILL if fault.action == "kill" else SIGTERM)
            # A suspended process cannot handle SIGTERM.
            if name in self._suspended and fault.action == "restart":
                self._backend.signal(name, SIGCONT)
            self._suspended.discard(name)
        self._down_until[name] = max(self._down_until.get(name, 0.0), fault.end_time)

    def apply_due_faults(self, now: float) -> float:
        """Start and end the faults that are due at `now`, and return the time at which to call again."""
        called_at = time.monotonic()

        def get_time() -> float:
            """Return `now` plus this call's duration: signalling a container is slow, and it may stall."""
            return now + (time.monotonic() - called_at) * self._speed

        started = []
        while self._pending and self._pending[-1].at <= now:
            started.append(self._pending.pop())
            self._start_fault(started[-1])
        self._started_at |= {id(fault): get_time() for fault in started if fault.action != "pause"}
        self._ended_at |= {id(fault): get_time() for fault in self._active + started if fault.end_time <= now}
        self._active = [fault for fault in self._active + started if fault.end_time > now]
        for name, until in list(self._down_until.items()):
            if until <= now and self._backend.revive(name):
                del self._down_until[name]
        for name, until in self._paused_until.items():
            if name not in self._down_until and (until > max(0.0, now)) != (name in self._suspended):
                self._backend.signal(name, SIGCONT if name in self._suspended else SIGSTOP)
                self._suspended ^= {name}
        for fault in started:
            if fault.action == "pause" and (fault.end_time > now or fault.end_time == fault.at):
                self._started_at[id(fault)] = get_time()
        retry_at = now + _RESTART_RETRY_S * self._speed
        deadlines = [until if until > now else retry_at for until in self._down_until.values()]
        deadlines += [self._paused_until[name] for name in self._suspended]
        return min(*deadlines, math.inf, self._pending[-1].at if self._pending else math.inf)

    def list_applied(self, until: float) -> list[FaultInterval]:
        """Return every fault that was due before `until`, with the times at which it was signalled."""
        intervals = []
        for fault in self._backend.network.scenario.faults:
            if fault.at < until:
                start = self._started_at.get(id(fault), math.inf)
                end = max(start, self._ended_at.get(id(fault), math.inf))
                start_s, end_s = (value if value < until else None for value in (start, end))
                intervals.append(replace(FaultInterval.from_plan(fault, until), start_s=start_s, end_s=end_s))
        return intervals

    def kill_paused_nodes(self) -> None:
        """Kill the nodes that are still paused, so that they cannot act after the run's end.

        Their run records are already on disk.
        """
        for name in self._suspended:
            self._backend.signal(name, SIGKILL)
