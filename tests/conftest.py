"""Fixtures and pytest hooks for the whole suite."""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_directory():
    """Return the directory of external test data, ../shared. Skip the test if it is absent."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("requires the directory ../shared")
    return directory


@pytest.fixture
def cluster(tmp_path):
    """Yield a `Cluster` in `tmp_path`, and kill its daemons after the test."""
    from tests.cluster import Cluster

    with closing(Cluster(tmp_path)) as daemons:
        yield daemons


@pytest.fixture
def call_main(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in this process and returns its exit status and stderr.

    The working directory becomes `tmp_path`, which holds a copy of the scenario chain.toml.
    """
    from dtnd.cli import main

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["dtnd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    shutil.copy(Path(__file__).parent / "data" / "chain.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    return run_main


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as failed in CI, where every prerequisite is installed."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[-1]}"
    return report


def pytest_collection_modifyitems(items):
    """Schedule test_netem.py first: its VM takes minutes on one core, and should overlap other tests."""
    items.sort(key=lambda item: item.path.name != "test_netem.py")
