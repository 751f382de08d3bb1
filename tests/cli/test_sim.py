import json

import pytest

from tests.support import run_cli


def test_sim_prints_a_summary_table():
    result = run_cli("sim", "earth-mars")
    assert (result.returncode, result.stderr) == (0, "")
    assert "delivery ratio" in result.stdout and "matches the bundle counters" in result.stdout


def test_the_output_directory_reproduces_the_run_and_saves_learned_state(tmp_path):
    result = run_cli(
        "sim",
        "earth-mars",
        "--seed",
        4,
        "--set",
        "defaults.congestion=smart-paper",
        "--json",
        "--out",
        tmp_path,
    )
    summary = json.loads(result.stdout)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert summary["offered"] == summary["created"] + summary["refused"] + summary["throttled"]
    assert 0 < summary["bound_bytes_share"] <= 1
    assert len((tmp_path / "deliveries.csv").read_text().splitlines()) == summary["delivered"] + 1
    assert "Q-values" in (tmp_path / "report.html").read_text()

    repeated_summary = json.loads(run_cli("sim", tmp_path / "scenario.toml", "--json").stdout)
    assert {key for key in repeated_summary if repeated_summary[key] != summary[key]} == {
        "scenario",
        "bound",
        "bound_share",
        "bound_bytes_share",
    }
    pretrained_result = run_cli(
        "sim", tmp_path / "scenario.toml", "--json", "--learners", tmp_path / "learners.json"
    )
    assert json.loads(pretrained_result.stdout)["actions"] != repeated_summary["actions"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--set", "defaults.router=epidemik"], "did you mean 'epidemic'"),
        (["--out", __file__], "it is a file"),
        (["--learners", "missing.json"], "missing.json: No such file"),
    ],
)
def test_invalid_arguments_print_one_error(arguments, expected_message):
    result = run_cli("sim", "earth-mars", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr
