"""Declares and parses the arguments and options that several commands share."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from dtnd.errors import UserError

if TYPE_CHECKING:
    from dtnd.scenario.network import Network

T = TypeVar("T")

Scenario = Annotated[str, typer.Argument(help="Scenario file, or a built-in name such as earth-mars.")]
NodeName = Annotated[str, typer.Argument(help="Name of the node in the scenario.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a scenario key, as in defaults.router=epidemic."
    ),
]
Seed = Annotated[int | None, typer.Option(help="Random seed.")]
Speed = Annotated[float | None, typer.Option(help="Scenario seconds per wall-clock second.")]
Start = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Scenario time zero, as 2027-01-02T12:00:00Z or Unix time."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OutputDirectory = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Output directory.")]
ResultsDirectory = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Output directory. Default: one under results/.")
]
Timeout = Annotated[str | None, typer.Option(metavar="S", help="Timeout in wall-clock time, as in 30 or 5m.")]
StateDirectory = Annotated[Path, typer.Option("--state", metavar="DIR", help="State directory of the node.")]
Learners = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Load learned state from an earlier run's learners.json.")
]


def omit_unset(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without the entries that are None."""
    return {key: value for key, value in values.items() if value is not None}


def parse_assignments(assignments: list[str] | None, **overrides: Any) -> dict[str, Any]:
    """Return the scenario overrides of `--set`, updated with those `overrides` that are not None."""
    from dtnd.scenario.load import parse_overrides

    return parse_overrides(assignments or []) | omit_unset(overrides)


def load_network(scenario: str, assignments: list[str] | None, **overrides: Any) -> "Network":
    """Load `scenario` with `--set` applied, and then `overrides` such as `seed`, `speed` and `start`."""
    from dtnd.scenario.load import load

    return load(scenario, parse_assignments(assignments, **overrides))


def load_with_logging(scenario: str, assignments: list[str] | None, **overrides: Any) -> "Network":
    """Configure the log of a long-running service, call `load_network`, and log the scenario's warnings."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    network = load_network(scenario, assignments, **overrides)
    for warning in network.warnings:
        logging.warning("%s", warning)
    return network


def parse_quantity(flag: str, parser: Callable[[str], T], text: str) -> T:
    """Return `parser(text)`. Convert a ValueError into a UserError that names `flag`."""
    try:
        return parser(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None


def parse_duration(flag: str, text: str | None) -> float | None:
    """Return the value `text` of `flag` in seconds, or None if the option is absent."""
    from dtnd.scenario.units import parse_seconds

    return None if text is None else parse_quantity(flag, parse_seconds, text)
