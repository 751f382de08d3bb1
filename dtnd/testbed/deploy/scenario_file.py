"""A deployment's resolved scenario file, whose comments preserve the warnings from loading its sources."""

import json
from pathlib import Path
from typing import Any

from dtnd.scenario import save

_WARNING_PREFIX = "# warning: "


def encode_scenario(data: dict[str, Any], warnings: list[str]) -> str:
    """Return the scenario `data` as TOML, preceded by one comment line for each of `warnings`.

    The key `start` is omitted, because a deployment stores time zero separately.
    """
    comments = "".join(f"{_WARNING_PREFIX}{json.dumps(warning)}\n" for warning in warnings)
    return comments + save.format_scenario({key: value for key, value in data.items() if key != "start"})


def read_warnings(path: Path) -> list[str]:
    """Return the warnings that `encode_scenario` wrote to the file at `path`."""
    lines = path.read_text("utf-8").splitlines()
    return [json.loads(line[len(_WARNING_PREFIX) :]) for line in lines if line.startswith(_WARNING_PREFIX)]
