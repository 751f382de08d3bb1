"""Measures the throughput of ION and HDTN with their native traffic generators, in a network namespace."""

import ctypes
import os
import re
import resource
import signal
import socket
import threading
import time
from bisect import bisect_left
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.hdtn import Hdtn
from benchmarks.peers.ion import Ion
from benchmarks.peers.peer_node import PeerLink
from dtnd.system.socket_options import SO_RCVBUFFORCE

_PIDFD_GETFD = 438
_BUFFER_BYTES = 16 << 20
_MAX_UNACKNOWLEDGED_BYTES = 8_000_000
"""dtnd's limit of unacknowledged bytes on an equivalent link. It fits in the receive buffer."""
_TRIM_FRACTION = 0.02
"""The fraction of bytes excluded from timing at each end, to omit session setup and late packets."""


class ThroughputWorkload(NamedTuple):
    transport: str
    hops: int
    store: bool = False


class ThroughputResult(NamedTuple):
    bundles_per_s: float
    cpu_us_per_bundle: float
    lost: int = 0


class LoopbackMonitor(threading.Thread):
    """Samples the loopback byte counter, to time transfers without process start-up and shutdown."""

    def __init__(self):
        super().__init__(daemon=True)
        self.samples, self._is_running = [], True
        self.start()

    def run(self):
        while self._is_running:
            counters = Path("/proc/thread-self/net/dev").read_text()
            self.samples.append((time.monotonic(), int(re.search(r"lo: *(\d+)", counters)[1])))
            time.sleep(0.01)

    def close(self):
        self._is_running = False
        self.join()

    def wait_until_idle(self, after=0.0):
        """Wait until the monotonic time `after`, and until the last 100 samples show at most 20 kB."""
        while time.monotonic() < after or len(self.samples) < 100 or self._count_recent_bytes() > 20_000:
            time.sleep(0.1)

    def _count_recent_bytes(self):
        return self.samples[-1][1] - self.samples[-100][1]

    def compute_duration(self, start=0.0, end=float("inf")):
        """Return the seconds taken by the traffic between the monotonic times `start` and `end`."""
        times, counts = zip(*(sample for sample in self.samples if start <= sample[0] < end), strict=True)
        margin = (counts[-1] - counts[0]) * _TRIM_FRACTION
        first, last = bisect_left(counts, counts[0] + margin), bisect_left(counts, counts[-1] - margin)
        if last <= first:
            raise RuntimeError(f"only {counts[-1] - counts[0]} bytes crossed the link, too few to time")
        return (times[last] - times[first]) / (1 - 2 * _TRIM_FRACTION)


def _iter_peer_processes():
    """Yield the /proc directory of each other process in this namespace. All are our descendants."""
    network = os.readlink("/proc/thread-self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int(process.name) != os.getpid() and os.readlink(process / "ns/net") == network:
                yield process


def read_cpu_seconds():
    """Return the CPU seconds used by the third-party processes, including those that have exited."""
    ticks = 0
    for process in _iter_peer_processes():
        with suppress(OSError):
            ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK") + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def enlarge_receive_buffers():
    """Set the peers' UDP receive buffers to the size that dtnd requests, without changing a host setting.

    Neither peer sets the size, and with the kernel's default both lose most of a large block.
    """
    syscall = ctypes.CDLL(None).syscall
    for process in _iter_peer_processes():
        with suppress(FileNotFoundError, ProcessLookupError), ExitStack() as stack:
            stack.callback(os.close, pidfd := os.pidfd_open(int(process.name)))
            for path in list((process / "fd").iterdir()):
                if (
                    path.is_socket()
                    and (duplicate_fd := syscall(_PIDFD_GETFD, pidfd, int(path.name), 0)) >= 0
                ):
                    with socket.socket(fileno=duplicate_fd) as peer_socket:
                        if peer_socket.type == socket.SOCK_DGRAM:
                            peer_socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _BUFFER_BYTES)


def _build_link(workload, number, neighbour, reachable_nodes=(), contact_start_s=0):
    return PeerLink(
        neighbour,
        workload.transport,
        2000 + 10 * number + neighbour,
        2000 + 10 * neighbour + number,
        reachable_nodes,
        contact_start_s,
    )


def _parse_logged_number(pattern, log):
    """Return the number that follows `pattern` and a colon in `log`."""
    if not (match := re.search(pattern + r": *([\d.]+)", log)):
        raise RuntimeError(f"no '{pattern}' in a log that ends:\n{log[-2000:]}")
    return float(match[1])


def measure_hdtn(build, directory, workload, size, seconds, pipeline=None):
    """Measure HDTN from bpgen-async to bpsink-async, through hdtn-one-process if there are two hops."""
    pipeline = pipeline or max(4, min(200, _MAX_UNACKNOWLEDGED_BYTES // size))
    with closing(Hdtn(build, directory, pipeline, margin_ms=200, batch=100)) as node:
        return _run_hdtn_load(node, workload, size, seconds)


def _run_hdtn_load(node, workload, size, seconds):
    """Send bundles of `size` bytes through HDTN for `seconds`, and return the `ThroughputResult`."""
    sink_number, contact_start_s = workload.hops + 1, (seconds + 10) * workload.store
    sink = node.start_sink("bpsink-async", sink_number, _build_link(workload, sink_number, sink_number - 1))
    drain_start_time = time.monotonic() + contact_start_s
    if workload.hops == 2:
        node.start_router(
            2, [_build_link(workload, 2, 1)], [_build_link(workload, 2, 3, contact_start_s=contact_start_s)]
        )
        time.sleep(2)  # HDTN stores arriving bundles until its router has loaded the plan.
    enlarge_receive_buffers()
    with closing(LoopbackMonitor()) as monitor:
        start_time = time.monotonic()
        cpu_s, load = read_cpu_seconds(), ("--bundle-size", size, "--bundle-rate", 0, "--duration", seconds)
        source = node.start_source("bpgen-async", 1, _build_link(workload, 1, 2), sink_number, *load)
        node.wait_for_log("source", "up and running")
        enlarge_receive_buffers()
        source.wait(seconds + 120)
        monitor.wait_until_idle(start_time + (contact_start_s + 2) * workload.store)
        cpu_s = read_cpu_seconds() - cpu_s
    sink.send_signal(signal.SIGINT)
    sink.wait(60)
    sent_count, count = (
        _parse_logged_number("bundle_count", node.read_log("source")),
        _parse_logged_number("Version7Rx", node.read_log("sink")),
    )
    if not count:
        raise RuntimeError("nothing reached bpsink-async")
    elapsed_s = (
        monitor.compute_duration(end=drain_start_time) + monitor.compute_duration(drain_start_time)
        if workload.store
        else monitor.compute_duration()
    )
    return ThroughputResult(count / elapsed_s, cpu_s / count * 1e6, int(sent_count - count))


def measure_ion(prefix, directory, workload, size, seconds, bytes_per_s=200_000_000):
    """Measure ION from bpdriver to bpcounter, with a bundle count that takes about `seconds`."""
    sink_number, contact_start_s = workload.hops + 1, (6 * seconds + 12) * workload.store
    count = int(seconds * min(8000, 30e6 / size))
    sessions = max(4, _MAX_UNACKNOWLEDGED_BYTES // max(size, 100_000))
    with ExitStack() as stack:
        nodes = {}
        for number in range(sink_number, 0, -1):
            links = [_build_link(workload, number, number - 1)] * (number > 1)
            if number < sink_number:
                links.append(
                    _build_link(
                        workload,
                        number,
                        number + 1,
                        (sink_number,) * (number + 1 < sink_number),
                        contact_start_s * (number == 2),
                    )
                )
            if number == 2:
                drain_start_time = time.monotonic() + contact_start_s
            nodes[number] = stack.enter_context(
                closing(Ion(prefix, directory / str(number), number, links, bytes_per_s, sessions))
            )
        sink = nodes[sink_number]
        sink.run(f"bpcounter ipn:{sink_number}.1 {count} &")
        time.sleep(2)
        enlarge_receive_buffers()
        with closing(LoopbackMonitor()) as monitor:
            cpu_s = read_cpu_seconds()
            # Extra bundles fill the last measured LTP block, which would otherwise wait for its timer.
            total_count = count + 2 * 100_000 // (size + 50)
            nodes[1].run(f"bpdriver {total_count} ipn:1.2 ipn:{sink_number}.1 -{size} t3600 &")
            sink.wait_for_log("shell", "Total bytes", contact_start_s + 60 * seconds)
            cpu_s = read_cpu_seconds() - cpu_s
        elapsed_s = _parse_logged_number(r"Time \(seconds\)", sink.read_log("shell"))
    if workload.store:
        elapsed_s += monitor.compute_duration(end=drain_start_time - 1) * count / total_count
    return ThroughputResult(count / elapsed_s, cpu_s / total_count * 1e6)
