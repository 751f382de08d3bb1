"""Starts a new run in a node's store. A run is identified by its time zero and its speed.

Results and scenario traffic belong to one run, and are archived in `earlier/` with the old store. The new
store inherits everything else. Remaining lifetimes are preserved, because `Clock` keeps the time base of
stored expiries continuous across runs.
"""

import shutil
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from typing import Any

from dtnd.agent.bundle import TRAFFIC_SERVICE, Bundle
from dtnd.agent.record import RunRecord
from dtnd.daemon.identity import Identity, compute_traffic_checksum
from dtnd.errors import UserError
from dtnd.processing.clock import CLOCK_KEY, CLOCK_TOLERANCE_S
from dtnd.processing.node_directory import DIRECTORY_KEY, NodeDirectory
from dtnd.scenario.network import Network
from dtnd.storage.batch import MAX_VALUE_BYTES, Batch, pack_notes
from dtnd.storage.database import Change, Database, create_store
from dtnd.storage.record_format import ARRIVED, DATA, INDEX, META, NOTES
from dtnd.storage.recovery import NEW_STORE, install_store, split_into_commits
from dtnd.storage.state_directory import STORE, sync_directory
from dtnd.system.log import log
from dtnd.wire.bundle import DTN_EPOCH
from dtnd.wire.packing import pack

_ARCHIVE_DIRECTORY = "earlier"


def _is_inherited(bundle: Bundle) -> bool:
    """Return whether a new run keeps `bundle`: true unless it is the scenario's traffic."""
    return bundle.flow.service != TRAFFIC_SERVICE


def _read_batches(database: Database) -> Iterator[tuple[Batch, Any]]:
    """Yield each batch with its stored index. Expiries are in the store's own time base."""
    notes = dict(database.items(NOTES))
    for key, index in database.items(INDEX):
        yield Batch.unpack(int.from_bytes(key), index, notes.get(key), 0, {}), index


def read_application_bundles(database: Database) -> Iterator[Bundle]:
    """Yield the bundles and fragments that a new run would inherit."""
    for batch, _ in _read_batches(database):
        yield from filter(_is_inherited, filter(None, batch.bundles))


def _count_inherited(record: RunRecord, bundles: list[Bundle]) -> None:
    """Add inherited `bundles` to `record`: primary copies count as created, replicas as received."""
    primary_copies = [bundle for bundle in bundles if not bundle.note.spare]
    replicas = [bundle for bundle in bundles if bundle.note.spare]
    record.counters.created += len(primary_copies)
    record.counters.received += len(replicas)
    record.stored += len(bundles)
    for counter, counted_bundles in (
        ("created", primary_copies),
        ("received", replicas),
        ("stored", bundles),
    ):
        record.breakdown.add(counter, counted_bundles)


def _generate_changes(database: Database, node: int, metadata: Mapping[bytes, Any]) -> Iterator[Change]:
    """Yield the new store's entries: those inherited from `database`, overridden by `metadata`."""
    record = RunRecord(node)
    for batch, index in _read_batches(database):
        inherited = [bundle if bundle and _is_inherited(bundle) else None for bundle in batch.bundles]
        if bundles := list(filter(None, inherited)):
            _count_inherited(record, bundles)
            yield INDEX, batch.key, pack(index)
            for offset in range(0, batch.offsets[-1], MAX_VALUE_BYTES):
                key = batch.get_data_key(offset)
                yield DATA, key, database.read(key, 0, min(MAX_VALUE_BYTES, batch.offsets[-1] - offset))
            yield (
                NOTES,
                batch.key,
                pack(pack_notes([bundle.note if bundle else None for bundle in inherited])),
            )
    yield from ((ARRIVED, key, pack(value)) for key, value in database.items(ARRIVED))
    values = {**dict(database.items(META)), **metadata, b"record": record.to_plain()}
    yield from ((META, key, pack(value)) for key, value in values.items() if value is not None)


def _create_archive_directory(state_directory: Path, zero: float) -> Path:
    """Create and return a directory named after `zero`, with a numeric suffix if another run shares it."""
    stem = f"{datetime.fromtimestamp(zero, UTC):%Y%m%dT%H%M%SZ}"
    names = chain([stem], (f"{stem}-{index}" for index in count(2)))
    paths = (state_directory / _ARCHIVE_DIRECTORY / name for name in names)
    path = next(path for path in paths if not (path / STORE).exists())
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    sync_directory(path.parent)
    return path


def begin_new_run(
    state_directory: Path, network: Network, name: str, metadata: Mapping[bytes, Any] = {}
) -> Path:
    """Replace the store with one for a new run of `network`, and return the old store's archive directory.

    The caller must hold the lock on `state_directory`, whose store must be valid, closed, and have an
    identity. `metadata` overrides entries of the META table; a value of None deletes one. After a crash,
    `repair_store` finds either the old or the new store complete. Raise UserError if a write fails.
    """
    scenario, node = network.scenario, network.nodes[name].id
    try:
        with Database(state_directory, readonly=True) as database:
            old_identity = database.get(META, b"identity")
            identity = old_identity | {"node": node, "speed": scenario.speed, "offered": 0}
            identity["traffic"] = compute_traffic_checksum(scenario)
            if scenario.start:
                identity |= {"zero": scenario.start.timestamp(), "zero_given": True}
            changes = _generate_changes(database, node, {**metadata, b"identity": identity})
            create_store(state_directory / NEW_STORE, split_into_commits(changes))
        archive_directory = _create_archive_directory(state_directory, old_identity["zero"])
        sync_directory(state_directory)
        (state_directory / STORE).rename(archive_directory / STORE)
    except OSError as error:
        shutil.rmtree(state_directory / NEW_STORE, ignore_errors=True)
        raise UserError(
            f"{state_directory}: cannot write the store for a new run ({error.strerror}); free space for a "
            "copy of the stored bundles on a writable disk, or keep the previous start and speed"
        ) from None
    sync_directory(archive_directory)
    install_store(state_directory)
    return archive_directory


def _has_speed(identity: dict[str, Any], clock: dict[str, Any] | None, speed: float) -> bool:
    """Return whether the run with the stored `identity` and `clock` state ran at `speed`."""
    if "speed" in identity or clock is None:
        return bool(identity.get("speed", speed) == speed)
    # The store has no explicit speed: derive it from the scenario time and wall time in the clock state.
    scenario_time = clock["steady"] + clock["behind"] - (identity["zero"] - DTN_EPOCH)
    return bool(abs(scenario_time / speed - (clock["wall"] - identity["zero"])) < CLOCK_TOLERANCE_S)


def synchronise_run(database: Database, network: Network, name: str) -> None:
    """Start a new run if the time zero or speed of `network` differs from that in the open `database`.

    Raise UserError, with no change, if the store belongs to another node or bundles would be misdelivered.
    """
    state_directory, saved = database.path.parent, database.get(META, b"identity")
    if saved is None:
        return
    zero = Identity(network, name, database, state_directory).time_zero
    if zero == saved["zero"] and _has_speed(saved, database.get(META, CLOCK_KEY), network.scenario.speed):
        return
    NodeDirectory(network, database.get(META, DIRECTORY_KEY)).check_numbers(
        read_application_bundles(database)
    )
    database.close()
    try:
        archive_directory = begin_new_run(state_directory, network, name)
    finally:
        database.open()
    log.info("time zero or the speed changed; the previous run's results are in %s", archive_directory)
