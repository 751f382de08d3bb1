"""Formats a comparison as tables, and writes its result files."""

import math
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from dtnd.outputs import open_output_directory
from dtnd.study.compare.comparison import Comparison, Estimate
from dtnd.study.compare.experiment import CASE_DIMENSION, Experiment
from dtnd.study.compare.metrics import HEADLINE_METRICS, METRICS
from dtnd.study.formatting import BOUND_METHOD_LABELS, Table
from dtnd.study.output_directory import COMPARISON_FILES, escape_csv_formula, write_csv, write_json
from dtnd.study.templating import render_template

_COUNT_METRICS = ("offered", "refused", "throttled", "delivered", "relayed", "dropped")


def _format_estimate(metric: str, estimate: Estimate, is_difference: bool = False) -> str:
    """Return "MEAN ± HALF_WIDTH UNIT". A difference is signed; for a share it is in percentage points."""
    if estimate.mean is None:
        return "-"
    kind = METRICS[metric].kind
    scale, unit = {"share": (100, " pt" if is_difference else "%"), "seconds": (1, " s")}.get(kind, (1, ""))
    magnitude = max(abs(estimate.mean), abs(estimate.high or 0))
    decimals = {"share": 1, "ratio": 3, "count": 1, "bytes": 0}.get(
        kind, max(0, 2 - math.floor(math.log10(magnitude or 1)))
    )
    interval = "" if estimate.high is None else f" ± {(estimate.high - estimate.mean) * scale:,.{decimals}f}"
    return f"{estimate.mean * scale:{'+' if is_difference else ''}z,.{decimals}f}{interval}{unit}"


def tabulate_metrics(comparison: Comparison, metrics: Sequence[str] = HEADLINE_METRICS) -> Table:
    """Return the mean and confidence interval of `metrics`, with one row per case and episode."""
    rows = [
        [comparison.format_row_name(row), *(_format_estimate(m, row.estimate_metric(m)) for m in metrics)]
        for row in comparison.rows
    ]
    return Table(["case", *(METRICS[metric].title.lower() for metric in metrics)], rows)


def tabulate_differences(comparison: Comparison) -> tuple[str, Table]:
    """Return a heading and a table of each row's paired differences from its baseline."""
    rows = [(row, comparison.format_row_name(row.baseline)) for row in comparison.rows if row.baseline]
    baselines = {baseline for _, baseline in rows}
    has_baseline_column = len(baselines) != 1
    cells = [
        [
            comparison.format_row_name(row),
            *[baseline] * has_baseline_column,
            *(_format_estimate(m, row.estimate_difference(m), is_difference=True) for m in HEADLINE_METRICS),
        ]
        for row, baseline in rows
    ]
    header = [
        "case",
        *["baseline"] * has_baseline_column,
        *(METRICS[m].title.lower() for m in HEADLINE_METRICS),
    ]
    return "Paired differences" + ("" if has_baseline_column else f" from {baselines.pop()}"), Table(
        header, cells
    )


def describe_comparison(comparison: Comparison) -> str:
    """Return one line with the comparison's backend, seeds and bound methods."""
    backend = "Simulated" if comparison.backend == "sim" else f"Real daemons ({comparison.backend})"
    methods = sorted({run["bound"]["method"] for row in comparison.rows for run in row.runs})
    seeds = (
        f"means with 95% confidence intervals over seeds {comparison.seeds[0]} to {comparison.seeds[-1]}"
        if len(comparison.seeds) > 1
        else f"seed {comparison.seeds[0]}"
    )
    return f"{backend}; {seeds}. Upper bound: {'; '.join(BOUND_METHOD_LABELS[method] for method in methods)}."


def _write_csv_files(directory: Path, comparison: Comparison) -> None:
    """Write runs.csv and comparison.csv."""
    dimensions = [key for key in comparison.experiment.dimensions if key != CASE_DIMENSION]
    key_columns = ["case", *map(escape_csv_formula, dimensions), "episode"]
    rows = [
        (
            row,
            [
                *map(escape_csv_formula, [row.case.name, *(row.coordinates[d] for d in dimensions)]),
                row.episode,
            ],
        )
        for row in comparison.rows
    ]
    write_csv(
        directory / "runs.csv",
        [*key_columns, "seed", *METRICS, "bound_bundles", "bound_bytes", "bound_method"],
        (
            [
                *key_cells,
                seed,
                *(run["metrics"][metric] for metric in METRICS),
                *(run["bound"][key] for key in ("bundles", "bytes", "method")),
            ]
            for row, key_cells in rows
            for seed, run in zip(comparison.seeds, row.runs, strict=True)
        ),
    )
    write_csv(
        directory / "comparison.csv",
        [*key_columns, "figure", *Estimate._fields, "difference", "difference_low", "difference_high"],
        (
            [*key_cells, metric, *row.estimate_metric(metric), *row.estimate_difference(metric)[:3]]
            for row, key_cells in rows
            for metric in METRICS
        ),
    )


def list_files(experiment: Experiment) -> list[str]:
    """Return the relative paths of the files that `write_comparison` may create."""
    from dtnd.study.compare.plots import list_plots

    plot_files = (f"plots/{stem}.{suffix}" for stem in list_plots(experiment) for suffix in ("svg", "pdf"))
    return [*COMPARISON_FILES, *plot_files]


def write_comparison(output_directory: Path, comparison: Comparison) -> None:
    """Write the comparison's JSON, CSV files, plots and report.html to `output_directory`."""
    from dtnd.study.compare.plots import save_plots

    with open_output_directory(output_directory, list_files(comparison.experiment)) as directory:
        write_json(directory / "comparison.json", comparison.to_plain())
        _write_csv_files(directory, comparison)
        saved_plots, omitted_titles = save_plots(comparison, directory / "plots")
        difference_heading, difference_table = tabulate_differences(comparison)
        html = render_template(
            "comparison.html",
            experiment=comparison.experiment,
            subtitle=describe_comparison(comparison),
            warnings=comparison.warnings,
            plots=[
                (plot, b64encode((directory / "plots" / f"{plot.file_stem}.svg").read_bytes()).decode())
                for plot in saved_plots
            ],
            omitted_titles=omitted_titles,
            tables={
                "Results": tabulate_metrics(comparison),
                difference_heading: difference_table,
                "Counts": tabulate_metrics(comparison, _COUNT_METRICS),
            },
            cases=comparison.experiment.expand_cases(),
        )
        (directory / "report.html").write_text(html, "utf-8")
