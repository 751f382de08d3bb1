"""Startup, restart and input validation of `dtnd node`."""

import socket
import stat
import time

import pytest

from dtnd.storage.run_record import read_record
from tests.cluster import CONTROL_PORT, LTP_PORT
from tests.support import run_cli, wait_until


def run_node_command(cluster, name, directory_name, *arguments):
    return run_cli(
        "node",
        cluster.scenario_path,
        name,
        "--state",
        cluster.get_state_directory(directory_name),
        *arguments,
    )


def test_state_directory_is_exclusive_to_one_daemon_and_one_node(cluster):
    cluster.write_chain_scenario().start_nodes("a")
    assert stat.S_IMODE((cluster.get_state_directory("a") / "app.sock").stat().st_mode) & 0o077 == 0
    for name, directory_name, expected_error in [
        ("b", "a", "in use by another daemon"),
        ("a", "other", "change 'ltp_port'"),
    ]:
        result = run_node_command(cluster, name, directory_name)
        assert result.returncode == 2 and expected_error in result.stderr and "Traceback" not in result.stderr
    cluster.stop_node("a")
    assert "holds the state of ipn:1" in run_node_command(cluster, "b", "a").stderr


def test_time_zero_is_required_only_at_the_first_start(cluster):
    cluster.write_chain_scenario(link={"contacts": [[1000, 2000]]})
    assert "--start" in run_node_command(cluster, "a", "a").stderr
    cluster.start_nodes("a", "--start", str(time.time() - 1500)).kill_node("a")
    status = cluster.start_nodes("a").run_status_command("a")
    assert 1500 < status["time_s"] < 2000 and status["neighbours"][0]["up"]


def test_bundles_and_learned_state_survive_a_restart(cluster):
    traffic = [{"from": "a", "to": "b", "size": 1000, "interval": 0, "count": 300}]
    cluster.write_chain_scenario(
        defaults={"congestion": "smart-paper", "buffer": "20 kB"}, traffic=traffic
    ).start_nodes("a")
    wait_until(lambda: cluster.run_status_command("a")["traffic"]["offered"] == 300)
    cluster.stop_node("a")
    record_before = read_record(cluster.get_state_directory("a"))
    learned_state = record_before.learned["smart-paper"]
    assert any(value for row in learned_state["q"].values() for value in row.values())
    cluster.start_nodes("a").stop_node("a")
    record_after = read_record(cluster.get_state_directory("a"))
    assert record_after.learned["smart-paper"]["q"] == learned_state["q"]
    assert record_after.traffic_counters == record_before.traffic_counters
    assert record_after.stored == record_after.counters.stored


@pytest.mark.slow
def test_bundle_from_a_source_with_a_wiped_store_is_not_a_duplicate(cluster, tmp_path):
    cluster.write_chain_scenario(keyed=True).start_nodes()
    for text in ("first", "second"):
        run_cli("send", "--state", cluster.get_state_directory("a"), "ipn:2.1", "-", input=text)
        assert (
            run_cli(
                "recv", "--state", cluster.get_state_directory("b"), 1, "--out", tmp_path / text, "--count", 1
            ).returncode
            == 0
        )
        cluster.stop_node("a")
        (cluster.get_state_directory("a") / "store").rename(tmp_path / f"{text}-store")
        time.sleep(1)
        cluster.start_nodes("a")
    assert [path.read_text() for path in (tmp_path / "second").iterdir()] == ["second"]


def test_malformed_and_unknown_source_datagrams_are_counted_and_ignored(cluster):
    cluster.write_chain_scenario().start_nodes("a")
    with (
        socket.socket(type=socket.SOCK_DGRAM) as neighbour_socket,
        socket.socket(type=socket.SOCK_DGRAM) as unknown_socket,
    ):
        neighbour_socket.bind((cluster.addresses["b"], 0))
        for port in (LTP_PORT, CONTROL_PORT):
            unknown_socket.sendto(b"hello", (cluster.addresses["a"], port))
            for datagram in (b"", b"\x03\x02", b"\xff" * 2000):
                neighbour_socket.sendto(datagram, (cluster.addresses["a"], port))
    wait_until(lambda: cluster.scrape_metric("a", "dtnd_datagrams_rejected_total", reason="malformed") == 6)
    assert cluster.scrape_metric("a", "dtnd_datagrams_rejected_total", reason="stranger") == 2
    assert cluster.run_status_command("a")["books"]["received"] == 0


def test_neighbour_with_a_different_time_zero_is_reported(cluster):
    cluster.write_chain_scenario(link={"contacts": [[0, 100_000]]})
    cluster.start_nodes("a", "--start", str(time.time())).start_nodes("b", "--start", str(time.time() - 60))
    wait_until(lambda: cluster.run_status_command("a")["neighbours"][0]["plan_differs"])
    assert "another plan, speed or time zero" in cluster.read_log("a")
