"""The static configuration of the network that every node may know: no contact times and no traffic."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair


class Topology(NamedTuple):
    """Nodes are identified by their ipn node numbers."""

    scenario_name: str
    """The file or built-in name of the scenario, for error messages."""
    names: Mapping[int, str]
    """By node, its name in the scenario."""
    capacities: Mapping[int, int]
    """By node, its buffer capacity in payload bytes."""
    controller_names: Mapping[int, str]
    """By node, the value of its `congestion` key."""
    neighbours: Mapping[int, Sequence[int]]
    """By node, the nodes with which it has a link in either direction."""
    is_acknowledged: Mapping[Pair, bool]
    """By sender and receiver, for both directions of every link, whether transfers are acknowledged."""
    has_unidirectional_link: bool
    """Whether any link has no return link."""
    min_capacity: int
    """The smallest buffer capacity of any node, in payload bytes."""
    min_relay_capacity: int
    """The smallest buffer capacity of any node with more than one neighbour, in payload bytes."""


@lru_cache(maxsize=1)
def get_topology(network: Network) -> Topology:
    """Return the topology of `network`. It is cached, so that all agents of a simulation share it."""
    nodes, plan = network.nodes.values(), network.planned
    return Topology(
        network.name,
        network.names,
        {node.id: node.buffer for node in nodes},
        {node.id: node.congestion for node in nodes},
        network.neighbours,
        {pair: settings.acknowledge for pair, settings in network.transport_settings.items()},
        any(plan[pair].windows and not plan[pair[::-1]].windows for pair in plan.timelines),
        network.min_buffer,
        network.min_relay_buffer,
    )
