"""BPv7 bundles (RFC 9171, section 4): the strict decoder, and the encoders of blocks and bundles.

Decoding validates structure and CRCs only. `dtnd.processing` decides whether a node accepts the bundle.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import cbor2
from fastcrc import crc16, crc32

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike
from dtnd.wire.cbor import ARRAY, BYTES, TEXT, UNSIGNED, Cursor, encode_head
from dtnd.wire.eid import MAX_NAME_BYTES, NONE, Eid, Ipn, to_cbor

DTN_EPOCH = 946_684_800
"""2000-01-01 in Unix time."""

# Bundle processing control flags (section 4.2.3), then block processing control flags (section 4.2.4).
IS_FRAGMENT, IS_ADMINISTRATIVE, MUST_NOT_FRAGMENT, REPORT_TIME = 0x01, 0x02, 0x04, 0x40
REPORT_RECEPTION, REPORT_FORWARDING, REPORT_DELIVERY, REPORT_DELETION = 1 << 14, 1 << 16, 1 << 17, 1 << 18
IN_EVERY_FRAGMENT, REPORT_IF_UNKNOWN, DELETE_IF_UNKNOWN, DISCARD_IF_UNKNOWN = 0x01, 0x02, 0x04, 0x10

INTEGRITY, CONFIDENTIALITY = 11, 12
PAYLOAD, PREVIOUS_NODE, BUNDLE_AGE, HOP_COUNT = 1, 6, 7, 10
ORIGIN = 201
"""A private block type: [source incarnation, priority]. It implies that sequence numbers are consecutive."""
HOP_DATA = 202
"""A private block type. In the last bundle of a transfer between dtnd nodes, it holds the others' ages."""
BLOCK_NAMES = {
    PAYLOAD: "payload",
    PREVIOUS_NODE: "previous node",
    BUNDLE_AGE: "bundle age",
    HOP_COUNT: "hop count",
    ORIGIN: "dtnd origin",
    HOP_DATA: "dtnd hop data",
    INTEGRITY: "integrity",
    CONFIDENTIALITY: "confidentiality",
}

NO_CRC, CRC16, CRC32C = 0, 1, 2
MAX_BLOCKS = 64

crc32c: Callable[..., int] = crc32.iscsi
_CRCS: dict[int, tuple[Callable[..., int], int]] = {CRC16: (crc16.ibm_sdlc, 2), CRC32C: (crc32c, 4)}
"""The function and the size in bytes of each CRC type."""


class Primary(NamedTuple):
    """The fields of a primary block (section 4.3.1)."""

    flags: int
    crc_type: int
    destination: Eid
    source: Eid
    report_to: Eid
    creation_time: int
    """Milliseconds since 2000, or zero if the source has no clock."""
    sequence: int
    lifetime: int
    """In milliseconds."""
    fragment: tuple[int, int] | None = None
    """For a fragment, its offset and the total length of the application data unit."""


class Block(NamedTuple):
    """The header fields of a canonical block (section 4.3.2), and the offsets of the block and its data."""

    type: int
    number: int
    flags: int
    crc_type: int
    start: int
    data_start: int
    data_end: int
    end: int


class DecodedBundle(NamedTuple):
    """A decoded bundle. All offsets are relative to the start of the buffer passed to `decode`."""

    primary: Primary
    blocks: list[Block]
    """The canonical blocks. The payload block is the last."""
    start: int
    timestamp_offsets: tuple[int, int, int]
    """The start of the creation time, and the start and end of the sequence number."""
    end: int


def read_eid(cursor: Cursor, field_name: str) -> Eid:
    """Read an endpoint ID of the ipn or dtn scheme (section 4.2.5.1). Errors name `field_name`."""
    if (count := cursor.read(ARRAY, field_name)) != 2:
        raise DecodeError(f"{field_name} has {count} elements, expected 2")
    scheme = cursor.read(UNSIGNED, field_name)
    if scheme == 2:
        count = cursor.read(ARRAY, field_name)
        numbers = [cursor.read(UNSIGNED, field_name) for _ in range(min(count, 3))]
        if count == 2:
            return Ipn(*numbers)
        if count == 3 and max(numbers[:2]) < 1 << 32:
            return Ipn(numbers[0] << 32 | numbers[1], numbers[2])
        raise DecodeError(f"{field_name} is not a valid ipn endpoint ID")
    if scheme != 1:
        raise DecodeError(f"{field_name} has scheme code {scheme}, expected 1 (dtn) or 2 (ipn)")
    if cursor.peek(field_name) == 0:
        cursor.offset += 1
        return NONE
    start, end = cursor.read_string(TEXT, field_name)
    if end - start > MAX_NAME_BYTES:
        raise DecodeError(f"{field_name} has {end - start} bytes, expected at most {MAX_NAME_BYTES}")
    try:
        return "dtn:" + str(cursor.data[start:end], "utf-8")
    except UnicodeDecodeError:
        raise DecodeError(f"{field_name} is not UTF-8") from None


def _check_crc(cursor: Cursor, block_start: int, crc_type: int, field_name: str) -> None:
    """Read the CRC at the cursor, and verify it against the block that begins at `block_start`."""
    if crc_type == NO_CRC:
        return
    if crc_type not in _CRCS:
        raise DecodeError(f"{field_name} has CRC type {crc_type}, expected 0, 1 or 2")
    crc_function, size = _CRCS[crc_type]
    start, end = cursor.read_string(BYTES, f"the CRC of {field_name}")
    computed_crc = crc_function(bytes(size), crc_function(cursor.data[block_start:start]))
    if computed_crc.to_bytes(size) != cursor.data[start:end]:
        raise DecodeError(f"{field_name} fails its CRC")


def _read_primary(cursor: Cursor) -> tuple[Primary, tuple[int, int, int]]:
    """Read a primary block. Return its fields and the `timestamp_offsets`."""
    start, count = cursor.offset, cursor.read(ARRAY, "the primary block")
    if (version := cursor.read(UNSIGNED, "the version")) != 7:
        raise DecodeError(f"the bundle protocol version is {version}, expected 7")
    flags, crc_type = cursor.read(UNSIGNED, "the flags"), cursor.read(UNSIGNED, "the CRC type")
    if count != (expected_count := 8 + 2 * (flags & IS_FRAGMENT) + (crc_type != NO_CRC)):
        raise DecodeError(f"the primary block has {count} elements, expected {expected_count} from its flags")
    destination, source = read_eid(cursor, "the destination"), read_eid(cursor, "the source")
    report_to = read_eid(cursor, "the report-to endpoint")
    if (count := cursor.read(ARRAY, "the creation timestamp")) != 2:
        raise DecodeError(f"the creation timestamp has {count} elements, expected 2")
    time_offset, creation_time = cursor.offset, cursor.read(UNSIGNED, "the creation time")
    sequence_offset, sequence = cursor.offset, cursor.read(UNSIGNED, "the sequence number")
    timestamp_offsets = time_offset, sequence_offset, cursor.offset
    lifetime, fragment = cursor.read(UNSIGNED, "the lifetime"), None
    if flags & IS_FRAGMENT:
        fragment = cursor.read(UNSIGNED, "the fragment offset"), cursor.read(UNSIGNED, "the total length")
    _check_crc(cursor, start, crc_type, "the primary block")
    return Primary(
        flags, crc_type, destination, source, report_to, creation_time, sequence, lifetime, fragment
    ), timestamp_offsets


def _read_block(cursor: Cursor) -> Block:
    start, count = cursor.offset, cursor.read(ARRAY, "a block")
    block_type, number, flags, crc_type = (cursor.read(UNSIGNED, "a block's header") for _ in range(4))
    if count != 5 + (crc_type != NO_CRC):
        raise DecodeError(f"block {number} has {count} elements, which does not match CRC type {crc_type}")
    data_start, data_end = cursor.read_string(BYTES, f"the data of block {number}")
    _check_crc(cursor, start, crc_type, f"block {number}")
    return Block(block_type, number, flags, crc_type, start, data_start, data_end, cursor.offset)


def read_primary(data: BytesLike, start: int = 0) -> Primary:
    """Decode only the primary block of the bundle that begins at offset `start`."""
    return _read_primary(Cursor(memoryview(data), start + 1))[0]


def decode(data: BytesLike, start: int = 0) -> DecodedBundle:
    """Decode and validate the bundle at offset `start`, ignoring any data after it. Raise DecodeError."""
    cursor = Cursor(memoryview(data), start)
    if cursor.peek("the bundle") != 0x9F:
        raise DecodeError(f"byte {start} is not 0x9f, the start of a BPv7 bundle")
    cursor.offset += 1
    primary, timestamp_offsets = _read_primary(cursor)
    blocks: list[Block] = []
    while cursor.peek("the end of the bundle") != 0xFF:
        if len(blocks) == MAX_BLOCKS:
            raise DecodeError(f"the bundle has more than {MAX_BLOCKS} blocks")
        blocks.append(_read_block(cursor))
    if [block.type for block in blocks].count(PAYLOAD) != 1 or blocks[-1][:2] != (PAYLOAD, 1):
        raise DecodeError("the bundle must have exactly one payload block, last and with block number 1")
    if len({0, *(block.number for block in blocks)}) <= len(blocks):
        raise DecodeError("two blocks have the same block number")
    return DecodedBundle(primary, blocks, start, timestamp_offsets, cursor.offset + 1)


def _skip_item(cursor: Cursor) -> None:
    """Advance past one definite-length CBOR item, including nested items, without interpreting it."""
    remaining_count = 1
    while remaining_count:
        major_type = cursor.peek("a block") >> 5
        if major_type > ARRAY:
            raise DecodeError(
                f"byte {cursor.offset} has CBOR major type {major_type}, which no block contains"
            )
        value = cursor.read(major_type, "a block")
        if major_type in (BYTES, TEXT):
            cursor.skip_bytes(value, "a block")
        remaining_count += (value if major_type == ARRAY else 0) - 1


def extract_valid_bundles(data: BytesLike) -> bytes:
    """Return the valid bundles in `data`, concatenated. Stop at an invalid one whose end cannot be found."""
    cursor, valid_bundles = Cursor(memoryview(data)), []
    with suppress(DecodeError):
        while cursor.peek("a bundle") == 0x9F:
            start, cursor.offset = cursor.offset, cursor.offset + 1
            while cursor.peek("the end of the bundle") != 0xFF:
                _skip_item(cursor)
            cursor.offset += 1
            with suppress(DecodeError):
                valid_bundles.append(cursor.data[start : decode(cursor.data[: cursor.offset], start).end])
    return b"".join(valid_bundles)


def read_block_integers(data: BytesLike, block: Block, count: int) -> list[int]:
    """Decode the data of `block`: one unsigned integer if `count` is 1, else an array of `count` of them."""
    field_name = f"the {BLOCK_NAMES.get(block.type, block.type)} block"
    cursor = Cursor(data[block.data_start : block.data_end])
    if count > 1 and cursor.read(ARRAY, field_name) != count:
        raise DecodeError(f"{field_name} should have {count} elements")
    return [cursor.read(UNSIGNED, field_name) for _ in range(count)]


def frame_block(count: int, crc_type: int, first: bytes, *rest: BytesLike) -> list[BytesLike]:
    """Add the array head and the CRC to a block's `count` encoded elements, which are `first` and `rest`.

    Return the parts of the block unjoined, so that large data is not copied.
    """
    first = encode_head(ARRAY, count + (crc_type != NO_CRC)) + first
    if crc_type == NO_CRC:
        return [first, *rest]
    crc_function, size = _CRCS[crc_type]
    crc = crc_function(first)
    for part in (*rest, encode_head(BYTES, size) + bytes(size)):
        crc = crc_function(part, crc)
    return [first, *rest, encode_head(BYTES, size) + crc.to_bytes(size)]


def encode_block_parts(
    block_type: int, number: int, flags: int, crc_type: int, data: BytesLike
) -> list[BytesLike]:
    """Encode a canonical block as its header, `data` itself, and its CRC unless `crc_type` is NO_CRC."""
    fields = b"".join([encode_head(UNSIGNED, field) for field in (block_type, number, flags, crc_type)])
    return frame_block(5, crc_type, fields + encode_head(BYTES, len(data)), data)


def encode_primary(primary: Primary) -> bytes:
    flags, crc_type, _, _, _, creation_time, sequence, lifetime, fragment = primary
    eids = [to_cbor(eid) for eid in (primary.destination, primary.source, primary.report_to)]
    fields = [7, flags, crc_type, *eids, [creation_time, sequence], lifetime, *(fragment or ())]
    return b"".join(frame_block(len(fields), crc_type, cbor2.dumps(fields)[1:]))


def encode_block(block_type: int, number: int, flags: int, crc_type: int, data: bytes) -> bytes:
    """Encode a canonical block that has the block-type-specific `data`."""
    return b"".join(encode_block_parts(block_type, number, flags, crc_type, data))


def encode(primary: Primary, payload: BytesLike, extensions: bytes = b"") -> bytes:
    """Encode a bundle. `extensions` is its encoded extension blocks, concatenated."""
    block = encode_block_parts(PAYLOAD, 1, 0, primary.crc_type, payload)
    return b"".join((b"\x9f", encode_primary(primary), extensions, *block, b"\xff"))
