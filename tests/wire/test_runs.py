"""The run encoder and the scanner produce exactly the results of the strict codec."""

from hypothesis import given, strategies as st

from dtnd.errors import DecodeError
from dtnd.wire import bundle as bp
from dtnd.wire.eid import NONE, Ipn
from dtnd.wire.runs import Scanner, encode_run

near_width_boundary = st.sampled_from([0, 20, 250, 65_530, 2**32 - 3, 2**40])
primaries = st.builds(
    lambda service, time, sequence: bp.Primary(0, 2, Ipn(2, service), Ipn(1, 1), NONE, time, sequence, 5000),
    *(st.integers(1, 2), near_width_boundary, near_width_boundary),
)
payloads = st.lists(
    st.sampled_from([0, 5, 23, 24, 30, 255, 256, 300]).map(lambda n: b"x" * n), min_size=1, max_size=8
)
extensions = st.sampled_from(
    [b"", bp.encode_block(201, 2, 0, 2, b"ab"), bp.encode_block(201, 2, 0, 0, b"cd")]
)
blocks = st.lists(st.tuples(primaries, extensions, payloads), min_size=1, max_size=4).map(
    lambda runs: b"".join(encode_run(*run)[0] for run in runs)
)


def describe_bundle(data, bundle, time, sequence, start, size, end):
    extension_blocks = [
        (*block[:4], bytes(data[block.data_start : block.data_end])) for block in bundle.blocks[:-1]
    ]
    return bundle.primary._replace(creation_time=time, sequence=sequence), extension_blocks, start, size, end


def decode_strictly(data):
    descriptions, offset = [], 0
    while offset < len(data):
        bundle = bp.decode(data, offset)
        payload, offset = bundle.blocks[-1], bundle.end
        offsets = payload.data_start, payload.data_end - payload.data_start, offset
        descriptions.append(
            describe_bundle(data, bundle, bundle.primary.creation_time, bundle.primary.sequence, *offsets)
        )
    return descriptions


def decode_with_scanner(scanner: Scanner, data):
    runs = scanner.scan_bundles(data)
    return [
        describe_bundle(run.sample_data, run.sample, *row)
        for run in runs
        for row in zip(*run.rows, strict=True)
    ]


def try_decode(decoder, *arguments):
    try:
        return decoder(*arguments)
    except DecodeError:
        return "malformed"


@given(primaries, extensions, payloads)
def test_a_run_equals_its_individually_encoded_bundles(primary, extension, contents):
    data, starts, ends = encode_run(primary, extension, contents)
    expected_bundles = [
        bp.encode(primary._replace(sequence=primary.sequence + n), payload, extension)
        for n, payload in enumerate(contents)
    ]
    assert data == b"".join(expected_bundles)
    assert [(start, end) for _, _, start, _, end in decode_strictly(data)] == list(
        zip(starts, ends, strict=True)
    )


@given(blocks, st.data())
def test_scanning_equals_strict_decoding_even_of_damaged_data(data, draws):
    scanner = Scanner()
    assert decode_with_scanner(scanner, data) == decode_strictly(data)
    for _ in range(5):
        offset = draws.draw(st.integers(0, len(data) - 1))
        for damaged in (
            data[:offset],
            data[:offset] + bytes([draws.draw(st.integers(0, 255))]) + data[offset + 1 :],
        ):
            assert try_decode(decode_with_scanner, scanner, damaged) == try_decode(decode_strictly, damaged)
