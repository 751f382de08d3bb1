"""`dtnd node`."""

import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import options


def run_node(
    scenario: options.Scenario,
    name: options.NodeName,
    state_directory: options.StateDirectory,
    start: options.Start = None,
    speed: options.Speed = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    keys: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Directory with one NEIGHBOUR.key per link. Default: STATE/keys."),
    ] = None,
    learners: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Load a run's learners.json, if the node has no learned state."),
    ] = None,
    capture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append the node's packets to a pcap file, up to 1 GB."),
    ] = None,
) -> None:
    """Run one node's daemon in the foreground. SIGHUP reloads the scenario."""
    # SIGHUP would terminate the process until the server installs its reload handler.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from dtnd.cla.capture import capture_packets
    from dtnd.daemon.server import run_node
    from dtnd.study.learners import read_learners

    overrides = {"seed": seed, "speed": speed, "start": start}
    network = options.load_with_logging(scenario, assignments, **overrides)
    reload_scenario = partial(options.load_network, scenario, assignments, **overrides)
    with capture_packets(capture):
        learned_state = read_learners(learners, network).get(name, {}) if learners else {}
        run_node(network, name, state_directory, keys, learned_state, reload_scenario)
