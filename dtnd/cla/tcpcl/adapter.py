"""Opens a node's TCPCL links, and accepts connections from its neighbours' addresses only."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import replace
from functools import partial

from dtnd.cla.base import ConvergenceLayerAdapter
from dtnd.cla.capture import create_socket
from dtnd.cla.sockets import build_listen_error
from dtnd.cla.tcpcl import tcp_options
from dtnd.cla.tcpcl.certificates import create_tls_context
from dtnd.cla.tcpcl.connection import Connection
from dtnd.cla.tcpcl.link import TcpclLink
from dtnd.link.tcpcl.session import SessionConfig
from dtnd.system.log import log, should_log

_ACCEPT_RETRY_S = 0.02


def _find_link(links: list[TcpclLink], node_id: str, certificate: bytes | None) -> TcpclLink | str:
    """Return the one of `links`, which share an address, that `node_id` identifies, or else the reason."""
    matches = [link for link in links if len(links) == 1 or node_id == f"ipn:{link.peer.number}.0"]
    return (
        matches[0].authenticate_peer(node_id, certificate) if matches else f"{node_id[:60]!r} is no neighbour"
    )


class TcpclAdapter(ConvergenceLayerAdapter[TcpclLink]):
    """Owns the node's TCP listener, and passes each accepted connection to its neighbour's link."""

    link_class = TcpclLink

    def start(self) -> None:
        """Listen on the node's `tcp_port`."""
        context, self._loop, self._unknown_source_count = self.context, asyncio.get_running_loop(), 0
        self._resume_timer: asyncio.TimerHandle | None = None
        self._links_by_host: dict[str, list[TcpclLink]] = {}
        for link in self.links:
            self._links_by_host.setdefault(link.peer.host, []).append(link)
        self._tls_by_host = {
            host: create_tls_context(context.key_directory, context.name, trusted, is_active=False)
            for host, links in self._links_by_host.items()
            if (trusted := [link.certificate for link in links if link.certificate])
        }
        address = context.host, context.config.tcp_port
        self._socket = context.exit_stack.enter_context(create_socket(socket.SOCK_STREAM))
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
            self._socket.listen()
        except OSError as error:
            raise build_listen_error(error, address, "tcp_port") from None
        self._socket.setblocking(False)
        context.exit_stack.callback(self._stop_sessions)
        self._resume_accepting()

    def _merge_session_configs(self, host: str) -> SessionConfig:
        """Return session parameters for an incoming connection from any neighbour at `host`."""
        links = self._links_by_host[host]
        return replace(
            max((link.session_config for link in links), key=lambda config: config.idle_timeout),
            should_offer_blocks=True,
            tls=self._tls_by_host.get(host),
            is_tls_required=all(link.certificate for link in links),
        )

    def _resume_accepting(self) -> None:
        self._loop.add_reader(self._socket, self._accept_connection)

    def _pause_accepting(self) -> None:
        self._loop.remove_reader(self._socket)
        self._resume_timer = self._loop.call_later(_ACCEPT_RETRY_S, self._resume_accepting)

    def _accept_connection(self) -> None:
        if not self.context.scheduler.is_running:
            self._pause_accepting()
            return
        try:
            tcp, (host, _) = self._socket.accept()
        except OSError:
            self._pause_accepting()
            return
        if not (links := self._links_by_host.get(host)):
            tcp.close()
            self._unknown_source_count += 1
            if should_log(self._unknown_source_count):
                log.warning("closed a connection from %s, which is no TCP neighbour's address", host)
            return
        with suppress(OSError):  # This end sends only acknowledgements.
            tcp_options.set_algorithm(tcp, links[0].algorithm)
        config = self._merge_session_configs(host)
        connection = Connection(self.context, tcp, config, False, links[0], partial(_find_link, links))
        links[0].add_incoming_connection(connection, len(links))
        self.context.scheduler.schedule_poll()

    def _stop_sessions(self) -> None:
        if self._resume_timer:
            self._resume_timer.cancel()
        self._loop.remove_reader(self._socket)
        for link in self.links:
            link.close_connections(self.context.clock.get_time())
