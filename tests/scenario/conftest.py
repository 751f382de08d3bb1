import pytest

from dtnd.scenario.formats.reading import read_plan_file
from dtnd.scenario.load import load
from dtnd.scenario.model import PlanFile


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a temporary file and returns its path."""

    def write(name, text):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def read_plan(write_file):
    """Return a function that reads text as a plan file, with keys of [plan] as options."""
    return lambda text, name="plan.txt", **options: read_plan_file(
        write_file(name, text), PlanFile(file=name, **options)
    )


@pytest.fixture
def load_text(write_file):
    """Return a function that loads text as a scenario file."""
    return lambda text, overrides=None: load(write_file("scenario.toml", text), overrides)
