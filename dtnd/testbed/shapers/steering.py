"""Policy routing that blocks a host's traffic to its neighbours unless a running shaper forwards it.

A routing rule sends that traffic to SINK, a persistent TUN device that forwards nothing. The TUN shaper reads
the packets there. netem needs them on their normal route, so it adds lower-metric routes through BYPASS, a
device that the kernel removes when the shaper exits. The rule is suppressed for routes through BYPASS.
"""

import errno
import fcntl
import os
import socket
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair
from dtnd.testbed.iproute import IprouteError, run_batch, run_query
from dtnd.testbed.shapers.rtnetlink import Rtnetlink

SINK = "dtnd-sink"
BYPASS = "dtnd-pulse"
SSH_PORT = 22
KERNEL_ID = 1113
"""The routing table, BYPASS's device group, the tc filter priority, and the first of 3 rule priorities."""

_TUNSETIFF, _TUNSETPERSIST = 0x400454CA, 0x400454CB
_IFF_TUN, _IFF_NO_PI = 0x0001, 0x1000
_RP_FILTER_STRICT, _RP_FILTER_LOOSE = 1, 2
_TCP = int(socket.IPPROTO_TCP)
"""A number, because `ip` needs /etc/protocols to resolve the name."""
_SINK_QUEUE_PACKETS = 2**14
_NETLINK_GROUPS = 0x10 | 0x40 | 0x80
"""RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE and RTMGRP_IPV4_RULE."""


@dataclass(frozen=True)
class Route:
    """This host's route to one neighbour without shaping."""

    pair: Pair
    address: str
    device: str
    source: str
    mtu: int


def open_tun(name: str) -> int:
    """Create or attach to the TUN device `name`, and return its non-blocking file descriptor."""
    try:
        descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        command = "chmod 666 /dev/net/tun" if error.errno == errno.EACCES else "modprobe tun"
        raise UserError(
            f"/dev/net/tun: {error.strerror}; shaping needs it: run '{command}' as root, "
            "or give the container --device /dev/net/tun"
        ) from None
    try:
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    except OSError as error:
        os.close(descriptor)
        if error.errno == errno.EBUSY:
            raise UserError("another shaper is running on this host; stop it first") from None
        raise
    return descriptor


def get_interfaces() -> dict[str, dict[str, str]]:
    """Return the output of `ip link show`, by interface name."""
    return {interface["ifname"]: interface for interface in run_query("ip", "link show")}


def find_routes(network: Network, name: str) -> list[Route]:
    """Return the route to each neighbour of node `name`. Raise UserError if an address is unusable."""
    number, interfaces = network.get_node_by_name(name).id, get_interfaces()
    routes: dict[str, Route] = {}
    for neighbour in network.neighbours[number]:
        neighbour_name = network.names[neighbour]
        key, host = f"nodes.{neighbour_name}.address", network.nodes[neighbour_name].address
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise network.build_config_error(
                key, f"'{host}' has no IPv4 address; the shaper needs one"
            ) from None
        try:
            # The SSH port is exempt from any rules that a previous shaper left.
            (entry,) = run_query("ip", f"route get {address} ipproto {_TCP} dport {SSH_PORT}")
        except IprouteError:
            raise network.build_config_error(
                key, f"this host has no route to {address}; bring its network up"
            ) from None
        if entry.get("type") == "local" or IPv4Address(address).is_loopback:
            raise network.build_config_error(
                key,
                f"{address} is this host, and a shaper shapes traffic to other hosts; give each node its "
                "host's address, or use 'dtnd run' on one machine",
            )
        if address in routes:
            other_name = network.names[routes[address].pair[1]]
            raise network.build_config_error(
                key, f"'{other_name}' has {address} too; each neighbour needs its own"
            )
        mtu = int(interfaces[entry["dev"]]["mtu"])
        routes[address] = Route((number, neighbour), address, entry["dev"], entry["prefsrc"], mtu)
    return list(routes.values())


def _read_rp_filter(device: str) -> int:
    return int(Path("/proc/sys/net/ipv4/conf", device, "rp_filter").read_text())


def _set_rp_filters(modes: dict[str, int]) -> None:
    """Set the reverse-path filter of each device in `modes` that still exists."""
    for device in modes.keys() & {name for _, name in socket.if_nameindex()}:
        Rtnetlink().set_rp_filter(device, modes[device])


def _list_rule_priorities() -> list[int]:
    """Return the priority of each routing rule that a shaper has installed."""
    return [
        rule["priority"] for rule in run_query("ip", "rule show") if 0 <= rule["priority"] - KERNEL_ID < 3
    ]


class Steering:
    """Diverts traffic on `routes` to SINK from construction, with no gap after a previous shaper's rules."""

    def __init__(self, routes: list[Route], unshaped_ports: Iterable[int]) -> None:
        self.routes = routes
        self.unshaped_ports = sorted({SSH_PORT, *unshaped_ports} - {0})
        """TCP ports whose traffic is never diverted."""
        self.sink_descriptor = open_tun(SINK)
        self._bypass_descriptor: int | None = None
        self._monitor_lock = threading.Lock()
        fcntl.ioctl(self.sink_descriptor, _TUNSETPERSIST, 1)
        # SINK's alias stores the original rp_filter modes, so that they can be restored after a crash.
        entries = [
            entry.split("/") for entry in get_interfaces()[SINK].get("ifalias", "").split(":") if entry
        ]
        self._original_rp_filters = {entry[0]: int(entry[1]) for entry in entries}
        for device in {route.device for route in routes}:
            if max(_read_rp_filter("all"), _read_rp_filter(device)) == _RP_FILTER_STRICT:
                self._original_rp_filters.setdefault(device, _read_rp_filter(device))
        alias = ":" + ":".join(f"{device}/{mode}" for device, mode in self._original_rp_filters.items())
        mtu = max([1500, *(route.mtu for route in routes)])
        run_batch("ip", [f"link set {SINK} alias {alias} txqueuelen {_SINK_QUEUE_PACKETS} mtu {mtu}"])
        # Strict filtering would drop a neighbour's packets, because their reverse path is SINK.
        _set_rp_filters(dict.fromkeys(self._original_rp_filters, _RP_FILTER_LOOSE))
        run_batch("tc", [f"qdisc replace dev {SINK} root noqueue"])
        run_batch(
            "ip", [f"link set {SINK} up", *self._build_route_commands(SINK, 2), *self._build_rule_commands()]
        )
        sink_routes = run_query("ip", f"route show dev {SINK} table all")
        stale = {entry["dst"] for entry in sink_routes if "prefsrc" in entry} - {r.address for r in routes}
        run_batch("ip", [f"route del {address} table {KERNEL_ID}" for address in stale])

    def _build_route_commands(self, device: str, metric: int) -> list[str]:
        """Return the `ip` commands that route every neighbour through `device` in table KERNEL_ID."""
        return [
            f"route replace {route.address} dev {device} src {route.source} mtu {route.mtu} metric {metric} "
            f"table {KERNEL_ID}"
            for route in self.routes
        ]

    def _build_rule_commands(self) -> list[str]:
        """Return the `ip` commands that replace the port exemptions and add any other missing rule."""
        priorities = _list_rule_priorities()
        commands = [f"rule del priority {KERNEL_ID}"] * priorities.count(KERNEL_ID)
        if KERNEL_ID + 2 not in priorities:
            commands.append(f"rule add priority {KERNEL_ID + 2} nop")
        commands += [
            f"rule add priority {KERNEL_ID} ipproto {_TCP} {field} {port} goto {KERNEL_ID + 2}"
            for port in self.unshaped_ports
            for field in ("sport", "dport")
        ]
        if KERNEL_ID + 1 not in priorities:
            commands.append(
                f"rule add priority {KERNEL_ID + 1} lookup {KERNEL_ID} suppress_ifgroup {KERNEL_ID}"
            )
        return commands

    def bypass_sink(self) -> None:
        """Let the traffic take its normal route until this process exits."""
        self._bypass_descriptor = open_tun(BYPASS)
        run_batch("ip", [f"link set {BYPASS} group {KERNEL_ID} up", *self._build_route_commands(BYPASS, 1)])

    def _restore_routing(self) -> None:
        """Reinstall the rules or the routes if any are missing."""
        rule_count, entries = len(_list_rule_priorities()), run_query("ip", "-4 route show table all")
        commands = self._build_route_commands(SINK, 2)
        commands += [] if self._bypass_descriptor is None else self._build_route_commands(BYPASS, 1)
        if rule_count < 2 * len(self.unshaped_ports) + 2:
            run_batch("ip", self._build_rule_commands())
        if sum(entry.get("table") == str(KERNEL_ID) for entry in entries) < len(commands):
            run_batch("ip", commands)

    def start_monitor(self) -> None:
        """Start a thread that reinstalls the rules and routes whenever they are removed.

        The kernel deletes the routes with their source address, as when Wi-Fi reconnects, and network
        managers delete rules that they did not create.
        """
        notifications = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        notifications.bind((0, _NETLINK_GROUPS))

        def monitor_routing() -> None:
            while True:
                # A buffer overflow also signals a change. The sleep coalesces a burst of changes.
                with suppress(OSError):
                    notifications.recv(1)
                    time.sleep(0.01)
                    while notifications.recv(1, socket.MSG_DONTWAIT):
                        pass
                # Adding a route fails while its source address is absent. Its return is notified too.
                with self._monitor_lock, suppress(IprouteError):
                    self._restore_routing()

        threading.Thread(target=monitor_routing, daemon=True).start()

    def remove(self) -> None:
        """Stop the monitor, and restore the host's routing and reverse-path filters."""
        self._monitor_lock.acquire()
        run_batch("ip", [f"rule del priority {priority}" for priority in _list_rule_priorities()])
        _set_rp_filters(self._original_rp_filters)
        fcntl.ioctl(self.sink_descriptor, _TUNSETPERSIST, 0)
        os.close(self.sink_descriptor)
        if self._bypass_descriptor is not None:
            os.close(self._bypass_descriptor)
