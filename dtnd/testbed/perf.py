"""Measures the throughput of a chain of real daemons on loopback, at the receiving application."""

import asyncio
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

from dtnd.agent import registry
from dtnd.daemon.client import Node, connect
from dtnd.errors import UserError
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.validation import validate_table
from dtnd.testbed.places.local import LocalBackend, claim_addresses
from dtnd.testbed.run_directory import RunDirectory

_SERVICE = 1
_UNREACHABLE_NODE = "unreachable"
_STORED_PAYLOAD_BYTES = 100
_BYTES_PER_BATCH = 32 << 20
_MAX_OUTSTANDING_BYTES = 192 << 20
"""The sender pauses this far ahead of the receiver, so that the slower of them sets the run's length."""


@dataclass(frozen=True)
class Throughput:
    """The result of `dtnd perf`. The field names are its JSON keys."""

    bundles_per_s: float
    mbit_per_s: float
    size: int
    hops: int
    transport: str
    keyed: bool
    bundles: int
    seconds: float
    cpu_us_per_bundle: float
    """The total of all daemons and both applications."""
    filesystem: str


class _Chain(LocalBackend):
    """Nodes whose links pass through the relay."""

    def read_cpu_seconds(self) -> float:
        """Return the user and system CPU time of this process and all nodes."""
        stats = [
            Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()
            for node in self._node_processes.values()
        ]
        tick_count = sum(int(fields[11]) + int(fields[12]) for fields in stats)
        return time.process_time() + tick_count / os.sysconf("SC_CLK_TCK")


class _UnshapedChain(_Chain):
    """Nodes that send directly to each other, with no shaper."""

    def prepare(self) -> None:
        base = claim_addresses(self._cleanup.enter_context(socket.socket(socket.AF_UNIX)))
        self.folder.write_scenario(
            {name: {"address": str(base + number)} for number, name in enumerate(self.network.nodes, 1)}
        )

    def launch(self, start: float) -> None:
        for name in self.network.nodes:
            self.start_node(name, start)


def _get_filesystem_type(path: Path) -> str:
    mounts = dict(line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines())
    return mounts[max(filter(path.resolve().is_relative_to, mounts), key=len)]


async def _wait_until_forwarded(source: Node, last_link_start: float) -> float:
    """Wait until `source` stores no bundles, and return the seconds that remain until `last_link_start`."""
    while (status := await source.status())["buffer"]["bundles"]:
        await asyncio.sleep(0.01)
    if status["time_s"] >= last_link_start:
        raise UserError(
            f"the last link opened at {last_link_start:g} s, before the source had forwarded every bundle; "
            "the machine is overloaded"
        )
    return float(last_link_start - status["time_s"])


async def _send_load(
    source: Node, sink: Node, size: int, seconds: float, last_link_start: float
) -> tuple[int, float]:
    """Send payloads of `size` bytes for `seconds`, and return the count received and the elapsed seconds.

    The last link is down until `last_link_start`. Idle time spent waiting for it is excluded.
    """
    payload, started_at = os.urandom(size), time.monotonic()
    sent_count = received_count = 0
    progress = asyncio.Event()

    async def receive_bundles() -> None:
        nonlocal received_count
        try:
            async for bundles in sink.receive_batches(_SERVICE):
                if [bundle.payload for bundle in bundles].count(payload) != len(bundles):
                    raise UserError("a received payload differs from the one that was sent")
                received_count += len(bundles)
                progress.set()
        finally:
            progress.set()

    def generate_payloads() -> Iterator[bytes]:
        nonlocal sent_count
        step = max(1, (1 << 18) // (size + 80))
        for _ in range(max(1, _BYTES_PER_BATCH // (step * (size + 80)))):
            sent_count += step
            yield from repeat(payload, step)
            if time.monotonic() - started_at >= seconds:
                return

    async def wait_for_receiver(max_outstanding_bytes: int) -> None:
        while (sent_count - received_count) * (size + 400) > max_outstanding_bytes:
            if receive_task.done():
                await receive_task
            progress.clear()
            await progress.wait()

    receive_task = asyncio.create_task(receive_bundles())
    try:
        while time.monotonic() - started_at < seconds:
            await source.send_batch(f"ipn:{sink.number}.{_SERVICE}", generate_payloads())
            if not last_link_start:
                await wait_for_receiver(_MAX_OUTSTANDING_BYTES)
        idle_s = await _wait_until_forwarded(source, last_link_start) if last_link_start else 0.0
        await wait_for_receiver(0)
        return received_count, time.monotonic() - started_at - idle_s
    finally:
        receive_task.cancel()


async def _measure_chain(
    chain: _Chain, names: list[str], size: int, seconds: float, last_link_start: float, stored_count: int
) -> tuple[int, float, float]:
    """Wait for the nodes, send the load, and return the bundle count, elapsed seconds and CPU seconds."""
    for name in names:
        while await chain.status(name) is None or chain.reports() is None:
            chain.check()
            await asyncio.sleep(0.02)
        if stored_count:
            async with connect(chain.folder.state(name)) as node:
                destination = f"ipn:{chain.network.nodes[_UNREACHABLE_NODE].id}.{_SERVICE}"
                await node.send_batch(destination, repeat(bytes(_STORED_PAYLOAD_BYTES), stored_count))
    async with (
        connect(chain.folder.state(names[0])) as source,
        connect(chain.folder.state(names[-1])) as sink,
    ):
        initial_cpu_s = chain.read_cpu_seconds()
        load_task = asyncio.create_task(_send_load(source, sink, size, seconds, last_link_start))
        while not load_task.done():
            await asyncio.wait([load_task], timeout=0.5)
            chain.check()
        return *load_task.result(), chain.read_cpu_seconds() - initial_cpu_s


def measure_throughput(
    size: int,
    hops: int,
    transport: str,
    keyed: bool,
    seconds: float,
    drain: bool = False,
    loss: float | None = None,
    stored: int = 0,
) -> Throughput:
    """Send payloads of `size` bytes over `hops` links for `seconds`, and return the throughput.

    With `drain`, the last link stays down until its sender has stored every bundle. A `loss` other than
    None, even 0, routes every link through the relay. Each node first stores `stored` unroutable bundles.
    """
    names = [f"n{number}" for number in range(1, hops + 2)]
    links: list[dict[str, Any]] = [
        {"between": pair, "transport": transport, "open": not keyed, "loss": loss or 0}
        for pair in pairwise(names)
    ]
    if loss is not None and transport != "ltp":
        raise UserError("--loss: only LTP passes the shaper here; for TCP use 'dtnd run --on netns'")
    if transport == "udp":
        raise UserError("--transport udp: it may lose bundles, so it has no throughput to measure; use ltp")
    nodes: dict[str, dict[str, Any]] = {name: {} for name in names}
    last_link_start = 2.5 * seconds + 4 if drain else 0.0
    if drain:
        links[-1]["contacts"] = [{"start": last_link_start}]
        nodes[names[0]]["buffer"], nodes[names[-2]]["buffer"] = max(_MAX_OUTSTANDING_BYTES, size), "8 GB"
    if stored:
        nodes[_UNREACHABLE_NODE] = {}
    data = {
        "defaults": {"buffer": max(10**9, 4 * size) + stored * _STORED_PAYLOAD_BYTES},
        "nodes": nodes,
        "links": links,
    }
    network = Network(validate_table(Scenario, data, "perf: "), "perf")
    registry.validate_algorithms(network)
    chain_class = _UnshapedChain if loss is None else _Chain
    with closing(RunDirectory(network)) as directory, closing(chain_class(network, directory)) as chain:
        chain.prepare()
        chain.launch(time.time())
        bundle_count, elapsed_s, cpu_s = asyncio.run(
            _measure_chain(chain, names, size, seconds, last_link_start, stored)
        )
        chain.stop()
        return Throughput(
            bundles_per_s=bundle_count / elapsed_s,
            mbit_per_s=bundle_count / elapsed_s * size * 8 / 1e6,
            size=size,
            hops=hops,
            transport=transport,
            keyed=keyed,
            bundles=bundle_count,
            seconds=elapsed_s,
            cpu_us_per_bundle=cpu_s / bundle_count * 1e6,
            filesystem=_get_filesystem_type(directory.path),
        )
