"""`dtnd perf`."""

from dataclasses import asdict
from typing import Annotated

import typer

from dtnd.cli import console, options


def run_benchmark(
    size: Annotated[str, typer.Option(metavar="BYTES", help="Payload size, as in 1000 or 1MB.")] = "1000",
    hops: Annotated[int, typer.Option(min=1, max=32, metavar="N", help="Number of links in the chain.")] = 1,
    transport: Annotated[str, typer.Option(metavar="T", help="ltp, tcp-reno, tcp-bbr or tcp-cubic.")] = "ltp",
    keyed: Annotated[bool, typer.Option("--keyed", help="Authenticate the links.")] = False,
    seconds: Annotated[float, typer.Option(min=0.01, metavar="S", help="Sending time in seconds.")] = 3.0,
    loss: Annotated[
        float | None,
        typer.Option(min=0, max=0.5, metavar="RATIO", help="Add a shaper with this packet loss ratio."),
    ] = None,
    stored: Annotated[
        int,
        typer.Option(min=0, max=3_000_000, metavar="N", help="Number of bundles preloaded in each store."),
    ] = 0,
    as_json: options.Json = False,
) -> None:
    """Measure the throughput of a chain of daemons on loopback, with synced stores under TMPDIR."""
    from dtnd.application.protocol import MAX_PAYLOAD_BYTES, check_payload_size
    from dtnd.errors import UserError
    from dtnd.scenario.units import parse_bytes
    from dtnd.testbed.perf import measure_throughput

    payload_bytes = options.parse_quantity("--size", parse_bytes, size)
    if reason := check_payload_size(payload_bytes, MAX_PAYLOAD_BYTES):
        raise UserError(f"--size: {reason}")
    result = measure_throughput(payload_bytes, hops, transport, keyed, seconds, loss=loss, stored=stored)
    if result.filesystem in ("tmpfs", "ramfs"):
        console.print_diagnostic("dtnd: the stores were in memory; set TMPDIR to a directory on a disk")
    console.print_result(
        as_json,
        asdict(result),
        f"{result.bundles_per_s:,.0f} bundles/s, {result.mbit_per_s:,.0f} Mbit/s "
        f"({result.bundles} bundles of {result.size} bytes over {result.hops} x {result.transport} "
        f"in {result.seconds:.2f} s; {result.cpu_us_per_bundle:.1f} us of CPU per bundle)",
    )
