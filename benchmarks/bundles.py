"""Measures a relay's CPU time per bundle for several encodings, and a large file transfer over two hops.

Run from the repository root: python benchmarks/bundles.py [MEGABYTES]
"""

import filecmp
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import cbor2

sys.path.insert(0, str(Path(__file__).parents[1]))

from dtnd.agent.expiring_ids import ExpiringIdSet
from dtnd.processing.clock import Clock
from dtnd.processing.decoding import BundleDecoder
from dtnd.processing.forwarding import BundleRewriter
from dtnd.processing.incarnations import IncarnationIndex
from dtnd.processing.node_directory import NodeDirectory
from dtnd.scenario.load import load
from dtnd.storage.database import Database
from dtnd.storage.recovery import repair_store
from dtnd.wire import bundle as bp
from dtnd.wire.eid import NONE, Ipn
from tests.cluster import Cluster
from tests.support import DTND

# Each value is (bundles per LTP block, CRC type, extension block contents by block type).
ENCODINGS = {
    "dtnd, 1000 per block": (1000, bp.CRC32C, {bp.ORIGIN: [5, 1]}),
    "hop count, 1000 per block": (1000, bp.CRC32C, {bp.HOP_COUNT: [100, 1]}),
    "hop count, one per block (HDTN)": (1, bp.CRC32C, {bp.HOP_COUNT: [100, 1]}),
    "CRC-16, previous node and age (ION)": (1, bp.CRC16, {bp.PREVIOUS_NODE: [2, [1, 0]], bp.BUNDLE_AGE: 5}),
}


def measure_relay_cost(cluster: Cluster) -> None:
    """Print the CPU time to decode and re-encode one bundle of each of ENCODINGS."""
    network = load(str(cluster.scenario_path), {})
    clock = Clock(time.time(), network, None)
    repair_store(cluster.directory)
    with Database(cluster.directory) as database:
        incarnations = IncarnationIndex(ExpiringIdSet(), database)
    decoder, cpu_times = BundleDecoder(NodeDirectory(network, None), 2, incarnations, clock), []
    rewriter = BundleRewriter(decoder, clock, 2)
    for name, (bundle_count, crc, contents) in ENCODINGS.items():
        blocks = b"".join(
            bp.encode_block(block_type, block_type, 0, crc, cbor2.dumps(c))
            for block_type, c in contents.items()
        )
        primary = bp.Primary(0, crc, Ipn(3, 1), Ipn(1, 1), NONE, clock.to_dtn_time_ms(0), 0, 10**7)
        data = b"".join(
            bp.encode(primary._replace(sequence=300 + n), bytes(1000), blocks) for n in range(bundle_count)
        )

        def relay_block(data: bytes = data) -> None:
            encoded = decoder.decode_block(data, 0, 0, 0)
            if rewriter.needs_rewriting(encoded.bundles):
                b"".join(rewriter.rewrite_bundles(encoded, 0, False))

        cpu_times.append(
            min(timeit.repeat(relay_block, timer=time.process_time, number=5000 // bundle_count)) / 5000
        )
        print(f"{name:<38}{cpu_times[-1] * 1e6:6.1f} us {cpu_times[-1] / cpu_times[0]:6.1f} times the first")


def measure_file_transfer(cluster: Cluster, megabytes: int) -> None:
    """Send a file from node a to node c, and print the CPU time and peak memory of every process."""
    input_path, output_directory = cluster.directory / "input", cluster.directory / "out"
    with input_path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(1_000_000))
    cluster.start_nodes()
    for command, name, *arguments in [
        ("send", "a", "ipn:3.1", input_path),
        ("recv", "c", "1", "--out", output_directory, "--count=1"),
    ]:
        start_time = time.monotonic()
        process = subprocess.Popen(
            [*DTND, command, "--state", cluster.get_state_directory(name), *arguments],
            stdout=subprocess.DEVNULL,
        )
        print(
            f"{command:<8}{wait_for_resource_usage(process)}, {time.monotonic() - start_time:.1f} s elapsed"
        )
    assert filecmp.cmp(input_path, next(output_directory.iterdir()), shallow=False)
    for name, process in cluster.processes.items():
        process.terminate()
        print(f"node {name:<3}{wait_for_resource_usage(process)}")


def wait_for_resource_usage(process: "subprocess.Popen[bytes]") -> str:
    """Wait for `process` to exit, and return its CPU time and peak resident memory as text."""
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss * 1024 / 1e6:.0f} MB resident"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        megabytes = int(sys.argv[1]) if sys.argv[1:] else 1000
        cluster = Cluster(Path(directory)).write_chain_scenario(
            "abc", defaults={"buffer": f"{2 * megabytes} MB"}
        )
        try:
            measure_relay_cost(cluster)
            measure_file_transfer(cluster, megabytes)
        finally:
            cluster.close()
