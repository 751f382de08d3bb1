"""Runs an experiment and computes each case's means with their 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from dtnd.study.compare.experiment import EPISODE_DIMENSION, Case, Experiment
from dtnd.study.compare.metrics import METRICS
from dtnd.study.compare.trial import RunResult, TrialRunner
from dtnd.study.compare.validation import validate_cases
from dtnd.study.compare.workers import Workers


class Estimate(NamedTuple):
    """A mean over the `n` seeds that have a value, with its 95% confidence interval (Student's t).

    The field names are JSON keys and CSV columns.
    """

    mean: float | None
    low: float | None
    high: float | None
    n: int


def estimate_mean(values: Sequence[float | None]) -> Estimate:
    """Return the mean of `values`, ignoring None. Fewer than two values give no interval."""
    from scipy.special import stdtrit

    samples = [value for value in values if value is not None]
    if (count := len(samples)) < 2:
        return Estimate(fmean(samples) if samples else None, None, None, count)
    mean, half_width = fmean(samples), float(stdtrit(count - 1, 0.975)) * stdev(samples) / math.sqrt(count)
    return Estimate(mean, mean - half_width, mean + half_width, count)


@dataclass
class ResultRow:
    """The results of one episode of one case, with one run per seed."""

    case: Case
    episode: int
    """Numbered from 1."""
    runs: list[RunResult]
    baseline: "ResultRow | None" = None
    """The row that this one is compared with; None if this row is a baseline."""

    @property
    def coordinates(self) -> dict[str, str]:
        """The row's value in each dimension, including the episode."""
        return self.case.coordinates | {EPISODE_DIMENSION: str(self.episode)}

    def get_values(self, metric: str) -> list[float | None]:
        """Return the value of `metric` for each seed."""
        return [run["metrics"][metric] for run in self.runs]

    def estimate_metric(self, metric: str) -> Estimate:
        """Return the mean of `metric` over the seeds."""
        return estimate_mean(self.get_values(metric))

    def estimate_difference(self, metric: str) -> Estimate:
        """Return the mean difference from the baseline, paired by seed to cancel the seeds' variance."""
        baseline_values = self.baseline.get_values(metric) if self.baseline else ()
        pairs = zip(self.get_values(metric), baseline_values, strict=False)
        return estimate_mean(
            [None if value is None or base is None else value - base for value, base in pairs]
        )


@dataclass
class Comparison:
    """The results of an experiment."""

    experiment: Experiment
    backend: str
    seeds: list[int]
    rows: list[ResultRow]
    warnings: list[str]
    reused_count: int
    """The number of runs that were loaded from the cache."""

    def format_row_name(self, row: ResultRow) -> str:
        return row.case.name + (f", episode {row.episode}" if self.experiment.episodes > 1 else "")

    def to_plain(self) -> dict[str, Any]:
        """Return the content of comparison.json. It does not depend on the workers or on cache hits."""
        cases = [
            {
                "name": row.case.name,
                "scenario": row.case.scenario,
                "varied": row.case.coordinates,
                "episode": row.episode,
                "figures": {name: row.estimate_metric(name)._asdict() for name in METRICS},
                "baseline": row.baseline and self.format_row_name(row.baseline),
                "difference": row.baseline
                and {name: row.estimate_difference(name)._asdict() for name in METRICS},
                "runs": [
                    {"seed": seed} | run["metrics"] | {"bound": run["bound"]}
                    for seed, run in zip(self.seeds, row.runs, strict=True)
                ],
            }
            for row in self.rows
        ]
        return {
            "title": self.experiment.title,
            "on": self.backend,
            "seeds": self.seeds,
            "episodes": self.experiment.episodes,
            "cases": cases,
            "warnings": self.warnings,
        }


def run_comparison(
    experiment: Experiment,
    workers: Workers,
    cache_directory: Path,
    backend: str = "sim",
    on_progress: Callable[[int], None] = lambda finished_count: None,
    command: Sequence[str] = (),
) -> Comparison:
    """Validate `experiment`, run every case on every seed, and return the results.

    Finished runs are cached in `cache_directory`. `on_progress` receives the number of finished runs,
    starting with 0 once all cases are validated. `command` holds the arguments after `dtnd` that started
    the comparison, for error messages that recommend another backend.
    """
    cases = experiment.expand_cases()
    seeds, warnings = validate_cases(
        experiment, backend, workers, command or ("compare", experiment.scenario)
    )
    on_progress(0)
    cache_directory.mkdir(parents=True, exist_ok=True)

    trials = {}
    calls = [(case, seed, workers.dispatch) for case in cases for seed in seeds]
    for index, trial in workers.map_unordered(
        TrialRunner(backend, experiment.episodes, cache_directory).run_trial, calls
    ):
        trials[index] = trial
        on_progress(len(trials) * experiment.episodes)

    rows = []
    baselines: dict[tuple[str, ...], ResultRow] = {}
    # The baseline of a single case is its own first episode.
    shared_dimensions = [*experiment.within, EPISODE_DIMENSION] if len(cases) > 1 else []
    for index, case in enumerate(cases):
        for episode in range(experiment.episodes):
            runs = [trials[index * len(seeds) + offset].runs[episode] for offset in range(len(seeds))]
            row = ResultRow(case, episode + 1, runs)
            baseline = baselines.setdefault(tuple(row.coordinates[key] for key in shared_dimensions), row)
            row.baseline = None if baseline is row else baseline
            rows.append(row)
            for seed, run in zip(seeds, runs, strict=True):
                warnings += [f"{case.name}, seed {seed}: {warning}" for warning in run["warnings"]]
    reused_count = sum(trial.reused_count for trial in trials.values())
    return Comparison(experiment, backend, list(seeds), rows, list(dict.fromkeys(warnings)), reused_count)
