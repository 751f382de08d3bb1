"""Finds a scenario by path or built-in name, applies overrides, and resolves it."""

import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.limits import check_event_rates
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.text import read_text
from dtnd.scenario.toml import MAX_DEPTH, check_value, format_inline, parse_toml
from dtnd.scenario.validation import validate_table

_PATH_KEY = re.compile(r"plan\.(file|actual)|mobility\.map|traffic\.\d+\.file")


def find_built_in_scenarios() -> dict[str, Path]:
    """Return the path of each built-in scenario, by name."""
    package = Path(__file__).parent.parent
    # The directory is inside the package in a wheel, and beside it in a checkout.
    directories = (package / "contact-plans", package.parent / "contact-plans")
    directory = next(directory for directory in directories if directory.is_dir())
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def parse_value(text: str, option: str = "value") -> Any:
    """Parse a command-line value as TOML. Return `text` unchanged if it is not valid TOML.

    `option` names the value in the UserError that is raised if it exceeds a limit.
    """
    try:
        return parse_toml(f"value = {text}", f"{option:.80}: ")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `--set` into values by dotted key."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not (separator and key):
            raise UserError(f"--set {assignment:.80}: write KEY=VALUE, as in defaults.router=epidemic")
        overrides[key] = parse_value(text, f"--set {key}")
    return overrides


def format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Return the `--set` arguments that `parse_overrides` reads back as `overrides`."""
    arguments: list[str] = []
    for key, value in overrides.items():
        is_bare = isinstance(value, str) and parse_value(value.strip()) == value
        arguments += "--set", f"{key}={value if is_bare else format_inline(value)}"
    return arguments


def _check_override(key: str, value: Any) -> None:
    """Raise UserError if `key` or `value` exceeds the limits on nesting and integer size."""
    if key.count(".") >= MAX_DEPTH:
        raise UserError(f"--set {key:.80}: the key has more than {MAX_DEPTH} parts; shorten it")
    check_value(value, f"--set {key:.80}: ")


def _apply_override(data: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in `data` to `value`, creating missing tables. Numeric parts index lists."""
    parts = key.split(".")
    container: Any = data
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        index: Any = part
        if isinstance(container, list):
            if not part.isdecimal() or len(part) > 18 or int(part) >= len(container):
                raise UserError(f"--set {key}: '{parent}' has {len(container)} entries, numbered from 0")
            index = int(part)
        elif isinstance(container, dict):
            container.setdefault(part, {})
        else:
            raise UserError(f"--set {key}: '{parent}' is a value, not a table")
        if depth == len(parts) - 1:
            container[index] = value
        else:
            container = container[index]


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise UserError, quoting the line, if it is invalid."""
    text = read_text(path)
    try:
        return parse_toml(text, f"{path}: ")
    except tomllib.TOMLDecodeError as error:
        hint = 'a value with a unit needs quotes, as in "12h"'
        if path.suffix.lower() != ".toml":
            hint = f'to run a contact plan, name it in a scenario file: [plan] file = "{path.name}"'
        # Quoting the line shows characters that an editor hides, such as a no-break space.
        line_match = re.search(r"line (\d+)", str(error))
        quoted_line = " in " + repr(text.split("\n")[int(line_match[1]) - 1][:80]) if line_match else ""
        raise UserError(f"{path}: not valid TOML: {error}{quoted_line}; {hint}") from None


def load(scenario: str | Path, overrides: Mapping[str, Any] | None = None) -> Network:
    """Load a scenario from a file, a built-in name or a CCSDS directory. Raise UserError if it is invalid.

    `overrides` maps dotted keys, such as `traffic.0.lifetime`, to values.
    """
    path, name, built_ins = Path(scenario), str(scenario), find_built_in_scenarios()
    warnings: list[str] = []
    # An output directory may have the name of the built-in scenario that produced it.
    if name in built_ins and not (path.is_file() or (path / "nodes.json").exists()):
        path = built_ins[name]
    if path.is_dir():
        from dtnd.scenario.formats.ccsds import read_scenario_directory

        data, warnings = read_scenario_directory(path)
    elif path.exists():
        data = read_toml(path)
    else:
        raise UserError(
            f"{name}: no such file or built-in scenario; {format_suggestion(path.stem, built_ins)}"
        )
    declared = set(data["nodes"]) if isinstance(data.get("nodes"), dict) else set()
    for key, value in (overrides or {}).items():
        _check_override(key, value)
        # A path on the command line is relative to the working directory, if the file exists there.
        is_path = _PATH_KEY.fullmatch(key) and isinstance(value, str) and Path(value).is_file()
        _apply_override(data, key, str(Path(value).absolute()) if is_path else copy.deepcopy(value))
    parsed = validate_table(Scenario, data, f"{name}: ")
    network = Network(parsed, name, path if path.is_dir() else path.parent)
    network.warnings += warnings
    network.overrides = dict(overrides or {})
    check_event_rates(network)
    _check_unlinked_nodes(network, parsed, declared)
    return network


def _check_unlinked_nodes(network: Network, parsed: Scenario, declared: set[str]) -> None:
    """Detect misspelt node names, which create an unlinked node instead of configuring an existing one.

    Raise UserError for a name from `--set`. Warn about one of the file's `declared` names if nodes are
    imported.
    """
    if parsed.nodes.keys() <= declared and not (parsed.plan or parsed.mobility):
        return
    for node in sorted(parsed.nodes.keys() - network.imported_nodes):
        if not network.neighbours[network.nodes[node].id]:
            hint = format_suggestion(node, (other for other in network.nodes if other != node))
            if node not in declared:
                raise UserError(f"--set nodes.{node}: there is no such node; {hint}")
            if (parsed.plan or parsed.mobility) and len(network.warnings) < 100:
                network.warnings.append(f"{network.name}: nodes.{node}: it has no link; {hint}")
