"""The retransmission policy: timeout, backoff and attempt limit. Times are scenario seconds.

It does not depend on the unit of retransmission, which is a segment in the LTP engine and a block in the
simulator. The owner of a timer schedules its `deadline` and calls `on_timeout` when that passes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dtnd.scenario.plan import Timeline, Window

MAX_ATTEMPTS = 8
"""Consecutive transmissions without a response, after which the transfer fails."""
_RESPONSE_BYTES = 3000
"""The size assumed for a response when its transmission time is estimated."""
_BACKOFF_FACTOR = 1.5
"""Multiplies the processing margin after each timeout. The propagation delay is known, and is not scaled."""


def compute_response_deadline(
    send_time: float, window: Window, inbound: Timeline | None, margin: float
) -> float:
    """Return when the response to a segment sent at `send_time` in `window` is overdue.

    The timer is suspended while the return link is down (RFC 5326, sections 6.5 and 6.6), so the result is
    infinite if `inbound` has no further contact. `inbound` is None if contacts are opportunistic. `margin`
    allows for the receiver's disk and scheduling.
    """
    ready_time = send_time + window.delay + margin
    if inbound is None:
        return ready_time + window.delay
    return_window = inbound.get_next_window(ready_time)
    if return_window is None:
        # The last return contact may end within the margin.
        return_window = inbound.get_window_at(send_time + window.delay)
        return ready_time + return_window.delay if return_window else math.inf
    if return_window.start > ready_time:
        ready_time = return_window.start + margin
    return ready_time + return_window.delay + 8 * _RESPONSE_BYTES / return_window.rate


@dataclass(slots=True)
class RetransmissionTimer:
    """The deadline and the attempt count of one transmission that awaits a response."""

    is_resumable: bool = False
    """Whether the transfer is worth continuing in a later contact, instead of being routed again."""
    timeout_count: int = 0
    """Consecutive timeouts."""
    deadline: float = math.inf
    """Infinite while the timer is stopped, and while the plan has no return contact."""
    _transmission: tuple[float, Window, float] | None = None
    """The send time, the outbound contact and the margin, while the timer runs."""

    @property
    def is_exhausted(self) -> bool:
        return self.timeout_count >= MAX_ATTEMPTS

    def start(
        self, now: float, window: Window, inbound: Timeline | None, margin: float, extra_margin: float = 0.0
    ) -> None:
        """Set `deadline` for data whose last byte leaves at `now`, in the outbound contact `window`.

        `inbound` is the plan of the return link, or None if contacts are opportunistic. `margin` is the
        receiver's processing time, which is backed off. `extra_margin` is added without backoff.
        """
        margin = margin * _BACKOFF_FACTOR**self.timeout_count + extra_margin
        self._transmission = now, window, margin
        self.deadline = compute_response_deadline(now, window, inbound, margin)

    def stop(self) -> None:
        self.deadline, self._transmission = math.inf, None

    def on_timeout(self) -> None:
        """Stop the timer and count one failed attempt."""
        self.stop()
        self.timeout_count += 1

    def on_partial_response(self) -> None:
        """Reset the backoff and make the transfer resumable, because the receiver holds part of the data."""
        self.timeout_count, self.is_resumable = 0, True

    def should_retransmit(self, is_link_up: bool, should_keep_waiting: Callable[[], bool]) -> bool:
        """Return whether to queue the remaining data, or else to fail the transfer.

        `should_keep_waiting` is called only for a resumable transfer whose link is down.
        """
        return not self.is_exhausted and (is_link_up or (self.is_resumable and should_keep_waiting()))

    def apply_plan_update(self, inbound: Timeline, now: float) -> bool:
        """Recompute a running timer's deadline from the new return link plan. Return whether it changed."""
        if self._transmission is None:
            return False
        send_time, window, margin = self._transmission
        if compute_response_deadline(send_time, window, inbound, margin) == self.deadline:
            return False
        # The new plan takes effect at `now`: a queued response cannot have used one of its earlier contacts.
        send_time = max(send_time, now - window.delay)
        self._transmission = send_time, window, margin
        self.deadline = compute_response_deadline(send_time, window, inbound, margin)
        return True
