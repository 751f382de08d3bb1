"""Runs the cases of the rate-control study in parallel, and aggregates their results."""

import json
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from time import sleep
from typing import Any

from dtnd.backends import check_backend
from dtnd.errors import UserError
from dtnd.link.rate import registry
from dtnd.outputs import open_output_directory, open_output_file
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.scenario.save import flatten_network, format_scenario
from dtnd.study.compare.dependencies import describe_environment, hash_dependencies
from dtnd.study.formatting import Table
from dtnd.study.output_directory import write_csv
from dtnd.study.rate.cases import SENDERS, SHARED, Case
from dtnd.study.rate.trial import Measures, run_case
from dtnd.system.linux import NET_ADMIN, NET_RAW, SYS_ADMIN, has_capabilities

Results = Mapping[Case, Measures]

RESULT_FILES = "runs.csv", "summary.json"

_JOBS_PER_CORE = 4
_START_CPU_S = 3.0
"""The CPU time to start one case's daemons and shapers. Starts are staggered, to protect running cases."""
_MAX_ATTEMPTS = 2


def check_host() -> None:
    """Raise UserError unless this process can create network namespaces."""
    if sys.platform != "linux" or not has_capabilities(SYS_ADMIN, NET_ADMIN, NET_RAW):
        raise UserError("this study creates network namespaces, which needs root on Linux; use sudo")


def _write_scenario(case: Case, overrides: Mapping[str, Any], directory: Path) -> Network:
    """Write the scenario of `case` to `directory`, where `dtnd run` can repeat it, and return it loaded."""
    path = directory / f"{case.sender}-{case.delay}-{case.link}-{case.seed}.toml"
    content = format_scenario(case.build_scenario()).encode()
    with open_output_file(path, content):
        path.write_bytes(content)
    network = load(path, overrides)
    check_backend(network, "netns")
    registry.validate_rate_controls(network)
    return network


def _get_cache_path(network: Network) -> Path:
    """Return the path of the case's cached result, keyed by the environment and all scenario inputs."""
    inputs = [
        describe_environment(),
        hash_dependencies(network, Path(network.name).parent),
        flatten_network(network),
    ]
    digest = sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:12]
    return Path(network.name).with_suffix(f".{digest}.json")


def run_study(
    cases: Sequence[Case],
    overrides: Mapping[str, Any],
    directory: Path,
    jobs: int | None,
    should_rerun: bool,
    report_progress: Callable[[int], None],
) -> Results:
    """Run `cases`, at most `jobs` at a time, and return their measurements.

    Results are cached in `directory` and reused unless `should_rerun`. `report_progress` receives the number
    of finished cases. Raise UserError if a case fails `_MAX_ATTEMPTS` times.
    """
    directory.mkdir(exist_ok=True)
    networks = {case: _write_scenario(case, overrides, directory) for case in cases}
    cache_paths = {case: _get_cache_path(network) for case, network in networks.items()}
    results = {
        case: Measures(**json.loads(cache_paths[case].read_text()))
        for case in cases
        if not should_rerun and cache_paths[case].exists()
    }
    pending = [(case, 1) for case in reversed(cases) if case not in results]
    core_count = len(os.sched_getaffinity(0))
    jobs = jobs or _JOBS_PER_CORE * core_count
    running: dict[Future[Measures], tuple[Case, int]] = {}
    failure: UserError | None = None
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("forkserver")) as pool:
        while pending or running:
            report_progress(len(results))
            if pending and len(running) < jobs:
                case, attempt = pending.pop()
                running[pool.submit(run_case, case, networks[case])] = case, attempt
                sleep(_START_CPU_S / core_count)
            for done in wait(running, 0 if pending and len(running) < jobs else None, FIRST_COMPLETED).done:
                case, attempt = running.pop(done)
                try:
                    results[case] = done.result()
                except UserError as error:
                    # A run that fell behind real time is rejected, regardless of its results, and retried.
                    if attempt < _MAX_ATTEMPTS and not failure:
                        pending.append((case, attempt + 1))
                    else:
                        failure, pending = UserError(f"{networks[case].name}: {error} (or fewer --jobs)"), []
                else:
                    temporary_path = cache_paths[case].with_suffix(".new")
                    temporary_path.write_text(json.dumps(results[case]._asdict()))
                    temporary_path.replace(cache_paths[case])
    if failure:
        raise failure
    return {case: results[case] for case in cases}


def _average_by(results: Results, key: Callable[[Case], tuple[Any, ...]]) -> dict[tuple[Any, ...], Measures]:
    """Return the mean of each measurement over the cases that have the same `key`."""
    groups = defaultdict(list)
    for case, measures in results.items():
        groups[key(case)].append(measures)
    return {name: Measures(*map(fmean, zip(*group, strict=True))) for name, group in groups.items()}


def _compute_claims(unshared_results: Results) -> dict[str, float | None]:
    """Return `ensemble`'s results relative to Reno and BBR, or an empty dict if one of them is missing."""
    pooled = _average_by(unshared_results, lambda case: (case.sender,))
    ensemble, reno, bbr = (pooled.get((name,)) for name in ("ensemble", "tcp-reno", "tcp-bbr"))
    if not (ensemble and reno and bbr and reno.goodput):
        return {}
    return {
        "utilisation_over_reno": ensemble.utilisation / reno.utilisation,
        "goodput_over_reno": ensemble.goodput / reno.goodput,
        "fewer_drops_than_bbr": 1 - ensemble.queue_drops / bbr.queue_drops if bbr.queue_drops else None,
        "utilisation_less_bbr": ensemble.utilisation - bbr.utilisation,
        "goodput_less_bbr": ensemble.goodput - bbr.goodput,
    }


def summarise_results(results: Results) -> dict[str, Any]:
    """Return the content of summary.json. Means weight runs equally, and pooled ones omit the shared link."""
    unshared_results = {case: measures for case, measures in results.items() if case.link != SHARED}
    seeds = sorted({case.seed for case in results})
    return {
        "seeds": seeds,
        "pooled": [
            {"sender": key[0]} | measures._asdict()
            for key, measures in _average_by(unshared_results, lambda case: case[:1]).items()
        ],
        "cases": [
            dict(zip(Case._fields, key, strict=False)) | measures._asdict()
            for key, measures in _average_by(results, lambda case: case[:3]).items()
        ],
        "claims": _compute_claims(unshared_results),
        "claims_by_seed": [
            _compute_claims(
                {case: measures for case, measures in unshared_results.items() if case.seed == seed}
            )
            for seed in seeds
        ],
    }


def save_results(results: Results, summary: dict[str, Any], output_directory: Path) -> None:
    """Write `RESULT_FILES` to `output_directory`."""
    with open_output_directory(output_directory, RESULT_FILES) as directory:
        write_csv(
            directory / "runs.csv",
            Case._fields + Measures._fields,
            (case + measures for case, measures in results.items()),
        )
        (directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")


_CLAIM_FORMATS = {
    "utilisation_over_reno": ("utilisation ratio to Reno", "{:.2f}"),
    "goodput_over_reno": ("goodput ratio to Reno", "{:.2f}"),
    "fewer_drops_than_bbr": ("fewer queue drops than BBR", "{:.0%}"),
    "utilisation_less_bbr": ("utilisation difference to BBR", "{:+.1%}"),
    "goodput_less_bbr": ("goodput difference to BBR", "{:+.1%}"),
}


def build_tables(summary: dict[str, Any]) -> list[Table]:
    """Return the non-empty terminal tables for `summary`: pooled, by case, shared link and claims."""
    pooled = Table(
        ["Pooled", "Utilisation", "Goodput", "Drops per run", "Queue delay", "Urgent latency", "On time"],
        [
            [
                *(row["sender"], f"{row['utilisation']:.1%}", f"{row['goodput']:.1%}"),
                *(f"{row['queue_drops']:.0f}", f"{row['queue_delay_s'] * 1000:.0f} ms"),
                *(f"{row['urgent_latency_s']:.1f} s", f"{row['on_time']:.0%}"),
            ]
            for row in summary["pooled"]
        ],
    )
    cells: dict[str, list[str]] = defaultdict(list)
    shared = Table(["Shared with a Reno flow", "Sender goodput", "Reno goodput"], [])
    for row in summary["cases"]:
        if row["link"] == SHARED:
            shared.rows.append(
                [f"{row['sender']} {row['delay']}", f"{row['goodput']:.0%}", f"{row['rival']:.0%}"]
            )
        else:
            cells[f"{row['delay']} {row['link']}"].append(
                f"{row['utilisation']:.0%} / {row['queue_drops']:.0f}"
            )
    senders = [name for name in SENDERS if any(row["sender"] == name for row in summary["pooled"])]
    by_case = Table(["Utilisation / drops", *senders], [[name, *row] for name, row in cells.items()])
    claims = Table(["ensemble", "Pooled", *(f"Seed {seed}" for seed in summary["seeds"])], [])
    for key in summary["claims"]:
        title, template = _CLAIM_FORMATS[key]
        values = [entry.get(key) for entry in (summary["claims"], *summary["claims_by_seed"])]
        claims.rows.append([title, *("-" if value is None else template.format(value) for value in values)])
    return [table for table in (pooled, by_case, shared, claims) if table.rows]
