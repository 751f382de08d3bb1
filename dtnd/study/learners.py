"""Reads and writes learners.json: the learned state of each node's router and congestion controller."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.network import Network
from dtnd.scenario.toml import check_value

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1_000_000_000

LearnerStates = dict[str, dict[str, Any]]
"""`RunRecord.learned` by node name."""


def collect_learner_states(network: Network, records: Iterable[RunRecord]) -> LearnerStates:
    """Return the learned state in each of `records`, by node name."""
    return {network.names[record.node]: record.learned for record in records}


def write_learners(path: Path, states: LearnerStates) -> None:
    path.write_text(json.dumps({"format": FORMAT_VERSION, "nodes": states}, allow_nan=False), "utf-8")


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is not a number within a float's range")
    return value


def read_learners(path: Path, network: Network) -> LearnerStates:
    """Parse the learners.json at `path`.

    Raise UserError if it is unreadable or invalid, or names a node that is not in `network`.
    """
    remedy = "use a learners.json that a run wrote with --out"
    try:
        if path.is_char_device():
            raise UserError(f"{path}: a device, not a regular file; {remedy}")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(f"{path}: size is {size} bytes, above the limit of {MAX_FILE_BYTES}; {remedy}")
        data = json.loads(
            path.read_bytes(), parse_float=_parse_finite_float, parse_constant=_parse_finite_float
        )
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}); {remedy}") from None
    if not isinstance(data, dict) or "format" not in data:
        raise UserError(f"{path}: not a learners file, since it has no 'format' key; {remedy}")
    if data["format"] != FORMAT_VERSION:
        raise UserError(f"{path}: format is {data['format']!r:.20}, expected {FORMAT_VERSION}; {remedy}")
    states = data.get("nodes")
    if not isinstance(states, dict) or not all(isinstance(state, dict) for state in states.values()):
        raise UserError(f"{path}: 'nodes' must contain an object for each node; {remedy}")
    check_value(states, f"{path}: ")
    for name in states:
        if name not in network.nodes:
            raise UserError(
                f"{path}: {network.name} has no node '{name}'; {format_suggestion(name, network.nodes)}"
            )
    return states
