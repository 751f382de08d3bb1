"""Commands overwrite their own unmodified output, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest

from dtnd.errors import UserError
from dtnd.outputs import check_overwrite, open_output_directory
from dtnd.outputs.manifest import MANIFEST_NAME
from dtnd.scenario.load import load
from dtnd.study.output_directory import RUN_FILES, track_captures

LEGACY_RESULTS = Path(__file__).parents[1] / "data" / "results-0.1.0"
LEGACY_FILES = [name for name in RUN_FILES if (LEGACY_RESULTS / name).exists()]
SIM = ["sim", "chain.toml", "--out", "out"]
COMPOSE = ["deploy", "compose", "chain.toml", "--out", "out"]
HOSTS = ["deploy", "hosts", "chain.toml", "--out", "out"]
HOSTS += [f"--set=nodes.{name}.address=192.0.2.{index}" for index, name in enumerate("abc", 1)]
CONVERT = ["plan", "convert", "chain.toml", "out/plan.toml"]


def read_directory(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_refused(call_main, arguments, name):
    """Assert that the command fails with one error that contains `name`, and modifies no file."""
    before = read_directory()
    status, stderr = call_main(*arguments)
    assert (status, stderr.count("\n")) == (2, 1) and name in stderr
    assert read_directory() == before


def copy_legacy_results():
    """Copy the 0.1.0 results to `out`, and restore the modification time order that a checkout loses."""
    shutil.copytree(LEGACY_RESULTS, "out")
    for index, name in enumerate(LEGACY_FILES):
        os.utime(Path("out", name), (0, 1e9 + index))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((SIM, name) for name in RUN_FILES),
        (["run", "chain.toml", "--out", "out"], "scenario.toml"),
        (["run", "chain.toml", "--out", "out", "--capture"], "b.pcap"),
        (["gather", "--out", "out"], "report.html"),
        (["compare", "chain.toml", "--jobs=1", "--out", "out"], "runs.csv"),
        (["compare", "chain.toml", "--jobs=1", "--out", "out"], "plots/5-goodput.pdf"),
        (["train", "ensemble", "--out", "out"], "ensemble.json"),
        (["plan", "show", "chain.toml", "--out", "out/plan.svg"], "plan.svg"),
        (["shaper", "chain.toml", "a", "--report", "out/report.json"], "report.json"),
        (CONVERT, "plan.toml"),
        (COMPOSE, "compose/scenario.toml"),
        (HOSTS, "inventory.yml"),
    ],
)
def test_a_users_file_is_not_overwritten(call_main, arguments, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("# the user's\n")
    assert_refused(call_main, arguments, name)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (SIM, "scenario.toml"),
        (COMPOSE, "compose.yaml"),
        (HOSTS, "files/scenario.toml"),
        (CONVERT, "plan.toml"),
    ],
)
def test_earlier_output_is_replaced_until_the_user_edits_it(call_main, arguments, name):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("kept")
    assert call_main(*arguments)[0] == 0
    path, original_text = Path("out", name), Path("out", name).read_text()
    assert call_main(*arguments, "--seed=2")[0] == 0
    assert path.read_text() != original_text and Path("out/notes.txt").read_text() == "kept"
    path.write_text(path.read_text() + "# edited\n")
    assert_refused(call_main, arguments, f"{name}, which was modified")


def test_every_file_of_a_run_is_tracked(call_main):
    assert call_main(*SIM)[0] == call_main(*SIM)[0] == 0
    assert {path.name for path in Path("out").iterdir()} == {*RUN_FILES, MANIFEST_NAME}


def test_the_input_scenario_is_never_overwritten(call_main):
    assert call_main(*SIM)[0] == 0
    assert_refused(call_main, ["sim", "out/scenario.toml", "--out", "out"], "scenario.toml")
    shutil.copy("chain.toml", "out/scenario.toml")
    assert_refused(call_main, SIM, "scenario.toml")


def test_results_without_a_manifest_are_recognised(call_main):
    copy_legacy_results()
    assert call_main(*SIM)[0] == 0
    assert "3600" in Path("out/scenario.toml").read_text()


@pytest.mark.parametrize("name", LEGACY_FILES)
def test_an_edit_to_results_without_a_manifest_is_detected(call_main, name):
    copy_legacy_results()
    path = Path("out", name)
    path.write_bytes(path.read_bytes().replace(b"1", b"2"))
    assert_refused(call_main, SIM, "would overwrite")


def test_a_users_scenario_among_copied_results_is_detected(call_main):
    copy_legacy_results()
    shutil.copy("chain.toml", "out/scenario.toml")
    os.utime("out/scenario.toml", (0, 1e9 + 2))
    assert_refused(call_main, SIM, "scenario.toml")


@pytest.mark.parametrize("arguments", [COMPOSE, HOSTS])
def test_a_deployment_without_a_manifest_is_recognised(call_main, arguments):
    assert call_main(*arguments)[0] == 0
    Path("out", MANIFEST_NAME).unlink()
    assert call_main(*arguments, "--seed=2")[0] == 0


def test_captures_are_recorded_even_if_the_run_fails(tmp_path):
    with pytest.raises(KeyboardInterrupt), track_captures(tmp_path, load("earth-mars")):
        (tmp_path / "base.pcap").write_bytes(b"packets")
        raise KeyboardInterrupt
    check_overwrite(tmp_path, ["base.pcap"])


def test_a_file_created_during_a_run_and_the_results_are_both_preserved(tmp_path):
    (tmp_path / "a.txt").write_text("the user's")
    with (
        pytest.raises(UserError, match="the results are in"),
        open_output_directory(tmp_path, ["a.txt"]) as target,
    ):
        (target / "a.txt").write_text("results")
    assert sorted(path.read_text() for path in tmp_path.rglob("a.txt")) == ["results", "the user's"]
