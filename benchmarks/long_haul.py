"""Compares LTP with TCP Reno and BBR on five separate links with a 240 s delay, in real time. Needs root.

python benchmarks/long_haul.py [--seconds 2700] [--delay 240] [--out FILE.json]
"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.testbed.places.netns import NetnsBackend
from dtnd.testbed.run_directory import RunDirectory

RATE_BPS, BUNDLE_BYTES, BUFFER_SIZE = 2.5e6, 20_000, "400 MB"
RETRY_SYSCTLS = {"tcp_syn_retries": 30, "tcp_synack_retries": 30, "tcp_retries2": 60}
# Each value is (transport, IPv4 sysctls of both nodes).
CASES = {
    "ltp": ("ltp", {}),
    "reno": ("tcp-reno", {}),
    "bbr": ("tcp-bbr", {}),
    "reno-retries": ("tcp-reno", RETRY_SYSCTLS),
    "bbr-retries": ("tcp-bbr", RETRY_SYSCTLS),
}


def build_network(seconds: float, delay: float) -> Network:
    """Return one saturated link per case. The links are unauthenticated, so TCP needs no TLS round trip."""
    link = {"rate": f"{RATE_BPS:.0f} bit/s", "delay": delay, "open": True}
    traffic = {"size": BUNDLE_BYTES, "interval": BUNDLE_BYTES * 8 / RATE_BPS}
    data = {
        "duration": seconds,
        "defaults": {"buffer": BUFFER_SIZE},
        "nodes": {f"{case}.{end}": {} for case in CASES for end in "ab"},
        "links": [link | {"between": [f"{c}.a", f"{c}.b"], "transport": t} for c, (t, _) in CASES.items()],
        "traffic": [traffic | {"from": f"{case}.a", "to": f"{case}.b"} for case in CASES],
    }
    return Network(Scenario.model_validate(data), "long haul")


def set_sysctls(values: dict[str, int]) -> None:
    """Set IPv4 sysctls in the calling thread's network namespace."""
    for name, value in values.items():
        Path("/proc/sys/net/ipv4", name).write_text(str(value))


async def poll_link_metrics(backend: NetnsBackend, start: float, seconds: float) -> dict[str, dict[str, Any]]:
    """Poll each sender's status until `start + seconds`, and return its latest link metrics by case."""
    links: dict[str, dict[str, Any]] = {case: {} for case in CASES}
    while time.time() < start + seconds:
        await asyncio.sleep(min(30, start + seconds - time.time()))
        backend.check()
        now = time.time() - start
        for case in CASES:
            if status := await backend.status(f"{case}.a"):
                links[case] |= status["neighbours"][0]["gauges"] | status["neighbours"][0]["counts"]
                if links[case].get("tcp_established"):
                    links[case].setdefault("session_by_s", round(now))
        print(f"{now:.0f} s", json.dumps(links), file=sys.stderr)
    return links


def summarise_case(backend: NetnsBackend, case: str, seconds: float) -> dict[str, Any]:
    """Return the deliveries of `case` within `seconds`.

    `filled` is the link utilisation by payload after the first arrival, excluding that arrival.
    """
    delivered = backend.record(f"{case}.b").delivered
    arrival_times = [arrival for arrival in delivered.time if arrival <= seconds]
    first_arrival = min(arrival_times, default=None)
    later_count = sum(arrival > first_arrival for arrival in arrival_times) if first_arrival else 0
    return {
        "bundles": len(arrival_times),
        "delivered_bytes": len(arrival_times) * BUNDLE_BYTES,
        "first_arrival_s": first_arrival,
        "filled": later_count * BUNDLE_BYTES * 8 / RATE_BPS / (seconds - first_arrival)
        if first_arrival
        else 0.0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2700)
    parser.add_argument("--delay", type=float, default=240)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    network = build_network(options.seconds, options.delay)
    with (
        closing(RunDirectory(network)) as run_directory,
        closing(NetnsBackend(network, run_directory)) as backend,
    ):
        backend.prepare()
        assert backend._lan
        for name, host in backend._lan.hosts.items():
            host.call_inside(lambda name=name: set_sysctls(CASES[name[:-2]][1]))  # type: ignore[misc]
        start = time.time() + 5 * backend.launch_seconds()
        backend.launch(start)
        time.sleep(start - time.time())
        if backend.reports() is None:
            sys.exit("the shapers were not ready at scenario time 0; reduce the machine's load and retry")
        senders = asyncio.run(poll_link_metrics(backend, start, options.seconds))
        backend.stop()
        cases = {
            case: summarise_case(backend, case, options.seconds) | {"sender": senders[case]} for case in CASES
        }
        shaper_reports = backend.reports()
    if options.out:
        options.out.write_text(json.dumps({"cases": cases, "shapers": shaper_reports}, indent=1))
    for case, result in cases.items():
        first_arrival = f"{result['first_arrival_s']:.0f} s" if result["bundles"] else "never"
        print(
            f"{case:13} first arrival {first_arrival:>7}  "
            f"{result['delivered_bytes']:>13,} B  {result['filled']:.2%}"
        )


if __name__ == "__main__":
    main()
