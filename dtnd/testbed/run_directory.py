"""The temporary directory of one run, which is removed when the run ends."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtnd.scenario import save
from dtnd.scenario.network import Network
from dtnd.testbed.keys import write_keys


class RunDirectory:
    """Contains each node's state directory and keys, and the scenario that all nodes and shapers read.

    A backend accesses it as `Place.folder`, so the public members keep their names from release 0.1.0.
    """

    def __init__(
        self,
        network: Network,
        learned: Mapping[str, dict[str, Any]] | None = None,
        capture_directory: Path | None = None,
    ) -> None:
        self._network = network
        self.path = Path(tempfile.mkdtemp(prefix="dtnd-run-"))
        # This process reads end-of-file when the last holder of the pipe exits, even by SIGKILL.
        self._cleanup_process = subprocess.Popen(
            ["sh", "-c", 'read -r _; exec rm -rf -- "$0"', self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._cleanup_process.stdin
        self.lease = self._cleanup_process.stdin.fileno()
        """The directory exists while any process has this file descriptor open."""
        self.scenario = self.path / "scenario.toml"
        """The path of the scenario file, which exists after `write_scenario`."""
        self.learners = self.path / "learners.json"
        """For `dtnd node --learners`, in the format of the learners.json that a run saves."""
        self.learners.write_text(json.dumps({"format": 1, "nodes": dict(learned or {})}))
        for name in network.nodes:
            self.state(name).mkdir(mode=0o700)
        write_keys(network, lambda name: self.state(name) / "keys")
        self.captures = {
            name: capture_directory.resolve() / f"{name}.pcap" for name in network.nodes if capture_directory
        }
        """For `dtnd node --capture`, which appends, so that one file spans a node's restarts."""
        for path in self.captures.values():
            path.unlink(missing_ok=True)

    def state(self, name: str) -> Path:
        """Return node `name`'s state directory, named by node number to keep Unix socket paths short."""
        return self.path / str(self._network.nodes[name].id)

    def write_scenario(self, nodes: Mapping[str, Mapping[str, Any]]) -> None:
        """Write the file `scenario`. `nodes` maps node names to keys to override, such as `address`."""
        data = save.flatten_network(self._network)
        data.pop("start", None)
        for name, overrides in nodes.items():
            data["nodes"][name] |= overrides
        self.scenario.write_text(save.format_scenario(data), encoding="utf-8")

    def close(self) -> None:
        """Remove the directory, even if another process still has `lease` open."""
        self._cleanup_process.communicate(b"\n")
