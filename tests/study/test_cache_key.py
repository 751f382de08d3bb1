"""A comparison's cached runs are reused only while every input is unchanged."""

import sys
from pathlib import Path

import pytest

from dtnd.agent.registry import import_class
from dtnd.scenario.load import load
from dtnd.study.compare.dependencies import hash_dependencies
from dtnd.study.compare.experiment import Case
from dtnd.study.compare.trial import TrialRunner

FILES = {
    "scenario.toml": """
        duration = 20
        opportunistic = false
        defaults = { congestion = "cached.control:Custom", settings.Custom.table = "tables/named.txt" }
        plan = { file = "planned.txt", actual = "actual.txt" }
        mobility = { model = "shortest-path", nodes = 2, range = 20, map = "map.wkt", pause = 0 }
        traffic = [{ file = "messages.txt" }]
    """,
    "planned.txt": "1 CONN a b up",
    "actual.txt": "1 CONN a b up",
    "messages.txt": "1 C M1 a b 100",
    "map.wkt": "LINESTRING (0 0, 10 0, 10 10, 0 10)",
    "cached/control.py": """
import importlib
import cached_helper
from dtnd.agent.congestion.controller import Controller
from dtnd.scenario.model import Table

importlib.import_module("cached_dynamic")
LITERAL = "literal.txt"

class Custom(Controller):
    class Settings(Table):
        table: str
""",
    "cached/package-data.bin": "1",
    "cached_helper.py": "import cached_indirect",
    "cached_indirect.py": "VALUE = 1",
    "cached_dynamic.py": "VALUE = 1",
    "tables/named.txt": "1",
    "literal.txt": "1",
    "unrelated.txt": "1",
}


def unload_user_modules():
    import_class.cache_clear()
    for name in [name for name in sys.modules if name.startswith("cached")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """Write FILES to a temporary directory, and make it the working directory and importable."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "out/runs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    unload_user_modules()


def count_reused_runs():
    """Run one trial as a new process would, and return its number of cache hits."""
    unload_user_modules()
    runner = TrialRunner("sim", 1, Path("out/runs"))
    return runner.run_trial(Case("", {}, "scenario.toml", {}), 1).reused_count


@pytest.mark.parametrize("name", [name for name, text in FILES.items() if "1" in text])
def test_an_edit_to_any_input_invalidates_the_cache(name):
    assert (count_reused_runs(), count_reused_runs()) == (0, 1)
    Path(name).write_text(FILES[name].replace("1", "11"))
    assert count_reused_runs() == (name == "unrelated.txt")


def test_the_key_includes_rate_control_weights():
    network = load(
        "earth-mars", {"links.0.rate_control": "ensemble", "links.0.rate_settings.weights": "w.json"}
    )
    keys = []
    for text in ("first", "second", "first"):
        Path("w.json").write_text(text)
        keys.append(hash_dependencies(network, Path("out/runs")))
    assert keys[0] == keys[2] != keys[1]
