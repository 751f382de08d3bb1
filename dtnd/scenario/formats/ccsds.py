"""Converts a directory of the CCSDS DTN reference scenarios into the tables of a scenario file."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dtnd.errors import UserError
from dtnd.scenario.formats.json_file import parse_json, parse_json_number
from dtnd.scenario.formats.reading import read_plan_file
from dtnd.scenario.model import PlanFile
from dtnd.scenario.text import read_text

PLANNED_FILE, ACTUAL_FILE = "planned_contacts.csv", "actual_contacts.csv"
_FLOW_KEYS = {"info", "src", "dst", "start_time", "end_time", "adu_size", "interval", "ttl"}


def _read_entries(path: Path) -> list[dict[str, Any]]:
    """Return the objects of a JSON list, with lower-case keys. A missing file has none."""
    entries = parse_json(read_text(path), path) if path.exists() else []
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{path}: should be a list of objects")
    return [{key.strip().lower(): value for key, value in entry.items()} for entry in entries]


@contextmanager
def _locate_errors(path: Path, entry_number: int) -> Iterator[None]:
    """Convert a KeyError or ValueError in the block into a UserError that names the file and entry."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path}: entry {entry_number}: {error} is missing; add it") from None
    except ValueError as error:
        raise UserError(f"{path}: entry {entry_number}: {error}") from None


def _parse_node_number(eid: object) -> int:
    if not (match := re.fullmatch(r"ipn:(\d+)(\.\d+)?", str(eid).strip().lower())):
        raise ValueError(f"{eid!r:.40} is not an endpoint; write it like ipn:10.0")
    return int(match[1])


def _resolve_endpoint(eid: object, names: dict[int, str]) -> str:
    """Return the name, in `names`, of the node of `eid`. Raise ValueError if there is none."""
    if (ipn := _parse_node_number(eid)) not in names:
        raise ValueError(f"{eid} is not in nodes.json; add it there")
    return names[ipn]


def _read_nodes(path: Path) -> dict[int, str]:
    """Return the node labels of nodes.json, by ipn number."""
    names: dict[int, str] = {}
    labels = set()
    for entry_number, entry in enumerate(_read_entries(path), 1):
        with _locate_errors(path, entry_number):
            ipn, label = _parse_node_number(entry["node_id"]), str(entry["node_label"]).strip()
            if ipn in names or label in labels:
                raise ValueError("an earlier entry has the same node_id or node_label; change one")
            names[ipn] = label
            labels.add(label)
    return names


def _read_traffic(
    path: Path, names: dict[int, str], duration: float, warnings: list[str]
) -> list[dict[str, Any]]:
    """Return a `[[traffic]]` table for each flow in traffic.json. `duration` is the default lifetime."""
    flows = []
    for entry_number, entry in enumerate(_read_entries(path), 1):
        with _locate_errors(path, entry_number):
            flow = {
                "from": _resolve_endpoint(entry["src"], names),
                "to": _resolve_endpoint(entry["dst"], names),
                "size": parse_json_number(entry["adu_size"], "adu_size"),
                "interval": parse_json_number(entry["interval"], "interval"),
                "start": parse_json_number(entry.get("start_time", 0), "start_time"),
            }
            if entry.get("end_time", -1) not in (-1, "-1"):
                flow["end"] = parse_json_number(entry["end_time"], "end_time")
            flow["lifetime"] = parse_json_number(entry.get("ttl", duration), "ttl")
        if "ttl" not in entry:
            warnings.append(
                f"{path}: entry {entry_number} has no ttl; its bundle lifetime is {duration:.0f} s"
            )
        if unknown_keys := sorted(entry.keys() - _FLOW_KEYS):
            warnings.append(
                f"{path}: entry {entry_number}: the key {unknown_keys[0]!r:.40} is unknown, so it is ignored"
            )
        flows.append(flow)
    return flows


def read_scenario_directory(directory: Path) -> tuple[dict[str, Any], list[str]]:
    """Return the unvalidated scenario tables for `directory`, and warnings."""
    plans = [name for name in (PLANNED_FILE, ACTUAL_FILE) if (directory / name).exists()]
    if not plans or not (directory / "nodes.json").exists():
        raise UserError(
            f"{directory}: a directory must be a CCSDS scenario, with nodes.json and {PLANNED_FILE}"
        )
    names, warnings = _read_nodes(directory / "nodes.json"), []
    files = [read_plan_file(directory / name, PlanFile(file=name, format="csv")) for name in plans]
    labels = set(names.values())
    for file in files:
        for name, line in file.nodes.items():
            if name not in labels and file.ids.get(name) not in names:
                raise file.build_error(line, f"'{name}' is not in nodes.json; add it there")
    duration = 3600 * max(1, math.ceil(max(file.last_time for file in files) / 3600))
    if len(plans) == 1:
        warnings.append(f"{directory}: has only {plans[0]}, so every contact happens as planned")
    if not (directory / "traffic.json").exists():
        warnings.append(f"{directory}: has no traffic.json, so nothing is sent")
    if rules := _read_entries(directory / "policy.json"):
        warnings.append(
            f"{directory / 'policy.json'}: the link policy is not applied ({len(rules)} rules): "
            "any flow may use any link, and parallel links act as one with their rates added"
        )
    return {
        "duration": duration,
        "defaults": {"buffer": "unlimited"},
        "nodes": {name: {"id": ipn} for ipn, name in names.items()},
        "plan": dict(zip(("file", "actual"), plans, strict=False)) | {"format": "csv"},
        "traffic": _read_traffic(directory / "traffic.json", names, duration, warnings),
    }, warnings
