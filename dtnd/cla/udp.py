"""The UDP convergence layer adapter (RFC 7122): one bundle per datagram, paced, and removed once sent."""

import math

from dtnd.agent.bundle import Transfer
from dtnd.agent.reassembly import MAX_INCOMPLETE_FRAGMENTS
from dtnd.cla.base import ConvergenceLayerAdapter, Link
from dtnd.cla.deferred_transfers import DeferredTransfers
from dtnd.cla.udp_limits import (
    MAX_DATAGRAM_RATE,
    DatagramLimit,
    choose_packet_bytes,
    compute_datagram_limit,
    compute_transmission_time,
    count_packets,
)
from dtnd.link.authentication import DatagramRejectedError
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.peer import compute_guard_time
from dtnd.processing.fragmentation import get_implementation
from dtnd.scenario.plan import Window
from dtnd.system.socket_options import read_drop_count
from dtnd.wire.control import AUTHENTICATION_BYTES

DEFAULT_RATE = 10e6
"""In real bit/s, where the plan gives no rate. A sender gets no feedback if it overloads the path."""
_CATCH_UP_S = 0.01
_NOTE_GROWTH_BYTES = 32
"""Left unused in a fragment's datagram, so that later hops need not fragment it again."""
_KEEPALIVE = bytes(4)
_MAX_DATAGRAMS_PER_POLL = 128
_FULL_SOCKET_RETRY_S, _SEND_ERROR_RETRY_S = 0.002, 1.0
_END_GUARD_S = 0.03
"""Each datagram's transmission ends this long before the contact does, to allow for queueing."""


class UdpLink(Link):
    """Sends and receives one bundle per datagram. A transfer is acknowledged when its datagram is sent."""

    deadline = math.inf

    def setup(self) -> None:
        peer, port = self.peer, self.context.open_port("udp_port")
        port.receivers.add_peer(peer, peer.config.udp_port, self)
        self._socket, self._address = port.socket, (peer.host, peer.config.udp_port)
        self._deferred = DeferredTransfers(self.forwarder, peer.name)
        self._authenticator, self._tag_bytes = (
            peer.create_authenticator("udp"),
            AUTHENTICATION_BYTES * bool(peer.key),
        )
        self._limit, self._packet_bytes = DatagramLimit(0, "the closed contact"), MAX_DATAGRAM_BYTES
        self._unsent: tuple[Transfer, bytes] | None = None
        self._stop_at = self._next_send_at = -math.inf

    def set_contact(self, window: Window | None, now: float) -> None:
        speed = self.context.clock.speed
        # The size limit changes with the window, also if one window directly follows another.
        self._deferred.requeue_all(now)
        if self._unsent:
            self.forwarder.on_transfer_failed(self._unsent[0], False, now)
        self._unsent, self._stop_at = None, -math.inf
        if window:
            rate = window.rate if window.rate < math.inf else DEFAULT_RATE / speed
            self.peer.pacer.set_rate(window, rate)
            self._stop_at = window.end - compute_guard_time(window, _END_GUARD_S * speed)
            usable_window = window._replace(rate=rate, end=self._stop_at)
            self._limit = compute_datagram_limit(usable_window, speed, self.peer.settings.queue)
            self._packet_bytes = choose_packet_bytes(rate * speed, self._address)

    def cancel_transfer(self, transfer: Transfer) -> None:
        self._deferred.discard(transfer)
        if self._unsent and self._unsent[0] is transfer:
            self._unsent = None

    def get_gauges(self) -> dict[str, float]:
        return {"transfers_kept_back": len(self._deferred), "socket_drops": read_drop_count(self._socket)}

    def receive_datagrams(self, datagrams: memoryview, size: int, now: float) -> None:
        for start in range(0, len(datagrams), size or 1):
            datagram = bytes(datagrams[start : start + size])
            if datagram == _KEEPALIVE:
                continue
            if self._tag_bytes:
                try:
                    self._authenticator.verify_datagram(datagram)
                except DatagramRejectedError as error:
                    self.peer.record_rejection(
                        str(error), "a datagram; only dtnd authenticates them, so others need open = true"
                    )
                    continue
                datagram = datagram[:-AUTHENTICATION_BYTES]
            self.receiver.receive_block(datagram, now, lambda _: None)

    def _get_max_bundle_bytes(self, transfer: Transfer, block_bytes: int) -> float:
        """Return the size to which the transfer's bundle should be fragmented, or infinity to leave it."""
        bundle = transfer.bundles[0]
        # The destination accepts a bounded number of fragments, so a huge payload needs larger ones.
        packet_bytes = min(
            max(self._packet_bytes, 2 * bundle.flow.total_bytes // MAX_INCOMPLETE_FRAGMENTS),
            self._limit.max_bytes,
        )
        # A third-party destination may not reassemble, so it gets fragments only as a last resort.
        can_reassemble = get_implementation(self.context.network, bundle.destination) == "dtnd"
        if block_bytes + self._tag_bytes <= (packet_bytes if can_reassemble else self._limit.max_bytes):
            return math.inf
        has_large_headers = block_bytes - bundle.size > packet_bytes / 2
        datagram_bytes = self._limit.max_bytes if has_large_headers else packet_bytes
        return datagram_bytes - self._tag_bytes - _NOTE_GROWTH_BYTES

    def _prepare_next_datagram(self, now: float) -> bool:
        """Put the next block in `_unsent`, or defer it if it is too large. Return False if there is none."""
        if (block := self.forwarder.get_next_block(now, self._get_max_bundle_bytes)) is None:
            return False
        transfer, data = block
        if (datagram_bytes := len(data) + self._tag_bytes) > self._limit.max_bytes:
            self._deferred.add(
                transfer,
                f"it cannot be fragmented, and its {datagram_bytes} bytes exceed the limit of "
                f"{self._limit.max_bytes} set by {self._limit.cause}; use ltp or TCP for this link",
            )
        else:
            datagram = bytes(data) + bytes(self._tag_bytes)
            self._unsent = (
                transfer,
                self._authenticator.sign_datagram(datagram) if self._tag_bytes else datagram,
            )
        return True

    def send_pending_data(self, now: float) -> None:
        pacer, clock = self.peer.pacer, self.context.clock
        self.deadline = math.inf
        for _ in range(_MAX_DATAGRAMS_PER_POLL):
            if (now := clock.get_time()) >= self._stop_at:
                return
            if (free_at := max(pacer.next_send_time, self._next_send_at)) > now:
                self.deadline = free_at
                return
            if not (self._unsent or self._prepare_next_datagram(now)):
                return
            if self._unsent:
                transfer, datagram = self._unsent
                # Reading or fragmenting the bundle took time.
                if (now := clock.get_time()) + compute_transmission_time(
                    len(datagram), pacer.rate
                ) > self._stop_at:
                    return  # `set_contact` returns it to the router.
                self._send_datagram(transfer, datagram, now)
        self.deadline = now

    def _send_datagram(self, transfer: Transfer, datagram: bytes, now: float) -> None:
        """Send `datagram` and report `transfer` as acknowledged, or schedule a retry."""
        clock = self.context.clock
        try:
            self._socket.sendto(datagram, self._address)
        except BlockingIOError:
            self._next_send_at = now + _FULL_SOCKET_RETRY_S * clock.speed
        except OSError:
            self.peer.counts["send_errors"] += 1
            self._next_send_at = now + _SEND_ERROR_RETRY_S * clock.speed
        else:
            self._unsent = None
            # Pace from the actual send time: after a stall, two large datagrams would overflow the queue.
            self.peer.pacer.on_datagrams_sent(len(datagram), count_packets(len(datagram)), clock.get_time())
            earliest = max(self._next_send_at, now - _CATCH_UP_S * clock.speed)
            self._next_send_at = earliest + clock.speed / MAX_DATAGRAM_RATE
            self.forwarder.on_transfer_acknowledged(transfer, None, now)


class UdpAdapter(ConvergenceLayerAdapter[UdpLink]):
    link_class = UdpLink
