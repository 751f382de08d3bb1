"""Trains `ensemble` on traces from simulated or real links.

A row's label is the path's congestion for the data sent at that time, as a later row measures it.
A trace therefore needs no ground truth beyond its sender's measurements.
"""

import csv
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import Any

import numpy as np

from dtnd.errors import UserError
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.adaptive import AdaptiveRateControl
from dtnd.link.rate.classifier import CLASSES, Classifier, Floats
from dtnd.link.rate.ensemble import DEFAULT_CAUTION, Ensemble
from dtnd.link.rate.path_estimator import TRACE_COLUMNS, PathFeatures
from dtnd.link.rate.threshold import HIGH_CONGESTION, MEDIUM_CONGESTION, DelayThreshold
from dtnd.study.rate.fit import Samples, compute_accuracies, fit_ensemble
from dtnd.study.rate.path_simulation import PathConfig, simulate_path

_MIN_PACKET_COUNT = 5000
_MIN_RTT_COUNT = 30
"""A simulation lasts long enough for both of these, at the path's initial rate."""
_MIN_RATE_FACTOR = 0.35


def _draw_log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _draw_path(random: Random, rate: float, delay: float) -> PathConfig:
    """Return a path with the initial `rate` in bit/s and the one-way `delay`, and all else random."""
    duration = max(_MIN_PACKET_COUNT * MAX_DATAGRAM_BYTES * 8 / rate, _MIN_RTT_COUNT * 2 * delay)
    change_times = sorted(random.uniform(0.15, 0.95) * duration for _ in range(random.choice([0, 2, 3, 4])))
    return PathConfig(
        ((0.0, rate), *((time, rate * random.uniform(_MIN_RATE_FACTOR, 1)) for time in change_times)),
        delay,
        max(16 * 1500, rate / 8 * 2 * delay * _draw_log_uniform(random, 0.1, 3)),
        duration,
        loss=random.choice([0, _draw_log_uniform(random, 0.002, 0.03)]),
        jitter=random.choice([0.0005, _draw_log_uniform(random, 0.001, 0.015)]),
        commit_time=_draw_log_uniform(random, 0.001, 0.03),
        cross_traffic_ratio=random.choice([0, 0, random.uniform(0.05, 0.3)]),
        seed=random.getrandbits(32),
    )


def draw_familiar_path(random: Random) -> PathConfig:
    """Return a path from the training distribution."""
    delay = _draw_log_uniform(random, 0.005, 1.2)
    return _draw_path(random, _draw_log_uniform(random, 0.7e6, min(20e6, 3e6 / delay)), delay)


def draw_unfamiliar_path(random: Random) -> PathConfig:
    """Return a path whose jitter, loss, queue, cross traffic or delay is outside the training range."""
    path = draw_familiar_path(random)
    return random.choice(
        [
            replace(path, jitter=random.uniform(0.03, 0.06)),
            replace(path, loss=random.uniform(0.08, 0.2)),
            replace(path, queue_bytes=random.uniform(4, 8) * 1500),
            replace(path, cross_traffic_ratio=random.uniform(0.5, 0.7)),
            _draw_path(random, _draw_log_uniform(random, 0.3e6, 0.6e6), random.uniform(2.5, 5)),
        ]
    )


_MAX_TRACE_ROWS = 2_000_000
_MIN_ROWS_PER_CLASS = 20
_MAX_ROWS_PER_PATH = 500
_EPOCH_COUNT = 25
_MAX_LINE_LENGTH = 4096


def read_trace(path: Path) -> Floats:
    """Return the rows of a trace file, with `TRACE_COLUMNS`. Raise UserError if it is invalid."""
    rows = []
    with path.open(newline="", errors="replace") as file:
        lines = csv.reader(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))
        try:
            if tuple(next(lines, ())) != TRACE_COLUMNS:
                raise ValueError(f"expected the header {','.join(TRACE_COLUMNS)}")
            for line in lines:
                rows.append(np.array(line, float))
                if len(line) != len(TRACE_COLUMNS) or not np.isfinite(rows[-1]).all():
                    raise ValueError(f"expected {len(TRACE_COLUMNS)} finite numbers")
                if len(rows) > _MAX_TRACE_ROWS:
                    raise ValueError(f"the trace exceeds {_MAX_TRACE_ROWS:,} rows")
        except (ValueError, csv.Error) as error:
            raise UserError(
                f"{path}: line {lines.line_num}: {error}; record a trace with rate_settings.trace"
            ) from None
    return np.array(rows).reshape(-1, len(TRACE_COLUMNS))


def label_trace(trace: Floats) -> Samples:
    """Return the labelled rows of `trace`. A decrease in time marks the start of another run."""
    parts = []
    for run in np.split(trace, np.flatnonzero(np.diff(trace[:, 0]) < 0) + 1):
        send_times, report_times, rows = run[:, 0], run[:, 1], run[:, 2:]
        levels = np.digitize(
            [PathFeatures(*row).congestion for row in rows.tolist()], (MEDIUM_CONGESTION, HIGH_CONGESTION)
        )
        # `queue` is the minimum over three reports, so it describes the data of the report before it.
        label_indices = np.searchsorted(send_times, report_times) + 1
        row_indices = np.flatnonzero(label_indices < len(run))
        row_indices = row_indices[
            send_times[label_indices[row_indices]] - report_times[row_indices]
            < 3 * (report_times - send_times)[row_indices] + 0.1
        ]
        parts.append(Samples(rows[row_indices], levels[label_indices[row_indices]]))
    return _concatenate_samples(parts)


def _concatenate_samples(parts: Sequence[Samples]) -> Samples:
    return Samples(
        np.concatenate([part.rows for part in parts]), np.concatenate([part.labels for part in parts])
    )


def _simulate_samples(control: AdaptiveRateControl, random: Random) -> Samples:
    """Run `control` on a random familiar path, and return a random subset of its labelled trace."""
    rows: list[tuple[float, ...]] = []
    control.on_features = lambda sample, features: rows.append(
        (sample.end_time, sample.report_time, *features)
    )
    simulate_path(draw_familiar_path(random), control)
    samples = label_trace(np.array(rows).reshape(-1, len(TRACE_COLUMNS)))
    indices = sorted(random.sample(range(len(samples.labels)), min(_MAX_ROWS_PER_PATH, len(samples.labels))))
    return Samples(samples.rows[indices], samples.labels[indices])


def _split_and_fit(parts: Sequence[Samples], seed: int) -> tuple[Classifier, dict[str, Any]]:
    """Return a trained classifier and its summary. Raise UserError if there is too little data.

    Adjacent rows are correlated, so the 70/15/15 split assigns entire `parts`.
    """
    if len(parts) < 3:
        raise UserError("too little training data; pass --trace, or --links of 20 or more")
    shuffled = Random(seed).sample(parts, len(parts))
    holdout_count = max(1, round(0.15 * len(parts)))
    training, validation, test = map(
        _concatenate_samples,
        (
            shuffled[2 * holdout_count :],
            shuffled[:holdout_count],
            shuffled[holdout_count : 2 * holdout_count],
        ),
    )
    counts = np.bincount(training.labels, minlength=len(CLASSES))
    if counts.min() < _MIN_ROWS_PER_CLASS or not (len(validation.labels) and len(test.labels)):
        raise UserError(
            f"too little training data: class {CLASSES[counts.argmin()]} has {counts.min()} rows, "
            f"expected at least {_MIN_ROWS_PER_CLASS}; "
            "record longer traces on a busy link, or add simulated ones with --links"
        )
    classifier = fit_ensemble(PathFeatures._fields, training, validation, seed, _EPOCH_COUNT)
    row_count = sum(len(part.labels) for part in parts)
    return classifier, {"rows": row_count, "accuracy": compute_accuracies(classifier, training, test)}


def train_classifier(
    seed: int, link_count: int, traces: Sequence[Path], report_progress: Callable[[str], None]
) -> tuple[Classifier, dict[str, Any]]:
    """Return the `ensemble` classifier and its summary, from `traces` and `link_count` simulated links.

    An initial model controls half of the simulated links, so that the final model learns from its errors.
    """
    random, parts = Random(f"train {seed}"), list[Samples]()
    for samples in map(label_trace, map(read_trace, traces)):
        parts += map(Samples, np.array_split(samples.rows, 20), np.array_split(samples.labels, 20))
    if link_count:
        report_progress(f"simulating {link_count // 2} links with delay-threshold")
        parts += [_simulate_samples(DelayThreshold(1), random) for _ in range(link_count // 2)]
        initial_classifier, _ = _split_and_fit(parts, seed)
        report_progress(f"simulating {link_count - link_count // 2} links with an initial model")
        parts += [
            _simulate_samples(Ensemble(1, initial_classifier, DEFAULT_CAUTION), random)
            for _ in range(link_count - link_count // 2)
        ]
    report_progress("training")
    return _split_and_fit(parts, seed)


def evaluate_classifier(
    classifier: Classifier, seed: int, link_count: int
) -> dict[str, list[dict[str, Any]]]:
    """Return closed-loop results on `link_count` new familiar and as many unfamiliar paths.

    `score_gain` is the paired difference to the classifier without uncertainty, with its standard error.
    """
    senders: dict[str, Callable[[], AdaptiveRateControl]] = {
        "classifier alone": lambda: Ensemble(1, classifier, 0),
        "with uncertainty": lambda: Ensemble(1, classifier, DEFAULT_CAUTION),
        "delay-threshold": lambda: DelayThreshold(1),
    }
    rows_by_kind: dict[str, list[dict[str, Any]]] = {}
    for kind, draw_path in (("familiar", draw_familiar_path), ("unfamiliar", draw_unfamiliar_path)):
        random = Random(f"evaluate {seed} {kind}")
        paths = [draw_path(random) for _ in range(link_count)]
        results_by_sender = {
            name: [simulate_path(path, create_control()) for path in paths]
            for name, create_control in senders.items()
        }
        rows_by_kind[kind] = []
        for name, results in results_by_sender.items():
            gains = [
                result.score - baseline.score
                for result, baseline in zip(results, results_by_sender["classifier alone"], strict=True)
            ]
            rows_by_kind[kind].append(
                {
                    "sender": name,
                    "utilisation": fmean(result.utilisation for result in results),
                    "drops": fmean(result.drop_ratio for result in results),
                    "queue_delay_s": fmean(result.queue_delay for result in results),
                    "score_gain": fmean(gains),
                    "score_gain_error": stdev(gains) / len(gains) ** 0.5,
                }
            )
    return rows_by_kind
