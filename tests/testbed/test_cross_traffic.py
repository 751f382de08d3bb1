"""Simulated cross traffic in a user-space shaper's bottleneck queue."""

import math
import time

import pytest

from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan, Window
from dtnd.scenario.validation import validate_table
from dtnd.testbed.shapers.delay_line import UserspaceShaper


class SocketlessShaper(UserspaceShaper):
    def process_events(self, readable, polled_at): ...
    def read_kernel_counters(self): ...


def offer_packets(rate, cross_traffic, seconds=20):
    """Offer 1,500-byte packets at `rate` bit/s to a 2 Mbit/s link, and return the link's measurements."""
    link = {"between": ["a", "b"], "rate": "2 Mbit/s", "cross_traffic": cross_traffic}
    scenario = validate_table(Scenario, {"nodes": {"a": {}, "b": {}}, "links": [link]}, "")
    shaper = SocketlessShaper(Network(scenario, "test"), time.time() + 1000)
    line = shaper.add_delay_line((1, 2))
    for index in range(int(seconds * rate / 12_000)):
        shaper.enqueue_packets(line, shaper.start + index * 12_000 / rate, bytes(1500), 1500, 0, print)
    return line.statistics.to_dict()


def test_light_cross_traffic_adds_queueing_delay_but_no_drops():
    baseline, loaded = offer_packets(1e6, []), offer_packets(1e6, [{"rate": "0.7 Mbit/s"}])
    assert baseline["queue_delay_s"] == 0
    assert loaded["lost"] == 0
    assert 0.002 < loaded["queue_delay_s"] < 0.05
    assert baseline["bytes"] == loaded["bytes"] == 1666 * 1500


def test_heavy_cross_traffic_causes_drops_only_while_it_is_active():
    report = offer_packets(
        2e6, [{"start": 5, "end": 10, "rate": "1 Mbit/s"}, {"start": 30, "rate": "9 Mbit/s"}]
    )
    # The load exceeds the capacity by 625 kB. The queue absorbs part, and part is dropped cross traffic.
    assert report["dropped"]["queue"] == pytest.approx(200, abs=180)


def test_cross_traffic_resumes_when_a_plan_update_adds_a_contact():
    link = {"between": ["a", "b"], "contacts": [[0, 1]], "cross_traffic": [{"rate": "4 Mbit/s"}]}
    data = {"nodes": {"a": {}, "b": {}}, "links": [link | {"rate": "2 Mbit/s", "queue": 100_000}]}
    shaper = SocketlessShaper(Network(validate_table(Scenario, data, ""), "test"), time.time() + 1000)
    line, window = shaper.add_delay_line((1, 2)), Window(10, math.inf, 2e6)
    shaper.apply_plan_update(Plan({(1, 2): [window]}), 10)
    line.cross_traffic.advance_to(20)
    assert line.bottleneck.get_backlog_bytes(window, 20) == pytest.approx(100_000, rel=0.1)
