"""A scenario's [[faults]] on real daemons."""

import json
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.testbed.faults import FaultInjector, check_fault_support
from dtnd.testbed.places import Place
from tests.support import run_cli

CHAIN_SCENARIO = """
duration = 16
[nodes.a]
[nodes.b]
[nodes.c]
[nodes.d]
[[links]]
between = ["a", "b"]
[[links]]
between = ["b", "c"]
[[traffic]]
from = "a"
to = "c"
size = 1000
interval = 0.1
count = 40
"""


def write_scenario(directory, *faults):
    """Write the chain with `faults`, each (node, action, start, downtime or None), and return its path."""
    tables = [
        f'[[faults]]\nnode = "{node}"\naction = "{action}"\nat = {at}\n'
        + (f"for = {downtime}\n" if downtime else "")
        for node, action, at, downtime in faults
    ]
    (directory / "faults.toml").write_text(CHAIN_SCENARIO + "".join(tables))
    return directory / "faults.toml"


class RecordingBackend:
    """Records each call of `Place.signal` and `Place.revive` with the scenario time `now`."""

    def __init__(self, network):
        self.network, self.now, self.calls = network, 0, []

    def signal(self, name, number):
        self.calls.append((self.now, number))

    def revive(self, name):
        self.calls.append((self.now, "start"))
        return True


@pytest.mark.parametrize(
    ("faults", "expected_calls"),
    [
        ([("kill", 1, None)], [(1, SIGKILL)]),
        ([("restart", 0, None)], [(0, SIGTERM), (0, "start")]),
        ([("pause", 1, 3), ("pause", 2, 5)], [(1, SIGSTOP), (7, SIGCONT)]),
        ([("kill", 1, 5), ("restart", 2, None)], [(1, SIGKILL), (6, "start")]),
        ([("pause", 1, 2), ("restart", 2, 4)], [(1, SIGSTOP), (2, SIGTERM), (2, SIGCONT), (6, "start")]),
        ([("pause", 1, None)], [(1, SIGSTOP), (float("inf"), SIGKILL)]),
    ],
)
def test_a_node_is_down_or_paused_while_any_of_its_faults_lasts(tmp_path, faults, expected_calls):
    backend = RecordingBackend(load(write_scenario(tmp_path, *(("b", *fault) for fault in faults))))
    injector, backend.now = FaultInjector(backend), -1
    while backend.now < float("inf"):
        backend.now = injector.apply_due_faults(backend.now)
    injector.kill_paused_nodes()
    assert backend.calls == expected_calls


def test_faults_are_listed_with_the_times_of_their_signals(tmp_path):
    faults = ("a", "pause", 1, 2), ("b", "kill", 2, 5), ("c", "kill", 12, None), ("d", "kill", 20, None)
    injector = FaultInjector(RecordingBackend(load(write_scenario(tmp_path, *faults))))
    for now in (0, 5, 9):
        injector.apply_due_faults(now)
    spans = [(fault.node, fault.start_s, fault.end_s) for fault in injector.list_applied(16)]
    killed = "b", pytest.approx(5, abs=1), pytest.approx(9, abs=1)
    assert spans == [("a", None, None), killed, ("c", None, None)]


def test_a_backend_that_cannot_signal_nodes_rejects_faults(tmp_path):
    with pytest.raises(UserError, match="faults: this backend cannot apply them"):
        check_fault_support(load(write_scenario(tmp_path, ("b", "kill", 1, None))), Place)


@pytest.mark.slow
def test_a_run_with_every_fault_action_delivers_every_message(tmp_path):
    faults = ("b", "kill", 1.05, 2), ("a", "restart", 2.05, 1), ("c", "pause", 0.5, 4), ("d", "kill", 1, None)
    result = run_cli("run", write_scenario(tmp_path, *faults), "--json", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["offered"] == summary["delivered"] == 40 and summary["latency_median_s"] > 1
    assert "counters do not match" not in result.stderr
    assert [(fault["node"], fault["end_s"] is None) for fault in summary["faults"]] == [
        *(("c", False), ("d", True), ("b", False), ("a", False))
    ]
    assert all(fault["start_s"] >= fault["planned_start_s"] for fault in summary["faults"])
