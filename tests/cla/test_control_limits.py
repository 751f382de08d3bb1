"""Bounds on the memory and CPU time that a neighbour's control messages can consume."""

from itertools import count

import pytest

from dtnd.cla import control_channel
from dtnd.wire import control
from dtnd.wire.ids import ID_LIMIT
from dtnd.wire.messages import Icn, Query, Receipts, State, Summary
from tests.cluster import CONTROL_PORT
from tests.in_process_node import open_isolated_daemon


@pytest.fixture
async def node(tmp_path):
    async with open_isolated_daemon(tmp_path) as daemon:
        yield daemon


@pytest.fixture
def receive_message(node):
    """Return a function that passes `node` a control message from neighbour `sender`."""
    serials = count(1)

    def receive(message, sender=1):
        datagram = control.encode(
            control.Envelope(sender, node.clock.epoch + node.clock.get_time(), 0, message)
        )
        datagram = datagram[:-32] + next(serials).to_bytes(16) + bytes(16)
        node.links.receive_control_datagram(datagram, (node.peers[sender].host, CONTROL_PORT))

    return receive


def build_sparse_boundaries(page_index):
    """Return the boundaries of 100 one-id ranges that no other `page_index` overlaps."""
    return list(range(1000 * page_index + 1, 1000 * page_index + 201))


async def test_receipts_are_bounded(node, receive_message, monkeypatch):
    monkeypatch.setattr(control_channel, "_MAX_ID_RANGES", 1000)
    monkeypatch.setattr(control_channel, "_MAX_RECEIPT_PAGES", 20)
    for page_index in range(50):
        receive_message(Receipts(1e12 + page_index, [1, 2]))
    for page_index in range(50):
        receive_message(Receipts(1e12, build_sparse_boundaries(page_index)))
    assert (
        len(node.agent.history.receipts.pages) == 20
        and len(node.agent.history.receipts.ids.boundaries) <= 2200
    )
    assert node.peers[1].rejection_counts["excess"] >= 60


async def test_a_summary_is_bounded(node, receive_message, monkeypatch):
    monkeypatch.setattr(control_channel, "_MAX_ID_RANGES", 1000)
    monkeypatch.setattr(node.agent.router, "replicates", True)
    for page_index in range(50):
        receive_message(
            Summary(
                1000 * page_index,
                ID_LIMIT if page_index == 49 else 1000 * page_index + 1000,
                build_sparse_boundaries(page_index),
            )
        )
    assert len(node.agent.neighbours[1].known_ids.boundaries) <= 2200 and node.agent.neighbours[1].has_summary


async def test_routing_state_for_unknown_nodes_is_discarded(node, receive_message):
    receive_message(State("q-routing", [(number, 1.0, 10) for number in range(3, 100)]))
    assert node.agent.router.q_table[1].keys() == {3, 4}


async def test_control_message_flood_does_not_starve_another_neighbour(node, receive_message, monkeypatch):
    monkeypatch.setattr(control_channel, "_MAX_CPU_BURST_S", 0.001)
    monkeypatch.setattr(control_channel, "_MAX_CPU_SHARE", 0.001)
    for _ in range(500):
        receive_message(Query(True))
    receive_message(Icn(1.0), sender=3)
    assert (
        node.peers[1].rejection_counts["excess"] > 100
        and node.agent.accounting.counters.control_received["icn"] == 1
    )
