"""`dtnd run`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from dtnd.cli import console, options, results
from dtnd.errors import UserError

_SIGINT_EXIT_STATUS = 130


def run_scenario(
    scenario: options.Scenario,
    backend: Annotated[
        str, typer.Option("--on", metavar="local|netns|docker", help="Backend: local, netns or docker.")
    ] = "local",
    speed: options.Speed = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
    output_directory: options.OutputDirectory = None,
    learners: options.Learners = None,
    capture: Annotated[
        bool, typer.Option("--capture", help="Write each node's packets to NAME.pcap in --out.")
    ] = False,
) -> None:
    """Run a scenario on real daemons, sockets and disks."""
    from dtnd.cli.live import open_live_view
    from dtnd.study.output_directory import track_captures
    from dtnd.testbed.run import TimingError, run

    network = options.load_network(scenario, assignments, speed=speed, seed=seed)
    if capture and output_directory is None:
        raise UserError("--capture needs an output directory; add --out DIR")
    learned_state = results.prepare_run(network, backend, learners, output_directory)
    capture_directory = output_directory if capture else None
    with (
        track_captures(capture_directory, network) if capture_directory else nullcontext(),
        open_live_view(network, backend) as on_progress,
    ):
        try:
            outcome = run(network, backend, on_progress, learned_state, capture_directory)
        except TimingError as error:
            outcome = error.outcome
    if outcome.interrupted:
        console.print_diagnostic(
            f"interrupted at {outcome.until:.0f} s of {network.duration:g} s; results so far:"
        )
    results.present_outcome(network, outcome, as_json=as_json, output_directory=output_directory)
    if outcome.interrupted:
        raise typer.Exit(_SIGINT_EXIT_STATUS)
