"""The part of a node that a router or a congestion controller can read and act on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Protocol

from dtnd.agent.buffer import BufferView
from dtnd.agent.bundle import Bundle, Neighbour, Note
from dtnd.agent.expiring_ids import ExpiringIdSet
from dtnd.agent.inbox import Inbox
from dtnd.agent.routes import Route, RouteSearch
from dtnd.agent.timers import Timers
from dtnd.agent.topology import Topology
from dtnd.scenario.plan import Pair, Plan
from dtnd.wire.messages import Message


class RouterView(Protocol):
    """The members of `Router` that a congestion controller uses."""

    replicates: ClassVar[bool]

    def reconsider(self, neighbour: Neighbour) -> None:
        """Decide again which bundles to offer to `neighbour`."""

    def retry(self, neighbour: Neighbour) -> None:
        """Offer again to `neighbour` the bundles that `permit` did not allow."""


class ControllerView(Protocol):
    """The members of `Controller` that a router, or a part of the controller, uses."""

    reward: float
    doubts: Mapping[Pair, float]

    def tell(self, neighbour: Neighbour, body: Any) -> None:
        """Send `body` to the `on_state` of the neighbour's controller."""

    def order(self, bundles: list[Bundle], neighbour: Neighbour) -> list[Bundle]:
        """Return `bundles` in the order in which to send them to `neighbour`."""

    def spills(self, best: Route, now: float) -> bool:
        """Return whether `cgr` may use routes that are slower than `best`."""

    def follows(self, bundle: Bundle, route: Route, best: Route, now: float) -> bool:
        """Return whether `bundle` may take `route` instead of `best`."""

    def precedence(self, bundle: Bundle, neighbour: Neighbour, now: float) -> float:
        """Return the key by which `cgr` sorts the bundles of one source."""


@dataclass(eq=False, repr=False, kw_only=True)
class NodeView:
    """An algorithm's `self.node`. It holds only what a real node could know.

    The actual contacts, the traffic and the duration of the scenario cannot be reached through it.
    Times are scenario seconds, and sizes are payload bytes.
    """

    number: int
    """This node's ipn node number."""
    random: Random
    """The seeded generator. Any other source of random numbers makes a run unrepeatable."""
    processing_margin_s: float
    """Seconds allowed for a neighbour's response, beyond the round trip."""
    topology: Topology
    """The configured nodes and links, without contact times."""
    plan: Plan | None
    """The planned contacts, or None in an opportunistic run. It is replaced before `on_plan_update`."""
    routes: RouteSearch
    """Earliest-arrival route search over `plan`, and replaced with it. Without a plan it finds no route."""
    buffer: BufferView
    """The stored bundles and the free capacity."""
    inbox: Inbox
    """The stored bundles that are destined for this node."""
    seen_ids: ExpiringIdSet | None
    """The ids of bundles that were stored here or are known to be delivered. Their replicas are dropped on
    arrival. None unless the router replicates and `accept_dropped` is false."""
    neighbours: Mapping[int, Neighbour]
    """By node number, every node that has a link with this one."""
    active_neighbours: Mapping[int, Neighbour]
    """By node number, the neighbours to which a contact is open."""
    ready_neighbours: set[int]
    """Node numbers. A router adds one to have `fill_transfer` called when the link to it is idle."""
    timers: Timers
    """Named timers: `timers.set(name, time, callback)` calls `callback(now)` at the scenario time `time`."""
    router: RouterView = field(init=False)
    """This node's router. It is set after the router's `setup`."""
    controller: ControllerView = field(init=False)
    """This node's congestion controller. It is set after the controller's `setup`."""

    drop: Callable[[list[Bundle], str, float], None]
    """`drop(bundles, reason, now)` deletes stored bundles. `reason` is a constant metric label."""
    expire_bundles: Callable[[float], None]
    """`expire_bundles(now)` drops the bundles whose lifetime has ended."""
    renote: Callable[[Bundle, Note], None]
    """`renote(bundle, note)` replaces the note of a stored bundle. `note.path` must be unchanged."""
    request_fragments: Callable[[Bundle, int, float], None]
    """`request_fragments(bundle, relay_capacity, now)` schedules fragmentation for a relay's buffer size."""
    send_message: Callable[[Neighbour, Message], None]
    """`send_message(neighbour, message)` sends a control message, unless the link is down."""
    schedule_query: Callable[[Neighbour, float], None]
    """`schedule_query(neighbour, now)` requests an advertisement after a backoff, in case one was lost."""
    request_advertisement: Callable[[Neighbour], None]
    """`request_advertisement(neighbour)` advertises this node's free capacity even if it is unchanged."""
    count_action: Callable[[str], None]
    """`count_action(name)` increments the counter of a congestion control action."""
    add_hooks: Callable[[Any], None]
    """`add_hooks(listener)` subscribes another `Hooks` object to this node's events."""

    def droppable(self) -> Iterator[Bundle]:
        """Yield, in order of arrival, the bundles that are neither in a transfer nor at their destination."""
        number = self.number
        return (b for b in self.buffer if not b.active_transfers and b.flow.destination != number)

    def make_room(self, size: int, victims: Iterable[Bundle], reason: str, now: float) -> bool:
        """Drop the first of `victims` until `size` bytes are free, and return whether they are.

        Drop none if all of them would not free enough.
        """
        missing_bytes, selected = size - self.buffer.free_bytes, []
        for victim in victims if missing_bytes > 0 else ():
            selected.append(victim)
            if (missing_bytes := missing_bytes - victim.size) <= 0:
                self.drop(selected, reason, now)
                break
        return missing_bytes <= 0

    def migrate(self, bundles: list[Bundle], neighbour: Neighbour) -> None:
        """Move `bundles` to an active neighbour, bypassing the router. Its acknowledgement frees them."""
        neighbour.migration_queue += bundles
        self.ready_neighbours.add(neighbour.number)

    def is_unresponsive(self, neighbour: Neighbour, now: float) -> bool:
        """Return whether a neighbour that should be in contact has stopped responding, or never began."""
        if neighbour.window is None or not neighbour.can_respond:
            return False
        greeting_deadline = neighbour.contact_start + 2 * neighbour.window.delay + self.processing_margin_s
        return neighbour.is_silent or (
            neighbour.last_received_time < neighbour.contact_start and now > greeting_deadline
        )
