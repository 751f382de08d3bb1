"""Bundles that exceed a relay's buffer or a contact, and concurrent reassembly, in virtual time."""

from itertools import pairwise
from random import Random

import pytest

from tests.agent.simulation_run import SimulationRun, build_link, build_traffic


@pytest.mark.parametrize(
    ("router", "opportunistic"),
    [("cgr", False), ("epidemic", False), ("epidemic", True), ("q-routing", False)],
)
@pytest.mark.parametrize("relay_buffers", [[1_000_000], [2_999_999], [1_000_000, 200_000, 500_000]], ids=str)
def test_a_bundle_crosses_relays_with_smaller_buffers(router, opportunistic, relay_buffers):
    relays = "bcd"[: len(relay_buffers)]
    summary = SimulationRun(
        [build_link(ends) for ends in pairwise(f"a{relays}z")],
        [build_traffic("az", 2, 3_000_000)],
        20_000,
        dict(zip(relays, relay_buffers, strict=True)),
        {"router": router},
        opportunistic=opportunistic,
    ).summary
    assert (summary.delivered, summary.delivered_bytes, summary.duplicates) == (2, 6_000_000, 0)


def test_a_bundle_is_not_fragmented_while_a_route_can_carry_it():
    links = [build_link("ab"), build_link("bz"), build_link("ac", delay=5), build_link("cz")]
    run = SimulationRun(links, [build_traffic("az", 1, 3_000_000)], 100, {"b": 1_000_000})
    assert (run.delivery_paths, run.agents["a"].accounting.counters.fragmented) == (["acz"], 0)


def test_a_bundle_is_fragmented_once_it_has_missed_the_last_route_that_could_carry_it():
    links = [
        build_link("ab", [200, 900]),
        build_link("bz"),
        build_link("ac", [0, 100], actual=[]),
        build_link("cz"),
    ]
    assert (
        SimulationRun(links, [build_traffic("az", 1, 3_000_000)], 1000, {"b": 1_000_000}).summary.delivered
        == 1
    )


def test_a_bundle_larger_than_every_opportunistic_contact_arrives():
    links = [build_link("ab", [0, 0.5], rate="2 Mbit/s")]
    scenario_keys = {"defaults": {"router": "epidemic"}, "opportunistic": True, "repeat": 1}
    assert SimulationRun(links, [build_traffic("ab", 1, 300_000)], 60, **scenario_keys).summary.delivered == 1


@pytest.mark.parametrize("seed", range(12))
def test_concurrent_bundles_that_each_fit_the_destination_all_arrive(seed):
    """Later bundles with shorter lifetimes or higher priorities interrupt those in transmission."""
    random, sources = Random(seed), "abcdef"
    links = [build_link(source + random.choice("rs"), rate="2 Mbit/s") for source in sources]
    links += [build_link("rz"), build_link("sz"), build_link("rs")]
    traffic = [
        build_traffic(
            random.choice(sources) + "z",
            size=random.randint(2_000_000, 3_000_000),
            start=random.uniform(0, 10),
            lifetime=random.randint(5000, 9000),
            priority=random.choice(["bulk", "normal", "urgent"]),
        )
        for _ in range(10)
    ]
    buffers = {"r": 400_000, "s": 1_000_000, "z": 3_000_000}
    summary = SimulationRun(links, traffic, 4000, buffers).summary
    assert (summary.delivered, summary.dropped, summary.stored) == (10, {}, 0)


@pytest.mark.parametrize("seed", range(6))
def test_direct_sources_share_the_reassembly_space_without_exceeding_it(seed):
    random, sources, peaks = Random(seed), "abcd", []

    def schedule_events(run):
        def split_bundles(_):
            for name in sources:
                agent = run.agents[name]
                for bundle in [
                    bundle
                    for bundle in agent.buffer
                    if not (bundle.flow.assembly_id or bundle.active_transfers)
                ]:
                    agent.fragmentation.split_bundle(bundle, 100_000, run.simulator.events.now)

        def record_peak(_):
            peaks.append(run.agents["z"].buffer.reassembly_bytes)

        run.simulator.events.schedule_at(5, split_bundles, None)
        for step in range(400):
            run.simulator.events.schedule_at(10 + step / 4, record_peak, None)

    rates = [f"{random.randint(200, 900)} kbit/s" for _ in sources]
    links = [build_link(name + "z", [10, 5000], rate=rate) for name, rate in zip(sources, rates, strict=True)]
    traffic = [build_traffic(name + "z", 2, 1_000_000) for name in sources]
    run = SimulationRun(links, traffic, 1000, {"z": 1_100_000}, prepare=schedule_events)
    assert run.summary.delivered == 8
    assert 1_100_000 < max(peaks) <= 2_200_000


@pytest.mark.parametrize(("size", "measured_count"), [(300, 956), (20_000, 20)])
def test_a_saturated_udp_link_delivers_the_count_measured_on_daemons(size, measured_count):
    """The counts are from `dtnd run` on the same link."""
    links = [build_link("ab", [1, 11], rate="400 kbit/s", transport="udp")]
    summary = SimulationRun(links, [build_traffic("ab", 700_000 // size, size)], 12).summary
    assert summary.delivered == pytest.approx(measured_count, rel=0.02)
