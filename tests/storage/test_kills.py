"""Random kills on a three-hop chain. benchmarks/kills.py runs the same test with more kills."""

import asyncio
import random
from functools import partial

import pytest

from tests.storage.test_durability import LoadGenerator
from tests.support import wait_until


async def kill_random_nodes(cluster, count):
    """Kill and respawn `count` random nodes. Several may be down at once, and some die during startup."""
    rng, names = random.Random(2), list(cluster.addresses)
    for index in range(count):
        await asyncio.sleep(rng.uniform(0.02, 0.5))
        name = rng.choice(names)
        if index % 8:
            await asyncio.to_thread(wait_until, partial(cluster.is_ready, name))
        await asyncio.sleep(rng.uniform(0, 0.3))
        cluster.kill_node(name)
        cluster.spawn_node(name)
    await asyncio.to_thread(wait_until, lambda: all(map(cluster.is_ready, names)))


async def run_kill_test(cluster, count):
    """Run `count` kills under load on lossy links, assert that nothing is lost, and return the load
    generator.
    """
    cluster.write_chain_scenario(
        "abcd", proxy_options={"loss": 0.1, "duplicate": 0.05, "reorder": 0.05}, keyed=True
    ).start_nodes()
    load = LoadGenerator(cluster, 500)
    await load.run(kill_random_nodes(cluster, count))
    assert not any("damaged" in cluster.read_log(name) for name in cluster.addresses)
    return load


@pytest.mark.slow
async def test_no_accepted_bundle_is_lost_or_changed(cluster):
    await run_kill_test(cluster, 12)
