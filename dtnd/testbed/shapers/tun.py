"""The shaper for kernels without netem: it reads packets from SINK, delays them and sends them raw."""

import os
import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

from dtnd.scenario.network import Network
from dtnd.system import socket_options
from dtnd.testbed.shapers.delay_line import DelayLine, SendBatch, UserspaceShaper
from dtnd.testbed.shapers.steering import SINK, Steering

BUFFER_BYTES = 32_000_000
_MAX_READS_PER_POLL = 64
_IPV4_DESTINATION = slice(16, 20)


def _send_packet(sock: socket.socket, destination: tuple[str, int], packet: bytes, _size: int) -> None:
    sock.sendto(packet, destination)


class TunShaper(UserspaceShaper):
    kind = "tun"

    def __init__(self, network: Network, start: float, steering: Steering) -> None:
        super().__init__(network, start)
        raw_sockets: dict[str, socket.socket] = {}
        for device in {route.device for route in steering.routes}:
            sock = socket.socket(socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW)
            # Routes through other devices, such as SINK, do not apply to a bound socket.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            socket_options.set_buffer_size(
                sock, socket_options.SO_SNDBUFFORCE, socket.SO_SNDBUF, BUFFER_BYTES
            )
            raw_sockets[device] = sock
        self._routes: dict[bytes, tuple[DelayLine, SendBatch]] = {
            socket.inet_aton(route.address): (
                self.add_delay_line(route.pair),
                partial(_send_packet, raw_sockets[route.device], (route.address, 0)),
            )
            for route in steering.routes
        }
        # Unlike a read from the device, a tap provides each packet's send time, however late it is read.
        self._tap = socket_options.open_tap(SINK)
        socket_options.set_buffer_size(
            self._tap, socket_options.SO_RCVBUFFORCE, socket.SO_RCVBUF, BUFFER_BYTES
        )
        self.poller.register(self._tap, select.EPOLLIN)
        self._sink_descriptor = steering.sink_descriptor

    def process_events(self, readable: Iterable[int], polled_at: float) -> float:
        for _ in readable:
            packets = islice(socket_options.read_timestamped(self._tap), _MAX_READS_PER_POLL)
            for sent_at, packet, size, _source in packets:
                if packet[0] >> 4 == 4 and (route := self._routes.get(packet[_IPV4_DESTINATION])):
                    self.enqueue_packets(route[0], sent_at, packet, size, 0, route[1])
            # Discard the device's own copies: if its queue filled, senders would be notified of drops.
            with suppress(BlockingIOError):
                for _ in range(2 * _MAX_READS_PER_POLL):
                    os.read(self._sink_descriptor, 1)
        return self.send_due_packets()

    def read_kernel_counters(self) -> None:
        self.overrun_count = socket_options.read_drop_count(self._tap)
