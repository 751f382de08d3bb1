"""The interface of a convergence layer adapter (RFC 9171, section 7.2). `registry` lists the adapters."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from dtnd.agent.bundle import Transfer
from dtnd.cla.datagram_port import DatagramPort
from dtnd.cla.sockets import SocketPool
from dtnd.link.ltp.link_state import MemoryBudget
from dtnd.link.peer import Peer
from dtnd.processing.clock import Clock
from dtnd.processing.forwarding import Forwarder
from dtnd.processing.reception import BlockReceiver
from dtnd.scenario.model import Node
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Window
from dtnd.system.scheduler import PollScheduler

PROCESSING_MARGIN_S = 0.2
"""Real seconds allowed for a neighbour's disk and scheduling. The scenario's speed does not shorten them."""


@dataclass
class AdapterContext:
    """What a node provides to its adapters."""

    network: Network
    name: str
    config: Node
    host: str
    """The IPv4 address on which the node listens."""
    key_directory: Path
    clock: Clock
    scheduler: PollScheduler
    memory_budget: MemoryBudget
    """Shared by the incomplete incoming blocks of all links."""
    max_block_bytes: int
    """The size of the largest block that the node accepts."""
    socket_pool: SocketPool
    exit_stack: AsyncExitStack
    """Closed when the node stops or restarts."""
    ports: dict[int, DatagramPort] = field(default_factory=dict)

    def open_port(self, key: str) -> DatagramPort:
        """Return the UDP port that the node's scenario key `key` sets. Keys with one value share the port."""
        if (number := getattr(self.config, key)) not in self.ports:
            udp = self.exit_stack.enter_context(self.socket_pool.acquire_socket((self.host, number), key))
            self.ports[number] = DatagramPort(udp, self.network, self.clock, self.scheduler)
        return self.ports[number]


class Link(ABC):
    """Carries blocks to and from one neighbour. All times are scenario seconds.

    It takes outgoing blocks from `forwarder` and reports each outcome there, and passes incoming blocks to
    `receiver`.
    """

    def __init__(
        self, context: AdapterContext, peer: Peer, forwarder: Forwarder, receiver: BlockReceiver
    ) -> None:
        self.context, self.peer, self.forwarder, self.receiver = context, peer, forwarder, receiver
        self.setup()

    @abstractmethod
    def setup(self) -> None:
        """Create the link's own state. Raise UserError if the configuration does not allow the link."""

    @property
    @abstractmethod
    def deadline(self) -> float:
        """When `send_pending_data` must be called next, at the latest."""

    @abstractmethod
    def send_pending_data(self, now: float) -> None:
        """Handle expired timers, and send what the contact and the pacer allow. Each poll calls this."""

    @abstractmethod
    def set_contact(self, window: Window | None, now: float) -> None:
        """Send within `window` from now on, or stop sending if it is None."""

    @abstractmethod
    def cancel_transfer(self, transfer: Transfer) -> None:
        """Forget `transfer`, which the agent has abandoned, and report no outcome for it."""

    @abstractmethod
    def get_gauges(self) -> dict[str, float]:
        """Return measurements for `status`. Each is also exported as the metric `dtnd_link_NAME`."""

    def apply_plan_update(self, now: float) -> None:  # noqa: B027
        """Recompute what was derived from `peer.outbound` and `peer.inbound`, which have been replaced."""

    def receive_datagrams(self, datagrams: memoryview, size: int, now: float) -> None:
        """Process the neighbour's concatenated `datagrams`, of `size` bytes each, from a `DatagramPort`."""
        cause = f"a datagram on a {self.peer.settings.transport} link; give both ends the same transport"
        self.peer.record_rejection("malformed", cause)

    def recognises_datagram(self, datagram: memoryview) -> bool:
        """Return whether `datagram`, whose source address is ambiguous, belongs to this link."""
        return False


L = TypeVar("L", bound=Link)


class ConvergenceLayerAdapter(Generic[L]):
    """Creates the links of one protocol.

    A node has one instance for each protocol that its links use.
    """

    link_class: type[L]

    def __init__(self, context: AdapterContext) -> None:
        self.context = context
        self.links: list[L] = []

    def open_link(self, peer: Peer, forwarder: Forwarder, receiver: BlockReceiver) -> L:
        """Create and return the link to one neighbour."""
        self.links.append(self.link_class(self.context, peer, forwarder, receiver))
        return self.links[-1]

    def start(self) -> None:
        """Open what the links share, such as a listener, once all exist. `context.exit_stack` closes it."""
