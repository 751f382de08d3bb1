"""Delivered bundles at the client: their queue, and payload files that appear atomically and synced."""

import asyncio
import os
import re
from collections import deque
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dtnd.storage.state_directory import sync_directory
from dtnd.system.linux import sync_filesystem
from dtnd.wire import BytesLike, reports

_MAX_FSYNC_COUNT = 16
"""With more files than this, one syncfs replaces an fsync per file."""


class Received(NamedTuple):
    """A delivered bundle: its source endpoint ID, creation timestamp and payload."""

    source: str
    creation_time_ms: int
    sequence: int
    payload: bytes

    @property
    def id(self) -> str:
        """The id that `send` returned. A bundle that is delivered twice has the same id both times."""
        return f"{self.source}-{self.creation_time_ms}-{self.sequence}"

    def report(self) -> reports.Report:
        """Decode the payload as a status report. Raise ValueError if it is not one."""
        return reports.decode(self.payload)


class PayloadFile(NamedTuple):
    """A payload is written to the hidden `temporary_path`, and renamed to `final_path` once it is synced."""

    temporary_path: str
    final_path: str


def get_payload_file(directory: Path, bundle: Received) -> PayloadFile:
    """Return the paths of the payload of `bundle` in `directory`.

    The file name sorts by source, then by send order, and is the same on a repeated delivery.
    """
    source = bundle.source.replace(":", "-")
    if bundle.source in ("dtn:none", "ipn:0.0"):
        # Different anonymous bundles may have the same timestamp.
        source = "anonymous-" + blake2b(bundle.payload, digest_size=10).hexdigest()
    elif not re.fullmatch(r"ipn-[0-9.]+", source):
        source = "dtn-" + blake2b(bundle.source.encode(), digest_size=10).hexdigest()
    name = f"{source}-{bundle.creation_time_ms}-{bundle.sequence:010d}"
    return PayloadFile(os.path.join(directory, f".{name}.part"), os.path.join(directory, name))


def write_files(directory: Path, bundles: list[Received | PayloadFile]) -> list[str]:
    """Write each payload to a synced file in `directory` and return the paths.

    A `PayloadFile` is synced already, and is only renamed. On an error, delete the temporary files.
    """
    should_sync_each = len(bundles) <= _MAX_FSYNC_COUNT
    files = [get_payload_file(directory, item) if isinstance(item, Received) else item for item in bundles]
    final_paths = dict(files)  # A bundle that occurs twice has one file.
    try:
        for bundle, (temporary_path, _) in zip(bundles, files, strict=True):
            if isinstance(bundle, Received):
                with open(temporary_path, "wb") as file:
                    file.write(bundle.payload)
                    if should_sync_each:
                        file.flush()
                        os.fsync(file.fileno())
        if not should_sync_each:
            sync_filesystem(directory)
        for temporary_path, final_path in final_paths.items():
            os.replace(temporary_path, final_path)
        sync_directory(directory)
    except BaseException as error:
        for temporary_path in final_paths:
            with suppress(OSError):
                os.unlink(temporary_path)
        if isinstance(error, OSError) and not error.filename:
            error.filename = str(directory)
        raise
    return list(final_paths.values())


class ReceiveQueue:
    """Holds bundles until they are yielded to the application, and counts them until they are acknowledged.

    A payload that arrives in chunks is written to `directory`, or joined in memory if that is None.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self.bundles: deque[Received | PayloadFile] = deque()
        self.changed = asyncio.Event()
        """Set when a bundle is queued or the connection ends."""
        self.yielded_count = self.processed_count = 0
        """The bundles that the application is processing, and those that await an `acknowledge` frame."""
        self.total_bytes = self.received_bytes = 0
        """The progress of the chunked payload."""
        self._identity: tuple[str, int, int] = "", 0, 0
        self._chunks: list[BytesLike] = []
        self._file: BinaryIO | None = None

    def begin_payload(self, identity: tuple[str, int, int], total_bytes: int) -> None:
        """Start a chunked payload. `identity` is its bundle's source, creation time and sequence number."""
        self._identity, self.total_bytes, self.received_bytes = identity, total_bytes, 0
        if self.directory:
            temporary_path, _ = get_payload_file(self.directory, Received(*identity, b""))
            self._file = open(temporary_path, "wb")  # noqa: SIM115

    def add_chunk(self, chunk: BytesLike) -> None:
        """Append `chunk` to the chunked payload, and queue its bundle once the payload is complete."""
        (self._file.write if self._file else self._chunks.append)(chunk)
        self.received_bytes += len(chunk)
        if self.received_bytes == self.total_bytes:
            bundle = Received(*self._identity, b"".join(self._chunks))
            if self._file:
                self._file.flush()
                os.fsync(self._file.fileno())
                self._file.close()
            self.bundles.append(get_payload_file(self.directory, bundle) if self.directory else bundle)
            self._file, self._chunks = None, []
            self.changed.set()

    def discard_payload(self) -> None:
        """Discard the incomplete chunked payload, if there is one."""
        if self._file:
            with suppress(OSError):
                self._file.close()
            Path(self._file.name).unlink(missing_ok=True)
        self._file, self._chunks = None, []

    def clear(self) -> None:
        """Discard every bundle that has not been yielded, with its file. The node still stores them."""
        self.discard_payload()
        for bundle in self.bundles:
            if isinstance(bundle, PayloadFile):
                Path(bundle.temporary_path).unlink(missing_ok=True)
        self.bundles.clear()
