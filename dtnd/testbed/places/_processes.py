"""The base of the `local` and `netns` backends: nodes and shapers are child processes of the runner."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.system import linux
from dtnd.testbed.places import Place, read_report_files
from dtnd.testbed.run_directory import RunDirectory

STOP_TIMEOUT_S = 60.0
_STARTUP_CPU_S = 0.6
"""The approximate CPU time that one process needs to start on a slow machine."""
_LOG_TAIL_BYTES = 4000


def estimate_startup_seconds(process_count: int) -> float:
    """Return the expected real seconds for `process_count` processes to start on the available CPUs."""
    return 1.0 + _STARTUP_CPU_S * process_count / len(os.sched_getaffinity(0))


def extract_exit_cause(log: str) -> str:
    """Return the error message that ends a process's `log`, or else its last lines."""
    lines = log.strip().splitlines()
    if not lines:
        return "it logged nothing"
    if lines[-1].startswith("dtnd: "):
        return lines[-1].removeprefix("dtnd: ")
    return "its log ends:\n" + "\n".join(f"  {line}" for line in lines[-8:])


@dataclass
class _Child:
    label: str
    """Names the process in error messages."""
    process: subprocess.Popen[bytes]
    log_path: Path
    fault_signal: signal.Signals | None = None
    """The signal with which a fault terminated the process."""

    def check_exit_status(self) -> None:
        """Raise UserError if the process has exited, unless a fault caused that."""
        status = self.process.poll()
        if status is not None and not (self.fault_signal and status in (0, -self.fault_signal)):
            raise self.build_exit_error()

    def build_exit_error(self) -> UserError:
        status = self.process.returncode
        reason = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        with self.log_path.open("rb") as log:
            log.seek(max(0, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            cause = extract_exit_cause(log.read().decode(errors="replace"))
        return UserError(f"{self.label} {reason}: {cause}")


def _stop_children(children: Collection[_Child]) -> None:
    """Send SIGTERM to all `children` and wait. Raise UserError if one fails or exceeds STOP_TIMEOUT_S."""
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + STOP_TIMEOUT_S
    for child in children:
        try:
            child.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise UserError(
                f"{child.label} did not stop within {STOP_TIMEOUT_S:g} s; the machine may be overloaded"
            ) from None
        # A process that had not yet installed its SIGTERM handler has no state to lose.
        if child.process.returncode not in (0, -signal.SIGTERM, -(child.fault_signal or 0)):
            raise child.build_exit_error()


class ProcessBackend(Place):
    """Runs nodes and shapers as child processes, which the kernel kills if the runner dies."""

    def __init__(self, network: Network, directory: RunDirectory) -> None:
        super().__init__(network, directory)
        self._cleanup = ExitStack()
        """A subclass's resources, which `close` releases after every process has exited."""
        self._node_processes: dict[str, _Child] = {}
        self._shaper_processes: list[_Child] = []
        self._report_paths: list[Path] = []
        self._standbys: dict[str, subprocess.Popen[bytes]] = {}
        """The pre-started next process of each node that will return from a kill or restart fault."""
        self._standby_factories: dict[str, Callable[[], subprocess.Popen[bytes]]] = {}
        self._remaining_restarts = Counter(
            fault.node
            for fault in network.scenario.faults
            if fault.action != "pause" and fault.end_time < network.duration
        )

    def _list_children(self) -> list[_Child]:
        return [*self._node_processes.values(), *self._shaper_processes]

    def _start_process(
        self, arguments: list[str], log_path: Path, enter: Callable[[], None] | None, stdin: int
    ) -> subprocess.Popen[bytes]:
        """Start `python -m ARGUMENTS`. `enter` is called in the child, to join a network namespace."""
        parent_pid = os.getpid()

        def configure_child() -> None:
            linux.set_parent_death_signal(parent_pid)
            if enter:
                enter()

        with log_path.open("ab") as log:
            # A separate process group gets no signals from the terminal, so `stop` controls the order.
            return subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdin=stdin,
                stdout=log,
                stderr=log,
                pass_fds=[self.folder.lease],
                process_group=0,
                preexec_fn=configure_child,
            )

    def _start_child(self, label: str, arguments: list[str], enter: Callable[[], None] | None) -> _Child:
        log_path = self.folder.path / f"{len(self._list_children())}.log"
        return _Child(label, self._start_process(arguments, log_path, enter, subprocess.DEVNULL), log_path)

    def start_node(self, name: str, start: float, enter: Callable[[], None] | None = None) -> None:
        """Start node `name` with time zero at the Unix time `start`, and a standby if it will restart."""
        arguments = [
            *("node", str(self.folder.scenario), name, "--start", repr(start)),
            *("--state", str(self.folder.state(name)), "--learners", str(self.folder.learners)),
        ]
        if self.folder.captures:
            arguments += ["--capture", str(self.folder.captures[name])]
        self._node_processes[name] = child = self._start_child(f"node {name}", ["dtnd", *arguments], enter)
        self._standby_factories[name] = partial(
            self._start_process, ["dtnd.cli.standby", *arguments], child.log_path, enter, subprocess.PIPE
        )
        if self._remaining_restarts[name]:
            self._standbys[name] = self._standby_factories[name]()

    def signal(self, name: str, number: signal.Signals) -> None:
        child = self._node_processes[name]
        child.check_exit_status()
        child.process.send_signal(number)
        if number in (signal.SIGKILL, signal.SIGTERM):
            child.fault_signal = number

    def revive(self, name: str) -> bool:
        child = self._node_processes[name]
        if child.process.poll() is None:
            return False
        child.check_exit_status()
        child.process = (
            self._standbys.pop(name) if name in self._standbys else self._standby_factories[name]()
        )
        child.fault_signal = None
        assert child.process.stdin
        with suppress(BrokenPipeError), child.process.stdin as trigger:
            trigger.write(b"\n")
        self._remaining_restarts[name] -= 1
        if self._remaining_restarts[name] > 0:
            self._standbys[name] = self._standby_factories[name]()
        return True

    def start_shaper(self, title: str, arguments: list[str], enter: Callable[[], None] | None = None) -> None:
        """Start `python -m ARGUMENTS REPORT_PATH`. `title` names the shaper in error messages."""
        self._report_paths.append(self.folder.path / f"shaper-{len(self._report_paths)}.json")
        self._shaper_processes.append(
            self._start_child(title, [*arguments, str(self._report_paths[-1])], enter)
        )

    def check(self) -> None:
        for child in self._list_children():
            child.check_exit_status()

    def reports(self) -> list[dict[str, Any]] | None:
        return read_report_files(self._report_paths)

    def stop(self) -> None:
        _stop_children(self._node_processes.values())
        _stop_children(self._shaper_processes)

    def close(self) -> None:
        processes = [*(child.process for child in self._list_children()), *self._standbys.values()]
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()
        self._cleanup.close()
