import math
from itertools import islice, pairwise

import pytest
from hypothesis import given, strategies as st

from dtnd.errors import UserError
from dtnd.scenario.plan import MAX_PARALLEL_WINDOWS, Plan, Timeline, Window

small_integers = st.integers(0, 30)
windows = st.lists(
    st.builds(Window, small_integers, small_integers, st.integers(1, 9), small_integers, st.just(0.0)),
    max_size=6,
)
periods = st.none() | st.integers(1, 40)


def clip_to_period(input_windows, period):
    return [w._replace(end=min(w.end, period or math.inf)) for w in input_windows]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 100))
def test_window_crossing_period_boundary_stays_open_until_its_end(start, length, time):
    timeline = Timeline([Window(start, start + length)], 10)
    assert (timeline.get_window_at(time) is not None) == (time >= start and (time - start) % 10 < length)


@given(windows, periods, st.integers(0, 300))
def test_overlapping_windows_sum_rates_and_take_max_delay(input_windows, period, half_seconds):
    time = half_seconds / 2
    input_windows = clip_to_period(input_windows, period)
    active = [w for w in input_windows if w.start <= (time % period if period else time) < w.end]
    merged = Timeline(input_windows, period).get_window_at(time)
    if active:
        assert merged.start <= time < merged.end
        assert (merged.rate, merged.delay) == (sum(w.rate for w in active), max(w.delay for w in active))
    else:
        assert merged is None


@given(windows, periods, st.integers(0, 150))
def test_iteration_is_ordered_and_complete(input_windows, period, time):
    timeline = Timeline(clip_to_period(input_windows, period), period)
    later = list(islice(timeline.iter_windows_after(time), 12))
    assert timeline.get_next_window(time) == (later[0] if later else None)
    assert all(a.end <= b.start for a, b in pairwise(later))
    listed = list(timeline.iter_windows_between(time, time + 60))
    for sample_time in range(time, time + 60):
        assert (timeline.get_window_at(sample_time) is not None) == any(
            w.start <= sample_time < w.end for w in listed
        )


@given(st.floats(0.3, 1e4), st.integers(0, 10**6))
def test_next_window_advances_one_period_despite_rounding(period, period_index):
    timeline = Timeline([Window(period / 3, period)], period)
    window = timeline.get_next_window((period_index + 0.5) * period)
    for _ in range(20):
        following = timeline.get_next_window(window.end)
        assert following.start == pytest.approx(window.start + period, abs=period / 100, rel=0)
        window = following


def test_window_is_half_open():
    timeline = Timeline([Window(10, 20)])
    assert [timeline.get_window_at(t) is not None for t in (9.999, 10, 19.999, 20)] == [
        False,
        True,
        True,
        False,
    ]


def test_window_covering_entire_period_never_closes():
    assert Timeline([Window(0, 60)], 60).get_window_at(1e6).end == math.inf


def test_parallel_loss_is_weighted_by_rate():
    assert Timeline([Window(0, 9, 3, 0, 0.4), Window(0, 9, 1, 0, 0)]).get_window_at(0).loss == pytest.approx(
        0.3
    )


def test_rejects_too_many_parallel_windows():
    with pytest.raises(UserError, match="merge them"):
        Timeline(Window(n, 1e6) for n in range(MAX_PARALLEL_WINDOWS + 1))


def test_unplanned_direction_has_no_windows():
    plan = Plan({(1, 2): [Window(0, 5)]})
    assert plan[1, 2].get_window_at(0) == Window(0, 5) and plan[2, 1].get_next_window(0) is None
