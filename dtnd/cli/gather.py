"""`dtnd gather`."""

from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import options, results


def gather_deployment(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Output directory of `dtnd deploy`.")
    ] = Path(),
    extra_arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- OPTION...]", help="Arguments for ansible-playbook or docker compose."),
    ] = None,
    as_json: options.Json = False,
    output_directory: options.OutputDirectory = None,
) -> None:
    """Collect the run records of a deployment's nodes, running or stopped, into a summary and report."""
    from dtnd.testbed.deploy.gather import gather_results

    results.prepare_output(output_directory)
    network, outcome = gather_results(directory, extra_arguments or [])
    results.present_outcome(network, outcome, as_json=as_json, output_directory=output_directory)
