"""Measures the forwarding throughput of dtnd, HDTN and ION, one after another on the same workload.

    python -m benchmarks.forwarding [--hdtn BUILD] [--ion PREFIX] [--path NAME ...] [--size BYTES ...]

BUILD is the build directory within HDTN's source, and PREFIX is where ION is installed. Both need root.
Bundles are counted at the receiving application. Only dtnd syncs its disk; stores are under TMPDIR.
All three get 1400-byte segments, 16 MB socket buffers, and up to about 8 MB unacknowledged.

ltp-1, tcp-1   source to sink; for HDTN that is bpgen-async to bpsink-async, with no router and no disk
ltp-2          through a relay
store          fill a relay whose outgoing LTP link is down, then drain it; the rate is over both phases
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.peers import throughput
from benchmarks.peers.peer_node import enter_private_network
from benchmarks.peers.throughput import ThroughputResult, ThroughputWorkload
from dtnd.errors import UserError
from dtnd.scenario.units import format_bytes, parse_bytes
from dtnd.testbed.perf import measure_throughput

WORKLOADS = {
    "ltp-1": ThroughputWorkload("ltp", 1),
    "ltp-2": ThroughputWorkload("ltp", 2),
    "store": ThroughputWorkload("ltp", 2, True),
    "tcp-1": ThroughputWorkload("tcp", 1),
}
SIZES = [100, 1000, 75_000, 1_000_000]


def run_dtnd(is_keyed, workload: ThroughputWorkload, size, seconds) -> ThroughputResult:
    """Measure dtnd for `seconds` with bundles of `size` bytes, on authenticated links if `is_keyed`."""
    transport = "tcp-cubic" if workload.transport == "tcp" else workload.transport
    throughput_result = measure_throughput(size, workload.hops, transport, is_keyed, seconds, workload.store)
    return ThroughputResult(throughput_result.bundles_per_s, throughput_result.cpu_us_per_bundle)


def run_peer(peer, path, tuning, workload: ThroughputWorkload, size, seconds) -> ThroughputResult:
    """Measure the third-party implementation at `path`, in a private network namespace."""
    with tempfile.TemporaryDirectory() as directory, enter_private_network():
        return peer(
            path.resolve(), Path(directory) / "nodes", workload, size, seconds, *[tuning] * bool(tuning)
        )


def format_median_and_range(values, format_spec):
    """Return "MEDIAN (MIN to MAX)" of `values`, or just the value if there is one."""
    low, median, high = (
        format(v, format_spec) for v in (min(values), statistics.median(values), max(values))
    )
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def format_row(path, size, name, runs: dict[str, dict[int, ThroughputResult]], peers):
    """Return the table cells of implementation `name`. `runs` holds results by name and repetition.

    Ratios to `peers` are computed per repetition, since its runs are close together in time.
    """
    results = runs[name]
    cells = [
        path,
        format_bytes(size),
        name,
        format_median_and_range([run.bundles_per_s for run in results.values()], ",.0f"),
    ]
    cells.append(f"{statistics.median(run.cpu_us_per_bundle for run in results.values()):,.1f}")
    for peer in peers:
        peer_results = runs.get(peer, {}) if name not in peers else {}
        ratios = [
            run.bundles_per_s / peer_results[n].bundles_per_s
            for n, run in results.items()
            if n in peer_results
        ]
        cells.append(format_median_and_range(ratios, ".2f") if ratios else "")
    return [*cells, str(sum(run.lost for run in results.values()))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    parser.add_argument("--hdtn", type=Path, metavar="BUILD")
    parser.add_argument("--ion", type=Path, metavar="PREFIX")
    parser.add_argument("--path", nargs="+", action="extend", choices=WORKLOADS)
    parser.add_argument("--size", nargs="+", action="extend", type=parse_bytes, metavar="BYTES")
    parser.add_argument(
        "--links",
        nargs="*",
        choices=["open", "keyed"],
        default=["open", "keyed"],
        help="dtnd's link modes: unauthenticated, authenticated",
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N")
    parser.add_argument("--seconds", type=int, default=3, metavar="S", help="sending time of each run")
    parser.add_argument(
        "--hdtn-pipeline",
        type=int,
        metavar="N",
        help="maximum unacknowledged bundles; by default tuned to the size",
    )
    parser.add_argument("--ion-rate", type=int, metavar="N", help="ION's contact rate in bytes/s")
    parser.add_argument("--json", action="store_true", help="print every run")
    options = parser.parse_args()
    if (options.hdtn or options.ion) and os.geteuid():
        parser.error("--hdtn and --ion run in private network namespaces, which require root")
    if options.hdtn and not (options.hdtn / "module/hdtn_one_process/hdtn-one-process").exists():
        parser.error(f"--hdtn {options.hdtn}: missing module/hdtn_one_process/hdtn-one-process")
    if options.ion and not (options.ion / "bin/bpdriver").exists():
        parser.error(f"--ion {options.ion}: missing bin/bpdriver")

    peers = {}
    if options.hdtn:
        peers["HDTN"] = partial(run_peer, throughput.measure_hdtn, options.hdtn, options.hdtn_pipeline)
    if options.ion:
        peers["ION"] = partial(run_peer, throughput.measure_ion, options.ion, options.ion_rate)
    runners = {f"dtnd {links}": partial(run_dtnd, links == "keyed") for links in options.links} | peers
    header = [
        "path",
        "size",
        "node",
        "bundles/s",
        "CPU us per bundle",
        *(f"x {peer}" for peer in peers),
        "lost",
    ]
    table, raw_results, failure_count = [header, ["---"] * len(header)], [], 0
    for path in options.path or WORKLOADS:
        for size in options.size or SIZES:
            runs = defaultdict(dict)
            for repeat in range(options.repeats):
                for name, run in runners.items():
                    if name == "ION" and WORKLOADS[path].transport == "tcp":
                        continue  # ION 4.1.3 supports only TCPCLv3.
                    title = f"{path}, {format_bytes(size)}, {name}"
                    try:
                        result = run(WORKLOADS[path], size, options.seconds)
                    except (UserError, RuntimeError, TimeoutError, subprocess.TimeoutExpired) as error:
                        print(f"{title} failed: {error}", file=sys.stderr)
                        failure_count += 1
                        continue
                    runs[name][repeat] = result
                    raw_results.append(
                        {"path": path, "size": size, "node": name, "repeat": repeat} | result._asdict()
                    )
                    print(f"{title}: {result.bundles_per_s:,.0f} bundles/s", file=sys.stderr)
            table += [format_row(path, size, name, runs, peers) for name in runs]
    if options.json:
        print(json.dumps({"runs": raw_results, "failures": failure_count}))
    else:
        print("\n".join(f"| {' | '.join(cells)} |" for cells in table))
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
