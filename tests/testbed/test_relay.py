"""The relay shaper. Each test calls `process_events` itself, and so controls when packets are read."""

import http.client
import json
import math
import socket
import time
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dtnd.errors import UserError
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan, Window
from dtnd.testbed.places.local import claim_addresses
from dtnd.testbed.shapers.metrics import MetricsServer
from dtnd.testbed.shapers.relay import Relay
from tests.support import wait_until
from tests.testbed.shaper_harness import (
    open_udp_socket,
    read_pending_datagrams,
    receive_datagrams,
    send_gso_batch,
)

LTP_PORT, CONTROL_PORT = 1113, 1114


class RelayHarness:
    """A relay between the nodes `names` on loopback. `stack` closes it and its sockets."""

    def __init__(self, stack, links, names="ab", speed=1, **relay_options):
        self.stack = stack
        base = claim_addresses(stack.enter_context(socket.socket(socket.AF_UNIX)))
        nodes = {
            name: {"listen": str(base + 2 * index + 1), "address": str(base + 2 * index + 2)}
            for index, name in enumerate(names)
        }
        self.network = Network(Scenario.model_validate({"nodes": nodes, "links": links, "speed": speed}), "t")
        self.relay = stack.enter_context(closing(Relay(self.network, time.time(), **relay_options)))
        # The kernel enables timestamps asynchronously after the first socket requests them.
        time.sleep(0.05)

    def open_socket(self, name, port=LTP_PORT):
        return self.stack.enter_context(open_udp_socket(self.network.nodes[name].listen, port))

    def get_proxy_address(self, name, port=LTP_PORT):
        """Return the address at which the relay accepts datagrams for node `name`."""
        return self.network.nodes[name].address, port

    def process_packets(self, packet_count):
        """Run the relay until it has forwarded or dropped `packet_count` in total; return its links."""

        def poll_relay():
            polled_at = time.time()
            self.relay.process_events([fd for fd, _ in self.relay.poller.poll(0.001)], polled_at)
            links = self.relay.build_report()["links"]
            return links if sum(link["packets"] + link["lost"] for link in links) >= packet_count else None

        return wait_until(poll_relay, interval=0)


@pytest.fixture
def create_harness():
    """Yield a factory of `RelayHarness` objects, which are closed after the test."""
    with ExitStack() as stack:
        yield lambda *links, **options: RelayHarness(stack, list(links), **options)


def build_link(**link_keys):
    return {"between": ["a", "b"]} | link_keys


def test_each_port_is_forwarded_from_the_senders_proxy_after_the_delay(create_harness):
    harness = create_harness(build_link(delay=24), speed=240)
    for count, port in enumerate((LTP_PORT, CONTROL_PORT), 1):
        a, b = harness.open_socket("a", port), harness.open_socket("b", port)
        sent_at = time.time()
        a.sendto(b"hello", harness.get_proxy_address("b", port))
        link = harness.process_packets(count)[0]
        assert time.time() - sent_at >= 0.1
        b.settimeout(60)
        assert b.recvfrom(100) == (b"hello", harness.get_proxy_address("a", port))
    assert (link["from"], link["to"], link["planned_delay_s"]) == ("a", "b", 24)
    assert 24 <= link["measured_delay_s"] <= 24.001 + link["late_max_s"] * 240


def test_lateness_is_measured_in_scenario_time_and_its_interval_is_reported(create_harness):
    harness = create_harness(build_link(delay=1, contacts=[[0, 20], [20, 100_000]]), speed=240)
    sender, _receiver = harness.open_socket("a"), harness.open_socket("b")
    sender.sendto(b"hello", harness.get_proxy_address("b"))
    time.sleep(0.07)
    link = harness.process_packets(1)[0]
    assert link["measured_delay_s"] > 15 and link["late_share"] == 1
    ((node, cause, start, end),) = harness.relay.build_report()["deviations"]
    assert (node, cause) == ("b", "late-packets") and end - start > 14


def test_a_restarted_shaper_resumes_its_measurements_and_reports_its_downtime(create_harness, tmp_path):
    first, second, path = create_harness(build_link()), create_harness(build_link()), tmp_path / "report.json"
    first.relay.resume_measurements("a", path)
    first.open_socket("a").sendto(b"hello", first.get_proxy_address("b"))
    first.process_packets(1)
    path.write_text(json.dumps(first.relay.build_report()))
    second.relay.resume_measurements("a", path)
    # A different time zero identifies a different run.
    assert second.relay.build_report()["links"][0]["packets"] == 0
    second.relay.start = first.relay.start
    second.relay.resume_measurements("a", path)
    report = second.relay.build_report()
    assert report["links"][0]["packets"] == 1
    assert report["deviations"][0][:2] == ["a", "shaper-down"]


def test_a_burst_stays_in_order_with_unprivileged_socket_buffers(create_harness):
    harness = create_harness(build_link(), socket_bytes=212_992)
    a, b = harness.open_socket("a"), harness.open_socket("b")
    datagrams = [index.to_bytes(2) * 700 for index in range(1600)] + [b"short"]
    for offset in range(0, len(datagrams), 11):
        send_gso_batch(a, harness.get_proxy_address("b"), datagrams[offset : offset + 11])
    received = []
    while len(received) < len(datagrams):
        harness.process_packets(len(received) + 1)
        received += read_pending_datagrams(b)
    assert [data for _, data in received] == datagrams


def test_the_queue_is_bounded_and_drains_at_the_rate(create_harness):
    harness = create_harness(build_link(rate="1 Mbit/s", queue=10 * 1428))
    a, b = harness.open_socket("a"), harness.open_socket("b")
    sent_at = time.time()
    send_gso_batch(a, harness.get_proxy_address("b"), [bytes([index]) * 1400 for index in range(40)])
    assert harness.process_packets(40)[0]["dropped"]["queue"] == 30
    received = receive_datagrams(b, 10)
    assert [data[0] for _, data in received] == list(range(10))
    assert all(
        arrived_at - sent_at >= index * 1428 * 8 / 1e6 - 1e-5
        for index, (arrived_at, _) in enumerate(received, 1)
    )


def test_the_send_time_selects_the_window_and_a_late_read_counts_as_lateness(create_harness):
    harness = create_harness(build_link(contacts=[[0, 10**6]]))
    a, b = harness.open_socket("a"), harness.open_socket("b")
    a.sendto(b"in time", harness.get_proxy_address("b"))
    time.sleep(0.01)
    harness.relay.start = time.time() - 10**6
    a.sendto(b"too late", harness.get_proxy_address("b"))
    time.sleep(0.3)
    link = harness.process_packets(2)[0]
    assert [data for _, data in receive_datagrams(b, 1)] == [b"in time"]
    assert (link["dropped"]["closed"], link["late_share"]) == (1, 1)


def test_loss_drops_single_datagrams_and_is_reproducible(create_harness):
    def list_forwarded_indexes():
        harness = create_harness(build_link(loss=0.5))
        a, b = harness.open_socket("a"), harness.open_socket("b")
        send_gso_batch(a, harness.get_proxy_address("b"), [bytes([index]) * 100 for index in range(60)])
        return [data[0] for _, data in receive_datagrams(b, harness.process_packets(60)[0]["packets"])]

    first = list_forwarded_indexes()
    assert 15 < len(first) < 45
    assert list_forwarded_indexes() == first


def test_datagrams_from_a_non_neighbour_or_against_a_one_way_link_are_dropped(create_harness):
    harness = create_harness({"from": "a", "to": "b"}, names="abc")
    a, b, c = map(harness.open_socket, "abc")
    b.sendto(b"return link", harness.get_proxy_address("a"))
    c.sendto(b"non-neighbour", harness.get_proxy_address("b"))
    a.sendto(b"", harness.get_proxy_address("b"))
    assert len(harness.process_packets(1)) == 1
    assert [data for _, data in receive_datagrams(b, 1)] == [b""]
    assert read_pending_datagrams(a) == []


def test_a_full_mesh_of_fifty_nodes_is_forwarded(create_harness):
    names = [f"n{index}" for index in range(50)]
    harness = create_harness(*({"between": [a, b]} for a in names for b in names if a < b), names=names)
    nodes = {name: harness.open_socket(name) for name in names}
    for name, sock in nodes.items():
        for other in set(names) - {name}:
            sock.sendto(name.encode(), harness.get_proxy_address(other))
    harness.process_packets(50 * 49)
    for name, sock in nodes.items():
        assert {data.decode() for _, data in receive_datagrams(sock, 49)} == set(names) - {name}


def test_a_port_in_use_names_the_remedy(create_harness):
    harness = create_harness(build_link())
    harness.relay.close()
    with (
        open_udp_socket(*harness.get_proxy_address("a")),
        pytest.raises(UserError, match=r"port 1113 .* defaults\.ltp_port"),
    ):
        Relay(harness.network, 0)


def test_http_endpoints_serve_metrics_report_and_readiness(create_harness):
    harness = create_harness({"from": "a", "to": "b", "delay": 0.01})
    harness.open_socket("a").sendto(b"hello", harness.get_proxy_address("b"))
    harness.process_packets(1)
    server = harness.stack.enter_context(MetricsServer("127.0.0.1", 0))
    server.start_serving(harness.relay)

    def request_path(path):
        with closing(http.client.HTTPConnection(*server.server_address, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    assert request_path("/ready") == (200, "relay\n")
    assert json.loads(request_path("/report?unused=1")[1]) == harness.relay.build_report()
    assert request_path("/other")[0] == 404
    families = text_string_to_metric_families(request_path("/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    metrics = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert metrics["dtnd_shaper_packets_total", "b"] == metrics["dtnd_shaper_link_up", "b"] == 1
    assert metrics["dtnd_shaper_lateness_seconds_count", "b"] == 1
    assert metrics["dtnd_shaper_dropped_packets_total", "b", "closed"] == 0
    assert metrics["dtnd_shaper_planned_delay_seconds", "b"] == 0.01
    assert ("dtnd_shaper_measured_delay_seconds", "a") not in metrics


def update_contacts(shaper, *windows):
    """Replace the contacts from a to b with `windows`, and close the opposite direction."""
    shaper.apply_plan_update(Plan({(1, 2): list(windows)}), shaper.to_scenario_time(time.time()))


def test_a_plan_update_opens_and_closes_a_contact(create_harness):
    harness = create_harness(build_link(contacts=[[10**6, 10**7]]))
    sender, receiver = harness.open_socket("a"), harness.open_socket("b")
    sender.sendto(b"before opening", harness.get_proxy_address("b"))
    assert harness.process_packets(1)[0]["dropped"]["closed"] == 1
    update_contacts(harness.relay, Window(0, math.inf, delay=0.05))
    sender.sendto(b"while open", harness.get_proxy_address("b"))
    link = harness.process_packets(2)[0]
    assert [data for _, data in receive_datagrams(receiver, 1)] == [b"while open"]
    assert link["planned_delay_s"] == 0.05
    update_contacts(harness.relay)
    sender.sendto(b"after closing", harness.get_proxy_address("b"))
    link = harness.process_packets(3)[0]
    assert (link["packets"], link["dropped"]["closed"]) == (1, 2)
    assert read_pending_datagrams(receiver) == []


def test_packets_sent_before_a_plan_update_follow_the_previous_plan(create_harness):
    harness = create_harness(build_link(delay=0.3))
    sender, receiver = harness.open_socket("a"), harness.open_socket("b")
    sender.sendto(b"in flight", harness.get_proxy_address("b"))
    harness.relay.process_events([fd for fd, _ in harness.relay.poller.poll(60)], time.time())
    sender.sendto(b"unread", harness.get_proxy_address("b"))
    assert harness.relay.poller.poll(60)
    update_contacts(harness.relay)
    sender.sendto(b"after closing", harness.get_proxy_address("b"))
    assert harness.process_packets(3)[0]["dropped"]["closed"] == 1
    assert [data for _, data in receive_datagrams(receiver, 2)] == [b"in flight", b"unread"]
