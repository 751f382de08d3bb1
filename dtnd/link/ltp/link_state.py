"""The state that the LTP sender and receiver of one link share, and the node-wide reassembly memory limit."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Protocol

from dtnd.link.authentication import DatagramAuthenticator
from dtnd.link.pacer import Pacer
from dtnd.scenario.plan import Timeline, Window
from dtnd.wire.ltp import Segment

_MAX_QUEUED_SEGMENTS = 100_000
"""Beyond this the oldest control segments are dropped. Retransmitted checkpoints regenerate them."""


class MemoryConsumer(Protocol):
    """A receiver whose incomplete blocks count against a `MemoryBudget`."""

    memory_bytes: int
    """The memory in use, in bytes."""

    def evict_block(self) -> None:
        """Discard the oldest incomplete block."""


@dataclass(slots=True)
class MemoryBudget:
    """The memory limit for the incomplete blocks of all of a node's links."""

    max_bytes: float = math.inf
    used_bytes: int = 0
    consumers: list[MemoryConsumer] = field(default_factory=list)

    def enforce_limit(self) -> None:
        """Evict blocks from the largest consumer until usage is within `max_bytes`."""
        while self.used_bytes > self.max_bytes:
            max(self.consumers, key=lambda consumer: consumer.memory_bytes).evict_block()


@dataclass(slots=True)
class LtpLinkState:
    """The configuration and the current contact of the link to one remote engine."""

    engine_id: int
    peer_engine_id: int
    outbound: Timeline | None
    inbound: Timeline | None
    """The plan for each direction, or None if contacts are opportunistic."""
    speed: float
    """Scenario seconds per real second."""
    margin: float
    """The allowance for the remote engine's scheduling, in scenario seconds."""
    pacer: Pacer
    authenticator: DatagramAuthenticator
    is_acknowledged: bool = True
    """If False, the receiver sends no reports and a block counts as acknowledged once it is sent."""
    window: Window | None = None
    """The current outbound contact."""
    control_queue: deque[Segment] = field(default_factory=lambda: deque(maxlen=_MAX_QUEUED_SEGMENTS))
    """Reports, cancels and their acknowledgements. They wait for a contact, and are sent before data."""
    counts: Counter[str] = field(default_factory=Counter)
    budget: MemoryBudget = field(default_factory=MemoryBudget)

    @property
    def is_authenticated(self) -> bool:
        return self.authenticator.key is not None

    def is_return_link_up(self, now: float) -> bool:
        """Return whether a segment sent at `now` gets its response without waiting for a later contact."""
        return self.inbound is None or (
            self.window is not None and self.inbound.get_window_at(now + self.window.delay) is not None
        )
