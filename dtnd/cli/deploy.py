"""`dtnd deploy`."""

from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import console, options

app = typer.Typer(no_args_is_help=True, help="Generate the files that deploy a scenario.")

OutputDirectory = Annotated[Path, typer.Option("--out", metavar="DIR", help="Output directory.")]


@app.command("compose")
def deploy_compose(
    scenario: options.Scenario,
    output_directory: OutputDirectory,
    speed: options.Speed = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
) -> None:
    """Generate a Docker Compose testbed with nodes, shapers, Prometheus and Grafana."""
    from dtnd.testbed.deploy.compose import write_compose

    network = options.load_network(scenario, assignments, speed=speed, seed=seed)
    write_compose(network, output_directory)
    console.print_warnings(network.warnings)
    console.print_diagnostic(
        f"Wrote {output_directory / 'compose.yaml'}. In that directory, run: docker compose up --build"
    )


@app.command("hosts")
def deploy_hosts(
    scenario: options.Scenario,
    output_directory: OutputDirectory,
    start: options.Start = None,
    speed: options.Speed = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    shapers: Annotated[
        bool, typer.Option(help="Emulate the links with shapers. Physical links need none.")
    ] = True,
) -> None:
    """Generate an Ansible playbook, systemd units and keys for one node per host."""
    from dtnd.testbed.deploy.hosts import write_hosts

    network = options.load_network(scenario, assignments, start=start, speed=speed, seed=seed)
    write_hosts(network, output_directory, shapers)
    console.print_warnings(network.warnings)
    console.print_diagnostic(
        f"Wrote {output_directory / 'install.yml'}. In that directory, run: ansible-playbook install.yml"
    )
