"""Encodes and decodes LTP segments (RFC 5326, section 3), singly and in bursts of equal-sized datagrams."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike

DATA, CHECKPOINT, END_OF_RED, END_OF_BLOCK = 0, 1, 2, 3
GREEN, GREEN_END = 4, 7
REPORT, REPORT_ACK = 8, 9
CANCEL_FROM_SENDER, CANCEL_ACK_TO_SENDER, CANCEL_FROM_RECEIVER, CANCEL_ACK_TO_RECEIVER = 12, 13, 14, 15

USER_CANCELLED, UNREACHABLE, RETRANSMISSION_LIMIT, MISCOLOURED, SYSTEM_CANCELLED = range(5)
"""Cancellation reason codes (section 3.2.4)."""

BUNDLE_PROTOCOL = 1
"""The client service id."""

AUTHENTICATION, DECLINED = 0xC0, 0xC1
"""Private extension tags. AUTHENTICATION is the trailer that authenticates a segment. DECLINED, in the header
of a cancel segment, lists the ranges of bundles that the receiver declined; it has stored the others.
"""
PROBE = 0xC2
"""A private header extension by which a plain data segment requests a report, as a checkpoint does."""

_FIELD_COUNTS = {
    DATA: 3,
    CHECKPOINT: 5,
    END_OF_RED: 5,
    END_OF_BLOCK: 5,
    GREEN: 3,
    GREEN_END: 3,
    REPORT: 5,
    REPORT_ACK: 1,
    CANCEL_FROM_SENDER: 0,
    CANCEL_FROM_RECEIVER: 0,
    CANCEL_ACK_TO_SENDER: 0,
    CANCEL_ACK_TO_RECEIVER: 0,
}
"""The number of SDNVs that begin the content of each segment type."""


class Segment(NamedTuple):
    """A decoded segment. `headers` and `trailers` map each extension's tag to its value."""

    type: int
    originator: int
    session: int
    fields: Sequence[int] = ()
    """The SDNVs of the segment content.

    Data: client service id, offset, length; a checkpoint adds the checkpoint and report serial numbers.

    Report: report and checkpoint serial numbers, upper bound, lower bound, claim count, then the offset and
    length of each claim.

    Report acknowledgement: report serial number.
    """
    data: BytesLike = b""
    """The client service data, or the reason code of a cancel segment."""
    headers: dict[int, BytesLike] = {}  # noqa: RUF012
    trailers: dict[int, BytesLike] = {}  # noqa: RUF012


def encode_sdnv(value: int) -> bytes:
    """Encode `value` as a self-delimiting numeric value (SDNV)."""
    if value < 0x80:
        return bytes((value,))
    digits = [value & 0x7F]
    while value := value >> 7:
        digits.append(value & 0x7F | 0x80)
    return bytes(digits[::-1])


def encode_sdnvs(values: Iterable[int]) -> bytes:
    return b"".join(map(encode_sdnv, values))


def read_sdnvs(data: BytesLike, offset: int, count: int) -> tuple[list[int], int]:
    """Decode `count` SDNVs at `offset`. Return their values and the offset after them."""
    values: list[int] = []
    value = 0
    while len(values) < count:
        if offset >= len(data):
            raise DecodeError("the segment ends within an SDNV")
        byte = data[offset]
        offset += 1
        value = value << 7 | byte & 0x7F
        if value >> 64:
            raise DecodeError("an SDNV has more than 64 bits")
        if byte < 0x80:
            values.append(value)
            value = 0
    return values, offset


def _read_extensions(data: BytesLike, offset: int, count: int) -> tuple[dict[int, BytesLike], int]:
    """Decode `count` extensions at `offset`. Return their values by tag and the offset after them."""
    extensions = {}
    for _ in range(count):
        (length,), start = read_sdnvs(data, offset + 1, 1)
        extensions[data[offset]], offset = data[start : start + length], start + length
    return extensions, offset


def decode(datagram: BytesLike) -> Segment:
    """Decode a datagram that holds exactly one segment. Raise DecodeError."""
    if not datagram or datagram[0] not in _FIELD_COUNTS:
        raise DecodeError("not an LTP segment of a known version and type")
    segment_type = datagram[0]
    (originator, session), offset = read_sdnvs(datagram, 1, 2)
    if offset >= len(datagram):
        raise DecodeError("the segment ends within its header")
    extension_counts = datagram[offset]
    headers, offset = _read_extensions(datagram, offset + 1, extension_counts >> 4)
    fields, offset = read_sdnvs(datagram, offset, _FIELD_COUNTS[segment_type])
    if segment_type == REPORT:
        claims, offset = read_sdnvs(datagram, offset, 2 * fields[4])
        fields += claims
    end = offset + (
        fields[2] if segment_type < REPORT else segment_type in (CANCEL_FROM_SENDER, CANCEL_FROM_RECEIVER)
    )
    trailers, segment_end = _read_extensions(datagram, end, extension_counts & 15)
    # ION sizes a report for claim offsets relative to the block, writes shorter ones, and sends the unused
    # bytes too.
    if segment_end != len(datagram) and not (
        segment_type == REPORT and not trailers and segment_end < len(datagram)
    ):
        raise DecodeError(f"the segment has {len(datagram)} bytes, expected {segment_end} from its fields")
    return Segment(segment_type, originator, session, fields, datagram[offset:end], headers, trailers)


def _encode_extensions(extensions: dict[int, BytesLike]) -> bytes:
    return (
        b"".join(bytes((tag,)) + encode_sdnv(len(value)) + value for tag, value in extensions.items())
        if extensions
        else b""
    )


def encode(segment: Segment) -> bytes:
    segment_type, originator, session, fields, data, headers, trailers = segment
    extension_counts = bytes((len(headers) << 4 | len(trailers),))
    header = bytes((segment_type,)) + encode_sdnv(originator) + encode_sdnv(session) + extension_counts
    return b"".join(
        (header, _encode_extensions(headers), encode_sdnvs(fields), data, _encode_extensions(trailers))
    )


def convert_to_probe(checkpoint: Segment) -> Segment:
    """Convert `checkpoint` to a data segment with the PROBE extension.

    Use it in the middle of a block, because Wireshark treats every checkpoint as the end of the block.
    """
    fields = checkpoint.fields
    return checkpoint._replace(type=DATA, fields=fields[:3], headers={PROBE: encode_sdnvs(fields[3:])})


def convert_from_probe(segment: Segment) -> Segment:
    """Convert a probe back to its checkpoint. Return any other segment unchanged."""
    if segment.type != DATA or PROBE not in segment.headers:
        return segment
    serials, _ = read_sdnvs(segment.headers[PROBE], 0, 2)
    return segment._replace(type=CHECKPOINT, fields=[*segment.fields, *serials])


def encode_data_prefix(originator: int, session: int) -> bytes:
    """Return the bytes that precede the offset field in every plain data segment of a session."""
    return encode(Segment(DATA, originator, session, (BUNDLE_PROTOCOL,)))


class _BurstLayout(NamedTuple):
    """The precomputed layout of consecutive data segments."""

    range_fields: list[bytes]
    """The encoded offset and length fields of each segment."""
    data_bytes: int
    """The total bytes of client service data."""
    block_splitter: struct.Struct
    """Splits a block into the data of each segment."""
    datagram_splitter: struct.Struct
    """Splits the concatenated datagrams into header, data, header, data and so on."""


@lru_cache(maxsize=1024)
def _get_burst_layout(prefix_bytes: int, datagram_bytes: int, start: int, count: int) -> _BurstLayout:
    """Return the layout of `count` segments of `datagram_bytes` each, starting at block offset `start`.

    Segmentation offload requires equal sizes, so a segment has less data when its offset field is longer.
    """
    range_fields, lengths, offset = [], [], start
    for _ in range(count):
        offset_field = encode_sdnv(offset)
        length = datagram_bytes - prefix_bytes - len(offset_field) - 2
        range_fields.append(offset_field + encode_sdnv(length))
        lengths.append(length)
        offset += length
    block_splitter = struct.Struct("".join(f"{length}s" for length in lengths))
    datagram_splitter = struct.Struct("".join(f"{datagram_bytes - length}s{length}s" for length in lengths))
    return _BurstLayout(range_fields, offset - start, block_splitter, datagram_splitter)


def encode_burst(
    prefix: bytes, block: BytesLike, start: int, end: int, datagram_bytes: int, max_count: int
) -> tuple[bytes, int]:
    """Encode up to `max_count` data segments from `block[start:end]`, each starting with `prefix`.

    Return the concatenated datagrams and the block offset after them. Each datagram has `datagram_bytes`,
    except that the last may be shorter.
    """
    count = min(max_count, (end - start) // (datagram_bytes - len(prefix) - len(encode_sdnv(start)) - 2))
    layout = _get_burst_layout(len(prefix), datagram_bytes, start, count)
    parts: list[BytesLike] = [prefix] * (3 * count)
    parts[1::3] = layout.range_fields
    parts[2::3] = layout.block_splitter.unpack_from(block, start)
    start += layout.data_bytes
    if count < max_count and start < end:
        length = min(end - start, datagram_bytes - len(prefix) - len(encode_sdnv(start)) - 2)
        parts += prefix, encode_sdnv(start), encode_sdnv(length), block[start : start + length]
        start += length
    return b"".join(parts), start


def decode_burst(first: Segment, datagrams: BytesLike, datagram_bytes: int) -> tuple[bytes, int] | None:
    """Return the client data of the full-size datagrams in `datagrams`, and their count.

    `first` is the first of them, decoded. Return None unless they have the layout that `encode_burst`
    produces; the caller then decodes each one.
    """
    count, prefix = len(datagrams) // datagram_bytes, encode_data_prefix(first.originator, first.session)
    if first.type != DATA or not 256 <= datagram_bytes < 16_384 or count > 128:
        return None
    layout = _get_burst_layout(len(prefix), datagram_bytes, first.fields[1], count)
    parts = layout.datagram_splitter.unpack_from(datagrams)
    if b"".join(parts[::2]) != prefix + prefix.join(layout.range_fields):
        return None
    return b"".join(parts[1::2]), count
