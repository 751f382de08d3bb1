"""`dtnd ping`."""

import asyncio
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import console, options
from dtnd.daemon.client import Node, connect
from dtnd.errors import UserError
from dtnd.wire.eid import ECHO_SERVICE, Eid, Ipn, parse_eid

_TIMEOUT_MARGIN_S = 10.0
_PING_INTERVAL_S = 0.2


def _format_node(target: Eid) -> str:
    """Return the endpoint ID `target` without its service."""
    return str(target).rpartition("." if isinstance(target, Ipn) else "/")[0]


async def _estimate_timeout(node: Node, target: Eid) -> float:
    """Return a timeout in seconds from the planned round-trip time. Raise UserError if there is no route."""
    planned_rtt_s = await node.round_trip(str(target))
    if planned_rtt_s is None:
        raise UserError(
            f"the contact plan has no route to {_format_node(target)} and back; "
            "check its links, or set --timeout"
        )
    if planned_rtt_s > _TIMEOUT_MARGIN_S:
        console.print_diagnostic(f"dtnd: the planned round-trip time is {planned_rtt_s:.0f} s")
    return 1.5 * planned_rtt_s + _TIMEOUT_MARGIN_S


async def _measure_round_trips(
    state_directory: Path, target: Eid, count: int, timeout: float | None, is_quiet: bool
) -> list[float]:
    """Send `count` echo requests to `target`, and return each reply's round-trip time in seconds."""
    reply_service = (1 << 20) + secrets.randbits(30)
    send_times: dict[bytes, float] = {}
    rtts: list[float] = []
    async with connect(state_directory) as node:
        total_timeout_s = (
            await _estimate_timeout(node, target) if timeout is None else timeout
        ) + count * _PING_INTERVAL_S
        # A reply that arrives after this command has exited should expire soon.
        lifetime = total_timeout_s * (await node.status())["speed"]
        replies = node.receive(reply_service, count)

        async def receive_replies() -> None:
            async for reply in replies:
                rtts.append(time.monotonic() - send_times[reply.payload])
                if not is_quiet:
                    print(
                        f"reply {reply.payload.decode()} from {_format_node(target)}: "
                        f"{rtts[-1] * 1000:.1f} ms",
                        flush=True,
                    )

        receive_task = asyncio.create_task(receive_replies())
        with suppress(TimeoutError):
            async with asyncio.timeout(total_timeout_s):
                for sequence in range(1, count + 1):
                    send_times[b"%d" % sequence] = time.monotonic()
                    await node.send(
                        str(target), b"%d" % sequence, lifetime, source_service=reply_service, timeout=0
                    )
                    await asyncio.wait([receive_task], timeout=_PING_INTERVAL_S)
                await receive_task
        receive_task.cancel()
    return rtts


def ping_node(
    state_directory: options.StateDirectory,
    eid: Annotated[str, typer.Argument(help="Any endpoint ID of the target node, as in ipn:2.0.")],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="Number of pings.")] = 3,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Measure the wall-clock round-trip time to a node. The contact plan sets the default timeout."""
    endpoint = parse_eid(eid)
    target = (
        Ipn(endpoint.node, ECHO_SERVICE)
        if isinstance(endpoint, Ipn)
        else f"dtn://{endpoint.split('/')[2]}/{ECHO_SERVICE}"
    )
    timeout_s = options.parse_duration("--timeout", timeout)
    rtts = asyncio.run(_measure_round_trips(state_directory, target, count, timeout_s, as_json))
    mean_rtt = sum(rtts) / len(rtts) if rtts else None
    console.print_result(
        as_json,
        {"sent": count, "received": len(rtts), "round_trip_s": mean_rtt, "round_trips_s": rtts},
        f"{count} sent, {len(rtts)} received"
        + (f", mean round trip {mean_rtt * 1000:.1f} ms" if mean_rtt else ""),
    )
    if not rtts:
        raise typer.Exit(1)
