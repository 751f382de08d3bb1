"""Copy counts in Spray and Wait."""

import pytest

from dtnd.agent.bundle import Note
from tests.agent.manual_network import ManualNetwork


def get_copy_counts(network):
    return [agent.router.get_copy_count(b.note) for agent in network.agents.values() for b in agent.buffer]


@pytest.mark.parametrize(("binary", "expected"), [(True, [1, 5, 2, 1, 1]), (False, [5, 1, 1, 1, 1, 1])])
def test_each_contact_transfers_half_of_the_copies_or_one(binary, expected):
    network = ManualNetwork(7, "spray-and-wait", settings={"spray-and-wait": {"binary": binary}})
    network.create_bundle(1, 7)
    for number in range(2, 7):
        network.run_contact(1, number)
    assert get_copy_counts(network) == expected


def test_the_last_copy_waits_for_the_destination():
    network = ManualNetwork(4, "spray-and-wait", settings={"spray-and-wait": {"copies": 2}})
    network.create_bundle(1, 4)
    assert network.run_contact(1, 2)
    assert not network.run_contact(1, 3)
    assert not network.run_contact(2, 3)
    assert network.run_contact(2, 4)


def test_copies_are_deducted_on_send_and_restored_on_failure():
    network = ManualNetwork(5, "spray-and-wait", settings={"spray-and-wait": {"copies": 2}})
    network.create_bundle(1, 5)
    network.open_contact(1, 2)
    network.open_contact(1, 3)
    transfer = network[1].build_transfer(2, 0.0)
    assert network[1].build_transfer(3, 0.0) is None
    network[1].transfers.fail_transfer(transfer, 0.0)
    assert network.send_block(1, 3)
    assert get_copy_counts(network) == [1, 1]


def test_a_replica_from_another_router_is_not_sprayed_again():
    assert ManualNetwork(2, "spray-and-wait")[1].router.get_copy_count(Note(spare=True)) == 1
