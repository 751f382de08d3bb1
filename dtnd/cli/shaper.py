"""`dtnd shaper`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from dtnd.cli import options
from dtnd.errors import UserError


def _check_report_file(path: Path | None) -> None:
    """Raise UserError if `path` holds anything but an earlier shaper report.

    A shaper rewrites its report every second, so the file is identified by its first key, not by a manifest.
    """
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        prefix = file.read(64).strip(b"\0")  # A power failure may leave the file empty or zeroed.
    if prefix and not prefix.startswith(b'{"shaper": '):
        raise UserError(f"--report {path}: it exists, and is not a shaper's report; choose another file")


def run_shaper(
    scenario: options.Scenario,
    name: options.NodeName,
    start: options.Start = None,
    speed: options.Speed = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    kind: Annotated[
        Literal["auto", "netem", "tun"],
        typer.Option(help="Shaper: netem, tun, or auto for netem if available."),
    ] = "auto",
    metrics_port: Annotated[
        int, typer.Option(min=0, max=65535, help="TCP port of /metrics, /report and /ready; 0 disables.")
    ] = 9114,
    spare: Annotated[
        list[int] | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="TCP port to leave unshaped. Repeatable."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write per-link measurements to this JSON file.")
    ] = None,
) -> None:
    """Apply the contact plan's rate, delay and loss to this host's traffic to a node's neighbours."""
    from dtnd.testbed.shapers.host import shape_host

    network = options.load_with_logging(scenario, assignments, start=start, speed=speed, seed=seed)
    _check_report_file(report)
    start_time = network.scenario.start
    windows = (window for timeline in network.actual.timelines.values() for window in timeline.windows)
    if start_time is None and any(window.start > 0 or window.end < float("inf") for window in windows):
        raise network.build_config_error(
            "start", "missing, and the plan is timed; pass the same --start to every node and shaper"
        )
    shape_host(
        network,
        name,
        start_time.timestamp() if start_time else time.time(),
        kind=kind,
        metrics_port=metrics_port,
        unshaped_ports=spare or (),
        report=report,
    )
