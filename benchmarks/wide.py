"""Times the commands and the client API on a small input and on one ten times as large.

    python -m benchmarks.wide [PART ...]

A time ratio near 10 means linear scaling. It runs real daemons on loopback, with disk syncs enabled.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from random import Random

import tomli_w

from dtnd import connect
from dtnd.testbed.perf import measure_throughput
from tests.cluster import Cluster
from tests.support import run_cli

ROUTERS = "cgr epidemic prophet spray-and-wait q-routing drq-routing ants accelerated-ants".split()  # noqa: SIM905
CONTROLLERS = "none smart-paper afner ccc rrcc sr".split()  # noqa: SIM905
PAYLOAD = os.urandom(1000)


@contextmanager
def open_chain(names="ab", **settings) -> Iterator[Cluster]:
    """Yield a chain of the nodes `names`, not yet started, in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, closing(Cluster(Path(directory))) as cluster:
        yield cluster.write_chain_scenario(names, **settings)


def time_call(function):
    """Return the wall-clock seconds that `function()` takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_command(*arguments):
    """Run `dtnd` with `arguments`, assert success, and return its wall-clock seconds."""

    def run():
        result = run_cli(*arguments, timeout=600)
        assert result.returncode == 0, result.stderr

    return time_call(run)


def print_scaling(run_case, max_size):
    """Print the times at a tenth of `max_size` and at `max_size`. `run_case` returns seconds by title."""
    small_times, large_times = run_case(max_size // 10), run_case(max_size)
    for title, seconds in large_times.items():
        cells = f"{small_times[title]:.3f} s | {seconds:.3f} s | {seconds / small_times[title]:.1f}"
        print(f"| {title} | {max_size:,} | {cells} |", flush=True)


async def receive_bundles(node, count, should_batch=True):
    async for _ in node.receive_batches(1, count) if should_batch else node.receive(1, count):
        pass


async def send_sequentially(node, count):
    for _ in range(count):
        await node.send("ipn:2.1", PAYLOAD)


async def send_concurrently(node, count):
    await asyncio.gather(*(send_sequentially(node, count // 100) for _ in range(100)))


async def send_as_batch(node, count):
    await node.send_batch("ipn:2.1", repeat(PAYLOAD, count))


def benchmark_client():
    """Time each combination of the client's send and receive calls, between two nodes."""

    async def time_transfer(cluster: Cluster, send, should_batch, count):
        async with (
            connect(cluster.get_state_directory("a")) as source,
            connect(cluster.get_state_directory("b")) as sink,
        ):
            start_time = time.perf_counter()
            await asyncio.gather(send(source, count), receive_bundles(sink, count, should_batch))
            return time.perf_counter() - start_time

    # Each value is (send function, whether to receive in batches, bundle count).
    cases = {
        "`send`, each awaited": (send_sequentially, False, 3000),
        "`send` from 100 tasks": (send_concurrently, False, 30_000),
        "`send_batch` to `receive`": (send_as_batch, False, 300_000),
        "`send_batch` to `receive_batches`": (send_as_batch, True, 300_000),
    }
    with open_chain() as cluster:
        cluster.start_nodes()
        for title, (*arguments, max_size) in cases.items():
            print_scaling(
                lambda count, title=title, arguments=arguments: {
                    title: asyncio.run(time_transfer(cluster, *arguments, count))
                },
                max_size,
            )


def benchmark_latency():
    """Print the median and maximum latency of single bundles on an idle link."""

    async def measure_latencies_ms(cluster: Cluster):
        latencies_ms = []
        async with (
            connect(cluster.get_state_directory("a")) as source,
            connect(cluster.get_state_directory("b")) as sink,
        ):
            bundles = sink.receive(1)
            for _ in range(100):
                await asyncio.sleep(0.05)
                start_time = time.perf_counter()
                await source.send("ipn:2.1", PAYLOAD[:100])
                await anext(bundles)
                latencies_ms.append(1000 * (time.perf_counter() - start_time))
        return latencies_ms

    with open_chain() as cluster:
        latencies_ms = asyncio.run(measure_latencies_ms(cluster.start_nodes()))
    print(
        f"one bundle on an idle link: {statistics.median(latencies_ms):.1f} ms, "
        f"maximum {max(latencies_ms):.1f} ms"
    )


def benchmark_files():
    """Time `dtnd send` and `dtnd recv` on many small files."""

    def run_case(count):
        with open_chain() as cluster:
            paths = [cluster.directory / f"{number}.dat" for number in range(count)]
            for path in paths:
                path.write_bytes(PAYLOAD)
            cluster.start_nodes()
            inbox = "--out", cluster.directory / "inbox", "--count", count
            return {
                "`dtnd send`, files": time_command(
                    "send", "--state", cluster.get_state_directory("a"), "ipn:2.1", *paths
                ),
                "`dtnd recv`, files": time_command(
                    "recv", "--state", cluster.get_state_directory("b"), 1, *inbox
                ),
            }

    print_scaling(run_case, 10_000)


def benchmark_commands():
    """Print the median run time of short commands."""
    with open_chain() as cluster:
        state = "--state", cluster.start_nodes().get_state_directory("a")
        for arguments in (
            ["--help"],
            ["status", *state],
            ["send", *state, "ipn:2.1", __file__],
            ["sim", "earth-mars"],
        ):
            print(
                f"dtnd {arguments[0]}: {statistics.median(time_command(*arguments) for _ in range(5)):.2f} s"
            )


def benchmark_algorithms():
    """Time filling and draining a source under each router and controller.

    The neighbour is stopped while the source fills, and its start-up is not timed.
    """

    async def time_transfer(cluster: Cluster, count):
        async with connect(cluster.get_state_directory("a")) as source:
            start_time = time.perf_counter()
            await send_as_batch(source, count)
            fill_s = time.perf_counter() - start_time
            count = (await source.status())["buffer"]["bundles"]  # `smart-paper` discards some.
        scrape_s = time_call(lambda: cluster.scrape_metric("a", "dtnd_buffer_bundles"))
        async with connect(cluster.start_nodes("b").get_state_directory("b")) as sink:
            start_time = time.perf_counter()
            await receive_bundles(sink, count)
            return fill_s + time.perf_counter() - start_time, scrape_s

    def run_case(key, name, count):
        with open_chain(defaults={key: name}) as cluster:
            seconds, scrape_s = asyncio.run(time_transfer(cluster.start_nodes("a"), count))
        return {f"`{name}`, bundles": seconds} | (
            {"metrics scrape, bundles": scrape_s} if name == "cgr" else {}
        )

    for key, names in (("router", ROUTERS), ("congestion", CONTROLLERS)):
        for name in names:
            print_scaling(partial(run_case, key, name), 100_000)


def generate_scenario(contact_count):
    """Return a 30-node scenario with three links per node. Its duration scales with `contact_count`."""
    random, names, duration = (
        Random(contact_count),
        [f"n{number}" for number in range(30)],
        contact_count * 10,
    )
    pairs = [[name, names[(index + step) % 30]] for index, name in enumerate(names) for step in (1, 4, 9)]
    links = []
    for pair in pairs:
        starts = sorted(random.sample(range(0, duration, 200), contact_count // len(pairs)))
        windows = [[start, start + 150] for start in starts]
        links.append({"between": pair, "rate": "1 Mbit/s", "delay": 1, "contacts": windows})
    traffic = {"from": "*", "to": "*", "size": "100 kB", "interval": [1, 60], "lifetime": 10_000}
    tables = {name: {} for name in names}
    return {
        "duration": duration,
        "defaults": {"buffer": "5 MB"},
        "nodes": tables,
        "links": links,
        "traffic": [traffic],
    }


def benchmark_plans():
    """Time `dtnd sim` and `dtnd bound` on large contact plans."""

    def run_case(contact_count):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "plan.toml")
            path.write_text(tomli_w.dumps(generate_scenario(contact_count)))
            assert json.loads(run_cli("sim", path, "--json", timeout=600).stdout)["delivered"]
            return {
                "`dtnd sim` under CGR, contacts": time_command("sim", path),
                "the same with `--out`": time_command("sim", path, "--out", Path(directory, "out")),
                "`dtnd bound`, contacts": time_command("bound", path),
            }

    print_scaling(run_case, 10_000)


def benchmark_impairments():
    """Print LTP throughput with a shaper, packet loss and a full store, relative to a plain link."""
    for size in (100, 1000, 75_000, 1_000_000):
        measure_link = partial(measure_throughput, size, 1, "ltp", False, 3)
        baseline_rate = measure_link().bundles_per_s
        cases = {"the shaper": {"loss": 0}, "1% loss": {"loss": 0.01}, "a million stored": {"stored": 10**6}}
        ratios = (
            f"{title} {measure_link(**case).bundles_per_s / baseline_rate:.2f}"
            for title, case in cases.items()
        )
        print(
            f"{size} B: {baseline_rate:,.0f} bundles/s; relative throughput with {', '.join(ratios)}",
            flush=True,
        )


PARTS = {
    "latency": benchmark_latency,
    "commands": benchmark_commands,
    "client": benchmark_client,
    "files": benchmark_files,
    "algorithms": benchmark_algorithms,
    "plans": benchmark_plans,
    "adversity": benchmark_impairments,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"unknown part '{unknown.pop()}'; choose from {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
