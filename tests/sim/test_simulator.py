"""The simulator's links, faults and bundle accounting."""

from itertools import combinations
from random import Random

import pytest
from hypothesis import given, settings, strategies as st

import dtnd
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import Simulator


def build_network(links, traffic=None, names="ab", **scenario_keys):
    traffic = {"from": "a", "to": names[-1], "size": 1000, "interval": 10, "count": 1} | (traffic or {})
    data = {"duration": 10_000, "nodes": {name: {} for name in names}, "links": links, "traffic": [traffic]}
    return Network(Scenario.model_validate(data | scenario_keys), "test")


def build_link(ends="ab", **keys):
    return {"between": tuple(ends)} | keys


def test_latency_is_contact_wait_plus_transmission_time_plus_delay():
    summary = dtnd.simulate(build_network([build_link(rate="8 kbit/s", delay=240, contacts=[[100, 110]])]))
    assert summary.latency_mean_s == pytest.approx(100 + 1080 * 1428 / 1384 / 1000 + 240)


@pytest.mark.parametrize(("creation_time", "arrival_time"), [(100, 105), (199.5, 204.5), (200, 505)])
def test_a_contact_includes_its_start_and_excludes_its_end(creation_time, arrival_time):
    summary = dtnd.simulate(
        build_network([build_link(delay=5, contacts=[[100, 200], [500, 600]])], {"start": creation_time})
    )
    assert creation_time + summary.latency_mean_s == arrival_time


def test_without_a_return_link_the_sender_keeps_its_copy_until_a_receipt():
    unidirectional_link = {"from": "a", "to": "b"}
    without_receipt = dtnd.simulate(build_network([unidirectional_link]))
    assert (without_receipt.delivered, without_receipt.relayed, without_receipt.stored) == (1, 1, 1)
    ring = [unidirectional_link, {"from": "b", "to": "c"}, {"from": "c", "to": "a"}]
    with_receipt = dtnd.simulate(build_network(ring, {"to": "b"}, "abc"))
    assert (with_receipt.delivered, with_receipt.stored) == (1, 0)


def test_pending_reports_are_discarded_with_their_sessions():
    ring = [{"from": a, "to": b} for a, b in ("ab", "bc", "ca")]
    simulator = Simulator(build_network(ring, {"to": "b", "count": 100}, "abc"))
    assert sum(record.traffic_counters.delivered for record in simulator.run()) == 100
    assert not simulator.nodes[2].channels[1]._pending_reports


def test_only_an_unacknowledged_link_frees_bundles_on_transmission():
    traffic = {"count": 200}
    assert dtnd.simulate(build_network([build_link(loss=0.3)], traffic)).delivered == 200
    lossy = dtnd.simulate(build_network([build_link(loss=0.3, acknowledge=False)], traffic))
    assert 110 < lossy.delivered < 170 and lossy.stored == 0


def test_a_link_with_no_planned_rate_sends_at_its_actual_rate():
    slow = build_link(actual=[{"start": 0, "rate": "8 kbit/s"}])
    assert dtnd.simulate(build_network([slow], {"size": 100_000})).latency_mean_s == pytest.approx(
        103.3, abs=0.1
    )


@pytest.mark.parametrize("action", ["kill", "restart", "pause"])
@pytest.mark.parametrize("name", "abc")
def test_a_temporary_fault_delays_bundles_and_loses_none(action, name):
    links = [build_link(ends, rate="80 kbit/s", delay=3) for ends in ("ab", "bc")]
    faults = [{"node": name, "at": 101.5, "action": action, "for": 500}]
    baseline, summary = (
        dtnd.simulate(build_network(links, {"count": 80}, "abc", faults=f)) for f in ([], faults)
    )
    assert (summary.delivered, summary.duplicates, summary.stored, summary.balanced) == (80, 0, 0, True)
    assert summary.latency_mean_s > baseline.latency_mean_s + 100


def test_a_permanently_killed_node_receives_no_further_bundle():
    faults = [{"node": "b", "at": 95, "action": "kill"}]
    summary = dtnd.simulate(build_network([build_link()], {"count": 80}, faults=faults))
    assert (summary.delivered, summary.stored) == (10, 70)


@pytest.mark.parametrize(("action", "delivered"), [("pause", 1), ("kill", 0)])
def test_a_block_that_arrives_during_a_pause_waits_in_the_socket_buffer(action, delivered):
    faults = [{"node": "b", "at": 5, "action": action, "for": 100}]
    summary = dtnd.simulate(
        build_network([build_link(delay=10, contacts=[[0, 5]])], {"count": 1}, faults=faults)
    )
    assert (summary.delivered, summary.latency_max_s) == (delivered, 105 if delivered else None)


def test_the_same_seed_gives_the_same_result():
    results = [dtnd.simulate("earth-mars", seed=s, overrides={"links.0.loss": 0.05}) for s in (5, 5, 6)]
    assert results[0] == results[1] != results[2]


def build_random_network(seed, router, congestion):
    random, names = Random(seed), "abcde"

    def draw_contacts():
        times = sorted(random.sample(range(2000), 2 * random.randint(1, 5)))
        return list(zip(times[::2], times[1::2], strict=True))

    links = []
    for ends in random.sample(list(combinations(names, 2)), random.randint(3, 8)):
        keys = {"rate": f"{random.choice([2, 50, 5000])} kbit/s", "delay": random.choice([0, 1, 60])}
        keys |= {"loss": random.choice([0, 0, 0.1]), "contacts": draw_contacts()}
        keys |= {"actual": draw_contacts()} if random.random() < 0.2 else {}
        links.append(
            build_link(ends, **keys) if random.random() < 0.8 else {"from": ends[0], "to": ends[1]} | keys
        )
    actions = ["kill", "restart", "pause"]
    faults = [
        {
            "node": random.choice(names),
            "at": random.randrange(2000),
            "action": action,
            "for": random.randrange(200),
        }
        for action in random.choices(actions, k=random.randrange(4))
    ]
    traffic = {"from": "*", "to": "*", "size": [0, 9000], "interval": [0, 30], "count": 120}
    traffic["lifetime"] = random.choice([300, 100_000])
    defaults = {"router": router, "congestion": congestion, "buffer": random.choice([20_000, 10**6])}
    return build_network(
        links, traffic, names, duration=3000, repeat=2000, seed=seed, faults=faults, defaults=defaults
    )


@given(
    st.integers(0, 10**6),
    st.sampled_from(["cgr", "epidemic"]),
    st.sampled_from(["smart", "smart-paper", "none"]),
)
@settings(max_examples=80)
def test_bundle_counters_match_the_buffers_on_random_plans(seed, router, congestion):
    simulator = Simulator(build_random_network(seed, router, congestion))
    records = simulator.run()
    delivered = [key for r in records for key in zip(r.delivered.source, r.delivered.sequence, strict=True)]
    assert len(delivered) == len(set(delivered))
    for record in records:
        agent, counters = simulator.nodes[record.node].agent, record.traffic_counters
        assert record.counters.stored == len(agent.buffer)
        assert agent.buffer.used_bytes == sum(bundle.size for bundle in agent.buffer) <= agent.buffer.capacity
        assert counters.offered == counters.created + counters.refused + counters.throttled
    if congestion == "smart" and simulator.network.scenario.traffic[0].lifetime > 3000:
        created = {(r.node, sequence) for r in records for sequence in r.created.sequence}
        stored = {
            (b.source, (b.flow.original_id or b.id) % 2**40)
            for node in simulator.nodes.values()
            for b in node.agent.buffer
        }
        assert created <= stored | set(delivered)
