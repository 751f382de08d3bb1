"""The sender and the receiver of a primary copy never both delete it."""

from random import Random

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Flow
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.wire.ids import RangeSet


def build_agents(**defaults):
    """Return three fully linked agents, with an open contact between the first two."""
    links = [{"between": tuple(pair)} for pair in ("ab", "bc", "ac")]
    data = {"defaults": {"congestion": "none"} | defaults, "nodes": {name: {} for name in "abc"}}
    network = Network(Scenario.model_validate(data | {"links": links}), "test")
    a, b, c = (Agent(network, name, Random(1)) for name in "abc")
    for agent, peer in ((a, b), (b, a)):
        agent.set_contact(peer.number, network.planned[agent.number, peer.number].get_window_at(0), 0)
    return a, b, c


def send_bundles(sender, receiver):
    """Send all of `sender`'s bundles. Return the unacknowledged transfer and the declined indices."""
    sender.view.migrate(list(sender.buffer), sender.neighbours[receiver.number])
    transfer = sender.build_transfer(receiver.number, 1)
    copies = [Bundle(b.id, b.size, b.expires, b.flow, b.note) for b in transfer.bundles]
    return transfer, RangeSet.from_values(receiver.admission.receive_bundles(sender.number, copies, 1))


def test_a_bundle_that_returns_before_its_acknowledgement_stays_stored():
    a, b, _ = build_agents()
    a.admission.create_bundles(Flow(1, 3, 1, 100), [10], 0, 0)
    outbound, _ = send_bundles(a, b)
    inbound, _ = send_bundles(b, a)
    b.transfers.acknowledge_transfer(inbound, None, 2)
    a.transfers.acknowledge_transfer(outbound, None, 2)
    assert (len(a.buffer), len(b.buffer)) == (1, 0)
    assert a.accounting.counters.stored == 1 and not next(iter(a.buffer)).active_transfers


def test_the_sender_keeps_exactly_the_declined_bundles():
    a, b, _ = build_agents(buffer=100, congestion="dtnd.agent.congestion.controller:Controller")
    a.admission.create_bundles(Flow(1, 3, 1, 100), [30, 50, 10], 0, 0)
    b.admission.create_bundles(Flow(2, 3, 1, 100), [55], 0, 0)
    a.transfers.acknowledge_transfer(*send_bundles(a, b), 2)
    assert [bundle.size for bundle in a.buffer] == [50]
    assert (b.buffer.used_bytes, b.accounting.counters.declined) == (95, 1)
    assert a.neighbours[2].in_flight_bytes == 0


def test_a_destination_drops_the_duplicate_after_a_lost_acknowledgement():
    a, b, _ = build_agents()
    a.admission.create_bundles(Flow(1, 2, 1, 100), [10], 0, 0)
    unacknowledged, _ = send_bundles(a, b)
    b.retention.remove_delivered(b.inbox.pop_bundles(1, 100, 100), 1)
    a.transfers.fail_transfer(unacknowledged, 1)
    a.transfers.acknowledge_transfer(*send_bundles(a, b), 2)
    assert (b.accounting.counters.delivered, b.accounting.counters.dropped) == (1, {"duplicate": 1})
    assert (len(a.buffer), len(b.buffer)) == (0, 0)


def test_a_bundle_that_expires_in_flight_abandons_its_transfer():
    a, b, _ = build_agents()
    a.admission.create_bundles(Flow(1, 2, 1, 100), [10], 0, 0)
    transfer, _ = send_bundles(a, b)
    a.handle_timers(100)
    assert a.abandoned_transfers == [transfer] and a.neighbours[2].in_flight_bytes == 0
    a.transfers.acknowledge_transfer(transfer, None, 101)
    counters = a.accounting.counters
    assert (counters.dropped, counters.forwarded, counters.stored) == ({"expired": 1}, 0, 0)


def test_a_bundle_with_the_id_of_a_stored_bundle_does_not_replace_it():
    _, b, _ = build_agents()
    (stored,) = b.admission.create_bundles(Flow(2, 3, 1, 100), [10], 0, 0)
    b.admission.receive_bundles(1, [Bundle(stored.id, 99, 100, Flow(2, 2, 1, 100))], 1)
    assert list(b.buffer) == [stored] and (b.buffer.used_bytes, b.accounting.counters.stored) == (10, 1)
