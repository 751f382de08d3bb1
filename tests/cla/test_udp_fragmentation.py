"""A `udp` link frees a bundle on transmission, so it must transmit only datagrams that can arrive."""

import random
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cbor2
import pytest

from dtnd.cla.udp_limits import compute_datagram_limit
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.scenario.plan import Window
from tests.cluster import UDP_PORT, Cluster
from tests.support import run_cli, wait_until

PAYLOAD = random.Random(1).randbytes(30_000)


def start_sender(cluster, implementation, link, *arguments, **top_level_keys):
    """Start `a`, and return the socket of its neighbour `b`, behind which `c` is a dtnd node."""
    nodes = {"a": {"id": 1}, "b": {"id": 2, "implementation": implementation}, "c": {"id": 3}}
    link = {"transport": "udp"} | link
    cluster.write_scenario(nodes, [("a", "b", link), ("b", "c", link)], **top_level_keys)
    neighbour_socket = cluster.bind_udp_socket("b")
    cluster.start_nodes("a", *arguments)
    return neighbour_socket


def get_payload(datagram):
    return cbor2.loads(datagram)[-1][4]


def get_gauge(cluster, name, gauge_name):
    return cluster.fetch_status(name)["neighbours"][0]["gauges"][gauge_name]


@pytest.mark.parametrize(
    ("window", "speed", "queue", "expected_bytes", "expected_cause"),
    [
        (Window(0, 1000, 1e6, 0, 0), 1, None, 65_507, "largest"),
        (Window(0, 1000, 9600, 0, 0), 1, None, 11_764, "reassembly"),
        (Window(0, 1000, 9600, 0, 0), 100, None, 65_507, "largest"),
        (Window(0, 1000, 300, 0, 0), 1, None, MAX_DATAGRAM_BYTES, "reassembly"),
        (Window(0, 1000, 1e6, 0, 0), 1, 10_000, 7000, "queue"),
        (Window(5, 7, 9600, 0, 0), 1, None, 2352, "contact"),
    ],
)
def test_datagram_limit(window, speed, queue, expected_bytes, expected_cause):
    limit = compute_datagram_limit(window, speed, queue)
    assert limit.max_bytes == expected_bytes and expected_cause in limit.cause


def test_bundle_for_a_dtnd_node_leaves_as_fragments_of_one_packet(cluster):
    neighbour_socket = start_sender(cluster, "other", {})
    cluster.send_payloads("a", "ipn:3.1", [PAYLOAD])
    fragments = {}
    while sum(map(len, fragments.values())) < len(PAYLOAD):
        datagram = neighbour_socket.recv(65_536)
        assert len(datagram) <= MAX_DATAGRAM_BYTES
        fragments[cbor2.loads(datagram)[0][8]] = get_payload(datagram)
    assert b"".join(fragments[offset] for offset in sorted(fragments)) == PAYLOAD


def test_keyed_relay_forwards_fragments_without_fragmenting_them_again(cluster):
    cluster.write_chain_scenario("abc", {"transport": "udp"}, keyed=True).start_nodes()
    sent = cluster.send_payloads("a", "ipn:3.1", [PAYLOAD])
    assert cluster.receive_bundles("c", 1, 1) == sent
    assert cluster.fetch_status("a")["books"]["fragmented"] >= len(PAYLOAD) // MAX_DATAGRAM_BYTES
    assert cluster.fetch_status("b")["books"]["fragmented"] == 0


def test_third_party_destination_gets_fragments_only_above_the_datagram_limit(cluster):
    neighbour_socket = start_sender(cluster, "other", {"rate": "10 Mbit/s", "queue": 20_000})
    cluster.send_payloads("a", "ipn:2.1", [PAYLOAD[:10_000], PAYLOAD])
    assert get_payload(neighbour_socket.recv(65_536)) == PAYLOAD[:10_000]
    assert len(neighbour_socket.recv(65_536)) <= MAX_DATAGRAM_BYTES


@pytest.mark.parametrize(("implementation", "may_fragment"), [("hdtn", True), ("other", False)])
def test_unfragmentable_bundle_waits_for_a_faster_link(cluster, implementation, may_fragment):
    neighbour_socket = start_sender(cluster, implementation, {"rate": "9600 bit/s"})
    cluster.send_payloads("a", "ipn:2.1", [PAYLOAD, b"small"], fragment=may_fragment)
    assert get_payload(neighbour_socket.recv(65_536)) == b"small"
    assert (cluster.count_stored_bundles("a"), get_gauge(cluster, "a", "transfers_kept_back")) == (1, 1)
    assert "IP reassembly timeout" in cluster.read_log("a")
    assert "large" in run_cli("status", "--state", cluster.get_state_directory("a")).stdout

    cluster.scenario_path.write_text(cluster.scenario_path.read_text().replace("9600 bit/s", "1 Mbit/s"))
    cluster.processes["a"].send_signal(signal.SIGHUP)
    assert get_payload(neighbour_socket.recv(65_536)) == PAYLOAD


@pytest.mark.slow
def test_datagram_is_not_sent_if_the_contact_would_end_during_its_transmission(cluster):
    """Each bundle takes 60% of the contact, whose end an opportunistic router does not plan for."""
    link = {"rate": "80 kbit/s", "contacts": [[0, 1]]}
    cluster.write_scenario({"a": {"id": 1}, "b": {"id": 2}}, []).start_nodes("a")
    cluster.send_payloads("a", "ipn:2.1", [PAYLOAD[:6000]] * 2, fragment=False)
    cluster.stop_node("a")
    top_level_keys = {"opportunistic": True, "defaults": {"router": "epidemic", "congestion": "none"}}
    neighbour_socket = start_sender(cluster, "other", link, "--start", str(time.time() + 2), **top_level_keys)
    wait_until(lambda: cluster.fetch_status("a")["time_s"] > 1)
    datagram_count = 0
    while select.select([neighbour_socket], [], [], 0)[0]:
        datagram_count += bool(neighbour_socket.recv(65_536))
    assert datagram_count <= 1
    assert cluster.count_stored_bundles("a") == 2 - datagram_count


@pytest.mark.slow
@pytest.mark.parametrize("link", [{}, {"rate": "1 Gbit/s"}], ids=["unlimited", "fast"])
def test_receiver_keeps_up_with_the_sender(cluster, link):
    cluster.write_chain_scenario(link={"transport": "udp"} | link).start_nodes()
    sent = cluster.send_payloads("a", "ipn:2.1", [PAYLOAD * 200, *[b"small"] * 10_000])
    assert cluster.receive_bundles("b", 1, len(sent), timeout=60) == sent
    assert get_gauge(cluster, "b", "socket_drops") == 0


def test_datagrams_that_the_kernel_drops_are_counted(cluster):
    neighbour_socket = start_sender(cluster, "other", {})
    cluster.processes["a"].send_signal(signal.SIGSTOP)
    for _ in range(1000):
        neighbour_socket.sendto(bytes(60_000), (cluster.addresses["a"], UDP_PORT))
    cluster.processes["a"].send_signal(signal.SIGCONT)
    assert 0 < get_gauge(cluster, "a", "socket_drops") < 1000


def transfer_without_ip_reassembly(directory):
    """Disable IP reassembly and transfer a bundle. Call this only in a new network namespace."""
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1280"], check=True)
    for name in ("ipfrag_low_thresh", "ipfrag_high_thresh"):
        Path("/proc/sys/net/ipv4", name).write_text("0")
    cluster = Cluster(Path(directory))
    try:
        cluster.write_chain_scenario(link={"transport": "udp", "rate": "100 Mbit/s"}).start_nodes()
        sent = cluster.send_payloads("a", "ipn:2.1", [PAYLOAD])
        assert cluster.receive_bundles("b", 1, 1) == sent
    finally:
        cluster.close()


def test_large_bundle_arrives_without_ip_reassembly(tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and root for a network namespace")
    module = "tests.cla.test_udp_fragmentation"
    program = f"import {module}; {module}.transfer_without_ip_reassembly({str(tmp_path)!r})"
    command = ["unshare", "--net", sys.executable, "-c", program]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
