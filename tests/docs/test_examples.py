"""Run the examples that the manual shows, extracted from its Markdown."""

import csv
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import dtnd
from dtnd.scenario.load import load
from tests.docs.pages import DOCS, PAGES, find_code_blocks, find_toml_files, parse_page
from tests.support import run_cli

STUDY_FILE = "buffers-study.toml"
SCENARIO_EXAMPLES = [(page, name) for page in PAGES for name in find_toml_files(page) if name != STUDY_FILE]
SCRIPT_TIMEOUT_S = 240


def write_example_files(page, directory):
    """Write the TOML examples of `page` to `directory`, with the plan and modules that they refer to."""
    files = find_toml_files(page)
    if page.name == "scenarios.md":
        (files["passes.csv"],) = find_code_blocks(page, "csv")
    if page.name == "extending.md":
        files["fresher.py"], files["keep_own.py"] = find_code_blocks(page, "python")
    for name, content in files.items():
        (directory / name).write_text(content)


def assign_free_ports(scenario_path):
    """Move the scenario's nodes off the default ports, which concurrent tests may be using."""
    with socket.socket(type=socket.SOCK_DGRAM) as ltp, socket.socket(type=socket.SOCK_DGRAM) as control:
        ltp.bind(("127.0.0.1", 0))
        control.bind(("127.0.0.1", 0))
        ports = f"ltp_port = {ltp.getsockname()[1]}\ncontrol_port = {control.getsockname()[1]}\n"
    scenario_path.write_text(f"{scenario_path.read_text()}[defaults]\nmetrics_port = 0\n{ports}")


def run_shell_script(commands, directory):
    """Run `commands` in one bash process, which must succeed, and return its output.

    Background jobs that the commands leave running are killed.
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output_path = directory / "script.log"
    with output_path.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", "\n".join(commands)],
            cwd=directory,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        shell.wait(SCRIPT_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    assert shell.returncode == 0, output_path.read_text()
    return output_path.read_text()


@pytest.mark.parametrize(("page", "name"), SCENARIO_EXAMPLES, ids=[name for _, name in SCENARIO_EXAMPLES])
def test_scenario_example_loads_and_simulates(page, name, tmp_path, monkeypatch):
    write_example_files(page, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    network = load(tmp_path / name)
    if network.scenario.duration:
        assert dtnd.simulate(network).balanced


def test_python_examples_are_only_on_tested_pages():
    pages = {page.name for page in PAGES if find_code_blocks(page, "python")}
    assert pages == {"applications.md", "extending.md", "running.md"}


def test_simulation_example_prints_the_summary(capsys):
    (example,) = find_code_blocks(DOCS / "running.md", "python")
    exec(example, {})
    summary = dtnd.simulate("earth-mars", seed=2, overrides={"defaults.router": "epidemic"})
    assert capsys.readouterr().out == f"{summary.delivery_ratio} {summary.sources['base'].latency_mean_s}\n"


@pytest.mark.slow
def test_tutorial_runs_from_scenario_to_comparison(tmp_path):
    page = DOCS / "tutorial.md"
    write_example_files(page, tmp_path)
    assign_free_ports(tmp_path / "mission.toml")
    installation, *commands = find_code_blocks(page, "sh")
    assert "pip install" in installation

    run_shell_script(commands, tmp_path)

    summary = json.loads((tmp_path / "results/first/summary.json").read_text())
    assert summary["delivery_ratio"] == pytest.approx(0.42, abs=0.05)
    assert summary["dropped"] == {}
    assert [path.read_text() for path in (tmp_path / "inbox").iterdir()] == ["Drive 10 m north.\n"]
    with (tmp_path / "results/compare-mission/runs.csv").open() as runs_file:
        ratios = [float(run["delivery_ratio"]) for run in csv.DictReader(runs_file) if run["seed"] == "1"]
    assert ratios[0] < ratios[1] < ratios[2]


@pytest.mark.slow
def test_application_examples_exchange_bundles(tmp_path):
    page = DOCS / "applications.md"
    write_example_files(page, tmp_path)
    assign_free_ports(tmp_path / "pair.toml")
    commands = [
        token.content if token.info == "sh" else f"python -c {shlex.quote(token.content)}"
        for token in parse_page(page)
        if token.type == "fence" and token.info in ("sh", "python")
    ]

    output = run_shell_script(commands, tmp_path)

    assert "ipn:1.7 b'hello'" in output
    assert "'error': ''" in output
    payloads = [path.read_text() for path in (tmp_path / "received").iterdir()]
    assert len(payloads) == 2
    assert (tmp_path / "pair.toml").read_text() in payloads


@pytest.mark.slow
def test_plug_in_examples_run_in_the_simulator_and_on_daemons(tmp_path):
    page = DOCS / "extending.md"
    write_example_files(page, tmp_path)

    run_shell_script(find_code_blocks(page, "sh"), tmp_path)

    for backend in ("simulated", "real"):
        summary = json.loads((tmp_path / backend / "summary.json").read_text())
        assert (summary["offered"], summary["delivered"]) == (3, 3)


@pytest.mark.slow
def test_study_example_runs_every_case(tmp_path):
    write_example_files(DOCS / "experiments.md", tmp_path)

    result = run_cli("study", STUDY_FILE, "--seeds", 1, "--set", "duration=2h", "--out", "out", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    with (tmp_path / "out/runs.csv").open() as runs_file:
        assert len(list(csv.DictReader(runs_file))) == 6
