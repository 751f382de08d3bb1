import csv
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import DTND, run_cli, wait_until

SCENARIO = """
duration = 200
speed = 40
defaults.buffer = 5000
nodes = { a = {}, b = {} }
links = [{ between = ["a", "b"], rate = "10 kB/s", contacts = [[80, 160]] }]
traffic = [{ from = "a", to = "b", size = [500, 900], interval = [1, 9] }]
"""
CONTROLLER = """
from dtnd.agent.congestion.controller import Controller
import parameters

class Slow(Controller):
    period = parameters.PERIOD
"""
PLUGIN_ARGUMENTS = ["s.toml", "--vary", "defaults.congestion=none,mine.slow:Slow", "--seeds", "3", "--json"]


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "client/mine").mkdir(parents=True)
    for name, text in {"s.toml": SCENARIO, "mine/slow.py": CONTROLLER, "parameters.py": "PERIOD = 2"}.items():
        (tmp_path / "client" / name).write_text(text)
    return tmp_path / "client"


def run_compare(working_directory, *arguments):
    return run_cli("compare", *arguments, cwd=working_directory, timeout=600)


@pytest.mark.slow
def test_compare_writes_table_csv_plots_and_report(working_directory):
    result = run_compare(
        working_directory,
        "s.toml",
        "--vary",
        'traffic.0.interval=["1s","9s"],[1,3]',
        "--seeds",
        "3",
        "--jobs",
        "2",
    )
    assert result.returncode == 0, result.stderr
    assert "±" in result.stdout and "Paired differences from interval [1s, 9s]" in result.stdout
    output_directory = working_directory / "results/compare-s"
    with (output_directory / "runs.csv").open(newline="") as file:
        assert [row["seed"] for row in csv.DictReader(file)] == ["1", "2", "3"] * 2
    assert (output_directory / "plots/1-delivery-ratio.pdf").read_bytes().startswith(b"%PDF")
    assert (output_directory / "report.html").read_text().count("data:image/svg+xml") == len(
        list(output_directory.glob("plots/*.svg"))
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--vary", "defaults.bufer=1,2", "--jobs", "1"], "did you mean 'buffer'"),
        (["--vary", "seed=1,2"], "--first-seed"),
        (["--vary", "speed=1,1"], "same value twice"),
        (["--seeds", "1000000"], "the limit is"),
        (["--on", "local", "--jobs", "2"], "omit --jobs"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_no_files(working_directory, arguments, expected_message):
    result = run_compare(working_directory, "s.toml", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_message in result.stderr and not (working_directory / "results").exists()


def test_study_without_a_name_lists_built_in_studies():
    studies = json.loads(run_cli("study", "--json", check=True).stdout)["studies"]
    assert {"gamma", "episodes", "controllers", "ants"} < studies.keys()


@pytest.mark.slow
def test_editing_a_plugin_invalidates_only_its_cached_runs(working_directory):
    before = run_compare(working_directory, *PLUGIN_ARGUMENTS)
    assert "6 of 6 runs were already" in run_compare(working_directory, *PLUGIN_ARGUMENTS).stderr
    (working_directory / "parameters.py").write_text("PERIOD = 4.0")
    after = run_compare(working_directory, *PLUGIN_ARGUMENTS)
    assert "3 of 6 runs were already" in after.stderr and after.stdout != before.stdout
    assert "already" not in run_compare(working_directory, *PLUGIN_ARGUMENTS, "--fresh").stderr


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_worker_and_resumes(working_directory, signal_number):
    arguments = ["earth-mars", "--seeds", "40", "--jobs", "2", "--json", "--out", "o"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*DTND, "compare", *arguments], cwd=working_directory, start_new_session=True, **pipes
    ) as process:
        wait_until(lambda: len(list(working_directory.glob("o/runs/*.json"))) > 5, timeout=120)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        # Workers inherit the pipes, so `communicate` returns only after all of them have exited.
        _, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr and process.returncode == (
        130 if signal_number == signal.SIGINT else -signal_number
    )
    resumed = run_compare(working_directory, *arguments)
    assert "were already" in resumed.stderr
    assert len(json.loads(resumed.stdout)["cases"][0]["runs"]) == 40


@pytest.mark.slow
def test_dask_workers_without_the_source_files_match_local_results(working_directory, tmp_path):
    scheduler_file = tmp_path / "scheduler.json"
    common_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        scheduler_file,
    ]
    with ExitStack() as stack:
        for role in (["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "dask", *role, *common_options], cwd=tmp_path)
            )
            stack.callback(process.kill)
            wait_until(
                lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"),
                timeout=120,
            )
        address = json.loads(scheduler_file.read_text())["address"]
        from distributed import Client

        with Client(address) as client:
            client.wait_for_workers(2, 120)
        for period in ("2", "4.0"):
            (working_directory / "parameters.py").write_text(f"PERIOD = {period}")
            remote = run_compare(
                working_directory, *PLUGIN_ARGUMENTS, "--episodes", "2", "--out", "remote", "--dask", address
            )
            assert remote.returncode == 0, remote.stderr
            assert (
                remote.stdout
                == run_compare(
                    working_directory, *PLUGIN_ARGUMENTS, "--episodes", "2", "--out", "local"
                ).stdout
            )
            assert (working_directory / "remote/report.html").read_bytes() == (
                working_directory / "local/report.html"
            ).read_bytes()


@pytest.mark.slow
def test_a_larger_buffer_delivers_more_on_the_local_backend(working_directory):
    result = run_compare(
        working_directory,
        "s.toml",
        "--vary",
        "defaults.buffer=5000,50000",
        "--seeds",
        "1",
        "--on",
        "local",
        "--json",
    )
    assert result.returncode == 0, result.stderr
    small, large = (case["figures"]["delivered"]["mean"] for case in json.loads(result.stdout)["cases"])
    assert 0 < small < large
