"""`dtnd reload` applies a change of contacts alone to the running node, without a restart."""

import json
import time

import pytest

from tests.support import run_cli, wait_until

FAR_FUTURE = [[1_000_000, 2_000_000]]
OPEN_NOW = [[0, 1_000_000]]
FAILING_ROUTER = """
from dtnd.agent.routing.router import Router

class Failing(Router):
    def on_plan_update(self, now):
        raise KeyError("no such route")
"""


@pytest.fixture
def write_plan(cluster):
    """Return a function that writes a two-node scenario with the given contacts and a fixed time zero."""
    start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    def write_scenario(contacts, transport="ltp", **options):
        return cluster.write_chain_scenario(
            link={"contacts": contacts, "transport": transport}, start=start, **options
        )

    return write_scenario


def reload_nodes(cluster, names):
    for name in names:
        result = run_cli("reload", "--state", cluster.get_state_directory(name), "--json")
        assert json.loads(result.stdout)["neighbours_added"] == [], result.stderr


def count_starts(cluster, name):
    return cluster.read_log(name).count("is ready")


@pytest.mark.parametrize(
    "transport", ["ltp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("udp", "tcp-reno"))]
)
def test_update_opens_and_closes_a_contact_without_a_restart(cluster, write_plan, transport):
    write_plan(FAR_FUTURE, transport).start_nodes()
    sent = cluster.send_payloads("a", "ipn:2.1", [b"waits for the update"], lifetime=3_000_000)
    write_plan(OPEN_NOW, transport)
    reload_nodes(cluster, "ba")
    assert cluster.receive_bundles("b", 1, 1) == sent
    wait_until(lambda: cluster.count_stored_bundles("a") == 0)

    write_plan(FAR_FUTURE, transport)
    reload_nodes(cluster, "a")
    cluster.send_payloads("a", "ipn:2.1", [b"stays"], lifetime=3_000_000)
    (neighbour,) = cluster.fetch_status("a")["neighbours"]
    assert (neighbour["up"], neighbour["next_contacts"][0]["start_s"]) == (False, 1_000_000)
    assert cluster.count_stored_bundles("a") == 1
    assert (count_starts(cluster, "a"), count_starts(cluster, "b")) == (1, 1)


@pytest.mark.slow
def test_tcp_session_survives_an_update_and_both_ends_agree_on_the_plan(cluster, write_plan):
    write_plan(OPEN_NOW, "tcp-reno").start_nodes()
    wait_until(lambda: cluster.fetch_status("a")["neighbours"][0]["gauges"]["tcp_established"])
    write_plan([[0, 500_000]], "tcp-reno")
    reload_nodes(cluster, "ab")
    sent = cluster.send_payloads("a", "ipn:2.1", [b"same session"])
    assert cluster.receive_bundles("b", 1, 1) == sent
    (neighbour,) = cluster.fetch_status("a")["neighbours"]
    assert (neighbour["gauges"]["tcp_sessions"], neighbour["plan_differs"]) == (1, False)
    assert neighbour["next_contacts"][0]["end_s"] == 500_000


@pytest.mark.slow
def test_changed_key_or_setting_restarts_the_node(cluster, write_plan):
    write_plan(FAR_FUTURE).start_nodes("a")
    (cluster.get_state_directory("a") / "keys").mkdir(exist_ok=True)
    (cluster.get_state_directory("a") / "keys" / "b.key").touch(mode=0o600)
    (cluster.get_state_directory("a") / "keys" / "b.key").write_text("ab" * 32)
    write_plan(OPEN_NOW)
    reload_nodes(cluster, "a")
    assert cluster.fetch_status("a")["neighbours"][0]["keyed"]
    write_plan(FAR_FUTURE, defaults={"buffer": 123_456})
    reload_nodes(cluster, "a")
    assert cluster.fetch_status("a")["buffer"]["capacity_bytes"] == 123_456
    assert count_starts(cluster, "a") == 3


@pytest.mark.slow
def test_node_keeps_its_plan_and_bundles_if_an_algorithm_fails_in_the_update(cluster, write_plan, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_ROUTER)
    write_plan(FAR_FUTURE, defaults={"router": "failing:Failing"}).spawn_node("a", cwd=tmp_path)
    wait_until(lambda: cluster.is_ready("a"))
    cluster.send_payloads("a", "ipn:2.1", [b"kept"])
    write_plan(OPEN_NOW, defaults={"router": "failing:Failing"})
    result = run_cli("reload", "--state", cluster.get_state_directory("a"))
    assert result.returncode == 2 and "no such route" in result.stderr
    assert cluster.fetch_status("a")["neighbours"][0]["up"] is False
    assert cluster.count_stored_bundles("a") == 1


@pytest.mark.slow
def test_removing_a_rate_changes_the_rate_control_or_is_rejected(cluster):
    cluster.write_chain_scenario(link={"rate": "1 Mbit/s"}).start_nodes("a")
    assert cluster.fetch_status("a")["neighbours"][0]["gauges"] == {}
    cluster.write_chain_scenario()
    reload_nodes(cluster, "a")
    assert "rate_bytes_per_second" in cluster.fetch_status("a")["neighbours"][0]["gauges"]

    cluster.write_chain_scenario(link={"rate": "1 Mbit/s", "rate_control": "planned"})
    reload_nodes(cluster, "a")
    cluster.write_chain_scenario(link={"rate_control": "planned"})
    result = cluster.reload_node("a")
    assert result.returncode == 2 and "rate_control" in result.stderr


@pytest.mark.slow
def test_unacknowledged_block_is_rerouted_when_its_link_loses_all_contacts(cluster):
    start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 100))

    def write_diamond(via_b, via_c):
        contacts = {"ab": via_b, "ac": via_c, "bd": OPEN_NOW, "cd": OPEN_NOW}
        links = [(*ends, {"contacts": windows}) for ends, windows in contacts.items()]
        return cluster.write_scenario({name: {} for name in "abcd"}, links, start=start)

    write_diamond(OPEN_NOW, FAR_FUTURE).start_nodes("acd")
    sent = cluster.send_payloads("a", "ipn:4.1", [b"b is down"], lifetime=3_000_000)
    wait_until(lambda: cluster.fetch_status("a")["neighbours"][0]["in_flight_bytes"])
    write_diamond([[0, 50]], OPEN_NOW)
    reload_nodes(cluster, "ca")
    assert cluster.receive_bundles("d", 1, 1) == sent
    assert count_starts(cluster, "a") == 1
