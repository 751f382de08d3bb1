"""`dtnd compare`, and the options and execution that `dtnd study` shares with it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from dtnd.cli import console, options
from dtnd.errors import UserError

if TYPE_CHECKING:
    from dtnd.study.compare.experiment import Experiment

MAX_JOBS = 1024

Backend = Literal["sim", "local", "netns", "docker"]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Scenario key and its values. Repeat to run every combination."),
]
FirstSeed = Annotated[
    int | None, typer.Option("--first-seed", "--seed", help="First random seed. Default: the scenario's.")
]
Episodes = Annotated[
    int | None, typer.Option(min=1, help="Number of consecutive runs that carry learned state forward.")
]
Jobs = Annotated[
    int | None, typer.Option(min=1, max=MAX_JOBS, help="Number of parallel runs. Default: one per core.")
]
Dask = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Discard cached runs in the output directory.")]


def _strip_backend_options(arguments: list[str]) -> list[str]:
    """Return `arguments` without `--on`, `--jobs`, `--dask` and their values."""
    kept, remaining = [], iter(arguments)
    for argument in remaining:
        option, equals, _ = argument.partition("=")
        if option not in ("--on", "--jobs", "--dask"):
            kept.append(argument)
        elif not equals:
            next(remaining, None)
    return kept


def run_and_report(
    experiment: "Experiment",
    output_directory: Path,
    backend: Backend,
    job_count: int | None,
    dask_address: str | None,
    should_discard_cache: bool,
    as_json: bool,
) -> None:
    """Run every case of `experiment`, print the comparison and write its report to `output_directory`."""
    from dtnd.outputs import prepare_directory
    from dtnd.study.compare import output, workers
    from dtnd.study.compare.comparison import run_comparison
    from dtnd.study.extras import require_extra

    require_extra("study", "a comparison")
    if backend != "sim" and (dask_address or (job_count or 1) > 1):
        raise UserError(f"--on {backend}: runs on daemons cannot share the machine; omit --jobs and --dask")
    trial_count = len(experiment.expand_cases()) * experiment.seeds
    run_count, cache_directory = trial_count * experiment.episodes, output_directory / "runs"
    local_job_count = min(trial_count, job_count or workers.count_cores()) if backend == "sim" else 1
    try:
        with (
            workers.open_dask_workers(dask_address, job_count)
            if dask_address
            else workers.open_local_workers(local_job_count) as pool,
            console.show_progress(experiment.title, run_count) as update_bar,
        ):
            last_decile = -1

            def report_progress(completed_count: int) -> None:
                nonlocal last_decile
                if not completed_count:  # The cases are valid, and no run has started.
                    prepare_directory(output_directory, output.list_files(experiment))
                    for path in (
                        cache_directory.glob("[0-9a-f]" * 32 + ".json") if should_discard_cache else ()
                    ):
                        path.unlink()
                update_bar(completed_count)
                if not sys.stderr.isatty() and last_decile < (
                    last_decile := 10 * completed_count // run_count
                ):
                    console.print_diagnostic(f"{completed_count} of {run_count} runs")

            comparison = run_comparison(
                experiment,
                pool,
                cache_directory,
                backend,
                report_progress,
                _strip_backend_options(sys.argv[1:]),
            )
    except KeyboardInterrupt:
        console.print_diagnostic(
            f"dtnd: interrupted; the same command resumes from the runs in {cache_directory}"
        )
        raise typer.Exit(130) from None
    if comparison.reused_count:
        console.print_diagnostic(
            f"{comparison.reused_count} of {run_count} runs were already in {cache_directory}"
        )
    console.print_warnings(comparison.warnings)
    if as_json:
        console.print_json(comparison.to_plain())
    else:
        print(f"{experiment.title}\n{output.describe_comparison(comparison)}\n")
        print(console.format_table(output.tabulate_metrics(comparison)), end="")
        heading, difference_table = output.tabulate_differences(comparison)
        if difference_table.rows:
            print(f"\n{heading}\n{console.format_table(difference_table)}", end="")
    sys.stdout.flush()
    output.write_comparison(output_directory, comparison)
    console.print_diagnostic(f"Report: {output_directory / 'report.html'}")


def compare_variants(
    scenario: options.Scenario,
    vary: Vary = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Number of seeds per case. Default: 10.")] = None,
    first_seed: FirstSeed = None,
    assignments: options.Assignments = None,
    backend: Annotated[Backend, typer.Option("--on", help="Backend: sim, local, netns or docker.")] = "sim",
    episodes: Episodes = None,
    output_directory: options.ResultsDirectory = None,
    as_json: options.Json = False,
    jobs: Jobs = None,
    dask: Dask = None,
    fresh: Fresh = False,
) -> None:
    """Run variants of a scenario on the same seeds, and report means with 95% confidence intervals."""
    from dtnd.scenario.validation import validate_table
    from dtnd.study.compare.experiment import Experiment, parse_vary

    varied_keys = parse_vary(vary or [])
    fields = {
        "title": f"{scenario}: {', '.join(varied_keys)}" if varied_keys else scenario,
        "scenario": scenario,
        "set": options.parse_assignments(assignments),
        "vary": varied_keys,
        "seeds": seeds,
        "first_seed": first_seed,
        "episodes": episodes,
    }
    experiment = validate_table(Experiment, options.omit_unset(fields), "")
    output_directory = output_directory or Path("results", f"compare-{Path(scenario).stem}")
    run_and_report(experiment, output_directory, backend, jobs, dask, fresh, as_json)
