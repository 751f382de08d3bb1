"""Q-routing, DRQ-routing and Ants routing, against the Accelerated Ants paper's equations."""

from itertools import pairwise

import pytest
from pytest import approx

from dtnd.agent.bundle import Flow
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.study.results import summarise_run
from tests.agent.manual_network import ManualNetwork

LEARNING_ROUTERS = ["q-routing", "drq-routing", "ants", "accelerated-ants"]


def forward_bundle(network, *path):
    """Forward one bundle along `path`, with only one contact open at a time."""
    network.create_bundle(path[0], path[-1])
    for a, b in pairwise(path):
        assert network.run_contact(a, b)


def run_scenario(router, links, lifetime=3600, count=1, **defaults):
    """Return the summary of a run in which node a sends `count` bundles to node z."""
    scenario = {
        "duration": 4000,
        "defaults": {"router": router, "congestion": "none", **defaults},
        "nodes": {name: {} for link in links for name in link["between"]},
        "links": links,
        "traffic": [
            {"from": "a", "to": "z", "size": 100, "interval": 5, "count": count, "lifetime": lifetime}
        ],
    }
    network = Network(Scenario.model_validate(scenario), "test")
    return summarise_run(network, simulate(network))


def test_equation_3_sums_hop_time_hold_time_and_the_neighbours_minimum_q_value():
    network = ManualNetwork(4, "q-routing", delay=2.0, settings={"q-routing": {"direct": False}})
    network[2].router.q_table = {1: {4: 30.0}, 3: {4: 10.0}}
    network[2].router.hold_time_s = 4.0
    network[1].router.q_table = {2: {4: 8.0}}
    network.open_contact(2, 3)
    network.create_bundle(1, 4)
    network.run_contact(1, 2)
    assert network[1].router.q_table == {2: {4: 0.5 * (4 + 2 + 10) + 0.5 * 8}}


@pytest.mark.parametrize(
    ("router", "expected_row"), [("q-routing", None), ("drq-routing", {1: 0.5 * (2 + 1)})]
)
def test_equation_5_updates_the_reverse_path(router, expected_row):
    network = ManualNetwork(3, router, delay=2.0)
    network.create_bundle(1, 3)
    network.open_contact(1, 2)
    network.send_block(1, 2)
    network.open_contact(2, 3)
    network.send_block(2, 3)
    assert network[3].router.q_table.get(2) == expected_row


def test_q_routing_selects_the_minimum_q_value_unless_direct_delivery_applies():
    for direct, expected in ((False, 2), (True, 4)):
        network = ManualNetwork(4, "q-routing", settings={"q-routing": {"direct": direct}})
        network[1].router.q_table = {2: {4: 1.0}, 3: {4: 2.0}, 4: {4: 3.0}}
        for number in (2, 3, 4):
            network.open_contact(1, number)
        network.create_bundle(1, 4)
        assert [number for number in (2, 3, 4) if network.send_block(1, number)] == [expected]


def test_equations_6_to_8_reinforce_the_previous_hop():
    network = ManualNetwork(4, "ants")
    network.create_bundle(1, 4)
    network.run_contact(1, 2)
    network.open_contact(3, 4)
    network.run_contact(2, 3)
    # A cost of two hops gives delta = 1, and both initial probabilities are 0.5.
    assert network[3].router.probabilities == {1: approx({2: 0.75, 4: 0.25})}


@pytest.mark.parametrize("hop_time", [{}, {"hop_time": 1}])
@pytest.mark.parametrize(
    ("step_count", "expected_destinations"), [(0, {1}), (2, {1, 3, 4}), (5, {1, 2, 3, 4})]
)
def test_backward_exploration_reinforces_the_source_and_the_last_n_nodes(
    step_count, expected_destinations, hop_time
):
    network = ManualNetwork(5, "ants", settings={"ants": {"backward_steps": step_count, **hop_time}})
    forward_bundle(network, 1, 2, 3, 4, 5)
    assert network[5].router.probabilities.keys() == expected_destinations


def test_hop_time_makes_the_cost_the_elapsed_time():
    network = ManualNetwork(4, "accelerated-ants", settings={"accelerated-ants": {"hop_time": 10}})
    network.create_bundle(1, 4)
    network.now = 80.0
    network.run_contact(1, 2)
    network.now = 100.0
    network.open_contact(3, 4)
    network.run_contact(2, 3)
    assert network[3].router.probabilities == {1: approx({2: 0.75, 4: 0.25}), 2: approx({2: 5 / 6, 4: 1 / 6})}


def test_no_return_excludes_the_previous_hop_unless_it_is_the_only_neighbour():
    plain, accelerated = (ManualNetwork(4, name)[1].router for name in ("ants", "accelerated-ants"))
    assert {plain.choose(4, 2, [2, 3]) for _ in range(50)} == {2, 3}
    assert {accelerated.choose(4, 2, [2, 3]) for _ in range(50)} == {3}
    assert accelerated.choose(4, 2, [2]) == 2


@pytest.mark.parametrize("router", LEARNING_ROUTERS)
@pytest.mark.parametrize("memory", ["remember", "reset"])
def test_memory_setting_keeps_or_discards_learned_values_at_contact_end(router, memory):
    network = ManualNetwork(2, router, settings={router: {"memory": memory}})
    forward_bundle(network, 1, 2)
    rows = [row for agent in network.agents.values() for row in agent.router.save().values()]
    assert any(rows) == (memory == "remember")


@pytest.mark.parametrize("router", LEARNING_ROUTERS)
def test_a_looping_bundle_backs_off_and_is_delivered_when_a_contact_opens(router):
    links = [{"between": list(ends)} for ends in ("ab", "bc", "ca")]
    late_links = [{"between": [name, "z"], "contacts": [[3000, 3001]]} for name in "abc"]
    summary = run_scenario(router, links + late_links)
    assert summary.relayed < 300
    assert summary.latency_max_s == 3000


@pytest.mark.parametrize("router", LEARNING_ROUTERS)
def test_all_bundles_are_delivered_over_lossy_intermittent_links(router):
    windows = [[start, start + 7] for start in range(0, 4000, 10)]
    links = [
        {"between": list(ends), "loss": 0.2, "delay": 0.3, "contacts": windows}
        for ends in ("ab", "bc", "ca", "cz")
    ]
    summary = run_scenario(router, links, lifetime=10**6, count=40)
    assert (summary.delivered, summary.stored, summary.balanced) == (40, 0, True)


@pytest.mark.parametrize("router", LEARNING_ROUTERS)
def test_a_long_lived_bundle_crosses_a_chain_of_untrained_routers(router):
    links = [{"between": list(ends)} for ends in pairwise("abcdez")]
    assert run_scenario(router, links, lifetime=10**8, count=5).delivered == 5


def test_q_routing_converges_to_the_path_with_the_lower_delay():
    links = [{"between": list(ends), "delay": 1 if "c" in ends else 20} for ends in ("ab", "bz", "ac", "cz")]
    assert run_scenario("q-routing", links, count=200).latency_median_s == approx(2)


@pytest.mark.parametrize("router", LEARNING_ROUTERS)
def test_bundles_are_sent_by_priority_and_dropped_ones_are_skipped(router):
    network = ManualNetwork(2, router)
    bulk, dropped, urgent = (
        network[1].admission.create_bundles(Flow(1, 2, 1, 99.0, p), [9], 0.0, 0.0)[0] for p in (0, 1, 2)
    )
    network[1].retention.drop_bundles([dropped], "test", 0.0)
    assert [copy.id for copy in network.run_contact(1, 2)] == [urgent.id, bulk.id]
