"""The datagram format of control messages.

A datagram is the msgpack array [version, sender, time, plan checksum, kind, body, authentication trailer].
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from dtnd.errors import DecodeError
from dtnd.wire.ids import ID_LIMIT
from dtnd.wire.messages import KINDS, Availability, Dcn, Icn, Message, Query, Receipts, State, Summary
from dtnd.wire.packing import pack, unpack

VERSION = 1
AUTHENTICATION_BYTES = 32
"""The size of the authentication trailer, which ends the datagram: boot number, counter and tag."""
_PAGE_BYTES = 1200

_Time = Annotated[float, Field(ge=-1e17, le=1e17)]
_Id = Annotated[int, Field(ge=0)]
_FreeBytes = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_ENVELOPE_SCHEMA = TypeAdapter(tuple[int, int, _Time, int, str, tuple[Any, ...], bytes])
_BODY_SCHEMAS: dict[type[Message], TypeAdapter[Any]] = {
    Availability: TypeAdapter(tuple[_FreeBytes, _FreeBytes, Any]),
    Query: TypeAdapter(tuple[bool]),
    Icn: TypeAdapter(tuple[Annotated[float, Field(ge=0)]]),
    Dcn: TypeAdapter(tuple[()]),
    Summary: TypeAdapter(tuple[_Id, _Id, tuple[_Id, ...]]),
    Receipts: TypeAdapter(tuple[_Time, tuple[_Id, ...]]),
    State: TypeAdapter(tuple[str, Any]),
}
_TYPES_BY_KIND = {name: kind for kind, name in KINDS.items()}


class Envelope(NamedTuple):
    """A control message with its header fields."""

    sender: int
    time: float
    """The sender's clock, in seconds since 2000."""
    plan_checksum: int
    """A checksum of the sender's plan for this link."""
    message: Message


def _split_boundaries(boundaries: list[int]) -> Iterator[list[int]]:
    """Split range `boundaries` into lists whose delta encoding fits in `_PAGE_BYTES`."""
    start = size = 0
    for index in range(0, len(boundaries), 2):
        gap = boundaries[index] - (boundaries[index - 1] if index > start else 0)
        size += len(pack((gap, boundaries[index + 1] - boundaries[index])))
        if size > _PAGE_BYTES:
            yield boundaries[start:index]
            start, size = index, 40
    yield boundaries[start:]


def split_into_pages(message: Message) -> list[Message]:
    """Split `message` into self-contained messages that each fit in one datagram."""
    if type(message) is Receipts:
        return [Receipts(message.until, boundaries) for boundaries in _split_boundaries(message.boundaries)]
    if type(message) is Summary:
        chunks = list(_split_boundaries(message.boundaries))
        bounds = [message.low, *(boundaries[0] for boundaries in chunks[1:]), message.high]
        return [Summary(*span, boundaries) for span, boundaries in zip(pairwise(bounds), chunks, strict=True)]
    return [message]


def encode(envelope: Envelope) -> bytes:
    """Encode `envelope`, with a zeroed authentication trailer and delta-encoded range boundaries."""
    sender, time, plan_checksum, message = envelope
    body: tuple[Any, ...] = message
    if isinstance(message, Summary | Receipts):
        body = (*message[:-1], [b - a for a, b in pairwise([0, *message.boundaries])])
    return pack(
        (VERSION, sender, time, plan_checksum, KINDS[type(message)], body, bytes(AUTHENTICATION_BYTES))
    )


def decode(datagram: bytes) -> Envelope:
    """Decode and validate a datagram, without verifying its authentication trailer. Raise DecodeError."""
    try:
        version, sender, time, plan_checksum, kind, body, trailer = _ENVELOPE_SCHEMA.validate_python(
            unpack(datagram), strict=True
        )
        if version != VERSION or kind not in _TYPES_BY_KIND or len(trailer) != AUTHENTICATION_BYTES:
            raise DecodeError(
                f"unsupported control message: version {version}, kind {kind!r:.40}, "
                f"trailer of {len(trailer)} bytes"
            )
        message_type = _TYPES_BY_KIND[kind]
        body = _BODY_SCHEMAS[message_type].validate_python(body, strict=True)
    except ValidationError as error:
        raise DecodeError(f"not a control message: {error.errors()[0]['msg']}") from None
    if message_type in (Summary, Receipts):
        boundaries = list(accumulate(body[-1]))
        low, high = body[:2] if message_type is Summary else (0, ID_LIMIT)
        if len(boundaries) % 2 or 0 in body[-1][1:] or not low < high <= ID_LIMIT:
            raise DecodeError("a control message's range boundaries are unpaired or out of order")
        if boundaries and not (low <= boundaries[0] and boundaries[-1] <= high):
            raise DecodeError(f"a control message's ranges are outside its bounds [{low}, {high})")
        body = (*body[:-1], boundaries)
    return Envelope(sender, time, plan_checksum, message_type(*body))
