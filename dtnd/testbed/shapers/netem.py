"""Shapes with the kernel's netem qdisc. This process only updates its parameters and reads its counters.

An egress filter on each interface redirects packets for neighbours to DEVICE, an ifb, which returns them to
the interface when they are due. The interface's own qdisc is unchanged. The qdiscs on DEVICE are:

    tbf    segments GSO packets, which netem would otherwise drop and count as one packet
    htb    has a class for each neighbour, preceded by a policer
    netem  in each class, applies the loss, the rate and the delay

netem's own limit includes packets in flight, so it cannot bound the queue. The policer does: a token bucket
with the link's rate and the queue's size admits the same packets as a drop-tail queue.
"""

import hashlib
import math
import select
import socket
import struct
import time
from collections.abc import Iterable

from dtnd.link.model import MAX_DATAGRAM_BYTES, UDP_OVERHEAD, compute_queue_limit
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan, Window
from dtnd.system import socket_options
from dtnd.testbed.iproute import IprouteError, run_batch, run_query
from dtnd.testbed.shapers.delay_line import MAX_IN_FLIGHT_BYTES
from dtnd.testbed.shapers.link_statistics import LinkStatistics
from dtnd.testbed.shapers.rtnetlink import Rtnetlink
from dtnd.testbed.shapers.shaper import Shaper
from dtnd.testbed.shapers.steering import KERNEL_ID, Route, Steering, get_interfaces

DEVICE = "dtnd-netem"
EARLY_OPEN_S = 0.02
"""A closed link opens this many real seconds early, so that a late wake-up drops no packets."""
MIN_RATE = 1000.0
"""In bits per real second. The kernel's resolution is one byte per second."""

_MAX_RATE = 100e9
_MAX_QUEUE_S = 270.0
"""A policer's bucket size is a 32-bit count of 64 ns ticks."""
_ETHERNET_HEADER_BYTES = 14
_FRAMING_FACTOR = 1 + _ETHERNET_HEADER_BYTES / (MAX_DATAGRAM_BYTES + UDP_OVERHEAD)
"""A policer also counts the Ethernet header. This factor compensates for it in a full datagram."""
_MIN_PACKET_BYTES = 40
_FIRST_HANDLE = 0x10
_PROBE = struct.Struct("!dIH")
"""The send time, qdisc handle and EtherType. It is only an Ethernet header, so it takes no time to send."""
_PROBE_TYPE = 0x88B5
_PROBE_FILTER = [(0x28, 0, 0, 12), (0x15, 0, 1, _PROBE_TYPE), (0x06, 0, 0, _PROBE.size), (0x06, 0, 0, 0)]
"""Classic BPF: A = EtherType; accept if A == _PROBE_TYPE."""


class NetemUnsupportedError(Exception):
    """netem cannot shape these links on this host. The message has the reason."""


class _NetemLink:
    """The state of the netem qdisc and the policer for one neighbour."""

    def __init__(self, network: Network, route: Route, handle: int) -> None:
        self.route = route
        self.handle = handle
        self.policer_index = KERNEL_ID << 16 | handle
        self.statistics = LinkStatistics(network, route.pair)
        self.queue_limit = network.transport_settings[route.pair].queue
        self.window: Window | None = None
        """The window for which netem is configured, or None if the link is closed."""
        self.police_action = ""
        self.next_change_at = -math.inf
        self.kernel_counters = (0, 0, 0)
        """The packets offered, dropped by the policer and dropped by netem, as last read."""
        self.max_lateness_s = 0.0
        """The maximum since the counters were last read."""
        self.min_probe_delays: dict[Window, float] = {}
        """The minimum delay of the probes sent in one window: that of the last probe received."""


def remove_netem() -> None:
    """Remove the ifb device and the filters of a netem shaper, if they exist."""
    if DEVICE not in get_interfaces():
        return
    for device in {qdisc["dev"] for qdisc in run_query("tc", "qdisc show") if qdisc["kind"] == "clsact"}:
        priorities = [
            tc_filter["pref"]
            for direction in ("ingress", "egress")
            for tc_filter in run_query("tc", f"filter show dev {device} {direction}")
        ]
        if set(priorities) == {KERNEL_ID}:
            run_batch("tc", [f"qdisc del dev {device} clsact"])
        elif KERNEL_ID in priorities:
            run_batch("tc", [f"filter del dev {device} egress pref {KERNEL_ID}"])
    run_batch("ip", [f"link del {DEVICE}"])


class NetemShaper(Shaper):
    """Shapes in the kernel. The constructor raises NetemUnsupportedError if that is not possible."""

    kind = "netem"

    def __init__(self, network: Network, start: float, steering: Steering) -> None:
        super().__init__(network, start)
        self._links = {
            handle: _NetemLink(network, route, handle)
            for handle, route in enumerate(steering.routes, _FIRST_HANDLE)
        }
        self.link_statistics = [link.statistics for link in self._links.values()]
        self._check_rates(network.actual)
        if any(network.transport_settings[route.pair].cross_traffic for route in steering.routes):
            raise NetemUnsupportedError("netem has no cross traffic")
        self._create_qdiscs(steering)
        self._ifindex = socket.if_nametoindex(DEVICE)
        self._rtnetlink = Rtnetlink()
        self._probe_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self._tap = socket_options.open_tap(DEVICE, _PROBE_FILTER)
        self.poller.register(self._tap, select.EPOLLIN)
        drops = self._rtnetlink.read_qdisc_drops(self._ifindex)
        for link in self._links.values():
            link.kernel_counters = (*self._rtnetlink.read_policer(link.policer_index), drops[link.handle])
        # From minus infinity, so that the probes of a previous shaper that are still in flight are used.
        self.apply_plan_update(network.actual, -math.inf)
        steering.bypass_sink()

    def _check_rates(self, plan: Plan) -> None:
        """Raise NetemUnsupportedError if a window of a shaped link in `plan` is slower than MIN_RATE."""
        windows = (window for link in self._links.values() for window in plan[link.route.pair].windows)
        if any(window.rate * self.speed < MIN_RATE for window in windows):
            raise NetemUnsupportedError(f"netem is too coarse below {MIN_RATE:g} bit/s")

    def apply_plan_update(self, plan: Plan, now: float) -> None:
        """Reconfigure every link, or raise NetemUnsupportedError and change nothing."""
        self._check_rates(plan)
        self._updated_at = self.to_unix_time(now)
        for link in self._links.values():
            link.statistics.set_timeline(plan[link.route.pair])
            self._configure_link(link, time.time())

    def _create_qdiscs(self, steering: Steering) -> None:
        """Create DEVICE with its qdiscs, and the filters that redirect to it. Every link starts closed."""
        devices, interfaces = sorted({route.device for route in steering.routes}), get_interfaces()
        if unsupported := [device for device in devices if interfaces[device]["link_type"] != "ether"]:
            raise NetemUnsupportedError(f"{unsupported[0]} is not an Ethernet or Wi-Fi interface")
        frame_bytes = max([1500, *(route.mtu for route in steering.routes)]) + 2 * _ETHERNET_HEADER_BYTES
        max_rate = f"rate {_MAX_RATE:.0f}bit"
        commands = [
            f"qdisc add dev {DEVICE} root handle 1: tbf {max_rate} burst {frame_bytes} limit {frame_bytes}",
            f"qdisc add dev {DEVICE} parent 1:1 handle 2: htb",
        ]
        for device in devices:
            commands.append(f"qdisc replace dev {device} clsact")
            commands += [
                f"filter add dev {device} egress pref {KERNEL_ID} protocol ip u32 match ip protocol 6 0xff "
                f"match ip {field} {port} 0xffff classid 1:1"
                for port in steering.unshaped_ports
                for field in ("sport", "dport")
            ]
        for link in self._links.values():
            match = f"pref {KERNEL_ID} protocol ip u32 match ip dst {link.route.address}/32"
            commands += [
                f"class add dev {DEVICE} parent 2: classid 2:{link.handle:x} htb {max_rate} "
                f"burst 16m cburst 16m quantum {frame_bytes}",
                f"qdisc add dev {DEVICE} parent 2:{link.handle:x} handle {link.handle:x}: netem loss 100%",
                f"filter add dev {DEVICE} parent 2: {match} classid 2:{link.handle:x} "
                f"action {self._format_police_action(link, Window(0, 0))}",
                f"filter add dev {link.route.device} egress {match} "
                f"action mirred egress redirect dev {DEVICE}",
            ]
        # An identical configuration that a killed shaper left is reused, which preserves packets in flight.
        configuration = repr((commands, [interfaces[device]["ifindex"] for device in devices]))
        fingerprint = hashlib.sha256(configuration.encode()).hexdigest()
        if interfaces.get(DEVICE, {}).get("ifalias") == fingerprint:
            return
        remove_netem()
        try:
            run_batch("ip", [f"link add {DEVICE} type ifb", f"link set {DEVICE} up"])
            run_batch("tc", [f"qdisc add dev {DEVICE} root netem", f"qdisc del dev {DEVICE} root", *commands])
        except IprouteError as error:
            raise NetemUnsupportedError(f"this kernel lacks netem or a related module ({error})") from None
        run_batch("ip", [f"link set {DEVICE} alias {fingerprint}"])

    def _compute_bottleneck(self, link: _NetemLink, window: Window) -> tuple[float, float]:
        """Return the rate in bits per real second and the queue size in bytes, within the kernel's limits."""
        rate = min(window.rate * self.speed, _MAX_RATE)
        queue_limit = link.queue_limit if rate < _MAX_RATE else None
        queue_size = max(link.route.mtu, compute_queue_limit(window, self.speed, queue_limit))
        return rate, min(queue_size, rate / 8 * _MAX_QUEUE_S, 2**31)

    def _format_police_action(self, link: _NetemLink, window: Window) -> str:
        """Return the `tc` action that bounds the queue of `link` during `window`."""
        rate, queue_size = self._compute_bottleneck(link, window)
        return (
            f"police rate {rate * _FRAMING_FACTOR:.0f}bit "
            f"burst {queue_size * _FRAMING_FACTOR + _ETHERNET_HEADER_BYTES:.0f} mtu 65535 "
            f"conform-exceed drop/ok index {link.policer_index}"
        )

    def _configure_link(self, link: _NetemLink, unix_time: float) -> None:
        """Configure netem and the policer as the plan has `link` at `unix_time`; schedule the next change."""
        now, early = self.to_scenario_time(unix_time), EARLY_OPEN_S * self.speed
        next_window = link.statistics.timeline.get_next_window(now)
        window = next_window if next_window and next_window.start - early <= now else None
        if link.next_change_at > -math.inf:
            link.max_lateness_s = max(
                link.max_lateness_s, unix_time - link.next_change_at - (0 if link.window else EARLY_OPEN_S)
            )
        self._update_statistics(link, self._rtnetlink.read_qdisc_drops(self._ifindex))
        parameters = next_window or Window(0, 0)
        rate, queue_size = self._compute_bottleneck(link, parameters)
        max_bytes = min(queue_size + rate / 8 * parameters.delay / self.speed, MAX_IN_FLIGHT_BYTES)
        self._rtnetlink.change_netem(
            self._ifindex,
            link.handle,
            delay=parameters.delay / self.speed,
            rate=rate,
            loss=window.loss if window else 1.0,
            limit=int(max(max_bytes / _MIN_PACKET_BYTES, MAX_IN_FLIGHT_BYTES / link.route.mtu)),
            overhead=-_ETHERNET_HEADER_BYTES,
        )
        # Starting tc is slow, so a closed link gets the next window's policer in advance.
        if next_window and (action := self._format_police_action(link, next_window)) != link.police_action:
            run_batch("tc", [f"actions replace action {action}"])
            link.police_action = action
        link.window = window
        link.next_change_at = self.to_unix_time(
            window.end if window else next_window.start - early if next_window else math.inf
        )
        self._send_probe(link)

    def _update_statistics(self, link: _NetemLink, netem_drops: dict[int, int]) -> None:
        """Attribute the packets that the kernel has counted since the last call to `link.window`."""
        counters = (*self._rtnetlink.read_policer(link.policer_index), netem_drops[link.handle])
        offered, policed, lost = (
            (new - old) % 2**32 for new, old in zip(counters, link.kernel_counters, strict=True)
        )
        link.kernel_counters = counters
        window, drop_counts = link.window, link.statistics.drop_counts
        drop_counts["queue" if window else "closed"] += policed
        drop_counts["closed" if window is None else "loss" if window.loss else "overrun"] += lost
        now = self.to_scenario_time(time.time())
        if window and offered > policed + lost:
            link.statistics.record_forwarded(offered - policed - lost, link.max_lateness_s, window.delay, now)
        elif window is None and offered:
            # If the window opened late, netem dropped packets that it should have forwarded.
            link.statistics.record_forwarded(0, link.max_lateness_s, 0.0, now)
        link.max_lateness_s = 0.0

    def _send_probe(self, link: _NetemLink) -> None:
        """Send a delay probe through an open link's netem. DEVICE discards it after the tap has copied it."""
        if link.window is None:
            return
        drop_count = (
            self._rtnetlink.read_qdisc_drops(self._ifindex)[link.handle] if link.window.loss else None
        )
        # htb uses a packet's priority as its class id.
        self._probe_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, 2 << 16 | link.handle)
        try:
            probe = _PROBE.pack(time.time(), link.handle, _PROBE_TYPE)
            self._probe_socket.sendto(probe, (DEVICE, _PROBE_TYPE))
        except OSError:
            return
        # A probe that netem dropped must not count as a lost packet.
        if (
            drop_count is not None
            and self._rtnetlink.read_qdisc_drops(self._ifindex)[link.handle] != drop_count
        ):
            offered, policed, lost = link.kernel_counters
            link.kernel_counters = offered, policed, lost + 1

    def _read_probes(self) -> None:
        """Record the delay and lateness of the probes that have left netem."""
        for received_at, probe, _, _ in socket_options.read_timestamped(self._tap):
            sent_at, handle, _ = _PROBE.unpack(probe)
            link = self._links[handle]
            window = link.statistics.timeline.get_next_window(self.to_scenario_time(sent_at))
            # A probe from before the last plan update had the previous plan's delay.
            if window is None or sent_at < max(
                self._updated_at, self.to_unix_time(window.start) - EARLY_OPEN_S
            ):
                continue
            # A probe has a queueing delay that netem does not report. So the fastest probe gives the link's
            # delay, and lateness is the excess over that delay plus a full queue's.
            rate, queue_size = self._compute_bottleneck(link, window)
            elapsed_s = received_at - sent_at
            link.max_lateness_s = max(
                link.max_lateness_s, elapsed_s - window.delay / self.speed - queue_size * 8 / rate
            )
            min_delay = min(link.min_probe_delays.get(window, math.inf), elapsed_s * self.speed)
            link.min_probe_delays = {window: min_delay}
            link.statistics.record_delay(1, window.delay, min_delay)

    def process_events(self, readable: Iterable[int], polled_at: float) -> float:
        for link in self._links.values():
            if link.next_change_at <= (now := time.time()):
                self._configure_link(link, now)
        for _ in readable:
            self._read_probes()
        return min((link.next_change_at for link in self._links.values()), default=math.inf)

    def read_kernel_counters(self) -> None:
        drops = self._rtnetlink.read_qdisc_drops(self._ifindex)
        for link in self._links.values():
            self._update_statistics(link, drops)
            self._send_probe(link)
