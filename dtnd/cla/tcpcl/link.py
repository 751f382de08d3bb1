"""TCPCLv4 sessions with one neighbour. A node sends on the connection that it opens and receives on any."""

import math
import socket
from contextlib import suppress
from typing import Self

from dtnd.agent.bundle import Transfer
from dtnd.cla.base import Link
from dtnd.cla.capture import create_socket
from dtnd.cla.deferred_transfers import DeferredTransfers
from dtnd.cla.tcpcl import tcp_options
from dtnd.cla.tcpcl.certificates import create_tls_context, read_certificate
from dtnd.cla.tcpcl.connection import Connection
from dtnd.link.tcpcl.session import SessionConfig
from dtnd.processing.reception import ALL_INDICES_END
from dtnd.scenario.plan import Window
from dtnd.system.log import log, should_log
from dtnd.wire import bundle, tcpcl
from dtnd.wire.ids import RangeSet

MAX_INCOMING_CONNECTIONS = 4
"""Per neighbour, in each of two states: negotiating and established."""
_BLOCK_DURATION_S = 0.05
"""A block holds what the kernel sends in this time: no bundle is usable before its block is complete."""
_MIN_BLOCK_BYTES = 4096
_MAX_BYTES_PER_POLL = 4 << 20
_MAX_TRANSFERS_PER_POLL = 256
_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 0.1, 10.0


class TcpclLink(Link):
    """Opens and retries the outgoing connection to one neighbour, and tracks its incoming ones."""

    def setup(self) -> None:
        context, peer, pairs = self.context, self.peer, [(self.peer.local_number, self.peer.number)]
        context.network.check_tcp_links(pairs)
        tcp_options.check_algorithms(context.network, pairs)
        self.algorithm = peer.settings.tcp_algorithm or ""
        self._max_block_bytes = self.forwarder.neighbour.max_block_bytes
        self.certificate = read_certificate(context.key_directory, peer.name) if peer.key else None
        trusted = [self.certificate] if self.certificate else []
        self._tls = (
            create_tls_context(context.key_directory, context.name, trusted, is_active=True)
            if trusted
            else None
        )
        self.apply_plan_update(context.clock.get_time())
        self.connections: list[Connection] = []
        self._outgoing: Connection | None = None
        self._deferred = DeferredTransfers(self.forwarder, peer.name)
        self._failure_count = self._session_count = self._max_unsent_bytes = 0
        self._retry_at = self._resume_at = self._connecting_since = math.inf

    def apply_plan_update(self, now: float) -> None:
        """Derive the timeouts of future sessions from the link's longest planned round trip."""
        if self.peer.window:
            self.set_contact(self.peer.window, now)  # A connection attempt may wait for a return contact.
        timelines = self.peer.outbound, self.peer.inbound
        self._round_trip = sum(max((w.delay for w in timeline.windows), default=0) for timeline in timelines)
        self.session_config = SessionConfig(
            f"ipn:{self.peer.local_number}.0",
            self.context.max_block_bytes,
            keepalive_interval=round(min(600, max(30, self._round_trip))),
            # A handshake with TLS takes four round trips. The kernel's own timeouts still apply.
            idle_timeout=60 + 10 * self._round_trip,
            should_offer_blocks=not self.peer.is_third_party,
            tls=self._tls,
            is_tls_required=self._tls is not None,
        )

    # Connections

    def authenticate_peer(self, node_id: str, certificate: bytes | None) -> Self | str:
        """Return this link if a session's node ID and certificate are the neighbour's, else the reason."""
        # A third-party node may send no node ID, or a `dtn:` one. Then its address identifies it.
        if node_id != f"ipn:{self.peer.number}.0" and node_id.startswith("ipn:"):
            return f"its node ID is {node_id[:60]!r}, expected ipn:{self.peer.number}.0"
        if self.certificate and certificate != self.certificate:
            return f"it did not present the certificate in {self.peer.name}.crt"
        return self

    def add_incoming_connection(self, connection: Connection, neighbour_count: int) -> None:
        """Track an accepted connection from an address that `neighbour_count` neighbours share."""
        self._limit_incoming_connections(False, MAX_INCOMING_CONNECTIONS * neighbour_count)
        self.connections.append(connection)

    def _limit_incoming_connections(self, is_established: bool, max_count: int) -> None:
        """At `max_count` in that state, close the oldest: a node that lost power never closes its own."""
        incoming = [
            connection
            for connection in self.connections
            if connection is not self._outgoing and bool(connection.session.peer_init) == is_established
        ]
        if len(incoming) >= max_count:
            incoming[0].close(self.context.clock.get_time())

    def on_session_established(self, connection: Connection) -> None:
        now = self.context.clock.get_time()
        self.receiver.record_activity(now)
        if connection is self._outgoing:
            algorithm = tcp_options.get_algorithm(connection.socket)
            log.info("TCP session with %s, congestion control %s", self.peer.name, algorithm)
            self._session_count += 1
            self._max_unsent_bytes, self._connecting_since = 0, math.inf
        else:
            self._limit_incoming_connections(True, MAX_INCOMING_CONNECTIONS)
            if self._outgoing is None and self.peer.window:
                self._retry_at = min(self._retry_at, now + _MIN_RETRY_DELAY_S)
        self.connections.append(connection)

    def _open_connection(self, now: float) -> None:
        tcp, self._retry_at = None, math.inf
        try:
            tcp = create_socket(socket.SOCK_STREAM)
            tcp.setblocking(False)
            tcp_options.set_algorithm(tcp, self.algorithm)
            tcp.bind((self.context.host, 0))
            with suppress(BlockingIOError):
                tcp.connect((self.peer.host, self.peer.config.tcp_port))
        except OSError as error:
            if tcp:
                tcp.close()
            self._schedule_retry(error.strerror, now)
            return
        self._outgoing = Connection(
            self.context, tcp, self.session_config, True, self, self.authenticate_peer
        )
        self.connections.append(self._outgoing)

    def _schedule_retry(self, error: str | None, now: float) -> None:
        """Count a failed connection, log `error`, and set the next attempt with exponential backoff."""
        peer, self._failure_count = self.peer, self._failure_count + 1
        if error and should_log(self._failure_count):
            address = f"{peer.host}:{peer.config.tcp_port}"
            log.warning(
                "no TCP session with %s at %s (attempt %d): %s",
                peer.name,
                address,
                self._failure_count,
                error,
            )
        delay = _MIN_RETRY_DELAY_S * 2 ** min(self._failure_count - 1, 10)
        self._retry_at = now + min(_MAX_RETRY_DELAY_S, delay)
        self._connecting_since = min(self._connecting_since, now)

    def on_connection_closed(self, connection: Connection, error: str | None, now: float) -> None:
        """If it was the outgoing connection, requeue its unacknowledged transfers and reconnect."""
        self.connections.remove(connection)
        if not self.context.scheduler.is_running:
            return
        if connection is not self._outgoing:
            if error and connection.session.error and not connection.session.peer_init:
                reason = "forged" if self.certificate else "malformed"
                self.peer.record_rejection(reason, f"a connection: {error}")
            return
        self._outgoing = None
        for transfer, _ in connection.session.outstanding_transfers.values():
            self.forwarder.on_transfer_failed(transfer, False, now)
        self._deferred.requeue_all(now)
        if connection.session.peer_init and now - connection.opened_at > _MAX_RETRY_DELAY_S:
            self._failure_count = 0
        if self.peer.window:
            self._schedule_retry(error, now)

    def set_contact(self, window: Window | None, now: float) -> None:
        if window is None:
            self.close_connections(now)
            self._retry_at = self._connecting_since = math.inf
            return
        self.peer.pacer.set_rate(window, window.rate)
        if self._outgoing is None:
            # The first attempt waits for the return link, or the kernel would have backed off by then.
            is_planned = not self.context.network.scenario.opportunistic
            inbound = self.peer.inbound.get_next_window(now + window.delay) if is_planned else None
            self._failure_count = 0
            self._retry_at = self._connecting_since = (
                max(now, inbound.start - window.delay) if inbound else now
            )

    def close_connections(self, now: float) -> None:
        for connection in list(self.connections):
            connection.close(now)

    # Timers

    @property
    def _connect_deadline(self) -> float:
        """A new attempt keeps the kernel's SYN backoff from missing a contact that opens late."""
        if self._outgoing is None or self._outgoing.is_connected:
            return math.inf
        return self._outgoing.opened_at + 4 * self._round_trip + min(30, 4 * (1 + self._failure_count))

    @property
    def _session_establishment_deadline(self) -> float:
        """When the lack of a session is reported to the router. Infinite if not connecting."""
        return self._connecting_since + 10 + 8 * self._round_trip

    @property
    def deadline(self) -> float:
        sessions = [connection.session.deadline for connection in self.connections]
        return min(
            self._retry_at,
            self._resume_at,
            self._connect_deadline,
            self._session_establishment_deadline,
            *sessions,
        )

    def send_pending_data(self, now: float) -> None:
        self._resume_at = math.inf
        if self._outgoing and now >= self._connect_deadline:
            self._outgoing.close(now, "the connection attempt timed out")
        if now >= self._retry_at:
            self._open_connection(now)
        if now >= self._session_establishment_deadline:
            # Report an empty transfer as timed out, so that the router can choose another neighbour.
            empty = Transfer(self.forwarder.neighbour, True, 0, None, self._connecting_since)
            empty.is_open, self._connecting_since = False, now
            self.forwarder.on_transfer_failed(empty, True, now)
        for connection in list(self.connections):
            connection.session.handle_timer(now)
            connection.flush(now)
        if self._outgoing and self._outgoing.can_send and self.forwarder.may_have_block:
            self._send_blocks(self._outgoing, now)

    # Transfers

    def _update_block_size(self, connection: Connection) -> None:
        """Keep the kernel's queue short: a bundle there cannot be overtaken, expire or be rerouted."""
        size = max(
            _MIN_BLOCK_BYTES, tcp_options.estimate_sendable_bytes(connection.socket, _BLOCK_DURATION_S)
        )
        self.forwarder.neighbour.max_block_bytes = (
            min(size, self._max_block_bytes) * connection.session.has_block_extension
        )
        if (limit := 1 << min(22, (2 * size).bit_length())) != self._max_unsent_bytes:
            self._max_unsent_bytes = limit
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, limit)

    def _send_blocks(self, connection: Connection, now: float) -> None:
        """Send blocks on `connection` up to the limits of one poll.

        Defer any that exceeds the Transfer MRU.
        """
        assert connection.session.peer_init
        self._update_block_size(connection)
        transfer_mru, sent_bytes = connection.session.peer_init.transfer_mru, 0
        for _ in range(_MAX_TRANSFERS_PER_POLL):
            if not (
                connection.can_send and (block := self.forwarder.get_next_block(now, lambda *_: transfer_mru))
            ):
                return
            transfer, data = block
            if not (connection.session.has_block_extension or self.peer.is_third_party):
                # The scenario declares it as dtnd, but it did not negotiate blocks: omit the trailer.
                data = data[: bundle.decode(data).end]
            if len(data) > transfer_mru:
                self._deferred.add(
                    transfer, f"its {len(data)} bytes exceed the Transfer MRU of {transfer_mru}"
                )
                continue
            connection.session.send(transfer, data)
            connection.flush(now)
            if (sent_bytes := sent_bytes + len(data)) >= _MAX_BYTES_PER_POLL:
                break
        self._resume_at = now

    def on_transfer_refused(self, transfer: Transfer, reason: int, now: float) -> None:
        """Translate the XFER_REFUSE code `reason` (RFC 9174, section 5.2.4) into the transfer's outcome."""
        if reason == tcpcl.COMPLETED:
            self.forwarder.on_transfer_acknowledged(transfer, None, now)
        elif reason in (tcpcl.RETRANSMIT, tcpcl.SESSION_TERMINATING):
            self.forwarder.on_transfer_failed(transfer, False, now)
        elif reason in (tcpcl.NOT_ACCEPTABLE, tcpcl.EXTENSION_FAILURE):
            self._deferred.add(transfer, "the neighbour refuses it as not acceptable; see that node's log")
        else:
            self.forwarder.on_transfer_acknowledged(transfer, RangeSet([0, ALL_INDICES_END]), now)

    def cancel_transfer(self, transfer: Transfer) -> None:
        """A TCPCL sender cannot cancel a transfer, so one that has begun runs to its end."""
        self._deferred.discard(transfer)

    def get_gauges(self) -> dict[str, float]:
        outgoing = self._outgoing
        gauges: dict[str, float] = {
            "tcp_established": int(bool(outgoing and outgoing.session.peer_init)),
            "tcp_sessions": self._session_count,
            "transfers_kept_back": len(self._deferred),
        }
        if outgoing and outgoing.is_connected:
            with suppress(OSError):
                gauges[f"tcp_uses_{tcp_options.get_algorithm(outgoing.socket)}"] = 1
                gauges |= tcp_options.read_tcp_info(outgoing.socket)
        return gauges
