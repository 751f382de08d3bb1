"""The results of a deployment, from real daemons on loopback and without Docker or Ansible."""

import csv
import json
import os
import time

from dtnd import connect
from dtnd.cli.results import present_outcome
from dtnd.errors import UserError
from dtnd.scenario.load import load
from dtnd.testbed.deploy.gather import assess_results
from dtnd.testbed.deploy.harvest import collect_results
from tests.support import run_cli, wait_until

TRAFFIC = {"from": "a", "to": "b", "size": 1000, "interval": 1, "count": 5}


def gather_results(cluster, start):
    """Assess the stopped nodes as `dtnd gather` does, and return the summary and any error message."""
    network = load(cluster.scenario_path, {"start": start})
    results = {
        name: collect_results(cluster.get_state_directory(name), cluster.directory / "no-shaper")
        for name in network.nodes
    }
    outcome = assess_results(network, json.loads(json.dumps(results)))
    error = None
    try:
        present_outcome(network, outcome, as_json=False, output_directory=cluster.directory / "out")
    except UserError as failure:
        error = str(failure)
    return json.loads((cluster.directory / "out" / "summary.json").read_text()), error


def test_a_late_node_and_a_node_that_never_started_are_reported(cluster):
    start = int(time.time()) - 100
    traffic = [TRAFFIC, TRAFFIC | {"from": "c"}]
    cluster.write_chain_scenario("abc", link={"contacts": [[0, 50]]}, traffic=traffic, duration=1000)
    cluster.start_nodes("ab", "--start", str(start)).stop_node("a")
    cluster.stop_node("b")
    summary, error = gather_results(cluster, start)
    assert [summary[key] for key in ("offered", "created", "missed", "delivered")] == [10, 5, 5, 0]
    late_nodes = {
        deviation["node"]
        for deviation in summary["timing"]["deviations"]
        if deviation["cause"] == "late-start"
    }
    assert late_nodes == set("abc")
    assert "before time zero" in error and "--speed" in error
    assert "a: not started" in (cluster.directory / "out" / "report.html").read_text()


def test_messages_submitted_after_the_duration_count_as_missed(cluster):
    start = int(time.time()) - 100
    cluster.write_chain_scenario(traffic=[TRAFFIC], duration=50).start_nodes(None, "--start", str(start))
    wait_until(lambda: cluster.run_status_command("b")["traffic"]["delivered"] == 5)
    cluster.stop_node("a")
    cluster.stop_node("b")
    summary, _ = gather_results(cluster, start)
    assert [summary[key] for key in ("offered", "missed", "created", "relayed")] == [5, 5, 0, 0]


async def test_application_bundles_are_counted_apart_from_the_scenarios_traffic(cluster, capsys):
    start = int(time.time()) - 10
    cluster.write_chain_scenario(traffic=[TRAFFIC], duration=1000).start_nodes(None, "--start", str(start))
    large_file = cluster.directory / "large"
    large_file.write_bytes(os.urandom(20_000_000))
    async with (
        connect(cluster.get_state_directory("a")) as sender,
        connect(cluster.get_state_directory("b")) as receiver,
    ):
        await sender.send_batch("ipn:2.7", [b"abc"] * 3)
        await sender.send_file("ipn:2.7", large_file)
        await sender.send("ipn:2.8", b"unread")
        assert len([bundle async for bundle in receiver.receive(7, 4)]) == 4
    assert cluster.scrape_metric("b", "dtnd_delivery_latency_seconds_count") <= 5 + 5
    assert (
        run_cli("ping", "--state", cluster.get_state_directory("a"), "ipn:2.128", "--count", 1).returncode
        == 0
    )
    cluster.stop_node("a")
    cluster.stop_node("b")
    cluster.start_nodes("b", "--start", str(start)).stop_node("b")
    summary, error = gather_results(cluster, start)
    assert error is None
    assert [summary[key] for key in ("offered", "delivered", "relayed", "stored", "goodput")] == [
        5,
        5,
        5,
        0,
        1,
    ]
    assert summary["nodes"]["b"]["received"] == 5
    applications = summary["applications"]
    assert [applications[key] for key in ("offered", "delivered", "relayed", "stored")] == [7, 6, 7, 1]
    with (cluster.directory / "out" / "application_deliveries.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["size"]) for row in rows if row["service"] == "7"] == [3, 3, 3, 20_000_000]
    assert (len(rows), sum(int(row["size"]) for row in rows)) == (6, applications["delivered_bytes"])
    assert "applications" in capsys.readouterr().out
