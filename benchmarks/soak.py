"""Soak test: runs two chains of daemons at 1000x speed, and checks for memory, descriptor and disk leaks.

    python -m benchmarks.soak [MINUTES]

Contacts open and close, links lose packets, buffers fill, bundles expire, applications connect, metrics are
scraped, and the relays reload their plan.
"""

import asyncio
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dtnd import connect
from dtnd.daemon.client import Refused
from tests.cluster import Cluster

SPEED = 1000
ROUTERS = "cgr", "epidemic"
SAMPLE_INTERVAL_S = 5
MAX_GROWTH = {"memory MB": 2.0, "descriptors": 2, "disk MB": 2.0}
"""The permitted increase of each resource's peak, from the second quarter of the run to the last."""


def measure_resources(cluster: Cluster, name):
    """Return node `name`'s current use of each resource in MAX_GROWTH."""
    proc_directory = Path(f"/proc/{cluster.processes[name].pid}")
    fields = dict(line.split(":") for line in (proc_directory / "status").read_text().splitlines())
    files = [path for path in cluster.get_state_directory(name).rglob("*") if path.is_file()]
    return {
        "memory MB": int(fields["RssAnon"].split()[0]) * 1024 / 1e6,
        "descriptors": len(os.listdir(proc_directory / "fd")),
        "disk MB": sum(path.stat().st_blocks for path in files) * 512 / 1e6,
    }


async def exercise_application_api(cluster: Cluster):
    """Send bundles from node a, one of them to a service with no receiver, and receive at node c."""
    with suppress(Refused):
        async with connect(cluster.get_state_directory("a")) as node:
            await node.send_batch("ipn:3.7", [os.urandom(2000)] * 10, lifetime=20_000, timeout=0)
            await node.send("ipn:3.8", b"not received by apps", lifetime=5000, timeout=0)
    async with connect(cluster.get_state_directory("c")) as node:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                async for _ in node.receive(7):
                    pass


def start_chain(directory, router) -> Cluster:
    """Start a three-node chain that uses `router`, with lossy periodic links and two-way traffic."""
    directory.mkdir()
    flow = {"size": ["1 kB", "20 kB"], "interval": ["1s", "120s"], "lifetime": "20000s"}
    return (
        Cluster(directory)
        .write_chain_scenario(
            "abc",
            link={"contacts": [[0, 1500]], "rate": "1 Mbit/s"},
            defaults={"router": router, "buffer": "1 MB"},
            proxy_options={"loss": 0.02, "duplicate": 0.01, "reorder": 0.01},
            keyed=True,
            speed=SPEED,
            repeat=4000,
            duration=20_000,  # The run record stores a row for each message until then.
            traffic=[flow | {"from": "a", "to": "c"}, flow | {"from": "c", "to": ["a", "b"]}],
        )
        .start_nodes(None, "--start", str(time.time()))
    )


def main(minutes):
    """Run for `minutes`, and return exit status 1 if any resource grew by more than MAX_GROWTH."""
    samples, is_stable = {}, True
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        clusters = {r: stack.enter_context(closing(start_chain(Path(directory, r), r))) for r in ROUTERS}
        start_time = time.monotonic()
        for step in range(1, int(minutes * 60 / SAMPLE_INTERVAL_S) + 1):
            time.sleep(max(0, start_time + step * SAMPLE_INTERVAL_S - time.monotonic()))
            for router, cluster in clusters.items():
                for name in cluster.addresses:
                    assert cluster.processes[name].poll() is None, cluster.read_log(name)[-3000:]
                    samples.setdefault((router, name), []).append(measure_resources(cluster, name))
                    cluster.scrape_metric(name, "dtnd_buffer_bundles")
                asyncio.run(exercise_application_api(cluster))
                if step % 12 == 0:
                    cluster.processes["b"].send_signal(signal.SIGHUP)
            if step % 12 == 0:
                print(
                    *(f"{rows[-1]['memory MB']:.1f}/{rows[-1]['disk MB']:.1f}" for rows in samples.values()),
                    file=sys.stderr,
                )
        for (router, name), rows in samples.items():
            quarter, details = len(rows) // 4, []
            for key, max_growth in MAX_GROWTH.items():
                early_peak, late_peak = (
                    max(row[key] for row in part) for part in (rows[quarter : 2 * quarter], rows[-quarter:])
                )
                is_stable &= late_peak - early_peak <= max_growth
                details.append(f"{key} {early_peak:.4g} -> {late_peak:.4g}")
            counters = clusters[router].run_status_command(name)["books"]
            details.append(
                f"{counters['created'] + counters['received']} copies, dropped {counters['dropped']}"
            )
            print(f"{router} {name}: {'; '.join(details)}")
    print("resource use is stable" if is_stable else "RESOURCE USE GREW")
    return 0 if is_stable else 1


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 30))
