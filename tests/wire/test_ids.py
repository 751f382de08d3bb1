"""`RangeSet`, and the stability of hashed bundle ids."""

import pytest
from hypothesis import given, strategies as st

from dtnd.wire.eid import Ipn
from dtnd.wire.ids import RangeSet, compute_hashed_id

sets = st.sets(st.integers(0, 80))


def get_members(ids: RangeSet):
    assert ids.boundaries == sorted(set(ids.boundaries)) and len(ids.boundaries) % 2 == 0
    return {number for start, end in ids.iterate_ranges() for number in range(start, end)}


@given(sets, sets)
def test_range_set_operations_match_those_of_set(left, right):
    assert get_members(RangeSet.from_values(left)) == left
    assert RangeSet.from_values(left).count_values() == len(left)
    assert {number for number in range(82) if number in RangeSet.from_values(left)} == left
    assert get_members(RangeSet.from_values(left) - RangeSet.from_values(right)) == left - right
    union, difference = RangeSet.from_values(left), RangeSet.from_values(left)
    union.update(RangeSet.from_values(right))
    difference.difference_update(RangeSet.from_values(right))
    assert (get_members(union), get_members(difference)) == (left | right, left - right)


@given(sets, st.integers(0, 80), st.integers(1, 40))
def test_intersection_with_a_range_matches_that_of_set(left, start, length):
    assert get_members(RangeSet.from_values(left).intersect_range(start, start + length)) == left & set(
        range(start, start + length)
    )


def test_thousands_of_interleaved_ranges_merge_into_one():
    ids = RangeSet.from_values(range(0, 6000, 2))
    ids.update(RangeSet.from_values(range(1, 6000, 2)))
    assert ids.boundaries == [0, 6000]


@pytest.mark.parametrize(
    ("identity", "expected_id"),
    [
        ((Ipn(10, 1), 852531166809, 0), 0x199AE3DB5D5A79F12393A0000000000),
        (("dtn://o'brien/é\"", 5, 0), 0x1B716E6FFDE741423BD350000000000),
        (((2, 1), (7, 9), b"\x00'\xff"), 0x11BE53CF8DFADAF3AC8230000000000),
        ((1 << 121, 1000, 3), 0x1EFE951C1E3EF9DBCC1CA0000000000),
        ((Ipn(1, 2), 3, 4, "dtn:none", 9), 0x1D5F8B6E8F8E61B1484460000000000),
    ],
)
def test_hashed_ids_equal_those_in_stores_of_format_1(identity, expected_id):
    assert compute_hashed_id(identity) == expected_id


def test_hashing_a_class_without_a_canonical_encoding_raises():
    with pytest.raises(TypeError, match=RangeSet.__name__):
        compute_hashed_id((1, RangeSet()))
