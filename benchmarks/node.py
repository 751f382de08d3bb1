"""Measures one daemon's start-up time, idle resource use, and restart time with a million stored bundles.

python -m benchmarks.node [BUNDLES]
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import repeat
from pathlib import Path

from dtnd import connect
from tests.cluster import Cluster

IDLE_DURATION_S = 30


def read_cpu_seconds(cluster: Cluster):
    """Return the CPU time used so far by all threads of node a."""
    tasks = Path(f"/proc/{cluster.processes['a'].pid}/task")
    return sum(int(path.read_text().split()[0]) for path in tasks.glob("*/schedstat")) / 1e9


def read_memory_mb(cluster: Cluster, key):
    """Return the field `key` of node a's /proc/PID/status, in megabytes."""
    lines = Path(f"/proc/{cluster.processes['a'].pid}/status").read_text().splitlines()
    return int(dict(line.split(":") for line in lines)[key].split()[0]) * 1024 / 1e6


async def get_status(cluster: Cluster):
    async with connect(cluster.get_state_directory("a")) as node:
        return await node.status()


def measure_startup(cluster: Cluster):
    """Start node a, and return the wall-clock and CPU seconds until it responds to a status request."""
    start_time = time.monotonic()
    asyncio.run(get_status(cluster.start_nodes("a")))
    return time.monotonic() - start_time, read_cpu_seconds(cluster)


async def fill_buffer(cluster: Cluster, bundle_count):
    """Submit `bundle_count` 100-byte bundles to node a."""
    async with connect(cluster.get_state_directory("a")) as node:
        await node.send_batch("ipn:2.1", repeat(os.urandom(100), bundle_count))


def main(bundle_count):
    with tempfile.TemporaryDirectory() as directory, closing(Cluster(Path(directory))) as cluster:
        cluster.write_chain_scenario().start_nodes()
        startup_times = []
        for _ in range(5):
            cluster.stop_node("a")
            startup_times.append(measure_startup(cluster))
        wall_s, cpu_s = map(statistics.median, zip(*startup_times, strict=True))
        print(f"start: {wall_s:.2f} s ({cpu_s:.2f} s of CPU)")
        initial_cpu = read_cpu_seconds(cluster)
        time.sleep(IDLE_DURATION_S)
        cpu_utilisation = (read_cpu_seconds(cluster) - initial_cpu) / IDLE_DURATION_S
        print(f"idle: {read_memory_mb(cluster, 'VmRSS'):.0f} MB, {cpu_utilisation:.2%} of a core")

        cluster.stop_node("b")
        cluster.stop_node("a")
        cluster.write_chain_scenario(link={"contacts": [[1e5, 2e5]]}).start_nodes(
            "a", "--start", str(time.time())
        )
        asyncio.run(fill_buffer(cluster, bundle_count))
        print(f"filled with {bundle_count} bundles: {read_memory_mb(cluster, 'VmHWM'):.0f} MB peak resident")
        cluster.kill_node("a")
        wall_s, cpu_s = measure_startup(cluster)
        assert asyncio.run(get_status(cluster))["buffer"]["bundles"] == bundle_count
        print(
            f"restart: {wall_s:.2f} s ({cpu_s:.2f} s of CPU), "
            f"{read_memory_mb(cluster, 'VmHWM'):.0f} MB peak resident"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
