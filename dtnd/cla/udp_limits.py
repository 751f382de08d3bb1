"""Limits on the size and the rate of a `udp` link's datagrams (RFC 7122, section 3.2)."""

import math
import socket
from typing import NamedTuple

from dtnd.link.model import MAX_DATAGRAM_BYTES, UDP_OVERHEAD, compute_queue_limit
from dtnd.scenario.plan import Window

MAX_DATAGRAM_RATE = 2500
"""Datagrams per real second. Receive cost is per datagram, and a full socket buffer drops the excess."""
_IP_MTU = 14
_MAX_UDP_PAYLOAD_BYTES = 65_507
_MIN_IP_DATAGRAM_BYTES = 576
"""The datagram size that every IPv4 host must accept (RFC 791)."""
_REASSEMBLY_TIMEOUT_S = 10.0
"""In real seconds. Linux discards an incomplete datagram after 30 s, and RFC 791 suggests 15 s."""
_MAX_QUEUE_FRACTION = 0.7
"""The queue fraction that one datagram may use. Its fragments arrive in a burst, and the pacer may
already have filled a quarter of the queue."""


class DatagramLimit(NamedTuple):
    """A maximum datagram size, and a description of the constraint that sets it."""

    max_bytes: int
    cause: str


def count_packets(datagram_bytes: int) -> int:
    """Return the number of IP packets that carry a datagram of `datagram_bytes`."""
    return math.ceil(datagram_bytes / MAX_DATAGRAM_BYTES)


def compute_transmission_time(datagram_bytes: int, rate: float) -> float:
    """Return the seconds needed to send a datagram, including packet headers, at `rate` bit/s."""
    return (datagram_bytes + count_packets(datagram_bytes) * UDP_OVERHEAD) * 8 / rate


def compute_datagram_limit(window: Window, speed: float, queue_setting: int | None) -> DatagramLimit:
    """Return the size above which a datagram cannot cross `window`, even with IP fragmentation."""
    bytes_per_second = MAX_DATAGRAM_BYTES / compute_transmission_time(MAX_DATAGRAM_BYTES, window.rate)
    reassembly_bytes = max(MAX_DATAGRAM_BYTES, bytes_per_second * speed * _REASSEMBLY_TIMEOUT_S)
    burst_bytes = max(
        _MIN_IP_DATAGRAM_BYTES, compute_queue_limit(window, speed, queue_setting) * _MAX_QUEUE_FRACTION
    )
    max_bytes, cause = min(
        (_MAX_UDP_PAYLOAD_BYTES, "the largest UDP datagram"),
        (reassembly_bytes, "the IP reassembly timeout at the link's rate"),
        (burst_bytes, "the link's queue"),
        (bytes_per_second * (window.end - window.start), "the contact's duration"),
    )
    return DatagramLimit(int(max_bytes), cause)


def choose_packet_bytes(real_rate: float, address: tuple[str, int]) -> int:
    """Return a datagram size that needs no IP fragmentation on the path to `address`.

    It exceeds MAX_DATAGRAM_BYTES only if `real_rate` (bits per real second) requires that at
    MAX_DATAGRAM_RATE, and the path MTU allows it.
    """
    required_bytes = math.ceil(real_rate / 8 / MAX_DATAGRAM_RATE)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            path_bytes = probe.getsockopt(socket.IPPROTO_IP, _IP_MTU) - UDP_OVERHEAD
    except OSError:
        return MAX_DATAGRAM_BYTES
    return min(max(MAX_DATAGRAM_BYTES, required_bytes), path_bytes)
