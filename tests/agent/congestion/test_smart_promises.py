"""Over random plans: `smart` keeps every primary copy, reads only planned contacts, and never deadlocks."""

from itertools import combinations, pairwise
from random import Random

import msgpack
import pytest

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Flow
from dtnd.agent.registry import ROUTERS
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Plan
from dtnd.wire.messages import Availability, State
from tests.agent.simulation_run import SimulationRun, build_link, build_traffic
from tests.agent.test_node_view import collect_reachable

DURATION_S = 600


class Auditor(Hooks):
    def __init__(self, agent, agents, fragmented_ids):
        self.agent, self.agents, self.fragmented_ids = agent, agents, fragmented_ids

    def is_delivered(self, bundle):
        arrived = self.agents[bundle.destination].arrived_ids.ids
        return bundle.id in arrived or bundle.flow.original_id in arrived

    def assert_primary_copy_exists(self, bundle, now):
        copies = [agent.buffer.bundles.get(bundle.id) for agent in self.agents.values()]
        has_primary_copy = any(copy and not copy.note.spare for copy in copies)
        assert (
            has_primary_copy
            or bundle.expires <= now
            or self.is_delivered(bundle)
            or bundle.id in self.fragmented_ids
        )

    def on_stored(self, bundles, sender, now):
        assert self.agent.buffer.free_bytes + self.agent.inbox.used_bytes >= 0

    def on_renoted(self, bundle):
        self.assert_primary_copy_exists(bundle, -1)

    def on_removed(self, bundles, reason, now):
        for bundle in bundles:
            if reason == "fragmented":
                self.fragmented_ids.add(bundle.id)  # Its fragments are audited from here on.
            elif reason != "forwarded":
                assert {
                    "expired": bundle.expires <= now,
                    "spare-replica": bundle.note.spare,
                    "already-delivered": self.is_delivered(bundle),
                    "delivered": bundle.destination == self.agent.number,
                }[reason]
            self.assert_primary_copy_exists(bundle, now)

    def on_message(self, neighbour, message, now):
        if type(message) in (State, Availability):
            assert len(msgpack.packb(message[-1])) <= 1300


def build_random_link(random, ends, end):
    starts = sorted(random.sample(range(0, end - 40, 10), random.randint(1, 5)))
    contacts = [[start, start + random.randint(5, 40)] for start in starts]
    options = {"rate": random.choice(["20 kbit/s", "1 Mbit/s"]), "delay": random.choice([0, 1, 8])}
    options["loss"] = random.choice([0, 0, 0.2])
    if random.random() < 0.3:
        options["actual"] = [
            [start, start + random.uniform(1, stop - start)] for start, stop in contacts[::2]
        ]
    if random.random() < 0.15:
        return {"from": ends[0], "to": ends[1], "contacts": contacts, **options}
    return build_link(ends, *(contacts if random.random() < 0.85 else ()), **options)


def run_audited_scenario(router, seed):
    """Simulate a random scenario with an `Auditor` on each node, and return the summary."""
    random, names = Random(f"{router} {seed}"), "abcde"
    pairs = sorted({*pairwise(names), *random.sample(list(combinations(names, 2)), 3)})
    plan_options = random.choice([{}, {}, {"repeat": 300}] + [{"opportunistic": True}] * (router != "cgr"))
    traffic = [
        build_traffic("**", None, [1000, 9000], 0, random.choice([80, 300, 5000]), [1, 20], priority=priority)
        for priority in ("normal", random.choice(["bulk", "normal", "urgent"]))
    ]

    def prepare_run(run):
        agents, fragmented_ids = {agent.number: agent for agent in run.agents.values()}, set()
        for agent in agents.values():
            agent.hooks.add(Auditor(agent, agents, fragmented_ids))
            # An application's bundle, which may outlive the scenario and its plan.
            agent.admission.create_bundles(
                Flow(agent.number, agent.number % 5 + 1, 7, random.choice([200, 9000])), [3000], 0, 0
            )

    run = SimulationRun(
        [build_random_link(random, ends, plan_options.get("repeat", DURATION_S)) for ends in pairs],
        traffic,
        DURATION_S,
        {name: random.choice([10_000, 20_000, 60_000]) for name in names},
        {"router": router},
        prepare=prepare_run,
        seed=seed,
        **plan_options,
    )
    for agent in run.agents.values():
        reachable = collect_reachable(agent.controller.node)
        assert not any(isinstance(value, Network | Scenario) for value in reachable)
        assert all(value is agent.plan for value in reachable if isinstance(value, Plan))
        assert agent.plan is (None if "opportunistic" in plan_options else run.network.planned)
    return run.summary


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=str)
def test_only_expired_delivered_and_replica_copies_are_dropped(router, seeds):
    summaries = [run_audited_scenario(router, seed) for seed in seeds]
    assert sum(summary.refused for summary in summaries) > 0
    assert sum(summary.delivered for summary in summaries) > 0
    assert not any(summary.duplicates for summary in summaries)


def simulate_crossing_traffic(router, seed, ring):
    """Return the summary of a run in which nodes fill with crossing traffic before their links open."""
    random = Random(seed)
    names = "abcdefgh"[: random.randint(4, 6 if ring else 8)]
    slot_count = random.choice([8, 12, 30] if ring else [2, 3, 5, 12, 50])
    pairs = list(pairwise(names + names[0] * ring))
    links = [
        build_link(ends, [random.choice([1, 50, 100]), 10**6], delay=random.choice([0, 2])) for ends in pairs
    ]
    size, traffic = random.choice([1000, [300, 1000]]), []
    for index, name in enumerate(names):
        destination = names[-1] if index < len(names) / 2 else names[0]
        if ring:
            destination = names[(index + 2) % len(names)]
        traffic.append(build_traffic(name + destination, 3 * slot_count, size))
        traffic.append(build_traffic(name + destination, 40, size, interval=3))
    run = SimulationRun(links, traffic, 20_000, dict.fromkeys(names, 1000 * slot_count), {"router": router})
    return run.summary


@pytest.mark.parametrize("ring", [False, True], ids=["chain", "ring"])
@pytest.mark.parametrize("router", ["cgr", "epidemic"])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)], ids=str)
@pytest.mark.slow
def test_full_relays_with_crossing_traffic_drain(router, ring, seeds):
    for seed in seeds:
        summary = simulate_crossing_traffic(router, seed, ring)
        assert summary.refused > 0
        assert summary.delivered == summary.created, seed
