"""A UDP port of the node: sends bursts, and passes each datagram to its sender's link."""

import asyncio
import errno
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from typing import Generic, Protocol, TypeVar

from dtnd.cla.sockets import Address
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.peer import Peer
from dtnd.processing.clock import Clock
from dtnd.scenario.network import Network
from dtnd.system.log import log, should_log
from dtnd.system.scheduler import PollScheduler
from dtnd.system.socket_options import UDP_GRO, UDP_SEGMENT

T = TypeVar("T")

_MAX_READS_PER_POLL = 96
_SEGMENT_SIZE_OPTION = [(socket.SOL_UDP, UDP_SEGMENT, MAX_DATAGRAM_BYTES.to_bytes(2, sys.byteorder))]


class AddressTable(Generic[T]):
    """Maps a datagram's source address to a value per neighbour."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._by_address: dict[Address, tuple[str, T]] = {}
        self._by_host: dict[str, dict[int, T]] = {}
        self.unknown_source_count = 0

    def add_peer(self, peer: Peer, source_port: int | None, value: T) -> None:
        """Register the neighbour's host, and `source_port` on it. Raise UserError if another has both."""
        self._by_host.setdefault(peer.host, {})[peer.number] = value
        if source_port:
            owner, _ = self._by_address.setdefault((peer.host, source_port), (peer.name, value))
            if owner != peer.name:
                cause = f"'{owner}' is at {peer.host}:{source_port} too; give each its own address or ports"
                raise self._network.build_config_error(f"nodes.{peer.name}", cause)

    def find_value(self, address: Address, matches: Callable[[T], bool] = lambda _: False) -> T | None:
        """Return the value for the neighbour at `address`, or count an unknown source and return None.

        Some implementations send from any port. So the host decides if it has one neighbour, else `matches`.
        """
        if entry := self._by_address.get(address):
            return entry[1]
        candidates = self._by_host.get(address[0], {})
        for value in candidates.values():
            if len(candidates) == 1 or matches(value):
                return value
        self.unknown_source_count += 1
        if should_log(self.unknown_source_count):
            log.warning("ignored a datagram from %s:%d, which is no neighbour's address", *address)
        return None


class DatagramReceiver(Protocol):
    """The members of a link that a `DatagramPort` calls."""

    def receive_datagrams(self, datagrams: memoryview, size: int, now: float) -> None:
        """Process concatenated `datagrams` of `size` bytes each. The next read reuses their buffer."""

    def recognises_datagram(self, datagram: memoryview) -> bool:
        """Return whether `datagram`, whose source address is ambiguous, is for this receiver."""


class DatagramPort:
    """A UDP socket for bulk data, with segmentation and receive offload."""

    def __init__(self, udp: socket.socket, network: Network, clock: Clock, scheduler: PollScheduler) -> None:
        self.socket = udp
        self._buffer = memoryview(bytearray(1 << 16))
        self._addresses_without_offload: set[Address] = set()
        with suppress(OSError):
            udp.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        self._clock, self._scheduler, self._loop = clock, scheduler, asyncio.get_running_loop()
        self.receivers: AddressTable[DatagramReceiver] = AddressTable(network)
        self.should_pause: Callable[[], bool] = lambda: False
        """While this returns True, datagrams stay in the socket's buffer."""
        self._is_reading = False

    def update_reader(self) -> None:
        """Start or stop reading the socket, by `should_pause` and by whether the node is running."""
        should_read = self._scheduler.is_running and not self.should_pause()
        if should_read and not self._is_reading:
            self._loop.add_reader(self.socket, self.read_datagrams)
        elif self._is_reading and not should_read:
            self._loop.remove_reader(self.socket)
        self._is_reading = should_read

    def read_datagrams(self) -> None:
        """Pass the waiting datagrams, up to a limit, to their receivers."""
        if self.should_pause():
            self.update_reader()
            return

        for _ in range(_MAX_READS_PER_POLL):
            try:
                size, ancillary, _, address = self.socket.recvmsg_into([self._buffer], 32)
            except BlockingIOError:
                break
            datagrams = self._buffer[:size]
            datagram_size = int.from_bytes(ancillary[0][2], sys.byteorder) if ancillary else size
            if receiver := self.receivers.find_value(address, methodcaller("recognises_datagram", datagrams)):
                # A timestamp from before the read would lower the base RTT, and later look like queueing.
                receiver.receive_datagrams(datagrams, datagram_size, self._clock.get_time())
        self._scheduler.schedule_poll()

    def send_burst(self, burst: bytes, address: Address, should_offload: bool) -> None:
        """Send `burst` as datagrams of `MAX_DATAGRAM_BYTES`. Raise BlockingIOError if the socket is full."""
        if (
            len(burst) > MAX_DATAGRAM_BYTES
            and should_offload
            and address not in self._addresses_without_offload
        ):
            try:
                self.socket.sendmsg([burst], _SEGMENT_SIZE_OPTION, 0, address)
                return
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EINVAL, errno.EMSGSIZE, errno.ENOPROTOOPT):
                    raise
                log.info("no segmentation offload towards %s: sending datagrams singly", address[0])
                self._addresses_without_offload.add(address)
        view = memoryview(burst)
        for start in range(0, len(burst), MAX_DATAGRAM_BYTES):
            self.socket.sendto(view[start : start + MAX_DATAGRAM_BYTES], address)
