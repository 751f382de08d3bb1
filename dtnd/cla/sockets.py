"""Resolves addresses and binds sockets, with errors that name the scenario key."""

import errno
import os
import socket

from dtnd.cla.capture import create_socket
from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.system.socket_options import SO_RCVBUFFORCE, SO_SNDBUFFORCE, set_buffer_size

Address = tuple[str, int]

_BUFFER_BYTES = 16 << 20


def resolve_host(network: Network, name: str, host: str) -> str:
    """Return the IPv4 address of `host`, an address of node `name`. Raise UserError if it has none."""
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        cause = f"'{host}' is not an IPv4 address or a known host name: {error}"
        raise UserError(f"{network.name}: nodes.{name}.address: {cause}") from None


def build_listen_error(error: OSError, address: Address, key: str) -> UserError:
    """Return the error for a failure to bind `address`, whose port the scenario key `key` sets."""
    remedies = {
        errno.EADDRINUSE: f"stop what uses it, or change '{key}' or the node's address",
        errno.EADDRNOTAVAIL: "set the node's 'address' or 'listen' to one that this machine has",
        errno.EACCES: f"set '{key}' above 1023",
    }
    remedy = remedies.get(error.errno or 0, f"check '{key}' and the node's address")
    return UserError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}; {remedy}")


def bind_udp_socket(address: Address, key: str) -> socket.socket:
    """Return a non-blocking socket with large buffers. Raise UserError, naming the scenario key `key`."""
    udp = create_socket(socket.SOCK_DGRAM)
    udp.setblocking(False)
    set_buffer_size(udp, SO_RCVBUFFORCE, socket.SO_RCVBUF, _BUFFER_BYTES)
    set_buffer_size(udp, SO_SNDBUFFORCE, socket.SO_SNDBUF, _BUFFER_BYTES)
    try:
        udp.bind(address)
    except OSError as error:
        udp.close()
        raise build_listen_error(error, address, key) from None
    return udp


class SocketPool:
    """The UDP sockets of a process. They stay bound while its node restarts, so no datagram is lost."""

    def __init__(self) -> None:
        self._sockets: dict[Address, socket.socket] = {}
        self._used_addresses: set[Address] = set()

    def acquire_socket(self, address: Address, key: str) -> socket.socket:
        """Return a duplicate, which the caller closes, of the socket bound to `address`.

        Raise UserError, naming the scenario key `key`, if the address cannot be bound.
        """
        if address in self._used_addresses or address not in self._sockets:
            # One port cannot be bound on both the wildcard address and a specific one.
            for other in [a for a in self._sockets if a[1] == address[1] and a not in self._used_addresses]:
                self._sockets.pop(other).close()
            self._sockets[address] = bind_udp_socket(address, key)
        self._used_addresses.add(address)
        duplicate = create_socket(socket.SOCK_DGRAM)
        os.dup2(self._sockets[address].fileno(), duplicate.fileno(), inheritable=False)
        duplicate.setblocking(False)
        return duplicate

    def mark_all_unused(self) -> None:
        """Call this before a restarting node acquires its sockets again."""
        self._used_addresses.clear()

    def close_unused_sockets(self) -> None:
        for address in self._sockets.keys() - self._used_addresses:
            self._sockets.pop(address).close()

    def close(self) -> None:
        self.mark_all_unused()
        self.close_unused_sockets()
