"""The node's process: signals, the Unix sockets and the metrics port."""

import asyncio
import gc
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dtnd.agent import registry
from dtnd.application.connection import ApplicationConnection
from dtnd.cla.sockets import SocketPool
from dtnd.daemon.node import Daemon, ProcessState
from dtnd.daemon.reload import reload_node
from dtnd.daemon.supervisor import RECOVERABLE_ERRORS, Supervisor
from dtnd.scenario.network import Network
from dtnd.storage.database import Database
from dtnd.storage.recovery import repair_store
from dtnd.storage.state_directory import KEYS, RELOAD_SOCKET, SOCKET, lock_state_directory, open_socket_path
from dtnd.system.log import log
from dtnd.system.memory import keep_freed_memory

if TYPE_CHECKING:
    from dtnd.daemon.metrics import MetricsExporter


class _ReloadRequest(NamedTuple):
    client: asyncio.StreamWriter | None = None


def run_node(
    network: Network,
    name: str,
    state_directory: Path,
    key_directory: Path | None,
    initial_learners: dict[str, Any],
    load_network: Callable[[], Network],
) -> None:
    """Run node `name` until SIGTERM or SIGINT. This changes process-wide settings.

    `load_network` reads the scenario again for a reload.
    """
    network.get_node_by_name(name)
    registry.validate_algorithms(network)
    os.umask(0o077)
    # The commit thread needs the GIL briefly between writes, and would otherwise wait 5 ms each time.
    sys.setswitchinterval(0.0002)
    # Bundle records are allocated by the thousand, and hold no reference cycles for long.
    gc.set_threshold(100_000, 50, 100)
    keep_freed_memory()
    with lock_state_directory(state_directory):
        repair_store(state_directory)
        with Database(state_directory) as database, closing(SocketPool()) as socket_pool:
            key_directory = key_directory or state_directory / KEYS
            process = ProcessState(name, database, key_directory, socket_pool, set(), initial_learners)
            asyncio.run(_Server(process).run(network, load_network))


class _Server:
    """Runs the supervisor, and handles signals, reload requests and errors one at a time."""

    def __init__(self, process: ProcessState) -> None:
        self._process, self._state_directory = process, process.database.path.parent
        self._supervisor = Supervisor(process, self._export_metrics, self._open_sockets)
        self._metrics: MetricsExporter | None = None
        self._unix_servers: dict[str, asyncio.Server] = {}

    async def run(self, network: Network, load_network: Callable[[], Network]) -> None:
        loop, supervisor = asyncio.get_running_loop(), self._supervisor
        for number, event in (
            (signal.SIGTERM, None),
            (signal.SIGINT, None),
            (signal.SIGHUP, _ReloadRequest()),
        ):
            loop.add_signal_handler(number, supervisor.events.put_nowait, event)
        loop.set_exception_handler(supervisor.handle_exception)
        try:
            await supervisor.start_daemon(network)
            while event := await supervisor.events.get():
                await self._handle_event(event, load_network)
            await supervisor.stop_daemon(should_commit=True)
            for connection in list(self._process.connections):
                connection.transport.close()
            log.info(
                "%s stopped with %d bundles stored", self._process.name, len(supervisor.daemon.agent.buffer)
            )
        finally:
            await supervisor.exit_stack.aclose()
            if self._metrics:
                self._metrics.close()
            for file_name, server in self._unix_servers.items():
                server.close()
                with suppress(OSError):
                    (self._state_directory / file_name).unlink()

    async def _handle_event(
        self, event: _ReloadRequest | BaseException, load_network: Callable[[], Network]
    ) -> None:
        """Reload the node for a request, restart it after a recoverable error, or raise any other error."""
        if isinstance(event, _ReloadRequest):
            response = await reload_node(self._supervisor, load_network)
            if event.client:
                event.client.write(json.dumps(response).encode())
                event.client.close()
        elif isinstance(event, RECOVERABLE_ERRORS):
            await self._supervisor.recover_daemon(event)
        else:
            # After a bug, memory may not match the disk. The disk is authoritative, so exit without a commit.
            raise event

    async def _export_metrics(self, daemon: Daemon) -> None:
        """Serve the metrics of `daemon` on its `metrics_port`, reusing the HTTP server if possible."""
        address = daemon.host, daemon.agent.config.metrics_port
        if self._metrics and self._metrics.address != address:
            await self._metrics.stop_server()
            self._metrics = None
        if address[1]:
            from dtnd.daemon.metrics import MetricsExporter

            self._metrics = self._metrics or MetricsExporter(address, daemon.services)
            self._metrics.node = daemon.services
            daemon.agent.hooks.add(self._metrics)

    async def _open_sockets(self) -> str:
        """Listen on the Unix sockets that are not yet open. Return the cause of a failure, else ""."""
        supervisor = self._supervisor
        listeners: dict[str, Callable[[str], Awaitable[asyncio.Server]]] = {
            RELOAD_SOCKET: partial(
                asyncio.start_unix_server,
                lambda _, client: supervisor.events.put_nowait(_ReloadRequest(client)),
            ),
            SOCKET: partial(
                asyncio.get_running_loop().create_unix_server,
                partial(ApplicationConnection, lambda: supervisor.daemon.services, self._process.connections),
            ),
        }
        for file_name, listen in listeners.items():
            if file_name not in self._unix_servers:
                try:
                    (self._state_directory / file_name).unlink(missing_ok=True)
                    with open_socket_path(self._state_directory, file_name) as path:
                        self._unix_servers[file_name] = await listen(path)
                except OSError as error:
                    return f"cannot create {self._state_directory / file_name}: {error.strerror}"
        return ""
