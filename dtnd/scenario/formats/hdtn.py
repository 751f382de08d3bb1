"""HDTN's JSON contact plan. `rateBitsPerSec` is in bit/s, the old `rate` in Mbit/s, and 0 is unlimited."""

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dtnd.errors import format_suggestion
from dtnd.scenario.formats.contact_file import ContactFile
from dtnd.scenario.formats.export import Export
from dtnd.scenario.formats.json_file import parse_json, parse_json_number
from dtnd.scenario.model import MAX_NODE_ID
from dtnd.scenario.plan import Window

_REQUIRED_KEYS = ("source", "dest", "startTime", "endTime")
_KEY_BY_LOWER_CASE = {
    key.lower(): key for key in (*_REQUIRED_KEYS, "rateBitsPerSec", "rate", "owlt", "contact")
}
_KNOWN_KEYS = set(_KEY_BY_LOWER_CASE.values())


@lru_cache(maxsize=4096)
def _format_node_name(value: float) -> str:
    """Return the node number `value` as a name. Raise ValueError if it is not a valid ipn number."""
    if value % 1 or not 0 < value <= MAX_NODE_ID:
        raise ValueError(f"{value:g} is not a node number; use integers from 1 to {MAX_NODE_ID}")
    return str(int(value))


def _iter_object_lines(text: str) -> Iterator[int]:
    """Yield the line number of each opening brace."""
    line, offset = 1, 0
    while (brace_offset := text.find("{", offset)) >= 0:
        line, offset = line + text.count("\n", offset, brace_offset), brace_offset + 1
        yield line


def _normalize_keys(entry: dict[str, Any], file: ContactFile, line: int) -> dict[str, Any]:
    """Return `entry` with known keys in HDTN's letter case, and warn about unknown keys."""
    normalized = {_KEY_BY_LOWER_CASE.get(key.strip().lower(), key): value for key, value in entry.items()}
    for key in sorted(normalized.keys() - _KNOWN_KEYS):
        # Limit the number of findings, in case every entry has a different unknown key.
        description = f"the key {key!r:.40}" if len(file.findings) < 20 else "an unknown key"
        file.add_warning(line, f"{description} is not HDTN's, so it is ignored")
    return normalized


def parse_plan(text: str, file: ContactFile) -> None:
    """Add the contacts in `text` to `file`. Raise UserError for an invalid entry."""
    object_count = text.count("{")
    file.check_entry_count(object_count - 1, "contacts")
    data = parse_json(text, file.name)
    entries = {key.lower(): value for key, value in data.items()}.get("contacts") if type(data) is dict else 0
    if not isinstance(entries, list):
        raise file.build_error(0, 'not an HDTN plan, which looks like {"contacts": [{"source": 1, ...}]}')
    lines = _iter_object_lines(text)
    if object_count == len(entries) + 1 and all(type(entry) is dict for entry in entries):
        next(lines)
    else:
        file.location_unit, lines = "contact", iter(range(1, len(entries) + 1))
    loss = file.use_default_loss()
    entries.reverse()  # Popping frees each entry as it is read.
    for line in lines:
        entry = entries.pop()
        if type(entry) is not dict:
            raise file.build_error(line, "should be an object with source, dest, startTime and endTime")
        if not entry.keys() <= _KNOWN_KEYS:
            entry = _normalize_keys(entry, file, line)
        try:
            if "rateBitsPerSec" in entry:
                rate = parse_json_number(entry["rateBitsPerSec"], "rateBitsPerSec") or math.inf
            elif "rate" in entry:
                file.add_warning(line, "the old key 'rate' is read as Mbit/s, as HDTN reads it")
                rate = parse_json_number(entry["rate"], "rate") * 1e6 or math.inf
            else:
                rate = file.use_default_rate(line)
            if "owlt" in entry:
                delay = parse_json_number(entry["owlt"], "owlt")
            else:
                delay = file.use_default_delay()
                file.add_warning(line, f"the contact has no 'owlt'; its delay is {delay:g} s")
            start, end = (
                parse_json_number(entry["startTime"], "startTime"),
                parse_json_number(entry["endTime"], "endTime"),
            )
            sender, receiver = (
                _format_node_name(parse_json_number(entry["source"], "source")),
                _format_node_name(parse_json_number(entry["dest"], "dest")),
            )
        except KeyError as error:
            unknown_keys = [key for key in entry if key not in _KNOWN_KEYS]
            hint = (
                f"for {unknown_keys[0]!r:.40}, {format_suggestion(unknown_keys[0], _REQUIRED_KEYS)}"
                if unknown_keys
                else "add it"
            )
            raise file.build_error(line, f"the contact has no {error}; {hint}") from None
        except ValueError as error:
            raise file.build_error(line, error) from None
        file.add_contact(line, sender, receiver, Window(start, end, rate, delay, loss))


def format_plan(export: Export) -> Iterator[str]:
    """Yield the lines of an HDTN contact plan."""
    _, directions = export.build_integer_plan()
    contacts = sorted((window, pair) for pair, windows in directions.items() for window in windows)
    yield '{"contacts": ['
    for index, ((start, end, rate, delay, _), (source, dest)) in enumerate(contacts):
        if rate < math.inf and rate % 1:
            export.record_loss("fractions of a bit per second: rates are rounded")
        entry = {
            "contact": index,
            "source": source,
            "dest": dest,
            "startTime": start,
            "endTime": end,
            "rateBitsPerSec": 0 if rate == math.inf else max(1, round(rate)),
            "owlt": delay,
        }
        comma = "," * (index < len(contacts) - 1)
        yield f"  {json.dumps(entry)}{comma}"
    yield "]}"
