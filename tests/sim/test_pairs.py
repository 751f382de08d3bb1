"""Every router with every controller."""

import json

import pytest

from dtnd.agent.registry import CONTROLLERS, ROUTERS
from dtnd.scenario.model import Scenario
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.study.learners import collect_learner_states
from dtnd.study.results import summarise_run

NAMES = "abcde"
LINKS = {"ab": 0, "bc": 70, "cd": 140, "de": 30, "ea": 100, "bd": 170}
"""By link, the phase of its contacts in seconds."""
DELIVERED_COUNTS = {
    ("cgr", False): [101, 54, 99, 99, 99, 99, 99],
    ("epidemic", False): [98, 46, 87, 84, 86, 80, 89],
    ("epidemic", True): [95, 53, 84, 90, 95, 85, 88],
    ("prophet", False): [98, 62, 88, 92, 91, 86, 88],
    ("prophet", True): [96, 68, 91, 94, 95, 91, 91],
    ("spray-and-wait", False): [96, 46, 87, 84, 86, 80, 89],
    ("spray-and-wait", True): [95, 53, 84, 90, 95, 85, 88],
    ("q-routing", False): [71, 45, 60, 70, 63, 62, 64],
    ("q-routing", True): [78, 55, 71, 75, 76, 71, 71],
    ("drq-routing", False): [69, 45, 59, 62, 58, 60, 62],
    ("drq-routing", True): [77, 52, 77, 75, 77, 78, 76],
    ("ants", False): [75, 45, 69, 62, 67, 58, 60],
    ("ants", True): [82, 50, 73, 75, 76, 80, 79],
    ("accelerated-ants", False): [67, 53, 56, 54, 59, 61, 59],
    ("accelerated-ants", True): [75, 57, 78, 75, 75, 80, 76],
}
"""By router and `opportunistic`, the deliveries recorded with each of `CONTROLLERS`, in that order.

Runs are deterministic, so a count changes only with the behaviour of an algorithm or of the simulator."""
MIXED_DELIVERED_COUNTS = [66, 66, 63, 65, 55, 75, 69, 72]
"""By the index of the first node's algorithms."""


def build_ring_network(router, congestion, opportunistic, **defaults):
    """Overlapping contacts that lose packets, and more traffic than the buffers hold."""
    scenario = {
        "duration": 1500,
        "opportunistic": opportunistic,
        "defaults": {"router": router, "congestion": congestion, "buffer": "30 kB", **defaults},
        "nodes": {name: {} for name in NAMES},
        "links": [
            {
                "between": list(ends),
                "rate": "100 kbit/s",
                "delay": phase % 3,
                "loss": 0.05,
                "contacts": [[start, start + 90] for start in range(phase, 1500, 300)],
            }
            for ends, phase in LINKS.items()
        ],
        "traffic": [{"from": "*", "to": "*", "size": ["2 kB", "8 kB"], "interval": [1, 25], "lifetime": 700}],
    }
    return Network(Scenario.model_validate(scenario), "ring")


@pytest.mark.parametrize("congestion", CONTROLLERS)
@pytest.mark.parametrize(
    ("router", "opportunistic"),
    [
        *((name, False) for name in ROUTERS),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ROUTERS if name != "cgr"),
    ],
)
def test_every_pair_conserves_copies_and_delivers_the_recorded_count(router, opportunistic, congestion):
    network = build_ring_network(router, congestion, opportunistic)
    summary = summarise_run(network, simulate(network))
    assert summary.balanced
    assert summary.offered == 116
    assert summary.delivered == DELIVERED_COUNTS[router, opportunistic][list(CONTROLLERS).index(congestion)]
    assert (summary.duplicates, summary.unmatched) == (0, 0)


def simulate_with_key_on_and_off(congestion, key):
    networks = [build_ring_network("epidemic", congestion, True, **{key: value}) for value in (True, False)]
    summaries = [summarise_run(network, simulate(network)) for network in networks]
    assert all(summary.balanced for summary in summaries)
    return summaries


@pytest.mark.parametrize("congestion", CONTROLLERS)
def test_receipts_purge_delivered_copies_and_raise_deliveries_with_every_controller(congestion):
    enabled, disabled = simulate_with_key_on_and_off(congestion, "receipts")
    assert "receipts" in enabled.control_sent and "receipts" not in disabled.control_sent
    assert "already-delivered" not in disabled.dropped
    assert enabled.dropped["already-delivered"] > 0.9 * enabled.delivered
    assert enabled.delivered > disabled.delivered


@pytest.mark.parametrize("congestion", CONTROLLERS)
def test_accept_dropped_raises_transmissions_with_every_controller(congestion):
    enabled, disabled = simulate_with_key_on_and_off(congestion, "accept_dropped")
    assert enabled.relayed > disabled.relayed


@pytest.mark.parametrize("first_index", range(len(ROUTERS)))
def test_neighbours_may_run_other_algorithms(first_index):
    scenario = build_ring_network("epidemic", "none", False).scenario
    routers, controllers = list(ROUTERS) * 2, list(CONTROLLERS) * 3
    nodes = {
        name: node.model_copy(
            update={"router": routers[first_index + n], "congestion": controllers[first_index + n]}
        )
        for n, (name, node) in enumerate(scenario.nodes.items())
    }
    network = Network(scenario.model_copy(update={"nodes": nodes}), "mixed")
    summary = summarise_run(network, simulate(network))
    assert summary.balanced
    assert summary.delivered == MIXED_DELIVERED_COUNTS[first_index]
    assert (summary.duplicates, summary.unmatched) == (0, 0)


@pytest.mark.parametrize(
    ("router", "congestion"),
    [(name, "none") for name in ("prophet", "q-routing", "drq-routing", "ants", "accelerated-ants")]
    + [("epidemic", "rrcc"), ("epidemic", "smart-paper")],
)
def test_learned_state_round_trips_through_json_and_a_run(router, congestion):
    network = build_ring_network(router, congestion, False)
    learned = collect_learner_states(network, simulate(network))
    assert all(any(states.values()) for states in learned.values())
    idle = Network(network.scenario.model_copy(update={"links": [], "traffic": []}), "idle")
    assert (
        collect_learner_states(idle, simulate(idle, json.loads(json.dumps(learned, allow_nan=False))))
        == learned
    )
