"""`dtnd study`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dtnd.cli import compare, console, options
from dtnd.errors import UserError


def _run_rate_control_study(
    seeds: range,
    varied_keys: dict[str, list[Any]],
    assignments: list[str] | None,
    output_directory: Path,
    job_count: int | None,
    should_discard_cache: bool,
    as_json: bool,
) -> None:
    """Run the `rate-control` study in network namespaces, then save and print its summary."""
    from dtnd.outputs import prepare_directory
    from dtnd.study.rate import cases, study

    selected_cases = cases.select_cases(varied_keys, seeds)
    study.check_host()
    prepare_directory(output_directory, study.RESULT_FILES)
    console.print_diagnostic(
        f"{len(selected_cases)} parallel runs in network namespaces; "
        f"completed runs are cached in {output_directory}"
    )
    with console.show_progress(cases.NAME, len(selected_cases)) as on_progress:
        results = study.run_study(
            selected_cases,
            options.parse_assignments(assignments),
            output_directory / "runs",
            job_count,
            should_discard_cache,
            on_progress,
        )
    summary = study.summarise_results(results)
    study.save_results(results, summary, output_directory)
    console.print_result(as_json, summary, *map(console.format_table, study.build_tables(summary)))


def run_named_study(
    name: Annotated[
        str | None, typer.Argument(help="Built-in study or study file. Omit to list the built-in ones.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Number of seeds per case. Default: the study's.")
    ] = None,
    first_seed: compare.FirstSeed = None,
    assignments: options.Assignments = None,
    vary: compare.Vary = None,
    backend: Annotated[
        compare.Backend | None, typer.Option("--on", help="Backend. Default: sim, or netns for rate-control.")
    ] = None,
    episodes: compare.Episodes = None,
    output_directory: options.ResultsDirectory = None,
    as_json: options.Json = False,
    jobs: compare.Jobs = None,
    dask: compare.Dask = None,
    fresh: compare.Fresh = False,
) -> None:
    """Run an experiment from the papers, or the comparison that a study file defines."""
    from dtnd.study.compare.experiment import find_built_in_studies, parse_vary, read_study
    from dtnd.study.rate import cases

    if name is None:
        titles = {study: read_study(str(path)).title for study, path in find_built_in_studies().items()}
        titles[cases.NAME] = cases.TITLE
        lines = (f"{study:<{max(map(len, titles))}}  {title}" for study, title in titles.items())
        console.print_result(as_json, {"studies": titles}, *lines)
        return
    output_directory = output_directory or Path("results", Path(name).stem)
    if name == cases.NAME:
        if backend not in (None, "netns") or dask or episodes:
            raise UserError(f"the study {name} runs one episode on netns; omit --on, --dask and --episodes")
        first_seed = 1 if first_seed is None else first_seed
        seed_range = range(first_seed, first_seed + (seeds or cases.DEFAULT_SEED_COUNT))
        _run_rate_control_study(
            seed_range, parse_vary(vary or []), assignments, output_directory, jobs, fresh, as_json
        )
        return
    fields = {"seeds": seeds, "first_seed": first_seed, "episodes": episodes, "vary": parse_vary(vary or [])}
    experiment = read_study(name, options.parse_assignments(assignments), **options.omit_unset(fields))
    compare.run_and_report(experiment, output_directory, backend or "sim", jobs, dask, fresh, as_json)
