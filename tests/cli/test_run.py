"""End-to-end tests of `dtnd run`."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import DTND, wait_until

SCENARIO = """
duration = 30
speed = 20
[nodes.earth]
[nodes.mars]
[[links]]
between = ["earth", "mars"]
rate = "1 Mbit/s"
delay = 2
[[traffic]]
from = "earth"
to = "mars"
size = "10 kB"
interval = 1
count = 3
"""
LONG_DURATION = ("--set", "duration=100h")


class RunLauncher:
    """Starts `dtnd run` processes with a private TMPDIR, which identifies their children."""

    def __init__(self, directory):
        self.scenario, self.temporary_directory = directory / "s.toml", directory / "t"
        self.scenario.write_text(SCENARIO)
        self.temporary_directory.mkdir()
        self.processes = []

    def start(self, *arguments, prefix=(), stderr=subprocess.PIPE):
        command = [*prefix, *DTND, "run", self.scenario, *arguments]
        environment = os.environ | {"TMPDIR": str(self.temporary_directory), "TERM": "xterm"}
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment, start_new_session=True
        )
        self.processes.append(process)
        return process

    def start_and_wait(self, *arguments):
        """Start a run, and return its process after the first progress line."""
        process = self.start(*arguments)
        assert any("offered" in line for line in process.stderr)
        return process

    def find_children(self):
        """Return the arguments, by process id, of each process that uses the private TMPDIR."""
        children = {}
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if str(self.temporary_directory) in (line := (path / "cmdline").read_text(errors="replace")):
                    children[int(path.name)] = line.split("\0")
        return children

    def list_leftovers(self):
        """Return the child processes and temporary files that still exist."""
        return [*self.find_children().values(), *self.temporary_directory.iterdir()]


@pytest.fixture
def launcher(tmp_path_factory):
    launcher = RunLauncher(tmp_path_factory.mktemp("run"))
    yield launcher
    for process in launcher.processes:
        process.kill()
        process.wait()


def test_sigint_prints_partial_results_and_cleans_up(launcher):
    process = launcher.start_and_wait("--json", *LONG_DURATION)
    os.killpg(process.pid, signal.SIGINT)
    output, stderr = process.communicate()
    assert process.returncode == 130, stderr
    summary = json.loads(output)
    assert summary["shaper"] == "relay"
    assert 0 < summary["until_s"] < 360_000
    assert launcher.list_leftovers() == []


def test_killing_the_runner_removes_its_processes_and_files(launcher):
    process = launcher.start_and_wait(*LONG_DURATION)
    assert len(launcher.find_children()) == 4
    process.kill()
    assert wait_until(lambda: not launcher.list_leftovers())


def test_a_node_that_cannot_start_fails_the_run_with_its_cause(launcher):
    process = launcher.start("--set", "nodes.mars.control_port=1113")
    stderr = process.communicate()[1]
    assert process.returncode == 2
    assert "1113" in stderr
    assert "Traceback" not in stderr
    assert launcher.list_leftovers() == []


@pytest.mark.slow
def test_two_concurrent_runs_deliver_all_bundles(launcher, tmp_path):
    for process in [launcher.start("--json", "--speed", "5", "--out", tmp_path / name) for name in "ab"]:
        output, stderr = process.communicate()
        assert process.returncode == 0, stderr
        summary = json.loads(output)
        assert summary["offered"] == summary["delivered"] == 3
        assert summary["latency_median_s"] >= 2
        assert [link["planned_delay_s"] for link in summary["links"]] == [2, 2]
    assert (tmp_path / "a" / "report.html").is_file()
    assert launcher.list_leftovers() == []


@pytest.mark.slow
def test_a_node_that_dies_fails_the_run(launcher):
    process = launcher.start_and_wait(*LONG_DURATION)
    (mars,) = [pid for pid, arguments in launcher.find_children().items() if "mars" in arguments]
    os.kill(mars, signal.SIGKILL)
    assert "node mars was ended by signal 9" in process.communicate()[1]
    assert (process.returncode, launcher.list_leftovers()) == (2, [])


@pytest.mark.slow
def test_a_late_relay_fails_the_run_and_names_a_speed(launcher):
    process = launcher.start_and_wait("--json", "--set", "duration=120", "--set", "traffic.0.count=100")
    (relay,) = [
        pid
        for pid, arguments in launcher.find_children().items()
        if "dtnd.testbed.shapers.relay" in arguments
    ]
    os.kill(relay, signal.SIGSTOP)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1.5)
    os.kill(relay, signal.SIGCONT)
    output, stderr = process.communicate()
    assert (process.returncode, json.loads(output)["timing"]["valid"]) == (2, False)
    assert "try --speed" in stderr


def suspend_processes(process_ids, seconds):
    for process_id in process_ids:
        os.kill(process_id, signal.SIGSTOP)
    time.sleep(seconds)
    for process_id in process_ids:
        os.kill(process_id, signal.SIGCONT)


@pytest.mark.slow
def test_a_runner_suspended_across_a_fault_fails_and_still_writes_its_results(launcher, tmp_path):
    launcher.scenario.write_text(SCENARIO + '[[faults]]\nnode = "mars"\nat = 40\naction = "kill"\n')
    process = launcher.start_and_wait(
        "--json", "--out", tmp_path, "--set=duration=100", "--set=traffic.0.count=100"
    )
    suspend_processes([process.pid], 5.5)
    output, stderr = process.communicate()
    summary = json.loads(output)
    assert process.returncode == 2 and "try --speed" in stderr.splitlines()[-1]
    assert summary["faults"][0]["start_s"] is None
    assert summary["timing"]["error"] in summary["warnings"]
    assert "INVALID" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("contacts", "exit_status"), [("[[40, 60]]", 2), ("[[40, 150]]", 0)])
def test_suspending_every_process_fails_the_run_only_if_a_contact_is_missed(launcher, contacts, exit_status):
    process = launcher.start_and_wait("--json", "--set=duration=150", f"--set=links.0.contacts={contacts}")
    suspend_processes([process.pid, *launcher.find_children()], 3.5)
    output, stderr = process.communicate()
    summary = json.loads(output)
    assert (process.returncode, summary["delivered"]) == (exit_status, 0 if exit_status else 3), stderr
    assert {deviation["node"] for deviation in summary["timing"]["deviations"]} == {"earth", "mars"}
    assert any("suspended or overloaded" in warning for warning in summary["warnings"])


@pytest.mark.slow
def test_a_permanently_killed_source_has_the_simulators_offered_count(launcher):
    launcher.scenario.write_text(SCENARIO + '[[faults]]\nnode = "earth"\nat = 15\naction = "kill"\n')
    process = launcher.start("--json", "--speed=10", "--set=traffic.0.interval=10")
    summary = json.loads(process.communicate()[0])
    assert [summary[key] for key in ("offered", "created", "missed", "delivered")] == [3, 2, 1, 2]
    assert summary["goodput"] <= 1


@pytest.mark.slow
def test_a_terminal_gets_the_live_view(launcher):
    master_fd, slave_fd = pty.openpty()
    process = launcher.start(*LONG_DURATION, stderr=slave_fd)
    os.close(slave_fd)
    terminal_output = b""
    while not all(
        text in terminal_output for text in (b"3 delivered", b"earth - mars", b"buffer", b"(Non-Congested)")
    ):
        terminal_output += os.read(master_fd, 2**16)
    process.terminate()
    with suppress(OSError):
        while os.read(master_fd, 2**16):
            pass
    os.close(master_fd)
    assert "delivered" in process.communicate()[0]


def test_netns_without_root_names_the_remedy(launcher):
    prefix = ["setpriv", "--bounding-set=-net_admin", "--inh-caps=-all"] if os.geteuid() == 0 else []
    process = launcher.start("--on", "netns", prefix=prefix)
    assert "needs root; use sudo" in process.communicate()[1]
    assert process.returncode == 2
