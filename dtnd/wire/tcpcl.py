"""The messages of TCPCLv4 (RFC 9174, sections 4 to 6), and dtnd's private extension."""

import struct
from typing import NamedTuple

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike

MAGIC, VERSION, CAN_TLS = b"dtn!", 4, 0x01
CONTACT_BYTES = 6

XFER_SEGMENT, XFER_ACK, XFER_REFUSE, KEEPALIVE, SESS_TERM, MSG_REJECT, SESS_INIT = range(1, 8)
XFER_DECLINE = 0xF0
"""A message type in the private range. It is sent only in a session that has negotiated `BLOCKS`."""

END, START = 0x01, 0x02
REPLY = CRITICAL = 0x01

# Reason codes of XFER_REFUSE (table 6), SESS_TERM (table 9) and MSG_REJECT (table 4).
COMPLETED, NO_RESOURCES, RETRANSMIT, NOT_ACCEPTABLE, EXTENSION_FAILURE, SESSION_TERMINATING = range(1, 7)
UNKNOWN, IDLE_TIMEOUT, VERSION_MISMATCH, BUSY, CONTACT_FAILURE, RESOURCE_EXHAUSTION = range(6)
TYPE_UNKNOWN, UNSUPPORTED, UNEXPECTED = range(1, 4)

TRANSFER_LENGTH = 0x0001
BLOCKS = 0xD7D0
"""A private session extension with no value: a transfer may hold many bundles, and be declined in part."""

MAX_ITEM_BYTES = 1 << 17
"""The maximum total size of one message's extension items."""
MAX_BOUNDARIES = 1 << 17
"""The maximum number of range boundaries in one XFER_DECLINE."""


class UnknownMessageTypeError(DecodeError):
    """A message has an unknown type. Its length is then unknown too, so the stream cannot be read further."""

    def __init__(self, message_type: int) -> None:
        super().__init__(f"message type {message_type} is unknown")
        self.message_type = message_type


class Contact(NamedTuple):
    """A contact header."""

    version: int
    can_tls: bool


class Item(NamedTuple):
    """A session or transfer extension item."""

    flags: int
    type: int
    value: bytes


class Init(NamedTuple):
    """A SESS_INIT message."""

    keepalive: int
    segment_mru: int
    transfer_mru: int
    node_id: str
    items: tuple[Item, ...] = ()


class Segment(NamedTuple):
    """The header of an XFER_SEGMENT. `length` bytes of data follow it."""

    flags: int
    transfer: int
    length: int
    items: tuple[Item, ...] = ()


class Ack(NamedTuple):
    """An XFER_ACK message. `length` is the cumulative number of bytes received."""

    flags: int
    transfer: int
    length: int


class Refuse(NamedTuple):
    """An XFER_REFUSE message."""

    reason: int
    transfer: int


class Decline(NamedTuple):
    """Replaces a transfer's last XFER_ACK: its bundles are on disk, except these ranges of bundle indices."""

    transfer: int
    boundaries: tuple[int, ...]


class Keepalive(NamedTuple):
    """A KEEPALIVE message, which has no fields."""


class Term(NamedTuple):
    """A SESS_TERM message."""

    flags: int
    reason: int


class Reject(NamedTuple):
    """A MSG_REJECT message. `rejected` is the type code of the rejected message."""

    reason: int
    rejected: int


Message = Init | Segment | Ack | Refuse | Decline | Keepalive | Term | Reject

_FIXED_LAYOUTS: dict[int, tuple[type[Ack | Refuse | Keepalive | Term | Reject], struct.Struct]] = {
    XFER_ACK: (Ack, struct.Struct(">BQQ")),
    XFER_REFUSE: (Refuse, struct.Struct(">BQ")),
    KEEPALIVE: (Keepalive, struct.Struct("")),
    SESS_TERM: (Term, struct.Struct(">BB")),
    MSG_REJECT: (Reject, struct.Struct(">BB")),
}
TYPES: dict[type, int] = {
    Init: SESS_INIT,
    Segment: XFER_SEGMENT,
    Decline: XFER_DECLINE,
    **{message_class: message_type for message_type, (message_class, _) in _FIXED_LAYOUTS.items()},
}


def encode_contact(can_tls: bool) -> bytes:
    return MAGIC + bytes([VERSION, CAN_TLS * can_tls])


def decode_contact(data: BytesLike) -> Contact:
    """Decode the `CONTACT_BYTES` of a contact header. Raise DecodeError if it lacks `MAGIC`."""
    if data[:4] != MAGIC:
        raise DecodeError(
            f"the peer does not speak TCPCL: its magic is {bytes(data[:4])!r}, expected {MAGIC!r}"
        )
    return Contact(data[4], bool(data[5] & CAN_TLS))


def _encode_items(items: tuple[Item, ...]) -> bytes:
    encoded_items = b"".join(
        struct.pack(">BHH", flags, item_type, len(value)) + value for flags, item_type, value in items
    )
    return len(encoded_items).to_bytes(4) + encoded_items


def encode(message: Message) -> bytes:
    """Encode `message`. For a `Segment`, the caller appends the data."""
    message_type = TYPES[type(message)]
    if isinstance(message, Segment):
        items = _encode_items(message.items) if message.flags & START else b""
        return (
            struct.pack(">BBQ", message_type, message.flags, message.transfer)
            + items
            + message.length.to_bytes(8)
        )
    if isinstance(message, Init):
        node_id = message.node_id.encode()
        return (
            struct.pack(">BHQQH", message_type, *message[:3], len(node_id))
            + node_id
            + _encode_items(message.items)
        )
    if isinstance(message, Decline):
        count = len(message.boundaries)
        return struct.pack(f">BQI{count}Q", message_type, message.transfer, count, *message.boundaries)
    return bytes([message_type]) + _FIXED_LAYOUTS[message_type][1].pack(*message)


def _find_items_end(data: BytesLike, offset: int) -> int:
    """Return the end offset of the extension item list whose length field is at `offset`."""
    (length,) = struct.unpack_from(">I", data, offset)
    if length > MAX_ITEM_BYTES:
        raise DecodeError(f"{length} bytes of extension items exceed the limit of {MAX_ITEM_BYTES}")
    return int(offset + 4 + length)


def _decode_items(data: BytesLike, offset: int, end: int) -> tuple[Item, ...]:
    """Decode the extension item list between its length field at `offset` and `end`."""
    items, offset = [], offset + 4
    while offset + 5 <= end:
        flags, item_type, length = struct.unpack_from(">BHH", data, offset)
        offset += 5 + length
        items.append(Item(flags, item_type, bytes(data[offset - length : offset])))
    if offset != end:
        raise DecodeError(f"the extension items end at byte {offset}, expected {end} from their length field")
    return tuple(items)


def _decode_body(data: BytesLike, message_type: int, offset: int) -> tuple[Message, int] | None:
    """Decode the message body at `offset`. If it is incomplete, return None or raise `struct.error`."""
    if message_type == XFER_SEGMENT:
        flags, transfer = struct.unpack_from(">BQ", data, offset)
        end = _find_items_end(data, offset + 9) if flags & START else offset + 9
        (length,) = struct.unpack_from(">Q", data, end)
        items = _decode_items(data, offset + 9, end) if flags & START else ()
        return Segment(flags, transfer, length, items), end + 8
    if message_type == SESS_INIT:
        keepalive, segment_mru, transfer_mru, length = struct.unpack_from(">HQQH", data, offset)
        offset += 20 + length
        if (end := _find_items_end(data, offset)) > len(data):
            return None
        node_id = str(data[offset - length : offset], "utf-8", "replace")
        return Init(keepalive, segment_mru, transfer_mru, node_id, _decode_items(data, offset, end)), end
    if message_type == XFER_DECLINE:
        transfer, count = struct.unpack_from(">QI", data, offset)
        if count > MAX_BOUNDARIES or count % 2:
            raise DecodeError(
                f"XFER_DECLINE has {count} range boundaries, expected an even count up to {MAX_BOUNDARIES}"
            )
        boundaries = struct.unpack_from(f">{count}Q", data, offset + 12)
        if list(boundaries) != sorted(set(boundaries)):
            raise DecodeError("the ranges of declined bundles are out of order")
        return Decline(transfer, boundaries), offset + 12 + 8 * count
    if message_type not in _FIXED_LAYOUTS:
        raise UnknownMessageTypeError(message_type)
    message_class, layout = _FIXED_LAYOUTS[message_type]
    return message_class(*layout.unpack_from(data, offset)), offset + layout.size


def decode(data: BytesLike, offset: int = 0) -> tuple[Message, int] | None:
    """Return the message at `offset` and its end offset, or None if it is incomplete. Raise DecodeError."""
    try:
        return _decode_body(data, data[offset], offset + 1) if offset < len(data) else None
    except struct.error:
        return None
