import json
from xml.etree import ElementTree

import pytest

from tests.support import run_cli

ION = "a range +0 +100 1 2 3\na contact +0 +50 1 2 1000\na contact +75 +100 2 1 250\n"


@pytest.fixture
def run_plan(tmp_path):
    """Return a function that runs `dtnd plan` beside plan.txt and asserts its exit status."""
    (tmp_path / "plan.txt").write_text(ION)

    def run(*arguments, status=0):
        result = run_cli("plan", *arguments, cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_conversion_round_trip_preserves_an_ion_plan(run_plan, tmp_path):
    report = json.loads(run_plan("check", "plan.txt", "--json", "--strict").stdout)
    values = [report[key] for key in ("format", "nodes", "contacts", "volume_bytes", "warnings")]
    assert values == ["ion", 2, 2, 56_250, []]
    run_plan("convert", "plan.txt", "plan.json")
    run_plan("convert", "plan.json", "--out", "plan.toml")
    assert run_plan("convert", "plan.toml", "--to", "ion").stdout == ION


def test_warnings_name_lines_and_fail_a_strict_check(run_plan, tmp_path):
    (tmp_path / "trace.dat").write_text("1 2 0 0\n2 3 5 9\n1 9 0 5\n")
    output = run_plan(
        "check", "trace.dat", "--rate", "8 bit/s", "--only", "1,2,3", "--strict", status=1
    ).stdout
    assert "(4 bytes)" in output and "trace.dat: line 1: a contact of zero length" in output


def test_a_built_in_scenario_converts_to_csv(run_plan):
    result = run_plan(
        "convert", "earth-mars-periodic", "--to", "csv", "--set", "periodic.gap=1d", "--seed", "2"
    )
    assert 1 < len(result.stdout.splitlines()) <= 13 and "csv cannot hold traffic" in result.stderr


def test_show_draws_text_and_svg_timelines(run_plan, tmp_path):
    _, forward_row, return_row = run_plan("show", "plan.txt").stdout.splitlines()
    assert forward_row.startswith("1 -> 2 █") and forward_row.count("█") / len(
        forward_row[7:]
    ) == pytest.approx(0.5, abs=0.03)
    assert return_row.startswith("2 -> 1 ·") and return_row.endswith("█")
    run_plan("show", "earth-mars", "--out", "plan.svg")
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["check", "missing.csv"], "no such file"),
        (["check", "plan.txt", "--rate", "5"], "--rate: '5' needs a unit"),
        (["convert", "plan.txt", "plan.txt", "--to", "csv"], "the input file"),
        (["show", "plan.txt", "--node", "3"], "no node '3'"),
    ],
)
def test_invalid_arguments_print_one_error(run_plan, arguments, expected_message):
    result = run_plan(*arguments, status=2)
    assert expected_message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
