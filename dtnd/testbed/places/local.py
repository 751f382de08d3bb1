"""The `local` backend: a process per node on loopback, and one relay for all links. It needs no privilege."""

import errno
import secrets
import socket
from ipaddress import IPv4Address

from dtnd.testbed.places._processes import ProcessBackend, estimate_startup_seconds

MAX_NODES = 2047
_BLOCK_SIZE = 2 * (MAX_NODES + 1)
"""The loopback addresses of one run: the first half for the nodes, the second for the relay's proxies."""
_POOL_START, _POOL_END = IPv4Address("127.2.0.0"), IPv4Address("127.255.0.0")


def claim_addresses(claim_socket: socket.socket) -> IPv4Address:
    """Reserve a block of loopback addresses while the Unix socket `claim_socket` is open; return its base."""
    while True:
        base = _POOL_START + _BLOCK_SIZE * secrets.randbelow(
            (int(_POOL_END) - int(_POOL_START)) // _BLOCK_SIZE
        )
        try:
            claim_socket.bind(f"\0dtnd-run-{base}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return base


class LocalBackend(ProcessBackend):
    def prepare(self) -> None:
        if (node_count := len(self.network.nodes)) > MAX_NODES:
            raise self.network.build_config_error(
                "nodes", f"local runs {MAX_NODES} at most, not {node_count}; use 'dtnd sim'"
            )
        base = claim_addresses(self._cleanup.enter_context(socket.socket(socket.AF_UNIX)))
        self.folder.write_scenario(
            {
                name: {"listen": str(base + number), "address": str(base + _BLOCK_SIZE // 2 + number)}
                # The relay forwards only the LTP and control ports, so plain UDP shares the LTP port.
                | {"udp_port": node.ltp_port}
                for number, (name, node) in enumerate(self.network.nodes.items(), 1)
            }
        )

    def launch_seconds(self) -> float:
        return estimate_startup_seconds(len(self.network.nodes) + 1)

    def launch(self, start: float) -> None:
        arguments = ["dtnd.testbed.shapers.relay", str(self.folder.scenario), repr(start)]
        self.start_shaper("the relay", arguments)
        for name in self.network.nodes:
            self.start_node(name, start)


PLACE = LocalBackend
