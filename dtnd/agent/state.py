"""The data structures that the components of one agent share."""

from types import SimpleNamespace

from dtnd.agent.algorithm import Hooks
from dtnd.agent.breakdown import Breakdown, get_drop_counter
from dtnd.agent.buffer import Buffer
from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.expiring_ids import IdHistory
from dtnd.agent.inbox import Inbox
from dtnd.agent.record import BundleCounters
from dtnd.agent.routing.router import Router
from dtnd.agent.timers import Timers
from dtnd.scenario.model import Node


class CopyAccounting:
    """A node's bundle counters and their breakdown. A driver may replace both with restored ones."""

    def __init__(self) -> None:
        self.counters, self.breakdown = BundleCounters(), Breakdown()

    def count_declined(self, copies: list[Bundle]) -> None:
        """Count `copies` that a neighbour sent and must keep, because this node did not admit them."""
        self.counters.declined += len(copies)
        self.breakdown.add("declined", copies)

    def count_discarded(self, copy: Bundle, reason: str) -> None:
        """Count a `copy` that a neighbour sent, and that is dropped without entering the buffer."""
        self.counters.received += 1
        self.counters.dropped[reason] += 1
        self.breakdown.add_run("received", [copy])
        self.breakdown.add_run(get_drop_counter(reason), [copy])

    def count_action(self, name: str) -> None:
        """Count an action of the congestion controller."""
        self.counters.actions[name] += 1


class HookRegistry(SimpleNamespace):
    """For each method of `Hooks`, a list of its bound overrides. A hook with no override costs no call."""

    def __init__(self) -> None:
        super().__init__(**{name: [] for name in vars(Hooks) if name.startswith("on_")})

    def add(self, listener: Hooks) -> None:
        """Subscribe `listener` to the hooks that it overrides."""
        for name, methods in vars(self).items():
            if getattr(type(listener), name) is not getattr(Hooks, name):
                methods.append(getattr(listener, name))


class AgentState:
    """One node's state. It has no reference to the scenario, to the agent or to a component.

    `router` and `controller` are assigned last, because their `NodeView` calls the components.
    """

    router: Router
    controller: Controller

    def __init__(
        self, config: Node, neighbours: list[Neighbour], replicates: bool, processing_margin_s: float
    ) -> None:
        """`replicates` is the value of `Router.replicates` for the node's router."""
        self.config, self.number, self.processing_margin_s = config, config.id, processing_margin_s
        self.buffer = Buffer(config.buffer)
        self.inbox = Inbox(self.buffer)
        self.history = IdHistory(tracks_seen=replicates and not config.accept_dropped)
        self.accounting = CopyAccounting()
        self.timers = Timers()
        self.hooks = HookRegistry()
        self.neighbours = {neighbour.number: neighbour for neighbour in neighbours}
        self.active_neighbours: dict[int, Neighbour] = {}
        """By node number, the neighbours to which a contact is open."""
