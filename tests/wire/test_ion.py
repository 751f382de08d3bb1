from dtnd.wire import bundle as bp
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.ion import adapt_for_ion


def test_discard_flag_is_cleared_only_on_blocks_with_a_crc():
    def encode_bundle(flags):
        blocks = bp.encode_block(bp.HOP_COUNT, 2, flags, bp.CRC32C, b"\x82\x05\x01")
        blocks += bp.encode_block(222, 3, bp.DISCARD_IF_UNKNOWN, bp.NO_CRC, b"secured")
        return bp.encode(bp.Primary(0, bp.CRC16, Ipn(2, 1), Ipn(1, 1), NONE, 5, 0, 1000), b"payload", blocks)

    accepted = encode_bundle(bp.IN_EVERY_FRAGMENT)
    assert adapt_for_ion(encode_bundle(bp.IN_EVERY_FRAGMENT | bp.DISCARD_IF_UNKNOWN)) == accepted
    assert adapt_for_ion(accepted) is accepted
