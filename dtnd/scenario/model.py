"""The scenario file's schema.

Attribute docstrings become the descriptions in the JSON Schema, from which the manual's key reference is
generated.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    Tag,
    model_validator,
)

from dtnd.scenario.units import (
    Bytes,
    BytesRange,
    Metres,
    MetresRange,
    Rate,
    Seconds,
    SecondsRange,
    SpeedRange,
    format_rate,
)

WEEK_S = 604_800.0
MAX_NODE_ID = 2**32 - 1
MAX_NODES = 20_000
MAX_MESSAGE_BYTES = 2**32 - 1
"""A run record stores sizes as 32-bit integers."""
NAME_PATTERN = r"^\w[\w.-]{0,62}$"
NAME_RULE = "a name has up to 63 letters, digits, '_', '.' and '-', and starts with a letter or digit"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
NodeReference = Annotated[
    str, BeforeValidator(lambda v: str(v) if type(v) is int else v, json_schema_input_type=str | int)
]
"""A node name. An integer is accepted unquoted, because other tools number their nodes."""
NodeList = Annotated[
    list[NodeReference],
    Field(min_length=1),
    BeforeValidator(
        lambda v: [v] if isinstance(v, str | int) else v, json_schema_input_type=str | int | list[str | int]
    ),
]
Port = Annotated[int, Field(ge=1, le=65535)]
Share = Annotated[float, Field(ge=0, le=1)]
Period = Annotated[Seconds, Field(gt=0)]
TimerPeriod = Annotated[Seconds, Field(ge=0.01)]
"""The period of a recurring timer. A shorter one would saturate a node's CPU or stall virtual time."""
Priority = Literal["bulk", "normal", "urgent"]
PRIORITIES: tuple[Priority, ...] = ("bulk", "normal", "urgent")


class Table(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)


class Defaults(Table):
    """Settings of every node. `[nodes.NAME]` may override any of them."""

    buffer: Annotated[Bytes, Field(gt=0)] = 10**9
    """Storage capacity in payload bytes, or "unlimited"."""
    router: str = "cgr"
    """Routing algorithm: a built-in name, or `package.module:Class`."""
    congestion: str = "smart"
    """Congestion controller: a built-in name, or `package.module:Class`."""
    settings: dict[str, dict[str, Any]] = {}
    """One table per router or controller, under its name.

    A node's keys override those in `[defaults]` one by one.
    """
    receipts: bool | None = None
    """Whether to gossip delivery receipts and purge delivered bundles. Default: the controller decides."""
    accept_dropped: bool = False
    """Whether a replicating router accepts a bundle that the node dropped earlier, as the ONE simulator does.
    """
    status_reports: Annotated[int, Field(ge=0)] = 100
    """Maximum status reports generated per wall-clock second; 0 disables them."""
    ltp_port: Port = 1113
    """UDP port for LTP."""
    control_port: Port = 1114
    """UDP port for control messages."""
    tcp_port: Port = 4556
    """TCP port for TCPCL, opened only by a node with a TCP link."""
    udp_port: Port = 4556
    """UDP port for "udp" links, opened only by a node with one. It may equal `ltp_port`."""
    metrics_port: Annotated[int, Field(ge=0, le=65535)] = 9113
    """TCP port of `/metrics`; 0 disables it."""


class Node(Defaults):
    """One node. Its name has up to 63 letters, digits, `_`, `.` and `-`.

    Nodes from `[plan]` or `[mobility]` need no table; a table with the same name overrides their settings.
    """

    id: Annotated[int, Field(ge=1, le=MAX_NODE_ID)] = 0
    """The ipn node number, 1 to 2^32 - 1. Default: the lowest unused number."""
    address: str = ""
    """Address at which neighbours reach the node. Default: an unused loopback address."""
    listen: str = ""
    """Address that the node binds to. Default: `address`."""
    implementation: Literal["dtnd", "ion", "hdtn", "other"] = "dtnd"
    """The software on the node. Towards any but "dtnd", neighbours use only the standard protocols."""
    image: str | None = None
    """Container image to run instead of dtnd."""
    command: list[str] | None = None
    """Command line for `image`, as a list."""


class TimeInterval(Table):
    """The half-open interval `[start, end)` of scenario time."""

    start: Seconds = 0.0
    """Start time in seconds. Default: 0."""
    end: Seconds = math.inf
    """End time in seconds. Default: never."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError(
                f"it ends at {self.end:g} s, not after its start at {self.start:g} s; raise 'end'"
            )
        return self


class Contact(TimeInterval):
    """A contact: `[start, end]`, or a table that may override the link's rate, delay and loss.

    Overlapping contacts of one direction combine: rates add, the longest delay applies, and loss is averaged
    by rate.
    """

    start: Seconds
    """Time at which the sender may start to transmit, in seconds."""
    end: Seconds = math.inf
    """End time in seconds, exclusive. Default: never, or the end of the `repeat` period."""
    rate: Rate | None = None
    """Data rate, with a unit. Default: the link's."""
    delay: Seconds | None = None
    """One-way delay in seconds. Default: the link's."""
    loss: Share | None = None
    """Packet loss probability, 0 to 1. Default: the link's."""

    @model_validator(mode="before")
    @classmethod
    def _parse_pair(cls, value: Any) -> Any:
        """Convert the `[start, end]` form to the table form."""
        if isinstance(value, dict):
            return value
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(f"{value!r} is not a contact; write [start, end], as in contacts = [[0, 60]]")
        return {"start": value[0], "end": value[1]}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        pair = {"type": "array", "items": {"type": ["number", "string"]}, "minItems": 2, "maxItems": 2}
        return {"anyOf": [pair, handler(core_schema)]}


Contacts = Annotated[
    Annotated[list[Contact], Tag("[list]")] | Annotated[str, Tag("[text]")],
    Discriminator(lambda value: "[text]" if isinstance(value, str) else "[list]"),
]
"""A list of contacts, "periodic", or the packed string of `dtnd.scenario.packed`."""


class Channel(TimeInterval):
    """The sender's radio measurements during an interval, which does not repeat with the plan."""

    snr_db: Annotated[float, Field(allow_inf_nan=False)]
    """Signal-to-noise ratio in dB."""
    csi: Share
    """Channel state information: link quality from 0 to 1."""


class CrossTraffic(TimeInterval):
    """Competing traffic at the link's bottleneck during an interval, which does not repeat with the plan."""

    rate: Annotated[Rate, Field(allow_inf_nan=False), PlainSerializer(format_rate)]
    """Data rate of the competing traffic, with a unit."""


class TransportSettings(Table):
    """A link's transport settings. If several tables define one direction, the last `[[links]]` applies."""

    transport: Literal["ltp", "udp", "tcp-reno", "tcp-bbr", "tcp-cubic"] = "ltp"
    """Convergence layer. `tcp-*` is TCPCLv4 with that kernel congestion control.

    Both directions need the same layer; TCP algorithms may differ.
    """
    open: bool = False
    """Whether the link may run without a key on a non-loopback address."""
    acknowledge: bool = True
    """Whether the sender keeps a bundle until it is acknowledged. Always false for "udp", and true for TCP.

    If false, a lost transmission loses the bundle.
    """
    queue: Bytes | None = None
    """Bottleneck queue size in bytes; excess packets are dropped.

    Default: 0.1 wall-clock seconds of traffic, and at least 64 packets.
    """
    rate_control: str | None = None
    """LTP's rate control: "planned", "delay-threshold", "ensemble" or "ensemble-paper". Unset: by `rate`."""
    rate_settings: dict[str, Any] = {}
    """Settings of the `rate_control` algorithm."""
    channel: list[Channel] = []
    """The sender's radio measurements: a list of tables with `start`, `end`, `snr_db` and `csi`.

    `snr_db` is the signal-to-noise ratio in dB; `csi` is link quality, 0 to 1. Times are as in
    `cross_traffic`.
    """
    cross_traffic: list[CrossTraffic] = []
    """Competing traffic at the bottleneck: a list of `{start, end, rate}`.

    `start` defaults to 0 and `end` to never. The intervals do not repeat with the plan.
    """

    @model_validator(mode="before")
    @classmethod
    def _disable_udp_acknowledgement(cls, value: Any) -> Any:
        """Make `acknowledge` default to false on a "udp" link."""
        is_udp = isinstance(value, dict) and value.get("transport") == "udp"
        return {"acknowledge": False} | value if is_udp else value

    @model_validator(mode="after")
    def _check_acknowledge(self) -> Self:
        if self.transport == "udp" and self.acknowledge:
            raise ValueError('"udp" has no acknowledgements; remove \'acknowledge\', or use "ltp"')
        if self.tcp_algorithm and not self.acknowledge:
            raise ValueError('TCP always acknowledges; remove \'acknowledge\', or use "ltp" or "udp"')
        return self

    @property
    def supports_rate_control(self) -> bool:
        """Whether `rate_control` applies to this transport."""
        return self.transport == "ltp"

    @property
    def is_resumable(self) -> bool:
        """Whether a transfer that outlasts a contact can continue in the next one."""
        return self.transport == "ltp"

    @property
    def has_bundle_per_datagram(self) -> bool:
        """Whether each bundle is one datagram, so that bundles never share a block."""
        return self.transport == "udp"

    @property
    def tcp_algorithm(self) -> str | None:
        """The kernel's name for the congestion control algorithm, or None if the link does not use TCP."""
        return self.transport.removeprefix("tcp-") if self.transport.startswith("tcp-") else None


class Link(TransportSettings):
    """A link between two nodes. If several tables define one direction, the last sets its transport."""

    between: tuple[NodeReference, NodeReference] | None = None
    """The two nodes of a bidirectional link, as `["a", "b"]`."""
    sender: NodeReference | None = Field(None, alias="from")
    """Sending node of a one-way link. Use it with `to`, instead of `between`."""
    receiver: NodeReference | None = Field(None, alias="to")
    """Receiving node of a one-way link."""
    rate: Rate = math.inf
    """Data rate, with a unit, such as "2.5 Mbit/s". Default: unlimited."""
    delay: Seconds = 0.0
    """One-way delay in seconds. Default: 0."""
    loss: Share = 0.0
    """Packet loss probability, 0 to 1. Default: 0."""
    contacts: Contacts | None = None
    """Planned contacts, which nodes know: a list, "periodic", or a packed string. Default: always up."""
    actual: Contacts | None = None
    """Contacts that actually occur; `[]` means never up. Default: `contacts`."""

    @model_validator(mode="after")
    def _check_endpoints(self) -> Self:
        is_set = [end is not None for end in (self.between, self.sender, self.receiver)]
        if is_set not in ([True, False, False], [False, True, True]):
            raise ValueError('give either between = ["a", "b"], or both from = "a" and to = "b"')
        if any(sender == receiver for sender, receiver in self.directions):
            raise ValueError("both ends are the same node; a link joins two nodes")
        return self

    @property
    def directions(self) -> list[tuple[str, str]]:
        """The (sender, receiver) names of each direction."""
        return (
            [self.between, self.between[::-1]] if self.between else [(self.sender or "", self.receiver or "")]
        )


class Periodic(Table):
    """The pattern of every link with `contacts = "periodic"`, repeated until `duration`.

    Each link draws its phase uniformly from the seed, so it may be up at time 0.
    """

    length: Period
    """Duration of each contact in seconds."""
    gap: Period
    """Seconds from the end of one contact to the start of the next."""


class PlanFile(TransportSettings):
    """Contacts and nodes imported from another tool's contact plan or trace."""

    file: str
    """File of planned contacts, relative to the scenario file."""
    actual: str | None = None
    """File of the contacts that actually occur. Default: `file`."""
    format: Literal["ion", "hdtn", "ccp", "csv", "one", "haggle"] | None = None
    """File format. Default: detected from the file."""
    rate: Rate | None = None
    """Data rate, with a unit, where the file has none. Default: unlimited."""
    delay: Seconds | None = None
    """One-way delay in seconds where the file has none. Default: 0."""
    loss: Share | None = None
    """Packet loss probability, 0 to 1, where the file has none. Default: 0."""
    epoch: AwareDatetime | None = None
    """Time zero for dates and Unix times in the file. Default: `start`, or else the first contact."""
    min_duration: Seconds | None = None
    """Shorter contacts of a ONE or Haggle trace are extended to this many seconds. Default: 0."""
    only: NodeList | None = None
    """Nodes to keep, with the contacts among them. Default: all."""


_MODEL_KEYS = {
    "random-waypoint": {"speed", "pause"},
    "random-walk": {"speed", "pause", "leg"},
    "shortest-path": {"speed", "pause", "map"},
    "grid": {"mo"},
}


class Mobility(TransportSettings):
    """Moving nodes, which are in contact while within radio range."""

    model: Literal["random-waypoint", "random-walk", "shortest-path", "grid"]
    """Mobility model."""
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)]
    """Number of moving nodes."""
    fixed: list[tuple[Metres, Metres]] = []
    """Positions `[x, y]` of additional stationary nodes, in metres; on a grid, in cells."""
    prefix: Annotated[str, Field(pattern=r"^(\w[\w.-]{0,50})?$")] = "n"
    """Prefix of the node names n1, n2, ...; stationary nodes are numbered last."""
    area: tuple[Annotated[Metres, Field(gt=0)], Annotated[Metres, Field(gt=0)]] = (1000.0, 1000.0)
    """Width and height in metres; on a grid, in cells. Ignored with `map`."""
    range: Annotated[Metres, Field(gt=0)]
    """Radio range in metres; on a grid, in cells."""
    speed: SpeedRange = (0.5, 1.5)
    """Node speed in m/s: a value, or a range drawn for each leg. Not for "grid"."""
    pause: SecondsRange = (0.0, 120.0)
    """Pause before each leg in seconds: a value or a range. Not for "grid"."""
    leg: MetresRange = (0.0, 50.0)
    """Leg length in metres: a value or a range. Only for "random-walk"."""
    map: str | None = None
    """WKT file of streets, in metres. Only for "shortest-path". Default: a generated map of `area`."""
    mo: Share = 0.2
    """Probability that one node moves in a step. Only for "grid"."""
    step: Period = 1.0
    """Time step in seconds. Contacts start and end at multiples of it."""
    rate: Rate = math.inf
    """Data rate of every contact, with a unit. Default: unlimited."""
    delay: Seconds = 0.0
    """One-way delay of every contact in seconds. Default: 0."""
    loss: Share = 0.0
    """Packet loss probability of every contact, 0 to 1. Default: 0."""

    @model_validator(mode="after")
    def _check_model_keys(self) -> Self:
        """Reject keys of other models, a speed of 0, and more than MAX_NODES nodes."""
        other_model_keys = set().union(*_MODEL_KEYS.values()) - _MODEL_KEYS[self.model]
        if extra_keys := sorted(self.model_fields_set & other_model_keys):
            raise ValueError(f"the model '{self.model}' takes no '{extra_keys[0]}'; remove that key")
        if self.speed[0] == 0:
            raise ValueError("the minimum speed is 0; raise it, or list stationary nodes in 'fixed'")
        if (node_count := self.nodes + len(self.fixed)) > MAX_NODES:
            raise ValueError(f"there are {node_count:,} nodes, and the limit is {MAX_NODES:,}; use fewer")
        return self

    @property
    def names(self) -> list[str]:
        """The names of the moving nodes, then those of the stationary nodes."""
        return [f"{self.prefix}{number + 1}" for number in range(self.nodes + len(self.fixed))]


class Traffic(Table):
    """Messages generated from `from`, `to`, `size` and `interval`, or listed in `messages` or `file`.

    Listed messages keep their ids. Generated ids are M1, M2, ... in the first table, T1M1, ... in the second,
    and so on.
    """

    sources: NodeList | None = Field(None, alias="from")
    """Source: a node, a list to draw from, or "*" for any node."""
    destinations: NodeList | None = Field(None, alias="to")
    """Destination: a node, a list to draw from, or "*". The message's source is never drawn."""
    size: BytesRange | None = None
    """Payload size in bytes: a value, or a range drawn uniformly."""
    interval: SecondsRange | None = None
    """Seconds between this table's messages, over all its sources: a value, or a range drawn uniformly."""
    lifetime: Period = WEEK_S
    """Bundle lifetime in seconds."""
    priority: Priority = "normal"
    """Bundle priority."""
    start: Seconds = 0.0
    """Time of the first generated message in seconds. Earlier listed messages are skipped. Default: 0."""
    end: Seconds = math.inf
    """Time in seconds from which no message is created. Default: never."""
    count: Annotated[int, Field(ge=0)] | None = None
    """Maximum number of messages. Default: unlimited."""
    messages: list[tuple[Seconds, NodeReference, NodeReference, NodeReference, Bytes]] | None = None
    """Explicit messages, each `[time, id, from, to, size]`."""
    file: str | None = None
    """File of the ONE simulator's `TIME C ID FROM TO SIZE` lines. Hosts are node names as written."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        """Require exactly one of `messages`, `file` and the generator keys, and a finite message rate."""
        generator_keys = {
            "from": self.sources,
            "to": self.destinations,
            "size": self.size,
            "interval": self.interval,
        }
        if self.messages is not None and self.file is not None:
            raise ValueError("give either 'messages' or 'file'; use a second [[traffic]] table for the other")
        if self.messages is not None or self.file is not None:
            if extra_keys := [key for key, value in generator_keys.items() if value is not None]:
                raise ValueError(f"listed messages have their own '{extra_keys[0]}'; remove that key")
        elif missing_keys := [key for key, value in generator_keys.items() if value is None]:
            raise ValueError(f"'{missing_keys[0]}' is missing; traffic needs from, to, size and interval")
        if self.interval and self.interval[1] == 0 and self.count is None:
            raise ValueError("an interval of 0 generates messages without end; raise it, or set 'count'")
        if self.end <= self.start:
            raise ValueError(
                f"it ends at {self.end:g} s, not after its start at {self.start:g} s; raise 'end'"
            )
        return self

    @property
    def max_size(self) -> int:
        """The size of this table's largest message, in bytes."""
        return self.size[1] if self.size else max((message[4] for message in self.messages or ()), default=0)


class Fault(Table):
    """A fault injected into a node's process. The node's disk stays intact."""

    node: str
    """Name of the node."""
    at: Seconds
    """Time of the fault in seconds."""
    action: Literal["kill", "restart", "pause"]
    """"kill" terminates the process abruptly, "restart" stops it cleanly, and "pause" suspends it."""
    downtime: Seconds | None = Field(None, alias="for")
    """Downtime in seconds. Default: 0 for "restart", otherwise permanent."""

    @property
    def end_time(self) -> float:
        """The time at which the node runs again; infinite if it never does."""
        if self.downtime is None:
            return self.at if self.action == "restart" else math.inf
        return self.at + self.downtime


class Scenario(Table):
    """A dtnd scenario."""

    duration: Annotated[Seconds, Field(ge=0.001)] | None = None
    """Length of a run in seconds. `dtnd node` needs it only with mobility or periodic contacts."""
    speed: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """Scenario seconds per wall-clock second, on real daemons."""
    seed: int = 1
    """Random seed for traffic, movement, periodic phases and every other random choice."""
    repeat: Period | None = None
    """Period of the contact plan in seconds, known to routers.

    A contact must start within the period, and may end in the next one, before the first contact of its
    direction there.
    """
    start: AwareDatetime | None = None
    """Time zero, such as `2027-01-02T12:00:00Z`.

    Manually started nodes with a timed plan need it, or `--start`.
    """
    opportunistic: bool = False
    """Whether nodes get no contact plan and discover each contact when it starts.

    Default: true with `[mobility]`, otherwise false.
    """
    defaults: Defaults = Field(default_factory=Defaults)
    """Settings of every node."""
    nodes: dict[Name, Node] = {}
    """Nodes, one `[nodes.NAME]` table each."""
    links: list[Link] = []
    """Links and their contacts, one `[[links]]` table each."""
    periodic: Periodic | None = None
    """Contact pattern of the links with `contacts = "periodic"`."""
    plan: PlanFile | None = None
    """Contacts and nodes imported from another tool's file."""
    mobility: Mobility | None = None
    """Contacts and nodes generated by a mobility model."""
    traffic: list[Traffic] = []
    """Offered messages, in `[[traffic]]` tables."""
    faults: list[Fault] = []
    """Injected node faults, one `[[faults]]` table each."""
