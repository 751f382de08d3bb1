"""Measures the accuracy of the link shapers. Run from the repository root:

    python -m benchmarks.shapers bursts          each shaper's lateness under 600 Mbit/s bursts
    python -m benchmarks.shapers long KIND       Mars delays at speed 1, in 23 minutes; KIND is netem or tun
    python -m benchmarks.shapers bundle KIND     one bundle between two daemons, with a 240 s delay

All but the relay need root. Traffic stays on loopback, or in network namespaces created for the run.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from dtnd.link.model import MAX_DATAGRAM_BYTES, UDP_OVERHEAD
from dtnd.scenario import save
from dtnd.testbed.places.local import claim_addresses
from tests.support import wait_until
from tests.testbed.shaper_harness import (
    PORT,
    ShaperHarness,
    open_udp_socket,
    read_pending_datagrams,
    receive_datagrams,
    send_gso_batch,
)

RATE_BPS = 2.5e6
PACKET_BITS = (MAX_DATAGRAM_BYTES + UDP_OVERHEAD) * 8


@contextmanager
def open_shaper_fixture(kind) -> Iterator[ShaperHarness]:
    """Yield two namespaces joined by a link for the shaper `kind`, and remove them afterwards."""
    with tempfile.TemporaryDirectory() as directory, closing(ShaperHarness(Path(directory), kind)) as fixture:
        yield fixture


def sleep_until(deadline):
    time.sleep(max(0, deadline - time.time()))


def send_paced(sock, destination, rate, seconds, batch_size):
    """Send batches of `batch_size` datagrams at `rate` bit/s for `seconds`. Return the datagram count.

    After a stall it catches up by at most 50 ms, so that it does not send a burst.
    """
    sent, next_send_time, end = 0, time.time(), time.time() + seconds
    while next_send_time < end:
        sleep_until(next_send_time)
        send_gso_batch(sock, destination, [bytes(MAX_DATAGRAM_BYTES)] * batch_size)
        sent += batch_size
        next_send_time = max(next_send_time, time.time() - 0.05) + batch_size * PACKET_BITS / rate
    return sent


def measure_delay(kind, seconds):
    """Send one datagram over a link with a delay of `seconds`, and return the planned and measured delays."""
    with open_shaper_fixture(kind) as fixture:
        fixture.write_scenario({"rate": "2.5 Mbit/s", "delay": seconds})
        fixture.start_shaper()
        sent = fixture.send_datagram(b"x")
        sleep_until(sent + seconds - 5)
        ((arrival_time, _),) = receive_datagrams(fixture.udp_sockets["b"], 1)
        time.sleep(3)
        return {
            "planned_s": seconds,
            "took_s": arrival_time - sent,
            "shaper_says_s": fixture.read_link_measurements()["measured_delay_s"],
        }


def measure_saturated_link(kind):
    """Return the arrivals on a link whose contact ends with a full bandwidth-delay product in flight."""
    with open_shaper_fixture(kind) as fixture:
        start = time.time() + 120
        fixture.write_scenario({"rate": "2.5 Mbit/s", "delay": 240, "contacts": [[0, 241]]})
        fixture.start_shaper(start=start)
        sleep_until(start)
        sent = send_paced(fixture.udp_sockets["a"], (fixture.addresses["b"], PORT), RATE_BPS, 240, 4)
        sleep_until(start + 245)
        fixture.send_datagram(b"after the window")
        sleep_until(start + 500)
        arrivals = [timestamp - start for timestamp, _ in read_pending_datagrams(fixture.udp_sockets["b"])]
        return {
            "sent": sent,
            "arrived": len(arrivals),
            "arrived_after_the_window": sum(arrival > 241 for arrival in arrivals),
            "first_s": arrivals[0],
            "last_s": arrivals[-1],
            "dropped": fixture.read_link_measurements()["dropped"],
        }


def benchmark_long_delays(kind):
    """Run the 240 s delay, 1340 s delay and saturated-link measurements concurrently, and print each."""
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(measure_delay, kind, 240),
            pool.submit(measure_saturated_link, kind),
            pool.submit(measure_delay, kind, 1340),
        ]
        for future in futures:
            print(json.dumps(future.result()), flush=True)


def benchmark_bundle(kind):
    """Send one 75 kB bundle between two daemons over a 240 s delay, and print its latency."""
    from dtnd.scenario.load import load
    from dtnd.testbed.keys import write_keys

    with open_shaper_fixture(kind) as fixture:
        fixture.write_scenario({"rate": "2.5 Mbit/s", "delay": 240})
        write_keys(load(fixture.scenario_path), lambda name: fixture.directory / name / "keys")
        start, payload, inbox = time.time(), fixture.directory / "payload", fixture.directory / "inbox"
        payload.write_bytes(os.urandom(75_000))
        for name in "ab":
            fixture.start_shaper(name, start)
            fixture.spawn_cli(
                name,
                "node",
                fixture.scenario_path,
                name,
                "--state",
                fixture.directory / name,
                "--start",
                start,
            )
            status = ["status", "--state", fixture.directory / name]
            wait_until(
                lambda name=name, status=status: (
                    not fixture.spawn_cli(name, *status, stdout=subprocess.DEVNULL).wait()
                ),
                600,
            )
        receiver = fixture.spawn_cli(
            "b", "recv", "--state", fixture.directory / "b", 1, "--out", inbox, "--count", 1
        )
        assert (
            fixture.spawn_cli("a", "send", "--state", fixture.directory / "a", "ipn:2.1", payload).wait() == 0
        )
        accept_time = time.time()
        assert receiver.wait(600) == 0
        (file,) = inbox.iterdir()
        is_intact = file.read_bytes() == payload.read_bytes()
        print(
            json.dumps(
                {
                    "took_s": file.stat().st_mtime - accept_time,
                    "intact": is_intact,
                    "link": fixture.read_link_measurements(),
                }
            )
        )


def measure_burst(sender, destination, receiver):
    """Send 600 Mbit/s for 3 s in GSO batches of 44, over a 1 s delay. Return arrival counts and times."""
    start_time = time.time()
    sent = send_paced(sender, destination, RATE_BPS * 240, 3, 44)
    time.sleep(3)
    arrivals = [timestamp for timestamp, _ in read_pending_datagrams(receiver)]
    return {
        "sent": sent,
        "arrived": len(arrivals),
        "first_s": arrivals[0] - start_time,
        "median_s": statistics.median(arrivals) - start_time,
    }


def benchmark_bursts():
    """Print the result of `measure_burst` through the relay shaper and through the host shaper."""
    link = {"rate": "2.5 Mbit/s", "delay": 240}
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as lock_socket:
        first_address, scenario, report = (
            claim_addresses(lock_socket),
            Path(directory, "s.toml"),
            Path(directory, "r.json"),
        )
        a, b = ({"listen": str(first_address + n), "address": str(first_address + n + 1)} for n in (1, 3))
        links = [{"between": ["a", "b"]} | link]
        scenario.write_text(save.format_scenario({"speed": 240, "nodes": {"a": a, "b": b}, "links": links}))
        command = [sys.executable, "-m", "dtnd.testbed.shapers.relay", scenario, str(time.time()), report]
        with subprocess.Popen(command) as relay:
            try:
                wait_until(report.exists, 120)
                result = measure_burst(
                    open_udp_socket(a["listen"], 1113),
                    (b["address"], 1113),
                    open_udp_socket(b["listen"], 1113),
                )
            finally:
                relay.terminate()
        print("relay", json.dumps(result | json.loads(report.read_text())["links"][0]))
    with open_shaper_fixture("auto") as fixture:
        fixture.write_scenario(link, speed=240)
        fixture.start_shaper()
        result = measure_burst(
            fixture.udp_sockets["a"], (fixture.addresses["b"], PORT), fixture.udp_sockets["b"]
        )
        print("host", json.dumps(result | fixture.read_link_measurements()))


if __name__ == "__main__":
    {"bursts": benchmark_bursts, "long": benchmark_long_delays, "bundle": benchmark_bundle}[sys.argv[1]](
        *sys.argv[2:]
    )
