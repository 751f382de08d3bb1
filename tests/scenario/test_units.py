import math

import pytest
from hypothesis import given, strategies as st

from dtnd.scenario import units
from dtnd.scenario.units import parse_bytes, parse_metres, parse_rate, parse_seconds, parse_speed


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_seconds, 5, 5),
        (parse_seconds, "1h30m", 5400),
        (parse_seconds, "20 MIN", 1200),
        (parse_seconds, "250ms", 0.25),
        (parse_seconds, "1e3", 1000),
        (parse_bytes, "4 MB", 4_000_000),
        (parse_bytes, "1.5KiB", 1536),
        (parse_bytes, "Unlimited", units.UNLIMITED),
        (parse_rate, "2.5 Mbit/s", 2_500_000),
        (parse_rate, "2.5Mbps", 2_500_000),
        (parse_rate, "250 kB/s", 2_000_000),
        (parse_rate, "unlimited", math.inf),
        (parse_metres, "1.5 km", 1500),
        (parse_speed, "36 km/h", pytest.approx(10)),
    ],
)
def test_parses_quantities_with_units(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_seconds, "3 fortnights", "unit of time"),
        (parse_seconds, -1, "not negative"),
        (parse_seconds, math.nan, "finite"),
        (parse_seconds, 10**400, "finite"),
        (parse_seconds, True, "cannot read"),
        (parse_seconds, "1,5s", "cannot read"),
        (parse_seconds, "1" * 100_000, "cannot read"),
        (parse_bytes, "4 Mb", "could mean bits"),
        (parse_rate, 1000, "needs a unit"),
        (parse_rate, "1 MB", "unit of rate"),
        (parse_rate, "1 MBPS", "bits or bytes"),
        (parse_rate, "0 bit/s", "above zero"),
        (parse_metres, "3 miles", "m or km"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_rejects_invalid_or_ambiguous_quantities(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@given(st.floats(min_value=1e-9, allow_nan=False))
def test_format_rate_round_trips_exactly(rate):
    assert parse_rate(units.format_rate(rate)) == rate


def test_formats_sizes_and_durations_for_display():
    assert units.format_bytes(999_600) == "1 MB"
    assert [units.format_seconds(t) for t in (0, 0.02, 240, 43_200)] == ["0 s", "20 ms", "240 s", "12 h"]
