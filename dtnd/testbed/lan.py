"""Virtual hosts in network namespaces, connected by a bridge in a namespace of its own.

The namespaces are anonymous. Only file descriptors and processes refer to them, so the kernel removes each
when its last user exits, even by SIGKILL. The machine's own network namespace is never modified.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network
from typing import TypeVar

from dtnd.system import linux
from dtnd.testbed.iproute import run_batch

T = TypeVar("T")

SUBNET = IPv4Network("10.113.0.0/16")
MAX_HOSTS = 1023
"""The port limit of a Linux bridge."""


def _call_in_new_thread(function: Callable[[], T], setup: Callable[[], None]) -> T:
    """Call `setup` and then `function` in a temporary thread, since a namespace is a thread's attribute."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(setup).result()
        return executor.submit(function).result()


class Namespace:
    """An anonymous network namespace, which exists while `descriptor` is open."""

    def __init__(self) -> None:
        self.descriptor = _call_in_new_thread(
            lambda: os.open("/proc/thread-self/ns/net", os.O_RDONLY), linux.unshare_network_namespace
        )

    def enter_namespace(self) -> None:
        """Move the calling thread into this namespace."""
        linux.join_network_namespace(self.descriptor)

    def call_inside(self, function: Callable[[], T]) -> T:
        """Return the result of `function`, called in this namespace. Sockets that it creates stay there."""
        return _call_in_new_thread(function, self.enter_namespace)


def _derive_mac_address(address: str) -> str:
    return "02:00:" + IPv4Address(address).packed.hex(":")


class Lan:
    """A bridge and its hosts. `hosts` and `addresses` are keyed by host name."""

    def __init__(self) -> None:
        self.hosts: dict[str, Namespace] = {}
        self.addresses: dict[str, str] = {}
        self._switch = Namespace()

    def create_hosts(self, peers: Mapping[str, Iterable[str]]) -> None:
        """Create a host with an `eth0` for each key of `peers`, with permanent ARP entries for its peers."""
        self.addresses = {name: str(SUBNET[number]) for number, name in enumerate(peers, 1)}
        commands = ["link add switch up type bridge mcast_snooping 0"]
        for number, name in enumerate(peers):
            self.hosts[name] = host = Namespace()
            mac = _derive_mac_address(self.addresses[name])
            commands += [
                f"link add port{number} type veth peer name eth0 address {mac} "
                f"netns /proc/{os.getpid()}/fd/{host.descriptor}",
                f"link set port{number} master switch up",
            ]
        run_batch("ip", commands, self._switch.enter_namespace)
        for name, host in self.hosts.items():
            commands = [
                f"address add {self.addresses[name]}/{SUBNET.prefixlen} dev eth0",
                "link set lo up",
                "link set eth0 up",
            ]
            # All namespaces share one ARP table of 1024 dynamic entries. Permanent entries do not count.
            commands += [
                f"neigh add {address} lladdr {_derive_mac_address(address)} dev eth0 nud permanent"
                for address in (self.addresses[peer] for peer in peers[name])
            ]
            run_batch("ip", commands, host.enter_namespace)

    def close(self) -> None:
        for namespace in (*self.hosts.values(), self._switch):
            os.close(namespace.descriptor)
