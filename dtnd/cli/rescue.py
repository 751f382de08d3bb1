"""`dtnd rescue`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from dtnd.cli import console, options
from dtnd.errors import UserError


def rescue_node(
    state_directory: options.StateDirectory,
    new_directory: Annotated[
        Path, typer.Option("--to", metavar="DIR", help="New state directory, on a healthy disk.")
    ],
    as_json: options.Json = False,
) -> None:
    """Copy a stopped node's intact data to a new state directory. The original is only read."""
    from dtnd.storage.database import read_store_marker
    from dtnd.storage.recovery import rescue_store
    from dtnd.storage.state_directory import KEYS, STORE, lock_state_directory

    read_store_marker(state_directory / STORE)  # Raises UserError unless it is a store.
    if (new_directory / STORE).exists():
        raise UserError(f"--to {new_directory}: already contains a store; choose a new directory")
    os.umask(0o077)
    with lock_state_directory(state_directory), lock_state_directory(new_directory):
        bundle_count = rescue_store(state_directory, new_directory)
        if (state_directory / KEYS).is_dir():
            shutil.copytree(state_directory / KEYS, new_directory / KEYS, dirs_exist_ok=True)
    console.print_result(
        as_json,
        {"bundles": bundle_count, "state": str(new_directory)},
        f"copied {bundle_count} bundles; start the node with --state {new_directory}",
    )
