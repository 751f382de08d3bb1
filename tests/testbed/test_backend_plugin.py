"""A backend that was written against the `Place` of release 0.1.0 is found and runs unchanged."""

import json
import sys
from signal import SIGKILL

import pytest

from dtnd.errors import UserError
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.testbed import places
from dtnd.testbed.run import run

# It uses only the released members of `Place` and of its `folder`, and inherits `status` and `record`.
PLUGIN_SOURCE = '''
import socket
import subprocess
import sys

from dtnd.errors import UserError
from dtnd.testbed.places import Place
from dtnd.testbed.places.local import claim_addresses

CALLS = []


class Unshaped(Place):
    """Runs the nodes on loopback with no shaper."""

    def __init__(self, network, folder):
        super().__init__(network=network, folder=folder)
        self.claim_socket, self.processes, self.killed = socket.socket(socket.AF_UNIX), {}, set()

    def prepare(self):
        CALLS.append("prepare")
        base = claim_addresses(self.claim_socket)
        nodes = {name: {"address": str(base + node.id)} for name, node in self.network.nodes.items()}
        self.folder.write_scenario(nodes=nodes)
        assert self.folder.scenario.parent == self.folder.path and self.folder.captures == {}

    def launch_seconds(self):
        CALLS.append("launch_seconds")
        return 3.0

    def start_node(self, name):
        command = [sys.executable, "-m", "dtnd", "node", self.folder.scenario, name]
        command += ["--start", repr(self.start), "--state", self.folder.state(name)]
        command += ["--learners", self.folder.learners]
        self.processes[name] = subprocess.Popen(command, pass_fds=[self.folder.lease])

    def launch(self, start):
        CALLS.append("launch")
        self.start = start
        for name in self.network.nodes:
            self.start_node(name)

    def check(self):
        CALLS.append("check")
        for name, process in self.processes.items():
            if name not in self.killed and process.poll() is not None:
                raise UserError(f"node {name} exited with status {process.returncode}")

    def reports(self):
        CALLS.append("reports")
        return [{"shaper": "none", "overruns": 0, "links": []}]

    def stop(self):
        CALLS.append("stop")
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait()

    def close(self):
        CALLS.append("close")
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.claim_socket.close()


class UnshapedWithFaults(Unshaped):
    def signal(self, name, number):
        CALLS.append(("signal", name, number))
        self.killed.add(name)
        self.processes[name].send_signal(number)

    def revive(self, name):
        if self.processes[name].poll() is None:
            return False
        CALLS.append(("revive", name))
        self.killed.remove(name)
        self.start_node(name)
        return True


PLACE = Unshaped
'''
TRAFFIC = {"from": "a", "to": "b", "size": 1000, "interval": 0.1, "count": 5}
KILL_FAULT = {"node": "b", "action": "kill", "at": 1, "for": 0.5}


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Install PLUGIN_SOURCE as the backend "unshaped", and yield its module."""
    (tmp_path / "unshaped.py").write_text(PLUGIN_SOURCE)
    monkeypatch.setattr(places, "__path__", [*places.__path__, str(tmp_path)])
    module_name = places.find_backend("unshaped").__module__
    yield sys.modules[module_name]
    del sys.modules[module_name], places.unshaped


def build_network(**top_level_keys):
    data = {"duration": 3, "nodes": {"a": {}, "b": {}}, "links": [{"between": ["a", "b"]}]}
    return Network(Scenario.model_validate(data | top_level_keys), "pair")


def test_a_plugin_is_found_by_module_name_and_runs_a_scenario(plugin, call_main, tmp_path):
    scenario_path = tmp_path / "pair.toml"
    scenario_path.write_text(format_scenario(flatten_network(build_network(traffic=[TRAFFIC]))))
    status, stderr = call_main("run", scenario_path, "--on", "unshaped", "--out", tmp_path / "out")
    assert not status, stderr
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["offered"], summary["delivered"], summary["shaper"]) == (5, 5, "none")
    assert plugin.CALLS[:4] == ["prepare", "launch_seconds", "launch", "check"]
    assert plugin.CALLS[-3:] == ["stop", "reports", "close"]


@pytest.mark.slow
def test_a_plugin_that_overrides_signal_and_revive_applies_faults(plugin):
    snapshots = []
    outcome = run(build_network(faults=[KILL_FAULT]), plugin.UnshapedWithFaults, snapshots.append)
    fault_calls = [call for call in plugin.CALLS if isinstance(call, tuple)]
    assert fault_calls == [("signal", "b", SIGKILL), ("revive", "b")]
    assert [(fault.node, fault.action) for fault in outcome.faults] == [("b", "kill")]
    assert [record.node for record in outcome.records] == [1, 2]
    assert snapshots[-1].nodes.keys() == {"a", "b"}


def test_faults_are_rejected_before_launch_if_a_plugin_does_not_override_signal(plugin):
    with pytest.raises(UserError, match="faults: this backend cannot apply them"):
        run(build_network(faults=[KILL_FAULT]), "unshaped")
    assert plugin.CALLS == []
