"""Decodes a bundle's extension blocks, and updates them for forwarding (RFC 9171, sections 4.4 and 5)."""

from contextlib import suppress
from itertools import count
from typing import NamedTuple

import cbor2

from dtnd.errors import DecodeError
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.cbor import ARRAY, UNSIGNED, Cursor
from dtnd.wire.eid import Eid, to_cbor

_PER_HOP_TYPES = bp.PREVIOUS_NODE, bp.BUNDLE_AGE, bp.HOP_COUNT
_SECURITY_TYPES = bp.INTEGRITY, bp.CONFIDENTIALITY


class ExtensionBlockInfo(NamedTuple):
    """The contents of one bundle's extension blocks."""

    previous_node: Eid | None = None
    age_ms: int | None = None
    hop_limit_and_count: tuple[int, int] | None = None
    origin: tuple[int, int] | None = None
    """The source's incarnation and the priority, if a dtnd node created the bundle."""
    unknown_block_flags: int = 0
    """The union of the processing control flags of the blocks that this node cannot process."""
    secured_numbers: frozenset[int] = frozenset()
    """The block numbers of BPSec blocks and of their targets, which are never modified."""
    rewritten_numbers: frozenset[int] = frozenset()
    """The block numbers of the blocks that forwarding rewrites or discards."""


def _read_security_targets(data: BytesLike, block: bp.Block) -> set[int]:
    """Return the block numbers that a security block targets (RFC 9172, section 3.6); none if invalid."""
    cursor, field_name = Cursor(data[block.data_start : block.data_end]), "a security block's targets"
    with suppress(DecodeError):
        return {
            cursor.read(UNSIGNED, field_name)
            for _ in range(min(cursor.read(ARRAY, field_name), bp.MAX_BLOCKS + 1))
        }
    return set()


def decode_extension_blocks(data: BytesLike, bundle: bp.DecodedBundle) -> ExtensionBlockInfo:
    """Decode the unencrypted extension blocks of `bundle`. Raise DecodeError if one is invalid."""
    blocks = bundle.blocks[:-1]
    encrypted_numbers = {
        number
        for block in blocks
        if block.type == bp.CONFIDENTIALITY
        for number in _read_security_targets(data, block)
    }
    secured = set(encrypted_numbers)
    for block in blocks:
        if block.type in _SECURITY_TYPES:
            secured |= (
                {block.number}
                if block.number in encrypted_numbers
                else {block.number, *_read_security_targets(data, block)}
            )
    block_types = [block.type for block in blocks if block.type in _PER_HOP_TYPES]
    if len(set(block_types)) < len(block_types):
        raise DecodeError("the bundle has a duplicate previous node, bundle age or hop count block")
    info, rewritten_numbers = ExtensionBlockInfo(secured_numbers=frozenset(secured)), set()
    for block in blocks:
        if block.number in encrypted_numbers or block.type in _SECURITY_TYPES:
            continue
        if block.type == bp.PREVIOUS_NODE:
            cursor = Cursor(data[block.data_start : block.data_end])
            info = info._replace(previous_node=bp.read_eid(cursor, "the previous node block"))
        elif block.type == bp.BUNDLE_AGE:
            info = info._replace(age_ms=bp.read_block_integers(data, block, 1)[0])
        elif block.type == bp.HOP_COUNT:
            hop_limit, hop_count = bp.read_block_integers(data, block, 2)
            info = info._replace(hop_limit_and_count=(hop_limit, hop_count))
        elif origin := _read_origin(data, block):
            info = info._replace(origin=origin)
            continue
        else:
            info = info._replace(unknown_block_flags=info.unknown_block_flags | block.flags)
        if block.type in _PER_HOP_TYPES or block.flags & bp.DISCARD_IF_UNKNOWN:
            rewritten_numbers.add(block.number)
    return info._replace(rewritten_numbers=frozenset(rewritten_numbers - secured))


def _read_origin(data: BytesLike, block: bp.Block) -> tuple[int, int] | None:
    """Return the incarnation and priority in an ORIGIN block, or None if `block` is not a valid one.

    The block type is in the private range, so another implementation may use it for other data.
    """
    if block.type == bp.ORIGIN:
        with suppress(DecodeError):
            incarnation, priority = bp.read_block_integers(data, block, 2)
            return (incarnation, priority) if incarnation < 1 << 32 and priority <= 2 else None
    return None


def encode_forwarded_blocks(
    data: BytesLike, bundle: bp.DecodedBundle, info: ExtensionBlockInfo, node: Eid | None, age_ms: int | None
) -> bytes:
    """Return the encoded extension blocks with which `node` forwards `bundle`. `node` is None at the source.

    Update the previous node, bundle age and hop count blocks, and discard unknown blocks that request it. If
    `age_ms` is not None and the bundle has no age block, add one.
    """
    parts: list[BytesLike] = []
    for block in bundle.blocks[:-1]:
        content: object = None
        if block.number not in info.rewritten_numbers:
            parts.append(data[block.start : block.end])
        elif block.type == bp.PREVIOUS_NODE and node:
            content = to_cbor(node)
        elif block.type == bp.BUNDLE_AGE:
            content = min(max(age_ms or 0, info.age_ms or 0), (1 << 64) - 1)
        elif block.type == bp.HOP_COUNT and info.hop_limit_and_count:
            content = [info.hop_limit_and_count[0], info.hop_limit_and_count[1] + 1]
        if content is not None:
            parts.append(bp.encode_block(*block[:4], cbor2.dumps(content)))
    block_types, numbers = zip(*(block[:2] for block in bundle.blocks), strict=True)
    if age_ms is not None and bp.BUNDLE_AGE not in block_types and len(block_types) < bp.MAX_BLOCKS:
        parts.append(
            encode_age_block(
                next(number for number in count(2) if number not in numbers), min(age_ms, (1 << 64) - 1)
            )
        )
    return b"".join(parts)


def encode_age_block(number: int, age_ms: int) -> bytes:
    """Encode a bundle age block with block number `number`."""
    return bp.encode_block(bp.BUNDLE_AGE, number, bp.IN_EVERY_FRAGMENT, bp.CRC32C, cbor2.dumps(age_ms))
