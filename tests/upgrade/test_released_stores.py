"""Current daemons open the stores and learners that a00a98b wrote. README.md describes the fixtures."""

import json
import time
from pathlib import Path

import pytest

from tests.cluster import UDP_PORT
from tests.support import run_cli, wait_until
from tests.upgrade.store_dump import dump_store, restore_store

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
DOWNTIME_S = 3600
SERVICES = 1, "inbox"


def install_fixture(cluster, fixture_name, **store_names):
    """Write the scenario, give each node its named store, and set the clocks to just after the downtime."""
    fixture = json.loads((FIXTURE_DIRECTORY / f"{fixture_name}.json").read_text())
    cluster.write_scenario(**fixture["scenario"])
    for name, store_name in store_names.items():
        restore_store(fixture["stores"][store_name], cluster.get_state_directory(name))
    clock_offset = fixture["recorded_at"] + DOWNTIME_S - time.time()
    for name in cluster.addresses:
        cluster.set_clock_offset(name, clock_offset)
    return fixture


def drain_path(cluster, path):
    """Return the sorted deliveries at the last node of `path`, once no node on it stores a bundle."""

    def is_path_empty(_deliveries=None):
        return not any(cluster.count_stored_bundles(name) for name in path)

    deliveries = cluster.receive_until(path[-1], SERVICES, is_path_empty)
    assert is_path_empty(), {name: cluster.fetch_status(name)["books"] for name in path}
    return sorted((bundle_id, payload.decode()) for bundle_id, payload in deliveries)


def test_restored_store_equals_its_dump(cluster):
    fixture = install_fixture(cluster, "relay", c="c")
    assert dump_store(cluster.get_state_directory("c")) == fixture["stores"]["c"]


@pytest.mark.parametrize("fixture_name", ["relay", "relay_without_ids"])
def test_stored_bundles_are_delivered_once_with_their_ids(cluster, fixture_name):
    fixture = install_fixture(cluster, fixture_name, a="a", b="b", c="c")
    expected = [pair for group in fixture["bundles"].values() for pair in group.items()]
    cluster.start_nodes()
    assert drain_path(cluster, "abc") == sorted(expected)

    (new_id,) = cluster.send_payloads("a", "dtn://c/inbox", [b"new"])
    assert drain_path(cluster, "abc") == [(new_id, "new")]


@pytest.mark.parametrize("restart_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_delivered_bundles_that_the_sender_retransmits_are_not_delivered_again(cluster, restart_first):
    fixture = install_fixture(cluster, "relay", a="a_unacknowledged", c="c")
    if restart_first:
        for name in "ac":
            cluster.start_nodes(name).stop_node(name)
    cluster.start_nodes()
    assert drain_path(cluster, "abc") == sorted(fixture["bundles"]["at_destination"].items())
    assert cluster.fetch_status("a")["books"]["dropped"].keys().isdisjoint({"expired", "damaged"})


@pytest.mark.parametrize(
    ("source_store", "destination_store"),
    [
        ("a_remainder", "b_partial"),
        ("a_remainder", "b_delivered"),
        pytest.param("a_remainder", "b_complete", marks=pytest.mark.slow),
        pytest.param("a_unfragmented", "b_partial", marks=pytest.mark.slow),
        pytest.param("a_unfragmented", "b_complete", marks=pytest.mark.slow),
        pytest.param("a_unfragmented", "b_delivered", marks=pytest.mark.slow),
    ],
)
def test_fragmented_bundle_is_delivered_once(cluster, source_store, destination_store):
    fixture = install_fixture(cluster, "fragments", a=source_store, b=destination_store)
    cluster.start_nodes()
    expected = [] if destination_store == "b_delivered" else list(fixture["bundles"].items())
    assert drain_path(cluster, "ab") == expected


def test_third_party_bundles_are_delivered_once(cluster):
    bundles = install_fixture(cluster, "third_party", b="b")["bundles"]
    probe = cluster.bind_udp_socket("probe")

    def select_deliveries(*states):
        return sorted((bundle["id"], bundle["payload"]) for bundle in bundles if bundle["state"] in states)

    def send_datagrams(datagrams):
        expected_count = cluster.fetch_status("b")["books"]["received"] + len(datagrams)
        for datagram in datagrams:
            probe.sendto(bytes.fromhex(datagram), (cluster.addresses["b"], UDP_PORT))
        wait_until(lambda: cluster.fetch_status("b")["books"]["received"] >= expected_count, 20)

    def list_encodings(excluded_state=None):
        selected = [bundle for bundle in bundles if bundle["state"] != excluded_state]
        return [datagram for bundle in selected for datagram in (*bundle["fragments"], bundle["whole"])]

    cluster.start_nodes("b")
    send_datagrams(list_encodings(excluded_state="partial"))
    send_datagrams([bundle["fragments"][1] for bundle in bundles if bundle["state"] == "partial"])
    cluster.start_nodes("c")
    assert drain_path(cluster, "b") == select_deliveries("awaiting_application", "partial")
    assert drain_path(cluster, "bc") == select_deliveries("in_transit")

    cluster.stop_node("b")
    cluster.start_nodes("b")
    send_datagrams(list_encodings())
    assert drain_path(cluster, "b") == []
    assert drain_path(cluster, "bc") == []


def test_traffic_due_during_downtime_is_offered(cluster):
    fixture = install_fixture(cluster, "traffic", a="a", b="b")
    cluster.start_nodes("ab", "--start", fixture["start"])
    wait_until(lambda: cluster.fetch_status("b")["traffic"]["delivered"] >= 13, 20)
    assert drain_path(cluster, "ab") == []
    assert cluster.fetch_status("a")["traffic"]["offered"] == 13
    assert cluster.fetch_status("b")["traffic"]["delivered"] == 13


def test_changed_traffic_is_not_offered_for_the_downtime(cluster):
    fixture = install_fixture(cluster, "traffic", a="a")
    cluster.start_nodes("a", "--start", fixture["start"], "--set", "traffic.0.lifetime=3d")
    cluster.send_payloads("a", "ipn:2.1", [b"waits for a commit"])
    assert cluster.fetch_status("a")["traffic"]["offered"] == 7


@pytest.mark.parametrize("origin", ["store", pytest.param("file", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fixture_name", sorted(path.stem for path in FIXTURE_DIRECTORY.glob("learners_*")))
def test_learners_are_restored_to_the_same_values(cluster, fixture_name, origin):
    fixture = install_fixture(cluster, fixture_name, **({"b": "b"} if origin == "store" else {}))
    learners_path = cluster.directory / "learners.json"
    learners_path.write_text(fixture["learners_json"])
    cluster.start_nodes("b", *(["--learners", learners_path] if origin == "file" else []))
    # A node that stops overwrites the stored values with those that its algorithms hold.
    cluster.stop_node("b")
    restored = json.loads(run_cli("record", "--state", cluster.get_state_directory("b")).stdout)["learned"]
    assert restored.keys() == {fixture["scenario"]["defaults"][key] for key in ("router", "congestion")}
    assert restored == json.loads(fixture["learners_json"])["nodes"]["b"]
