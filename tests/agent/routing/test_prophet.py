"""PRoPHET, with the original equations and those of RFC 6693."""

import pytest
from pytest import approx

from dtnd.wire.messages import State
from tests.agent.manual_network import ManualNetwork


def test_original_equations_apply_encounters_aging_and_transitivity():
    network = ManualNetwork(3, "prophet")
    network.run_contact(2, 3)
    assert network[2].router.predictabilities == {3: 0.75}
    network.now = 60.0
    network.run_contact(1, 2)
    assert network[2].router.predictabilities == approx({3: 0.7203, 1: 0.75})
    assert network[1].router.predictabilities == approx({2: 0.75, 3: 0.75 * 0.7203 * 0.25})
    network.run_contact(1, 2)
    assert network[1].router.predictabilities[2] == approx(0.9375)


def test_rfc_6693_equations_scale_encounters_and_take_the_transitive_maximum():
    settings = {"equations": "rfc6693", "p_encounter": 0.7, "beta": 0.9, "gamma": 1, "typical_interval": 100}
    network = ManualNetwork(3, "prophet", settings={"prophet": settings})
    network.run_contact(2, 3)
    network.run_contact(1, 2)
    assert network[1].router.predictabilities == approx({2: 0.5, 3: 0.225})
    network.now = 50.0
    network.run_contact(1, 2)
    assert network[1].router.predictabilities == approx({2: 0.5 + 0.49 * 0.35, 3: 0.6715 * 0.5 * 0.9})


def test_only_a_neighbour_with_higher_predictability_gets_a_replica():
    network = ManualNetwork(4, "prophet")
    network.run_contact(2, 4)
    network.create_bundle(1, 4)
    assert not network.run_contact(1, 3)
    assert len(network.run_contact(1, 2)) == 1
    assert not network.run_contact(2, 3)


def test_reordered_and_duplicated_pages_are_applied_once():
    network = ManualNetwork(2, "prophet")
    network[2].router.restore({str(2**32 - n): 0.5 for n in range(1, 300)})
    network.open_contact(1, 2, should_exchange_messages=False)
    pages = [message for _, message in network[2].control.outbox if type(message) is State]
    assert len(pages) == 4
    network[1].control.receive_messages(2, pages[::-1] + pages, 0.0)
    network.exchange_messages()
    assert list(network[1].router.predictabilities.values())[1:] == approx([0.75 * 0.5 * 0.25] * 299)


def test_a_lost_table_is_requested_again():
    network = ManualNetwork(3, "prophet")
    network.run_contact(2, 3)
    network.create_bundle(1, 3)
    network.open_contact(1, 2, should_exchange_messages=False)
    network[2].control.outbox[:] = [
        entry for entry in network[2].control.outbox if type(entry[1]) is not State
    ]
    network.exchange_messages()
    assert not network.send_block(1, 2)
    network.now = 2.0
    network.exchange_messages()
    assert network.send_block(1, 2)


@pytest.mark.parametrize("elapsed_s", [5, 5000])
def test_predictabilities_propagate_along_a_chain_of_permanent_contacts(elapsed_s):
    network = ManualNetwork(5, "prophet")
    for number in range(1, 5):
        network.open_contact(number, number + 1)
    for network.now in range(elapsed_s):
        network.exchange_messages()
    network.create_bundle(1, 5)
    assert all(network.send_block(number, number + 1) for number in range(1, 5))
