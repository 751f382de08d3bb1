"""Runs a scenario on real daemons: launches them on a backend, monitors them, and collects their records."""

import asyncio
import math
import signal
import sys
import threading
import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.backends import check_backend
from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import iter_messages
from dtnd.testbed.faults import FaultInjector, check_fault_support
from dtnd.testbed.observations import Outcome
from dtnd.testbed.places import Place, find_backend
from dtnd.testbed.run_directory import RunDirectory
from dtnd.testbed.timing import Report, build_outcome, get_shaper_kind, list_links

MAX_LAUNCH_ATTEMPTS = 3
"""Each attempt sets time zero further ahead than the previous one."""
LAUNCH_TIMEOUT_S = 600.0
POLL_INTERVAL_S = 0.25
_STATUS_TIMEOUT_S = 2.0
_STATUS_REQUESTS_PER_POLL = 5
"""Keeps the cost of monitoring independent of the node count."""


@dataclass(frozen=True)
class Progress:
    """A snapshot of a run, for the `progress` callback."""

    time: float
    """Scenario seconds. Negative before time zero."""
    activity: str = ""
    """What the runner is doing. Empty between time zero and the scenario's end."""
    shaper: str = ""
    nodes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The latest status of each node that has responded."""
    links: list[dict[str, Any]] = field(default_factory=list)
    fault_states: Mapping[str, str] = field(default_factory=dict)
    """For each node that a fault affects, "down" or "paused"."""


class TimingError(UserError):
    """The run ended, but its timing deviated enough that deliveries may differ from the scenario's."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)  # The argument lets a comparison's worker pickle the error.
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.timing.error or ""


@contextmanager
def _catch_interrupts() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set instead of raising, so that they cannot abort a cleanup."""
    event = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: event.set()) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


class _Attempt:
    """One launch of all nodes and shapers, with one time zero."""

    def __init__(
        self, backend: Place, on_progress: Callable[[Progress], None], interrupted: threading.Event
    ) -> None:
        self._backend = backend
        self._network = network = backend.network
        self._on_progress = on_progress
        self._interrupted = interrupted
        self._dtnd_nodes = [name for name, node in network.nodes.items() if not node.image]
        self._statuses: dict[str, dict[str, Any]] = {}
        self._start = math.inf
        self.faults = FaultInjector(backend)
        self._offer_times = {fault.node: array("d") for fault in network.scenario.faults}
        for message in iter_messages(network, network.duration) if self._offer_times else ():
            if (times := self._offer_times.get(network.names[message.source])) is not None:
                times.append(message.time)

    def _get_time(self) -> float:
        """Return the current scenario time."""
        return (time.time() - self._start) * self._network.scenario.speed

    async def _update_status(self, name: str) -> bool:
        """Fetch and cache the status of node `name`, and return whether it responded."""
        if status := await self._backend.status(name):
            self._statuses[name] = status
        return bool(status)

    async def start_processes(self, lead_s: float) -> float:
        """Launch with time zero `lead_s` real seconds ahead, and return the seconds until all were ready."""
        started_at = time.time()
        self._start = round(started_at + lead_s, 3)
        self._backend.launch(self._start)
        pending = self._dtnd_nodes[::-1]
        while not self._interrupted.is_set():
            self._backend.check()
            try:
                async with asyncio.timeout(started_at + LAUNCH_TIMEOUT_S - time.time()):
                    while pending and await self._update_status(pending[-1]):
                        pending.pop()
                    if not pending and self._backend.reports() is not None:
                        break
                    self._on_progress(Progress(self._get_time(), "starting the nodes and shapers"))
                    await asyncio.sleep(0.05)
            except TimeoutError:
                label = f"node {pending[-1]}" if pending else "a shaper"
                raise UserError(
                    f"{label} was not ready after {LAUNCH_TIMEOUT_S:g} s; try fewer nodes"
                ) from None
        return time.time() - started_at

    async def _poll_statuses(self) -> None:
        """Refresh the cached statuses round-robin until cancelled."""
        while self._dtnd_nodes:
            for index in range(0, len(self._dtnd_nodes), _STATUS_REQUESTS_PER_POLL):
                batch = self._dtnd_nodes[index : index + _STATUS_REQUESTS_PER_POLL]
                names = [name for name in batch if not self.faults.get_fault_state(name)]
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        asyncio.gather(*map(self._update_status, names)), _STATUS_TIMEOUT_S
                    )
                await asyncio.sleep(POLL_INTERVAL_S)

    def _report_progress(self, reports: list[Report]) -> None:
        now = self._get_time()
        states = {name: state for name in self._network.nodes if (state := self.faults.get_fault_state(name))}
        # A node that is down or paused reports no status, but its messages still count as offered.
        for name in states.keys() & self._statuses.keys():
            self._statuses[name]["traffic"]["offered"] = bisect_right(self._offer_times[name], now)
        activity = "waiting for time zero" if now < 0 else ""
        self._on_progress(
            Progress(now, activity, get_shaper_kind(reports), self._statuses, list_links(reports), states)
        )

    async def run_scenario(self) -> tuple[list[RunRecord], list[Report], float]:
        """Run to the duration or an interrupt, and return the records, reports and scenario time reached."""
        backend, duration, speed = self._backend, self._network.duration, self._network.scenario.speed
        # A separate task, so that a slow status response cannot make the run exceed its duration.
        status_task = asyncio.create_task(self._poll_statuses())
        reports: list[Report] = []
        next_read_at = 0.0
        try:
            while self._get_time() < duration and not self._interrupted.is_set():
                deadline = min(duration, self.faults.apply_due_faults(self._get_time()))
                backend.check()
                if time.monotonic() >= next_read_at:
                    reports, next_read_at = backend.reports() or reports, time.monotonic() + 1
                self._report_progress(reports)
                await asyncio.sleep(min(POLL_INTERVAL_S, (deadline - self._get_time()) / speed))
        finally:
            status_task.cancel()
        until = max(0.0, min(duration, self._get_time()))
        backend.check()
        self.faults.kill_paused_nodes()
        backend.stop()
        reports = backend.reports() or reports
        self._on_progress(
            Progress(
                until, "collecting the records", get_shaper_kind(reports), self._statuses, list_links(reports)
            )
        )
        return [backend.record(name) for name in self._dtnd_nodes], reports, until


def run(
    network: Network,
    place: str | type[Place] = "local",
    progress: Callable[[Progress], None] | None = None,
    learned: Mapping[str, dict[str, Any]] | None = None,
    captures: Path | None = None,
) -> Outcome:
    """Run the scenario on the backend `place` until its duration, SIGINT or SIGTERM.

    `progress` is called several times a second. `learned` maps node names to the `RunRecord.learned` of an
    earlier run. `captures` is a directory for each node's packet capture.
    Raise TimingError, which contains the outcome, if timing deviations may have changed deliveries.
    """
    if sys.platform != "linux":
        raise UserError("real daemons and shapers need Linux; use 'dtnd sim' here, or a Linux VM")
    _ = network.duration  # Raises UserError if the scenario has none.
    backend_class = find_backend(place) if isinstance(place, str) else place
    on_progress = progress or (lambda _: None)
    check_fault_support(network, backend_class)
    if isinstance(place, str):
        check_backend(network, place)
    launch_s = 0.0
    with _catch_interrupts() as interrupted:
        for _ in range(MAX_LAUNCH_ATTEMPTS):
            with (
                closing(RunDirectory(network, learned, captures)) as directory,
                closing(backend_class(network, directory)) as backend,
            ):
                activity = "the start missed time zero; starting again" if launch_s else "preparing"
                on_progress(Progress(-math.inf, activity))
                backend.prepare()
                lead_s = max(backend.launch_seconds(), 1.5 * launch_s + 1 if launch_s else 0)
                attempt = _Attempt(backend, on_progress, interrupted)
                launch_s = asyncio.run(attempt.start_processes(lead_s))
                if interrupted.is_set():
                    return Outcome([RunRecord(node.id) for node in network.nodes.values()], "", [], 0.0, True)
                if launch_s < lead_s:
                    records, reports, until = asyncio.run(attempt.run_scenario())
                    break
        else:
            raise UserError(
                f"the nodes missed time zero {MAX_LAUNCH_ATTEMPTS} times, and the last launch took "
                f"{launch_s:.0f} s; the machine is overloaded"
            )
    # The signal handlers are restored first, because the assessment may run long simulations.
    outcome = build_outcome(network, records, reports, until, attempt.faults.list_applied(until), learned)
    if outcome.timing.error and not interrupted.is_set():
        raise TimingError(outcome)
    return replace(outcome, interrupted=interrupted.is_set())
