"""Distinct bundles never share an id, and one bundle never has two."""

import time

import cbor2
import pytest

from tests.cluster import UDP_PORT, generate_payloads
from tests.reference_codec import build_ipn_eid, encode_block, encode_bundle, get_dtn_time_ms, split_blocks
from tests.support import wait_until

ORIGIN_BLOCK_TYPE = 201


@pytest.mark.parametrize("is_clock_set", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_bundles_sent_after_a_restore_from_backup_are_delivered(cluster, is_clock_set):
    cluster.write_scenario({"source": {"id": 1}, "sink": {"id": 2}}, [("source", "sink")])
    if not is_clock_set:
        cluster.set_clock_offset("source", -time.time())
    cluster.start_nodes().stop_node("source")
    cluster.create_backup("source")
    used_ids = set()
    for label in ("before the restore", "after the restore"):
        sent = cluster.start_nodes(["source"]).send_payloads("source", "ipn:2.1", generate_payloads(label))
        assert cluster.receive_bundles("sink", 1, len(sent)) == sent
        assert used_ids.isdisjoint(sent)
        used_ids.update(sent)
        cluster.stop_node("source")
        cluster.restore_backup("source")


def test_bundle_with_and_without_its_origin_block_is_delivered_once(cluster):
    """A third-party relay may remove any extension block (RFC 9171, section 4.4)."""
    nodes = {"source": {"id": 1}, "relay": {"id": 2, "implementation": "other"}, "sink": {"id": 3}}
    link = {"transport": "udp"}
    cluster.write_scenario(nodes, [("source", "relay", link), ("relay", "sink", link)])
    relay_socket = cluster.bind_udp_socket("relay")
    cluster.start_nodes(["source", "sink"])
    sent = cluster.send_payloads("source", "ipn:3.1", generate_payloads("data", 2))
    encodings = []
    for _ in sent:
        intact = relay_socket.recv(65_536)
        primary, *blocks = split_blocks(intact)
        kept_blocks = [raw for raw in blocks if cbor2.loads(raw)[0] != ORIGIN_BLOCK_TYPE]
        assert len(kept_blocks) < len(blocks)
        encodings.append((intact, b"".join([b"\x9f", primary, *kept_blocks, b"\xff"])))
    (first_intact, first_stripped), (second_intact, second_stripped) = encodings

    def relay_datagrams(*datagrams):
        expected_count = cluster.fetch_status("sink")["books"]["received"] + len(datagrams)
        for datagram in datagrams:
            relay_socket.sendto(datagram, (cluster.addresses["sink"], UDP_PORT))
        wait_until(lambda: cluster.fetch_status("sink")["books"]["received"] == expected_count)

    relay_datagrams(first_intact, second_stripped, first_stripped, second_intact)
    assert cluster.count_stored_bundles("sink") == len(sent)
    assert cluster.receive_bundles("sink", 1, len(sent)) == sent
    cluster.stop_node("sink")
    cluster.start_nodes(["sink"])
    relay_datagrams(first_stripped, second_intact, first_intact, second_stripped)
    assert cluster.count_stored_bundles("sink") == 0


def test_bundles_that_differ_only_in_creation_time_are_both_delivered(cluster):
    """As after a virtual machine is reverted to a snapshot of a running source."""
    nodes = {"source": {"id": 1, "implementation": "other"}, "sink": {"id": 2}}
    cluster.write_scenario(nodes, [("source", "sink", {"transport": "udp"})]).start_nodes(["sink"])
    source_socket, origin_block = (
        cluster.bind_udp_socket("source"),
        encode_block(ORIGIN_BLOCK_TYPE, 2, [7, 1]),
    )
    first, second = (
        encode_bundle(build_ipn_eid(2, 1), payload, origin_block, timestamp=[get_dtn_time_ms() - age_ms, 5])
        for payload, age_ms in [(b"first", 5000), (b"second", 0)]
    )
    for datagram in (first, second, first, second):
        source_socket.sendto(datagram, (cluster.addresses["sink"], UDP_PORT))
    wait_until(lambda: cluster.fetch_status("sink")["books"]["received"] == 4)
    assert cluster.count_stored_bundles("sink") == 2
    assert sorted(cluster.receive_bundles("sink", 1, 2).values()) == [b"first", b"second"]
