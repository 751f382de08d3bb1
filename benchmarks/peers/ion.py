"""An ION node in private IPC, mount and PID namespaces, so that killing one process removes all of it."""

import os
import subprocess
from itertools import count

from benchmarks.peers.peer_node import HOST, LTP_SEGMENT_BYTES, PeerNode

_UNSHARE = "unshare", "--ipc", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"


class Ion(PeerNode):
    def __init__(
        self, prefix, directory, number, links, bytes_per_s=10_000_000, sessions=100, block_bytes=100_000
    ):
        """Configure and start the node. `block_bytes` is the LTP aggregation size limit."""
        super().__init__(directory)
        self.number = self.endpoint = number
        self._serial_numbers = count()
        ltp_links = [link for link in links if link.transport == "ltp"]
        plan, bp_commands, routes = [], [], []
        for transport in {link.transport for link in links}:
            bp_commands.append(f"a protocol {transport} 1400 100")
        bp_commands += [f"a induct ltp {number} ltpcli"] * bool(ltp_links)
        for link in links:
            neighbour = link.neighbour
            plan.append(f"a contact +{link.contact_start_s} +86400 {number} {neighbour} {bytes_per_s}")
            plan.append(f"a contact +0 +86400 {neighbour} {number} {bytes_per_s}")
            plan += [f"a range +0 +86400 {number} {neighbour} 0", f"a range +0 +86400 {neighbour} {number} 0"]
            if link.transport == "ltp":
                bp_commands.append(f"a outduct ltp {neighbour} ltpclo")
                routes.append(f"a plan {neighbour} ltp/{neighbour}")
            else:
                bp_commands.append(f"a induct udp {HOST}:{link.port} udpcli")
                bp_commands.append(f"a outduct udp {HOST}:{link.remote_port} udpclo 65000")
                routes.append(f"a plan {neighbour} udp/{HOST}:{link.remote_port}")
            routes += [f"a exit {node} {node} ipn:{neighbour}.0" for node in link.reachable_nodes]
        spans = [
            f"a span {link.neighbour} {sessions} {sessions} {LTP_SEGMENT_BYTES} {block_bytes} 1 "
            f"'udplso {HOST}:{link.remote_port}'"
            for link in ltp_links
        ]
        seats = [f"a seat 'udplsi {HOST}:{link.port}'" for link in ltp_links]
        endpoints = [f"a endpoint ipn:{number}.{service} q" for service in (1, 2)]
        files = {
            "memory": ["wmSize 200000000", "configFlags 1", "heapWords 100000000"],
            "ion": [f"1 {number} memory.rc", "s", *plan],
            "ionsec": ["1"],
            "ltp": [
                f"1 {sessions * len(links)}",
                "m maxber 0.00002",
                "m heapmax 65536",
                *spans,
                *seats,
                "s",
            ],
            "bp": [
                "1",
                "a scheme ipn 'ipnfw' 'ipnadminep'",
                "m heapmax 65536",
                *endpoints,
                *bp_commands,
                "s",
            ],
            "ipn": routes,
        }
        for name, lines in files.items():
            (directory / f"{name}.rc").write_text("\n".join(lines) + "\n")
        environment = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        self._shell = self.spawn_process(
            "shell", *_UNSHARE, "sh", stdin=subprocess.PIPE, env=environment, text=True
        )
        # ION's semaphores have fixed names in /dev/shm.
        self.run("mount -t tmpfs ion /dev/shm || exit")
        self.run("; ".join(f"{name}admin {name}.rc" for name in list(files)[1:]))

    def run(self, command, timeout=120):
        """Run a shell `command` in the node's namespaces, and wait up to `timeout` seconds for it."""
        marker = f"finished {next(self._serial_numbers)}."
        self._shell.stdin.write(f"{{ {command}\n}} </dev/null; echo {marker}\n")
        self._shell.stdin.flush()
        self.wait_for_log("shell", marker, timeout)

    def start_receiver(self):
        self.run(f"bprecvfile ipn:{self.number}.1 &")

    def read_received_payloads(self):
        return [path.read_bytes() for path in self.directory.glob("testfile*")]

    def send(self, node, payloads):
        for payload in payloads:
            name = f"sent{next(self._serial_numbers)}"
            (self.directory / name).write_bytes(payload)
            self.run(f"bpsendfile ipn:{self.number}.2 ipn:{node}.1 {name} 0.1 3600")
