"""netem and the TUN shaper behave identically. CPU load may delay packets, but never advances them."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until
from tests.testbed.shaper_harness import (
    PORT,
    TIMEOUT_S,
    ShaperHarness,
    read_pending_datagrams,
    receive_datagrams,
    send_gso_batch,
)

NETWORK_STATE_COMMAND = "ip -br link | cut -d' ' -f1; ip rule; ip -4 route show table all; tc qdisc; "
NETWORK_STATE_COMMAND += "grep . /proc/sys/net/ipv4/conf/*/rp_filter"


@pytest.fixture
def harness(shaper_kind, tmp_path, namespaces):
    with contextlib.closing(ShaperHarness(tmp_path, shaper_kind)) as harness:
        yield harness


def wait_for_packet_count(harness: ShaperHarness, packet_count):
    """Wait until a's shaper has forwarded or dropped `packet_count` packets, and return its measurements."""

    def get_complete_measurements():
        link = harness.read_link_measurements()
        return link if link["packets"] + link["lost"] == packet_count else None

    return wait_until(get_complete_measurements, TIMEOUT_S)


def scrape_metrics(harness: ShaperHarness):
    """Return the samples of a's shaper by (metric name, *label values), as requested from host b."""

    def request_metrics():
        with contextlib.closing(
            http.client.HTTPConnection(harness.addresses["a"], 9114, timeout=60)
        ) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    families = text_string_to_metric_families(harness.call_on_host("b", request_metrics))
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def assert_duration(measure_duration, expected_s):
    """Assert that no result of `measure_duration` is below `expected_s`, and that one is close to it.

    Load only adds time, so the measurement is repeated until one sample is undisturbed.
    """
    samples = []

    def is_within_tolerance():
        samples.append(measure_duration())
        print(f"measured {samples[-1]:.4f} s, expected {expected_s:.4f} s")
        assert samples[-1] >= expected_s - 1e-4
        return samples[-1] <= 1.05 * expected_s + 0.08

    wait_until(is_within_tolerance)


def measure_delay(harness: ShaperHarness, size=100, count=1, sender="a", receiver="b"):
    """Send `count` datagrams of `size` bytes at once, and return the seconds until the last has arrived."""
    datagrams, arrivals = [os.urandom(size) for _ in range(count)], {}
    sent_at = time.time()
    if count == 1:
        harness.send_datagram(datagrams[0], sender, receiver)
    else:
        send_gso_batch(harness.udp_sockets[sender], (harness.addresses[receiver], PORT), datagrams)

    def get_last_arrival():
        arrivals.update(
            (data, arrived_at) for arrived_at, data in read_pending_datagrams(harness.udp_sockets[receiver])
        )
        return arrivals.get(datagrams[-1])

    return wait_until(get_last_arrival) - sent_at


def test_only_traffic_to_neighbours_is_shaped_and_exit_restores_the_host(harness: ShaperHarness):
    harness.run_shell("a", "echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter")
    initial_state = harness.run_shell("a", NETWORK_STATE_COMMAND)
    harness.write_scenario({"delay": "1000h"})
    shaper = harness.start_shaper()
    harness.send_datagram(b"delayed")
    harness.send_datagram(b"to a non-neighbour", receiver="c")
    harness.send_datagram(b"inbound", sender="b", receiver="a")
    assert receive_datagrams(harness.udp_sockets["c"], 1)[0][1] == b"to a non-neighbour"
    assert receive_datagrams(harness.udp_sockets["a"], 1)[0][1] == b"inbound"
    for server, client in ("ab", "ba"):
        ssh_address = harness.addresses[server], 22
        with harness.call_on_host(server, lambda ssh_address=ssh_address: socket.create_server(ssh_address)):
            harness.call_on_host(
                client, lambda ssh_address=ssh_address: socket.create_connection(ssh_address, 60)
            ).close()
    metrics = scrape_metrics(harness)
    assert metrics["dtnd_shaper_info", harness.kind] == metrics["dtnd_shaper_link_up", "b"] == 1
    shaper.terminate()
    assert shaper.wait() == 0
    assert harness.run_shell("a", NETWORK_STATE_COMMAND) == initial_state
    assert read_pending_datagrams(harness.udp_sockets["b"]) == []


def test_links_are_closed_between_a_kill_and_a_restart(harness: ShaperHarness):
    initial_state = harness.run_shell("a", NETWORK_STATE_COMMAND)
    harness.write_scenario({"delay": 0.2})
    shaper = harness.start_shaper()
    shaper.kill()
    shaper.wait()
    harness.send_datagram(b"while dead")
    shaper = harness.start_shaper()
    sent_at = harness.send_datagram(b"restarted")
    ((arrived_at, data),) = receive_datagrams(harness.udp_sockets["b"], 1)
    assert data == b"restarted"
    assert arrived_at - sent_at >= 0.2
    assert_duration(lambda: measure_delay(harness), 0.2)
    shaper.terminate()
    assert shaper.wait() == 0
    assert harness.run_shell("a", NETWORK_STATE_COMMAND) == initial_state


@pytest.mark.slow
def test_rate_delay_and_queue_scale_with_speed(harness: ShaperHarness):
    harness.write_scenario({"rate": "100 kbit/s", "delay": 10, "queue": 30 * 1428}, speed=10)
    harness.start_shaper()
    sent_at = time.time()
    send_gso_batch(
        harness.udp_sockets["a"],
        (harness.addresses["b"], PORT),
        [bytes([index]) * 1400 for index in range(44)],
    )
    link = wait_for_packet_count(harness, 44)
    # The transmitter frees some queue capacity while the burst is still arriving.
    assert 30 <= link["packets"] < 44
    assert link["lost"] == link["dropped"]["queue"]
    datagrams = receive_datagrams(harness.udp_sockets["b"], link["packets"])
    assert [data for _, data in datagrams[:30]] == [bytes([index]) * 1400 for index in range(30)]
    assert all(
        arrived_at - sent_at >= 1 + index * 1428 * 8 / 1e6 - 1e-4
        for index, (arrived_at, _) in enumerate(datagrams, 1)
    )
    measured_delay_s = wait_until(lambda: harness.read_link_measurements()["measured_delay_s"], TIMEOUT_S)
    assert measured_delay_s == pytest.approx(12.5, abs=2.501)
    assert_duration(lambda: measure_delay(harness, 1400, 20), 1 + 20 * 1428 * 8 / 1e6)


@pytest.mark.slow
def test_packets_in_flight_arrive_after_their_window_closes(harness: ShaperHarness):
    harness.write_scenario({"rate": "100 Mbit/s", "delay": 13, "contacts": [[0, 12]], "queue": "10 MB"})
    start = harness.start_shaper_before_time_zero()
    assert harness.send_datagram(b"too early") < start - 0.1
    # Under emulation the shaper may open the window late, and would drop earlier packets.
    time.sleep(start + 3 - time.time())
    sent_at = time.time()
    for _ in range(75):
        send_gso_batch(harness.udp_sockets["a"], (harness.addresses["b"], PORT), [bytes(1400)] * 40)
    time.sleep(max(0, start + 12.9 - time.time()))
    wait_until(lambda: scrape_metrics(harness)["dtnd_shaper_link_up", "b"] == 0, TIMEOUT_S)
    harness.send_datagram(b"too late")
    datagrams = receive_datagrams(harness.udp_sockets["b"], 3000)
    assert {len(data) for _, data in datagrams} == {1400}
    # The window has closed, so this cannot be measured again: the upper bound allows for a long stall.
    assert start + 3 + 13 <= min(arrived_at for arrived_at, _ in datagrams) < sent_at + 13 + 4
    wait_until(
        lambda: (
            harness.read_link_measurements()["dropped"] == {"closed": 2, "queue": 0, "loss": 0, "overrun": 0}
        ),
        TIMEOUT_S,
    )
    wait_until(lambda: harness.read_link_measurements()["packets"] == 3000, TIMEOUT_S)


@pytest.mark.slow
def test_each_contact_has_its_own_rate_and_delay(harness: ShaperHarness):
    slow_contact = {"start": 3, "rate": "80 kbit/s", "delay": 1}
    harness.write_scenario({"rate": "10 Mbit/s", "contacts": [[0, 3], slow_contact], "queue": 10_000})
    start = harness.start_shaper_before_time_zero()
    time.sleep(start + 6 - time.time())
    sent_at = time.time()
    send_gso_batch(harness.udp_sockets["a"], (harness.addresses["b"], PORT), [bytes(972)] * 40)
    wait_until(lambda: harness.read_link_measurements()["dropped"]["queue"] >= 25, TIMEOUT_S)
    assert receive_datagrams(harness.udp_sockets["b"], 9)[8][0] - sent_at >= 1.899
    assert_duration(lambda: measure_delay(harness, 972, 5), 1 + 5 * 1000 * 8 / 80e3)


@pytest.mark.slow
def test_loss_drops_single_datagrams_of_a_gso_batch(harness: ShaperHarness):
    harness.write_scenario({"loss": 0.3})
    harness.start_shaper()
    for batch in range(25):
        send_gso_batch(harness.udp_sockets["a"], (harness.addresses["b"], PORT), [bytes([batch]) * 1400] * 40)
    link = wait_for_packet_count(harness, 1000)
    assert link["lost"] == link["dropped"]["loss"] == pytest.approx(300, abs=80)
    assert {data[0] for _, data in receive_datagrams(harness.udp_sockets["b"], link["packets"])} == set(
        range(25)
    )


@pytest.mark.slow
def test_tcp_and_ip_fragments_have_the_planned_delay_in_each_direction(harness: ShaperHarness):
    harness.write_scenario(
        {"from": "a", "to": "b", "delay": 0.1, "rate": "20 Mbit/s"}, {"from": "b", "to": "a", "delay": 0.3}
    )
    harness.start_shaper("a")
    harness.start_shaper("b")
    payload = os.urandom(20_000)
    for sender, receiver, delay in (("a", "b", 0.1), ("b", "a", 0.3)):
        sent_at = harness.send_datagram(payload, sender, receiver)
        ((arrived_at, data),) = receive_datagrams(harness.udp_sockets[receiver], 1)
        assert data == payload
        assert arrived_at - sent_at >= delay
        assert_duration(partial(measure_delay, harness, sender=sender, receiver=receiver), delay)
    server_address, started_at = (harness.addresses["b"], 4556), time.time()
    with harness.call_on_host("b", lambda: socket.create_server(server_address)) as server:
        with harness.call_on_host("a", lambda: socket.create_connection(server_address, 60)) as client:
            assert time.time() - started_at >= 0.4
            client.sendall(payload * 2)
        with server.accept()[0] as accepted, accepted.makefile("rb") as stream:
            assert stream.read() == payload * 2

        def measure_handshake():
            started_at = time.time()
            with socket.create_connection(server_address, 60):
                elapsed_s = time.time() - started_at
            server.accept()[0].close()
            return elapsed_s

        assert_duration(lambda: harness.call_on_host("a", measure_handshake), 0.1 + 0.3)


@pytest.mark.slow
def test_a_delay_that_overflows_32_bits_in_tc_does_not_wrap(harness: ShaperHarness):
    harness.write_scenario({"delay": 4295})
    harness.start_shaper()
    harness.send_datagram(b"delayed")
    time.sleep(2)
    assert read_pending_datagrams(harness.udp_sockets["b"]) == []
    assert harness.read_link_measurements()["lost"] == 0


@pytest.mark.slow
def test_a_suspended_tun_shaper_reports_its_lateness_and_netem_keeps_forwarding(harness: ShaperHarness):
    harness.write_scenario({"delay": 0.1})
    shaper = harness.start_shaper()
    shaper.send_signal(signal.SIGSTOP)
    harness.send_datagram(b"x")
    time.sleep(1)
    is_withheld = not read_pending_datagrams(harness.udp_sockets["b"])
    shaper.send_signal(signal.SIGCONT)
    link = wait_for_packet_count(harness, 1)
    assert link["packets"] == 1
    assert is_withheld == (harness.kind == "tun")
    assert link["late_max_s"] >= 0.8 or not is_withheld


@pytest.mark.slow
def test_invalid_invocations_name_a_remedy_and_do_not_affect_the_running_shaper(harness: ShaperHarness):
    def get_error_message(*arguments):
        process = harness.spawn_cli("a", "shaper", harness.scenario_path, *arguments, stderr=subprocess.PIPE)
        message = process.communicate()[1]
        assert process.returncode == 2
        return message

    harness.write_scenario({"contacts": [[0, 10**6]]})
    harness.start_shaper()
    assert "--start" in get_error_message("a")
    assert "--metrics-port" in get_error_message("a", "--start", 1)
    assert "another shaper" in get_error_message("a", "--start", 1, "--metrics-port", 0)
    assert "is this host" in get_error_message("b", "--start", 1)
    harness.send_datagram(b"still shaped")
    assert [data for _, data in receive_datagrams(harness.udp_sockets["b"], 1)] == [b"still shaped"]
    assert wait_until(lambda: harness.read_link_measurements()["packets"], TIMEOUT_S) == 1


@pytest.mark.slow
def test_deleted_rules_and_routes_are_reinstalled(harness: ShaperHarness):
    harness.write_scenario({"delay": 0.2})
    harness.start_shaper()
    routing_command = "ip rule; ip route show table 1113"
    initial_state = harness.run_shell("a", routing_command)
    address = f"{harness.addresses['a']}/16 dev eth0"
    harness.run_shell("a", f"ip rule del priority 1114; ip address del {address}; ip address add {address}")
    wait_until(lambda: harness.run_shell("a", routing_command) == initial_state, TIMEOUT_S)
    sent_at = harness.send_datagram(b"x")
    assert receive_datagrams(harness.udp_sockets["b"], 1)[0][0] - sent_at >= 0.2
    assert_duration(lambda: measure_delay(harness), 0.2)


@pytest.mark.slow
def test_packets_in_flight_survive_a_killed_shaper_only_with_netem(harness: ShaperHarness):
    delay = 20 if harness.kind == "netem" else 1
    harness.write_scenario({"delay": delay})
    shaper = harness.start_shaper()
    harness.send_datagram(b"before")
    shaper.kill()
    shaper.wait()
    harness.start_shaper()
    harness.send_datagram(b"after")
    expected = [b"before", b"after"] if harness.kind == "netem" else [b"after"]
    assert [data for _, data in receive_datagrams(harness.udp_sockets["b"], len(expected))] == expected


@pytest.mark.slow
def test_the_fallback_to_tun_is_logged_and_exported(harness: ShaperHarness):
    harness.kind = "auto"
    harness.write_scenario({"rate": "100 bit/s"})
    shaper = harness.start_shaper(stderr=subprocess.PIPE)
    assert "using the TUN shaper, because" in shaper.stderr.readline()
    assert scrape_metrics(harness)["dtnd_shaper_info", "tun"] == 1


PLAN_UPDATE_SCRIPT = """
import math, sys, time
from dtnd.scenario.load import load
from dtnd.scenario.plan import Plan, Window
from dtnd.testbed.shapers.host import _create_shaper
from dtnd.testbed.shapers.shaper import open_stop_socket
from dtnd.testbed.shapers.steering import Steering, find_routes

network, stop_socket = load(sys.argv[1]), open_stop_socket()
shaper = _create_shaper(network, time.time(), Steering(find_routes(network, "a"), ()), sys.argv[2])
for windows in ([Window(0, math.inf, delay=0.2)], [], None):
    print("ready", flush=True)
    shaper.run(stop_socket, None)
    stop_socket.recv(1)
    shaper.poller.unregister(stop_socket)
    if windows is not None:
        shaper.apply_plan_update(Plan({(1, 2): windows}), shaper.to_scenario_time(time.time()))
print(shaper.build_report()["links"][0]["dropped"]["closed"])
"""


@pytest.mark.slow
def test_a_plan_update_opens_and_closes_a_contact(harness: ShaperHarness):
    """The script applies its next plan on each SIGHUP, and finally prints its count of `closed` drops."""
    harness.write_scenario({"contacts": [[10**6, 10**7]]})
    command = [sys.executable, "-c", PLAN_UPDATE_SCRIPT, harness.scenario_path, harness.kind]
    shaper = harness.call_on_host("a", partial(subprocess.Popen, command, stdout=subprocess.PIPE, text=True))
    harness.processes.append(shaper)

    def apply_next_plan():
        shaper.send_signal(signal.SIGHUP)
        return shaper.stdout.readline()

    assert shaper.stdout.readline() == "ready\n"
    harness.send_datagram(b"before opening")
    assert apply_next_plan() == "ready\n"
    harness.send_datagram(b"while open")
    assert [data for _, data in receive_datagrams(harness.udp_sockets["b"], 1)] == [b"while open"]
    assert_duration(lambda: measure_delay(harness), 0.2)
    assert apply_next_plan() == "ready\n"
    harness.send_datagram(b"after closing")
    time.sleep(1)
    assert apply_next_plan() == "2\n"
    assert read_pending_datagrams(harness.udp_sockets["b"]) == []
