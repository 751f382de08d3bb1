"""The requests of the application socket."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from dtnd.application.protocol import MAX_BUNDLES_PER_FRAME, MAX_PAYLOAD_BYTES
from dtnd.errors import DecodeError
from dtnd.wire.eid import MAX_NAME_BYTES

Number = Annotated[int, Field(ge=0, lt=1 << 64)]
Name = Annotated[str, Field(max_length=MAX_NAME_BYTES)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Send(_Request):
    """Submits payloads as bundles.

    The frame's data holds the payloads. The response is sent when they are on disk.
    """

    op: Literal["send"]
    destination: Name
    source: Name
    lifetime: Annotated[float, Field(ge=0.001, le=1e12)]
    priority: Annotated[int, Field(ge=0, le=2)]
    sizes: Annotated[
        tuple[Annotated[int, Field(ge=0, le=MAX_PAYLOAD_BYTES)], ...],
        Field(min_length=1, max_length=MAX_BUNDLES_PER_FRAME),
    ]
    timeout: Annotated[float, Field(ge=0)] | None
    """Real seconds to wait for buffer capacity."""
    follows: bool
    """Whether it continues the request before it, and must fail if that did."""
    piece: tuple[Number, Number] | None = None
    """For one chunk of a large payload: its offset, and the total length. Chunks are sent in order."""
    report: tuple[Literal["reception", "forwarding", "delivery", "deletion"], ...] = ()
    report_to: Name = ""
    fragment: bool = True
    hop_limit: Annotated[int, Field(ge=0, le=255)] = 0


class Receive(_Request):
    """Registers the application for `service`, and requests its bundles."""

    op: Literal["receive"]
    service: Number
    count: Number | None
    """How many more bundles to deliver; None for no limit."""


class Acknowledge(_Request):
    """The application has processed the oldest `count` bundles that were delivered to it."""

    op: Literal["acknowledge"]
    service: Number
    count: Number


class Radio(_Request):
    """A radio's measurement of the channel to a neighbour, for rate controls that use it."""

    op: Literal["radio"]
    neighbour: Number
    snr_db: Annotated[float, Field(allow_inf_nan=False)]
    csi: Annotated[float, Field(ge=0, le=1)]


class Command(_Request):
    """An administrative command, which `ApplicationConnection._run_command` executes."""

    op: Literal["sync", "status", "round-trip", "piece-size", "abandon", "cancel"]
    node: Number = 0
    destination: Name = ""
    """An endpoint ID, as an alternative to the number `node`."""


Request = Send | Receive | Acknowledge | Radio | Command
_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="op")])


def parse_request(fields: dict[str, Any]) -> Request:
    """Validate the fields of a frame. Raise DecodeError, naming the first invalid one."""
    try:
        return _REQUEST.validate_python(fields)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise DecodeError(f"{'.'.join(map(str, error['loc'][1:]))}: {error['msg']}") from None
