"""Runs one TCPCL session on a non-blocking socket."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from dtnd.agent.bundle import Transfer
from dtnd.cla.base import AdapterContext
from dtnd.link.tcpcl.receiver import ReceivedSegment
from dtnd.link.tcpcl.session import Session, SessionConfig, State
from dtnd.processing.forwarding import Forwarder
from dtnd.processing.reception import ALL_INDICES_END, BlockReceiver
from dtnd.wire import tcpcl
from dtnd.wire.ids import RangeSet

_MAX_READS_PER_POLL = 8
_READ_BUFFER = memoryview(bytearray(1 << 20))


class ConnectionHandler(Protocol):
    """Receives the events and blocks of the connections to one neighbour."""

    forwarder: Forwarder
    receiver: BlockReceiver
    connections: list["Connection"]

    def on_session_established(self, connection: "Connection") -> None:
        """Take over `connection`, whose peer has been authenticated as this neighbour."""

    def on_connection_closed(self, connection: "Connection", error: str | None, now: float) -> None:
        """Forget `connection`. `error` is the cause, or None if both ends meant to close it."""

    def on_transfer_refused(self, transfer: Transfer, reason: int, now: float) -> None:
        """Handle an XFER_REFUSE message with the code `reason`."""


class Connection:
    """One TCP socket and its TCPCL session. It reports the session's events to a `ConnectionHandler`."""

    def __init__(
        self,
        context: AdapterContext,
        tcp: socket.socket,
        config: SessionConfig,
        is_active: bool,
        handler: ConnectionHandler,
        authenticate_peer: Callable[[str, bytes | None], ConnectionHandler | str],
    ) -> None:
        """`is_active` says that this node is opening the connection.

        `authenticate_peer(node_id, certificate)` returns the handler that replaces `handler` once the
        session is established, or the reason for rejecting the session.
        """
        self.socket, self._handler, self._authenticate_peer = tcp, handler, authenticate_peer
        self._clock, self._scheduler, self._budget = context.clock, context.scheduler, context.memory_budget
        self._loop, self.opened_at = asyncio.get_running_loop(), context.clock.get_time()
        self.is_connected, self._is_closed = not is_active, False
        self.session: Session[Transfer] = Session(config, is_active, self, self.opened_at)
        self._unsent = memoryview(b"")
        self._is_reading = self._is_writing = False
        self._write_error: str | None = None
        self.memory_bytes = 0
        """The bytes of the memory budget that its incomplete blocks use."""
        self._budget.consumers.append(self)
        tcp.setblocking(False)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._update_watchers()

    # The session's events

    def check_peer(self, node_id: str, certificate: bytes | None) -> str | None:
        """Return the reason for rejecting the peer, or move this connection to its link and return None."""
        handler = self._authenticate_peer(node_id, certificate)
        if isinstance(handler, str):
            return handler
        self._handler.connections.remove(self)
        self._handler = handler
        handler.on_session_established(self)
        return None

    def on_transfer_received(self, block: bytes, segment: ReceivedSegment, now: float) -> None:
        self._handler.receiver.receive_block(block, now, partial(self._acknowledge_transfer, segment))

    def _acknowledge_transfer(self, arrival: ReceivedSegment, declined: RangeSet) -> None:
        """Send the final XFER_ACK, or XFER_REFUSE if the session cannot express `declined` otherwise."""
        if self._is_closed:
            return
        incoming = self.session.receiver
        if ALL_INDICES_END - 1 in declined and not self._handler.receiver.is_store_unavailable:
            incoming.refuse_transfer(arrival, tcpcl.NOT_ACCEPTABLE)
        elif ALL_INDICES_END - 1 in declined or (declined and not self.session.has_block_extension):
            incoming.refuse_transfer(arrival, tcpcl.NO_RESOURCES)
        else:
            incoming.accept_transfer(arrival, declined)
        # Write at once, so that the response precedes any control message that counts this block.
        self._write_output(self._clock.get_time())
        self._scheduler.schedule_poll()

    def on_transfer_acknowledged(self, token: Transfer, declined: RangeSet | None, now: float) -> None:
        self._handler.forwarder.on_transfer_acknowledged(token, declined, now)

    def on_transfer_refused(self, token: Transfer, reason: int, now: float) -> None:
        self._handler.on_transfer_refused(token, reason, now)

    # The memory budget

    def _update_budget(self) -> None:
        """Charge the current size of the incomplete incoming transfer to the node's memory budget."""
        cost = self.session.receiver.memory_bytes
        self._budget.used_bytes += cost - self.memory_bytes
        self.memory_bytes = cost

    def evict_block(self) -> None:
        self.session.receiver.discard_transfer()
        self._update_budget()

    # The socket

    @property
    def can_send(self) -> bool:
        return self.session.is_ready and not (self._unsent or self._is_closed)

    def _update_watchers(self) -> None:
        """Register the socket with the event loop for reading and writing, as its state requires."""
        should_read = self.is_connected and not self.session.is_congested
        should_write = not self.is_connected or bool(self._unsent)
        if should_read and not self._is_reading:
            self._loop.add_reader(self.socket, self._on_readable)
        elif self._is_reading and not should_read:
            self._loop.remove_reader(self.socket)
        if should_write and not self._is_writing:
            self._loop.add_writer(self.socket, self._on_writable)
        elif self._is_writing and not should_write:
            self._loop.remove_writer(self.socket)
        self._is_reading, self._is_writing = should_read, should_write

    def _on_readable(self) -> None:
        now, session = self._clock.get_time(), self.session
        if not self._scheduler.is_running:
            self.close(now)
            return
        self._scheduler.schedule_poll()
        for _ in range(_MAX_READS_PER_POLL):
            try:
                size = self.socket.recv_into(_READ_BUFFER)
            except BlockingIOError:
                break
            except OSError as error:
                self.close(now, error.strerror)
                return
            if not size:
                self.close(now, None if session.state is State.ENDING else "it closed the connection")
                return
            session.receive_data(_READ_BUFFER[:size], now)
            self._update_budget()
            self._budget.enforce_limit()
            if size < len(_READ_BUFFER) or session.is_congested or session.state is State.CLOSED:
                break
        self.flush(now)

    def _on_writable(self) -> None:
        now = self._clock.get_time()
        self._scheduler.schedule_poll()
        if not self.is_connected:
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.close(now, os.strerror(code))
                return
            self.is_connected = True
        self.flush(now)

    def _write_output(self, now: float) -> None:
        """Write the session's output until the socket is full. Record a failure in `_write_error`."""
        try:
            while unsent := self._unsent or memoryview(self.session.read_output(now)):
                self._unsent = unsent
                self._unsent = unsent[self.socket.send(unsent) :] or memoryview(b"")
        except BlockingIOError:
            pass
        except OSError as error:
            self._write_error = error.strerror

    def flush(self, now: float) -> None:
        """Write pending output, and close the connection if that fails or the session has ended."""
        if self._is_closed or not self.is_connected:
            return
        self._write_output(now)
        if self._write_error or self.session.state is State.CLOSED:
            self.close(now, self._write_error)
        else:
            self._update_watchers()

    def close(self, now: float, error: str | None = None) -> None:
        """Terminate the session, close the socket and notify the handler. `error` is the cause, if any."""
        if self._is_closed:
            return
        self._is_closed, session = True, self.session
        session.terminate_session()
        if self.is_connected:
            self._write_output(now)
        if session.outstanding_transfers or self._unsent:
            # Send RST, although RFC 9174 prefers FIN: the kernel would first send its whole buffer into a
            # link that has closed, while those bundles are already being routed again.
            with suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._loop.remove_reader(self.socket)
        self._loop.remove_writer(self.socket)
        self.socket.close()
        self.evict_block()
        self._budget.consumers.remove(self)
        self._handler.on_connection_closed(self, session.error or error, now)
