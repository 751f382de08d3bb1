"""The upper bound on delivery: analytic cases, solver limits, and comparison with simulated runs."""

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.agent.registry import CONTROLLERS, ROUTERS
from dtnd.scenario.load import load
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.study.bound import CHEAP_LIMITS, FULL_LIMITS, compute_bound, compute_bound_if_cheap
from dtnd.study.results import summarise_run

LINEAR_PROGRAMME, EARLIEST_ARRIVAL = "linear-programme", "earliest-arrival"


def make_network(links, traffic, buffers=None, **overrides):
    """Return a network of nodes a, b, c and d. A node that is not in `buffers` has an unlimited buffer."""
    nodes = {name: {"buffer": (buffers or {}).get(name, "unlimited")} for name in "abcd"}
    data = {"duration": 1000, "nodes": nodes, "links": links, "traffic": traffic} | overrides
    return Network(Scenario.model_validate(data), "test")


def make_link(ends, *contacts, **keys):
    """Return a one-way link table. `ends` holds two one-letter node names, as in "ab"."""
    return {"from": ends[0], "to": ends[1]} | ({"contacts": list(contacts)} if contacts else {}) | keys


def make_burst(ends, count, size=1000, **keys):
    """Return a traffic table that offers `count` messages at once."""
    return {"from": ends[0], "to": ends[1], "size": size, "interval": 0, "count": count} | keys


LOW_RATE = {"rate": "1 kB/s"}
RELAY_LINKS = [make_link("ab", [10, 20]), make_link("bc", [50, 60])]
# Each value is (network, expected bundles, expected bytes).
ANALYTIC_CASES = {
    "a contact's volume": (
        make_network([make_link("ab", [10, 20], **LOW_RATE)], [make_burst("ab", 50)]),
        10,
        10_000,
    ),
    "only complete bundles count": (
        make_network([make_link("ab", [10, 20.5], **LOW_RATE)], [make_burst("ab", 50)]),
        10,
        10_000,
    ),
    "the source's buffer": (
        make_network([make_link("ab", [10, 20])], [make_burst("ab", 50)], {"a": 7000}),
        7,
        7000,
    ),
    "a relay's buffer": (make_network(RELAY_LINKS, [make_burst("ac", 50)], {"b": 3000}), 3, 3000),
    "the destination needs no buffer": (
        make_network(RELAY_LINKS, [make_burst("ac", 50)], {"c": 1000}),
        50,
        50_000,
    ),
    "a relay that is filled twice": (
        make_network(
            [make_link("ab", [10, 20], [70, 80]), make_link("bc", [50, 60], [90, 95])],
            [make_burst("ac", 50)],
            {"b": 3000},
        ),
        6,
        6000,
    ),
    "two relays": (
        make_network(
            [*RELAY_LINKS, make_link("ad", [10, 20]), make_link("dc", [70, 80])],
            [make_burst("ac", 50)],
            {"b": 3000, "d": 5000},
        ),
        8,
        8000,
    ),
    "two sources at one relay": (
        make_network(
            [*RELAY_LINKS, make_link("db", [30, 40])], [make_burst("ac", 5), make_burst("dc", 5)], {"b": 6000}
        ),
        6,
        6000,
    ),
    "bytes in flight need no buffer": (
        make_network(
            [make_link("ab", [0, 100], delay=500)], [make_burst("ab", 100) | {"interval": 1}], {"a": 1000}
        ),
        100,
        100_000,
    ),
    "half of the arrivals are after the duration": (
        make_network([make_link("ab", [0, 20], delay=990, **LOW_RATE)], [make_burst("ab", 50)]),
        10,
        10_000,
    ),
    "a deadline in mid-contact": (
        make_network([make_link("ab", [10, 100], **LOW_RATE)], [make_burst("ab", 50, lifetime=25)]),
        15,
        15_000,
    ),
    "messages created in mid-contact": (
        make_network([make_link("ab", [0, 100], **LOW_RATE)], [make_burst("ab", 50, start=96)]),
        4,
        4000,
    ),
    "a bundle that spans two contacts, while the relay is full": (
        make_network(
            [
                make_link("ab", [10, 16], [50, 54], **LOW_RATE),
                make_link("db", [0, 5]),
                make_link("bc", [30, 40], [70, 80]),
            ],
            [make_burst("ac", 1, 10_000), make_burst("dc", 1, 10_000)],
            {"b": 10_000},
        ),
        2,
        20_000,
    ),
    "bundles and bytes are maximised separately": (
        make_network(
            [make_link("ab", [10, 20], **LOW_RATE)], [make_burst("ab", 4, 100), make_burst("ab", 3, 5000)]
        ),
        5,
        10_000,
    ),
    "empty bundles": (make_network([make_link("ab", [10, 11], **LOW_RATE)], [make_burst("ab", 9, 0)]), 9, 0),
    "the actual contacts, not the planned": (
        make_network([make_link("ab", [10, 90], actual=[[10, 13]], **LOW_RATE)], [make_burst("ab", 50)]),
        3,
        3000,
    ),
    "a repeating plan": (
        make_network([make_link("ab", [10, 12], **LOW_RATE)], [make_burst("ab", 50)], repeat=100),
        20,
        20_000,
    ),
    "contacts in the wrong order": (
        make_network([make_link("ab", [50, 60]), make_link("bc", [10, 50])], [make_burst("ac", 5)]),
        0,
        0,
    ),
    "the wrong direction": (make_network([make_link("ba")], [make_burst("ab", 5)]), 0, 0),
    "expiry in flight": (make_network([make_link("ab", delay=30)], [make_burst("ab", 5, lifetime=29)]), 0, 0),
    "larger than the source's buffer": (
        make_network([make_link("ab")], [make_burst("ab", 5)], {"a": 999}),
        0,
        0,
    ),
    "a link with 100% loss": (make_network([make_link("ab", loss=1)], [make_burst("ab", 5)]), 0, 0),
    "no links": (make_network([], [make_burst("ab", 5)]), 0, 0),
    "no traffic": (make_network(RELAY_LINKS, []), 0, 0),
}


@pytest.mark.parametrize("case", ANALYTIC_CASES)
def test_bound_equals_the_analytic_solution(case):
    network, expected_bundles, expected_bytes = ANALYTIC_CASES[case]
    result = compute_bound(network)
    assert (result.bundles, result.bytes) == (expected_bundles, expected_bytes)


def test_a_large_plan_falls_back_to_the_earliest_arrival_method():
    # Messages created after 899.25 s have no contact before the end.
    traffic = [make_burst("ab", 1000) | {"interval": 1}]
    contacts = [[n / 8, n / 8 + 0.1] for n in range(7195)]
    result = compute_bound(make_network([make_link("ab", *contacts, **LOW_RATE)], traffic))
    assert (result.method, result.bundles, result.offered) == (EARLIEST_ARRIVAL, 900, 1000)
    assert (
        compute_bound(make_network([make_link("ab", [0, 5], **LOW_RATE)], traffic)).method == LINEAR_PROGRAMME
    )


def test_coarser_deadlines_only_raise_the_bound(monkeypatch):
    network = load("earth-mars", {"traffic.0.lifetime": 15_000})
    fine = compute_bound(network)
    monkeypatch.setattr("dtnd.study.bound.FULL_LIMITS", FULL_LIMITS._replace(max_variables=400))
    monkeypatch.setattr("dtnd.study.bound.linear_programme.REFINEMENT_COUNTS", ())
    coarse = compute_bound(network)
    assert coarse.method == LINEAR_PROGRAMME and fine.bytes <= coarse.bytes and fine.bundles <= coarse.bundles


def test_a_plan_too_large_to_unroll_uses_the_earliest_arrival_method():
    result = compute_bound(
        make_network([make_link("ab", [0, 1e-7])], [make_burst("ab", 5), make_burst("ac", 5)], repeat=1e-6)
    )
    assert (result.method, result.bundles) == (EARLIEST_ARRIVAL, 5)


def test_the_cheap_bound_equals_the_full_bound_or_is_none(monkeypatch):
    network = load("earth-mars")
    assert compute_bound_if_cheap(network, network.duration, 300) == compute_bound(network)
    assert compute_bound_if_cheap(network, network.duration, 10**7) is None
    monkeypatch.setattr("dtnd.study.bound.CHEAP_LIMITS", CHEAP_LIMITS._replace(max_variables=10))
    assert compute_bound_if_cheap(network, network.duration, 300) is None


@pytest.mark.parametrize("name", ["earth-mars", "earth-mars-periodic"])
def test_epidemic_without_congestion_control_delivers_over_60_percent_of_the_bound(name):
    network = load(name, {"defaults.router": "epidemic", "defaults.congestion": "none"})
    summary = summarise_run(network, simulate(network)).with_bound(compute_bound(network))
    assert summary.bound.method == LINEAR_PROGRAMME
    assert 0.6 < summary.bound_bytes_share <= 1


@st.composite
def generate_networks(draw):
    """Draw a network with random links, contacts, buffers, traffic and algorithms."""
    pairs = st.sampled_from([a + b for a in "abcd" for b in "abcd" if a != b])
    windows = st.lists(st.tuples(st.integers(0, 180), st.integers(1, 40)), min_size=1, max_size=3).map(
        lambda intervals: [[start, start + length] for start, length in intervals]
    )
    links = [
        ({"between": list(ends)} if draw(st.integers(0, 3)) < 3 else make_link(ends))
        | {
            "rate": draw(st.sampled_from(["2 kB/s", "200 B/s", "1 MB/s", "unlimited"])),
            "delay": draw(st.sampled_from([0, 0.1, 3, 25])),
            "loss": draw(st.sampled_from([0, 0, 0.2])),
            "acknowledge": draw(st.booleans()),
        }
        | draw(st.fixed_dictionaries({}, optional={"contacts": windows, "actual": windows}))
        for ends in draw(st.lists(pairs, min_size=3, max_size=6, unique_by=lambda ends: frozenset(ends)))
    ]
    traffic = [
        make_burst(ends, 40, [draw(st.sampled_from([1000, 3000, 0])), 3000])
        | {"interval": [0, draw(st.integers(0, 9))], "lifetime": draw(st.sampled_from([500, 60, 15]))}
        for ends in draw(st.lists(pairs, min_size=1, max_size=3))
    ]
    buffers = {name: draw(st.sampled_from([3000, 7000, 30_000, "unlimited"])) for name in "abcd"}
    defaults = {
        "router": draw(st.sampled_from(list(ROUTERS))),
        "congestion": draw(st.sampled_from(list(CONTROLLERS))),
    }
    return make_network(
        links, traffic, buffers, duration=250, defaults=defaults, seed=draw(st.integers(1, 99))
    )


def assert_run_within_bound(network):
    summary, upper_bound = summarise_run(network, simulate(network)), compute_bound(network)
    assert (summary.offered, summary.offered_bytes) == (upper_bound.offered, upper_bound.offered_bytes)
    assert summary.delivered <= upper_bound.bundles <= upper_bound.offered
    assert summary.delivered_bytes <= upper_bound.bytes <= upper_bound.offered_bytes


@settings(max_examples=20)
@given(generate_networks())
def test_no_run_exceeds_the_bound(network):
    assert_run_within_bound(network)


@pytest.mark.slow
@settings(max_examples=300)
@given(generate_networks())
def test_no_run_exceeds_the_bound_in_300_examples(network):
    assert_run_within_bound(network)
