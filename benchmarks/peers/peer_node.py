"""Network isolation, link configuration and process management for third-party nodes."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dtnd.system import linux

HOST = "127.0.0.1"
LTP_SEGMENT_BYTES = 1400


@contextmanager
def enter_private_network():
    """Move this thread and its future children into a network namespace that has only loopback.

    The third-party nodes bind the wildcard address, so they must not run in the host's namespace.
    """
    original_namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        linux.unshare_network_namespace()
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            linux.join_network_namespace(original_namespace)
    finally:
        os.close(original_namespace)


class PeerLink(NamedTuple):
    """A node's link to one neighbour."""

    neighbour: int
    transport: str
    """ltp, udp or tcp."""
    port: int
    remote_port: int
    reachable_nodes: tuple[int, ...] = ()
    """Other nodes that are reached through the neighbour."""
    contact_start_s: int = 0
    """Seconds from the node's start to the start of its outbound contact."""


class PeerNode:
    """The processes of one third-party node, which run and log in `directory`."""

    def __init__(self, directory: Path):
        directory.mkdir(parents=True)
        self.directory = directory
        self.processes = []

    def spawn_process(self, name, *arguments, **options):
        """Start a process that logs to `name`.log and exits with this one. `options` go to `Popen`."""
        parent_pid = os.getpid()
        with (self.directory / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=self.directory,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: linux.set_parent_death_signal(parent_pid),
                **{"stdin": subprocess.DEVNULL} | options,
            )
        self.processes.append(process)
        return process

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def wait_for_log(self, name, text, timeout=60):
        """Wait for `text`, in any case, in `name`.log. After `timeout` seconds, close the node and raise."""
        deadline = time.monotonic() + timeout
        while text.lower() not in self.read_log(name).lower():
            if time.monotonic() > deadline:
                self.close()
                raise TimeoutError(
                    f"'{text}' is not in {name}.log after {timeout} s:\n{self.read_log(name)[-2000:]}"
                )
            time.sleep(0.05)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            if process.stdin:
                process.stdin.close()
