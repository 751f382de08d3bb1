"""`dtnd send`."""

import asyncio
import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from dtnd.cli import console, options
from dtnd.cli.progress import ByteProgressBar
from dtnd.cli.send_files import check_files, read_payloads
from dtnd.cli.send_signals import SignalHandler
from dtnd.daemon.client import Refused, SendOptions, connect
from dtnd.daemon.client.send_progress import get_send_outcome
from dtnd.errors import UserError


class _SendResult(NamedTuple):
    accepted_ids: list[str]
    uncertain_count: int = 0
    error: str = ""
    exit_status: int = 0


async def _submit_files(
    state_directory: Path,
    eid: str,
    files: list[str],
    lifetime: str,
    send_options: SendOptions,
    bar: ByteProgressBar,
) -> _SendResult:
    """Submit `files` to the node as one batch. An error or a signal is returned in the result, not raised."""
    signal_handler = SignalHandler()
    try:
        async with connect(state_directory) as node:
            check_files(files, node.capacity, send_options["fragment"])

            def print_wait_reason(reason: str) -> None:
                console.print_diagnostic(f"dtnd: waiting: {reason}")
                node.on_waiting = lambda reason: None

            node.on_waiting, signal_handler.node = print_wait_reason, node
            payloads = read_payloads(
                files, state_directory, node.capacity, bar, signal_handler.allow_interruption
            )
            return _SendResult(await node.send_batch(eid, payloads, lifetime, **send_options))
    except (UserError, OSError, asyncio.CancelledError) as error:
        ids, uncertain_count = get_send_outcome(error)
        if number := signal_handler.signal_number:
            message = f"interrupted by {signal.Signals(number).name}"
            return _SendResult(ids, uncertain_count, message, 128 + number)
        prefix = f"{files[len(ids)]}: not accepted: " if isinstance(error, Refused) else ""
        return _SendResult(ids, uncertain_count, f"{prefix}{error}", 2)
    finally:
        signal_handler.ignore_signals()


def _print_send_result(files: list[str], result: _SendResult, as_json: bool) -> None:
    """Print the accepted bundle ids and, after an error, the outcome of each file."""
    accepted = list(zip(files, result.accepted_ids, strict=False))
    remaining = files[len(accepted) :]
    uncertain, not_sent = remaining[: result.uncertain_count], remaining[result.uncertain_count :]
    if result.error:
        lines = [f"dtnd: {result.error}"]
        if accepted or uncertain:
            lines += [f"accepted: {name} as {bundle_id}" for name, bundle_id in accepted]
            lines += [f"uncertain: {name}" for name in uncertain]
            lines += [f"not sent: {name}" for name in not_sent]
        console.print_diagnostic("\n".join(lines))
    if as_json:
        bundles = [{"file": name, "id": bundle_id} for name, bundle_id in accepted]
        failure = {"error": result.error, "uncertain": uncertain, "not_sent": not_sent}
        console.print_json({"sent": len(bundles), "bundles": bundles} | (failure if result.error else {}))
    elif accepted:
        print("\n".join(result.accepted_ids))


def send_files(
    state_directory: options.StateDirectory,
    eid: Annotated[
        str,
        typer.Argument(metavar="ipn:NODE.SERVICE", help="Destination endpoint ID; or dtn://NAME/SERVICE."),
    ],
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, one bundle each; - is standard input.")
    ],
    lifetime: Annotated[
        str, typer.Option(metavar="T", help="Bundle lifetime in scenario time, as in 90s or 12h.")
    ] = "1w",
    priority: Annotated[str, typer.Option(help="bulk, normal or urgent.")] = "normal",
    report: Annotated[
        str,
        typer.Option(
            metavar="EVENTS", help="Request status reports: reception,forwarding,delivery,deletion."
        ),
    ] = "",
    report_to: Annotated[
        str | None, typer.Option(metavar="EID", help="Report-to endpoint ID. Default: this node's service 0.")
    ] = None,
    hop_limit: Annotated[
        int | None, typer.Option(min=1, max=255, metavar="N", help="Maximum hop count of each bundle.")
    ] = None,
    fragment: Annotated[bool, typer.Option(help="Allow or forbid fragmentation.")] = True,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Send files as bundles. Blocks while the buffer is full, and exits once all are on the node's disk."""
    if report_to and not report:
        raise UserError("--report-to: no status report is requested; add --report, as in --report delivery")
    send_options = SendOptions(
        priority=priority,
        timeout=options.parse_duration("--timeout", timeout),
        fragment=fragment,
        report=report.replace(",", " ").split(),
        report_to=report_to,
        hop_limit=hop_limit,
    )
    with closing(ByteProgressBar()) as bar:
        result = asyncio.run(_submit_files(state_directory, eid, files, lifetime, send_options, bar))
    _print_send_result(files, result, as_json)
    raise typer.Exit(result.exit_status)
