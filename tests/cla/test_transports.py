"""Daemon processes linked by TCPCLv4 and by the UDP convergence layer."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import time
from datetime import UTC, datetime

import pytest

from dtnd import connect
from dtnd.agent.bundle import NOTES_SERVICE
from dtnd.cla.tcpcl import tcp_options
from dtnd.errors import UserError
from dtnd.link.authentication import DatagramAuthenticator
from dtnd.scenario.load import load
from dtnd.testbed.keys import write_keys
from dtnd.wire import bundle as bp, tcpcl
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.tcpcl import END, START, Ack, Init, Refuse, Segment
from tests.storage.test_durability import LoadGenerator, kill_and_restart_nodes
from tests.support import run_cli

TCP_LINK, UDP_LINK = {"transport": "tcp-reno"}, {"transport": "udp"}


def install_keys(cluster):
    """Write every node's link keys and certificates, and return `cluster`."""
    write_keys(load(str(cluster.scenario_path)), lambda name: cluster.get_state_directory(name) / "keys")
    return cluster


async def send_payloads(cluster, name, destination, payloads):
    async with connect(cluster.get_state_directory(name)) as client:
        await client.send_batch(destination, payloads)


async def receive_payloads(cluster, name, count):
    """Return the next `count` payloads delivered to service 1 of node `name`."""
    payloads = []
    async with asyncio.timeout(60), connect(cluster.get_state_directory(name)) as client:
        async for bundle in client.receive(1):
            payloads.append(bundle.payload)
            if len(payloads) == count:
                break
    return payloads


async def wait_for_status(cluster, name, condition):
    """Poll the node for up to 60 s and return its first status that satisfies `condition`."""
    async with asyncio.timeout(60):
        while not condition(status := await asyncio.to_thread(cluster.fetch_status, name)):
            await asyncio.sleep(0.03)
    return status


def has_bundle_count(count):
    """Return a condition for `wait_for_status`: the node stores exactly `count` bundles."""
    return lambda status: status["buffer"]["bundles"] == count


def encode_bundle_for(node_number, payload, sequence=0):
    """Return a new bundle from ipn:2.1 to service 1 of node `node_number`."""
    creation_time_ms = round((time.time() - bp.DTN_EPOCH) * 1000)
    return bp.encode(
        bp.Primary(0, bp.CRC32C, Ipn(node_number, 1), Ipn(2, 1), NONE, creation_time_ms, sequence, 10**7),
        payload,
    )


class TcpclPeer:
    """A minimal RFC 9174 peer, which sends its contact header and SESS_INIT on construction."""

    def __init__(self, tcp_socket, node_id="ipn:2.0", items=()):
        self.tcp_socket, self.buffer = tcp_socket, b""
        tcp_socket.settimeout(30)
        self.send_messages(tcpcl.encode_contact(False), Init(0, 10**6, 10**6, node_id, items))

    def send_messages(self, *parts):
        """Send `parts`, each a TCPCL message or raw bytes."""
        self.tcp_socket.sendall(
            b"".join(part if isinstance(part, bytes) else tcpcl.encode(part) for part in parts)
        )

    def _fill_buffer(self):
        data = self.tcp_socket.recv(1 << 16)
        assert data, "the node closed the connection"
        self.buffer += data

    def read_bytes(self, size):
        while len(self.buffer) < size:
            self._fill_buffer()
        data, self.buffer = self.buffer[:size], self.buffer[size:]
        return data

    def read_message(self):
        while not (decoded := tcpcl.decode(self.buffer)):
            self._fill_buffer()
        self.read_bytes(decoded[1])
        return decoded[0]

    def read_session_init(self):
        """Skip the contact header and return the first message: SESS_INIT, or SESS_TERM on rejection."""
        self.read_bytes(tcpcl.CONTACT_BYTES)
        return self.read_message()

    def read_transfer(self):
        """Return the segment header and data of a transfer, which must be exactly one bundle."""
        segment = self.read_message()
        data = self.read_bytes(segment.length)
        decoded = bp.decode(data)
        assert segment.flags == START | END and decoded.end == len(data)
        return segment, data


def connect_to_node_a(cluster, source_address):
    return socket.create_connection((cluster.addresses["a"], 4556), 30, (source_address, 0))


async def test_bundles_cross_two_keyed_tcp_hops(cluster):
    install_keys(cluster.write_chain_scenario("abc", link=TCP_LINK)).start_nodes()
    payloads = [os.urandom(size) for size in [0, 3_000_000, *range(1, 500)]]
    await send_payloads(cluster, "a", "ipn:3.1", payloads)
    assert sorted(await receive_payloads(cluster, "c", len(payloads))) == sorted(payloads)
    (link,) = (await asyncio.to_thread(cluster.fetch_status, "a"))["neighbours"]
    gauges = link["gauges"]
    assert link["keyed"] and gauges["tcp_uses_reno"] == gauges["tcp_established"] == 1
    assert gauges["tcp_acked_bytes"] > 3_000_000 and 0 < gauges["tcp_min_rtt_seconds"] < 1
    assert cluster.scrape_metric("a", "dtnd_link_tcp_cwnd_segments", neighbour="b") >= 1


async def test_sender_retains_the_bundles_that_a_full_neighbour_declines(cluster):
    cluster.write_chain_scenario(
        link=TCP_LINK, defaults={"congestion": "none"}, nodes={"b": {"buffer": 3500}}
    ).start_nodes("a")
    payloads = [os.urandom(1000) for _ in range(10)]
    await send_payloads(cluster, "a", "ipn:2.1", payloads)
    cluster.start_nodes("b")
    await wait_for_status(cluster, "a", has_bundle_count(7))
    assert (await asyncio.to_thread(cluster.fetch_status, "b"))["books"]["declined"]
    assert sorted(await receive_payloads(cluster, "b", 10)) == sorted(payloads)
    await wait_for_status(cluster, "a", has_bundle_count(0))


@pytest.mark.parametrize("implementation", ["other", "dtnd"])
async def test_standard_peer_gets_one_bundle_per_transfer_and_refused_bundles_are_resent(
    cluster, implementation
):
    cluster.write_chain_scenario(
        link=TCP_LINK, nodes={"b": {"implementation": implementation}}, defaults={"congestion": "none"}
    )
    with socket.create_server((cluster.addresses["b"], 4556)) as server:
        server.settimeout(30)
        cluster.start_nodes("a")
        await send_payloads(cluster, "a", "ipn:2.1", [b"first", b"second", b"third"])
        with server.accept()[0] as tcp_socket:
            peer = TcpclPeer(tcp_socket)
            assert bool(peer.read_session_init().items) == (implementation == "dtnd")
            first_segment, second_segment, _ = (peer.read_transfer()[0] for _ in range(3))
            peer.send_messages(
                Ack(first_segment.flags, first_segment.transfer, first_segment.length),
                Refuse(tcpcl.NO_RESOURCES, second_segment.transfer),
            )
            assert b"second" in peer.read_transfer()[1]
        assert (await asyncio.to_thread(cluster.fetch_status, "a"))["buffer"]["bundles"] == 2
        with server.accept()[0] as tcp_socket:
            peer = TcpclPeer(tcp_socket)
            peer.read_session_init()
            for _ in range(2):
                segment, data = peer.read_transfer()
                assert b"first" not in data
                peer.send_messages(Ack(segment.flags, segment.transfer, segment.length))
            await wait_for_status(cluster, "a", has_bundle_count(0))


@pytest.mark.parametrize("has_block_extension", [False, True])
def test_notes_are_sent_only_if_the_block_extension_is_negotiated(cluster, has_block_extension):
    cluster.write_chain_scenario(
        "bac", link=TCP_LINK, nodes={"a": {"id": 1}, "b": {"id": 2}}, defaults={"congestion": "none"}
    )
    with socket.create_server((cluster.addresses["c"], 4556)) as server:
        server.settimeout(30)
        with (
            connect_to_node_a(cluster.start_nodes("a"), cluster.addresses["b"]) as inbound_socket,
            server.accept()[0] as outbound_socket,
        ):
            bundle = encode_bundle_for(3, b"relayed")
            TcpclPeer(inbound_socket).send_messages(Segment(START | END, 0, len(bundle)), bundle)
            peer = TcpclPeer(
                outbound_socket, "ipn:3.0", (tcpcl.Item(0, tcpcl.BLOCKS, b""),) * has_block_extension
            )
            peer.read_session_init()
            data = peer.read_bytes(peer.read_message().length)
    end = bp.decode(data).end
    assert b"relayed" in data[:end] and (end < len(data)) == has_block_extension
    assert not has_block_extension or bp.decode(data, end).primary.destination == Ipn(3, NOTES_SERVICE)


async def test_only_neighbours_get_a_session_and_acknowledged_bundles_survive_a_kill(cluster):
    cluster.write_chain_scenario("abc", link=TCP_LINK).start_nodes("a")
    with connect_to_node_a(cluster, cluster.addresses["c"]) as tcp_socket:
        assert tcp_socket.recv(10) == b""
    with connect_to_node_a(cluster, cluster.addresses["b"]) as tcp_socket:
        assert TcpclPeer(tcp_socket, "ipn:3.0").read_session_init() == tcpcl.Term(0, tcpcl.CONTACT_FAILURE)
    idle_sockets = [connect_to_node_a(cluster, cluster.addresses["b"]) for _ in range(6)]
    assert idle_sockets[0].recv(10) == b""
    with connect_to_node_a(cluster, cluster.addresses["b"]) as tcp_socket:
        peer, data = TcpclPeer(tcp_socket), encode_bundle_for(1, b"acknowledged")
        assert peer.read_session_init().node_id == "ipn:1.0"
        peer.send_messages(Segment(START | END, 0, 4), b"junk", Segment(START | END, 1, len(data)), data)
        assert [peer.read_message(), peer.read_message()] == [
            Refuse(tcpcl.NOT_ACCEPTABLE, 0),
            Ack(START | END, 1, len(data)),
        ]
        cluster.kill_node("a")
    for tcp_socket in idle_sockets:
        tcp_socket.close()
    assert await receive_payloads(cluster.start_nodes("a"), "a", 1) == [b"acknowledged"]


@pytest.mark.slow
async def test_a_keyed_node_refuses_clear_text_and_another_neighbours_certificate(cluster):
    install_keys(cluster.write_chain_scenario("bac", link=TCP_LINK))
    shutil.copy(
        cluster.get_state_directory("c") / "keys" / "c.pem",
        cluster.get_state_directory("b") / "keys" / "b.pem",
    )
    cluster.start_nodes("ab")
    with connect_to_node_a(cluster, cluster.addresses["c"]) as tcp_socket:
        assert TcpclPeer(tcp_socket, "ipn:3.0").read_session_init() == tcpcl.Term(0, tcpcl.CONTACT_FAILURE)
    await send_payloads(cluster, "b", "ipn:2.1", [b"from an impostor"])
    status = await wait_for_status(
        cluster,
        "a",
        lambda status: all(neighbour["rejected"].get("forged") for neighbour in status["neighbours"]),
    )
    assert (
        status["books"]["received"] == 0
        and (await asyncio.to_thread(cluster.fetch_status, "b"))["buffer"]["bundles"] == 1
    )


def test_a_keyed_node_without_certificates_does_not_start(cluster):
    cluster.write_chain_scenario(link=TCP_LINK, keyed=True)
    result = run_cli("node", cluster.scenario_path, "a", "--state", cluster.get_state_directory("a"))
    assert result.returncode == 2 and "b.crt: missing" in result.stderr


def test_missing_tcp_algorithm_error_names_the_kernel_module(cluster):
    network = load(str(cluster.write_chain_scenario(link=TCP_LINK).scenario_path))
    tcp_options.check_algorithms(network, network.tcp_pairs)
    network.transport_settings[1, 2] = network.transport_settings[1, 2].model_copy(
        update={"transport": "tcp-absent"}
    )
    with pytest.raises(UserError, match=r"from a to b: this kernel has no TCP absent .*modprobe tcp_absent"):
        tcp_options.check_algorithms(network, network.tcp_pairs)


async def test_udp_sends_one_bundle_per_datagram_and_accepts_any_source_port(cluster):
    cluster.write_chain_scenario(link=UDP_LINK, nodes={"b": {"implementation": "other"}}).start_nodes("a")
    with (
        socket.socket(type=socket.SOCK_DGRAM) as neighbour_socket,
        socket.socket(type=socket.SOCK_DGRAM) as ephemeral_socket,
    ):
        neighbour_socket.bind((cluster.addresses["b"], 4556))
        neighbour_socket.settimeout(30)
        await send_payloads(cluster, "a", "ipn:2.1", [b"one", b"two"])
        for payload in (b"one", b"two"):
            datagram = neighbour_socket.recv(65536)
            assert payload in datagram and bp.decode(datagram).end == len(datagram)
        await wait_for_status(cluster, "a", has_bundle_count(0))
        ephemeral_socket.bind((cluster.addresses["b"], 0))
        for datagram in (bytes(4), b"", encode_bundle_for(1, b"back")):
            ephemeral_socket.sendto(datagram, (cluster.addresses["a"], 4556))
    assert await receive_payloads(cluster, "a", 1) == [b"back"]
    assert not (await asyncio.to_thread(cluster.fetch_status, "a"))["neighbours"][0]["rejected"]


async def test_keyed_udp_rejects_forged_bundles_and_a_large_bundle_does_not_block_the_link(cluster):
    cluster.write_chain_scenario(link=UDP_LINK, keyed=True, defaults={"buffer": 300_000}).start_nodes()
    key = bytes.fromhex((cluster.get_state_directory("a") / "keys" / "b.key").read_text())
    data = encode_bundle_for(2, b"forged")
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind((cluster.addresses["a"], 0))
        for datagram in (data, DatagramAuthenticator(key, b"ltp", 1, 2, 9).sign_datagram(data + bytes(32))):
            udp_socket.sendto(datagram, (cluster.addresses["b"], 4556))
    large_payload = os.urandom(100_000)
    await send_payloads(cluster, "a", "ipn:2.2", [large_payload])
    await send_payloads(cluster, "a", "ipn:2.1", [b"small"])
    assert await receive_payloads(cluster, "b", 1) == [b"small"]
    sender_status, receiver_status = (
        await asyncio.to_thread(cluster.fetch_status, "a"),
        await asyncio.to_thread(cluster.fetch_status, "b"),
    )
    assert receiver_status["neighbours"][0]["rejected"] == {"forged": 2}
    assert sender_status["buffer"]["used_bytes"] + receiver_status["buffer"]["used_bytes"] >= len(
        large_payload
    )


@pytest.mark.slow
async def test_tshark_decodes_a_captured_session(cluster):
    if not shutil.which("tshark"):
        pytest.skip("needs tshark")
    capture = cluster.directory / "a.pcap"
    cluster.write_chain_scenario(link=TCP_LINK).start_nodes("b").start_nodes("a", "--capture", capture)
    for payload in (b"small", bytes(2_500_000)):
        await send_payloads(cluster, "a", "ipn:2.1", [payload])
        await wait_for_status(cluster, "a", has_bundle_count(0))
    cluster.stop_node("a")

    def read_field_values(field, display_filter="tcpcl"):
        command = ["tshark", "-2", "-r", capture, "-Y", display_filter, "-T", "fields", "-e", field]
        return subprocess.check_output(command, text=True).replace(",", " ").split()

    assert {int(message_type, 0) for message_type in read_field_values("tcpcl.v4.mhdr.type")} == {1, 2, 5, 7}
    assert set(read_field_values("tcpcl.v4.sess_init.nodeid_data")) == {"ipn:1.0", "ipn:2.0"}
    assert read_field_values("bpv7.primary.dst_uri").count("ipn:2.1") == 2
    assert set(read_field_values("bpv7.crc_status")) == {"1"}
    assert not read_field_values("frame.number", "tcp && (_ws.malformed || _ws.expert.severity == error)")


@pytest.mark.slow
async def test_sessions_are_established_only_during_contacts(cluster):
    time_zero = time.time() + 5
    link = TCP_LINK | {"contacts": [[0, 4], [8, 600]]}
    cluster.write_chain_scenario(link=link, start=datetime.fromtimestamp(time_zero, UTC)).start_nodes()
    await asyncio.sleep(time_zero + 4.1 - time.time())
    await send_payloads(cluster, "a", "ipn:2.1", [b"waits"])
    status_between_contacts = await asyncio.to_thread(cluster.fetch_status, "a")
    if status_between_contacts["time_s"] < 8:
        assert (
            status_between_contacts["buffer"]["bundles"] == 1
            and not status_between_contacts["neighbours"][0]["gauges"]["tcp_established"]
        )
    assert await receive_payloads(cluster, "b", 1) == [b"waits"] and time.time() >= time_zero + 8


@pytest.mark.slow
@pytest.mark.parametrize("keyed", [False, True])
async def test_kills_under_load_lose_nothing(cluster, keyed):
    cluster.write_chain_scenario("abc", link=TCP_LINK)
    (install_keys(cluster) if keyed else cluster).start_nodes()
    await LoadGenerator(cluster, 40_000).run(kill_and_restart_nodes(cluster, 6))


@pytest.mark.slow
@pytest.mark.parametrize("link", [TCP_LINK, UDP_LINK], ids=["tcp", "udp"])
async def test_links_work_again_after_a_reload(cluster, link):
    install_keys(cluster.write_chain_scenario(link=link)).start_nodes()
    await send_payloads(cluster, "a", "ipn:2.1", [b"before"])
    assert await receive_payloads(cluster, "b", 1) == [b"before"]
    cluster.scenario_path.write_text(
        cluster.scenario_path.read_text().replace("[defaults]", "[defaults]\nbuffer = 5000")
    )
    for name in "ab":
        cluster.processes[name].send_signal(signal.SIGHUP)
        await wait_for_status(cluster, name, lambda status: status["buffer"]["capacity_bytes"] == 5000)
    await send_payloads(cluster, "a", "ipn:2.1", [b"after"])
    assert await receive_payloads(cluster, "b", 1) == [b"after"]
