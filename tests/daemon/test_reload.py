"""A running node reloads its scenario without losing bundles or application connections."""

import asyncio
import json
import signal
import socket
import time
import tomllib

import pytest
import tomli_w

from dtnd.cli.reload import reload_node
from dtnd.daemon.client import Refused, connect
from dtnd.errors import UserError
from tests.cluster import generate_payloads
from tests.storage.test_durability import LoadGenerator
from tests.support import run_cli, wait_until


def run_reload_command(cluster, name):
    return run_cli("reload", "--state", cluster.get_state_directory(name), "--json")


@pytest.mark.parametrize("router", ["cgr", pytest.param("q-routing", marks=pytest.mark.slow)])
def test_reload_removes_and_adds_neighbours(cluster, router):
    full_scenario = tomllib.loads(
        cluster.write_chain_scenario("abc", defaults={"router": router}).scenario_path.read_text()
    )
    sent = cluster.start_nodes("bc").send_payloads("b", "ipn:1.1", generate_payloads("a", 10, 1000))
    scenario_without_a = full_scenario | {
        "links": full_scenario["links"][1:],
        "nodes": {"b": full_scenario["nodes"]["b"] | {"id": 2}, "c": full_scenario["nodes"]["c"] | {"id": 3}},
    }
    cluster.scenario_path.write_text(tomli_w.dumps(scenario_without_a))
    reload_result = json.loads(run_reload_command(cluster, "b").stdout)
    assert (reload_result["neighbours_removed"], reload_result["bundles"]) == (["a"], 10)
    sent_from_c = cluster.send_payloads("c", "ipn:2.1", [b"meanwhile"])
    assert cluster.receive_bundles("b", 1, 1, timeout=90) == sent_from_c
    cluster.scenario_path.write_text(tomli_w.dumps(full_scenario))
    cluster.processes["b"].send_signal(signal.SIGHUP)
    assert cluster.start_nodes("a").receive_bundles("a", 1, 10, timeout=90) == sent
    assert cluster.scrape_metric("b", "dtnd_link_up", neighbour="a") == 1


@pytest.mark.slow
def test_invalid_scenario_is_reported_and_not_applied(cluster):
    valid_scenario = cluster.write_chain_scenario().scenario_path.read_text()
    sent = cluster.start_nodes("a").send_payloads("a", "ipn:2.1", [b"kept"])
    with socket.socket(type=socket.SOCK_DGRAM) as occupied_socket:
        occupied_socket.bind((cluster.addresses["a"], 0))
        for text, expected_error in [
            (valid_scenario + "[[", "not valid TOML"),
            (valid_scenario.replace("[defaults]", '[defaults]\nrouter = "cgf"'), "did you mean 'cgr'"),
            (valid_scenario.replace("[nodes.a]", "[nodes.a]\nid = 7"), "give it id = 1"),
            ("speed = 2\n" + valid_scenario, "requires stopping the node"),
            (
                valid_scenario.replace(
                    "[nodes.a]", f"[nodes.a]\ncontrol_port = {occupied_socket.getsockname()[1]}"
                ),
                "cannot listen",
            ),
        ]:
            assert cluster.read_log("a").count("is ready") == 1
            cluster.scenario_path.write_text(text)
            with pytest.raises(UserError, match=f"{expected_error}.*keeps its plan"):
                reload_node(cluster.get_state_directory("a"))
    assert cluster.count_stored_bundles("a") == 1
    cluster.scenario_path.write_text(valid_scenario)
    assert cluster.start_nodes("b").receive_bundles("b", 1, 1, timeout=90) == sent
    cluster.stop_node("a")
    result = run_reload_command(cluster, "a")
    assert result.returncode == 2 and "no node is running" in result.stderr


@pytest.mark.slow
def test_changed_traffic_is_not_generated_retroactively(cluster):
    traffic = {"from": "a", "to": "b", "size": 10, "interval": 1000}
    cluster.write_chain_scenario(traffic=[traffic]).start_nodes("a", "--start", str(int(time.time()) - 2500))
    wait_until(lambda: cluster.fetch_status("a")["traffic"]["offered"] == 3)
    cluster.write_chain_scenario(traffic=[traffic | {"interval": 0.25, "end": 2400}])
    assert run_reload_command(cluster, "a").returncode == 0
    assert cluster.fetch_status("a")["traffic"]["offered"] == 3


@pytest.mark.parametrize("transport", ["ltp", pytest.param("tcp-reno", marks=pytest.mark.slow)])
async def test_reloads_under_load_lose_nothing_and_keep_applications_connected(
    cluster, monkeypatch, transport
):
    async def reload_all_nodes():
        for name in "abc" * 3:
            await asyncio.sleep(0.1)
            reload_count = cluster.read_log(name).count("reloaded")
            cluster.processes[name].send_signal(signal.SIGHUP)
            while cluster.read_log(name).count("reloaded") == reload_count:
                assert cluster.processes[name].poll() is None, cluster.read_log(name)
                await asyncio.sleep(0.02)

    # Stop the load generator from suppressing Disconnected, so that a lost connection fails the test.
    monkeypatch.setattr("tests.storage.test_durability.Disconnected", ())
    load_generator = LoadGenerator(
        cluster.write_chain_scenario(
            "abc", link={"transport": transport}, keyed=transport == "ltp"
        ).start_nodes(),
        20_000,
    )
    await load_generator.run(reload_all_nodes())
    assert load_generator.duplicate_count == 0


async def test_applications_that_connect_during_a_reload_are_served(cluster):
    cluster.write_chain_scenario().start_nodes("a")

    def reload_repeatedly():
        for _ in range(20):
            reload_node(cluster.get_state_directory("a"))

    async def connect_until(reload_task):
        response_count = 0
        while not reload_task.done():
            async with connect(cluster.get_state_directory("a")) as client:
                response_count += await client.round_trip(1) == 0
        return response_count

    reload_task = asyncio.create_task(asyncio.to_thread(reload_repeatedly))
    async with asyncio.timeout(30):
        assert all(await asyncio.gather(*(connect_until(reload_task) for _ in range(16))))
    await reload_task


async def test_connected_application_can_use_a_buffer_enlarged_by_a_reload(cluster):
    original_scenario = (
        cluster.write_chain_scenario(defaults={"buffer": "1MB"}).start_nodes("a").scenario_path.read_text()
    )
    async with connect(cluster.get_state_directory("a")) as client:
        with pytest.raises(Refused, match="raise 'buffer'"):
            await client.send("ipn:2.1", bytes(6_000_000), fragment=False)
        cluster.scenario_path.write_text(original_scenario.replace('"1MB"', '"20MB"'))
        await asyncio.to_thread(reload_node, cluster.get_state_directory("a"))
        await client.status()
        await client.send("ipn:2.1", bytes(6_000_000), fragment=False)
        assert (await client.status())["buffer"]["bundles"] == 1


FAULTY_ROUTER = """
from dtnd.agent.routing.router import Router

class Faulty(Router):
    def on_contact(self, neighbour, now):
        raise KeyError("no such thing")
"""


async def test_reload_rolls_back_if_the_new_router_raises_at_startup(cluster):
    (cluster.directory / "faulty.py").write_text(FAULTY_ROUTER)
    valid_scenario = cluster.write_chain_scenario(link={"transport": "tcp-reno"}).scenario_path.read_text()
    cluster.spawn_node("a", cwd=cluster.directory)
    wait_until(lambda: cluster.is_ready("a"))
    async with asyncio.timeout(30), connect(cluster.get_state_directory("a")) as client:
        await client.send("ipn:2.1", b"before")
        cluster.scenario_path.write_text(
            valid_scenario.replace("[defaults]", '[defaults]\nrouter = "faulty:Faulty"')
        )
        with pytest.raises(UserError, match=r"no such thing.*keeps its plan"):
            await asyncio.to_thread(reload_node, cluster.get_state_directory("a"))
        await client.send("ipn:2.1", b"after")
    cluster.scenario_path.write_text(valid_scenario)
    received = await asyncio.to_thread(cluster.start_nodes("b").receive_bundles, "b", 1, 2, timeout=90)
    assert set(received.values()) == {b"before", b"after"}
