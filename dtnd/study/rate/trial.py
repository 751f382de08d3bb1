"""Runs one case of the rate-control study on real kernels, and measures it."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import numpy as np

from dtnd.errors import UserError
from dtnd.scenario.network import Network
from dtnd.study.delivery_table import DeliveryTable
from dtnd.study.rate.cases import DEADLINE_SLACK_S, SHARED, URGENT_BYTES, Case
from dtnd.testbed.places.netns import NetnsBackend
from dtnd.testbed.run import run

_LAUNCH_TIME_S = 5.0
_MAX_RUN_QUEUE_WAIT_S = 0.003
"""The limit on the sender's mean wait for a CPU. It would misread a longer wait as queueing delay."""


class Measures(NamedTuple):
    """The results of one case. The field names are columns of runs.csv and keys of summary.json."""

    utilisation: float
    """The bytes that passed the bottleneck, divided by its capacity."""
    goodput: float
    """The payload of the delivered bundles, divided by the capacity."""
    queue_drops: float
    """In packets."""
    queue_delay_s: float
    urgent_latency_s: float
    """The median. An undelivered bundle counts with its age at the end of the run."""
    on_time: float
    """The fraction of urgent bundles that met their deadline."""
    rival: float
    """The goodput of the competing Reno flow, or 0 without one."""


class _RenoFlow:
    """A kernel TCP connection that always has data, between the two nodes' hosts."""

    def __init__(self, sender: socket.socket, listener: socket.socket, start: float) -> None:
        self.received_bytes = 0
        self._sockets = [sender, listener]
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        Thread(target=self._send_data, args=(sender, listener.getsockname(), start), daemon=True).start()
        Thread(target=self._receive_data, args=(listener,), daemon=True).start()

    def _send_data(self, sender: socket.socket, address: tuple[str, int], start: float) -> None:
        time.sleep(max(0.0, start - time.time()))
        with suppress(OSError):
            sender.connect(address)
            while True:
                sender.sendall(bytes(1 << 16))

    def _receive_data(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self._sockets.append(connection := listener.accept()[0])
            while data := connection.recv(1 << 16):
                self.received_bytes += len(data)

    def close(self) -> None:
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()


def _read_scheduler_statistics(pid: int) -> tuple[float, int]:
    """Return the run-queue wait in seconds and the timeslice count of `pid`, or zeros without schedstat."""
    with suppress(OSError):
        _, nanoseconds, timeslice_count = map(int, Path(f"/proc/{pid}/schedstat").read_text().split())
        return nanoseconds / 1e9, timeslice_count
    return 0.0, 0


def _create_backend_class(case: Case, flows: list[_RenoFlow]) -> type[NetnsBackend]:
    """Return a `netns` backend for `case`. On the shared link it appends its Reno flow to `flows`."""

    class StudyBackend(NetnsBackend):
        _ready_nodes: frozenset[str] = frozenset()
        _initial_statistics = 0.0, 0

        def stop(self) -> None:
            for flow in flows:
                flow.close()  # After the shapers stop, the flow would be unshaped.
            seconds, timeslice_count = _read_scheduler_statistics(self._node_processes["a"].process.pid)
            mean_wait_s = (seconds - self._initial_statistics[0]) / max(
                1, timeslice_count - self._initial_statistics[1]
            )
            super().stop()
            if mean_wait_s > _MAX_RUN_QUEUE_WAIT_S:
                raise UserError(
                    f"the sender waited {mean_wait_s * 1000:.1f} ms per timeslice for a CPU, "
                    f"limit {_MAX_RUN_QUEUE_WAIT_S * 1000:g} ms; stop other work"
                )

        def launch_seconds(self) -> float:
            return _LAUNCH_TIME_S

        def launch(self, start: float) -> None:
            super().launch(start)
            if case.link == SHARED:
                assert self._lan
                hosts, address = self._lan.hosts, (self._lan.addresses["b"], 0)
                sockets = (
                    hosts["a"].call_inside(socket.socket),
                    hosts["b"].call_inside(lambda: socket.create_server(address)),
                )
                flows.append(_RenoFlow(*sockets, start + case.traffic_start_s - 2 * case.delay_s))

        def start_shaper(self, title: str, arguments: list[str], enter: Any = None) -> None:
            # Only the TUN shaper counts bytes and queueing delay.
            super().start_shaper(title, [*arguments[:-1], "--kind", "tun", arguments[-1]], enter)

        async def status(self, name: str) -> dict[str, Any] | None:
            """Poll a node only until it is ready, because dozens of cases share the CPUs."""
            if name not in self._ready_nodes and (status := await super().status(name)):
                self._ready_nodes |= {name}
                self._initial_statistics = _read_scheduler_statistics(self._node_processes["a"].process.pid)
                return status
            return None

        def close(self) -> None:
            for flow in flows:
                flow.close()
            super().close()

    return StudyBackend


def run_case(case: Case, network: Network) -> Measures:
    """Run `case` in network namespaces. Raise UserError if the host was too loaded for a valid result."""
    flows: list[_RenoFlow] = []
    outcome = run(network, _create_backend_class(case, flows))
    if outcome.interrupted:
        raise KeyboardInterrupt
    (link,) = (link for link in outcome.links if link["from"] == "a")
    delivered, censored_latencies, latencies = 0, [], []
    for bundles in DeliveryTable(outcome.records, outcome.until).iterate_created():
        delivered += int(bundles.size[bundles.delivered < np.inf].sum())
        urgent = bundles.select_rows(bundles.size == URGENT_BYTES)
        latencies += urgent.latency.tolist()
        censored_latencies += (np.minimum(urgent.delivered, outcome.until) - urgent.created).tolist()
    if not latencies:
        raise UserError(f"{network.name}: no urgent bundle was created; do not override the study's traffic")
    capacity_bytes = case.compute_capacity_bytes()
    return Measures(
        link["bytes"] / capacity_bytes,
        delivered / capacity_bytes,
        link["dropped"]["queue"],
        link["queue_delay_s"] or 0.0,
        float(np.median(censored_latencies)),
        float(np.mean(np.array(latencies) <= case.delay_s + DEADLINE_SLACK_S)),
        flows[-1].received_bytes / capacity_bytes if flows else 0.0,
    )
