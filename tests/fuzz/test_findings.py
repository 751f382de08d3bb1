"""Regression tests for failures found by fuzzing."""

import asyncio

import pytest

from dtnd.wire import bundle as bp, ltp
from dtnd.wire.eid import NONE, Ipn
from tests.in_process_node import open_isolated_daemon


@pytest.fixture
async def node(tmp_path):
    async with open_isolated_daemon(tmp_path) as daemon:
        yield daemon


async def receive_bundle(daemon, session, destination, creation_time_ms, lifetime_ms, source=1):
    """Pass `daemon` a bundle for node `destination` in one LTP segment from node 1, and let it poll."""
    primary = bp.Primary(
        0, bp.CRC32C, Ipn(destination, 1), Ipn(source, 1), NONE, creation_time_ms, 5, lifetime_ms
    )
    data = bp.encode(primary, b"payload", bp.encode_block(bp.ORIGIN, 2, 0, 0, b"\x82\x07\x01"))
    segment = ltp.encode(ltp.Segment(ltp.END_OF_BLOCK, 1, session, (1, 0, len(data), 1, 0), data))
    daemon.links.adjacencies[1].link.receive_datagrams(
        memoryview(segment), len(segment), daemon.clock.get_time()
    )
    daemon.scheduler.schedule_poll()
    await asyncio.sleep(0)


async def test_id_shared_by_a_transit_bundle_and_a_local_bundle_is_stored_once(node):
    creation_time_ms = node.clock.to_dtn_time_ms(node.clock.get_time())
    await receive_bundle(node, 1, 4, creation_time_ms, 10**9)
    await receive_bundle(node, 2, 2, creation_time_ms, 10**9)
    assert node.agent.accounting.counters.received == 2
    assert node.agent.accounting.counters.stored == len(node.agent.buffer) == 1


async def test_bundle_with_maximum_creation_time_and_lifetime_is_relayed(node):
    error_contexts = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: error_contexts.append(context))
    await receive_bundle(node, 1, 3, 2**64 - 1, 2**64 - 1)
    assert not error_contexts and node.agent.accounting.counters.relayed == 1
