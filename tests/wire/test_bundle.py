"""The strict BPv7 codec, against recorded bundles, RFC 9173's examples and an independent codec."""

import json
from hashlib import sha256

import pytest
from hypothesis import given, strategies as st
from pyd3tn.bundle7 import Bundle as ReferenceBundle

from dtnd.errors import DecodeError
from dtnd.wire import bundle as bp
from dtnd.wire.eid import NONE, Ipn

numbers = st.integers(0, 2**64 - 1)
eids = st.builds(Ipn, st.integers(0, 2**32 - 1), numbers) | st.sampled_from([NONE, "dtn://rover/cam"])
primaries = st.builds(
    bp.Primary,
    st.sampled_from([0, 4, 64]),
    st.integers(0, 2),
    eids,
    eids,
    eids,
    numbers,
    numbers,
    numbers,
    st.none(),
)
PRIMARY = bp.Primary(0, bp.CRC32C, Ipn(2, 1), Ipn(1, 5), NONE, 852_000_000_000, 77, 60_000)


def test_recorded_bundles_decode_to_the_manifest(shared_directory):
    directory = shared_directory / "data" / "wire"
    captures = json.loads((directory / "manifest.json").read_text())["captures"]
    entries = [entry for capture in captures.values() for entry in capture["bundles"]]
    assert len(entries) > 20
    for entry in entries:
        data = (directory / entry["file"]).read_bytes()
        bundle = bp.decode(data)
        primary, (*extensions, payload) = bundle.primary, bundle.blocks
        fields = {
            "source": str(primary.source),
            "destination": str(primary.destination),
            "report_to": str(primary.report_to),
            "flags": primary.flags,
            "creation_time_ms": primary.creation_time,
            "sequence": primary.sequence,
            "lifetime_ms": primary.lifetime,
            "primary_crc_type": primary.crc_type,
            "payload_length": payload.data_end - payload.data_start,
            "payload_sha256": sha256(data[payload.data_start : payload.data_end]).hexdigest(),
            "bundle_length": bundle.end,
        }
        assert fields == {key: entry[key] for key in fields}
        assert [(*block[:4], data[block.data_start : block.data_end].hex()) for block in extensions] == [
            (block["type"], block["number"], block["flags"], block["crc_type"], block["data_hex"])
            for block in entry["extension_blocks"]
        ]


def test_the_examples_of_rfc_9173_decode(shared_directory):
    examples = json.loads((shared_directory / "data" / "wire" / "rfc9173-vectors.json").read_text())[
        "examples"
    ]
    for example in examples.values():
        data = bytes.fromhex(example["final_bundle"])
        bundle = bp.decode(data)
        assert (bundle.primary.source, bundle.primary.sequence, bundle.end) == (Ipn(2, 1), 40, len(data))


@given(primaries, st.binary(max_size=300))
def test_encode_and_decode_round_trip(primary, payload):
    data = bp.encode(primary, payload, bp.encode_block(99, 2, 0, primary.crc_type, b"more"))
    bundle = bp.decode(data)
    assert bundle.primary == primary
    assert [data[block.data_start : block.data_end] for block in bundle.blocks] == [b"more", payload]


@pytest.mark.parametrize("crc_type", [bp.CRC16, bp.CRC32C])
def test_an_independent_codec_parses_the_bundle_and_verifies_its_crcs(crc_type):
    data = bp.encode(PRIMARY._replace(crc_type=crc_type), b"hello")
    reference = ReferenceBundle.parse(data)
    assert (str(reference.primary_block.destination), reference.payload_block.data) == ("ipn:2.1", b"hello")
    assert reference.primary_block.crc_provided == reference.primary_block.calculate_crc()
    assert reference.payload_block.crc_provided == reference.payload_block.calculate_crc()


def test_every_bit_flip_and_truncation_is_rejected():
    data = bp.encode(PRIMARY, b"hello")
    for offset in range(len(data)):
        for damaged in [
            data[:offset],
            *(data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :] for bit in range(8)),
        ]:
            with pytest.raises(DecodeError):
                bp.decode(damaged)
