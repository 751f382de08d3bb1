"""Authenticated links reject and count forged and replayed datagrams."""

import socket

import pytest

from dtnd.cla.keys import read_link_key, resolve_neighbours
from dtnd.errors import UserError
from dtnd.link.authentication import DatagramAuthenticator
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.wire import control, ltp
from dtnd.wire.ids import ID_LIMIT
from dtnd.wire.messages import Icn, Receipts
from tests.cluster import CONTROL_PORT, LTP_PORT
from tests.support import run_cli, wait_until


def get_rejection_count(cluster, name, reason):
    return cluster.scrape_metric(name, "dtnd_datagrams_rejected_total", reason=reason)


def test_forged_congestion_notifications_and_receipts_are_rejected(cluster):
    cluster.write_chain_scenario(keyed=True, defaults={"receipts": True}).start_nodes("a")
    run_cli("send", "--state", cluster.get_state_directory("a"), "ipn:2.1", "-", input="payload")
    receipts_for_all_ids = Receipts(4e9, [0, ID_LIMIT])

    def send_control_message(key, message):
        datagram = DatagramAuthenticator(key, b"control", 2, 1, 5).sign_datagram(
            control.encode(control.Envelope(2, 0.0, 0, message))
        )
        with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            udp_socket.bind((cluster.addresses["b"], CONTROL_PORT))
            udp_socket.sendto(datagram, (cluster.addresses["a"], CONTROL_PORT))

    for key in (None, bytes(32)):
        send_control_message(key, Icn(0.0))
        send_control_message(key, receipts_for_all_ids)
    wait_until(lambda: get_rejection_count(cluster, "a", "forged") == 4)
    status = cluster.run_status_command("a")
    assert status["buffer"]["bundles"] == 1 and not status["books"]["control_received"]
    # Control case: with the correct key, the same receipt purges the bundle.
    send_control_message(
        bytes.fromhex((cluster.get_state_directory("a") / "keys" / "b.key").read_text()), receipts_for_all_ids
    )
    wait_until(lambda: cluster.run_status_command("a")["buffer"]["bundles"] == 0)


def test_replayed_datagrams_are_rejected_after_a_restart(cluster, tmp_path):
    cluster.write_chain_scenario(keyed=True, proxy_options={})
    cluster.proxy.is_recording = True
    cluster.start_nodes()
    run_cli("send", "--state", cluster.get_state_directory("a"), "ipn:2.1", "-", input="once")
    assert (
        run_cli(
            "recv", "--state", cluster.get_state_directory("b"), 1, "--out", tmp_path / "out", "--count", 1
        ).returncode
        == 0
    )
    wait_until(
        lambda: any(
            port == LTP_PORT and data[0] == ltp.REPORT_ACK
            for _, _, port, data in cluster.proxy.recorded_packets
        )
    )
    cluster.stop_node("a")
    cluster.stop_node("b")
    packets = [packet for packet in cluster.proxy.recorded_packets if packet[1] == cluster.addresses["b"]]
    counters_before = cluster.start_nodes("b").run_status_command("b")["books"]
    for packet in packets:
        cluster.proxy.inject_datagram(*packet)
    wait_until(lambda: get_rejection_count(cluster, "b", "replayed") == len(packets))
    counters_after = cluster.run_status_command("b")["books"]
    assert (counters_after["received"], counters_after["control_received"]) == (
        1,
        counters_before["control_received"],
    )


def test_link_key_is_required_unless_the_link_is_loopback_or_open(tmp_path):

    assert read_link_key(tmp_path, "b", "127.0.0.5") is None
    open_link = {
        "nodes": {"a": {"address": "192.0.2.1"}, "b": {"address": "192.0.2.2"}},
        "links": [{"between": ["a", "b"], "open": True}],
    }
    network = Network(Scenario.model_validate(open_link), "open")
    assert resolve_neighbours(network, "a", tmp_path) == {2: ("192.0.2.2", None)}
    with pytest.raises(UserError, match="open = true"):
        read_link_key(tmp_path, "b", "192.0.2.1")
    (tmp_path / "b.key").write_text("ab" * 32 + "\r\n")
    (tmp_path / "b.key").chmod(0o644)
    with pytest.raises(UserError, match="chmod 600"):
        read_link_key(tmp_path, "b", "192.0.2.1")
    (tmp_path / "b.key").chmod(0o600)
    assert read_link_key(tmp_path, "b", "192.0.2.1") == b"\xab" * 32
