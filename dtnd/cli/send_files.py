"""Checks and reads the files of `dtnd send`."""

import errno
import os
import select
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

from dtnd.application.protocol import LARGE_PAYLOAD_BYTES, check_payload_size
from dtnd.cli.progress import ByteProgressBar
from dtnd.daemon.client.payloads import StreamedPayload
from dtnd.errors import UserError

_STANDARD_INPUT = "-"
_READ_BYTES = 1 << 20
_POLL_INTERVAL_S = 0.2


@contextmanager
def _convert_os_errors(name: str) -> Iterator[None]:
    """Convert an OSError into a UserError that includes the file `name`, which a read error lacks."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{name}: {error.strerror or error}") from None


def _open_file(name: str) -> BufferedReader:
    if name != _STANDARD_INPUT:
        return open(name, "rb")
    if sys.stdin is None:
        raise UserError("-: standard input is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _get_remaining_size(file: IO[bytes]) -> int:
    """Return the unread byte count of a regular file, or 0 for a pipe or device, whose size is unknown."""
    file_status = os.fstat(file.fileno())
    return file_status.st_size - file.tell() if stat.S_ISREG(file_status.st_mode) else 0


def _read_up_to(file: BufferedReader, byte_count: int) -> bytes:
    """Read `byte_count` bytes, or fewer at end of file.

    `file.read` would not run the handler of a signal that arrives between its system calls.
    """
    chunks = []
    while byte_count:
        if select.select([file], [], [], _POLL_INTERVAL_S)[0]:
            if not (chunk := file.read1(min(byte_count, _READ_BYTES))):
                break
            chunks.append(chunk)
            byte_count -= len(chunk)
    return b"".join(chunks)


def check_files(names: list[str], capacity: int, may_fragment: bool) -> None:
    """Raise UserError for any file that is known to be unreadable or too large, before one is sent."""
    if names.count(_STANDARD_INPUT) > 1:
        raise UserError("standard input can be sent only once; pass '-' once")
    for name in names:
        with _convert_os_errors(name):
            mode = 0 if name == _STANDARD_INPUT else os.stat(name).st_mode
            if stat.S_ISDIR(mode):
                raise UserError(f"{name}: is a directory; name its files, or send an archive of it")
            if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
                # Opening these can block, and closing them can terminate their writer.
                if not os.access(name, os.R_OK):
                    raise OSError(errno.EACCES, os.strerror(errno.EACCES))
                continue
            with _open_file(name) as file:
                if reason := check_payload_size(
                    _get_remaining_size(file), capacity, is_unfragmented=not may_fragment
                ):
                    raise UserError(f"{name}: {reason}")


def read_payloads(
    names: list[str],
    spool_directory: Path,
    capacity: int,
    bar: ByteProgressBar,
    allow_interruption: Callable[[], AbstractContextManager[None]],
) -> Iterator[bytes | StreamedPayload]:
    """Yield each file's payload. Calls that can block indefinitely run within `allow_interruption()`."""
    for name in names:
        with ExitStack() as stack:
            with _convert_os_errors(name), allow_interruption():
                source = stack.enter_context(_open_file(name))
                file: IO[bytes] = source
                size = _get_remaining_size(source)
                data = _read_up_to(source, LARGE_PAYLOAD_BYTES + 1) if size <= LARGE_PAYLOAD_BYTES else b""
                if len(data) > LARGE_PAYLOAD_BYTES:
                    # Each fragment states the total length, so spool a pipe to its end first.
                    # The spool is in the state directory, because /tmp may be a tmpfs.
                    file, size = stack.enter_context(tempfile.TemporaryFile(dir=spool_directory)), 0
                    while data and size <= capacity:
                        size += file.write(data)
                        data = _read_up_to(source, LARGE_PAYLOAD_BYTES)
                    file.seek(0)
                    if size > capacity:
                        raise UserError(
                            f"{name}: at least {check_payload_size(size, capacity, is_unfragmented=False)}"
                        )
            yield data if size <= LARGE_PAYLOAD_BYTES else _build_streamed_payload(name, file, size, bar)


def _build_streamed_payload(name: str, file: IO[bytes], size: int, bar: ByteProgressBar) -> StreamedPayload:
    """Return a payload that streams `size` bytes from `file` and updates `bar`."""
    start = file.tell()

    def read_bytes(count: int) -> bytes:
        with _convert_os_errors(name):
            data = file.read(count)
        bar.update(name, file.tell() - start, size)
        return data

    return StreamedPayload(size, read_bytes)
