"""The RFC 5326 engine in virtual time: two engines on one link, and one engine with a scripted peer."""

import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.link.ltp.engine import LtpEngine
from dtnd.link.ltp.sender import MAX_EXPORT_SESSIONS
from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.scenario.plan import Window
from dtnd.wire import ltp
from dtnd.wire.ids import RangeSet
from dtnd.wire.ltp import Segment
from tests.link.test_ltp import PERMANENT_CONTACT, Pipe, drop_first, make_block

LAN_CONTACT = [Window(0, math.inf, math.inf, 0.0)]


class StandardPipe(Pipe):
    """Drops duplicate checkpoints, as ION and HDTN do, so the receiver must retransmit its reports."""

    engine_class = LtpEngine

    def __init__(self, *arguments, **options):
        self.delivered_checkpoints = set()
        super().__init__(*arguments, **options)

    def deliver_datagram(self, number, datagram):
        if not (ltp.DATA < datagram[0] < ltp.GREEN and datagram in self.delivered_checkpoints):
            self.delivered_checkpoints.add(datagram)
            super().deliver_datagram(number, datagram)

    def filter_sent(self, *segment_types):
        return [segment for _, segment, _ in self.sent if segment.type in segment_types]

    def inject_segments(self, number, *segments):
        """Deliver `segments` directly to engine `number`, and return all that is sent in the next second."""
        sent_count = len(self.sent)
        for segment in segments:
            Pipe.deliver_datagram(self, number, ltp.encode(segment))
        return [segment for _, segment, _ in self.run(self.now + 1).sent[sent_count:]]


def start_scripted_pipe(*blocks, windows=PERMANENT_CONTACT):
    """Return a pipe that drops everything, after one second. The test injects the responses."""
    return StandardPipe(list(blocks), windows, get_delays=lambda segment: []).run(1)


def build_report(checkpoint, serial, lower, upper, *ranges):
    claims = [value for start, end in ranges for value in (start - lower, end - start)]
    fields = serial, checkpoint.fields[3], upper, lower, len(ranges), *claims
    return Segment(ltp.REPORT, 1, checkpoint.session, fields)


def build_data_segment(segment_type, offset, content, *serials, session=1):
    return Segment(segment_type, 1, session, (ltp.BUNDLE_PROTOCOL, offset, len(content), *serials), content)


def test_claims_accumulate_and_each_report_gets_its_own_checkpoint():
    pipe = start_scripted_pipe(make_block(5000))
    (end,) = pipe.filter_sent(ltp.END_OF_BLOCK)
    left, right = (
        build_report(end, 7, 0, 2000, (1000, 2000)),
        build_report(end, 2**63, 2000, 5000, (3000, 5000)),
    )
    sent = pipe.inject_segments(1, left, right, left)
    first, second = (segment for segment in sent if segment.type == ltp.CHECKPOINT)
    assert [(*s.fields[1:3], s.fields[4]) for s in (first, second)] == [(0, 1000, 7), (2000, 1000, 2**63)]
    assert Counter(segment.type for segment in sent)[ltp.REPORT_ACK] == 3
    pipe.stored = pipe.blocks
    pipe.inject_segments(1, build_report(second, 9, 2000, 3000, (2000, 3000)))
    assert not pipe.acknowledged_blocks
    assert pipe.run(10).filter_sent(ltp.CHECKPOINT) == [first, second, first]
    pipe.inject_segments(1, build_report(first, 10, 0, 1000, (0, 1000)))
    assert pipe.acknowledged_blocks == {0: None}


def test_claims_from_before_a_receiver_restart_do_not_complete_the_block():
    pipe = start_scripted_pipe(make_block(5000))
    (end,) = pipe.filter_sent(ltp.END_OF_BLOCK)
    retransmission = pipe.inject_segments(1, build_report(end, 7, 0, 5000, (0, 1000), (2000, 5000)))[-1]
    pipe.inject_segments(1, build_report(retransmission, 99, 0, 2000, (1000, 2000)))
    assert not pipe.acknowledged_blocks and [timed_out for _, timed_out in pipe.failures] == [False]


def test_report_scope_follows_section_6_11():
    pipe, chunk = start_scripted_pipe(), bytes(100)

    def get_report_scopes(*segments):
        return [
            (*s.fields[3:1:-1], s.fields[0])
            for s in pipe.inject_segments(2, *segments)
            if s.type == ltp.REPORT
        ]

    assert get_report_scopes(build_data_segment(ltp.CHECKPOINT, 100, chunk, 1, 0))[0][:2] == (0, 200)
    ((lower, upper, serial),) = get_report_scopes(build_data_segment(ltp.END_OF_BLOCK, 500, chunk, 2, 0))
    assert (lower, upper) == (200, 600)
    assert get_report_scopes(build_data_segment(ltp.CHECKPOINT, 300, chunk, 3, serial))[0][:2] == (200, 400)
    (cancel,) = pipe.inject_segments(2, build_data_segment(ltp.CHECKPOINT, 0, chunk, 4, 12345))
    assert cancel.type == ltp.CANCEL_FROM_RECEIVER


def test_lost_report_is_retransmitted_until_acknowledged():
    pipe = StandardPipe(
        [make_block(5000)], get_delays=drop_first(lambda segment: segment.type == ltp.REPORT)
    ).run(100)
    first, second = pipe.filter_sent(ltp.REPORT)
    assert first == second and pipe.acknowledged_blocks == {0: None} and not pipe.failures


def test_unacknowledged_reports_and_cancels_stop_at_the_attempt_limit():
    pipe = start_scripted_pipe()
    pipe.inject_segments(2, build_data_segment(ltp.END_OF_BLOCK, 500, b"end", 1, 0))
    assert pipe.run(1000).count_types() == {ltp.REPORT: 8, ltp.CANCEL_FROM_RECEIVER: 8}
    assert pipe.engines[2].deadline == math.inf and pipe.engines[2].receiver.memory_bytes == 0


@pytest.mark.parametrize("is_complete", [True, False])
def test_session_number_reused_by_a_restarted_sender_starts_a_new_block(is_complete):
    pipe = start_scripted_pipe()
    pipe.inject_segments(
        2,
        build_data_segment(ltp.DATA, 0, b"old "),
        *[build_data_segment(ltp.END_OF_BLOCK, 4, b"one", 70, 0)] * is_complete,
    )
    response = pipe.inject_segments(
        2, build_data_segment(ltp.DATA, 0, b"new "), build_data_segment(ltp.END_OF_BLOCK, 4, b"two", 70, 0)
    )[-1]
    if is_complete:
        assert response.fields[4:] == [1, 4, 3]
        pipe.inject_segments(2, build_data_segment(ltp.CHECKPOINT, 0, b"new ", 71, response.fields[0]))
    assert pipe.stored == [b"old one"] * is_complete + [b"new two"]


def test_repeated_cancellation_backs_off_exponentially():
    pipe = StandardPipe([make_block(100)], LAN_CONTACT)
    pipe.declined = RangeSet([0, 1])
    starts = [time for time, segment, _ in pipe.run(300).sent if segment.type == ltp.END_OF_BLOCK]
    assert 8 < len(starts) < 13 and starts[-1] - starts[-2] == pytest.approx(60, abs=1)
    assert not pipe.acknowledged_blocks and not any(
        cancel.headers for cancel in pipe.filter_sent(ltp.CANCEL_FROM_RECEIVER)
    )
    pipe.declined = RangeSet()
    assert pipe.run(400).acknowledged_blocks == {0: None}


def test_hdtn_ping_is_acknowledged():
    ping = Segment(ltp.CANCEL_FROM_SENDER, 1, 2**62 - 1, (), b"\0")
    (response,) = start_scripted_pipe().inject_segments(2, ping)
    assert response[:3] == (ltp.CANCEL_ACK_TO_SENDER, 1, 2**62 - 1)


def test_report_with_ion_padding_is_accepted():
    pipe = start_scripted_pipe(make_block(5000))
    padded = ltp.encode(build_report(pipe.sent[-1][1], 7, 2000, 5000, (3000, 5000))) + bytes(2)
    pipe.deliver_datagram(1, padded)
    assert not pipe.rejected and pipe.run(2).filter_sent(ltp.CHECKPOINT)


def test_session_limit_applies_only_beyond_the_bandwidth_delay_product():
    blocks = [make_block(100, seed) for seed in range(500)]
    assert (
        len({segment.session for _, segment, _ in start_scripted_pipe(*blocks, windows=LAN_CONTACT).sent})
        == MAX_EXPORT_SESSIONS
    )
    assert len({segment.session for _, segment, _ in start_scripted_pipe(*blocks).sent}) == 500


def test_retransmission_overhead_is_small_with_many_gaps():
    random = Random(1).random
    pipe = StandardPipe(
        [make_block(2_000_000)], get_delays=lambda s: [0.0] * (s.type != ltp.DATA or random() > 0.3)
    )
    assert pipe.run(200).acknowledged_blocks == {0: None} and not pipe.failures
    assert pipe.count_data_bytes() < 2_000_000 / 0.7 * 1.05
    assert max(len(datagram) for _, _, datagram in pipe.sent) <= MAX_DATAGRAM_BYTES


@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=4), st.integers(0, 999))
@settings(max_examples=30)
def test_every_block_is_delivered_over_a_lossy_intermittent_link(sizes, seed):
    random = Random(seed)

    def get_delays(segment):
        return [random.random() * 0.3 for _ in range(random.choices([0, 1, 2], [3, 6, 1])[0])]

    windows = [Window(start, start + 12, 1e6, 2.0) for start in range(0, 2000, 40)]
    pipe = StandardPipe([make_block(size, n) for n, size in enumerate(sizes)], windows, None, get_delays).run(
        2000
    )
    assert len(pipe.acknowledged_blocks) == len(sizes) and set(pipe.stored) == set(pipe.blocks)
    assert not pipe.rejected
