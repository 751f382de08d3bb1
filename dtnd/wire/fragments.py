"""Encodes the fragments of a bundle (RFC 9171, section 5.8)."""

from collections.abc import Iterator

from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.cbor import ARRAY, UNSIGNED, Cursor, encode_head
from dtnd.wire.extensions import decode_extension_blocks

MAX_FRAGMENT_OVERHEAD = 2 * 9
"""The maximum bytes that the fragment offset and the total length add to a primary block."""
_REPLICATED_TYPES = bp.BUNDLE_AGE, bp.HOP_COUNT, bp.ORIGIN
"""Block types copied to every fragment, so that each has an age, a hop limit and a priority."""


def fragment_bundle(
    data: BytesLike, bundle: bp.DecodedBundle, payload_bytes: int
) -> Iterator[tuple[bytes, int]]:
    """Split `bundle` into fragments of `payload_bytes` each, with the remainder in the last.

    Yield each encoded fragment with the offset of its payload in that encoding.
    """
    view, primary, payload = memoryview(data), bundle.primary, bundle.blocks[-1]
    # Copy the endpoint IDs verbatim: an ipn ID has two encodings, and a signature may cover it.
    cursor = Cursor(view, bundle.start + 1)
    for major_type in (ARRAY, UNSIGNED, UNSIGNED, UNSIGNED):
        cursor.read(major_type, "the primary block")
    leading_fields = 7, primary.flags | bp.IS_FRAGMENT, primary.crc_type
    common_fields = (
        b"".join(encode_head(UNSIGNED, number) for number in leading_fields)
        + view[cursor.offset : bundle.timestamp_offsets[2]]
        + encode_head(UNSIGNED, primary.lifetime)
    )
    secured_numbers = decode_extension_blocks(view, bundle).secured_numbers
    replicated_blocks = b"".join(
        view[block.start : block.end]
        for block in bundle.blocks[:-1]
        if block.flags & bp.IN_EVERY_FRAGMENT
        or (block.type in _REPLICATED_TYPES and block.number not in secured_numbers)
    )
    content = view[payload.data_start : payload.data_end]
    offset, total_length = primary.fragment or (0, len(content))
    for start in range(0, len(content), payload_bytes):
        fragment_fields = encode_head(UNSIGNED, offset + start) + encode_head(UNSIGNED, total_length)
        parts = bp.frame_block(10, primary.crc_type, common_fields + fragment_fields)
        parts.append(replicated_blocks if start else view[bundle.blocks[0].start : payload.start])
        block_head, *rest = bp.encode_block_parts(*payload[:4], content[start : start + payload_bytes])
        header = b"".join((b"\x9f", *parts, block_head))
        yield b"".join((header, *rest, b"\xff")), len(header)
