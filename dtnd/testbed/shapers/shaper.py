"""The base class of all shapers, with their event loop and report."""

import json
import select
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtnd.scenario.model import WEEK_S
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan
from dtnd.testbed.shapers.link_statistics import LinkStatistics

REPORT_INTERVAL_S = 1.0


def _write_report(path: Path, report: dict[str, Any]) -> None:
    """Replace the file at `path` atomically."""
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.write_text(json.dumps(report))
    temporary_path.replace(path)


class Shaper(ABC):
    """Makes a set of link directions follow the actual plan. `start` is the Unix time of time zero."""

    kind: str

    def __init__(self, network: Network, start: float) -> None:
        self.network = network
        self.start = start
        self.speed = network.scenario.speed
        self.link_statistics: list[LinkStatistics] = []
        self.poller = select.epoll()
        self.overrun_count = 0
        """Packets that the kernel dropped before the shaper could read them. Their link is unknown."""
        self._duration = network.scenario.duration or WEEK_S
        self._final_measurements: dict[str, Any] | None = None
        """The measurements at the scenario's duration, after which a deployment continues to run."""
        self._node_name: str | None = None
        """Set if the report must include the state from which a restarted shaper resumes."""
        self._previous_overrun_count = 0
        self._downtimes: list[list[Any]] = []

    def to_scenario_time(self, unix_time: float) -> float:
        return (unix_time - self.start) * self.speed

    def to_unix_time(self, scenario_time: float) -> float:
        return self.start + scenario_time / self.speed

    @abstractmethod
    def apply_plan_update(self, plan: Plan, now: float) -> None:
        """Follow the actual plan `plan` from the current scenario time `now`.

        The set of link directions is unchanged: one that `plan` omits is closed. Packets that were sent
        before `now` follow the previous plan. Call `process_events` next, in the same thread, for the new
        deadline.
        """

    @abstractmethod
    def process_events(self, readable: Iterable[int], polled_at: float) -> float:
        """Read the `readable` descriptors, do the work that is due, and return the next deadline.

        `polled_at` is when the poll that returned `readable` began. It and the deadline are Unix times.
        """

    @abstractmethod
    def read_kernel_counters(self) -> None:
        """Update the statistics from the kernel's packet counters."""

    def resume_measurements(self, node_name: str, report_path: Path) -> None:
        """Continue the report of this run's previous shaper of `node_name`, and record the downtime."""
        self._node_name = node_name
        with suppress(OSError, ValueError, LookupError):
            previous = json.loads(report_path.read_bytes())
            state = previous["state"]
            if state["run"] == [node_name, self.start, self.speed]:
                for link in self.link_statistics:
                    link.restore_state(state["gauges"].get(link.receiver, {}))
                self._previous_overrun_count = previous["overruns"]
                self._final_measurements = previous["final"] if state["end"] == self._duration else None
                self._downtimes = state["downtimes"]
                if state["alive_until"] < (now := self._get_run_time()):
                    self._downtimes.append([node_name, "shaper-down", state["alive_until"], now])

    def _get_run_time(self) -> float:
        """Return the current scenario time, clamped between time zero and the duration."""
        return min(max(0.0, self.to_scenario_time(time.time())), self._duration)

    def _get_measurements(self) -> dict[str, Any]:
        late_intervals = [
            [link.receiver, "late-packets", *interval]
            for link in self.link_statistics
            for interval in link.late_intervals
        ]
        return {
            "overruns": self._previous_overrun_count + self.overrun_count,
            "links": [link.to_dict() for link in self.link_statistics if link.has_contacts],
            "deviations": self._downtimes + late_intervals,
        }

    def build_report(self) -> dict[str, Any]:
        """Return the content of the `--report` file and of `GET /report`."""
        report = {"shaper": self.kind, **self._get_measurements(), "final": self._final_measurements}
        if self._node_name:
            report["state"] = {
                "run": [self._node_name, self.start, self.speed],
                "end": self._duration,
                "alive_until": self._get_run_time(),
                "downtimes": self._downtimes,
                "gauges": {link.receiver: link.save_state() for link in self.link_statistics},
            }
        return report

    def run(self, stop_socket: socket.socket, report_path: Path | None) -> None:
        """Shape until `stop_socket` is readable. Write the report at the start, every second and at exit."""
        self.poller.register(stop_socket, select.EPOLLIN)
        due = next_report_at = 0.0
        last_report = None
        pending_write: Future[None] | None = None
        is_stopping = False
        # A write can block behind a node's fsync, and must not delay packets.
        with ThreadPoolExecutor(1) as writer:
            while not is_stopping:
                polled_at = time.time()
                ready = [fd for fd, _ in self.poller.poll(min(REPORT_INTERVAL_S, max(0.0, due - polled_at)))]
                is_stopping = stop_socket.fileno() in ready
                due = self.process_events((fd for fd in ready if fd != stop_socket.fileno()), polled_at)
                while is_stopping and due <= polled_at:
                    due = self.process_events((), time.time())  # Overdue packets must be counted as late.
                if (
                    self._final_measurements is None
                    and not ready
                    and min(polled_at, due) > self.to_unix_time(self._duration)
                ):
                    self.read_kernel_counters()
                    self._final_measurements = self._get_measurements()
                if is_stopping or time.monotonic() >= next_report_at:
                    next_report_at = time.monotonic() + REPORT_INTERVAL_S
                    self.read_kernel_counters()
                    if pending_write and (is_stopping or pending_write.done()):
                        pending_write = pending_write.result()
                    if report_path and not pending_write and (report := self.build_report()) != last_report:
                        pending_write, last_report = writer.submit(_write_report, report_path, report), report
        if pending_write:
            pending_write.result()


def open_stop_socket() -> socket.socket:
    """Return a socket that becomes readable on SIGTERM, SIGINT or SIGHUP, which then have no other effect."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reader
