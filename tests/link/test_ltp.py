"""Two LTP engines with dtnd's extensions in virtual time, on a link that may drop, duplicate and reorder."""

import heapq
import math
from collections import Counter
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings, strategies as st

from dtnd.link.authentication import DatagramAuthenticator
from dtnd.link.ltp.engine import LtpEngine
from dtnd.link.ltp.extensions.engine import ExtendedLtpEngine
from dtnd.link.ltp.link_state import LtpLinkState
from dtnd.link.ltp.sender import BlockSource
from dtnd.link.model import MAX_DATAGRAM_BYTES, UDP_OVERHEAD, iter_link_changes
from dtnd.link.pacer import Pacer
from dtnd.link.rate.control import RateControl
from dtnd.scenario.plan import Timeline, Window
from dtnd.wire import ltp
from dtnd.wire.ids import RangeSet

PERMANENT_CONTACT = [Window(0, math.inf, 1e6, 2.0)]
KEY = bytes(range(32))


class Pipe(BlockSource):
    """Engine 1 sends `blocks` to engine 2. A block whose transfer fails is queued again."""

    engine_class = ExtendedLtpEngine
    engines: dict[int, LtpEngine]

    def __init__(self, blocks, windows=PERMANENT_CONTACT, key=None, get_delays=lambda segment: [0.0]):
        """`get_delays(segment)` returns the extra delay of each copy to deliver. An empty list drops it."""
        self.blocks, self.waiting = blocks, list(range(len(blocks)))
        self.timeline, self.key, self.get_delays = Timeline(windows), key, get_delays
        self.now, self.events, self.sequence_numbers = 0.0, [], count()
        self.stored, self.sent, self.acknowledged_blocks, self.failures = [], [], {}, []
        self.rejected, self.declined, self.should_commit = Counter(), RangeSet(), True
        self.engines = {1: self.create_engine(1), 2: self.create_engine(2)}
        for time, window in iter_link_changes(self.timeline, 0):
            for number in self.engines:
                self.call_at(time, lambda n=number, w=window: self.engines[n].set_contact(w, self.now))

    def create_engine(self, number, boot=1):
        authenticator = DatagramAuthenticator(self.key, b"ltp", number, 3 - number, boot)
        link = LtpLinkState(
            number, 3 - number, self.timeline, self.timeline, 1.0, 0.2, Pacer(1.0, None), authenticator
        )
        source = self if number == 1 else EmptySource()
        return self.engine_class(
            link,
            source,
            self.on_block_received,
            self.on_rejected,
            RateControl(1.0),
            1 << 24,
            Random(number + 9 * boot),
        )

    def on_rejected(self, reason, detail):
        self.rejected[reason] += 1

    def get_next_block(self, now):
        return (self.waiting[0], self.blocks[self.waiting.pop(0)]) if self.waiting else None

    def reload_block(self, token):
        return self.blocks[token]

    def on_transfer_acknowledged(self, token, declined, now):
        assert self.blocks[token] in self.stored
        self.acknowledged_blocks[token] = declined.boundaries if declined else None

    def on_transfer_failed(self, token, timed_out, now):
        self.failures.append((now, timed_out))
        self.waiting.append(token)

    def should_keep_waiting(self, token, now):
        return True

    def on_block_received(self, number, block, now):
        def commit_block(receiver=self.engines[2].receiver):
            self.stored.append(block)
            receiver.acknowledge_block(number, self.declined)

        if self.should_commit:
            self.call_at(now + 0.01, commit_block)

    def call_at(self, time, callback):
        heapq.heappush(self.events, (time, next(self.sequence_numbers), callback))

    def deliver_datagram(self, number, datagram):
        self.engines[number].receive_datagrams(memoryview(datagram), len(datagram), self.now)

    def run(self, end_time):
        while self.now < end_time:
            while self.events and self.events[0][0] <= self.now:
                heapq.heappop(self.events)[2]()
            for number, engine in self.engines.items():
                engine.handle_timer(self.now)
                while burst := engine.build_burst(self.now):
                    for start in range(0, len(burst), MAX_DATAGRAM_BYTES):
                        self.transmit_datagram(
                            3 - number, burst[start : start + MAX_DATAGRAM_BYTES], engine.link.window.delay
                        )
            if self.events and self.events[0][0] <= self.now:
                continue  # The link has no delay.
            times = [end_time, *(event[0] for event in self.events[:1])]
            times += [t for e in self.engines.values() for t in (e.deadline, e.link.pacer.next_send_time)]
            self.now = min(time for time in times if time > self.now)
        return self

    def transmit_datagram(self, receiver, datagram, delay):
        segment = ltp.decode(datagram)
        self.sent.append((self.now, segment, datagram))
        for extra_delay in self.get_delays(segment):
            self.call_at(self.now + delay + extra_delay, lambda: self.deliver_datagram(receiver, datagram))

    def count_types(self):
        return Counter(segment.type for _, segment, _ in self.sent)

    def count_data_bytes(self):
        return sum(len(segment.data) for _, segment, _ in self.sent if segment.type < ltp.REPORT)


class EmptySource:
    def get_next_block(self, now):
        return None


def make_block(size, seed=0):
    return Random(seed).randbytes(size)


def drop_first(predicate):
    """Return a `get_delays` function that drops the first segment for which `predicate` is true."""
    lost = []

    def get_delays(segment):
        if lost or not predicate(segment):
            return [0.0]
        lost.append(segment)
        return []

    return get_delays


def test_lossless_link_sends_each_byte_once_at_the_planned_rate():
    pipe = Pipe([make_block(500_000)]).run(60)
    assert pipe.acknowledged_blocks == {0: None} and pipe.count_data_bytes() == 500_000
    data = [(time, datagram) for time, segment, datagram in pipe.sent if segment.type < ltp.REPORT]
    wire_bits = 8 * sum(len(datagram) + UDP_OVERHEAD for _, datagram in data)
    assert data[-1][0] == pytest.approx(wire_bits / 1e6, rel=0.02)


def test_only_the_lost_segment_is_retransmitted():
    pipe = Pipe(
        [make_block(50_000)], get_delays=drop_first(lambda s: s.type == ltp.DATA and s.fields[1] > 9000)
    ).run(60)
    assert pipe.acknowledged_blocks == {0: None}
    assert 0 < pipe.count_data_bytes() - 50_000 < MAX_DATAGRAM_BYTES


@pytest.mark.parametrize("segment_type", [ltp.END_OF_BLOCK, ltp.REPORT])
def test_lost_checkpoint_or_report_causes_one_retransmission_after_one_rtt(segment_type):
    pipe = Pipe(
        [make_block(50_000)], get_delays=drop_first(lambda segment: segment.type == segment_type)
    ).run(60)
    first, second = (time for time, segment, _ in pipe.sent if segment.type == ltp.END_OF_BLOCK)
    assert 4.0 < second - first < 4.5
    assert pipe.acknowledged_blocks == {0: None} and len(pipe.stored) == 1


def test_no_report_claims_a_complete_block_before_its_commit():
    pipe = Pipe([make_block(5000)])
    pipe.should_commit = False
    pipe.run(100)
    assert pipe.count_types()[ltp.END_OF_BLOCK] > 8
    assert not pipe.count_types()[ltp.REPORT] and not pipe.acknowledged_blocks


def test_timers_are_suspended_while_the_link_is_down():
    pipe = Pipe([make_block(5000)], [Window(0, 100, 1e6, 240), Window(5000, 5100, 1e6, 240)]).run(5239)
    assert pipe.stored and not pipe.acknowledged_blocks
    assert pipe.run(5241).acknowledged_blocks == {0: None}
    assert pipe.count_data_bytes() == 5000 and not pipe.failures


def test_block_larger_than_any_contact_resumes_in_the_next():
    windows = [Window(start, start + 2, 1e6, 0.1) for start in range(0, 100, 10)]
    pipe = Pipe([make_block(900_000)], windows).run(100)
    assert pipe.acknowledged_blocks == {0: None} and pipe.count_data_bytes() == 900_000
    assert all(time % 10 < 2 for time, _, _ in pipe.sent)


def test_restarted_receiver_cancels_and_the_block_is_resent():
    pipe = Pipe([make_block(50_000)], get_delays=drop_first(lambda segment: segment.type == ltp.DATA)).run(3)
    pipe.engines[2] = pipe.create_engine(2, boot=2)
    pipe.engines[2].set_contact(PERMANENT_CONTACT[0], pipe.now)
    pipe.run(60)
    assert pipe.count_types()[ltp.CANCEL_FROM_RECEIVER] == 1
    assert pipe.acknowledged_blocks == {0: None} and [timed_out for _, timed_out in pipe.failures] == [False]


def test_declined_indices_reach_the_sender_despite_a_lost_cancel():
    pipe = Pipe(
        [make_block(5000)], get_delays=drop_first(lambda segment: segment.type == ltp.CANCEL_FROM_RECEIVER)
    )
    pipe.declined = RangeSet.from_values([2, 3, 9])
    assert pipe.run(60).acknowledged_blocks == {0: [2, 4, 9, 10]}


def test_transfer_to_an_unresponsive_neighbour_times_out():
    pipe = Pipe([make_block(5000)], get_delays=lambda segment: []).run(60)
    assert pipe.failures[0][1] and not pipe.acknowledged_blocks


def test_forged_report_is_rejected():
    pipe = Pipe([make_block(5000)], key=KEY, get_delays=lambda segment: []).run(1)
    checkpoint = pipe.sent[-1][1]
    report = ltp.Segment(ltp.REPORT, 1, checkpoint.session, (5, checkpoint.fields[3], 5000, 0, 1, 0, 5000))
    with_trailer = ltp.encode(report._replace(trailers={ltp.AUTHENTICATION: bytes(32)}))
    wrong_key, reflected = (
        DatagramAuthenticator(bytes(32), b"ltp", 2, 1, 1),
        DatagramAuthenticator(KEY, b"ltp", 1, 2, 1),
    )
    for datagram in (
        ltp.encode(report),
        wrong_key.sign_datagram(with_trailer),
        reflected.sign_datagram(with_trailer),
    ):
        pipe.deliver_datagram(1, datagram)
    assert not pipe.acknowledged_blocks and pipe.rejected == {"forged": 3}


def test_forged_data_and_replayed_segments_are_rejected():
    pipe = Pipe([make_block(5000)], key=KEY).run(1)
    pipe.deliver_datagram(2, pipe.sent[0][2][:-1] + bytes([pipe.sent[0][2][-1] ^ 1]))
    pipe.run(60)
    assert pipe.stored == pipe.blocks and pipe.rejected == {"forged": 1}
    for _, segment, datagram in list(pipe.sent):
        pipe.deliver_datagram(1 if segment.type in (ltp.REPORT, ltp.CANCEL_FROM_RECEIVER) else 2, datagram)
    assert pipe.run(120).stored == pipe.blocks
    assert pipe.rejected["replayed"] == len(pipe.sent) - pipe.count_types()[ltp.DATA]


@given(st.integers(1, 200_000), st.integers(0, 3_000_000), st.integers(1, 46))
@settings(max_examples=40)
def test_burst_consists_of_equal_sized_data_segments(length, start, max_segments):
    data = bytes(start) + make_block(length)
    burst, end_offset = ltp.encode_burst(
        ltp.encode_data_prefix(1, 2**31), data, start, len(data), MAX_DATAGRAM_BYTES, max_segments
    )
    segments = [
        ltp.decode(burst[offset : offset + MAX_DATAGRAM_BYTES])
        for offset in range(0, len(burst), MAX_DATAGRAM_BYTES)
    ]
    assert 0 < len(segments) <= max_segments
    assert all(s.data == data[s.fields[1] : s.fields[1] + s.fields[2]] for s in segments)
    assert b"".join(segment.data for segment in segments) == data[start:end_offset]
    if full_count := len(burst) // MAX_DATAGRAM_BYTES:
        assert ltp.decode_burst(segments[0], burst, MAX_DATAGRAM_BYTES) == (
            b"".join(s.data for s in segments[:full_count]),
            full_count,
        )


@given(
    st.lists(st.integers(1, 30_000), min_size=1, max_size=4),
    st.integers(0, 999),
    st.sampled_from([None, KEY]),
)
@settings(max_examples=40)
def test_every_block_is_delivered_over_a_lossy_intermittent_link(sizes, seed, key):
    random = Random(seed)

    def get_delays(segment):
        return [random.random() * 0.3 for _ in range(random.choices([0, 1, 2], [3, 6, 1])[0])]

    windows = [Window(start, start + 12, 1e6, 2.0) for start in range(0, 2000, 40)]
    pipe = Pipe([make_block(size, n) for n, size in enumerate(sizes)], windows, key, get_delays).run(2000)
    assert len(pipe.acknowledged_blocks) == len(sizes)
    assert set(pipe.stored) == set(pipe.blocks)
    assert set(pipe.rejected) <= {"replayed"}


def test_gaps_that_span_several_reports_are_retransmitted_once():
    sent_indices = set()

    def get_delays(segment):
        lost = segment.type == ltp.DATA and not pipe.count_types()[ltp.REPORT] and len(sent_indices) % 2
        sent_indices.add(len(sent_indices))
        return [] if lost else [0.0]

    pipe = Pipe([make_block(800_000)], get_delays=get_delays)
    pipe.run(100)
    assert pipe.acknowledged_blocks == {0: None} and pipe.count_types()[ltp.REPORT] > 3
    assert pipe.count_data_bytes() < 1_210_000
