"""The model of one direction of a shaped link, which the simulator, relay, TUN shaper and netem all follow.

A packet that is offered during a contact waits in a FIFO queue, is serialised at the contact's rate, and
arrives one delay later, even if the contact has ended by then. Sizes are IP packet sizes in bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dtnd.scenario.plan import Timeline, Window

UDP_OVERHEAD = 28
"""The IPv4 and UDP headers."""
MAX_DATAGRAM_BYTES = 1400
"""The largest UDP payload that a node sends. It fits the MTU of common tunnels."""
_SEGMENT_OVERHEAD = 16
"""The header of a typical LTP data segment."""
BUNDLE_OVERHEAD = 80
"""The blocks of a typical bundle, excluding the payload."""
_UDP_FRAGMENT_BYTES = 1080
"""The typical payload of a fragment that fills one datagram of a `udp` link."""
_UDP_BUNDLE_OVERHEAD = 220
"""The overhead of such a datagram: IP and UDP headers, the bundle's blocks and the trailer."""

WIRE_FACTOR = (MAX_DATAGRAM_BYTES + UDP_OVERHEAD) / (MAX_DATAGRAM_BYTES - _SEGMENT_OVERHEAD)
"""Bytes on the wire per byte of an LTP block."""


def compute_block_wire_bytes(payload_bytes: int, bundle_count: int) -> float:
    """Return the bytes on the wire, headers included, of a block with `payload_bytes` in total."""
    return (payload_bytes + bundle_count * BUNDLE_OVERHEAD) * WIRE_FACTOR


def compute_udp_wire_bytes(payload_bytes: int) -> float:
    """Return the bytes on the wire of one bundle on a `udp` link, where each packet is a separate bundle."""
    is_fragmented = payload_bytes + _UDP_BUNDLE_OVERHEAD > MAX_DATAGRAM_BYTES + UDP_OVERHEAD
    packet_count = math.ceil(payload_bytes / _UDP_FRAGMENT_BYTES) if is_fragmented else 1
    return payload_bytes + packet_count * _UDP_BUNDLE_OVERHEAD


def compute_remaining_volume(window: Window, time: float) -> float:
    """Return the bundle bytes that can be sent between `time` and the end of `window`."""
    return (window.end - time) * window.rate / 8 / WIRE_FACTOR


def compute_queue_limit(window: Window, speed: float, configured_bytes: int | None) -> float:
    """Return the queue limit: `configured_bytes`, else 0.1 real seconds of data and at least 64 packets."""
    if configured_bytes is not None:
        return configured_bytes
    return max(64 * 1500, window.rate * speed / 8 * 0.1)


@dataclass(slots=True)
class Bottleneck:
    """A FIFO queue and its transmitter. Times are scenario seconds.

    It holds no plan: each call passes the current contact, so a plan update applies from the next packet.
    """

    idle_time: float = -math.inf
    """The time at which the queue becomes empty."""

    def get_backlog_bytes(self, window: Window, time: float) -> float:
        """Return the bytes that are queued at `time`."""
        return (
            (self.idle_time - time) * window.rate / 8
            if self.idle_time > time and window.rate < math.inf
            else 0
        )

    def send(self, window: Window, time: float, size: float) -> float:
        """Enqueue `size` bytes at `time` in the contact `window`, and return the last byte's arrival time."""
        self.idle_time = max(time, self.idle_time) + size * 8 / window.rate
        return self.idle_time + window.delay


MAX_AGGREGATE_BYTES = 1 << 20
"""The size limit of a block that aggregates bundles. A larger bundle has a block of its own."""


def iter_link_changes(timeline: Timeline, start: float) -> Iterator[tuple[float, Window | None]]:
    """Yield `(time, window)` for each link state change from `start` on. `window` is None for link down.

    A window that is open at `start` is yielded at `start`. Adjacent windows have no None between them.
    """
    end = math.inf
    for window in timeline.iter_windows_after(start):
        if end < window.start:
            yield end, None
        yield max(start, window.start), window
        end = window.end
    if end < math.inf:
        yield end, None


def is_oversize(size: int, window: Window) -> bool:
    """Return whether a block of `size` bytes might never complete if each contact restarted it."""
    return size > min(
        MAX_AGGREGATE_BYTES + (MAX_AGGREGATE_BYTES >> 3), compute_remaining_volume(window, window.start)
    )
