"""Each router, each controller and the examples, run through the command line."""

import json
import os
from itertools import cycle
from pathlib import Path

import pytest

from dtnd.agent.registry import CONTROLLERS, ROUTERS
from tests.support import run_cli

ROOT = Path(__file__).parents[2]

RELAY_SCENARIO = """
duration = "100s"
speed = 10
[defaults.settings.rrcc]
renewal = "10s"  # Its limit starts at one replica per contact, and these links never close.
[nodes.a]
[nodes.relay]
[nodes.b]
[[links]]
between = ["a", "relay"]
rate = "1 Mbit/s"
delay = "0.5s"
[[links]]
between = ["relay", "b"]
rate = "1 Mbit/s"
delay = "0.5s"
[[traffic]]
from = ["a", "b"]
to = ["a", "b"]
size = "2 kB"
interval = "2s"
start = "5s"
count = 10
"""


def run_scenario(*arguments):
    """Run `dtnd` with `arguments` in the repository's root, and return the summary."""
    # As for the installed command, the working directory is not on `sys.path` at start.
    process = run_cli(*arguments, "--json", cwd=ROOT, env=os.environ | {"PYTHONSAFEPATH": "1"})
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("router", "congestion"), list(zip(ROUTERS, cycle(reversed(CONTROLLERS)))))
def test_each_algorithm_delivers_through_a_relay(tmp_path, router, congestion):
    assert len(ROUTERS) >= len(CONTROLLERS)
    (tmp_path / "relay.toml").write_text(RELAY_SCENARIO)
    options = "--set", f"defaults.router={router}", "--set", f"defaults.congestion={congestion}"
    summary = run_scenario("run", tmp_path / "relay.toml", *options)
    assert summary["balanced"]
    assert summary["corrupted"] == summary["duplicates"] == 0
    # smart-paper discards bundles at random, even with free capacity.
    assert summary["delivered"] >= (1 if congestion == "smart-paper" else 10)


@pytest.mark.parametrize("command", ["sim", pytest.param("run", marks=pytest.mark.slow)])
def test_the_examples_deliver_only_through_the_ferry(command):
    summary = run_scenario(command, "examples/ferry.toml")
    assert summary["delivered"] == 18
    assert summary["nodes"]["stroller"]["received"] == 0


def test_the_example_controller_drops_only_replicas():
    options = "--set", "defaults.router=epidemic", "--set", "nodes.stroller.buffer=30kB"
    summary = run_scenario("sim", "examples/ferry.toml", *options)
    assert (summary["delivered"], summary["dropped"]) == (18, {"replica": 15})


@pytest.mark.parametrize("name", ["fresher.py", "keep_own.py"])
def test_the_manual_contains_the_example_source(name):
    assert (ROOT / "examples" / name).read_text() in (ROOT / "docs" / "extending.md").read_text()
