"""Contacts that change while agents and the simulator are running."""

import pytest

from dtnd.agent.registry import ROUTERS
from dtnd.errors import UserError
from dtnd.scenario.plan import Plan, Window
from dtnd.sim.simulator import Simulator, simulate
from tests.agent.simulation_run import build_link, build_network, build_traffic
from tests.sim.test_pairs import build_ring_network


def run_with_update(links, new_links, traffic, update_time, **keys):
    """Replace the contacts of `links` with those of `new_links` at `update_time`. Return delivery times."""
    simulator, updated = (
        Simulator(build_network(links, traffic, **keys)),
        build_network(new_links, traffic, **keys),
    )
    simulator.run_until(update_time)
    simulator.apply_plan_update(updated.planned, updated.actual)
    records = simulator.run()
    assert all(record.counters.stored == record.stored for record in records)
    assert all(record.counters.dropped.keys() <= {"already-delivered"} for record in records)
    return [round(time) for record in records for time in record.delivered.time]


@pytest.mark.parametrize("router", ["cgr", "epidemic"])
@pytest.mark.parametrize(("contact", "expected_time"), [([200, 300], 200), ([50, 300], 100)])
def test_a_bundle_with_no_route_leaves_in_an_added_contact(router, contact, expected_time):
    links, new_links = (
        [build_link("ab"), build_link("bc", [0, 1])],
        [build_link("ab"), build_link("bc", [0, 1], contact)],
    )
    times = run_with_update(
        links, new_links, [build_traffic("ac", start=10)], 100, defaults={"router": router}
    )
    assert times == [expected_time]


def test_a_removed_contact_is_replaced_by_the_next_best_route():
    detour = [build_link("ab", [300, 310]), build_link("bc", [400, 410])]
    links, new_links = (
        [build_link("ac", [200, 210], [900, 910]), *detour],
        [build_link("ac", [900, 910]), *detour],
    )
    assert run_with_update(links, links, [build_traffic("ac")], 100) == [200]
    assert run_with_update(links, new_links, [build_traffic("ac")], 100) == [400]


@pytest.mark.parametrize("is_opportunistic", [False, True])
def test_an_open_contact_closes_when_it_is_removed(is_opportunistic):
    links, new_links = [build_link("ab", [0, 1000])], [build_link("ab", [500, 1000])]
    keys = {"opportunistic": is_opportunistic, "defaults": {"router": "q-routing"}}
    assert run_with_update(
        links, new_links, [build_traffic("ab", 2, start=50, interval=100)], 100, **keys
    ) == [
        50,
        500,
    ]


def test_waiting_bundles_are_requeued_when_contact_volumes_change():
    links, new_links = [build_link("ab", [200, 201], rate="8 kbit/s")], [build_link("ab", [300, 400])]
    assert run_with_update(
        links, new_links, [build_traffic("ab", size=5000), build_traffic("ab", size=100)], 100
    ) == [
        300,
        300,
    ]


def test_an_update_of_the_actual_contacts_reaches_the_links_and_not_the_agents():
    contacts = [200, 210], [400, 410]
    simulator = Simulator(build_network([build_link("ab", *contacts)], [build_traffic("ab")]))
    updated = build_network([build_link("ab", *contacts, actual=[[400, 410]])], [])
    simulator.run_until(100)
    simulator.apply_plan_update(updated.planned, updated.actual)
    assert [window.start for window in simulator.nodes[1].agent.plan[1, 2].windows] == [200, 400]
    assert [round(time) for time in simulator.run()[1].delivered.time] == [405]


@pytest.mark.parametrize(("return_start", "expected_time"), [(500, 501), (200, 201)])
def test_an_earlier_return_contact_advances_a_running_retransmission_timer(return_start, expected_time):
    # The block sent at time 0 is lost. Its timer expires one processing margin into the return contact.
    forward_link = {"from": "a", "to": "b", "contacts": [[0, 1000]], "actual": [[50, 1000]]}
    links, new_links = (
        [forward_link, {"from": "b", "to": "a", "contacts": [[start, start + 10]]}]
        for start in (500, return_start)
    )
    assert run_with_update(links, new_links, [build_traffic("ab")], 100) == [expected_time]


def test_a_restarted_node_keeps_the_updated_plan():
    faults = [{"node": "a", "action": "kill", "at": 150, "for": 10}]
    links, new_links = [build_link("ab", [0, 1])], [build_link("ab", [200, 300])]
    assert run_with_update(links, new_links, [build_traffic("ab", start=10)], 100, faults=faults) == [200]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.slow
def test_an_equal_plan_changes_no_record(router):
    ring, equal_ring = (build_ring_network(router, "smart", False) for _ in range(2))
    simulator = Simulator(ring)
    for update_time in (0, 90, 333.3, 600):
        simulator.run_until(update_time)
        simulator.apply_plan_update(equal_ring.planned, equal_ring.actual)
    assert [record.to_plain() for record in simulator.run()] == [
        record.to_plain() for record in simulate(ring)
    ]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.slow
def test_updates_under_load_lose_no_copy(router):
    ring = build_ring_network(router, "smart", False)
    simulator = Simulator(ring)
    for shift_s in range(50, 1000, 110):
        windows = {
            pair: [w._replace(start=w.start + shift_s, end=w.end + shift_s) for w in timeline.windows]
            for pair, timeline in ring.planned.timelines.items()
        }
        simulator.run_until(shift_s * 1.3)
        simulator.apply_plan_update(plan := Plan(windows), plan)
    for record in simulator.run():
        assert record.counters.stored == record.stored
        assert record.counters.dropped.keys() <= {
            "expired",
            "duplicate",
            "already-delivered",
            "spare-replica",
        }


def test_a_plan_with_an_unknown_direction_is_rejected():
    agent = Simulator(build_network([build_link("ab"), build_link("bc")], [])).nodes[1].agent
    plan = agent.plan
    with pytest.raises(UserError, match="from ipn:1 to ipn:3, which is not a link"):
        agent.apply_plan_update(Plan({(1, 3): [Window(0, 10)]}), 0)
    assert agent.plan is plan


@pytest.mark.parametrize(
    ("removed_pairs", "expected_in_flight_bytes"),
    [([(1, 3)], 0), ([(3, 1)], 0), ([(1, 3), (3, 1)], 0), ([(2, 1)], 100)],
    ids=["outbound", "return", "both", "other-link"],
)
def test_an_open_transfer_is_rerouted_if_its_link_loses_the_next_contact(
    removed_pairs, expected_in_flight_bytes
):
    direct = build_link("ac", [0, 1], [500, 600], delay=2)
    links = [
        build_link("ab", [0, 1], [700, 710]),
        direct,
        build_link("bd", [950, 960]),
        build_link("cd", [900, 910]),
    ]
    network = build_network(links, [build_traffic("ad", size=100)])
    simulator = Simulator(network)
    simulator.run_until(100)
    neighbour = simulator.nodes[1].agent.neighbours[3]
    assert neighbour.in_flight_bytes == 100
    windows = {pair: timeline.windows for pair, timeline in network.planned.timelines.items()}
    plan = Plan(windows | {pair: windows[pair][:1] for pair in removed_pairs})
    simulator.apply_plan_update(plan, plan)
    assert neighbour.in_flight_bytes == expected_in_flight_bytes
    assert [round(time) for time in simulator.run()[3].delivered.time] == [900]
