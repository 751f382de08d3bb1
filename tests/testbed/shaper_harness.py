"""Network namespaces with a real shaper between them, and UDP sockets that send test traffic."""

import json
import os
import socket
import struct
import subprocess
import time
from functools import partial

from dtnd.scenario import save
from dtnd.system import linux, socket_options
from dtnd.testbed.lan import Lan
from tests.support import DTND, wait_until

PORT = 7000
TIMEOUT_S = 120
"""Allows for the emulated machine of test_netem.py."""


def open_udp_socket(address, port=PORT):
    """Return a bound, non-blocking UDP socket with kernel timestamps and a large receive buffer."""
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sock.setsockopt(socket.SOL_SOCKET, socket_options.SO_TIMESTAMPNS, 1)
    socket_options.set_buffer_size(sock, socket_options.SO_RCVBUFFORCE, socket.SO_RCVBUF, 2**28)
    sock.bind((address, port))
    sock.setblocking(False)
    return sock


def send_gso_batch(sock, destination, datagrams):
    """Send `datagrams` in one call with UDP segmentation offload. Only the last may be shorter."""
    sock.sendmsg(
        datagrams,
        [(socket.SOL_UDP, socket_options.UDP_SEGMENT, struct.pack("H", len(datagrams[0])))],
        0,
        destination,
    )


def read_pending_datagrams(sock):
    """Return (kernel timestamp, data) for each datagram in the receive buffer, without blocking."""
    return [(timestamp, data) for timestamp, data, _, _ in socket_options.read_timestamped(sock)]


def receive_datagrams(sock, count):
    """Wait for at least `count` datagrams, and return (kernel timestamp, data) for each."""
    datagrams = []

    def has_enough_datagrams():
        datagrams.extend(read_pending_datagrams(sock))
        return len(datagrams) >= count

    wait_until(has_enough_datagrams, TIMEOUT_S)
    return datagrams


class ShaperHarness:
    """Three hosts on one bridge. a and b are neighbours, and c is not in the scenario."""

    def __init__(self, directory, kind):
        self.directory, self.kind = directory, kind
        self.lan = Lan()
        self.lan.create_hosts({"a": [], "b": [], "c": []})
        self.addresses = self.lan.addresses
        self.udp_sockets = {
            name: self.call_on_host(name, partial(open_udp_socket, address))
            for name, address in self.addresses.items()
        }
        self.scenario_path = directory / "scenario.toml"
        self.processes = []

    def call_on_host(self, name, function):
        """Return the result of `function`, called in the network namespace of host `name`."""
        return self.lan.hosts[name].call_inside(function)

    def run_shell(self, name, command):
        """Return the output of the shell `command` on host `name`."""
        return self.call_on_host(name, lambda: subprocess.check_output(command, shell=True, text=True))

    def write_scenario(self, *links, **top_level_keys):
        """Write the scenario. A link without "from" joins a and b in both directions."""
        nodes = {name: {"address": self.addresses[name]} for name in "ab"}
        links = [link if "from" in link else {"between": ["a", "b"]} | link for link in links]
        self.scenario_path.write_text(save.format_scenario(top_level_keys | {"nodes": nodes, "links": links}))

    def spawn_cli(self, name, *arguments, **options):
        """Start `dtnd ARGUMENTS` on host `name`, and return its process. `options` go to `Popen`."""
        parent_pid = os.getpid()
        command = [*DTND, *map(str, arguments)]
        process = subprocess.Popen(
            command,
            preexec_fn=lambda: (
                linux.set_parent_death_signal(parent_pid),
                self.lan.hosts[name].enter_namespace(),
            ),
            text=True,
            **options,
        )
        self.processes.append(process)
        return process

    def start_shaper(self, name="a", start=None, **options):
        """Start the shaper of `name` with time zero at `start` or now, and return its process once ready."""
        report_path = self.directory / f"{name}.json"
        report_path.unlink(missing_ok=True)
        arguments = ["--kind", self.kind, "--report", report_path, "--start", start or time.time()]
        process = self.spawn_cli(name, "shaper", self.scenario_path, name, *arguments, **options)
        wait_until(lambda: report_path.exists() or process.poll() is not None, TIMEOUT_S)
        assert process.poll() is None
        return process

    def start_shaper_before_time_zero(self):
        """Start a's shaper and return its time zero, which is still seconds ahead. Retry a slow start."""
        lead_s = 30 if self.kind == "netem" else 6
        while True:
            start = time.time() + lead_s
            process = self.start_shaper(start=start)
            if time.time() < start - lead_s / 5:
                return start
            process.terminate()
            process.wait()
            lead_s *= 2

    def read_link_measurements(self, name="a"):
        """Return the link measurements in the latest report of the shaper of `name`."""
        return json.loads((self.directory / f"{name}.json").read_text())["links"][0]

    def send_datagram(self, data, sender="a", receiver="b"):
        """Send one datagram, and return the Unix time just before the send."""
        sent_at = time.time()
        self.udp_sockets[sender].sendto(data, (self.addresses[receiver], PORT))
        return sent_at

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for sock in self.udp_sockets.values():
            sock.close()
        self.lan.close()
