"""A node's state directory: its lock, and the names of its entries."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dtnd.errors import UserError
from dtnd.system.linux import open_directory

STORE = "store"
SOCKET = "app.sock"
RELOAD_SOCKET = "reload.sock"
KEYS = "keys"


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. Raise UserError if another process holds the lock.

    The kernel releases the lock however the process exits.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Lock the directory rather than a file in it, which also works on a full or read-only disk.
    with open_directory(directory) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"{directory}: in use by another daemon; stop that one, or give each node its own --state"
            ) from None
        yield


@contextmanager
def open_socket_path(directory: Path, name: str = SOCKET) -> Iterator[str]:
    """Yield a short path to the socket `name` in `directory`, since socket paths are limited to 107 bytes."""
    with open_directory(directory, os.O_PATH) as descriptor:
        yield f"/proc/self/fd/{descriptor}/{name}"


@contextmanager
def translate_connection_errors(directory: Path, not_running_error: type[UserError]) -> Iterator[None]:
    """Convert a failure to reach the node in `directory` into `not_running_error`, or UserError if denied."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, ConnectionError):
        raise not_running_error(
            f"{directory}: no node is running there; start one with `dtnd node`, or check --state"
        ) from None
    except PermissionError:
        raise UserError(f"{directory}: only the node's owner may use it; run this as that user") from None


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk."""
    with open_directory(directory) as descriptor:
        os.fsync(descriptor)
