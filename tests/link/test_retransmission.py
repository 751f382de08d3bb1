"""The retransmission policy that the LTP engine and the simulator share."""

import math

import pytest

from dtnd.link.retransmission import RetransmissionTimer
from dtnd.scenario.plan import Window

CONTACT = Window(0, math.inf, 1e6, 2.0)


def test_only_the_margin_backs_off_until_the_attempt_limit():
    timer, deadlines = RetransmissionTimer(), []
    while timer.should_retransmit(True, lambda: True):
        timer.start(0, CONTACT, None, margin=1.0, extra_margin=0.5)
        deadlines.append(timer.deadline)
        timer.on_timeout()
    assert deadlines == pytest.approx([4.5 + 1.5**attempt for attempt in range(8)])
    assert timer.is_exhausted and timer.deadline == math.inf


def test_partial_response_resets_the_backoff_and_lets_the_transfer_outlast_its_contact():
    timer = RetransmissionTimer()
    timer.on_timeout()
    assert not timer.should_retransmit(False, lambda: True)
    timer.on_partial_response()
    assert timer.timeout_count == 0
    assert timer.should_retransmit(False, lambda: True)
    assert not timer.should_retransmit(False, lambda: False)
