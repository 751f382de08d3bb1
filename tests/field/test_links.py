"""Link and contact failures known from other DTN implementations. README.md lists them all."""

import asyncio
import json
import math
import time

import pytest

from dtnd import connect
from dtnd.agent.routes import RouteSearch
from dtnd.testbed.shapers import delay_line
from tests.agent.simulation_run import SimulationRun, build_link, build_network, build_traffic
from tests.interop.wireshark import read_packet_fields
from tests.support import run_cli


class ManualClockShaper(delay_line.UserspaceShaper):
    """The base class of the relay and TUN shapers, on a simulated clock."""

    process_events = read_kernel_counters = None

    def __init__(self, links, monkeypatch):
        super().__init__(build_network(links, []), 0.0)
        self.lines = {pair: self.add_delay_line(pair) for pair in ((1, 2), (2, 1))}
        self.now = 0.0
        monkeypatch.setattr(delay_line, "time", self)

    def time(self):
        return self.now

    def transmit_packets(self, pair, times, size=1000):
        """Send a packet of `size` bytes over link `pair` at each of `times`, and return the arrival times."""
        arrival_times = []
        for send_time in times:
            self.enqueue_packets(
                self.lines[pair], send_time, bytes(size), size, 0, lambda *_: arrival_times.append(self.now)
            )
        while (release_time := self.send_due_packets()) < math.inf:
            self.now = release_time
        self.now = 0.0
        return arrival_times


@pytest.mark.parametrize(
    ("ready_time", "is_in_window"), [(10.0, True), (math.nextafter(20, 0), True), (20.0, False)]
)
def test_router_simulator_and_shaper_agree_on_a_windows_end(monkeypatch, ready_time, is_in_window):
    links = [{"between": ["a", "b"], "delay": 1, "contacts": [[10, 20], [100, 110]]}]
    arrival = pytest.approx(ready_time + 1 if is_in_window else 101)
    assert RouteSearch(build_network(links, []), 1).find_routes(ready_time)[2].arrival == arrival
    assert SimulationRun(links, [build_traffic("ab", start=ready_time)]).delivery_times == [arrival]
    assert (
        ManualClockShaper(links, monkeypatch).transmit_packets((1, 2), [ready_time])
        == [arrival] * is_in_window
    )


def test_a_lossless_link_keeps_20000_packets_in_flight_for_20_minutes(monkeypatch):
    send_times = [index / 100 for index in range(20_000)]
    arrival_times = ManualClockShaper([build_link("ab", delay="20min")], monkeypatch).transmit_packets(
        (1, 2), send_times
    )
    assert arrival_times == pytest.approx([time + 1200.001 for time in send_times], abs=1e-6)


def test_each_direction_has_its_own_rate_and_delay(monkeypatch):
    links = [
        {"from": "a", "to": "b", "rate": "8 Mbit/s", "delay": 2},
        {"from": "b", "to": "a", "rate": "80 kbit/s", "delay": 30},
    ]
    shaper = ManualClockShaper(links, monkeypatch)
    assert shaper.transmit_packets((1, 2), [0] * 50)[-1] == pytest.approx(2.05)
    assert shaper.transmit_packets((2, 1), [0] * 50)[-1] == pytest.approx(35)
    forward_time, return_time = (
        SimulationRun(links, [build_traffic(node_pair, size=50_000)]).delivery_times[0]
        for node_pair in ("ab", "ba")
    )
    assert (forward_time - 2, return_time - 30) == pytest.approx((0.05, 5), rel=0.05)


@pytest.mark.slow
async def test_a_reachable_neighbour_gets_nothing_until_its_contact_opens(cluster):
    """No shaper enforces the plan, and the link from b to a is always up."""
    contact_start, start, capture = 15, time.time(), cluster.directory / "b.pcap"
    links = [{"from": "a", "to": "b", "contacts": [[contact_start, 1000]]}, {"from": "b", "to": "a"}]
    cluster.write_chain_scenario("ab", links=links).start_nodes(
        "b", "--start", str(start), "--capture", capture
    )
    cluster.start_nodes("a", "--start", str(start))
    async with (
        connect(cluster.get_state_directory("a")) as client_a,
        connect(cluster.get_state_directory("b")) as client_b,
        asyncio.timeout(90),
    ):
        await client_a.send("ipn:2.1", b"there")
        await client_b.send("ipn:1.1", b"back")
        assert [bundle.payload async for bundle in client_a.receive(1, 1)] == [b"back"]
        assert [bundle.payload async for bundle in client_b.receive(1, 1)] == [b"there"]
    cluster.stop_node("b")
    rows = read_packet_fields(capture, f"ip.src == {cluster.addresses['a']}", "frame.time_epoch")
    assert min(float(timestamp) for (timestamp,) in rows) >= start + contact_start - 0.01


@pytest.mark.slow
def test_testbed_run_measures_asymmetric_delays_and_reports_its_shaper(cluster):
    planned_delays = {("a", "b"): 1200, ("b", "a"): 600}
    links = [
        {"from": source, "to": destination, "delay": delay, "rate": "10 kbit/s"}
        for (source, destination), delay in planned_delays.items()
    ]
    traffic = [build_traffic(node_pair, 20, start=600, interval=10) for node_pair in planned_delays]
    cluster.write_chain_scenario("ab", links=links, traffic=traffic, duration=3600, speed=300)
    result = run_cli("run", cluster.scenario_path, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["shaper"], summary["delivered"]) == ("relay", 40)
    # The run itself fails if it lags by more than 0.25 s of wall-clock time.
    for link_summary in summary["links"]:
        assert (
            0
            <= link_summary["measured_delay_s"] - planned_delays[link_summary["from"], link_summary["to"]]
            < 0.25 * 300
        )
    assert len(summary["links"]) == 2
