"""Loads a contact plan in any format, including a dtnd scenario, and converts it to another format."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dtnd.errors import UserError
from dtnd.scenario.formats import csv_table, hdtn, ion
from dtnd.scenario.formats.contact_file import ContactFile, Track
from dtnd.scenario.formats.export import Export
from dtnd.scenario.formats.reading import read_plan_file
from dtnd.scenario.load import load
from dtnd.scenario.model import PlanFile, Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.scenario.validation import validate_table

_WRITERS: dict[str, Callable[[Export], Iterator[str]]] = {
    "ion": ion.format_plan,
    "hdtn": hdtn.format_plan,
    "csv": csv_table.format_plan,
}
FORMAT_BY_SUFFIX = {".toml": "toml", ".ionrc": "ion", ".rc": "ion", ".json": "hdtn", ".csv": "csv"}


class LoadedPlan(NamedTuple):
    file: ContactFile
    network: Network | None
    """The resolved scenario, or None if the input is only a plan file."""


def _extract_contacts(network: Network, use_actual: bool) -> ContactFile:
    """Return the planned contacts of `network`, or its actual contacts if `use_actual`."""
    plan = network.actual if use_actual else network.planned
    return ContactFile(
        network.name,
        "ccsds" if Path(network.name).is_dir() else "toml",
        PlanFile(file=network.name),
        tracks={
            (network.names[sender], network.names[receiver], ""): Track(
                timeline.windows, [0] * len(timeline.windows)
            )
            for (sender, receiver), timeline in plan.timelines.items()
        },
        nodes=dict.fromkeys(network.nodes, 0),
        ids={name: node.id for name, node in network.nodes.items()},
        repeat=network.scenario.repeat,
        inherited_warnings=network.warnings,
    )


def open_plan(
    name: str, options: Mapping[str, Any], overrides: Mapping[str, Any], use_actual: bool
) -> LoadedPlan:
    """Load `name`: a plan file, a scenario file, a built-in scenario or a CCSDS directory.

    `options` holds keys of `[plan]`. `overrides` and `use_actual` apply only to a scenario.
    """
    path = Path(name)
    is_scenario = options.get("format") == "toml" or (
        path.suffix.lower() == ".toml" and "format" not in options
    )
    if path.is_file() and not is_scenario:
        if overrides or use_actual:
            raise UserError(f"{name}: --set, --seed and --actual need a scenario, and this is a plan file")
        try:
            plan = validate_table(PlanFile, {"file": name, **options}, "--")
        except UserError as error:
            raise UserError(str(error).replace("--min_duration", "--min-duration")) from None
        return LoadedPlan(read_plan_file(path, plan), None)
    if path.exists() and (extra_keys := options.keys() - {"format"}):
        raise UserError(f"{name}: this is a scenario; write --set plan.{min(extra_keys)}=VALUE")
    network = load(name, {f"plan.{k}": v for k, v in options.items() if k != "format"} | dict(overrides))
    return LoadedPlan(_extract_contacts(network, use_actual), network)


def _convert_to_scenario(file: ContactFile, until: float | None) -> tuple[str, list[str]]:
    """Return a scenario's TOML text for `file`, and what was lost. `until` is its duration in seconds."""
    data = {"plan": file.options, "duration": until or file.last_time or None}
    flattened = flatten_network(Network(validate_table(Scenario, data, f"{file.name}: "), file.name))
    if file.messages:
        flattened["traffic"] = [{"messages": file.messages}]
    losses = {
        "contacts from a node to itself: they are omitted": any(a == b for a, b, _ in file.tracks),
        "contacts with no capacity: they are omitted": file.ignored_lines,
        "link types: parallel links become one, with their rates added": any(key[2] for key in file.tracks),
    }
    return format_scenario(flattened), [loss for loss, applies in losses.items() if applies]


def convert_plan(plan: LoadedPlan, target: str, until: float | None) -> tuple[str, list[str]]:
    """Return the plan as text in the format `target`, and descriptions of what that format cannot represent.

    `until` is the end time, in seconds, of links that never close.
    """
    file, network = plan
    if target == "toml":
        return (
            (format_scenario(flatten_network(network)), []) if network else _convert_to_scenario(file, until)
        )
    if target not in _WRITERS:
        raise UserError(f"--to {target}: choose from toml, {', '.join(_WRITERS)}")
    export = Export(
        file, until or (network and (network.scenario.repeat or network.scenario.duration)) or None
    )
    if network:
        export.record_loss("traffic and the settings of nodes and links: only contacts are written")
        if network.planned is not network.actual:
            export.record_loss("both planned and actual contacts: --actual selects the actual ones")
    text = "\n".join(_WRITERS[target](export)) + "\n"
    return text, [
        loss + f" ({loss_count} times)" * (loss_count > 1) for loss, loss_count in export.losses.items()
    ]
