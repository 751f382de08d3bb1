"""TCPCLv4 messages."""

import contextlib

import pytest
from hypothesis import given, strategies as st

from dtnd.errors import DecodeError
from dtnd.wire import tcpcl

U8, U16, U64 = (st.integers(0, (1 << bits) - 1) for bits in (8, 16, 64))
ITEMS = st.lists(st.builds(tcpcl.Item, U8, U16, st.binary(max_size=20)), max_size=3).map(tuple)
BOUNDARIES = st.sets(U64, max_size=9).map(lambda boundaries: tuple(sorted(boundaries)[len(boundaries) % 2 :]))
MESSAGES = st.one_of(
    st.builds(tcpcl.Init, U16, U64, U64, st.text(max_size=20), ITEMS),
    st.builds(tcpcl.Segment, st.sampled_from([2, 3, 0x82]), U64, U64, ITEMS),
    st.builds(tcpcl.Segment, st.sampled_from([0, 1]), U64, U64, st.just(())),
    st.builds(tcpcl.Ack, U8, U64, U64),
    st.builds(tcpcl.Refuse, U8, U64),
    st.builds(tcpcl.Decline, U64, BOUNDARIES),
    st.builds(tcpcl.Keepalive),
    st.builds(tcpcl.Term, U8, U8),
    st.builds(tcpcl.Reject, U8, U8),
)


@given(MESSAGES)
def test_a_message_decodes_only_when_complete(message):
    data = tcpcl.encode(message)
    decoded, end = tcpcl.decode(b"xx" + data + b"more", 2)
    assert (type(decoded), decoded, end) == (type(message), message, 2 + len(data))
    assert all(tcpcl.decode(data[:length]) is None for length in range(len(data)))


@given(MESSAGES, st.integers(0), U8)
def test_a_damaged_message_is_malformed_incomplete_or_read_exactly(message, offset, value):
    data = bytearray(tcpcl.encode(message))
    data[offset % len(data)] = value
    with contextlib.suppress(DecodeError):
        if (decoded := tcpcl.decode(data)) and not isinstance(decoded[0], tcpcl.Init):
            assert tcpcl.encode(decoded[0]) == data[: decoded[1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0102 0000000000000000 ffffffff", "limit"),
        ("0102 0000000000000000 00000006 0000010008 00 0000000000000000", "from their length field"),
        ("f0 0000000000000000 00000002 0000000000000002 0000000000000001", "out of order"),
        ("f0 0000000000000000 fffffffe", "range boundaries"),
        ("09", "unknown"),
    ],
)
def test_invalid_lengths_and_types_are_rejected_before_buffering(text, cause):
    with pytest.raises(DecodeError, match=cause):
        tcpcl.decode(bytes.fromhex(text))
