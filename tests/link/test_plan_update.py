"""`apply_plan_update` on running LTP engines, in virtual time."""

import math

import pytest

from dtnd.scenario.plan import Timeline, Window
from dtnd.wire import ltp
from tests.link.test_ltp import Pipe, drop_first, make_block
from tests.link.test_standard_ltp import StandardPipe, build_data_segment

DELAY_S = 10.0
FIRST_CONTACT = Window(0, 5, 1e6, DELAY_S)
"""Ends before its data arrives, so that a response must wait for the next contact."""

for_both_engines = pytest.mark.parametrize("pipe_class", [Pipe, StandardPipe])


def build_windows(second_start):
    return [FIRST_CONTACT, Window(second_start, second_start + 300, 1e6, DELAY_S)]


def update_plan(pipe, windows):
    """Apply `windows` to both directions. The pipe repeats the update at each of their boundaries."""
    pipe.events = []
    timeline = Timeline(windows)

    def apply_update():
        for engine in pipe.engines.values():
            engine.apply_plan_update(timeline, timeline, pipe.now)

    apply_update()
    for time in (time for window in windows for time in window[:2] if time > pipe.now):
        pipe.call_at(time, apply_update)


def get_checkpoint_times(pipe):
    return [time for time, segment, _ in pipe.sent if segment.type == ltp.END_OF_BLOCK]


@for_both_engines
@pytest.mark.parametrize("new_start", [200, 3000], ids=["earlier", "later"])
def test_checkpoint_timer_follows_a_moved_return_contact(pipe_class, new_start):
    get_delays = drop_first(lambda segment: segment.type == ltp.END_OF_BLOCK)
    pipe = pipe_class([make_block(5000)], build_windows(1000), None, get_delays).run(100)
    old_deadline = pipe.engines[1].deadline
    update_plan(pipe, build_windows(new_start))
    new_deadline = pipe.engines[1].deadline
    assert new_deadline - new_start == pytest.approx(old_deadline - 1000)
    pipe.run(4000)
    assert get_checkpoint_times(pipe)[1:] == [new_deadline]
    assert pipe.acknowledged_blocks == {0: None} and not pipe.failures


@for_both_engines
def test_report_in_a_postponed_contact_causes_no_timeout(pipe_class):
    pipe = pipe_class([make_block(5000)], build_windows(1000)).run(100)
    update_plan(pipe, build_windows(3000))
    assert not pipe.run(3009).acknowledged_blocks
    assert pipe.run(3011).acknowledged_blocks == {0: None}
    assert pipe.engines[1].link.counts["timeouts"] == 0


@for_both_engines
def test_contact_moved_into_the_past_opens_now_without_a_timeout(pipe_class):
    pipe = pipe_class([make_block(5000)], build_windows(1000)).run(100)
    update_plan(pipe, build_windows(50))
    deadline = pipe.engines[1].deadline
    update_plan(pipe.run(100), build_windows(50))
    assert pipe.engines[1].deadline == deadline == pytest.approx(100 + DELAY_S, abs=1.1)
    assert pipe.run(200).acknowledged_blocks == {0: None}
    assert pipe.engines[1].link.counts["timeouts"] == 0


@for_both_engines
def test_added_return_contact_starts_a_suspended_timer(pipe_class):
    pipe = pipe_class([make_block(5000)], [FIRST_CONTACT], None, lambda segment: []).run(100)
    assert pipe.engines[1].deadline == math.inf
    update_plan(pipe, build_windows(200))
    assert pipe.engines[1].deadline == pytest.approx(200 + DELAY_S, abs=1.1)
    update_plan(pipe, [FIRST_CONTACT])
    assert pipe.engines[1].deadline == math.inf


@pytest.mark.parametrize("new_start", [200, 3000], ids=["earlier", "later"])
def test_report_timer_follows_a_moved_return_contact(new_start):
    pipe = StandardPipe([], build_windows(1000), None, lambda segment: []).run(1)
    (report,) = pipe.inject_segments(2, build_data_segment(ltp.END_OF_BLOCK, 500, b"end", 1, 0))
    update_plan(pipe.run(100), build_windows(new_start))
    assert pipe.run(new_start + DELAY_S).filter_sent(ltp.REPORT) == [report]
    assert pipe.run(new_start + DELAY_S + 2).filter_sent(ltp.REPORT) == [report, report]


@for_both_engines
def test_equal_plan_changes_nothing(pipe_class):
    windows = [Window(start, start + 12, 1e6, 2.0) for start in range(0, 400, 40)]

    def run_pipe(update_times):
        def get_delays(segment):
            return [0.0] * bool(len(pipe.sent) % 3)

        def apply_update():
            for engine in pipe.engines.values():
                engine.apply_plan_update(Timeline(windows), Timeline(windows), pipe.now)

        pipe = pipe_class([make_block(30_000, seed) for seed in range(4)], windows, None, get_delays)
        for time in update_times:
            pipe.call_at(time, apply_update)
        assert len(pipe.run(400).acknowledged_blocks) == 4
        return pipe.sent, pipe.failures

    assert run_pipe(index * 0.7 for index in range(500)) == run_pipe([])


def test_opportunistic_engine_ignores_the_plan():
    engine = Pipe([]).run(1).engines[1]
    engine.link.outbound = engine.link.inbound = None
    window = engine.link.window
    engine.apply_plan_update(Timeline(), Timeline(), 1)
    assert (engine.link.inbound, engine.link.window) == (None, window)
