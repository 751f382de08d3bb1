"""The encoding, paging and validation of control messages."""

import math

import msgpack
import pytest
from hypothesis import given, strategies as st

from dtnd.errors import DecodeError
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.wire import control
from dtnd.wire.ids import ID_LIMIT, RangeSet, compute_hashed_id, get_first_id
from dtnd.wire.messages import Availability, Dcn, Icn, Query, Receipts, State, Summary

SPARSE_IDS = RangeSet.from_values(
    [*range(get_first_id(7, 99), get_first_id(7, 99) + 9000, 3), *map(compute_hashed_id, range(300))]
)


def encode_and_decode(message):
    datagram = control.encode(control.Envelope(3, 1.5, 9, message))
    assert len(datagram) <= MAX_DATAGRAM_BYTES
    return control.decode(datagram).message


@pytest.mark.parametrize(
    "message",
    [
        Availability(5, -1, (1, 2)),
        Query(True),
        Icn(math.inf),
        Dcn(),
        Receipts(64.0, [1, 5]),
        State("x", {1: 2.0}),
    ],
)
def test_encode_and_decode_round_trip(message):
    assert (type(encode_and_decode(message)), encode_and_decode(message)) == (type(message), message)


def test_a_datagram_is_one_plain_msgpack_value():
    datagram = control.encode(control.Envelope(3, 1.5, 9, Icn(2.0)))
    assert msgpack.unpackb(datagram)[:6] == [1, 3, 1.5, 9, "icn", [2.0]]


def test_pages_of_a_summary_cover_every_id_once():
    pages = [
        encode_and_decode(page)
        for page in control.split_into_pages(Summary(0, ID_LIMIT, SPARSE_IDS.boundaries))
    ]
    assert len(pages) > 5
    assert [page.low for page in pages] + [ID_LIMIT] == [0] + [page.high for page in pages]
    assert [boundary for page in pages for boundary in page.boundaries] == SPARSE_IDS.boundaries


def test_each_page_of_receipts_decodes_independently():
    pages = [
        encode_and_decode(page) for page in control.split_into_pages(Receipts(64.0, SPARSE_IDS.boundaries))
    ]
    assert [boundary for page in pages for boundary in page.boundaries] == SPARSE_IDS.boundaries


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("icn", [math.nan]),
        ("receipts", [1.0, [5]]),
        ("receipts", [1.0, [5, 0]]),
        ("summary", [9, 3, []]),
        ("x", []),
    ],
)
def test_invalid_bodies_are_rejected(kind, body):
    with pytest.raises(DecodeError):
        control.decode(msgpack.packb([1, 3, 1.5, 9, kind, body, bytes(32)]))


@given(st.binary(max_size=60))
def test_random_bytes_are_rejected(datagram):
    with pytest.raises(DecodeError):
        control.decode(datagram)
