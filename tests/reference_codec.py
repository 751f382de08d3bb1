"""An RFC 9171 codec built on cbor2 and pyd3tn's CRCs, which shares no code with dtnd."""

import time
from itertools import count

import cbor2
from pyd3tn.crc import crc16_x25, crc32_c

_sequence_numbers = count(1)


def get_dtn_time_ms():
    """Return the current DTN time in milliseconds."""
    return int((time.time() - 946_684_800) * 1000)


def build_ipn_eid(*numbers):
    """Return the CBOR structure of the ipn endpoint id with `numbers`."""
    return [2, list(numbers)]


def encode_with_crc(fields, crc):
    """Encode a block's `fields`, appending a CRC of type `crc`: 0 none, 1 CRC-16, 2 CRC-32C."""
    if not crc:
        return cbor2.dumps(fields)
    crc_bytes, compute_crc = 2 * crc, (crc16_x25, crc32_c)[crc - 1]
    return cbor2.dumps([*fields, compute_crc(cbor2.dumps([*fields, bytes(crc_bytes)])).to_bytes(crc_bytes)])


def encode_block(block_type, number, content, flags=0, crc=0):
    """Encode a canonical block. `content` is CBOR-encoded first unless it is bytes."""
    return encode_with_crc(
        [block_type, number, flags, crc, content if type(content) is bytes else cbor2.dumps(content)], crc
    )


def encode_bundle(
    destination,
    payload,
    *blocks,
    source=None,
    flags=0,
    crc=2,
    timestamp=None,
    lifetime=60_000_000,
    fragment=(),
):
    """Encode a bundle. `timestamp` is [DTN time, sequence], and `fragment` is (offset, total length)."""
    timestamp = timestamp or [get_dtn_time_ms(), next(_sequence_numbers)]
    primary = [
        7,
        flags | bool(fragment),
        crc,
        destination,
        source or build_ipn_eid(1, 1),
        build_ipn_eid(1, 0),
        timestamp,
        lifetime,
        *fragment,
    ]
    payload_block = encode_block(1, 1, payload, crc=crc * (len(payload) < 999))
    return b"\x9f" + encode_with_crc(primary, crc) + b"".join(blocks) + payload_block + b"\xff"


def split_blocks(data):
    """Return the encoded blocks of the bundle `data`, whose CBOR must be canonical."""
    blocks = [cbor2.dumps(fields) for fields in cbor2.loads(data)]
    assert b"".join(blocks) == data[1:-1]
    return blocks


def decode_extension_blocks(data):
    """Return `{block type: data}` of the extension blocks, checking the CRC of each block under 2 kB."""
    for index, encoded_block in enumerate(split_blocks(data)):
        fields = cbor2.loads(encoded_block)
        if (crc := fields[3 if index else 2]) and len(encoded_block) < 2000:
            assert encode_with_crc(fields[:-1], crc) == encoded_block
    return {fields[0]: fields[4] for fields in cbor2.loads(data)[1:-1]}


def get_payload(data):
    return cbor2.loads(data)[-1][4]


def decode_status_report(data):
    """Return the asserted events, the reason code and the subject fields of a status report bundle."""
    assert cbor2.loads(data)[0][1] & 2
    record_type, (status, reason, *subject) = cbor2.loads(get_payload(data))
    assert record_type == 1
    event_names = "received", "forwarded", "delivered", "deleted"
    return (
        {name: item[1:] for name, item in zip(event_names, status, strict=True) if item[0]},
        reason,
        subject,
    )
