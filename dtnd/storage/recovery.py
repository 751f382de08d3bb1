"""Verifies a node's store, and copies the intact records of a corrupt one to a new store.

LMDB trusts its pages, so a corrupt page can crash the process. The file is therefore verified with plain
reads before LMDB maps it, and a corrupt file is never passed to LMDB.
"""

import faulthandler
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lmdb.verify import VerifyError, verify

from dtnd.agent.record import BundleCounters
from dtnd.errors import UserError
from dtnd.storage.batch import BATCHES_KEY, Batch
from dtnd.storage.database import (
    DATA_FILE,
    Change,
    CorruptStoreError,
    Database,
    create_store,
    read_store_marker,
)
from dtnd.storage.record_format import (
    ARRIVED,
    DATA,
    INDEX,
    META,
    NOTES,
    ROWS,
    Header,
    read_file_range,
    scan_records,
)
from dtnd.storage.state_directory import STORE, sync_directory
from dtnd.system.log import log
from dtnd.wire.ids import RangeSet
from dtnd.wire.packing import pack, unpack

NEW_STORE, _DAMAGED_STORE = f"{STORE}.new", f"{STORE}.damaged"
_CRASH_FILE = "crash"
_MAX_COMMIT_BYTES = 32 << 20
_PAGE_SIZE_OFFSET, _COMMIT_ID_OFFSET = 40, 144
"""The offsets of the page size and the transaction id in each of the two meta pages of an LMDB 0.9 file."""


def check_integrity(path: Path) -> str:
    """Describe the structural corruption of the store at `path`, or return "". It must have no writer."""
    read_store_marker(path)
    with open(path / DATA_FILE, "rb") as file:
        page_bytes = int.from_bytes(read_file_range(file.fileno(), _PAGE_SIZE_OFFSET, 4), sys.byteorder)
        first_commit, second_commit = (
            int.from_bytes(read_file_range(file.fileno(), page_offset + _COMMIT_ID_OFFSET, 8), sys.byteorder)
            for page_offset in (0, page_bytes)
        )
    try:
        problems = verify(str(path))  # type: ignore[no-untyped-call]
    except (VerifyError, OSError) as error:
        problems = [str(error)]
    if problems:
        return f"it is truncated or overwritten: {problems[0]}"
    # If the newer meta page is corrupt, LMDB would silently fall back to the older one.
    return "" if abs(first_commit - second_commit) == 1 else "its latest commit is overwritten"


class _IntactRecords:
    """The latest intact version of each record in a corrupt store file."""

    def __init__(self, descriptor: int, marker: bytes) -> None:
        self._descriptor = descriptor
        self._locations: dict[tuple[str, bytes], tuple[Header, int]] = {}
        for header, offset in scan_records(descriptor, marker):
            if header[:2] not in self._locations or header.commit > self._locations[header[:2]][0].commit:
                self._locations[header[:2]] = header, offset
        self.bundle_count = 0
        """The live bundles in the batches that `generate_changes` has yielded so far."""

    def _read_value(self, table: str, key: bytes) -> bytes | None:
        located = self._locations.get((table, key))
        return read_file_range(self._descriptor, located[1], located[0].length) if located else None

    def _list_keys(self, table: str) -> list[bytes]:
        return sorted(key for record_table, key in self._locations if record_table == table)

    def _generate_batch_changes(self) -> Iterator[Change]:
        """Yield the INDEX, DATA and NOTES records of each batch that had not been deleted."""
        next_number, boundaries = unpack(self._read_value(META, BATCHES_KEY) or pack((0, ())))
        live_numbers = RangeSet(list(boundaries))
        for key in self._list_keys(INDEX):
            number = int.from_bytes(key)
            # A deleted batch's pages stay in the file until they are reused.
            if number in live_numbers or number >= next_number:
                index, notes = self._read_value(INDEX, key) or b"", self._read_value(NOTES, key)
                batch = Batch.unpack(number, unpack(index), notes and unpack(notes), 0, {})
                self.bundle_count += batch.live_count
                yield INDEX, key, index
                yield from (
                    (DATA, data_key, self._read_value(DATA, data_key)) for data_key in batch.list_data_keys()
                )
                yield NOTES, key, notes

    def generate_changes(self) -> Iterator[Change]:
        """Yield the changes that rebuild the store, with lost bundles counted as dropped for "damaged"."""
        yield from self._generate_batch_changes()
        yield from (
            (table, key, self._read_value(table, key))
            for table in (ARRIVED, ROWS, META)
            for key in self._list_keys(table)
            if (table, key) != (META, BATCHES_KEY)
        )
        if record := unpack(self._read_value(META, b"record") or pack(None)):
            counters = BundleCounters.from_plain(record["books"])
            if (missing_count := counters.stored - self.bundle_count) > 0:
                counters.dropped["damaged"] += missing_count
            counters.received += max(0, -missing_count)
            yield META, b"record", pack(record | {"books": counters.to_plain(), "stored": self.bundle_count})


def split_into_commits(changes: Iterable[Change]) -> Iterator[list[Change]]:
    """Split `changes` into commits of bounded size. An INDEX record stays with the DATA value after it."""
    commit: list[Change] = []
    size = 0
    for change in changes:
        commit.append(change)
        size += len(change[2] or b"") + 200
        if size > _MAX_COMMIT_BYTES and change[0] != INDEX:
            yield commit
            commit, size = [], 0
    yield commit


def install_store(state_directory: Path) -> None:
    """Rename `NEW_STORE` to `STORE` in `state_directory`. Keep an existing store as `store.damaged`."""
    if (state_directory / STORE).exists() and os.listdir(state_directory / STORE):
        shutil.rmtree(state_directory / _DAMAGED_STORE, ignore_errors=True)
        (state_directory / STORE).rename(state_directory / _DAMAGED_STORE)
    (state_directory / NEW_STORE).rename(state_directory / STORE)
    for changed_directory in (state_directory, state_directory.resolve().parent):
        with suppress(PermissionError):
            sync_directory(changed_directory)


def rescue_store(source: Path, target: Path) -> int:
    """Copy the intact records from state directory `source` to a new store in state directory `target`.

    Return the number of bundles copied.
    """
    marker = read_store_marker(source / STORE)
    with open(source / STORE / DATA_FILE, "rb") as file:
        records = _IntactRecords(file.fileno(), marker)
        create_store(target / NEW_STORE, split_into_commits(records.generate_changes()))
    install_store(target)
    return records.bundle_count


def repair_store(state_directory: Path, corruption: str = "") -> None:
    """Ensure that `state_directory` has a valid store: create a missing one, and rescue a corrupt one.

    The caller must hold the directory's lock. `corruption` describes damage that the caller has already
    detected. Raise UserError if a corrupt store cannot be replaced.
    """
    path = state_directory / STORE
    if not (path.exists() and os.listdir(path)):
        # A rescue or a new run may have been interrupted between its two renames.
        if not list((state_directory / NEW_STORE).glob("format-*")):
            create_store(state_directory / NEW_STORE)
        install_store(state_directory)
        return
    if (path / _CRASH_FILE).exists() and (crash := (path / _CRASH_FILE).read_text(errors="replace")):
        log.error("the node's last run ended with\n%s", crash.strip())
        if "Bus error" in crash:
            corruption = corruption or "a page could not be read"
        else:
            with suppress(OSError):
                (path / _CRASH_FILE).unlink()
    if not (corruption := corruption or check_integrity(path)):
        try:
            with Database(state_directory) as database:
                database.verify_records()
            return
        except (CorruptStoreError, UserError) as error:
            corruption = str(error)
    log.error("%s is damaged (%s); copying what is intact to a new store", path, corruption)
    try:
        count = rescue_store(state_directory, state_directory)
    except OSError as error:
        raise UserError(
            f"{path}: the store is damaged, and a new one cannot be written ({error.strerror}); "
            f"repair the disk, or run `dtnd rescue --state {state_directory} --to DIR` "
            "with DIR on another disk"
        ) from None
    log.warning(
        "rescued %d bundles; the damaged store is kept as %s", count, state_directory / _DAMAGED_STORE
    )


@contextmanager
def record_crashes(state_directory: Path) -> Iterator[None]:
    """Write the traceback of a fatal signal to the store's `crash` file while the context is active.

    An unreadable mapped page kills the process with SIGBUS. The file makes the next run rescue the store.
    """
    with ExitStack() as cleanup:
        with suppress(OSError):
            descriptor = os.open(state_directory / STORE / _CRASH_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
            cleanup.callback(os.close, descriptor)
            faulthandler.enable(descriptor, all_threads=False)
            cleanup.callback(faulthandler.disable)
        yield
