"""Daemon processes for tests, each on its own loopback address, and a lossy UDP proxy between them."""

import asyncio
import json
import os
import random
import selectors
import shutil
import socket
import subprocess
import threading
import uuid
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from dtnd import connect
from dtnd.daemon.client import Refused
from dtnd.storage.state_directory import open_socket_path
from dtnd.system import linux
from dtnd.testbed.places.local import claim_addresses
from tests.support import DTND, run_cli, wait_until

LTP_PORT, CONTROL_PORT = 1113, 1114
UDP_PORT = 4556
METRICS_PORT = 9113
MAX_DELAYED_PACKETS = 8
CLOCK_HOOK_DIRECTORY = Path(__file__).with_name("clock_hook")


def generate_payloads(label, count=5, size=100):
    """Return `count` distinct payloads of `size` bytes."""
    return [random.Random(f"{label} {index}").randbytes(size) for index in range(count)]


def bind_datagram_socket(address, port):
    """Return a bound UDP socket with a 4 MiB receive buffer, so that a burst is not dropped."""
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    udp_socket.bind((address, port))
    return udp_socket


class LossyProxy:
    """A UDP proxy for LTP and control datagrams that can record, drop, duplicate and reorder them."""

    def __init__(self, proxy_addresses, loss=0.0, duplicate=0.0, reorder=0.0):
        """Start forwarding in a thread.

        `proxy_addresses` maps each node's listening address to the address at which its neighbours reach it.
        `loss`, `duplicate` and `reorder` are probabilities per datagram.
        """
        self._loss, self._duplicate, self._reorder = loss, duplicate, reorder
        self.is_recording = False
        self.recorded_packets = []
        """(source address, destination address, port, datagram), appended while `is_recording`."""
        self._selector = selectors.DefaultSelector()
        self._sockets = {}
        for node_address, proxy_address in proxy_addresses.items():
            for port in (LTP_PORT, CONTROL_PORT):
                udp_socket = self._sockets[node_address, port] = bind_datagram_socket(proxy_address, port)
                self._selector.register(udp_socket, selectors.EVENT_READ, (node_address, port))
        self._is_running = True
        self._thread = threading.Thread(target=self._forward_datagrams, daemon=True)
        self._thread.start()

    def inject_datagram(self, source, destination, port, datagram):
        """Send `datagram` to the node at `destination`, from the proxy address of the node at `source`."""
        self._sockets[source, port].sendto(datagram, (destination, port))

    def _forward_datagrams(self):
        delayed_packets, generator = [], random.Random(1)
        while self._is_running:
            events = self._selector.select(0.02)
            for key, _ in events:
                datagram, (source, _) = key.fileobj.recvfrom(65536)
                packet = source, *key.data, datagram
                if self.is_recording:
                    self.recorded_packets.append(packet)
                if generator.random() >= self._loss:
                    for _ in range(1 + (generator.random() < self._duplicate)):
                        if generator.random() < self._reorder:
                            delayed_packets.append(packet)
                        else:
                            self.inject_datagram(*packet)
            if len(delayed_packets) > MAX_DELAYED_PACKETS or not events:
                while delayed_packets:
                    self.inject_datagram(*delayed_packets.pop())

    def close(self):
        self._is_running = False
        self._thread.join()
        self._selector.close()
        for udp_socket in self._sockets.values():
            udp_socket.close()


class Cluster:
    """Daemon processes that share a scenario file. Their state and logs are in one directory."""

    def __init__(self, directory):
        self.directory = directory
        self.scenario_path = directory / "scenario.toml"
        self.processes = {}
        self.addresses = {}
        self.proxy = None
        self._sockets = []
        self._address_lock = socket.socket(socket.AF_UNIX)
        self._base_address = claim_addresses(self._address_lock)

    def write_chain_scenario(
        self,
        names="ab",
        link=None,
        defaults=None,
        nodes=None,
        proxy_options=None,
        keyed=False,
        **top_level_keys,
    ):
        """Write a scenario in which the nodes `names`, numbered from 1, form a linear topology.

        `link` is the table of every link, and `nodes` maps a name to additional keys of its table.
        `proxy_options`, unless None, routes the links through a `LossyProxy` with those arguments.
        `keyed` gives each pair of neighbours a random authentication key.
        """
        self.addresses = {name: str(self._base_address + number) for number, name in enumerate(names, 1)}
        advertised = self.addresses
        if proxy_options is not None:
            advertised = {name: str(self._base_address + number) for number, name in enumerate(names, 101)}
            self.proxy = LossyProxy(
                {self.addresses[name]: advertised[name] for name in names}, **proxy_options
            )
        node_tables = {
            name: {"address": advertised[name], "listen": self.addresses[name]} | (nodes or {}).get(name, {})
            for name in names
        }
        links = [{"between": list(pair)} | (link or {}) for pair in pairwise(names)]
        self.scenario_path.write_text(
            tomli_w.dumps({"defaults": defaults or {}, "nodes": node_tables, "links": links} | top_level_keys)
        )
        for pair in pairwise(names) if keyed else ():
            key = os.urandom(32).hex()
            for name, neighbour_name in (pair, pair[::-1]):
                key_path = self.get_state_directory(name) / "keys" / f"{neighbour_name}.key"
                key_path.parent.mkdir(parents=True, exist_ok=True)
                key_path.touch(0o600)
                key_path.write_text(key)
        return self

    def write_scenario(self, nodes, links, **top_level_keys):
        """Write a scenario of any topology. A name keeps its address when the scenario is rewritten.

        `nodes` maps each name to its table. A link is `(name, name)` or `(name, name, table)`.
        """
        for name in nodes:
            self.addresses.setdefault(name, str(self._base_address + len(self.addresses) + 1))
        scenario = {
            "nodes": {name: {"address": self.addresses[name]} | table for name, table in nodes.items()},
            "links": [{"between": [first, second]} | dict(*table) for first, second, *table in links],
        }
        self.scenario_path.write_text(tomli_w.dumps(scenario | top_level_keys))
        return self

    def bind_udp_socket(self, name):
        """Return a socket on the `udp_port` of node `name`, for a test that acts as that node."""
        udp_socket = bind_datagram_socket(self.addresses[name], UDP_PORT)
        self._sockets.append(udp_socket)
        udp_socket.settimeout(30)
        return udp_socket

    def set_clock_offset(self, name, wall_seconds, suspended_seconds=0):
        """Offset the node's clocks from the host's. This affects only daemons spawned after the first call.

        `wall_seconds` moves the wall clock alone. `suspended_seconds` moves CLOCK_BOOTTIME too.
        """
        temporary_path = self.directory / "clock.tmp"
        temporary_path.symlink_to(f"{round(wall_seconds)} {round(suspended_seconds)}")
        temporary_path.replace(self.directory / f"{name}.clock")

    def simulate_reboot(self, name):
        """Give a stopped node, whose clock offset is set, another kernel boot id."""
        (self.directory / f"{name}.boot_id").write_text(f"{uuid.uuid4()}\n")

    def _build_environment(self, name):
        """Return an environment that loads the clock hook, or None if the node has no clock offset."""
        if not (offset_path := self.directory / f"{name}.clock").is_symlink():
            return None
        search_path = os.pathsep.join(filter(None, [str(CLOCK_HOOK_DIRECTORY), os.environ.get("PYTHONPATH")]))
        return os.environ | {"PYTHONPATH": search_path, "CLOCK_OFFSET_PATH": str(offset_path)}

    def get_state_directory(self, name):
        return self.directory / name

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def spawn_node(self, name, *arguments, prefix=(), **options):
        """Start `dtnd node` with `arguments`, without waiting. The process ends when this one does.

        `prefix` is a wrapper command. `options` go to `subprocess.Popen`.
        """
        parent_pid = os.getpid()
        options.setdefault("env", self._build_environment(name))
        with (self.directory / f"{name}.log").open("ab") as log_file:
            self.processes[name] = subprocess.Popen(
                [
                    *prefix,
                    *DTND,
                    "node",
                    self.scenario_path,
                    name,
                    "--state",
                    self.get_state_directory(name),
                    *arguments,
                ],
                stderr=log_file,
                preexec_fn=lambda: linux.set_parent_death_signal(parent_pid),
                **options,
            )

    def is_ready(self, name):
        """Return whether the node accepts application connections. Fail if its process has exited."""
        assert self.processes[name].poll() is None, self.read_log(name)
        if not self.get_state_directory(name).exists():
            return False
        with socket.socket(socket.AF_UNIX) as probe, open_socket_path(self.get_state_directory(name)) as path:
            return probe.connect_ex(path) == 0

    def start_nodes(self, names=None, *arguments):
        """Spawn the nodes `names`, by default all, with `arguments`, and wait until they are ready."""
        names = names or self.addresses
        for name in names:
            self.spawn_node(name, *arguments)
        wait_until(lambda: all(self.is_ready(name) for name in names))
        return self

    def try_start_node(self, name, *arguments):
        """Start the node and return "", or return its error message if it exits with status 2."""
        self.spawn_node(name, *arguments)
        process = self.processes[name]

        def has_started_or_exited():
            with suppress(AssertionError):
                return self.is_ready(name)
            return True

        wait_until(has_started_or_exited)
        if process.poll() is None:
            return ""
        del self.processes[name]
        message = self.read_log(name).splitlines()[-1]
        assert process.returncode == 2 and message.startswith("dtnd: "), self.read_log(name)
        return message

    def reload_node(self, name):
        """Run `dtnd reload` and return its `CompletedProcess`, whose exit status must be 0 or 2."""
        result = run_cli("reload", "--state", self.get_state_directory(name))
        assert result.returncode in (0, 2) and "Traceback" not in result.stderr, result.stderr
        return result

    def rename_node(self, old_name, new_name):
        """Give a stopped node's state directory, backup and address to `new_name`."""
        self.addresses[new_name] = self.addresses[old_name]
        self.get_state_directory(old_name).rename(self.get_state_directory(new_name))
        with suppress(FileNotFoundError):
            (self.directory / f"{old_name}.backup").rename(self.directory / f"{new_name}.backup")

    def create_backup(self, name):
        """Copy a stopped node's state directory, replacing its previous backup."""
        shutil.rmtree(self.directory / f"{name}.backup", ignore_errors=True)
        shutil.copytree(
            self.get_state_directory(name),
            self.directory / f"{name}.backup",
            ignore=shutil.ignore_patterns("*.sock"),
        )

    def restore_backup(self, name):
        """Replace a stopped node's state directory with its backup."""
        shutil.rmtree(self.get_state_directory(name))
        shutil.copytree(self.directory / f"{name}.backup", self.get_state_directory(name))

    def kill_node(self, name):
        """Send SIGKILL to the node, which must still be running, and wait for it to exit."""
        process = self.processes.pop(name)
        assert process.poll() is None, self.read_log(name)
        process.kill()
        process.wait()

    def stop_node(self, name):
        """Send SIGTERM to the node and assert that it exits with status 0."""
        process = self.processes.pop(name)
        process.terminate()
        assert process.wait(60) == 0, self.read_log(name)

    def run_status_command(self, name):
        """Return the parsed output of `dtnd status --json`."""
        result = run_cli("status", "--state", self.get_state_directory(name), "--json")
        assert result.returncode == 0, result.stderr + self.read_log(name)
        return json.loads(result.stdout)

    def call_client(self, name, operation):
        """Return the result of `await operation(client)` on a new connection to the node."""

        async def run_operation():
            async with asyncio.timeout(90), connect(self.get_state_directory(name)) as client:
                return await operation(client)

        return asyncio.run(run_operation())

    def fetch_status(self, name):
        """Return the node's status through the client library, which is faster than `run_status_command`."""
        return self.call_client(name, lambda client: client.status())

    def count_stored_bundles(self, name):
        return self.fetch_status(name)["buffer"]["bundles"]

    def send_payloads(self, name, destination, payloads, **options):
        """Send `payloads` and return `{bundle_id: payload}`. `options` are those of `send_batch`."""
        ids = self.call_client(name, lambda client: client.send_batch(destination, payloads, **options))
        return dict(zip(ids, payloads, strict=True))

    def offer_payloads(self, name, destination, payloads, **options):
        """Like `send_payloads`, but return only those that the node accepts without blocking."""
        try:
            return self.send_payloads(name, destination, payloads, timeout=0, **options)
        except Refused as error:
            return dict(zip(error.accepted, payloads, strict=False))

    def receive_until(self, name, services, is_complete, timeout=20):
        """Return the `(bundle_id, payload)` pairs delivered until `is_complete(pairs)` or the timeout."""
        deliveries = []

        async def receive_service(client, service):
            async for bundle in client.receive(service):
                deliveries.append((bundle.id, bundle.payload))

        async def receive_services(client):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(receive_service(client, service)) for service in services]
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        while not await asyncio.to_thread(is_complete, deliveries):
                            await asyncio.sleep(0.02)
                for task in tasks:
                    task.cancel()

        self.call_client(name, receive_services)
        return deliveries

    def receive_bundles(self, name, service, count, timeout=20):
        """Return `{bundle_id: payload}` once `count` bundles are delivered, or fewer at the timeout."""
        deliveries = self.receive_until(name, [service], lambda pairs: len(pairs) >= count, timeout)
        assert len(dict(deliveries)) == len(deliveries), (
            f"duplicate bundle ids in {[pair[0] for pair in deliveries]}"
        )
        return dict(deliveries)

    def scrape_metric(self, name, metric_name, **labels):
        """Scrape the node and return the sum of the samples of `metric_name` that have `labels`."""
        url = f"http://{self.addresses[name]}:{METRICS_PORT}/metrics"
        with build_opener(ProxyHandler({})).open(url) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == metric_name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def close(self):
        """Kill the remaining daemons, close the sockets and release the loopback addresses."""
        for process in self.processes.values():
            process.kill()
            process.wait()
        if self.proxy:
            self.proxy.close()
        for udp_socket in self._sockets:
            udp_socket.close()
        self._address_lock.close()
