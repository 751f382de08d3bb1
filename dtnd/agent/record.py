"""One node's measurements of a run. The simulator and the daemons record them alike, for the results."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from dtnd.agent.breakdown import Breakdown
from dtnd.agent.bundle import Bundle
from dtnd.wire.ids import SEQUENCE_MASK

MAX_DELIVERY_ROWS = 200_000
"""Bounds the store of a node that serves applications for days. The counters continue beyond it."""


@dataclass(slots=True)
class BundleCounters:
    """Copy counts: created + received + fragmented == forwarded + delivered + dropped + stored.

    The field names are keys in the store and in `status --json`.
    """

    created: int = 0
    received: int = 0
    forwarded: int = 0
    """Copies freed on a neighbour's acknowledgement. Sending a replica frees none."""
    delivered: int = 0
    """Copies freed on an application's acknowledgement."""
    dropped: Counter[str] = field(default_factory=Counter)
    relayed: int = 0
    """Transmissions begun, counting each bundle of a transfer."""
    declined: int = 0
    """Copies that a neighbour sent and this node did not admit. They are not in `received`."""
    refused: int = 0
    """Bundles that an application offered and this node did not admit."""
    fragmented: int = 0
    """The net number of copies that fragmentation added."""
    control_sent: Counter[str] = field(default_factory=Counter)
    """Control messages by kind: availability, icn, dcn, summary, receipts, ..."""
    control_received: Counter[str] = field(default_factory=Counter)
    actions: Counter[str] = field(default_factory=Counter)
    """The congestion controller's actions, by name."""

    @property
    def stored(self) -> int:
        entered = self.created + self.received + self.fragmented
        return entered - self.forwarded - self.delivered - self.dropped.total()

    def to_plain(self) -> dict[str, Any]:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {name: dict(value) if isinstance(value, Counter) else value for name, value in values.items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        values: dict[str, Any] = {k: Counter(v) if isinstance(v, dict) else v for k, v in plain.items()}
        return cls(**values)


class Sample(NamedTuple):
    """A node's state from `time` until its next sample."""

    time: float
    used: int
    """Payload bytes in the buffer."""
    state: str
    """NC, PC, DC or C; empty if the controller has no such states."""
    reward: float
    """The learner's cumulative reward."""
    q: dict[str, float]
    """Q-values by "STATE/action"; empty if the controller does not learn."""


class Outage(NamedTuple):
    """An interval of scenario time in which a daemon was not running."""

    kind: Literal["down", "stall"]
    """A node is down while it has no process, and stalls while its process is suspended or overloaded."""
    start: float
    end: float


class ApplicationDelivery(NamedTuple):
    """Delivered bundles with consecutive sequence numbers, outside the scenario's traffic."""

    source: int
    service: int
    first_sequence: int
    bundle_count: int
    size: int
    """The payload bytes of each bundle."""
    created: float
    delivered: float


def _encode_deliveries(bundles: list[Bundle], now: float) -> Iterator[ApplicationDelivery]:
    """Yield the run-length encoding of delivered `bundles`, which are of one flow."""
    source, _, service, *_ = bundles[0].flow
    for (_, size), group in groupby(bundles, attrgetter("expires", "size")):
        run = list(group)
        ids, created = [bundle.id for bundle in run], run[0].created
        is_range = ids[-1] - ids[0] + 1 == len(ids) and ids == sorted(ids)
        for first_id, count in [(ids[0], len(ids))] if is_range else [(each, 1) for each in ids]:
            yield ApplicationDelivery(source, service, first_id & SEQUENCE_MASK, count, size, created, now)


class ColumnTable:
    """A table stored as one array for each column, because a run may have millions of rows.

    The slot names of a subclass are keys in the store.
    """

    __slots__: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(getattr(self, self.__slots__[0]))

    def to_plain(self) -> dict[str, list[float]]:
        return {name: getattr(self, name).tolist() for name in self.__slots__}

    def extend(self, plain: dict[str, list[float]]) -> None:
        for name in self.__slots__:
            getattr(self, name).extend(plain[name])


class CreatedTable(ColumnTable):
    """The scenario's messages that became bundles here, in ascending order of sequence number."""

    __slots__ = ("checksum", "message", "sequence", "size", "time")

    def __init__(self) -> None:
        self.sequence = array("q")
        self.message = array("q")
        """`Message.number`."""
        self.size = array("I")
        self.time = array("d")
        self.checksum = array("I")
        """The payload's CRC-32C; zero in the simulator."""


class DeliveredTable(ColumnTable):
    """The scenario's messages that arrived here. Source and sequence identify a `CreatedTable` row."""

    __slots__ = ("checksum", "sequence", "source", "time")

    def __init__(self) -> None:
        self.source = array("I")
        self.sequence = array("q")
        self.time = array("d")
        self.checksum = array("I")


@dataclass(slots=True)
class TrafficCounters:
    """The scenario's messages at one node: offered == created + refused + throttled."""

    offered: int = 0
    offered_bytes: int = 0
    created: int = 0
    refused: int = 0
    """Messages that the source did not admit."""
    throttled: int = 0
    """Messages that the source skipped because of the controller's `period`."""
    delivered: int = 0
    delivered_bytes: int = 0


@dataclass(slots=True)
class ApplicationCounters:
    """Deliveries at one node outside the scenario's traffic."""

    delivered: int = 0
    delivered_bytes: int = 0
    latency_sum: float = 0.0
    row_count: int = 0
    """The rows of `RunRecord.application_deliveries`, including those that are only on disk."""


ROW_KEYS = "created", "delivered", "samples", "outages", "application_deliveries"
"""The keys of `RunRecord.to_plain` that grow during a run."""


@dataclass(slots=True)
class RunRecord:
    """The counters and rows that one node recorded."""

    node: int
    counters: BundleCounters = field(default_factory=BundleCounters)
    traffic_counters: TrafficCounters = field(default_factory=TrafficCounters)
    created: CreatedTable = field(default_factory=CreatedTable)
    delivered: DeliveredTable = field(default_factory=DeliveredTable)
    samples: list[Sample] = field(default_factory=list)
    stored: int = 0
    """Copies in the buffer at the end, counted directly so that they check the bundle counters."""
    learned: dict[str, Any] = field(default_factory=dict)
    """The learned state of the router and the controller, by algorithm name."""
    breakdown: Breakdown = field(default_factory=Breakdown)
    application_counters: ApplicationCounters = field(default_factory=ApplicationCounters)
    application_deliveries: list[ApplicationDelivery] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    alive_until: float | None = 0.0
    """The last scenario time at which the daemon is known to have run. None if it did not record that."""
    final_counts: dict[str, Any] | None = None
    """`encode_counts` at the scenario's duration. A daemon's own counters continue after that."""

    def add_application_deliveries(self, bundles: list[Bundle], now: float) -> None:
        """Count delivered `bundles` of one flow, and append their rows up to `MAX_DELIVERY_ROWS`."""
        counters = self.application_counters
        for row in _encode_deliveries(bundles, now):
            counters.delivered += row.bundle_count
            counters.delivered_bytes += row.bundle_count * row.size
            counters.latency_sum += row.bundle_count * max(0.0, now - row.created)
            if counters.row_count < MAX_DELIVERY_ROWS:
                counters.row_count += 1
                self.application_deliveries.append(row)

    def encode_counts(self) -> dict[str, Any]:
        """Return all counters under their stored keys, without the rows."""
        return {
            "books": self.counters.to_plain(),
            "tally": asdict(self.traffic_counters),
            "stored": self.stored,
            "breakdown": self.breakdown.to_plain(),
            "application_tally": asdict(self.application_counters),
        }

    def _replace_counts(self, plain: dict[str, Any]) -> Self:
        return replace(
            self,
            counters=BundleCounters.from_plain(plain["books"]),
            traffic_counters=TrafficCounters(**plain["tally"]),
            stored=plain["stored"],
            breakdown=Breakdown.from_plain(plain.get("breakdown", {})),
            application_counters=ApplicationCounters(**plain.get("application_tally", {})),
        )

    def rewind_counts(self) -> Self:
        """Return this record with the counts that it had at the scenario's duration."""
        return self._replace_counts(self.final_counts) if self.final_counts else self

    def to_plain(self) -> dict[str, Any]:
        """Return the record as values that JSON and msgpack can encode."""
        return {
            "node": self.node,
            **self.encode_counts(),
            "created": self.created.to_plain(),
            "delivered": self.delivered.to_plain(),
            "samples": self.samples,
            "outages": self.outages,
            "application_deliveries": self.application_deliveries,
            "learned": self.learned,
            "alive_until": self.alive_until,
            "final_counts": self.final_counts,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Decode a result of `to_plain`. The optional keys are absent from the records of older stores."""
        record = cls(
            plain["node"],
            learned=plain["learned"],
            alive_until=plain.get("alive_until"),
            final_counts=plain.get("final_counts"),
        )._replace_counts(plain)
        record.add_rows(plain)
        return record

    def add_rows(self, plain: dict[str, Any]) -> None:
        """Append the rows under `ROW_KEYS` of an encoded record."""
        self.created.extend(plain["created"])
        self.delivered.extend(plain["delivered"])
        self.samples += [Sample(*sample) for sample in plain["samples"]]
        self.outages += [Outage(*row) for row in plain.get("outages", ())]
        self.application_deliveries += [
            ApplicationDelivery(*row) for row in plain.get("application_deliveries", ())
        ]

    def has_rows(self) -> bool:
        return any(getattr(self, key) for key in ROW_KEYS)

    def clear_rows(self) -> None:
        self.created, self.delivered = CreatedTable(), DeliveredTable()
        self.samples, self.outages, self.application_deliveries = [], [], []
