"""The part of a node that applications use."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dtnd.agent.agent import Agent
from dtnd.link.peer import Peer
from dtnd.processing.clock import Clock
from dtnd.processing.decoding import BundleDecoder
from dtnd.processing.reassembly import Reassembler
from dtnd.processing.transmission import Transmitter
from dtnd.scenario.network import Network
from dtnd.storage.store import Store
from dtnd.system.scheduler import PollScheduler


class NodeServices(NamedTuple):
    """The components of one running node that a connection uses. A restart replaces the instance."""

    network: Network
    agent: Agent
    store: Store
    clock: Clock
    scheduler: PollScheduler
    transmitter: Transmitter
    decoder: BundleDecoder
    reassembler: Reassembler
    peers: Mapping[int, Peer]
    get_status: Callable[[], dict[str, Any]]
    compute_round_trip: Callable[[int], float | None]
