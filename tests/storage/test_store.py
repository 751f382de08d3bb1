"""The store's format, and recovery from a corrupt store."""

import asyncio
import os
import shutil
import struct
from array import array
from random import Random

import lmdb
import msgpack
import pytest
from fastcrc import crc32

from dtnd.agent.bundle import Bundle, Flow
from dtnd.errors import UserError
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.database import ChecksumError, Database
from dtnd.storage.recovery import repair_store
from dtnd.storage.run_record import read_record
from dtnd.storage.store import Store
from dtnd.wire import bundle as bp
from dtnd.wire.eid import NONE, Ipn
from tests.cluster import generate_payloads
from tests.support import run_cli, wait_until

FLOW = Flow(1, 2, 1, 1e9)
PAGE = os.sysconf("SC_PAGE_SIZE")


def encode_bundle(number, payload):
    return bp.encode(
        bp.Primary(0, bp.CRC32C, Ipn(2, 1), Ipn(1, 1), NONE, 8 * 10**11, number, 10**12), payload
    )


async def wait_for_sync(store: Store):
    done = asyncio.Event()
    store.committer.add_sync_callback(done.set)
    store.committer.flush()
    await done.wait()


async def populate_store(directory, sizes):
    """Store one batch per list in `sizes`, then remove every third. Return the remaining bundles by id."""
    directory.mkdir()
    repair_store(directory)
    rng, kept, number = Random(1), {}, 0
    with Database(directory) as database:
        store, removed = Store(database, 0), []
        for batch_index, batch in enumerate(sizes):
            for size in batch:
                number += 1
                bundle, data = Bundle(number, size, 1e9, FLOW), encode_bundle(number, rng.randbytes(size))
                bundle.is_stored = True
                store.add_bundles(EncodedBundles(data, [bundle], [len(data) - size - 6], [len(data)]))
                if batch_index % 3 == 1:
                    removed.append(bundle)
                else:
                    kept[number] = data
            await wait_for_sync(store)
        store.on_removed(removed, "forwarded", 0)
        await store.committer.close()
    return kept


def repair_and_read(directory):
    """Repair the store, and return by id the encoded bundles that it can still read."""
    repair_store(directory)
    recovered = {}
    with Database(directory) as database:
        store, dropped = Store(database, 0), set()
        store.on_corrupt = dropped.update
        for bundle in [bundle for batch in store.index.load_bundles() for bundle in batch]:
            try:
                data = store.index.read_bundles([bundle]).data
            except ChecksumError:
                data = None if bundle in dropped else store.index.read_bundles([bundle]).data
            if bundle not in dropped:
                recovered[bundle.id] = bytes(data)
    return recovered


SIZES = [[10], [300] * 20, [100], [9000] * 8, [50_000], [20] * 50, [70_000], [5]] * 3


async def test_a_flipped_bit_loses_at_most_one_bundle(tmp_path):
    kept = await populate_store(tmp_path / "intact", SIZES)
    intact_file, rng = (tmp_path / "intact/store/data.mdb").read_bytes(), Random(2)
    pages = len(intact_file) // PAGE
    tree_page_offsets = [
        n * PAGE for n in range(pages) if intact_file[n * PAGE : n * PAGE + 8] == struct.pack("Q", n)
    ]
    flip_offsets = [rng.randrange(len(intact_file)) for _ in range(6)]
    flip_offsets += [
        rng.choice(tree_page_offsets) + rng.choice([rng.randrange(64), PAGE - 1 - rng.randrange(300)])
        for _ in range(18)
    ]
    flip_offsets += [meta_page + offset for meta_page in (0, PAGE) for offset in (16, 128, 144)]
    for flip_offset in flip_offsets:
        shutil.copytree(tmp_path / "intact", tmp_path / "case")
        damaged = bytearray(intact_file)
        damaged[flip_offset] ^= 1 << rng.randrange(8)
        (tmp_path / "case/store/data.mdb").write_bytes(damaged)
        recovered = repair_and_read(tmp_path / "case")
        assert recovered.items() <= kept.items() and len(recovered) >= len(kept) - 1, flip_offset
        shutil.rmtree(tmp_path / "case")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.3, 0.6, 0.9])
async def test_bundles_before_a_truncation_are_recovered(tmp_path, fraction, caplog):
    kept = await populate_store(tmp_path / "node", SIZES)
    file = tmp_path / "node/store/data.mdb"
    os.truncate(file, int(file.stat().st_size * fraction))
    truncated_file, recovered = file.read_bytes(), repair_and_read(tmp_path / "node")
    assert (
        "is damaged" in caplog.text
        and (tmp_path / "node/store.damaged/data.mdb").read_bytes() == truncated_file
    )
    assert all(
        data == kept.get(number, data) and data in truncated_file for number, data in recovered.items()
    )
    # Only the batch at the truncation point may have lost both copies of its index record.
    assert (
        len([number for number, data in kept.items() if data in truncated_file and number not in recovered])
        <= 8
    )


async def test_a_multi_value_bundle_is_recovered_when_both_meta_pages_are_zeroed(tmp_path):
    kept = await populate_store(tmp_path / "node", [[5_000_000]])
    with open(tmp_path / "node/store/data.mdb", "r+b") as file:
        file.write(bytes(2 * PAGE))
    assert repair_and_read(tmp_path / "node") == kept


async def test_compaction_merges_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("dtnd.storage.index._MAX_SMALL_BATCH_COUNT", 10)
    kept = await populate_store(tmp_path / "node", [[10]] * 30)
    with Database(tmp_path / "node") as database:
        store = Store(database, 0)
        for bundle in [bundle for batch in store.index.load_bundles() for bundle in batch]:
            bundle.is_stored = True
        store.run_maintenance()
        await store.committer.close()
        assert [[bundle.id for bundle in batch] for batch in Store(database, 0).index.load_bundles()] == [
            list(kept)
        ]
    assert repair_and_read(tmp_path / "node") == kept


async def test_store_rejects_bundles_while_records_use_half_of_memory(tmp_path, monkeypatch):
    await populate_store(tmp_path / "node", [[10] * 5])
    monkeypatch.setattr("dtnd.storage.store._MIN_BUNDLES_FOR_MEMORY_LIMIT", 4)
    monkeypatch.setattr("dtnd.storage.store.get_private_bytes", lambda: 1 << 60)
    with Database(tmp_path / "node") as database:
        store = Store(database, 0)
        (bundles,) = store.index.load_bundles()
        store.run_maintenance()
        assert "half of its memory" in store.check_capacity(1)
        store.on_removed(bundles[:1], "forwarded", 0)
        store.run_maintenance()
        assert not store.check_capacity(1)


def test_a_corrupt_payload_is_dropped_once_and_the_others_are_delivered(cluster):
    cluster.write_chain_scenario().start_nodes("a")
    remote = cluster.send_payloads("a", "ipn:2.1", generate_payloads("remote", 20, 5000))
    local = cluster.send_payloads("a", "ipn:1.1", generate_payloads("local", 20, 5000))
    cluster.stop_node("a")
    file = cluster.get_state_directory("a") / "store/data.mdb"
    data = file.read_bytes()
    for payload in (remote.pop(list(remote)[7]), local.pop(list(local)[3])):
        data = data.replace(payload[100:120], bytes(20))
    file.write_bytes(data)
    cluster.start_nodes()
    assert cluster.receive_bundles("b", 1, 19) == remote and cluster.receive_bundles("a", 1, 19) == local
    wait_until(lambda: cluster.count_stored_bundles("a") == 0)
    assert cluster.fetch_status("a")["books"]["dropped"] == {"damaged": 2}
    assert "fail their checksums" in cluster.read_log("a") and "restarting from" not in cluster.read_log("a")


@pytest.mark.slow
@pytest.mark.parametrize("is_running", [False, True])
def test_a_node_with_a_truncated_store_forwards_the_intact_bundles(cluster, is_running):
    cluster.write_chain_scenario().start_nodes("a")
    sent = {}
    for payload in generate_payloads("sent", 20, 300_000):
        sent |= cluster.send_payloads("a", "ipn:2.1", [payload])
    file = cluster.get_state_directory("a") / "store/data.mdb"
    if not is_running:
        cluster.stop_node("a")
    os.truncate(file, file.stat().st_size // 2)
    intact = {bundle_id: payload for bundle_id, payload in sent.items() if payload in file.read_bytes()}
    if is_running:
        # Reading a truncated page may kill the daemon. Its next run then rescues the store.
        first = cluster.start_nodes("b").processes["a"]
        wait_until(lambda: first.poll() is not None or "rescued" in cluster.read_log("a"))
        if first.poll() is not None:
            cluster.start_nodes("a")
    else:
        assert "damaged" in run_cli("record", "--state", cluster.get_state_directory("a")).stderr
        cluster.start_nodes()
    assert len(intact) >= 8 and cluster.receive_bundles("b", 1, len(intact), timeout=80) == intact
    sent_later = cluster.send_payloads("a", "ipn:2.1", [b"new"])
    assert cluster.receive_bundles("b", 1, 1) == sent_later
    wait_until(lambda: cluster.count_stored_bundles("a") == 0)
    cluster.stop_node("a")
    assert read_record(cluster.get_state_directory("a")).counters.stored == 0


def test_a_store_of_another_format_is_rejected(tmp_path):
    repair_store(tmp_path)
    (label,) = (tmp_path / "store").glob("format-1-*")
    label.rename(label.with_name(label.name.replace("-1-", "-2-")))
    with pytest.raises(UserError, match="has format 2, and this dtnd reads 1"):
        repair_store(tmp_path)


def test_a_store_of_format_1_opens(cluster):
    """The store is built from the format in docs/operations.md. This must pass while format 1 is read."""
    marker, tables = bytes(range(8)), ["meta", "data", "index", "notes", "arrived", "rows", "data end"]

    def encode_header(table, key, value):
        checksum = 0 if table.startswith("data") else crc32.iscsi(value)
        fields = struct.pack(
            ">8sBB12sQII", marker, tables.index(table), len(key), key, 1, len(value), checksum
        )
        return fields + struct.pack(">I", crc32.iscsi(fields))

    def build_entry(table, key, value):
        return table, key, encode_header(table, key, msgpack.packb(value)) + msgpack.packb(value)

    def pack_integers(*values):
        return array("I", values).tobytes()

    first, second = encode_bundle(5, b"gone"), encode_bundle(6, b"kept")
    data, key, data_key = first + second, struct.pack(">Q", 7), struct.pack(">QH", 7, 0)
    first_id, note, expiry = (9 << 32 | 1) << 40 | 5, [False, 1, [1], {}], 1.8e9
    id_range = [msgpack.ExtType(1, number.to_bytes(16)) for number in (first_id, first_id + 2)]
    runs, offsets = [[2, [1, 2, 1, 1e9, 1, 1], expiry]], pack_integers(0, len(first), len(data))
    starts = pack_integers(len(first) - 10, len(data) - 10)
    index = build_entry(
        "index",
        key,
        [
            id_range[0],
            pack_integers(4, 4),
            runs,
            offsets,
            starts,
            [[2, note]],
            pack_integers(crc32.iscsi(data)),
        ],
    )
    identity = {"node": 2, "incarnation": 3, "boot": 4, "zero": 1.7e9, "zero_given": False, "sequence": 0}
    counts = {"node": 2, "books": {"received": 2, "delivered": 1}, "tally": {}, "stored": 1, "learned": {}}
    rows = {
        "created": {name: [] for name in ("sequence", "message", "size", "time", "checksum")},
        "delivered": {name: [] for name in ("source", "sequence", "time", "checksum")},
        "samples": [],
    }
    entries = [
        index,
        (
            "data",
            data_key,
            encode_header("data", data_key, data)
            + data
            + encode_header("data end", data_key, data)
            + index[2],
        ),
        build_entry("notes", key, [[1, None], [1, note]]),
        build_entry("arrived", struct.pack(">Q", 1), [expiry, id_range]),
        build_entry("rows", struct.pack(">Q", 1), rows | {"samples": [[0.0, 8, "NC", 0.0, {}]]}),
        build_entry("meta", b"batches", [8, [7, 8]]),
        build_entry("meta", b"identity", identity | {"offered": 0, "traffic": 0, "newest": {}}),
        build_entry("meta", b"record", counts | rows),
    ]
    directory = cluster.write_chain_scenario().get_state_directory("b") / "store"
    directory.mkdir(parents=True)
    (directory / f"format-1-{marker.hex()}").touch()
    with lmdb.open(str(directory), max_dbs=6, lib_version=0) as env, env.begin(write=True) as transaction:
        for table, name, value in entries:
            transaction.put(name, value, db=env.open_db(table.encode(), transaction))
    assert list(cluster.start_nodes("b").receive_bundles("b", 1, 1).values()) == [b"kept"]
    cluster.stop_node("b")
    run_record = read_record(cluster.get_state_directory("b"))
    assert (run_record.counters.delivered, run_record.stored, run_record.samples[0].used) == (2, 0, 8)
    assert "damaged" not in cluster.read_log("b")
