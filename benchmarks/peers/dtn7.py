"""A dtn7-rs node, with neighbour discovery disabled."""

import subprocess
from itertools import count

from benchmarks.peers.peer_node import HOST, PeerNode


class Dtn7(PeerNode):
    def __init__(self, install_prefix, directory, number, links):
        super().__init__(directory)
        self.number = self.endpoint = number
        self._bin_directory, self._web_port = install_prefix / "bin", str(15_000 + number)
        self._serial_numbers, self._payloads = count(), []
        options = ["--nodeid", number, "--endpoint", 1, "--web-port", self._web_port, "--disable_nd"]
        options += "--routing", "epidemic", "--janitor", "1s"
        for link in links:
            options += "--cla", f"{link.transport}:port={link.port}:bind={HOST}"
            options += "--static-peer", f"{link.transport}://{HOST}:{link.remote_port}/{link.neighbour}"
        self.spawn_process("node", self._bin_directory / "dtnd", *options)
        self.wait_for_log("node", "Starting convergency layers")

    def _run_client(self, program, *arguments):
        command = [self._bin_directory / program, "--port", self._web_port, *arguments]
        return subprocess.run(command, capture_output=True, timeout=60)

    def start_receiver(self):
        """Do nothing: the receiver runs from start-up."""

    def read_received_payloads(self):
        """Return every payload delivered so far."""
        while (result := self._run_client("dtnrecv", "--endpoint", "1")).stdout:
            self._payloads.append(result.stdout)
        return self._payloads

    def send(self, node, payloads):
        for payload in payloads:
            path = self.directory / f"sent{next(self._serial_numbers)}"
            path.write_bytes(payload)
            self._run_client("dtnsend", "--receiver", f"ipn:{node}.1", path).check_returncode()
