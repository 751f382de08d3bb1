"""A new run keeps applications' bundles and the delivery record, and nothing of the old run's results."""

import os
import shutil
import time
from pathlib import Path

import pytest

from dtnd.daemon.new_run import read_application_bundles, synchronise_run
from dtnd.errors import UserError
from dtnd.processing.clock import CLOCK_KEY
from dtnd.processing.node_directory import DIRECTORY_KEY, NodeDirectory
from dtnd.scenario.load import load
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.storage.database import Database
from dtnd.storage.record_format import META
from dtnd.storage.recovery import repair_store
from dtnd.storage.run_record import read_record
from dtnd.testbed.deploy.stores import StoreInventory, check_inventories, migrate_store, read_inventory
from tests.cluster import generate_payloads
from tests.support import wait_until
from tests.upgrade.test_released_stores import drain_path, install_fixture


def build_network(**node_ids):
    nodes = {name: {"id": node_id} for name, node_id in node_ids.items()}
    return Network(Scenario.model_validate({"nodes": nodes, "start": "2030-01-01T00:00:00Z"}), "new")


def synchronise_store(state_directory, network, name):
    repair_store(state_directory)
    with Database(state_directory) as database:
        synchronise_run(database, network, name)
        return [(bundle.id, bundle.expires) for bundle in read_application_bundles(database)]


@pytest.mark.parametrize("change", ["speed", pytest.param("start", marks=pytest.mark.slow)])
def test_restart_in_a_new_run_has_fresh_results_and_delivers_application_bundles(cluster, change):
    traffic = {"from": "a", "to": "b", "size": 100, "interval": 1, "count": 4}
    zero = int(time.time()) - 10
    cluster.write_chain_scenario(traffic=[traffic]).start_nodes("a", "--start", str(zero))
    sent = cluster.send_payloads("a", "ipn:2.1", generate_payloads("small"))
    sent |= cluster.send_payloads("a", "ipn:2.1", generate_payloads("large", 1, 5_000_000))
    cluster.stop_node("a")
    old_record = read_record(cluster.get_state_directory("a"))

    arguments = ["--start", str(zero + (change == "start")), "--speed", str(1 + (change == "speed"))]
    assert cluster.start_nodes("ab", *arguments).receive_bundles("b", 1, len(sent)) == sent
    wait_until(lambda: not cluster.count_stored_bundles("a") and not cluster.count_stored_bundles("b"))
    for name in "ab":
        cluster.stop_node(name)
    source, destination = (read_record(cluster.get_state_directory(name)) for name in "ab")
    assert (source.traffic_counters.offered, len(source.created), len(destination.delivered)) == (4, 4, 4)
    assert source.created.sequence == destination.delivered.sequence != old_record.created.sequence
    assert source.counters.stored == source.stored == 0
    assert source.breakdown.count_application("created") == destination.application_counters.delivered == 6
    (archive_directory,) = cluster.get_state_directory("a").glob("earlier/*")
    assert read_record(archive_directory).to_plain() == old_record.to_plain()


@pytest.mark.parametrize(
    ("fixture_name", "store_names"),
    [
        ("relay", {"a": "a_unacknowledged", "c": "c"}),
        pytest.param("fragments", {"a": "a_remainder", "b": "b_partial"}, marks=pytest.mark.slow),
    ],
)
def test_released_stores_deliver_each_bundle_once_in_a_new_run(cluster, fixture_name, store_names):
    fixture = install_fixture(cluster, fixture_name, **store_names)
    arguments = "--start", str(int(fixture["recorded_at"])), "--speed", "2"
    expected = fixture["bundles"].get("at_destination", fixture["bundles"])
    assert drain_path(cluster.start_nodes(None, *arguments), list(cluster.addresses)) == sorted(
        expected.items()
    )
    assert all(list(cluster.get_state_directory(name).glob("earlier/*/store")) for name in store_names)


@pytest.mark.parametrize("speed", [1, 2])
def test_speed_of_a_released_store_is_inferred_from_its_clock(cluster, speed):
    install_fixture(cluster, "traffic", a="a")
    with Database(cluster.get_state_directory("a")) as database:
        zero = database.get(META, b"identity")["zero"]
        assert "speed" not in database.get(META, CLOCK_KEY)
    synchronise_store(
        cluster.get_state_directory("a"), load(cluster.scenario_path, {"speed": speed, "start": zero}), "a"
    )
    assert (cluster.get_state_directory("a") / "earlier").exists() == (speed != 1)


@pytest.mark.parametrize("completed_rename_count", [0, 1])
def test_crash_during_a_new_run_loses_nothing(cluster, monkeypatch, completed_rename_count):
    install_fixture(cluster, "relay", c="c")
    state_directory, network = (
        cluster.get_state_directory("c"),
        load(cluster.scenario_path, {"start": 2_000_000_000}),
    )
    with Database(state_directory) as database:
        expected = [(bundle.id, bundle.expires) for bundle in read_application_bundles(database)]
    old_record, crash_image = read_record(state_directory), cluster.get_state_directory("crashed")
    targets = []

    def copy_and_rename(path, target):
        if len(targets) == completed_rename_count:
            shutil.copytree(state_directory, crash_image)
        targets.append(target)
        os.rename(path, target)

    monkeypatch.setattr(Path, "rename", copy_and_rename)
    synchronise_store(state_directory, network, "c")
    assert synchronise_store(crash_image, network, "c") == expected != []
    assert read_record(crash_image).counters.stored == len(expected)
    assert [read_record(path).counters for path in crash_image.glob("earlier/*")] == [old_record.counters]


@pytest.mark.parametrize(
    ("node_ids", "message"),
    [
        ({"a": 30, "b": 2, "c": 10, "added": 4}, None),
        ({"renamed": 30, "other": 2, "c": 10}, None),
        ({"a": 30, "b": 2}, None),
        ({"x": 30, "y": 2, "z": 10}, "would deliver to 'z'; keep a node 'c' with id = 10"),
        ({"a": 30, "c": 2}, "would become ipn:2; keep a node 'c' with id = 10"),
        ({"b": 2, "c": 10}, "keep 'a' where it is, as a dtnd node with id = 30"),
    ],
)
def test_deployment_refuses_only_what_redirects_or_strands_bundles(cluster, node_ids, message):
    install_fixture(cluster, "relay", a="a")
    network = build_network(**node_ids)
    surveys = [
        (network.names.get(30), read_inventory(cluster.get_state_directory("a"), load(cluster.scenario_path)))
    ]
    assert [destination[:2] for destination in surveys[0][1].destinations] == [(10, "c")]
    if message:
        with pytest.raises(UserError, match=message):
            check_inventories(network, surveys)
    else:
        check_inventories(network, surveys)


def test_deployment_refuses_to_separate_a_destination_from_its_delivery_record():
    surveys = [("a", StoreInventory(1, "a", [(2, "b", 1)])), ("c", StoreInventory(2, "b", []))]
    with pytest.raises(UserError, match="delivery record"):
        check_inventories(build_network(a=1, b=2, c=3), surveys)


def test_store_without_application_bundles_joins_any_scenario(cluster):
    install_fixture(cluster, "traffic", a="a")
    network, state_directory = build_network(b=1, a=2), cluster.get_state_directory("a")
    check_inventories(network, [("a", read_inventory(state_directory, load(cluster.scenario_path)))])
    migrate_store(state_directory, network, "a")
    assert synchronise_store(state_directory, network, "a") == []
    with Database(state_directory) as database:
        assert database.get(META, DIRECTORY_KEY) == NodeDirectory(network, None).export_state()
    record = read_record(state_directory)
    assert (record.node, record.stored, record.traffic_counters.offered) == (2, 0, 0)
    assert len(list(state_directory.glob("earlier/*"))) == 1


@pytest.mark.slow
def test_reload_with_another_start_begins_a_new_run(cluster):
    cluster.write_chain_scenario(start=int(time.time()) - 100).start_nodes("a")
    sent = cluster.send_payloads("a", "ipn:2.1", generate_payloads("data"))
    assert cluster.write_chain_scenario(start=int(time.time())).reload_node("a").returncode == 0
    assert len(list(cluster.get_state_directory("a").glob("earlier/*/store"))) == 1
    assert cluster.start_nodes("b").receive_bundles("b", 1, len(sent)) == sent
