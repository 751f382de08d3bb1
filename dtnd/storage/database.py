"""The LMDB file under a store: its tables, format version, atomic commits and free space."""

import errno
import math
import os
import re
import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import lmdb

from dtnd.errors import UserError
from dtnd.storage.record_format import (
    DATA,
    DATA_END,
    HEADER_BYTES,
    INDEX,
    MARKER_BYTES,
    META,
    NOTES,
    TABLES,
    encode_header,
    extract_value,
)
from dtnd.storage.state_directory import STORE, sync_directory
from dtnd.system.memory import MappedFile
from dtnd.wire import BytesLike
from dtnd.wire.packing import unpack

FORMAT = 1
DATA_FILE = "data.mdb"
_LABEL = re.compile(r"format-(\d+)-([0-9a-f]+)")
"""The name of an empty file that states the store's format and marker, out of reach of data corruption."""
_MIN_FREE_BYTES = 1 << 18
_DISK_FULL_BACKOFF_S = 5.0
"""How long the disk counts as full after a commit failed for lack of space. Nothing else reveals a quota."""

Change = tuple[str, bytes, BytesLike | None]
"""A table, a key, and the new value, or None to delete the key."""


class ChecksumError(Exception):
    """Data failed its checksum. The corrupt bundles have been dropped; retry the read with the others."""


class CorruptStoreError(Exception):
    """The file's structure or one of its records is corrupt, so the store needs `repair_store`."""


def read_store_marker(path: Path) -> bytes:
    """Return the random marker of the store at `path`. Raise UserError unless it is a store of `FORMAT`."""
    names = os.listdir(path) if path.is_dir() else []
    if not names:
        raise UserError(f"{path.parent}: holds no store; give the --state of a node that has run")
    label = next(filter(None, map(_LABEL.fullmatch, names)), None)
    if label is None or DATA_FILE not in names:
        missing = DATA_FILE if label else "format-*"
        raise UserError(
            f"{path}: its file {missing} is missing; restore it, or move the directory away to start empty"
        )
    if int(label[1]) != FORMAT:
        raise UserError(
            f"{path}: the store has format {label[1]}, and this dtnd reads {FORMAT}; upgrade dtnd"
        )
    return bytes.fromhex(label[2])


def create_store(path: Path, commits: Iterable[list[Change]] = ()) -> None:
    """Create a store at `path` and apply `commits`. The caller then renames the directory.

    The label file is written last, so it marks the store as complete.
    """
    shutil.rmtree(path, ignore_errors=True)
    # LMDB maps its lock file, and writing to that mapping on a full disk would kill the process.
    if shutil.disk_usage(path.parent).free < _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path.parent))
    path.mkdir(mode=0o700)
    marker = secrets.token_bytes(MARKER_BYTES)
    try:
        with Database(path.parent, name=path.name, marker=marker) as database:
            for changes in commits:
                database.commit_changes(changes)
        sync_directory(path)
        (path / f"format-{FORMAT}-{marker.hex()}").touch(0o600)
        sync_directory(path)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise


class Database(AbstractContextManager["Database"]):
    """The store directory `name` in `state_directory`. A `marker` is given only to create a new store."""

    def __init__(
        self, state_directory: Path, readonly: bool = False, name: str = STORE, marker: bytes = b""
    ) -> None:
        self.path = state_directory / name
        self._file = self.path / DATA_FILE
        self._is_readonly, self._is_new = readonly, bool(marker)
        self._disk_full_until = self._unusable_bytes = 0.0
        self.open(marker)

    def open(self, marker: bytes = b"") -> None:
        """Open the environment. If the disk is not writable, open it read-only, so that each commit fails."""
        self._marker = marker or read_store_marker(self.path)
        self._mapped_file = MappedFile(self._file)
        self._open_error: OSError | None = None
        try:
            try:
                self._open_environment(self._is_readonly, True)
            except lmdb.Error as error:
                if self._is_new:
                    raise
                self._open_error = self._to_os_error(error)
                self._open_environment(True, False)
            self._unused_history = deque([self._measure_unused_bytes()], maxlen=3)
            """The file's unused bytes after the last commits. LMDB reuses a page two commits later."""
        except lmdb.Error as error:
            raise UserError(
                f"{self.path}: cannot open the store: {self._to_os_error(error).strerror}"
            ) from None

    def _open_environment(self, readonly: bool, lock: bool) -> None:
        # The map reserves only address space, of which a Raspberry Pi's kernel may have only 2**39 bytes.
        size = max(1 << 34, min(1 << 37, 2 * shutil.disk_usage(self.path).total))
        self._map_size = size if self._is_new else max(size, 2 * self._file.stat().st_size)
        self._env = env = lmdb.open(
            str(self.path),
            map_size=self._map_size,
            max_dbs=len(TABLES),
            readonly=readonly,
            lock=lock,
            mode=0o700,
            readahead=False,
            lib_version=0,
        )
        try:
            self._page_bytes = env.stat()["psize"]
            if not readonly:
                self._extend_file()
            self._tables = {name: env.open_db(name.encode(), create=self._is_new) for name in TABLES}
        except BaseException:
            env.close()
            raise

    def _to_os_error(self, error: lmdb.Error) -> OSError:
        code = errno.EFBIG if isinstance(error, lmdb.MapFullError) else getattr(error, "code", 0)
        return OSError(code, os.strerror(code) if code > 0 else str(error), str(self.path))

    def _extend_file(self) -> None:
        """Extend the file to its last page. LMDB omits pages that one transaction allocates and frees."""
        required_bytes = (self._env.info()["last_pgno"] + 1) * self._page_bytes
        if self._file.stat().st_size < required_bytes:
            os.truncate(self._file, required_bytes)

    def close(self) -> None:
        self._env.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    # Reading

    @contextmanager
    def _begin_read(self, table: str, buffers: Any = False) -> Iterator[Any]:
        """Yield a read transaction on `table`, and convert LMDB errors to CorruptStoreError."""
        try:
            with self._env.begin(self._tables[table], buffers=buffers) as transaction:
                yield transaction
        except lmdb.Error as error:
            raise CorruptStoreError(str(error)) from error

    def _verify_record(self, record: bytes, table: str, key: bytes) -> bytes:
        """Return the value in `record`. Raise CorruptStoreError if it fails its checksum."""
        self._mapped_file.record_read(len(record))
        if (value := extract_value(record, table, key)) is None:
            raise CorruptStoreError(f"the record {key.hex()} of table '{table}' fails its checksum")
        return value

    def get(self, table: str, key: bytes) -> Any:
        """Return the deserialised value of `key`, or None if it is absent."""
        with self._begin_read(table) as transaction:
            record = transaction.get(key)
        return None if record is None else unpack(self._verify_record(record, table, key))

    def get_last_key(self, table: str) -> bytes:
        """Return the greatest key in `table`, or b"" if the table is empty."""
        with self._begin_read(table) as transaction:
            cursor = transaction.cursor()
            return bytes(cursor.key()) if cursor.last() else b""

    def items(self, table: str) -> Iterator[tuple[bytes, Any]]:
        """Yield each key in `table` with its deserialised value, in key order."""
        with self._begin_read(table) as transaction:
            for key, record in transaction.cursor():
                yield key, unpack(self._verify_record(record, table, key))

    def verify_records(self) -> None:
        """Raise CorruptStoreError unless every record is intact. DATA values are verified only when read."""
        for table in (table for table in TABLES if table != DATA):
            with self._begin_read(table) as transaction:
                for key, record in transaction.cursor():
                    self._verify_record(record, table, key)

    def read(self, key: bytes, start: int, end: int) -> bytes:
        """Return bytes `start` to `end` of the DATA value `key`, unverified, with zeros where missing."""
        with self._begin_read(DATA, buffers=True) as transaction:
            self._mapped_file.record_read(end - start)
            data = transaction.get(key, b"")
            return bytes(data[HEADER_BYTES + start : HEADER_BYTES + end]).ljust(end - start, b"\0")

    # Writing

    def commit_changes(self, changes: Iterable[Change]) -> None:
        """Apply `changes` atomically and sync them. Raise OSError or CorruptStoreError.

        Recovery relies on second copies. An INDEX record is repeated after the DATA value that follows it.
        META and NOTES records, which state which bundles have been removed, are written twice in a row.
        """
        if self._open_error:
            raise OSError(self._open_error.errno, self._open_error.strerror, str(self.path))
        try:
            with self._env.begin(write=True) as transaction:
                marker, transaction_id, index_copy = self._marker, transaction.id(), b""
                for table, key, value in changes:
                    if value is None:
                        transaction.delete(key, db=self._tables[table])
                        if table == DATA:
                            self._mapped_file.record_read(0)  # Freeing a value maps its first page.
                        continue
                    trailer = (
                        encode_header(marker, DATA_END, key, transaction_id, value) + index_copy
                        if table == DATA
                        else b""
                    )
                    record = b"".join(
                        (encode_header(marker, table, key, transaction_id, value), value, trailer)
                    )
                    transaction.put(key, record * (1 + (table in (META, NOTES))), db=self._tables[table])
                    index_copy = record if table == INDEX else b""
        except (lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise CorruptStoreError(str(error)) from error
        except lmdb.Error as error:
            failure = self._to_os_error(error)
            # LMDB reports a short write as an I/O error.
            if failure.errno == errno.EIO and shutil.disk_usage(self.path).free < _MIN_FREE_BYTES:
                failure = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
            is_full = failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            self._disk_full_until = time.monotonic() + _DISK_FULL_BACKOFF_S if is_full else 0
            self._unusable_bytes = self._unused_history[-1] if is_full else 0
            raise failure from None
        self._extend_file()
        self._unused_history.append(self._measure_unused_bytes())

    def clear_stale_readers(self) -> None:
        """Free the reader slots of killed processes, such as `dtnd record`, which would block page reuse."""
        if not self._open_error:
            self._env.reader_check()

    # Free space

    def _measure_unused_bytes(self) -> int:
        """Return the file's bytes that no table uses, and update `_file_bytes` and `_unusable_bytes`."""
        with self._env.begin() as transaction:
            table_stats = [transaction.stat(table) for table in self._tables.values()]
        used_bytes = self._page_bytes * sum(
            stats["branch_pages"] + stats["leaf_pages"] + stats["overflow_pages"] for stats in table_stats
        )
        # Free gaps that were too small for a failed commit coalesce as the store empties.
        self._unusable_bytes = min(self._unusable_bytes, used_bytes)
        self._file_bytes = self._file.stat().st_size
        return int(self._file_bytes - used_bytes)

    @property
    def has_reclaimable_pages(self) -> bool:
        """Whether further commits would make already freed pages reusable."""
        return min(self._unused_history) < self._unused_history[-1] - _MIN_FREE_BYTES // 4

    def get_free_bytes(self) -> float:
        """Return the bytes that can be added, less a reserve for the commits that remove bundles."""
        try:
            disk = shutil.disk_usage(self.path)
        except OSError:
            return math.inf  # The next commit reports the error.
        free = (
            min(disk.free, self._map_size - self._file_bytes)
            if time.monotonic() > self._disk_full_until
            else 0
        )
        reserve = max(_MIN_FREE_BYTES, min(disk.total >> 4, 16 << 20))
        return free + max(0, min(self._unused_history) - self._unusable_bytes) / 2 - reserve
