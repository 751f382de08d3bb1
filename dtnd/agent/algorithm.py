"""The base class of routers and congestion controllers, and the hooks that report a node's events."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.node_view import NodeView
from dtnd.scenario.model import Table
from dtnd.wire.messages import Message, State


class Hooks:
    """Event handlers, each a no-op unless overridden. `now` is in scenario seconds."""

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        """Handle the opening of the link to `neighbour`."""

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        """Handle the closing of the link to `neighbour`."""

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        """Send state to `neighbour` with `tell`: a contact opened, or the neighbour sent a query."""

    def on_message(self, neighbour: Neighbour, message: Message, now: float) -> None:
        """Handle a control message from `neighbour`, after the agent has applied it."""

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        """Handle bundles that entered the buffer, local ones too. `sender` is None for an application."""

    def on_duplicate(self, held: Bundle, copy: Bundle, sender: Neighbour, now: float) -> None:
        """Handle the arrival of `copy`, a duplicate of the stored bundle `held`. `copy` is discarded."""

    def on_renoted(self, bundle: Bundle) -> None:
        """Handle the replacement of a stored bundle's note."""

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        """Handle bundles that left the buffer: "forwarded", "delivered", "fragmented" or a drop reason."""

    def on_send(self, transfer: Transfer, now: float) -> None:
        """Handle a transfer before it is sent. Replace entries of `transfer.notes` to attach marks."""

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        """Handle `transfer.taken` and `transfer.returned`. Moved bundles leave the buffer afterwards."""

    def on_plan_update(self, now: float) -> None:
        """Discard what was derived from the previous `node.plan`. Waiting bundles are requeued afterwards."""


class Algorithm(Hooks):
    """A router or a congestion controller. It accesses its node only through `self.node`."""

    Settings: ClassVar[type[Table]] = Table
    """The keys of `[defaults.settings.NAME]`."""
    mark_schemas: ClassVar[Mapping[str, Any]] = {}
    """For a built-in algorithm, the pydantic type of each mark that it reads; see `hearsay.MARKS`."""
    state_schema: ClassVar[Any] = None
    """For a built-in algorithm, the pydantic type of the body of `on_state`; see `hearsay.STATES`."""

    def __init__(self, node: NodeView, name: str, settings: Any) -> None:
        self.node = node
        self.name = name
        self.settings = settings
        self.setup()

    def setup(self) -> None:
        """Initialise the algorithm's state."""

    def tell(self, neighbour: Neighbour, body: Any) -> None:
        """Send `body`, at most 1300 bytes as msgpack, to the neighbour's `on_state`. It may be lost."""
        self.node.send_message(neighbour, State(self.name, body))

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        """Handle a `body` that the same algorithm on `neighbour` sent. On a daemon, lists become tuples."""

    @staticmethod
    def filter_state(body: Any, node_numbers: Container[int]) -> Any:
        """Return a `body` that fits `state_schema` without its entries for nodes outside `node_numbers`."""
        return body

    def save(self) -> Any:
        """Return the learned state as JSON values, or None. It outlasts restarts and episodes."""
        return None

    def restore(self, saved: Any) -> None:
        """Load a result of `save`."""
