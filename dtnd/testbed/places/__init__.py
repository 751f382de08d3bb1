"""Backends that run nodes and shapers. `--on NAME` selects the class `PLACE` of the module `NAME` here."""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from signal import Signals
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.network import Network
from dtnd.testbed.run_directory import RunDirectory


class Place(ABC):
    """A backend: starts, monitors and removes one run's nodes and shapers. The runner owns the clock.

    The runner calls `prepare`, `launch_seconds` and `launch`; then `check`, `reports` and `status`
    repeatedly; then `stop`, `reports` and `record`. It calls `signal` and `revive` to apply faults, and it
    always calls `close`. If time zero passes before every node and shaper is ready, it closes the backend
    and retries with a new one.

    Third-party backends subclass this, so every member keeps its name from release 0.1.0.
    """

    def __init__(self, network: Network, folder: RunDirectory) -> None:
        self.network = network
        """The scenario to run."""
        self.folder = folder
        """The run directory, with the scenario file and each node's state directory."""

    @abstractmethod
    def prepare(self) -> None:
        """Do all setup that does not need time zero. Raise UserError, with a remedy, if that fails."""

    @abstractmethod
    def launch_seconds(self) -> float:
        """Return the expected real seconds from `launch` until every process is ready."""

    @abstractmethod
    def launch(self, start: float) -> None:
        """Start every shaper and node, with time zero at the Unix time `start`."""

    @abstractmethod
    def check(self) -> None:
        """Raise UserError, with the cause from its log, if a node or shaper has exited unexpectedly."""

    @abstractmethod
    def reports(self) -> list[dict[str, Any]] | None:
        """Return each shaper's latest `dtnd shaper --report` output, or None until all have written one."""

    async def status(self, name: str) -> dict[str, Any] | None:
        """Return node `name`'s status, or None if it does not respond. Not called for third-party nodes."""
        from dtnd.daemon.client import connect

        try:
            async with connect(self.folder.state(name)) as node:
                return await node.status()
        except (UserError, OSError):
            return None

    def signal(self, name: str, number: Signals) -> None:
        """Send SIGKILL, SIGTERM, SIGSTOP or SIGCONT to node `name` for a fault, without waiting.

        After SIGKILL or SIGTERM, `check` and `stop` must accept an exit by that signal.
        The runner rejects a scenario with faults unless the backend overrides this; override `revive` too.
        """
        raise NotImplementedError

    def revive(self, name: str) -> bool:
        """Restart node `name` after SIGKILL or SIGTERM, with the same state directory and time zero.

        Return False if its process has yet to exit. The runner then calls again.
        """
        raise NotImplementedError

    @abstractmethod
    def stop(self) -> None:
        """Stop all nodes at once with SIGTERM and wait; then stop the shapers, which write a final report."""

    def record(self, name: str) -> RunRecord:
        """Return a stopped node's run record, which is empty if a fault killed it before its first commit."""
        from dtnd.storage.run_record import NoRecordError, read_record

        try:
            return read_record(self.folder.state(name))
        except NoRecordError:
            return RunRecord(self.network.nodes[name].id)

    @abstractmethod
    def close(self) -> None:
        """Release all remaining resources, whichever of the other calls succeeded."""


def read_report_files(paths: Iterable[Path]) -> list[dict[str, Any]] | None:
    """Return the decoded shaper reports at `paths`, or None if one does not exist yet."""
    try:
        return [json.loads(path.read_bytes()) for path in paths]
    except FileNotFoundError:
        return None


def find_backend(name: str) -> type[Place]:
    """Return the backend class for `--on name`. Raise UserError if there is none."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    if name not in names:
        raise UserError(f"--on {name}: there is no such backend; {format_suggestion(name, names)}")
    backend_class: type[Place] = import_module(f"{__name__}.{name}").PLACE
    return backend_class
