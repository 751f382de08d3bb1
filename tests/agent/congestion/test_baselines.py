from hypothesis import given, strategies as st
from pytest import approx

from dtnd.agent.congestion.afner import get_forwarding_count
from dtnd.agent.congestion.ccc import compute_credit
from dtnd.agent.congestion.ranking import Ranking
from tests.agent.manual_network import ManualNetwork


def test_none_drops_the_earliest_received_bundle():
    network = ManualNetwork(2, buffer=200)
    _, *rest = [network.create_bundle(1, 2, lifetime=lifetime) for lifetime in (900, 100, 500)]
    assert list(network[1].buffer) == rest


@given(st.lists(st.tuples(st.sampled_from("aarrdl"), st.integers(0, 5)), max_size=120))
def test_a_ranking_agrees_with_sorting(steps):
    network = ManualNetwork(2)
    node = network[1]

    def get_key(bundle):
        return bundle.note.marks.get("key", 0)

    ranking = Ranking(node.view, get_key)
    for step, number in steps:
        stored = list(node.buffer)
        if step == "a":
            network.create_bundle(1, 2)
        elif step == "l":
            assert ranking.select_lowest(100 * number) == sorted(stored, key=get_key)[:number]
        elif stored and step == "r":
            node.retention.replace_note(stored[number % len(stored)], stored[0].note.marked(key=number))
        elif stored:
            node.retention.drop_bundles([stored[number % len(stored)]], "test", 0.0)


def test_afner_counts_forwardings_on_both_copies():
    network = ManualNetwork(4, congestion="afner")
    bundle = network.create_bundle(1, 4)
    network.run_contact(1, 2)
    (copy,) = network.run_contact(1, 3)
    assert get_forwarding_count(bundle) == get_forwarding_count(copy) == 2


def test_afner_drops_by_descending_forwarding_count_down_to_the_average():
    network = ManualNetwork(2, congestion="afner", buffer=400)
    for number in (0, 1, 2, 5):
        bundle = network.create_bundle(1, 2)
        network[1].retention.replace_note(bundle, bundle.note.marked(forwardings=number))
    assert network.create_bundle(1, 2, size=300) is None
    assert len(network[1].buffer) == 4
    assert network.create_bundle(1, 2, size=200)
    assert list(map(get_forwarding_count, network[1].buffer)) == [0, 1, 0]


def test_ccc_moves_credit_from_the_sender_to_the_receiver():
    network = ManualNetwork(3, congestion="ccc")
    bundle = network.create_bundle(1, 3, lifetime=1000)
    network.now = 200.0
    (copy,) = network.run_contact(1, 2)
    assert (compute_credit(bundle, 200), compute_credit(copy, 200)) == approx((700, 900))
    assert (compute_credit(bundle, 950), compute_credit(copy, 950)) == approx((0, 150))


def test_ccc_drops_the_lowest_credit_including_the_arrival():
    network = ManualNetwork(2, congestion="ccc", buffer=200)
    high_credit, _ = network.create_bundle(1, 2, lifetime=900), network.create_bundle(1, 2, lifetime=500)
    assert network.create_bundle(1, 2, lifetime=100) is None
    highest_credit = network.create_bundle(1, 2, lifetime=1000)
    assert list(network[1].buffer) == [high_credit, highest_credit]


def test_rrcc_limit_has_additive_increase_and_multiplicative_decrease():
    rrcc = ManualNetwork(2, congestion="rrcc", settings={"rrcc": {"initial_limit": 10}})[1].controller
    rrcc.adapt_limit(2, 10)
    assert (rrcc.congestion, rrcc.limit) == (approx(0.18), 2)
    rrcc.adapt_limit(0, 5)
    assert (rrcc.congestion, rrcc.limit) == (approx(0.018), 3)


def test_rrcc_limits_replicas_but_not_deliveries_and_renews_in_a_long_contact():
    network = ManualNetwork(3, congestion="rrcc")
    for destination in [3] * 5 + [2] * 3:
        network.create_bundle(1, destination)
    network.open_contact(1, 2)
    assert [copy.destination for copy in network.send_block(1, 2)] == [2, 2, 2, 3]
    assert not network.send_block(1, 2)
    network.now = 60.0
    network.exchange_messages()
    assert len(network.send_block(1, 2)) == 2


def test_rrcc_counts_its_neighbours_drops():
    network = ManualNetwork(3, congestion="rrcc", buffer=100, settings={"rrcc": {"initial_limit": 10}})
    network.create_bundle(2, 3)
    network.create_bundle(2, 3)
    network.run_contact(2, 1)
    assert (network[1].controller.congestion, network[1].controller.limit) == (approx(0.9), 2)


def build_sr_network(**options):
    """Return a network with one copy per bundle, so that only the controller sends to node 2."""
    settings = {"spray-and-wait": {"copies": 1}}
    return ManualNetwork(3, "spray-and-wait", "sr", buffer=500, settings=settings, **options)


def offer_eight_bundles(network):
    """Create eight bundles at node 1. Return its drop count and the bundle count of node 2."""
    for _ in range(8):
        assert network.create_bundle(1, 3)
        network.send_block(1, 2)
    return network[1].accounting.counters.dropped.total(), len(network[2].buffer)


def test_sr_pushes_to_an_empty_neighbour_without_drops_and_pulls_later():
    network = build_sr_network()
    network.open_contact(1, 2)
    assert offer_eight_bundles(network) == (0, 4)
    network.run_contact(1, 3)
    assert len(network.send_block(2, 1)) == 3
    assert (len(network[1].buffer), len(network[2].buffer)) == (3, 1)


def test_sr_drops_without_a_neighbour_within_longest_delay():
    assert offer_eight_bundles(build_sr_network()) == (3, 0)
    distant = build_sr_network(delay=240.0)
    distant.open_contact(1, 2)
    assert offer_eight_bundles(distant) == (3, 0)
