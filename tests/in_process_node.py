"""A daemon in the test's own process and event loop."""

import itertools
import math
import socket
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import cache

from dtnd.cla.sockets import SocketPool
from dtnd.daemon.node import Daemon, ProcessState
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.storage.database import Database
from dtnd.storage.recovery import repair_store
from dtnd.testbed.places.local import claim_addresses
from dtnd.wire import ltp

_ADDRESS_LOCK = socket.socket(socket.AF_UNIX)
_BASE_ADDRESS = claim_addresses(_ADDRESS_LOCK)


@asynccontextmanager
async def open_daemon(network, name, state_directory, connections=None):
    """Yield node `name`, not yet started. It commits on exit unless the body has raised."""
    repair_store(state_directory)
    with Database(state_directory) as database, closing(SocketPool()) as socket_pool:
        connections = set() if connections is None else connections
        process = ProcessState(name, database, state_directory, socket_pool, connections, {})
        async with AsyncExitStack() as exit_stack:
            daemon, should_commit = Daemon(network, process, exit_stack), False
            try:
                yield daemon
                should_commit = True
            finally:
                daemon.stop()
                await daemon.close(should_commit)


@cache
def build_chain_network(router, congestion, variant):
    """Return the network a-b-c-d.

    `variant` 1 makes a an ION node, 2 enables receipts, and 3 is opportunistic unless `router` is cgr.
    """
    names = "abcd"
    nodes = {name: {"address": str(_BASE_ADDRESS + number)} for number, name in enumerate(names, 1)}
    if variant == 1:
        nodes["a"]["implementation"] = "ion"
    links = [
        {"between": pair, "rate": "1 Mbit/s", "contacts": [[0, 600]]} for pair in itertools.pairwise(names)
    ]
    defaults = {"router": router, "congestion": congestion, "buffer": 3000, "receipts": variant == 2 or None}
    tables = {
        "nodes": nodes,
        "links": links,
        "defaults": defaults,
        "repeat": 1000,
        "start": "2027-01-01T00:00:00Z",
    }
    return Network(
        Scenario.model_validate(tables | {"opportunistic": variant == 3 and router != "cgr"}), "fuzz"
    )


class DaemonHarness:
    """Replaces a daemon's clock with the attribute `now`, and intercepts the datagrams that it sends."""

    def __init__(self, daemon):
        self.daemon, self.now = daemon, daemon.clock.get_time() // 1000 * 1000 + 1000
        self.sent_segments = []
        """(destination host, last segment) of each of the latest eight LTP bursts."""
        daemon.clock.get_time = lambda: self.now
        daemon.clock.to_loop_time = lambda time: math.inf
        daemon.links._ltp_port.send_burst = self._record_burst
        daemon.links.control_socket.send_datagram = lambda *_: None

    def _record_burst(self, burst, address, segmented):
        last_segment = ltp.decode(burst[(len(burst) - 1) // MAX_DATAGRAM_BYTES * MAX_DATAGRAM_BYTES :])
        self.sent_segments = [*self.sent_segments[-7:], (address[0], last_segment)]


@asynccontextmanager
async def open_isolated_daemon(state_directory):
    """Yield node b of `build_chain_network`, started under a `DaemonHarness`."""
    async with open_daemon(build_chain_network("q-routing", "smart", 2), "b", state_directory) as daemon:
        DaemonHarness(daemon)
        daemon.start()
        yield daemon
