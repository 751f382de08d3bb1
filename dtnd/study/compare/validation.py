"""Validates every case of an experiment before its first run."""

from collections.abc import Sequence
from typing import NamedTuple

from dtnd.backends import (
    BACKENDS,
    RUNNER_BACKENDS,
    Requirement,
    check_requirements,
    find_requirements,
    format_command,
)
from dtnd.errors import UserError
from dtnd.link.rate import registry
from dtnd.study.compare.experiment import Case, Experiment
from dtnd.study.compare.trial import load_case
from dtnd.study.compare.variants import compute_fingerprint, find_equivalent_values, has_learner
from dtnd.study.compare.workers import Workers

_MAX_COMPARED_SEEDS = 10
"""Variants that are equal on this many seeds are assumed to be equal on all."""


class CaseInspection(NamedTuple):
    """What validation needs from one loaded case. Workers return this instead of the large `Network`."""

    seed: int
    warnings: list[str]
    requirements: list[Requirement]
    fingerprint: str
    has_learner: bool


def _inspect_case(case: Case, seed: int | None, backend: str) -> CaseInspection:
    """Load `case` for `backend`, or raise UserError. A `seed` of None selects the scenario's seed."""
    network = load_case(case, seed)
    requirements = find_requirements(network)
    if backend != "sim":
        registry.validate_rate_controls(network)
    return CaseInspection(
        network.scenario.seed,
        network.warnings,
        requirements,
        compute_fingerprint(network, backend),
        has_learner(network),
    )


def _inspect_cases(
    cases: list[Case], seed: int | None, backend: str, workers: Workers
) -> list[CaseInspection]:
    inspections = dict(workers.map_unordered(_inspect_case, [(case, seed, backend) for case in cases]))
    return [inspections[index] for index in range(len(cases))]


def _check_variants(
    cases: list[Case],
    seeds: range,
    inspections: list[CaseInspection],
    backend: str,
    workers: Workers,
    command: Sequence[str],
) -> None:
    """Raise UserError if `backend` would run two values of a dimension identically.

    `inspections` are those of the first of `seeds`.
    """

    def extend_fingerprints(seed: int, backend: str) -> list[str]:
        pairs = zip(fingerprints, _inspect_cases(cases, seed, backend, workers), strict=True)
        return [fingerprint + inspection.fingerprint for fingerprint, inspection in pairs]

    fingerprints = [inspection.fingerprint for inspection in inspections]
    for seed in seeds[1:_MAX_COMPARED_SEEDS]:
        if find_equivalent_values(cases, fingerprints):
            fingerprints = extend_fingerprints(seed, backend)
    if not (equivalent := find_equivalent_values(cases, fingerprints)):
        return
    dimension, first, second = equivalent
    remedy = "remove one of them, or vary a key that the run uses"
    if backend == "sim" and not find_equivalent_values(cases, extend_fingerprints(seeds[0], "local")):
        remedy = "only real daemons use it, so " + format_command([*command, "--on", "local"], "local")
    raise UserError(
        f"{dimension}: the variants {first:.60} and {second:.60} cannot differ, since "
        f"{BACKENDS[backend].title} would run both identically; {remedy}"
    )


def validate_cases(
    experiment: Experiment, backend: str, workers: Workers, command: Sequence[str]
) -> tuple[range, list[str]]:
    """Return the seeds and the cases' warnings, or raise UserError if the comparison should not run.

    `command` holds the arguments after `dtnd`, without the backend options, for error messages.
    """
    cases = experiment.expand_cases()
    inspections = _inspect_cases(cases, experiment.first_seed, backend, workers)
    requirements = [requirement for inspection in inspections for requirement in inspection.requirements]
    commands = {name: [*command, "--on", name] for name in BACKENDS if name in RUNNER_BACKENDS}
    check_requirements(experiment.scenario, requirements, backend, commands)
    seeds = range(inspections[0].seed, inspections[0].seed + experiment.seeds)
    # A named case may have a scenario with another default seed.
    if any(inspection.seed != seeds[0] for inspection in inspections):
        inspections = _inspect_cases(cases, seeds[0], backend, workers)
    _check_variants(cases, seeds, inspections, backend, workers, command)
    if len(cases) == 1 and experiment.episodes > 1 and not inspections[0].has_learner:
        raise UserError(
            f"episodes: the {experiment.episodes} episodes cannot differ, since no node's algorithm "
            "saves learned state; use one that does, such as smart, or run one episode"
        )
    return seeds, [warning for inspection in inspections for warning in inspection.warnings]
