"""Prepares the inputs, and prints and saves the results, of `sim`, `run` and `gather`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtnd.cli import console
from dtnd.errors import UserError
from dtnd.study import formatting

if TYPE_CHECKING:
    from dtnd.agent.record import RunRecord
    from dtnd.scenario.network import Network
    from dtnd.study.results import Summary
    from dtnd.testbed.observations import Outcome

MAX_ROWS = 16
"""Longer tables appear in full only in the JSON output and the report."""


def prepare_output(output_directory: Path | None, network: "Network | None" = None) -> None:
    """Raise UserError, before a run starts, if its results cannot be written to `output_directory`."""
    if output_directory is not None:
        from dtnd.study.output_directory import prepare_run_directory

        prepare_run_directory(output_directory, network)


def prepare_run(
    network: "Network", backend: str, learners_path: Path | None, output_directory: Path | None
) -> dict[str, Any] | None:
    """Check that `backend` supports `network` and that the output is writable. Return any learned state."""
    from dtnd.backends import check_backend
    from dtnd.study.learners import read_learners

    check_backend(network, backend)
    learned_state = None if learners_path is None else read_learners(learners_path, network)
    prepare_output(output_directory, network)
    return learned_state


def _print_summary(summary: "Summary") -> None:
    print(f"{summary.scenario}: {formatting.describe_run(summary)}\n")
    for label, value, detail in formatting.format_headline_metrics(summary):
        print(f"{label:<17}{value:>10}  {detail}".rstrip())
    for table in (formatting.tabulate_applications(summary), formatting.tabulate_faults(summary)):
        if table.rows:
            print(f"\n{console.format_table(table._replace(rows=table.rows[:MAX_ROWS]))}", end="")
            if omitted_count := len(table.rows[MAX_ROWS:]):
                print(f"and {omitted_count:,} more; --json lists them all")
    for table, min_rows in (
        (formatting.tabulate_sources(summary), 2),
        (formatting.tabulate_links(summary), 1),
    ):
        if min_rows <= len(table.rows) <= MAX_ROWS:
            print(f"\n{console.format_table(table)}", end="")


def present_summary(
    network: "Network",
    records: Sequence["RunRecord"],
    summary: "Summary",
    as_json: bool,
    output_directory: Path | None,
) -> None:
    """Print `summary` and its warnings. With `output_directory`, add the upper bound and write the files."""
    if output_directory is not None:
        from dtnd.study.bound import compute_bound_if_cheap

        if upper_bound := compute_bound_if_cheap(network, summary.until_s, summary.offered):
            summary = summary.with_bound(upper_bound)
    timing_error = summary.timing and summary.timing.error  # `present_outcome` prints it last.
    console.print_warnings(
        warning
        for warning in summary.warnings + formatting.list_integrity_warnings(summary)
        if warning != timing_error
    )
    if as_json:
        console.print_json(summary.to_plain())
    else:
        _print_summary(summary)
    if output_directory is not None:
        from dtnd.study.output_directory import write_run

        sys.stdout.flush()
        write_run(output_directory, network, records, summary)
        console.print_diagnostic(f"Report: {output_directory / 'report.html'}")


def present_outcome(
    network: "Network", outcome: "Outcome", *, as_json: bool, output_directory: Path | None
) -> None:
    """Print and save the results of a run on daemons. Then raise UserError if its timing was invalid."""
    from dtnd.study.results import summarise_outcome

    present_summary(network, outcome.records, summarise_outcome(network, outcome), as_json, output_directory)
    if outcome.timing.error and outcome.interrupted:
        console.print_warnings([outcome.timing.error])
    elif outcome.timing.error:
        raise UserError(outcome.timing.error)
