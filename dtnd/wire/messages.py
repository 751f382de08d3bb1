"""The control messages between neighbours. They are soft state: loss, duplication and reordering are safe."""

from typing import Any, NamedTuple


class Availability(NamedTuple):
    """Buffer availability, in payload bytes."""

    free: int
    """The free bytes for bundles in transit."""
    local: int
    """The free bytes for bundles whose destination is the sender of this message."""
    detail: Any = None
    """Additional data from the sender's congestion controller."""


class Query(NamedTuple):
    """Requests all the messages that a neighbour sends at the start of a contact."""

    summary: bool = False
    """Whether to send a summary too, even if the neighbour's router sends none by itself."""


class Icn(NamedTuple):
    """Increased Congestion Notification."""

    time_for_buffer_fill: float


class Dcn(NamedTuple):
    """Decreased Congestion Notification."""


class Summary(NamedTuple):
    """The ids in `[low, high)` of which the sender accepts no replica, as the boundaries of a `RangeSet`."""

    low: int
    high: int
    boundaries: list[int]


class Receipts(NamedTuple):
    """The ids of delivered bundles, as the boundaries of a `RangeSet`. All of them expire by time `until`."""

    until: float
    boundaries: list[int]


class State(NamedTuple):
    """Data from a router or controller for the algorithm of the same name on a neighbour."""

    algorithm: str
    body: Any


Message = Availability | Query | Icn | Dcn | Summary | Receipts | State
KINDS: dict[type[Message], str] = {
    Availability: "availability",
    Query: "query",
    Icn: "icn",
    Dcn: "dcn",
    Summary: "summary",
    Receipts: "receipts",
    State: "state",
}
"""The names on the wire, in stored counters and in metric labels."""
