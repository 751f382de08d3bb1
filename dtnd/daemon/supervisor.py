"""Starts, stops and restarts a node within one process. Its sockets and applications stay connected."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from itertools import count
from typing import Any

from dtnd.daemon.new_run import synchronise_run
from dtnd.daemon.node import Daemon, ProcessState
from dtnd.processing.clock import ClockSteppedBackError
from dtnd.scenario.network import Network
from dtnd.scenario.units import format_bytes
from dtnd.storage.committer import CommitError
from dtnd.storage.database import ChecksumError, CorruptStoreError
from dtnd.storage.recovery import record_crashes, repair_store
from dtnd.system.log import log
from dtnd.system.memory import release_freed_memory

RECOVERABLE_ERRORS = CommitError, ChecksumError, CorruptStoreError, ClockSteppedBackError
"""After one of these, the node restarts from its store."""
_MAINTENANCE_INTERVAL_S = 2.0
_MAINTENANCES_PER_COLLECTION = 10
_MAX_BUNDLES_FOR_FULL_COLLECTION = 20_000
"""With more bundles, a full garbage collection would stall the links."""


def _schedule_full_collection() -> None:
    """Free a stopped daemon soon. It has reference cycles, and `gc.freeze` hid it from the collector."""

    def collect_garbage() -> None:
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    asyncio.get_running_loop().call_later(0.1, collect_garbage)


class Supervisor:
    """Owns the current `Daemon`, and replaces it on a reload or a recoverable error."""

    def __init__(
        self,
        process: ProcessState,
        on_created: Callable[[Daemon], Awaitable[None]],
        open_sockets: Callable[[], Awaitable[str]],
    ) -> None:
        """`on_created` runs before a new daemon starts, and may reject it by raising.

        `open_sockets` opens the Unix sockets that are not yet open, and returns the cause of a failure.
        """
        self.process, self._on_created, self._open_sockets = process, on_created, open_sockets
        self._state_directory = process.database.path.parent
        self.daemon: Daemon
        self._is_started = False
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        """Exceptions from the event loop, among which the caller may queue its own events."""
        self.exit_stack = AsyncExitStack()
        """Closes what the present daemon has opened."""

    async def start_daemon(
        self, network: Network, previous: Daemon | None = None, loss_cause: str = ""
    ) -> None:
        """Start a node on `network`. For a restart, pass the stopped node and its `loss_cause`."""
        process = self.process
        synchronise_run(process.database, network, process.name)
        process.socket_pool.mark_all_unused()
        self.exit_stack.enter_context(record_crashes(self._state_directory))
        gc.disable()
        try:
            daemon = Daemon(network, process, self.exit_stack)
            await self._on_created(daemon)
        except BaseException:
            await self.exit_stack.aclose()
            raise
        finally:
            gc.freeze()
            gc.enable()
        process.socket_pool.close_unused_sockets()
        self.daemon, self._is_started = daemon, True
        if previous:
            # The store accepts nothing until a retry has worked, so a failing disk causes no restart loop.
            daemon.store.committer.failure = (
                daemon.store.committer.failure or previous.store.committer.failure
            )
            for connection in list(process.connections):
                connection.on_node_restarted(daemon.services, loss_cause)
        daemon.start()
        self._start_task(
            lambda: daemon.links.control_socket.read_datagrams(daemon.links.receive_control_datagram)
        )
        self._start_task(self._run_maintenance)
        if cause := await self._open_sockets():
            log.error(
                "%s; the node forwards its bundles, and applications can connect once the socket exists",
                cause,
            )
        config, buffer = daemon.agent.config, daemon.agent.buffer
        log.info(
            "%s (ipn:%d) is ready on %s: router %s, congestion %s, %d bundles in a buffer of %s",
            *(process.name, config.id, daemon.host, config.router, config.congestion),
            *(len(buffer), format_bytes(buffer.capacity)),
        )

    def handle_exception(self, _: object, context: dict[str, Any]) -> None:
        """The event loop's exception handler: stop the node's I/O at once, and put the error in `events`."""
        error = context.get("exception") or RuntimeError(context["message"])
        if isinstance(error, OSError) and "socket" in context:
            log.error("cannot accept a connection: %s", error.strerror)  # The event loop retries.
            return
        if self._is_started:
            self.daemon.stop()
        self.events.put_nowait(error)

    def _start_task(self, run_job: Callable[[], Awaitable[None]]) -> None:
        """Run `run_job` until the daemon stops. An exception goes to `handle_exception`."""

        async def run_guarded() -> None:
            try:
                await run_job()
            except Exception as error:
                self.handle_exception(None, {"exception": error})

        async def cancel_task() -> None:
            task.cancel()
            await asyncio.wait([task])

        task = asyncio.create_task(run_guarded())
        self.exit_stack.push_async_callback(cancel_task)

    async def _run_maintenance(self) -> None:
        for iteration in count(1):
            await asyncio.sleep(_MAINTENANCE_INTERVAL_S)
            await self._open_sockets()
            self.daemon.run_maintenance()
            # An idle node never reaches the collector's threshold, and each connection leaves cycles.
            if iteration % _MAINTENANCES_PER_COLLECTION == 0:
                gc.collect(2 if len(self.daemon.agent.buffer) < _MAX_BUNDLES_FOR_FULL_COLLECTION else 1)
                release_freed_memory()

    async def stop_daemon(self, should_commit: bool) -> str:
        """Stop the node and close its store. Return the cause if uncommitted changes were lost, else ""."""
        self.daemon.stop()
        await self.exit_stack.aclose()
        loss_cause = await self.daemon.close(should_commit)
        # Further errors of the closed store are obsolete.
        for event in [self.events.get_nowait() for _ in range(self.events.qsize())]:
            if not isinstance(event, RECOVERABLE_ERRORS):
                self.events.put_nowait(event)
        self._is_started = False
        return loss_cause

    def _reopen_database(self, corruption: str = "") -> None:
        """Reopen the database, repairing it if needed. `corruption` describes any known damage."""
        self.process.database.close()
        repair_store(self._state_directory, corruption)
        self.process.database.open()

    async def recover_daemon(self, error: Exception) -> None:
        """Restart the node from its store after `error`, one of `RECOVERABLE_ERRORS`."""
        log.warning("restarting from the store")
        loss_cause = await self.stop_daemon(isinstance(error, ChecksumError | ClockSteppedBackError))
        corruption = (
            str(error) if isinstance(error, CorruptStoreError) and "MDB_PANIC" not in str(error) else ""
        )
        self._reopen_database(corruption)
        if corruption:
            self.daemon.store.committer.failure = ""  # The repair has just written a complete store.
        await self.start_daemon(self.daemon.network, self.daemon, loss_cause)
        _schedule_full_collection()

    async def apply_plan_update(self, network: Network) -> Exception | None:
        """Give the running node the contacts of `network`. On failure, restart and return why."""
        try:
            self.daemon.apply_plan_update(network.planned)
        except Exception as error:
            # A user's algorithm failed part-way, so the node's state in memory is not reliable.
            return await self.restart_daemon(self.daemon.network) or error
        self.daemon.network = network
        return None

    async def restart_daemon(self, network: Network) -> Exception | None:
        """Restart the node on `network`. If that fails, restart on the previous one and return the error."""
        previous = self.daemon
        if loss_cause := await self.stop_daemon(should_commit=True):
            self._reopen_database()
        try:
            await self.start_daemon(network, previous, loss_cause)
        except Exception as error:
            if self.daemon is not previous:
                # The new daemon failed after it had taken over the applications.
                await self.stop_daemon(should_commit=False)
                self._reopen_database()
            await self.start_daemon(previous.network, self.daemon, loss_cause)
            return error
        finally:
            _schedule_full_collection()
        return None
