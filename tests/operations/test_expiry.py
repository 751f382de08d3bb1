"""A bundle expires when its lifetime has really elapsed, whatever one node's clock shows."""

import time

import pytest

from tests.cluster import generate_payloads
from tests.support import wait_until

DAY = 86_400


def write_relay_scenario(cluster):
    nodes = {"source": {"id": 1}, "relay": {"id": 2}, "sink": {"id": 3}}
    return cluster.write_scenario(nodes, [("source", "relay"), ("relay", "sink")])


def write_pair_scenario(cluster):
    return cluster.write_scenario({"source": {"id": 1}, "sink": {"id": 2}}, [("source", "sink")])


@pytest.mark.parametrize(
    ("name", "offset_days"),
    [
        ("relay", 30),
        pytest.param("source", -30, marks=pytest.mark.slow),
        pytest.param("sink", 30, marks=pytest.mark.slow),
        pytest.param("source", 30, marks=pytest.mark.slow),
        pytest.param("relay", -30, marks=pytest.mark.slow),
        pytest.param("sink", -30, marks=pytest.mark.slow),
    ],
)
def test_one_wrong_clock_deletes_no_bundle(cluster, name, offset_days):
    write_relay_scenario(cluster).set_clock_offset(name, offset_days * DAY)
    cluster.start_nodes()
    sent = cluster.send_payloads("source", "ipn:3.1", generate_payloads("data"), lifetime="1w")
    assert cluster.receive_bundles("sink", 1, len(sent)) == sent


@pytest.mark.parametrize(
    "state",
    [
        pytest.param("running", marks=pytest.mark.slow),
        pytest.param("stopped", marks=pytest.mark.slow),
        "powered off",
    ],
)
def test_forward_clock_step_at_the_source_deletes_no_bundle(cluster, state):
    write_pair_scenario(cluster).set_clock_offset("source", 0)
    cluster.start_nodes(["source"])
    sent = cluster.send_payloads("source", "ipn:2.1", generate_payloads("data"), lifetime="1w")
    if state == "running":
        cluster.set_clock_offset("source", 30 * DAY)
        wait_until(lambda: "clock" in cluster.read_log("source"), 20)
    else:
        cluster.stop_node("source")
        if state == "powered off":
            cluster.simulate_reboot("source")
        cluster.set_clock_offset("source", 30 * DAY)
        cluster.start_nodes(["source"])
    assert cluster.start_nodes(["sink"]).receive_bundles("sink", 1, len(sent)) == sent


def test_restart_at_another_speed_keeps_the_remaining_lifetime(cluster):
    """At the new speed, the hour since time zero would count as ten days."""
    arguments = ["--start", str(int(time.time()) - 3600)]
    write_pair_scenario(cluster).start_nodes(["source"], *arguments)
    sent = cluster.send_payloads("source", "ipn:2.1", generate_payloads("data"), lifetime="1w")
    cluster.stop_node("source")
    if refusal := cluster.try_start_node("source", *arguments, "--speed", "240"):
        assert "speed" in refusal
        cluster.start_nodes(["source"], *arguments)
    else:
        arguments += ["--speed", "240"]
    assert cluster.start_nodes(["sink"], *arguments).receive_bundles("sink", 1, len(sent)) == sent


def test_time_in_system_suspend_counts_towards_the_lifetime(cluster):
    write_pair_scenario(cluster).set_clock_offset("source", 0)
    cluster.start_nodes(["source"])
    cluster.send_payloads("source", "ipn:2.1", [b"expires during the suspend"], lifetime="5min")
    surviving = cluster.send_payloads("source", "ipn:2.1", [b"outlives the suspend"], lifetime="2h")
    for name in ("source", "sink"):
        cluster.set_clock_offset(name, 0, suspended_seconds=3600)
    wait_until(lambda: cluster.fetch_status("source")["books"]["dropped"] == {"expired": 1}, 20)
    assert cluster.start_nodes(["sink"]).receive_bundles("sink", 1, 1) == surviving


def test_bundles_expire_on_time_at_a_relay_whose_clock_is_behind(cluster):
    write_relay_scenario(cluster).set_clock_offset("relay", -30 * DAY)
    cluster.start_nodes(["source", "relay"])
    cluster.send_payloads("source", "ipn:3.1", [b"short-lived"], lifetime=2)
    wait_until(lambda: cluster.fetch_status("relay")["books"]["dropped"] == {"expired": 1}, 20)


@pytest.mark.slow
def test_timed_plan_resumes_after_a_wrong_step_forward_is_corrected(cluster):
    nodes = {"source": {"id": 1}, "sink": {"id": 2}}
    cluster.write_scenario(nodes, [("source", "sink", {"contacts": [[0, DAY]]})]).set_clock_offset(
        "source", 0
    )
    arguments = ["--start", str(int(time.time()))]
    sent = cluster.start_nodes(["source"], *arguments).send_payloads(
        "source", "ipn:2.1", generate_payloads("data")
    )
    cluster.set_clock_offset("source", 30 * DAY)
    wait_until(lambda: "contact with sink ends" in cluster.read_log("source"))
    cluster.set_clock_offset("source", 0)
    assert cluster.start_nodes(["sink"], *arguments).receive_bundles("sink", 1, len(sent)) == sent


def test_third_party_sender_keeps_a_bundle_that_only_the_receivers_clock_shows_as_expired(cluster):
    """Each daemon is configured as third-party for the other, so no age is reported."""
    nodes = {"source": {"id": 1}, "sink": {"id": 2}}
    other = {"implementation": "other"}
    cluster.write_scenario(nodes, [("source", "sink")]).set_clock_offset("sink", 30 * DAY)
    cluster.start_nodes(["source"], "--set", "nodes.sink.implementation=other")
    cluster.write_scenario(nodes | {"source": nodes["source"] | other}, [("source", "sink")]).start_nodes(
        ["sink"]
    )
    sent = cluster.send_payloads("source", "ipn:2.1", [b"data"])
    wait_until(lambda: "too-old" in cluster.fetch_status("sink")["neighbours"][0]["rejected"])
    assert cluster.count_stored_bundles("source") == 1
    cluster.stop_node("sink")
    cluster.set_clock_offset("sink", 0)
    assert cluster.start_nodes(["sink"]).receive_bundles("sink", 1, 1) == sent


@pytest.mark.slow
def test_repeating_plan_skips_the_windows_of_a_large_clock_step(cluster):
    nodes = {"source": {"id": 1}, "sink": {"id": 2}}
    cluster.write_scenario(nodes, [("source", "sink", {"contacts": [[0, 1]]})], repeat=2)
    cluster.set_clock_offset("source", 0)
    cluster.start_nodes(["source"], "--start", str(int(time.time())))
    cluster.set_clock_offset("source", 7000 * DAY)
    wait_until(lambda: "the clock stepped" in cluster.read_log("source"))
    assert cluster.fetch_status("source")["time_s"] > 7000 * DAY
