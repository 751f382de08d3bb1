"""`dtnd recv`."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import console, options
from dtnd.cli.progress import ByteProgressBar
from dtnd.daemon.client import Disconnected, Node, connect
from dtnd.errors import UserError
from dtnd.storage.state_directory import sync_directory

_RECONNECT_INTERVAL_S = 0.2


async def _receive_with_reconnect(
    state_directory: Path,
    service: str,
    output_directory: Path,
    count: int | None,
    timeout_s: float | None,
    as_json: bool,
    bar: ByteProgressBar,
) -> list[str]:
    """Write the bundles of `service` to files, until there are `count` files or `timeout_s` has elapsed.

    Reconnect if the node restarts. Return the paths, which are kept only if `count` or `as_json` is set.
    """
    files: dict[str, None] = {}  # An ordered set, because a node may redeliver a bundle after a crash.

    async def receive_remaining(node: Node) -> None:
        node.on_progress = bar.update
        while count is None or len(files) < count:
            async for paths in node.receive_files(service, output_directory, count and count - len(files)):
                bar.close()
                if not as_json:
                    print("".join(f"{path}\n" for path in paths if path not in files), end="", flush=True)
                if count or as_json:
                    files.update(dict.fromkeys(paths))

    deadline = None if timeout_s is None else asyncio.get_running_loop().time() + timeout_s
    has_connected = False
    while True:
        try:
            async with connect(state_directory) as node:
                has_connected = True
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await receive_remaining(node)
            return list(files)
        except Disconnected:
            if not has_connected:
                raise
        if deadline is not None and asyncio.get_running_loop().time() >= deadline:
            return list(files)
        await asyncio.sleep(_RECONNECT_INTERVAL_S)


def receive_files(
    state_directory: options.StateDirectory,
    service: Annotated[str, typer.Argument(help="Service: 1 for ipn:2.1, or inbox for dtn://rover/inbox.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Output directory.")],
    count: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Exit after this many bundles.")
    ] = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Write each received payload to a file. The node deletes a bundle only once its file is on disk."""
    timeout_s = options.parse_duration("--timeout", timeout)
    if not service or ":" in service or service.lstrip("-").replace(".", "").isdigit() != service.isdigit():
        raise UserError(f"'{service}' is not a service; use 1 for ipn:2.1, or inbox for dtn://rover/inbox")
    output_directory.mkdir(parents=True, exist_ok=True)
    sync_directory(output_directory.resolve().parent)
    with closing(ByteProgressBar()) as bar:
        files = asyncio.run(
            _receive_with_reconnect(
                state_directory, service, output_directory, count, timeout_s, as_json, bar
            )
        )
    has_timed_out = count is None or len(files) < count
    if as_json:
        console.print_json({"received": len(files), "files": files, "timed_out": has_timed_out})
    if has_timed_out:
        progress = f" with {len(files)} of {count} bundles" if count else ""
        console.print_diagnostic(f"dtnd: timed out after {timeout_s:g} s{progress}")
        raise typer.Exit(1)
