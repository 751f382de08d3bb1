"""Bounds on the memory that a faulty LTP peer can consume, and validation of its algorithm state."""

import tracemalloc
from random import Random

import pytest

from dtnd.agent.hearsay import validate_detail, validate_state
from dtnd.errors import DecodeError
from dtnd.link.ltp.link_state import MemoryBudget
from dtnd.link.ltp.receiver import Receiver
from dtnd.wire import ltp
from tests.fuzz.nodes import SMART_DETAIL
from tests.link.test_ltp import Pipe


def receive_data_segment(receiver, session, offset, size, segment_type=ltp.DATA):
    """Pass `receiver` a segment of `size` zero bytes at `offset` of the block of `session`."""
    fields = (1, offset, size, 1, 0) if segment_type else (1, offset, size)
    receiver.on_data(ltp.Segment(segment_type, 1, session, fields), bytes(size), 0.0)


def test_memory_budget_evicts_from_the_receiver_that_uses_most():
    pipes, budget = [Pipe([]), Pipe([])], MemoryBudget(1_000_000)
    for pipe in pipes:
        pipe.engines[2].link.budget = budget
    small_receiver, large_receiver = (
        Receiver(pipe.engines[2].link, pipe.on_block_received, 1 << 30, Random(1)) for pipe in pipes
    )
    receive_data_segment(small_receiver, 1, 0, 1000)
    for session in range(3000):
        receive_data_segment(large_receiver, session, 0, 1000)
        assert budget.used_bytes == small_receiver.memory_bytes + large_receiver.memory_bytes <= 1_000_000
    receive_data_segment(small_receiver, 1, 1000, 10, ltp.END_OF_BLOCK)
    assert pipes[0].run(1).stored == [bytes(1010)]


def test_one_byte_segments_and_repeated_checkpoints_use_bounded_memory():
    engine = Pipe([]).engines[2]
    tracemalloc.start()
    for offset in range(20_000, 0, -2):
        receive_data_segment(engine.receiver, 1, offset, 1)
    for _ in range(2000):
        receive_data_segment(engine.receiver, 1, 20_000, 1, ltp.CHECKPOINT)
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used_bytes < 15e6 and len(engine.link.control_queue) < 2100


def test_end_of_block_below_received_data_cancels_the_session():
    engine = Pipe([]).engines[2]
    receive_data_segment(engine.receiver, 1, 0, 200)
    with pytest.raises(DecodeError, match="end mark"):
        receive_data_segment(engine.receiver, 1, 90, 10, ltp.END_OF_BLOCK)
    assert [segment.type for segment in engine.link.control_queue] == [ltp.CANCEL_FROM_RECEIVER]


@pytest.mark.parametrize(
    ("algorithm", "body"),
    [("rrcc", ("a", None)), ("q-routing", ((4, float("nan"), 1),)), ("smart", ("encounters", (0.0, ())))],
)
def test_invalid_algorithm_state_is_rejected(algorithm, body):
    with pytest.raises(DecodeError):
        validate_state(algorithm, body)


def test_only_the_smart_controllers_advertisement_detail_is_validated():
    validate_detail(SMART_DETAIL)
    validate_detail(("mine", object()))
    with pytest.raises(DecodeError):
        validate_detail((*SMART_DETAIL[:-1], (("key",),)))
