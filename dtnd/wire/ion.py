"""Works around an ION bug in the handling of block flags."""

from dtnd.wire import BytesLike, bundle as bp

_KEPT_FLAGS = bp.IN_EVERY_FRAGMENT | bp.REPORT_IF_UNKNOWN | bp.DELETE_IF_UNKNOWN


def adapt_for_ion(bundle: BytesLike) -> BytesLike:
    """Return `bundle` with the flag "discard if unknown" cleared on each extension block that has a CRC.

    All of HDTN's blocks have one. ION 4.1.3 clears the flag before it verifies the CRC, so it acknowledges
    the bundle and then drops it as altered. BPSec targets have no CRC, and are not modified.
    """
    parts: list[BytesLike] = []
    copied_until = 0
    for block in bp.decode(bundle).blocks[:-1]:
        if block.crc_type != bp.NO_CRC and block.flags & ~_KEPT_FLAGS:
            data = bundle[block.data_start : block.data_end]
            parts.append(bundle[copied_until : block.start])
            parts += bp.encode_block_parts(
                block.type, block.number, block.flags & _KEPT_FLAGS, block.crc_type, data
            )
            copied_until = block.end
    return b"".join((*parts, bundle[copied_until:])) if parts else bundle
