"""On a slow, full, read-only or failing disk, a node acknowledges nothing unsynced, and recovers."""

import asyncio
import resource
import time
from contextlib import closing, suppress

import pytest

from dtnd.daemon.client import Refused
from dtnd.errors import UserError
from dtnd.wire import control, ltp
from dtnd.wire.messages import Query, Receipts, Summary
from tests.cluster import CONTROL_PORT, LTP_PORT, generate_payloads
from tests.disks import SmallDisk, inject_fault
from tests.support import run_cli, wait_until

TIMEOUT_S = 80


@pytest.fixture
def disk(cluster):
    """An 8 MB disk that holds the state directory of node b."""
    with closing(SmallDisk(cluster.directory / "disk", "8m")) as small_disk:
        (small_disk.path / "b").mkdir()
        cluster.get_state_directory("b").symlink_to(small_disk.path / "b")
        yield small_disk


def get_acknowledgement_kinds(cluster):
    """Return the kinds of message that b has sent which tell a neighbour that it stores a bundle."""
    kinds = set()
    for source, _, port, datagram in list(cluster.proxy.recorded_packets):
        if source == cluster.addresses["b"] and port == LTP_PORT:
            segment = ltp.decode(datagram)
            if segment.type == ltp.REPORT:
                kinds.add("report")
        elif source == cluster.addresses["b"]:
            message = control.decode(datagram).message
            if isinstance(message, Receipts | Summary) and message.boundaries:
                kinds.add(type(message).__name__)
    return kinds


@pytest.mark.parametrize("fault", ["delay_enter=300s", pytest.param("error=EIO", marks=pytest.mark.slow)])
def test_no_acknowledgement_is_sent_before_the_sync(cluster, fault):
    cluster.write_chain_scenario(
        defaults={"router": "epidemic", "receipts": True}, proxy_options={}
    ).start_nodes()
    cluster.proxy.is_recording = True
    wait_until(lambda: cluster.fetch_status("a")["books"]["control_received"].get("summary"))
    query = control.encode(control.Envelope(1, time.time() - 946_684_800, 0, Query(True)))

    def request_summary():
        cluster.proxy.inject_datagram(cluster.addresses["a"], cluster.addresses["b"], CONTROL_PORT, query)

    async def send_at_b(node):
        with suppress(TimeoutError, UserError):
            return await asyncio.wait_for(node.send("ipn:2.2", b"local"), 0.5)

    with inject_fault(cluster.processes["b"], "fdatasync,fsync", fault):
        sent = cluster.send_payloads("a", "ipn:2.1", [b"payload"])
        wait_until(lambda: cluster.fetch_status("a")["neighbours"][0]["counts"].get("timeouts"))
        request_summary()
        assert cluster.call_client("b", send_at_b) is None
        time.sleep(1.2)  # Receipts are batched for one second.
        assert not get_acknowledgement_kinds(cluster) and cluster.count_stored_bundles("a") == 1
    wait_until(lambda: cluster.count_stored_bundles("a") == 0)
    wait_until(
        lambda: request_summary() or get_acknowledgement_kinds(cluster) == {"report", "Receipts", "Summary"}
    )
    cluster.kill_node("b")
    assert cluster.start_nodes("b").receive_bundles("b", 1, 1, TIMEOUT_S) == sent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system_calls", "error", "expected_message"),
    [
        ("fdatasync", "EIO", "Input/output error"),
        ("pwrite64", "EIO", "Input/output error"),
        ("pwrite64,writev,pwritev", "EROFS", "Read-only file system"),
    ],
)
def test_a_node_rejects_bundles_during_io_errors_and_recovers(cluster, system_calls, error, expected_message):
    cluster.write_chain_scenario().start_nodes()
    sent = cluster.send_payloads("b", "ipn:2.1", generate_payloads("before", 5, 30_000))
    with inject_fault(cluster.processes["b"], system_calls, f"error={error}"):
        for _ in range(2):
            result = run_cli(
                "send", "--state", cluster.get_state_directory("b"), "ipn:2.2", "-", input="refused"
            )
            assert result.returncode == 2 and expected_message in result.stderr
        sent |= cluster.send_payloads("a", "ipn:2.1", generate_payloads("during", 5, 30_000))
        wait_until(lambda: cluster.fetch_status("b")["neighbours"][0]["heard_s"])
        assert expected_message in cluster.fetch_status("b")["store"]["failure"]
        assert (cluster.count_stored_bundles("a"), cluster.count_stored_bundles("b")) == (5, 5)
    assert cluster.receive_bundles("b", 1, 10, TIMEOUT_S) == sent
    assert cluster.count_stored_bundles("b") == 0
    assert cluster.read_log("b").count("restarting from") <= 1 and "can be written again" in cluster.read_log(
        "b"
    )


@pytest.mark.slow
def test_a_full_disk_causes_backpressure_until_it_drains(cluster, disk):
    cluster.write_chain_scenario().start_nodes()
    sent = cluster.send_payloads("a", "ipn:2.1", generate_payloads("sent", 200, 100_000))
    wait_until(lambda: "is full" in cluster.fetch_status("b")["store"]["failure"])
    with pytest.raises(Refused, match="is full"):
        cluster.send_payloads("b", "ipn:2.2", [bytes(4_000_000)])
    deliveries = cluster.receive_until("b", [1], lambda pairs: len(dict(pairs)) == len(sent), timeout=90)
    assert set(deliveries) == set(sent.items())
    # A bundle may be delivered twice, with the same id, only after a failed commit.
    assert len(deliveries) == len(sent) or "restarting from the store" in cluster.read_log("b")
    wait_until(lambda: not cluster.fetch_status("b")["store"]["failure"])


@pytest.mark.slow
def test_a_node_starts_and_forwards_on_a_disk_that_other_files_fill(cluster, disk):
    cluster.write_chain_scenario().start_nodes("b")
    sent = cluster.send_payloads("b", "ipn:1.1", generate_payloads("sent", 5, 10_000))
    cluster.kill_node("b")
    disk.fill_free_space()
    cluster.start_nodes("b")
    result = run_cli("send", "--state", cluster.get_state_directory("b"), "ipn:1.1", "-", input="x" * 500_000)
    assert result.returncode == 2 and ("is full" in result.stderr or "No space" in result.stderr)
    assert cluster.start_nodes("a").receive_bundles("a", 1, 5, TIMEOUT_S) == sent
    disk.release_space()
    wait_until(lambda: not cluster.fetch_status("b")["store"]["failure"])
    sent = cluster.send_payloads("b", "ipn:1.1", [b"again"])
    assert cluster.receive_bundles("a", 1, 1, TIMEOUT_S) == sent


@pytest.mark.slow
def test_a_first_start_on_a_full_disk_reports_the_cause(cluster, disk):
    disk.fill_free_space()
    result = run_cli(
        "node", cluster.write_chain_scenario().scenario_path, "b", "--state", cluster.get_state_directory("b")
    )
    assert result.returncode == 2 and "No space left on device" in result.stderr


@pytest.mark.slow
def test_a_store_on_a_read_only_disk_is_rescued_and_forwarded(cluster, disk):
    cluster.write_chain_scenario().start_nodes("b")
    sent = cluster.send_payloads("b", "ipn:1.1", generate_payloads("sent", 5, 10_000))
    cluster.kill_node("b")
    disk.remount_with("ro")
    copied = run_cli(
        "rescue", "--state", cluster.get_state_directory("b"), "--to", cluster.directory / "copy"
    )
    assert "copied 5 bundles" in copied.stdout
    cluster.start_nodes("a").spawn_node("b")
    assert cluster.receive_bundles("a", 1, 5, TIMEOUT_S) == sent
    assert "Read-only file system" in cluster.read_log("b")
    sent = cluster.send_payloads("a", "ipn:2.1", [b"waits"])
    wait_until(lambda: cluster.fetch_status("a")["neighbours"][0]["counts"].get("sent_bytes", 0) > 5)
    assert cluster.count_stored_bundles("a") == 1
    disk.remount_with("rw")
    wait_until(lambda: cluster.is_ready("b"))
    assert cluster.receive_bundles("b", 1, 1, TIMEOUT_S) == sent
    wait_until(lambda: cluster.count_stored_bundles("b") == 0)


@pytest.mark.slow
def test_a_commit_that_exceeds_a_quota_does_not_block_later_bundles(cluster):
    """RLIMIT_FSIZE acts like a quota: a bundle that exceeds it is rejected, and smaller ones are accepted."""
    cluster.write_chain_scenario().start_nodes("b")
    resource.prlimit(cluster.processes["b"].pid, resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
    with pytest.raises(UserError, match="cannot write its store"):
        cluster.send_payloads("b", "ipn:2.1", [bytes(900_000)] * 4)
    stored_count = cluster.count_stored_bundles("b")
    assert len(cluster.receive_bundles("b", 1, stored_count, TIMEOUT_S)) == stored_count < 4

    def try_send_small_bundle():
        with suppress(UserError):
            return cluster.send_payloads("b", "ipn:2.2", [b"small"])

    sent = wait_until(try_send_small_bundle)
    assert cluster.receive_bundles("b", 2, 1, TIMEOUT_S) == sent
