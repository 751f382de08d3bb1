"""Stored bundles keep their destination when the scenario's nodes change."""

import re

import pytest

from tests.cluster import generate_payloads
from tests.support import run_cli, wait_until


def write_star(cluster, **node_ids):
    """Link the first node to each of the others. An id of None omits the key."""
    hub_name, *other_names = node_ids
    nodes = {name: {"id": node_id} if node_id else {} for name, node_id in node_ids.items()}
    return cluster.write_scenario(nodes, [(hub_name, name) for name in other_names])


def apply_scenario(cluster, name, method):
    """Make the node read its scenario again. Return its refusal, or ""."""
    if method == "reload":
        result = cluster.reload_node(name)
        return result.stderr if result.returncode else ""
    if name in cluster.processes:
        cluster.stop_node(name)
    return cluster.try_start_node(name)


@pytest.mark.parametrize("method", ["reload", pytest.param("restart", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("old_names", "new_names"),
    [
        (["rover"], ["orbiter", "rover"]),
        pytest.param(["probe", "rover", "orbiter"], ["rover", "orbiter"], marks=pytest.mark.slow),
    ],
    ids=["inserted", "removed"],
)
def test_implicit_ids_never_redirect_stored_bundles(cluster, method, old_names, new_names):
    write_star(cluster, **dict.fromkeys(["ground", *old_names])).start_nodes(["ground", "rover"])
    rover_id = cluster.fetch_status("rover")["id"]
    cluster.stop_node("rover")
    sent = cluster.send_payloads("ground", f"ipn:{rover_id}.1", generate_payloads("data"))

    write_star(cluster, **dict.fromkeys(["ground", *new_names]))
    if refusal := apply_scenario(cluster, "ground", method):
        assert re.search(r"\bid\b", refusal)
        # The remedy: each node keeps the number that it had.
        old_ids = {name: node_id for node_id, name in enumerate(old_names, 2)}
        write_star(cluster, ground=1, **{name: old_ids.get(name, 9) for name in new_names})
        assert not apply_scenario(cluster, "ground", method)
    assert not cluster.try_start_node("orbiter")
    assert not cluster.try_start_node("rover")
    assert cluster.receive_bundles("rover", 1, len(sent)) == sent
    assert cluster.fetch_status("orbiter")["books"]["received"] == 0


@pytest.mark.parametrize("method", [pytest.param("reload", marks=pytest.mark.slow), "restart"])
def test_rename_with_the_same_id_delivers_bundles_for_the_old_name(cluster, method):
    write_star(cluster, ground=1, rover=2).start_nodes()
    at_destination = cluster.send_payloads("ground", "dtn://rover/inbox", generate_payloads("arrived"))
    wait_until(lambda: not cluster.count_stored_bundles("ground"))
    cluster.stop_node("rover")
    in_transit = cluster.send_payloads("ground", "dtn://rover/inbox", generate_payloads("in transit"))

    cluster.rename_node("rover", "lander")
    write_star(cluster, ground=1, lander=2)
    assert not apply_scenario(cluster, "ground", method)
    cluster.start_nodes(["lander"])
    expected = at_destination | in_transit
    assert cluster.receive_bundles("lander", "inbox", len(expected)) == expected


@pytest.mark.parametrize(
    ("destination", "new_node_ids", "expected_pattern"),
    [
        ("ipn:505017.1", {"rover": 505_071}, r"\b505017\b"),
        pytest.param("dtn://rover/1", {"orbiter": 3}, r"\brover\b", marks=pytest.mark.slow),
    ],
    ids=["id changed", "node removed"],
)
def test_bundles_for_a_missing_node_are_kept_and_reported(
    cluster, destination, new_node_ids, expected_pattern
):
    write_star(cluster, ground=1, rover=505_017).start_nodes(["ground"])
    sent = cluster.send_payloads("ground", destination, generate_payloads("data"))

    write_star(cluster, ground=1, **new_node_ids)
    log_offset = len(cluster.read_log("ground"))
    result = cluster.reload_node("ground")
    assert result.returncode == 0, result.stderr
    # The list of removed neighbours names the node too, but does not say that bundles are affected.
    for output in (
        result.stdout + result.stderr,
        cluster.read_log("ground")[log_offset:],
        run_cli("status", "--state", cluster.get_state_directory("ground")).stdout,
    ):
        assert any(re.search(expected_pattern, line) and "bundle" in line for line in output.splitlines()), (
            output
        )
    assert cluster.count_stored_bundles("ground") == len(sent)

    write_star(cluster, ground=1, rover=505_017)
    assert cluster.reload_node("ground").returncode == 0
    assert cluster.start_nodes(["rover"]).receive_bundles("rover", 1, len(sent)) == sent


def test_bundles_for_a_name_follow_its_node_to_a_new_id(cluster):
    write_star(cluster, ground=1, rover=2).start_nodes(["ground"])
    sent = cluster.send_payloads("ground", "dtn://rover/inbox", generate_payloads("data"))
    write_star(cluster, ground=1, rover=7)
    assert not apply_scenario(cluster, "ground", "reload")
    assert not apply_scenario(cluster, "ground", "restart")
    assert cluster.start_nodes(["rover"]).receive_bundles("rover", "inbox", len(sent)) == sent


def test_relay_forwards_bundles_for_a_name_once_its_scenario_has_it(cluster):
    nodes = {"ground": {"id": 1}, "relay": {"id": 2}, "rover": {"id": 3}}
    links = [("ground", "relay"), ("relay", "rover")]
    cluster.write_scenario({name: nodes[name] for name in ("ground", "relay")}, links[:1]).start_nodes(
        ["relay"]
    )
    cluster.write_scenario(nodes, links).start_nodes(["ground", "rover"])
    sent = cluster.send_payloads("ground", "dtn://rover/inbox", generate_payloads("data"))
    expected = [{"destination": "dtn://rover/", "reason": "unknown-destination", "bundles": len(sent)}]
    wait_until(lambda: list(cluster.fetch_status("relay")["blocked"]) == expected)
    assert cluster.scrape_metric("relay", "dtnd_bundles_blocked", reason="unknown-destination") == len(sent)
    assert not apply_scenario(cluster, "relay", "reload")
    assert cluster.receive_bundles("rover", "inbox", len(sent)) == sent


def test_new_node_declines_bundles_from_a_neighbour_that_has_the_old_numbers(cluster):
    """Without `address` keys, the new node also takes the address of the one that it displaces."""
    write_star(cluster, ground=None, rover=None).start_nodes(["ground"])
    sent = cluster.send_payloads("ground", "ipn:2.1", generate_payloads("data"))
    cluster.addresses["orbiter"] = cluster.addresses["rover"]
    write_star(cluster, ground=None, orbiter=None).start_nodes(["orbiter"])
    wait_until(lambda: "its scenario has 'rover' as ipn:2" in cluster.read_log("orbiter"))
    assert (cluster.count_stored_bundles("ground"), cluster.count_stored_bundles("orbiter")) == (len(sent), 0)
