"""The agent's records: a copy of a bundle, a neighbour, and a transfer of bundles to a neighbour.

Each refers to the others. They hold metadata only: payloads stay in the store.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from dtnd.link.model import BUNDLE_OVERHEAD, MAX_AGGREGATE_BYTES
from dtnd.scenario.model import Node, TransportSettings
from dtnd.scenario.plan import Window
from dtnd.scenario.units import UNLIMITED
from dtnd.wire.ids import SEQUENCE_MASK, RangeSet

NORMAL_PRIORITY = 1
"""The default priority. Bulk is 0 and urgent is 2."""
MAX_PATH_LENGTH = 32
TRAFFIC_SERVICE = 65_000
"""The service number of the scenario's traffic."""
NOTES_SERVICE = 65_001
"""The service number of a block's last bundle, when it carries the notes of the others."""


class Flow(NamedTuple):
    """The fields that a run of bundles shares. A store keeps them by position, so new fields go last."""

    source: int
    """The ipn node number of the source."""
    destination: int
    """The ipn node number of the destination."""
    service: int
    """The ipn service number of the destination."""
    lifetime: float
    """Scenario seconds from creation to expiry."""
    priority: int = NORMAL_PRIORITY
    """0 for bulk, 1 for normal and 2 for urgent."""
    source_service: int = 0
    """The ipn service number of the source."""
    flags: int = 0
    """On a daemon, bits for the processing that the bundles need; see `dtnd.processing.flags`."""
    age_offset_s: float = 0.0
    """On a daemon, the seconds by which the bundle age block exceeds the age from `Bundle.created`."""
    assembly_id: int = 0
    """For fragments, an id shared by all fragments of one payload. Zero for an unfragmented bundle."""
    original_id: int = 0
    """For fragments, the id of the original bundle."""
    total_bytes: int = 0
    """For fragments, the payload bytes of the original bundle."""
    offset_remainder: int = 0
    """For fragments, the offset modulo the fragment size, in bytes; see `Bundle.offset`."""


class Note(NamedTuple):
    """Per-copy metadata that is sent with the copy. Many copies share one instance: never mutate it."""

    spare: bool = False
    """True for a replica, which may be dropped. A primary copy stays until a neighbour acknowledges it."""
    hops: int = 0
    """The number of links that the copy has crossed."""
    path: tuple[int, ...] = ()
    """The node numbers that the copy came through, oldest first; at most the last 32."""
    marks: dict[str, Any] = {}  # noqa: RUF012
    """Values that routers and controllers attach, by name. They must be serialisable with msgpack."""

    def marked(self, **marks: Any) -> "Note":
        """Return a copy of this note with `marks` added or replaced."""
        return Note(self.spare, self.hops, self.path, self.marks | marks)

    def add_hop(self, sender: int) -> "Note":
        """Return this note as it is after reception from node `sender`."""
        return Note(self.spare, self.hops + 1, (*self.path[1 - MAX_PATH_LENGTH :], sender), self.marks)


EMPTY_NOTE = Note()


class Bundle:
    """One copy of a bundle."""

    __slots__ = ("active_transfers", "expires", "flow", "id", "is_stored", "note", "size", "store_offset")

    def __init__(self, id: int, size: int, expires: float, flow: Flow, note: Note = EMPTY_NOTE) -> None:
        self.id = id
        """An integer that all copies of the bundle share, on every node."""
        self.size = size
        """Payload bytes."""
        self.expires = expires
        """The end of its lifetime, in scenario seconds."""
        self.flow = flow
        """Its endpoints, lifetime and priority."""
        self.note = note
        """The metadata of this copy. Change it only with `NodeView.renote`."""
        self.is_stored = False
        """Whether it is in the buffer. A queue may keep a removed bundle, and must then skip it."""
        self.active_transfers: tuple[Transfer, ...] = ()
        """The transfers that contain it and have no outcome yet."""
        self.store_offset = 0
        """On a daemon, its position in the store less its id, so that a run shares one value."""

    @property
    def source(self) -> int:
        """The ipn node number of the source."""
        return self.flow.source

    @property
    def destination(self) -> int:
        """The ipn node number of the destination."""
        return self.flow.destination

    @property
    def created(self) -> float:
        """The creation time, in scenario seconds."""
        return self.expires - self.flow.lifetime

    @property
    def offset(self) -> int:
        """A fragment's offset in bytes. Fragments of equal size have consecutive ids and form one run."""
        return self.flow.offset_remainder + (self.id & SEQUENCE_MASK) * self.size

    def __repr__(self) -> str:
        return f"Bundle({self.id:#x}, {self.size} B, {self.source} to {self.destination})"


_get_flow = attrgetter("flow")
get_flow_and_note = attrgetter("flow", "note")
"""The key for runs of bundles that are routed alike."""


def split_runs(bundles: Iterable[Bundle], key: Callable[[Bundle], Any] = _get_flow) -> list[list[Bundle]]:
    """Split `bundles` into runs: lists of consecutive bundles with equal `key`, by default the flow."""
    return [list(run) for _, run in groupby(bundles, key)]


_MAX_BACKOFF_EXPONENT = 6
_MAX_BACKOFF_S = 60.0
_DEFAULT_TRANSPORT = TransportSettings()


class Neighbour:
    """A node that has a link with this one. Times are scenario seconds, and sizes are payload bytes."""

    def __init__(
        self, config: Node, own_capacity: int, settings: TransportSettings = _DEFAULT_TRANSPORT
    ) -> None:
        """`config` describes the neighbour and `settings` the link. `own_capacity` is this node's."""
        self.number = config.id
        """Its ipn node number."""
        self.is_third_party = config.implementation != "dtnd"
        """Whether it runs another implementation. It then exchanges no control messages."""
        self.max_block_bytes = (
            0 if self.is_third_party or settings.has_bundle_per_datagram else MAX_AGGREGATE_BYTES
        )
        """The bytes that the bundles of one block may total. Zero gives each bundle its own block."""
        self.resumes_transfers = not self.is_third_party and settings.is_resumable
        """Whether a transfer that outlasts a planned contact can continue in the next one."""
        self.confirms_storage = not self.is_third_party and settings.acknowledge
        """Whether an acknowledged transfer is known to be on its disk."""
        self.contact_start = -math.inf
        """The time in seconds at which the latest contact opened, or this node started during it."""
        self.window: Window | None = None
        """The open contact towards it, or None. In an opportunistic run `window.end` is infinite."""
        self.can_respond = True
        """Whether a return link lets its responses arrive during the open contact."""
        self.last_received_time = -math.inf
        """The time in seconds of the latest packet from it."""
        self.is_silent = False
        """Whether a transfer timed out and no packet has come since: the contact is presumed failed."""
        self.has_declined = False
        """Whether it declined bundles and has not advertised since."""
        self.query_count = 0
        """The queries sent to it since it last accepted a bundle, or since the contact opened."""
        self.free_bytes = UNLIMITED if self.is_third_party else config.buffer
        """Its last advertised free bytes, less those accepted since. Initially its configured capacity."""
        self.local_free_bytes = self.free_bytes
        """The same estimate in bytes, for bundles whose destination it is."""
        self.detail: Any = None
        """The value of its controller's `get_advertisement_detail` in its last advertisement."""
        self.in_flight_bytes = 0
        """The bytes sent to it and not yet acknowledged."""
        self.advertised_free_bytes = own_capacity
        """Its estimate of this node's free bytes: the last advertisement, less the bytes accepted since."""
        self.advertised_local_bytes = own_capacity
        """The same estimate in bytes, for bundles whose destination is this node."""
        self.known_ids = RangeSet()
        """The bundle ids of which it accepts no replica. Maintained only if the router replicates."""
        self.has_summary = False
        """Whether its complete summary of bundle ids has arrived during the open contact."""
        self.migration_queue: list[Bundle] = []
        """The bundles that `NodeView.migrate` has queued for it."""

    def get_credit_bytes(self, destination: int) -> int:
        """Return the bytes for node `destination` that it can still accept, by its last advertisement."""
        return (
            self.local_free_bytes if destination == self.number else self.free_bytes
        ) - self.in_flight_bytes

    def compute_backoff_s(self, attempt_count: int, processing_margin_s: float) -> float:
        """Return a round trip plus the margin, doubled for each earlier attempt, up to `_MAX_BACKOFF_S`."""
        timeout_s = 2.5 * (self.window.delay if self.window else 0.0) + processing_margin_s
        return min(
            timeout_s * (1 << min(attempt_count, _MAX_BACKOFF_EXPONENT)), max(_MAX_BACKOFF_S, timeout_s)
        )


Permit = Callable[[list[Bundle], "Transfer", float], int]
"""The signature of `Controller.permit`."""


@dataclass(slots=True, eq=False, repr=False)
class Transfer:
    """One block, from its construction by the router to its outcome."""

    neighbour: Neighbour
    """The receiver."""
    is_move: bool
    """Whether this node frees its copies on acknowledgement. Otherwise the neighbour gets replicas."""
    remaining_bytes: float
    """The bytes that can still be added, counting `BUNDLE_OVERHEAD` for each bundle."""
    _permit: Permit | None
    start_time: float
    """The time of its construction, in scenario seconds."""
    is_full: bool = False
    """Whether the block has reached its size limit."""
    bundles: list[Bundle] = field(default_factory=list)
    """The bundles in the block, in order."""
    notes: list[Note] = field(default_factory=list)
    """The note that is sent with each of `bundles`. An `on_send` hook may replace entries."""
    size: int = 0
    """The payload bytes of those of `bundles` that this node still stores."""
    is_open: bool = True
    """True until the outcome is known, or all of `bundles` have left the buffer."""
    taken: list[Bundle] = field(default_factory=list)
    """From `on_outcome` on, the bundles that the neighbour has acknowledged."""
    returned: list[Bundle] = field(default_factory=list)
    """From `on_outcome` on, the bundles that the neighbour declined or did not acknowledge."""

    def add(self, bundles: list[Bundle]) -> int:
        """Add a prefix of `bundles`, which share an endpoint and a priority, and return its length.

        The prefix ends at the size limit, or where the congestion controller's `permit` ends it.
        An empty transfer accepts one bundle of any size.
        """
        remaining_bytes, count = self.remaining_bytes, 0
        for bundle in bundles:
            remaining_bytes -= bundle.size + BUNDLE_OVERHEAD
            if remaining_bytes < 0:
                break
            count += 1
        fitting_count = count = count or int(not self.bundles)
        if count and self._permit:
            count = self._permit(bundles[:count], self, self.start_time)
        if count == fitting_count and remaining_bytes <= 0:
            self.is_full = True
        if count:
            added, size, self_tuple = bundles[:count], 0, (self,)
            for bundle in added:
                bundle.active_transfers += self_tuple
                size += bundle.size
            self.bundles += added
            self.size += size
            self.remaining_bytes -= size + count * BUNDLE_OVERHEAD
            self.neighbour.in_flight_bytes += size
        return count

    def close(self) -> None:
        """Detach this transfer from its bundles and from the neighbour's in-flight bytes. Agent use only."""
        self.is_open = False
        self.neighbour.in_flight_bytes -= self.size
        for bundle in self.bundles:
            active = bundle.active_transfers
            bundle.active_transfers = () if len(active) < 2 else tuple(t for t in active if t is not self)
