"""`dtnd run --on docker`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DTND, wait_until
from tests.testbed.deploy.docker_support import (
    BASE_IMAGE,
    ENVIRONMENT,
    POLL_INTERVAL_S,
    check_cli,
    read_cli_json,
    require_docker,
    run_command,
)

ROOT = Path(__file__).parents[2]
SCENARIO_TEMPLATE = """
duration = {duration}
[nodes.earth]
[nodes.mars]
{mars}
[[links]]
between = ["earth", "mars"]
delay = "0.5s"
open = true
"""
PROBE_SCRIPT = """
import socket, sys, time
time.sleep(max(0, float(open("/testbed/start").read()) + 1 - time.time()))
started_at = time.time()
socket.socket().connect_ex(("earth", 9))
sys.exit(f"shaped: {time.time() - started_at >= 1}")
"""


def list_run_resources(directory):
    """Return the containers and networks of the runs whose run directories are in `directory`."""
    options = "--filter=label=dtnd.run", '--format={{.ID}} {{.Label "dtnd.run"}}'
    lines = (
        run_command("docker", "ps", "--all", *options).stdout
        + run_command("docker", "network", "ls", *options).stdout
    )
    return [line for line in lines.splitlines() if f" {directory}/" in line]


@pytest.fixture
def docker_environment(tmp_path):
    """Yield an environment that puts run directories in `tmp_path`; then assert that none is left."""
    require_docker()
    yield ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    assert list_run_resources(tmp_path) == []


def test_an_unreachable_docker_daemon_is_reported_with_a_remedy(tmp_path):
    environment = ENVIRONMENT | {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    message = check_cli("run", "earth-mars", "--on", "docker", env=environment, expected_status=2).stderr
    assert "install and start Docker" in message and "--on local" in message and "Traceback" not in message


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_earth_mars_from_an_installed_wheel_matches_the_simulator(tmp_path, docker_environment):
    run_command(
        sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT
    )
    (wheel,) = tmp_path.glob("*.whl")
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "lib", wheel
    )
    wheel_options = {
        "env": docker_environment | {"PYTHONPATH": str(tmp_path / "lib")},
        "cwd": tmp_path,
    }
    # The first deliveries are at 20,000 s.
    arguments = "earth-mars", "--set", "duration=23000"
    simulated = read_cli_json("sim", *arguments)
    summary = read_cli_json("run", *arguments, "--on", "docker", **wheel_options)
    assert (
        summary["delivered"] == pytest.approx(simulated["delivered"], rel=0.05)
        and simulated["delivered"] > 20
    )
    assert summary["balanced"] and not summary["corrupted"] and summary["shaper"] in ("netem", "tun")
    addresses = [f"--set=nodes.{name}.address=192.0.2.{n}" for n, name in enumerate(summary["nodes"], 1)]
    check_cli("deploy", "hosts", "earth-mars", *addresses, "--out", "hosts", **wheel_options)
    assert (tmp_path / "hosts" / "files" / "dtnd-node.service").exists()


@pytest.mark.slow
def test_a_third_party_image_is_shaped_and_its_failure_is_reported(tmp_path, docker_environment):
    mars = f"image = '{BASE_IMAGE}'\ncommand = ['python3', '-c', {json.dumps(PROBE_SCRIPT)}]"
    (tmp_path / "pair.toml").write_text(SCENARIO_TEMPLATE.format(duration=100, mars=mars))
    message = check_cli(
        "run", tmp_path / "pair.toml", "--on", "docker", env=docker_environment, expected_status=2
    ).stderr
    assert "node mars exited with status 1" in message and "shaped: True" in message


@pytest.mark.slow
def test_faults_are_applied_and_packets_are_captured(tmp_path, docker_environment):
    faults = [("kill", 1, 1), ("pause", 8, 2), ("restart", 9, 0)]
    tables = '[[traffic]]\nfrom = "earth"\nto = "mars"\nsize = 1000\ninterval = 1\ncount = 11\n'
    tables += "".join(
        f'[[faults]]\nnode = "mars"\naction = "{action}"\nat = {start}\nfor = {downtime}\n'
        for action, start, downtime in faults
    )
    (tmp_path / "pair.toml").write_text(SCENARIO_TEMPLATE.format(duration=25, mars="") + tables)
    options = "--on", "docker", "--capture", "--out", tmp_path / "out"
    summary = read_cli_json("run", tmp_path / "pair.toml", *options, env=docker_environment)
    assert (summary["delivered"], summary["duplicates"], summary["balanced"]) == (11, 0, True)
    assert (tmp_path / "out" / "earth.pcap").stat().st_size > 11_000


@pytest.mark.slow
def test_the_resources_of_killed_and_abandoned_runs_are_removed(tmp_path, docker_environment):
    (tmp_path / "pair.toml").write_text(SCENARIO_TEMPLATE.format(duration=1000, mars=""))
    # The resources that a run leaves after a power failure.
    label = f"--label=dtnd.run={tmp_path}/lost"
    network = run_command(
        "docker", "network", "create", "--internal", label, f"dtnd-test-lost-{os.getpid()}"
    ).stdout
    run_command(
        "docker", "create", label, "--network", network.strip(), BASE_IMAGE, "true", expected_status=None
    )
    runner = subprocess.Popen(
        [*DTND, "run", tmp_path / "pair.toml", "--on", "docker"], env=docker_environment
    )
    try:
        wait_until(lambda: list(tmp_path.glob("dtnd-run-*/*/app.sock")), 240)
        assert len(list_run_resources(tmp_path)) == 5
    finally:
        runner.send_signal(signal.SIGKILL)
        runner.wait()
    wait_until(
        lambda: not list_run_resources(tmp_path) and not list(tmp_path.glob("dtnd-run-*")),
        90,
        POLL_INTERVAL_S,
    )
