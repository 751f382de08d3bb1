"""Interoperability with running ION, HDTN and dtn7-rs nodes. Each test needs root for its namespace."""

import os
import selectors
import socket
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import pytest
import tomli_w

from benchmarks.peers.dtn7 import Dtn7
from benchmarks.peers.hdtn import HdtnNode, encode_file_payload, zero_header_padding
from benchmarks.peers.ion import Ion
from benchmarks.peers.peer_node import HOST, PeerLink, enter_private_network
from tests.cluster import Cluster
from tests.support import run_cli, wait_until

PEER_CLASSES = {"ion": Ion, "hdtn": HdtnNode, "dtn7": Dtn7}
HUB_PORTS = {"ltp": 1113, "udp": 4556, "tcp": 4556}


class LossyForwarder(threading.Thread):
    """A UDP forwarder that drops with probability `loss` and sends from ephemeral ports."""

    def __init__(self, loss):
        super().__init__(daemon=True)
        self.loss, self.lost_count, self.is_running = loss, 0, True
        self._selector = selectors.DefaultSelector()

    def add_route(self, port, source=HOST):
        """Return a new port whose datagrams are forwarded to `port` from the address `source`."""
        inbound_socket, outbound_socket = (
            socket.socket(type=socket.SOCK_DGRAM),
            socket.socket(type=socket.SOCK_DGRAM),
        )
        outbound_socket.bind((source, 0))
        inbound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        inbound_socket.bind(("", 0))
        self._selector.register(inbound_socket, selectors.EVENT_READ, (outbound_socket, port))
        return inbound_socket.getsockname()[1]

    def run(self):
        draw_random = Random(1).random
        while self.is_running:
            for key, _ in self._selector.select(0.05):
                datagram = key.fileobj.recv(65536)
                if draw_random() < self.loss:
                    self.lost_count += 1
                else:
                    key.data[0].sendto(datagram, (HOST, key.data[1]))

    def close(self):
        self.is_running = False
        self.join()
        for key in self._selector.get_map().values():
            key.fileobj.close()
            key.data[0].close()


class StarNetwork:
    """A dtnd hub, ipn:1, whose third-party neighbours ipn:10, ipn:20 and so on share its address."""

    def __init__(self, directory, exit_stack):
        self.directory, self.exit_stack = directory, exit_stack
        self.cluster = exit_stack.enter_context(closing(Cluster(directory)))
        self.state = self.cluster.get_state_directory("hub")

    def start(self, *links, loss=0.0, **hub_options):
        """Start the hub and a peer per `(implementation, transport)` in `links`, and return the peers."""
        self.forwarder = LossyForwarder(loss)
        nodes, link_tables, peer_configs = {"hub": {"id": 1, "address": HOST} | hub_options}, [], []
        for index, (implementation, transport) in enumerate(links, 1):
            number, name = 10 * index, f"{implementation}{index}"
            port, return_port = 2000 + number, HUB_PORTS[transport]
            # A UDP datagram carries no node id, so each neighbour needs its own source address.
            outbound_port, address = (
                port,
                f"127.0.0.{number}" if transport == "udp" and len(links) > 1 else HOST,
            )
            if loss or address != HOST:
                outbound_port, return_port = (
                    self.forwarder.add_route(port),
                    self.forwarder.add_route(return_port, address),
                )
            third_party = {
                "address": address,
                "implementation": "other" if implementation == "dtn7" else implementation,
            }
            nodes[name] = third_party | {"id": number, f"{transport}_port": outbound_port}
            transport_settings = {
                "transport": "tcp-cubic" if transport == "tcp" else transport,
                "rate": "20 Mbit/s",
            }
            link_tables.append({"between": ["hub", name]} | transport_settings)
            if implementation == "hdtn":
                nodes[f"{name}-sink"] = third_party | {"id": number + 1}
                link_tables.append({"between": [name, f"{name}-sink"]})
            remote_nodes = tuple(10 * n + k for n in range(1, len(links) + 1) if n != index for k in (0, 1))
            peer_configs.append(
                (implementation, name, number, [PeerLink(1, transport, port, return_port, remote_nodes)])
            )
        self.forwarder.start()
        self.exit_stack.callback(self.forwarder.close)
        self.cluster.scenario_path.write_text(tomli_w.dumps({"nodes": nodes, "links": link_tables}))
        self.cluster.start_nodes(["hub"], "--capture", self.directory / "hub.pcap")
        peers = []
        for implementation, name, number, ducts in peer_configs:
            path = Path(os.environ[f"DTND_{implementation.upper()}"])
            peers.append(
                self.exit_stack.enter_context(
                    closing(PEER_CLASSES[implementation](path, self.directory / name, number, ducts))
                )
            )
            peers[-1].start_receiver()
        return peers

    def send(self, node, payloads):
        paths = [self.directory / f"out{index}" for index in range(len(payloads))]
        for path, payload in zip(paths, payloads, strict=True):
            path.write_bytes(payload)
        result = run_cli("send", "--state", self.state, f"ipn:{node}.1", *paths)
        assert result.returncode == 0, result.stderr

    def receive(self, count):
        output_directory = self.directory / "in"
        result = run_cli(
            "recv",
            "--state",
            self.state,
            1,
            "--out",
            output_directory,
            "--count",
            count,
            "--timeout",
            120,
            timeout=150,
        )
        assert result.returncode == 0, result.stderr + self.cluster.read_log("hub")
        return {zero_header_padding(path.read_bytes()) for path in output_directory.iterdir()}

    def wait_until_drained(self):
        """Wait until the hub stores no bundle, and assert that it rejected no datagram."""
        wait_until(lambda: self.cluster.run_status_command("hub")["buffer"]["bundles"] == 0)
        status = self.cluster.run_status_command("hub")
        assert not status["datagrams_from_strangers"]
        assert not any(neighbour["rejected"] for neighbour in status["neighbours"]), self.cluster.read_log(
            "hub"
        )


@pytest.fixture
def star(tmp_path):
    with enter_private_network(), ExitStack() as exit_stack:
        yield StarNetwork(tmp_path, exit_stack)


def generate_file_payloads(seed, sizes):
    """Return payloads in HDTN's file transfer format, which other implementations treat as opaque."""
    generator = Random(seed)
    return [
        encode_file_payload(f"{seed}{index}.bin", generator.randbytes(size))
        for index, size in enumerate(sizes)
    ]


def get_payload_sizes(implementation, transport):
    """Return sizes that the peer accepts: dtn7-rs limits a transfer to 64 kB, and neither it nor HDTN's
    sink reassembles fragments.
    """
    return [1, 100, 1400, 5000, 30_000] + [75_000, 1_000_000] * (
        transport != "udp" and implementation != "dtn7"
    )


def wait_for_payloads(peer, sent):
    wait_until(lambda: sum(map(len, set(peer.read_received_payloads()))) >= sum(map(len, sent)), 120)
    assert set(map(zero_header_padding, peer.read_received_payloads())) == set(sent)


def build_case(*links, loss=0.0):
    name = "+".join(f"{implementation}-{transport}" for implementation, transport in links) + "-lossy" * bool(
        loss
    )
    return pytest.param(
        links, loss, id=name, marks=pytest.mark.peers(*(implementation for implementation, _ in links))
    )


@pytest.mark.parametrize(
    ("links", "loss"),
    [
        *(
            build_case((implementation, "ltp"), loss=loss)
            for implementation in ("ion", "hdtn")
            for loss in (0.0, 0.1)
        ),
        *(build_case((implementation, "udp")) for implementation in PEER_CLASSES),
        *(build_case((implementation, "tcp")) for implementation in ("hdtn", "dtn7")),
    ],
)
def test_both_directions(star, links, loss):
    (peer,) = star.start(*links, loss=loss)
    outbound, inbound = (generate_file_payloads(seed, get_payload_sizes(*links[0])) for seed in ("out", "in"))
    star.send(peer.endpoint, outbound)
    peer.send(1, inbound)
    assert star.receive(len(inbound)) == set(inbound)
    wait_for_payloads(peer, outbound)
    star.wait_until_drained()
    assert bool(star.forwarder.lost_count) == bool(loss)


@pytest.mark.parametrize(
    ("links", "loss"),
    [
        build_case(("ion", "ltp"), ("hdtn", "ltp")),
        build_case(("ion", "ltp"), ("hdtn", "ltp"), loss=0.1),
        build_case(("ion", "ltp"), ("ion", "ltp")),
        build_case(("ion", "ltp"), ("hdtn", "tcp")),
        build_case(("ion", "udp"), ("hdtn", "udp")),
        build_case(("ion", "ltp"), ("dtn7", "tcp")),
    ],
)
def test_dtnd_relays_between_two_others(star, links, loss):
    first_peer, second_peer = star.start(*links, loss=loss)
    forward_payloads, return_payloads = (
        generate_file_payloads(seed, get_payload_sizes(*links[1])) for seed in ("there", "back")
    )
    first_peer.send(second_peer.endpoint, forward_payloads)
    second_peer.send(first_peer.endpoint, return_payloads)
    wait_for_payloads(second_peer, forward_payloads)
    wait_for_payloads(first_peer, return_payloads)
    star.wait_until_drained()


@pytest.mark.parametrize(
    ("links", "loss"), [build_case((implementation, "ltp")) for implementation in ("ion", "hdtn")]
)
def test_a_thousand_small_bundles_do_not_overrun_the_neighbour(star, links, loss):
    (peer,) = star.start(*links)
    sent = generate_file_payloads("small", [50] * 1000)
    star.send(peer.endpoint, sent)
    wait_for_payloads(peer, sent)
    star.wait_until_drained()


@pytest.mark.parametrize(
    ("links", "loss"), [build_case((implementation, "ltp")) for implementation in ("ion", "hdtn")]
)
def test_a_full_node_makes_the_neighbour_keep_its_bundles(star, links, loss):
    (peer,) = star.start(*links, buffer="100 kB")
    sent = generate_file_payloads("full", [30_000] * 8)
    peer.send(1, sent)
    wait_until(lambda: star.cluster.run_status_command("hub")["books"]["declined"])
    assert star.receive(len(sent)) == set(sent)
