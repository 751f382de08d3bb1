"""Shapes every link of a run on loopback, without privileges.

Each node binds its `listen` address, and the relay binds a proxy socket on the node's `address`. A datagram
from A to B's proxy is forwarded from A's proxy, so that B sees the source address that it expects.
"""

import resource
import select
import socket
import struct
import sys
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from pathlib import Path

from dtnd.errors import UserError
from dtnd.link.model import UDP_OVERHEAD
from dtnd.scenario.load import load
from dtnd.scenario.network import Network
from dtnd.system import socket_options
from dtnd.testbed.shapers.delay_line import DelayLine, SendBatch, UserspaceShaper
from dtnd.testbed.shapers.shaper import open_stop_socket

Address = tuple[str, int]
_Routes = dict[Address, tuple[DelayLine, SendBatch]]
"""For one proxy, the link direction and the send function by source address."""

BUFFER_BYTES = 8_000_000
"""The total receive buffer of one node's LTP proxy: 0.1 s at 600 Mbit/s."""
_SKF_AD_RANDOM = 0xFFFFF000 + 56


def _send_batch(sock: socket.socket, destination: Address, data: bytes, size: int) -> None:
    """Send `data` as datagrams of `size` bytes, with UDP segmentation offload if there are several."""
    control = (
        [(socket.SOL_UDP, socket_options.UDP_SEGMENT, struct.pack("H", size))] if len(data) > size else []
    )
    sock.sendmsg([data], control, 0, destination)


class Relay(UserspaceShaper):
    """Forwards the LTP and control ports of all nodes. `socket_bytes` is the buffer requested per socket."""

    kind = "relay"

    def __init__(self, network: Network, start: float, socket_bytes: int = BUFFER_BYTES) -> None:
        super().__init__(network, start)
        self._socket_bytes = socket_bytes
        self._proxies: dict[int, tuple[socket.socket, _Routes]] = {}
        """By file descriptor."""
        self._pending: list[tuple[float, bytes, int, DelayLine, SendBatch]] = []
        nodes = {node.id: node for node in network.nodes.values()}
        lines = {pair: self.add_delay_line(pair) for pair in sorted(network.transport_settings)}
        for port_key, buffer_bytes in (("ltp_port", BUFFER_BYTES), ("control_port", 0)):
            addresses = {number: (node.listen, getattr(node, port_key)) for number, node in nodes.items()}
            routes: dict[int, _Routes] = {number: {} for number in nodes}
            proxies = {
                number: self._open_proxy((node.address, addresses[number][1]), buffer_bytes, routes[number])
                for number, node in nodes.items()
            }
            for (sender, receiver), line in lines.items():
                send = partial(_send_batch, proxies[sender], addresses[receiver])
                routes[receiver][addresses[sender]] = line, send

    def _open_proxy(self, address: Address, buffer_bytes: int, routes: _Routes) -> socket.socket:
        """Bind enough sockets to `address` to buffer `buffer_bytes` in total, and return the first.

        Most systems limit an unprivileged socket to 0.4 MB, so a BPF program distributes packets at random
        over an SO_REUSEPORT group.
        """
        group: list[socket.socket] = []
        total_bytes = 0
        while not group or total_bytes < buffer_bytes:
            sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._proxies[sock.fileno()] = sock, routes
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket_options.SO_TIMESTAMPNS, 1)
            sock.setsockopt(socket.SOL_UDP, socket_options.UDP_GRO, 1)
            total_bytes += socket_options.set_buffer_size(
                sock, socket_options.SO_RCVBUFFORCE, socket.SO_RCVBUF, self._socket_bytes
            )
            try:
                sock.bind(address)
            except OSError as error:
                raise UserError(
                    f"UDP port {address[1]} on {address[0]}: {error.strerror}; stop the program that uses "
                    "it, or choose other ports with --set defaults.ltp_port=N --set defaults.control_port=M"
                ) from None
            self.poller.register(sock, select.EPOLLIN)
            group.append(sock)
        if len(group) > 1:
            # A = random; A %= len(group); return A
            program = [(0x20, 0, 0, _SKF_AD_RANDOM), (0x94, 0, 0, len(group)), (0x16, 0, 0, 0)]
            socket_options.attach_bpf(group[0], socket_options.SO_ATTACH_REUSEPORT_CBPF, program)
        return group[0]

    def process_events(self, readable: Iterable[int], polled_at: float) -> float:
        pending = self._pending
        for descriptor in readable:
            sock, routes = self._proxies[descriptor]
            for sent_at, data, size, source in socket_options.read_timestamped(sock):
                if route := routes.get(source):
                    pending.append((sent_at, data, size, *route))
                if sent_at > polled_at:
                    break
        # A link's packets arrive on several sockets. All that were sent before `polled_at` have been read, so
        # their order is known. Later ones are deferred to the next call.
        pending.sort(key=itemgetter(0))
        self._pending = [packet for packet in pending if packet[0] > polled_at]
        for sent_at, data, size, line, send in pending[: len(pending) - len(self._pending)]:
            self.enqueue_packets(line, sent_at, data, size, UDP_OVERHEAD, send)
        due = self.send_due_packets()
        return polled_at if self._pending else due

    def read_kernel_counters(self) -> None:
        self.overrun_count = sum(socket_options.read_drop_count(sock) for sock, _ in self._proxies.values())

    def close(self) -> None:
        for sock, _ in self._proxies.values():
            sock.close()
        self.poller.close()


def main(scenario_path: str, start: str, report_path: str) -> None:
    """Run the relay until it is signalled. `start` is the Unix time of time zero."""
    stop_socket = open_stop_socket()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        Relay(load(scenario_path), float(start)).run(stop_socket, Path(report_path))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
