"""Packet captures of daemon processes, decoded with tshark."""

import os
import socket
from contextlib import ExitStack

import pytest

from dtnd import connect
from dtnd.cla import sockets
from dtnd.cla.capture import capture_packets, create_socket
from dtnd.errors import UserError
from tests.interop.wireshark import ERROR_FILTER, read_packet_fields
from tests.support import run_cli, wait_until

CRC_STATUS_FIELD = "bpv7.crc_status"


@pytest.mark.parametrize(
    ("transport", "keyed", "layer"),
    [("ltp", False, "ltp"), ("ltp", True, "ltp"), ("udp", False, "udp"), ("tcp-reno", False, "tcpcl")],
)
@pytest.mark.slow
async def test_wireshark_finds_every_bundle_with_good_crcs_after_a_kill(cluster, transport, keyed, layer):
    cluster.write_chain_scenario("ab", {"transport": transport}, keyed=keyed)
    captures = [cluster.directory / f"{name}.pcap" for name in "ab"]
    for name, capture in zip("ab", captures, strict=True):
        cluster.spawn_node(name, "--capture", capture)
    wait_until(lambda: all(map(cluster.is_ready, "ab")))
    sizes = [10, 5000, 30_000 if transport == "udp" else 200_000]
    async with (
        connect(cluster.get_state_directory("a")) as sender,
        connect(cluster.get_state_directory("b")) as receiver,
    ):
        for size in sizes:
            await sender.send("ipn:2.1", os.urandom(size))
            assert [len(bundle.payload) async for bundle in receiver.receive(1, 1)] == [size]
            await receiver.acknowledge()
    for name, capture in zip("ab", captures, strict=True):
        cluster.kill_node(name)
        rows = read_packet_fields(
            capture, f'{layer} && bpv7.primary.dst_uri == "ipn:2.1"', "bpv7.create_ts.seqno", CRC_STATUS_FIELD
        )
        assert len({sequence_numbers.split(",")[0] for sequence_numbers, _ in rows}) == len(sizes)
        assert {status for _, statuses in rows for status in statuses.split(",")} == {"1"}
        assert not read_packet_fields(capture, ERROR_FILTER, "_ws.expert.message")
    assert read_packet_fields(captures[0], "udp.port == 1114", "frame.number")


@pytest.mark.slow
def test_a_run_leaves_a_capture_for_each_node(cluster):
    traffic = {"from": "a", "to": "c", "size": 3000, "interval": 1, "count": 3}
    cluster.write_chain_scenario("abc", duration=8, traffic=[traffic])
    output_directory = cluster.directory / "out"
    assert "--out" in run_cli("run", cluster.scenario_path, "--capture").stderr
    result = run_cli("run", cluster.scenario_path, "--capture", "--out", output_directory)
    assert result.returncode == 0, result.stderr
    for name in "abc":
        assert read_packet_fields(
            output_directory / f"{name}.pcap", 'bpv7.primary.dst_uri contains "ipn:3."', "frame.number"
        )


def capture_datagrams(path, *datagrams, **capture_options):
    """Send `datagrams` between two loopback sockets while capturing to `path`."""
    with capture_packets(path, **capture_options), ExitStack() as stack:
        sender, receiver = (
            stack.enter_context(sockets.bind_udp_socket(("127.0.0.1", 0), "port")) for _ in range(2)
        )
        for datagram in datagrams:
            assert sender.sendto(datagram, receiver.getsockname()) == len(datagram)


def test_capture_resumes_after_a_truncated_record_and_stops_at_its_size_limit(tmp_path, caplog):
    path = tmp_path / "node.pcap"
    capture_datagrams(path, b"", b"one", b"torn")
    os.truncate(path, path.stat().st_size - 1)
    capture_datagrams(path, b"two", bytes(1000), b"late", max_bytes=1000)
    assert read_packet_fields(path, "udp", "udp.payload") == [[""], [b"one".hex()], [b"two".hex()]]
    assert caplog.text.count("limit of 1 kB") == 1
    assert path.stat().st_mode & 0o077 == 0


def test_invalid_capture_path_is_rejected_without_modifying_the_file(tmp_path):
    text_path, locked_path = tmp_path / "notes.txt", tmp_path / "busy.pcap"
    text_path.write_text("mine")
    expected_errors = {
        text_path: "not a capture",
        tmp_path: "directory",
        tmp_path / "no" / "file": "No such",
        locked_path: "another",
    }
    with capture_packets(locked_path):
        for path, expected_error in expected_errors.items():
            with pytest.raises(UserError, match=expected_error):
                capture_datagrams(path)
    assert text_path.read_text() == "mine"


def test_without_a_capture_sockets_are_plain():
    with create_socket(socket.SOCK_DGRAM) as new_udp_socket:
        assert type(new_udp_socket) is socket.socket
