"""Persists a node's `RunRecord`. Every commit includes its counters, so they match the stored bundles."""

from pathlib import Path
from typing import Any

from dtnd.agent.agent import Agent
from dtnd.agent.record import ROW_KEYS, RunRecord
from dtnd.errors import UserError
from dtnd.storage.database import Change, CorruptStoreError, Database
from dtnd.storage.record_format import META, ROWS
from dtnd.storage.recovery import check_integrity
from dtnd.storage.state_directory import SOCKET, STORE
from dtnd.wire.packing import pack


class NoRecordError(UserError):
    """The node stopped before its first commit."""


def read_record_without_rows(database: Database) -> RunRecord | None:
    """Return the stored record with its counters and learned state but no rows, or None if there is none."""
    fields = database.get(META, b"record")
    return fields and RunRecord.from_plain(fields | {"learned": database.get(META, b"learned") or {}})


def read_record(state: str | Path) -> RunRecord:
    """Return the complete record of the running or stopped node whose state directory is `state`."""
    state_directory = Path(state)
    try:
        # A running node has verified its store, and may be writing it.
        if not (state_directory / SOCKET).exists() and (
            corruption := check_integrity(state_directory / STORE)
        ):
            raise CorruptStoreError(corruption)
        with Database(state_directory, readonly=True) as database:
            record = read_record_without_rows(database)
            if record is None:
                raise NoRecordError(f"{state}: the node has recorded nothing yet")
            for _, rows in database.items(ROWS):
                record.add_rows(rows)
    except CorruptStoreError as error:
        raise UserError(
            f"{state}: the store is damaged ({error}); start the node, which rescues it"
        ) from None
    return record


class RunRecordWriter:
    """Writes `record` with each commit, and clears its rows from memory as it does so."""

    def __init__(self, agent: Agent, record: RunRecord, database: Database) -> None:
        self._agent = agent
        self._record = record
        self._last_row_key = int.from_bytes(database.get_last_key(ROWS))
        self._learned: dict[str, Any] = {}
        self._queued_changes: list[Change] = []

    def queue_learned_state(self) -> bool:
        """Queue the agent's learned state if it has changed. Return whether any awaits a commit."""
        learned = self._agent.save_learned()
        if learned != self._learned:
            self._learned, self._queued_changes = learned, [(META, b"learned", pack(learned))]
        return bool(self._queued_changes)

    def get_changes(self) -> list[Change]:
        """Return the changes that store the queued learned state, the new rows and the current counters."""
        record, changes, self._queued_changes = self._record, self._queued_changes, []
        record.stored, record.learned = len(self._agent.buffer), {}
        if record.has_rows():
            self._last_row_key += 1
            rows = {key: value for key, value in record.to_plain().items() if key in ROW_KEYS}
            changes.append((ROWS, self._last_row_key.to_bytes(8), pack(rows)))
            record.clear_rows()
        return [*changes, (META, b"record", pack(record.to_plain()))]
