"""No accepted bundle is lost or altered by process kills or by packet loss, duplication and reordering."""

import asyncio
import contextlib
import random
from functools import partial

import pytest

from dtnd import connect
from dtnd.daemon.client import Disconnected
from tests.support import wait_until


class LoadGenerator:
    """Sends random payloads of up to `max_bytes` from the first node to the last, across restarts."""

    def __init__(self, cluster, max_bytes):
        self.cluster, self.max_bytes = cluster, max_bytes
        self.names = list(cluster.addresses)
        self.accepted, self.received = {}, {}
        self.duplicate_count = 0
        self.is_sending = True

    async def send(self):
        rng = random.Random(1)
        while self.is_sending:
            with contextlib.suppress(Disconnected):
                async with connect(self.cluster.get_state_directory(self.names[0])) as node:
                    while self.is_sending:
                        payloads = [rng.randbytes(rng.randint(0, self.max_bytes)) for _ in range(20)]
                        ids = await node.send_batch(f"ipn:{len(self.names)}.7", payloads)
                        assert self.accepted.keys().isdisjoint(ids)
                        self.accepted.update(zip(ids, payloads, strict=True))
                        await asyncio.sleep(0.03)
            await asyncio.sleep(0.02)

    async def receive(self):
        while True:
            with contextlib.suppress(Disconnected):
                async with connect(self.cluster.get_state_directory(self.names[-1])) as node:
                    async for bundle in node.receive(7):
                        self.duplicate_count += bundle.id in self.received
                        assert self.received.setdefault(bundle.id, bundle.payload) == bundle.payload
            await asyncio.sleep(0.02)

    async def run(self, faults):
        """Send and receive until awaitable `faults` ends. Assert delivery and consistent counters."""
        send_task, receive_task = asyncio.create_task(self.send()), asyncio.create_task(self.receive())
        await faults
        self.is_sending = False
        await send_task
        await asyncio.to_thread(
            wait_until, lambda: self.accepted.keys() <= set(self.received) or receive_task.done(), 200, 0.1
        )
        assert not receive_task.done(), receive_task.exception()
        assert len(self.accepted) >= 20
        assert all(self.received[bundle_id] == payload for bundle_id, payload in self.accepted.items())
        await asyncio.to_thread(
            wait_until, lambda: not any(map(self.cluster.count_stored_bundles, self.names)), 200, 0.1
        )
        receive_task.cancel()
        for name in self.names:
            counters = (await asyncio.to_thread(self.cluster.fetch_status, name))["books"]
            assert set(counters["dropped"]) <= {"duplicate", "already-delivered"}
            removed_count = counters["forwarded"] + counters["delivered"] + sum(counters["dropped"].values())
            assert counters["created"] + counters["received"] == removed_count


async def kill_and_restart_nodes(cluster, count, seed=1):
    """Kill and restart `count` nodes one at a time: first each in order, then random ones."""
    rng, names = random.Random(seed), list(cluster.addresses)
    for index in range(count):
        await asyncio.sleep(rng.uniform(0.05, 0.4))
        name = names[index] if index < len(names) else rng.choice(names)
        cluster.kill_node(name)
        cluster.spawn_node(name)
        await asyncio.to_thread(wait_until, partial(cluster.is_ready, name))


@pytest.mark.parametrize("router", ["cgr", "epidemic"])
async def test_no_bundle_is_lost_when_each_node_is_killed_under_load(cluster, router):
    cluster.write_chain_scenario("abc", defaults={"router": router}, keyed=True).start_nodes()
    await LoadGenerator(cluster, 20_000).run(kill_and_restart_nodes(cluster, 3))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [0.0, 0.2])
async def test_no_bundle_is_lost_in_twenty_kills(cluster, loss):
    cluster.write_chain_scenario("abc", proxy_options={"loss": loss}, keyed=bool(loss)).start_nodes()
    await LoadGenerator(cluster, 8000).run(kill_and_restart_nodes(cluster, 20))


@pytest.mark.slow
async def test_each_bundle_is_delivered_once_despite_loss_duplication_and_reordering(cluster):
    cluster.write_chain_scenario(
        "abc", proxy_options={"loss": 0.2, "duplicate": 0.1, "reorder": 0.1}
    ).start_nodes()
    load = LoadGenerator(cluster, 8000)
    await load.run(asyncio.sleep(0.5))
    assert load.duplicate_count == 0
    assert cluster.scrape_metric("a", "dtnd_link_retransmitted_bytes_total") > 0
