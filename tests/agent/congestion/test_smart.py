import json
from collections import Counter
from itertools import groupby

import pytest

from dtnd import simulate
from dtnd.agent.bundle import Flow
from dtnd.agent.congestion.smart.encounters import Encounters
from dtnd.agent.congestion.smart.occupancy import InflowHistory
from dtnd.scenario.load import load
from dtnd.sim import simulator
from dtnd.study.bound import compute_bound
from dtnd.wire.messages import Dcn, Icn
from tests.agent.manual_network import ManualNetwork
from tests.agent.simulation_run import SimulationRun, build_link, build_smart_defaults, build_traffic

TEN_SLOT_BUFFER = 10_700
"""One queue may take 15/16 of it: ten bundles of 1000 bytes."""
SLOW_NOW_OR_FAST_LATER = [
    build_link("ab", [0, 900]),
    build_link("bd", [5000, 6000]),
    build_link("ac", [1000, 1100]),
    build_link("cd"),
]


@pytest.mark.parametrize(
    ("scenario", "share"), [("earth-mars", 0.9), ("earth-mars-periodic", 0.85), ("shifting-load", 0.9)]
)
def test_delivered_bytes_approach_the_upper_bound(scenario, share):
    network = load(scenario)
    assert simulate(network).delivered_bytes > share * compute_bound(network).bytes


def test_earth_mars_shows_the_states_the_notifications_and_the_learner():
    records = simulator.simulate(load("earth-mars"))
    assert {sample.state for record in records for sample in record.samples} >= {"NC", "PC", "C"}
    received_counts = sum((record.counters.control_received for record in records), Counter())
    assert min(received_counts["icn"], received_counts["dcn"], received_counts["availability"]) > 0
    assert records[0].samples[-1].q["to sat1/rely"] == 1
    assert records[0].samples[-1].reward > 0


def test_a_buffer_that_fills_and_drains_goes_through_the_four_states():
    run = SimulationRun(
        [build_link("ab", [500, 1000], rate="2 kbit/s")],
        [build_traffic("ab", 100, interval=4)],
        1000,
        {"a": 100_000},
    )
    states = [sample.state for sample in run.simulator.nodes[1].workload.record.samples]
    assert [state for state, _ in groupby(states)] == ["NC", "PC", "C", "DC", "NC"]


@pytest.mark.parametrize(
    "traffic", [build_traffic("ad", 50, 10_000), build_traffic("ad", 50, 5000, interval=20)]
)
def test_nothing_is_spilled_with_sufficient_capacity(traffic):
    assert set(
        SimulationRun(SLOW_NOW_OR_FAST_LATER, [traffic], defaults={"buffer": "1 MB"}).delivery_paths
    ) == {"acd"}


def test_a_source_that_would_overflow_spills_to_an_idle_relay():
    traffic, buffers = [build_traffic("ad", 200, 10_000, interval=5)], {"a": "500 kB"}
    assert SimulationRun(SLOW_NOW_OR_FAST_LATER, traffic, buffers=buffers).summary.delivered == 200
    assert SimulationRun(
        SLOW_NOW_OR_FAST_LATER, traffic, buffers=buffers, defaults=build_smart_defaults(spill=False)
    ).summary.refused


def test_a_spilled_bundle_does_not_return_to_the_relay_it_was_spilled_from():
    links = [
        build_link("ab", [0, 50]),
        build_link("bd", [900, 950]),
        build_link("ac", [100, 150]),
        build_link("cd", [200, 250]),
    ]
    run = SimulationRun(
        [*links, build_link("bc", [60, 70])], [build_traffic("ad", 30)], buffers={"c": 10_000}
    )
    assert set(run.delivery_paths) == {"abd"}


def test_an_icn_reroutes_bundles_to_another_relay_until_a_dcn():
    def prepare_run(run):
        def inject_message(message):
            run.agents["a"].control.receive_messages(2, [message], run.simulator.events.now)

        run.simulator.events.schedule_at(10, inject_message, Icn(0.0))
        run.simulator.events.schedule_at(30, inject_message, Dcn())

    links = [build_link("ab"), build_link("bd"), build_link("ac", delay=1), build_link("cd")]
    assert SimulationRun(
        links, [build_traffic("ad", 3, interval=20)], prepare=prepare_run
    ).delivery_paths == [
        "abd",
        "acd",
        "abd",
    ]


def test_sending_is_limited_to_the_neighbours_credit():
    links = [build_link("ab", [0, 100], [400, 500], delay=5), build_link("bc", [200, 300], [600, 700])]
    summary = SimulationRun(links, [build_traffic("ac", 20)], buffers={"b": TEN_SLOT_BUFFER}).summary
    assert (summary.delivered, summary.declined, summary.relayed) == (20, 0, 40)


def test_send_early_uses_a_distant_relays_capacity_before_its_advertisement():
    links = [build_link("ab", [0, 250], [1000, 1250], delay=100), build_link("bc", [400, 500], [1100, 1200])]
    counts = [
        SimulationRun(
            links,
            [build_traffic("ac", 20)],
            buffers={"b": TEN_SLOT_BUFFER},
            defaults=build_smart_defaults(send_early=early),
        ).summary.delivered
        for early in (True, False)
    ]
    assert counts == [20, 10]


@pytest.mark.parametrize(("lifetime", "repeat"), [(9000, None), (150, None), (9000, 300)])
def test_a_bundle_with_no_route_is_kept_until_it_expires(lifetime, repeat):
    def prepare_run(run):
        run.agents["a"].admission.create_bundles(Flow(1, 3, 7, lifetime), [1000], 0, 0)

    links = [build_link("ab", [100, 200]), {"from": "c", "to": "b"}]
    run = SimulationRun(
        links, [build_traffic("ab", start=5)], 300, {"a": 1000}, prepare=prepare_run, repeat=repeat
    )
    assert run.summary.refused == 1
    assert run.agents["a"].accounting.counters.dropped == ({"expired": 1} if lifetime < 300 else {})


def simulate_shared_relay(buffer=42_667, **options):
    """Return the delivery counts of two sources that share a relay, where one queue may hold 40 bundles.

    Source `a` always has the first contact after the relay has drained.
    """
    links = [build_link("ar", [10, 20]), build_link("br", [30, 40]), build_link("rd", [60, 90])]
    traffic = [
        build_traffic("ad", None, interval=2),
        build_traffic("bd", None, interval=2, priority=options.pop("priority", "normal")),
    ]
    sources = SimulationRun(links, traffic, 3000, {"r": buffer}, repeat=100, **options).summary.sources
    return sources["a"].delivered, sources["b"].delivered


def test_sources_that_compete_for_a_relay_share_it_and_waste_none_of_it():
    a, b = simulate_shared_relay()
    assert a == pytest.approx(b, rel=0.1)
    greedy, starved = simulate_shared_relay(40_000, defaults=build_smart_defaults(fair=False))
    assert greedy > 10 * starved
    assert a + b >= 0.97 * (greedy + starved)


def test_urgent_traffic_gets_the_larger_share_of_a_relay():
    a, b = simulate_shared_relay(priority="urgent")
    assert b > 4 * a > 0


def test_sources_behind_one_neighbour_each_get_a_fair_share():
    links = [
        build_link("am"),
        build_link("bm"),
        build_link("mr", [30, 40]),
        build_link("cr", [10, 20]),
        build_link("rd", [60, 90]),
    ]
    traffic = [build_traffic(source + "d", None, interval=2) for source in "abc"]
    sources = SimulationRun(links, traffic, 3000, {"r": 60_000}, repeat=100).summary.sources
    counts = [sources[name].delivered for name in "abc"]
    assert max(counts) < 1.25 * min(counts)


def test_a_full_source_reserves_capacity_for_its_urgent_traffic():
    traffic = [
        build_traffic("ab", None, interval=0.5),
        build_traffic("ab", None, start=45, interval=20, priority="urgent"),
    ]
    run = SimulationRun([build_link("ab", [90, 100])], traffic, 3000, {"a": 40_000}, repeat=100)
    assert sum(bundle.flow.priority == 2 for bundle in run.delivered_bundles) > 0.9 * 148


@pytest.mark.parametrize("scenario", ["missed-contacts", "shortened-contacts", "lossy-links"])
def test_learning_increases_deliveries_under_an_inaccurate_plan(scenario):
    without_learning = simulate(scenario, overrides={"defaults.settings.smart.learning": False})
    assert simulate(scenario).delivered > 1.1 * without_learning.delivered


def simulate_unreliable_link(actual, traffic, **options):
    """Simulate a fast route whose link b-d has only the `actual` contacts, and a slow reliable route."""
    contacts = [[start, start + 20] for start in range(30, 3000, 100)]
    links = [
        build_link("ab"),
        build_link("bd", *contacts, actual=actual),
        build_link("ac"),
        build_link("cd", delay=150),
    ]
    return SimulationRun(links, traffic, 3500, **options)


def test_learned_state_survives_json_and_applies_from_the_start():
    first = simulate_unreliable_link([], [build_traffic("ad")])
    learned = json.loads(json.dumps({name: agent.save_learned() for name, agent in first.agents.items()}))
    assert first.delivery_paths != ["acd"]
    assert simulate_unreliable_link([], [build_traffic("ad")], learned=learned).delivery_paths == ["acd"]


def test_a_link_that_recovers_is_used_again():
    actual = [[start, start + 20] for start in range(1030, 3000, 100)]
    assert simulate_unreliable_link(
        actual, [build_traffic("ad", 2, start=910, interval=1900)]
    ).delivery_paths == ["acd", "abd"]


def test_an_unreliable_link_is_used_if_no_other_route_is_timely():
    assert simulate_unreliable_link(
        [[930, 950]], [build_traffic("ad", start=910, lifetime=100)]
    ).delivery_paths == ["abd"]


def test_a_source_keeps_its_primary_copies_and_evicts_replicas():
    network = ManualNetwork(3, congestion="smart", buffer=220)
    replica = network.create_bundle(2, 3)
    network.run_contact(2, 1)
    own = [network.create_bundle(1, 3), network.create_bundle(1, 3)]
    assert list(network[1].buffer) == own
    assert network[1].accounting.counters.dropped == {"spare-replica": 1}
    assert network.create_bundle(1, 3) is None
    assert replica.is_stored and not replica.note.spare


def test_the_primary_copy_passes_to_a_node_in_contact_with_its_destination():
    network = ManualNetwork(4, congestion="smart", buffer=300)
    network.create_bundle(2, 4)
    bundle = network.create_bundle(1, 3)
    network.open_contact(2, 3)
    (copy,) = network.run_contact(1, 2)
    assert (bundle.note.spare, copy.note.spare) == (True, False)


def test_encounter_counts_affect_the_likelihood_only_if_overdispersed():
    even, uneven = (Encounters(ManualNetwork(6)[1].view, is_learning=True) for _ in range(2))
    for number, even_count, uneven_count in zip(
        range(2, 7), (9, 12, 10, 8, 11), (40, 2, 3, 1, 4), strict=True
    ):
        even.record_encounter(number, even_count)
        uneven.record_encounter(number, uneven_count)
    assert even.estimate_likelihood(3, 0) == even.estimate_likelihood(5, 0) == 1
    assert uneven.estimate_likelihood(2, 0) > 3 > 0.5 > uneven.estimate_likelihood(5, 0)


def test_a_steady_flow_is_forecast_and_a_burst_is_not():
    steady, burst = InflowHistory(), InflowHistory()
    for second in range(5000):
        steady.add(1, 10, second)
    burst.add(1, 50_000, 4990)
    assert steady.forecast_bytes(2000, 5000) == pytest.approx(20_000, rel=0.1)
    assert burst.forecast_bytes(100, 5000) == 0
