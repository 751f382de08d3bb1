"""Linux system calls that Python 3.11 does not expose, and the process's capabilities."""

import ctypes
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int, *path: str) -> None:
    """Raise OSError from `errno`, naming `path` if given, when a libc call returned a nonzero `result`."""
    if result:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), *path)


@contextmanager
def open_directory(directory: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Yield a file descriptor of `directory`, and close it on exit."""
    descriptor = os.open(directory, flags | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_filesystem(directory: Path) -> None:
    """Flush the entire filesystem that contains `directory` to disk, with syncfs(2)."""
    with open_directory(directory) as descriptor:
        _check_result(libc.syncfs(descriptor), str(directory))


def unshare_network_namespace() -> None:
    """Move the calling thread into a new network namespace."""
    _check_result(libc.unshare(_CLONE_NEWNET))


def join_network_namespace(descriptor: int) -> None:
    """Move the calling thread into the network namespace that `descriptor` refers to."""
    _check_result(libc.setns(descriptor, _CLONE_NEWNET))


def set_parent_death_signal(parent_pid: int) -> None:
    """Make the kernel send SIGKILL to this process when the thread that started it exits.

    Exit at once if the process `parent_pid` has already exited.
    """
    _check_result(libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)))
    if os.getppid() != parent_pid:
        os._exit(1)


NET_ADMIN, NET_RAW, SYS_ADMIN = 12, 13, 21


def has_capabilities(*capabilities: int) -> bool:
    """Return whether this process has all `capabilities` in its effective set.

    The user id is no evidence: root in a container lacks some, and a service's user may have them.
    """
    (effective,) = re.findall(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return all(int(effective, 16) >> capability & 1 for capability in capabilities)
