"""The encoding of fragments and status reports, and the completeness of a reassembly."""

import pytest
from hypothesis import given, strategies as st

from dtnd.agent.buffer import Buffer
from dtnd.agent.bundle import Flow
from dtnd.agent.fragmentation import build_fragment
from dtnd.agent.inbox import Inbox
from dtnd.errors import DecodeError
from dtnd.wire import bundle as bp, reports
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.fragments import MAX_FRAGMENT_OVERHEAD, fragment_bundle

UNREPLICATED_BLOCK, REPLICATED_BLOCK = (
    bp.encode_block(220, 2, 0, 1, b"a"),
    bp.encode_block(221, 3, 1, 0, b"b"),
)


@given(st.binary(min_size=2, max_size=300), st.integers(0, 2), st.integers(1, 99), st.integers(1, 99))
def test_refragmentation_preserves_the_payload_and_replicates_flagged_blocks(
    payload, crc_type, outer_size, inner_size
):
    primary = bp.Primary(0x40, crc_type, "dtn://b/x", Ipn(1, 1), NONE, 5, 6, 7)
    original, reassembled = bp.encode(primary, payload, UNREPLICATED_BLOCK + REPLICATED_BLOCK), b""
    for outer_fragment, _ in fragment_bundle(original, bp.decode(original), outer_size):
        for data, start in fragment_bundle(outer_fragment, bp.decode(outer_fragment), inner_size):
            bundle = bp.decode(data)
            assert bundle.primary == primary._replace(flags=0x41, fragment=(len(reassembled), len(payload)))
            assert [block.type for block in bundle.blocks] == [220, 221, 1][bool(reassembled) :]
            assert start == bundle.blocks[-1].data_start
            chunk = data[start : bundle.blocks[-1].data_end]
            assert len(data) - len(chunk) <= len(original) - len(payload) + MAX_FRAGMENT_OVERHEAD
            reassembled += chunk
    assert reassembled == payload


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(1, 20)), max_size=12), st.data())
def test_a_bundle_is_deliverable_only_while_its_fragments_cover_every_byte(spans, data):
    buffer = Buffer(1000)
    inbox, flow = Inbox(buffer), Flow(1, 2, 1, 9.0, assembly_id=77, original_id=78, total_bytes=20)
    fragments = [
        build_fragment(flow, *span, 9.0)
        for span in {(start, min(length, 20 - start)) for start, length in spans}
    ]
    assert len({fragment.id for fragment in fragments}) == len(fragments)
    for fragment in fragments:
        fragment.is_stored = True
        inbox.add(1, [fragment])
    if fragments and data.draw(st.booleans()):
        removed = fragments.pop(data.draw(st.integers(0, len(fragments) - 1)))
        removed.is_stored = False
        inbox.remove([removed], is_dequeued=False)
    is_complete = (
        len(
            {
                offset
                for fragment in fragments
                for offset in range(fragment.offset, fragment.offset + fragment.size)
            }
        )
        == 20
    )
    size = sum(fragment.size for fragment in fragments)
    assert (inbox.used_bytes, buffer.reassembly_bytes) == ((size, 0) if is_complete else (0, size))
    assert inbox.pop_bundles(1, 99, 99) == []
    assert (inbox.pop_reassembled(1) is not None) == is_complete
    assert inbox.pop_reassembled(1) is None


@pytest.mark.parametrize("fragment", [None, (5, 10)])
def test_a_status_report_round_trips_and_every_truncation_is_rejected(fragment):
    report = reports.Report({"reception": 0, "deletion": None}, 9, "dtn://a/", 2**40, 3, fragment)
    data = reports.encode(report)
    assert reports.decode(data) == report
    for end in range(len(data)):
        with pytest.raises(DecodeError):
            reports.decode(data[:end])
