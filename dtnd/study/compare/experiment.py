"""The definition of a comparison, read from a study file or built from the options of `dtnd compare`."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from dtnd.errors import UserError, format_suggestion
from dtnd.scenario.load import parse_value, read_toml
from dtnd.scenario.model import Table
from dtnd.scenario.validation import validate_table
from dtnd.study.compare.metrics import METRICS

MAX_RUNS = 100_000
# A dimension is a varied scenario key, or one of these two.
CASE_DIMENSION = "case"
EPISODE_DIMENSION = "episode"

_TOKEN_PATTERN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
"""Matches a quoted string or any single character."""


def _flatten_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested tables to dotted keys: TOML parses `a.b = 1` as nested, but an override needs "a.b"."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_nested = isinstance(value, dict) and value
        flat |= {f"{key}.{k}": v for k, v in _flatten_keys(value).items()} if is_nested else {key: value}
    return flat


DottedTable = Annotated[dict[str, Any], AfterValidator(_flatten_keys)]


def _format_value(value: Any) -> str:
    """Return `value` as the unquoted text that identifies it in case names, tables and plots."""
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, default=str, ensure_ascii=False).replace('"', "")
    )


class NamedCase(Table):
    """One `[[cases]]` table of a study file."""

    name: str
    scenario: str | None = None
    """Replaces the study's scenario."""
    set: DottedTable = Field(default_factory=dict)
    """Scenario overrides for this case."""


class Plot(Table):
    """One `[[plots]]` table: a metric against one dimension, or a time series.

    Each combination of the remaining dimensions is drawn as one line.
    """

    figure: str | None = None
    """The metric to plot: a column of runs.csv."""
    series: Literal["deliveries", "latency", "reward", "q-values"] | None = None
    """The time series to plot, instead of `figure`."""
    against: str | None = None
    """The x-axis dimension. Default: "episode" if there are several episodes, else the first dimension."""
    panels: str | None = None
    """A dimension that gets one panel per value."""
    only: DottedTable = Field(default_factory=dict)
    """Selects the cases with these values. A list matches any of its items."""

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if (self.figure is None) == (self.series is None):
            raise ValueError("set exactly one of 'figure' and 'series'")
        if self.figure is not None and self.figure not in METRICS:
            raise ValueError(f"unknown figure '{self.figure}'; {format_suggestion(self.figure, METRICS)}")
        return self

    def is_selected(self, coordinates: Mapping[str, str]) -> bool:
        """Return whether the row at `coordinates` passes the `only` filter."""
        return all(
            coordinates[key]
            in map(_format_value, [accepted, *(accepted if isinstance(accepted, list) else ())])
            for key, accepted in self.only.items()
        )


class Case(NamedTuple):
    """One variant of a scenario."""

    name: str
    coordinates: dict[str, str]
    """The case's value in each dimension, as text."""
    scenario: str
    overrides: dict[str, Any]


class Experiment(Table):
    """A study file. Its cases are the Cartesian product of `cases` and the values in `vary`."""

    title: str
    about: str = ""
    """A description for the report."""
    scenario: str
    set: DottedTable = Field(default_factory=dict)
    """Scenario overrides for every case."""
    cases: list[NamedCase] = Field(default_factory=list)
    vary: DottedTable = Field(default_factory=dict)
    """A list of values for each varied scenario key."""
    labels: DottedTable = Field(default_factory=dict)
    """The display label of each dimension."""
    within: list[str] = Field(default_factory=list)
    """A case's baseline is the first case with the same values in these dimensions."""
    seeds: Annotated[int, Field(ge=1)] = 10
    """The number of consecutive seeds on which each case runs."""
    first_seed: int | None = None
    """Default: the scenario's seed."""
    episodes: Annotated[int, Field(ge=1)] = 1
    """Consecutive runs per case and seed. Each starts from the previous one's learned state."""
    plots: list[Plot] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        for key, values in self.vary.items():
            if not isinstance(values, list) or not values:
                raise ValueError(f"vary.{key} is {_format_value(values):.60}, expected a non-empty list")
            if key in self.set or any(key in case.set for case in self.cases):
                raise ValueError(f"'{key}' is both set and varied; remove one")
            if key in (CASE_DIMENSION, EPISODE_DIMENSION):
                raise ValueError(f"'{key}' is not a scenario key; vary one such as defaults.router")
        if any("seed" in table for table in (self.vary, *(case.set for case in self.cases))):
            raise ValueError("'seed' must be the same in every case; use --seeds and --first-seed")
        dimensions = self.dimensions
        for key, values in dimensions.items():
            if len({*values}) < len(values):
                raise ValueError(f"'{key}' has the same value twice; remove one")
        if (run_count := math.prod(map(len, dimensions.values())) * self.seeds * self.episodes) > MAX_RUNS:
            raise ValueError(
                f"the comparison has {run_count:,} runs, but the limit is {MAX_RUNS:,}; "
                "use fewer values, seeds or episodes"
            )
        plotted_dimensions = [key for plot in self.plots for key in (plot.against, plot.panels, *plot.only)]
        for name in filter(None, [*plotted_dimensions, *self.within, *self.labels]):
            if name not in dimensions and name != EPISODE_DIMENSION:
                raise ValueError(
                    f"'{name}' is not varied; {format_suggestion(name, [*dimensions, EPISODE_DIMENSION])}"
                )
        return self

    @property
    def dimensions(self) -> dict[str, list[str]]:
        """The values, as text, of each dimension except the episode."""
        case_names = {CASE_DIMENSION: [case.name for case in self.cases]} if self.cases else {}
        return case_names | {key: list(map(_format_value, values)) for key, values in self.vary.items()}

    def get_label(self, dimension: str) -> str:
        """Return the entry of `labels` for `dimension`, or else the shortest unique suffix of its key."""
        parts = dimension.split(".")
        suffixes = (".".join(parts[i:]) for i in reversed(range(len(parts))) if not parts[i].isdecimal())
        other_keys = [f".{key}" for key in self.dimensions if key != dimension]
        unique_suffixes = (s for s in suffixes if not any(key.endswith(f".{s}") for key in other_keys))
        return str(self.labels.get(dimension, next(unique_suffixes, dimension)))

    def format_coordinates(self, coordinates: Mapping[str, str]) -> str:
        """Join the values of `coordinates`. A value that is not a name is prefixed with its label."""
        return ", ".join(
            value
            if key == CASE_DIMENSION or (value[:1].isalpha() and value not in ("true", "false", "unlimited"))
            else f"{self.get_label(key)} {value}"
            for key, value in coordinates.items()
        )

    def expand_cases(self) -> list[Case]:
        """Return one `Case` for each combination of a named case and varied values."""
        cases = []
        for named_case, *values in product(self.cases or [NamedCase(name="")], *self.vary.values()):
            varied = dict(zip(self.vary, values, strict=True))
            coordinates = ({CASE_DIMENSION: named_case.name} if self.cases else {}) | {
                key: _format_value(value) for key, value in varied.items()
            }
            scenario, overrides = named_case.scenario or self.scenario, self.set | named_case.set | varied
            cases.append(
                Case(self.format_coordinates(coordinates) or scenario, coordinates, scenario, overrides)
            )
        return cases


def parse_vary(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse `--vary KEY=A,B` arguments. A comma inside brackets, braces or quotes is part of its value."""
    varied: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        values, depth = [""], 0
        for token in _TOKEN_PATTERN.findall(text):
            depth += (token in "[{") - (token in "]}")
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        if not (key and separator and all(value.strip() for value in values)) or depth:
            cause = "unbalanced brackets; " if depth else ""
            raise UserError(
                f"--vary {assignment:.80}: {cause}write KEY=A,B, as in defaults.router=cgr,epidemic"
            )
        if key in varied:
            raise UserError(f"--vary {key}: the key is repeated; list all its values in one --vary")
        varied[key] = [parse_value(value.strip(), f"--vary {key}") for value in values]
    return varied


def find_built_in_studies() -> dict[str, Path]:
    """Return the path of each built-in study file, by study name."""
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "studies").glob("*.toml"))}


def read_study(name: str, overrides: Mapping[str, Any] | None = None, **options: Any) -> Experiment:
    """Load the study file or built-in study `name`. Raise UserError if it is missing or invalid.

    `overrides` are scenario overrides that take precedence over the study's. `options` replace the study's
    top-level keys, except that `vary` is merged.
    """
    path = Path(name) if Path(name).is_file() else find_built_in_studies().get(name)
    if path is None:
        raise UserError(
            f"{name}: no such file or built-in study; "
            f"{format_suggestion(Path(name).stem, find_built_in_studies())}"
        )
    data = validate_table(Experiment, read_toml(path), f"{name}: ").model_dump()
    for key in overrides or ():
        if len({_format_value(case["set"][key]) for case in data["cases"] if key in case["set"]}) > 1:
            raise UserError(f"--set {key}: the cases of {name} differ in this key; edit a copy of {path}")
    for table in (data, *data["cases"]):
        if table["scenario"] and (scenario_path := path.parent / table["scenario"]).is_file():
            table["scenario"] = str(scenario_path)
        table["set"] |= overrides or {}
    data["vary"] |= options.pop("vary", {})
    return validate_table(Experiment, data | options, f"{name}: ")
