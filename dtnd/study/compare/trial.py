"""Runs a trial: every episode of one case on one seed. Each result is cached under a hash of its inputs."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from dtnd.agent.registry import validate_algorithms
from dtnd.errors import UserError
from dtnd.scenario.limits import check_run_size
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network
from dtnd.study import series
from dtnd.study.bound import compute_bound
from dtnd.study.compare.dependencies import describe_environment, find_user_code, hash_dependencies
from dtnd.study.compare.experiment import Case
from dtnd.study.compare.metrics import extract_metrics
from dtnd.study.compare.workers import Dispatcher, call_locally
from dtnd.study.delivery_table import DeliveryTable
from dtnd.study.formatting import list_integrity_warnings
from dtnd.study.learners import LearnerStates, collect_learner_states
from dtnd.study.results import Bound, summarise_outcome, summarise_run

BIN_COUNT = 60
_ALGORITHM_KEYS = ("router", "congestion", "settings", "receipts", "accept_dropped")
"""Node keys that do not affect the bound. Cases that differ only in these share one cached bound."""


class RunResult(TypedDict):
    """The result of one run, as JSON-serialisable values."""

    duration: float
    metrics: dict[str, float | None]
    bound: dict[str, Any]
    warnings: list[str]
    """The run's own warnings. The scenario's are not cached, since they name files that may be renamed."""
    series: dict[str, list[float | None]]
    """At the ends of BIN_COUNT equal bins: "deliveries", "latency", "reward" and "STATE/action" Q-values."""
    learner_states: LearnerStates | None


def _compute_bound_fields(network: Network) -> dict[str, Any]:
    """Return the fields of the network's `Bound`, as JSON-serialisable values."""
    return asdict(compute_bound(network))


def _run_episode(
    network: Network,
    backend: str,
    learner_states: LearnerStates | None,
    bound_fields: dict[str, Any],
    should_save_learners: bool,
) -> RunResult:
    """Run `network` once on `backend`, starting from `learner_states`."""
    if backend == "sim":
        from dtnd.sim.simulator import simulate

        records = simulate(network, learner_states)
        summary = summarise_run(network, records)
    else:
        from dtnd.testbed.run import run

        outcome = run(network, backend, learned=learner_states)
        if outcome.interrupted:
            raise KeyboardInterrupt
        records = outcome.records
        summary = summarise_outcome(network, outcome)
    bin_edges = np.linspace(0, network.duration, BIN_COUNT + 1)
    counts, latencies = series.bin_delivered(DeliveryTable(records, network.duration), bin_edges)
    curves = {"deliveries": counts.cumsum(), "latency": latencies}
    if learners := series.select_learner_records(records):
        curves["reward"] = np.mean([series.sample_reward(r, bin_edges[1:]) for r in learners], axis=0)
        curves |= series.sample_q_values(learners, bin_edges[1:])
    return RunResult(
        duration=network.duration,
        metrics=extract_metrics(summary.with_bound(Bound(**bound_fields))),
        bound=bound_fields,
        warnings=[text for text in summary.warnings if text not in network.warnings]
        + list_integrity_warnings(summary),
        series={
            name: [v if np.isfinite(v) else None for v in curve.tolist()] for name, curve in curves.items()
        },
        learner_states=collect_learner_states(network, records) if should_save_learners else None,
    )


def load_case(case: Case, seed: int | None) -> Network:
    """Load `case` with `seed`, or with its scenario's seed if None. Raise UserError if it cannot run."""
    try:
        network = load(case.scenario, case.overrides | ({} if seed is None else {"seed": seed}))
        validate_algorithms(network)
        check_run_size(network)
    except UserError as error:
        raise UserError(f"case '{case.name}': {error}" if case.coordinates else str(error)) from None
    return network


class TrialResult(NamedTuple):
    runs: list[RunResult]
    """One per episode."""
    reused_count: int
    """The number of `runs` that were loaded from the cache."""


@dataclass(frozen=True)
class TrialRunner:
    """Runs the trials of one comparison, and caches their results."""

    backend: str
    episode_count: int
    cache_directory: Path

    def _load_or_compute(
        self, inputs: list[Any], compute: Callable[..., Any], *arguments: Any
    ) -> tuple[Any, bool]:
        """Return `(result, is_cached)` for the key `inputs`. On a miss, cache `compute(*arguments)`."""
        key = json.dumps([*describe_environment(), *inputs], default=str)
        path = self.cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        try:
            return json.loads(path.read_bytes()), True
        except (FileNotFoundError, ValueError):
            pass  # A file truncated by a power failure is also a miss.
        encoded = json.dumps(compute(*arguments))
        with tempfile.NamedTemporaryFile("w", dir=self.cache_directory, suffix=".part", delete=False) as file:
            file.write(encoded)
        Path(file.name).replace(path)
        # Decode a new result too, so that the next episode starts from the same values as after a resume.
        return json.loads(encoded), False

    def run_trial(self, case: Case, seed: int, dispatch: Dispatcher = call_locally) -> TrialResult:
        """Run every episode of `case` on `seed`. The bound and each run are computed through `dispatch`."""
        network = load_case(case, seed)
        sources, scenario = find_user_code(network).sources, flatten_network(network)
        dependencies = hash_dependencies(network, self.cache_directory)
        algorithms = [
            {key: table.pop(key, None) for key in _ALGORITHM_KEYS}
            for table in (scenario["defaults"], *scenario["nodes"].values())
        ]
        scenario_hash = hashlib.sha256(json.dumps(scenario, default=str).encode()).hexdigest()
        del scenario  # It lists every contact, so free it before the runs.
        bound_fields, _ = self._load_or_compute(
            [scenario_hash], dispatch, sources, _compute_bound_fields, network
        )
        runs, reused_count, states, should_save = [], 0, None, self.episode_count > 1
        for episode in range(self.episode_count):
            inputs = [scenario_hash, algorithms, dependencies, self.backend, episode, should_save, states]
            run, is_cached = self._load_or_compute(
                inputs,
                dispatch,
                sources,
                _run_episode,
                network,
                self.backend,
                states,
                bound_fields,
                should_save,
            )
            states, run["learner_states"] = run["learner_states"], None
            runs.append(cast(RunResult, run))
            reused_count += is_cached
        return TrialResult(runs, reused_count)
