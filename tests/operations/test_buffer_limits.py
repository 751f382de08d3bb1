"""A full buffer delays only the traffic that filled it, and deletes nothing that was accepted."""

import asyncio
import time

import pytest

from dtnd.daemon.client import Refused
from tests.cluster import generate_payloads
from tests.support import wait_until


def test_payload_crosses_a_relay_with_a_smaller_buffer(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "100 kB"}}).start_nodes()
    sent = cluster.send_payloads("a", "ipn:3.1", generate_payloads("file", 1, 300_000))
    assert cluster.receive_bundles("c", 1, 1) == sent


@pytest.mark.slow
def test_concurrent_payloads_that_each_fit_the_destination_are_reassembled(cluster):
    """Payloads above 4 MiB travel as fragments, which the limited rate interleaves."""
    source_names = [f"source{number}" for number in range(4)]
    nodes = {"archive": {"id": 1, "buffer": "5.5 MB"}}
    nodes |= {name: {"id": node_id} for node_id, name in enumerate(source_names, 2)}
    cluster.write_scenario(nodes, [(name, "archive", {"rate": "40 Mbit/s"}) for name in source_names])
    cluster.start_nodes(source_names)
    sent = {}
    for name in source_names:
        sent |= cluster.send_payloads(name, "ipn:1.1", generate_payloads(name, 1, 5_000_000))
    cluster.start_nodes(["archive"])
    received = cluster.receive_bundles("archive", 1, len(sent), timeout=40)
    assert received.keys() == sent.keys()
    assert received == sent


def test_unread_service_blocks_neither_other_services_nor_transit(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "100 kB"}}).start_nodes()
    backlog = cluster.send_payloads("a", "ipn:2.1", generate_payloads("backlog", 200, 1000))

    def is_backlog_stalled():
        status = cluster.fetch_status("a")
        return status["books"]["forwarded"] and not status["neighbours"][0]["in_flight_bytes"]

    wait_until(is_backlog_stalled)
    other_service = cluster.send_payloads("a", "ipn:2.2", generate_payloads("other service", size=1000))
    transit = cluster.send_payloads("a", "ipn:3.1", generate_payloads("transit", size=1000))
    assert cluster.receive_bundles("b", 2, len(other_service)) == other_service
    assert cluster.receive_bundles("c", 1, len(transit)) == transit
    assert cluster.receive_bundles("b", 1, len(backlog)) == backlog


def test_backlog_for_one_destination_does_not_block_an_urgent_bundle(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "100 kB"}}).start_nodes("ab")
    backlog = cluster.offer_payloads("b", "ipn:3.1", generate_payloads("bulk", 150, 1000), priority="bulk")
    assert 0 < len(backlog) <= 100
    urgent = cluster.send_payloads("b", "ipn:1.1", [bytes(100)], priority="urgent", timeout=5)
    assert cluster.receive_bundles("a", 1, 1) == urgent
    assert cluster.start_nodes("c").receive_bundles("c", 1, len(backlog)) == backlog


def test_bundles_without_a_route_are_kept_until_the_plan_is_extended(cluster):
    def write_plan(rover_contacts):
        nodes = {"ground": {"id": 1, "buffer": "100 kB"}, "orbiter": {"id": 2}, "rover": {"id": 3}}
        links = [("ground", "orbiter", {"contacts": [[0, "30d"]]})]
        links.append(("ground", "rover", {"contacts": rover_contacts}))
        cluster.write_scenario(nodes, links)

    write_plan([])
    cluster.start_nodes(None, "--start", str(int(time.time()) - 60))
    unroutable = cluster.offer_payloads("ground", "ipn:3.1", generate_payloads("rover", 10, 10_000))
    assert unroutable
    routable = cluster.offer_payloads("ground", "ipn:2.1", generate_payloads("orbiter", 10, 10_000))
    assert cluster.fetch_status("ground")["books"]["dropped"] == {}
    assert cluster.receive_bundles("orbiter", 1, len(routable)) == routable

    write_plan([[0, "30d"]])
    for name in ("ground", "rover"):
        assert cluster.reload_node(name).returncode == 0
    assert cluster.receive_bundles("rover", 1, len(unroutable)) == unroutable


def test_receiver_that_never_acknowledges_blocks_neither_other_services_nor_transit(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "100 kB"}}).start_nodes()

    async def hold_service(client):
        await anext(client.receive(1))
        await asyncio.to_thread(wait_until, lambda: cluster.count_stored_bundles("b") > 80)
        for name, destination in [("b", "ipn:2.2"), ("c", "ipn:3.2")]:
            payloads = generate_payloads(name, 20, 1000)
            sent = await asyncio.to_thread(cluster.send_payloads, "a", destination, payloads)
            assert await asyncio.to_thread(cluster.receive_bundles, name, 2, len(sent)) == sent

    cluster.send_payloads("a", "ipn:2.1", generate_payloads("backlog", 300, 1000))
    cluster.call_client("b", hold_service)


def test_stored_payload_crosses_a_relay_whose_buffer_shrinks(cluster):
    cluster.write_chain_scenario("abc").start_nodes("a")
    sent = cluster.send_payloads("a", "ipn:3.1", generate_payloads("file", 1, 6_000_000))
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "300 kB"}})
    assert cluster.reload_node("a").returncode == 0
    assert cluster.start_nodes("bc").receive_bundles("c", 1, 1) == sent


def test_payload_that_exceeds_the_destinations_buffer_is_refused(cluster):
    cluster.write_chain_scenario(nodes={"b": {"buffer": "1 MB"}}).start_nodes("a")
    with pytest.raises(Refused, match="more than the destination's buffer of 1000000"):
        cluster.send_payloads("a", "ipn:2.1", [bytes(1_000_001)])


def test_payload_that_must_stay_whole_is_kept_and_reported(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "100 kB"}}).start_nodes("a")
    cluster.send_payloads("a", "ipn:3.1", [bytes(300_000)], fragment=False)
    expected = [{"destination": "ipn:3 (c)", "reason": "too-large", "bundles": 1}]
    wait_until(lambda: list(cluster.fetch_status("a")["blocked"]) == expected)


def test_concurrent_files_for_unread_services_leave_room_for_other_traffic(cluster):
    cluster.write_chain_scenario(
        "abc", nodes={"b": {"buffer": "8 MB"}}, link={"rate": "200 Mbit/s"}
    ).start_nodes("ac")
    for name, service in [("a", 1), ("c", 2)]:
        cluster.send_payloads(name, f"ipn:2.{service}", generate_payloads(name, 1, 5_000_000))
    cluster.start_nodes("b")
    wait_until(lambda: cluster.fetch_status("b")["buffer"]["awaiting_application_bytes"] >= 5_000_000)
    wait_until(
        lambda: not any(cluster.fetch_status(name)["neighbours"][0]["in_flight_bytes"] for name in "ac")
    )
    for name, destination in [("b", "ipn:2.3"), ("c", "ipn:3.3")]:
        sent = cluster.send_payloads("a", destination, generate_payloads("probe"))
        assert cluster.receive_bundles(name, 3, len(sent)) == sent


def test_waiting_large_payload_does_not_block_a_smaller_one(cluster):
    cluster.write_chain_scenario("abc", nodes={"b": {"buffer": "20 MB"}}).start_nodes("b")
    cluster.send_payloads("b", "ipn:3.1", [bytes(5_000_000)])

    async def send_while_waiting(client):
        is_waiting = asyncio.Event()
        client.on_waiting = lambda _: is_waiting.set()
        large_send = asyncio.create_task(client.send("ipn:3.1", bytes(16_000_000)))
        await is_waiting.wait()
        assert await asyncio.to_thread(cluster.offer_payloads, "b", "ipn:1.1", [bytes(5_000_000)])
        client.cancel_sends()
        with pytest.raises(Refused):
            await large_send

    cluster.call_client("b", send_while_waiting)
