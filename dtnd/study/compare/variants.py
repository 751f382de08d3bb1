"""Detects variants that cannot differ, by hashing only the inputs that can affect a run's results."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from dtnd.agent import registry
from dtnd.agent.algorithm import Algorithm
from dtnd.link.rate.registry import select_rate_control
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair
from dtnd.scenario.traffic import iter_messages
from dtnd.study.compare.experiment import Case

_MAX_HASHED_MESSAGES = 20_000
"""Beyond this many messages, the traffic tables are hashed instead of the remaining messages."""


def _describe_node(network: Network, name: str) -> list[Any]:
    """Return the settings of node `name` that can affect the results."""
    node = network.nodes[name]
    router = registry.load_router(network, name)
    algorithms = [
        (algorithm.__module__, algorithm.__qualname__, repr(settings))
        for algorithm, settings in (router, registry.load_controller(network, name))
    ]
    accepts_dropped = router[0].replicates and node.accept_dropped
    software = node.implementation, node.image, node.command
    return [name, node.id, node.buffer, algorithms, node.receipts, accepts_dropped, software]


def _describe_link(network: Network, pair: Pair, is_simulated: bool) -> list[Any]:
    """Return the contacts and settings of the link direction `pair` that can affect the results."""
    link = network.transport_settings[pair]
    # Routers read the plan beyond the end of the run, but nothing reads the actual contacts there.
    planned = network.planned[pair].windows
    actual = [window for window in network.actual[pair].windows if window.start < network.duration]
    if network.scenario.opportunistic:
        planned = actual
    description: list[Any] = [pair, planned, actual, link.transport, link.acknowledge]
    if not is_simulated:
        rate_control, settings = select_rate_control(network, pair)
        channel = link.channel if rate_control == "ensemble-paper" else []
        description += link.open, link.queue, link.cross_traffic, channel
        description += rate_control, settings.weights, settings.caution
    return description


def _describe_run(network: Network, is_simulated: bool) -> Iterator[Any]:
    """Yield every input of `network` that can affect the results."""
    scenario, duration = network.scenario, network.duration
    yield duration, scenario.opportunistic, None if is_simulated else scenario.speed
    plans = network.planned, network.actual
    yield [scenario.repeat for plan in plans if any(timeline.period for timeline in plan.timelines.values())]
    for name in network.nodes:
        yield _describe_node(network, name)
    for pair in sorted(network.transport_settings):
        yield _describe_link(network, pair, is_simulated)
    for fault in scenario.faults:
        if fault.at < duration:
            action = "kill" if is_simulated and fault.action == "restart" else fault.action
            yield fault.node, fault.at, min(fault.end_time, duration), action
    offered = iter_messages(network, duration)
    yield list(islice(offered, _MAX_HASHED_MESSAGES))
    if next(offered, None):
        yield scenario.traffic


def compute_fingerprint(network: Network, backend: str) -> str:
    """Return a hash that is equal for two networks with the same seed if `backend` runs them identically."""
    digest = hashlib.sha256()
    for part in _describe_run(network, backend == "sim"):
        digest.update(json.dumps(part, default=repr).encode())
    return digest.hexdigest()


def has_learner(network: Network) -> bool:
    """Return whether any node's router or controller carries state from one episode to the next."""
    return any(
        load_algorithm(network, name)[0].save is not Algorithm.save
        for name in network.nodes
        for load_algorithm in (registry.load_router, registry.load_controller)
    )


def find_equivalent_values(
    cases: Sequence[Case], fingerprints: Sequence[object]
) -> tuple[str, str, str] | None:
    """Return a dimension and two of its values whose fingerprints are equal in every case, or None.

    A setting that matters in only some cases, such as one controller's among several, is not reported.
    """
    for dimension in cases[0].coordinates:
        fingerprints_by_value: dict[str, list[object]] = defaultdict(list)
        for case, fingerprint in zip(cases, fingerprints, strict=True):
            fingerprints_by_value[case.coordinates[dimension]].append(fingerprint)
        first_values: dict[tuple[object, ...], str] = {}
        for value, value_fingerprints in fingerprints_by_value.items():
            if (first := first_values.setdefault(tuple(value_fingerprints), value)) != value:
                return dimension, first, value
    return None
