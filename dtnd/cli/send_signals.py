"""Stops `dtnd send` on a signal, and lets the node report which files it accepted."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from dtnd.daemon.client import Node
from dtnd.errors import UserError

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_RESPONSE_TIMEOUT_S = 5.0


class SignalHandler:
    """The first signal cancels the sends. A second signal, or a response timeout, cancels the task."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.signal_number = 0
        """The first signal received, or 0."""
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._is_interruptible = False
        # Handlers from `loop.add_signal_handler` would not run while a pipe read blocks the event loop.
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle_signal)

    def ignore_signals(self) -> None:
        """Ignore further signals, so that none truncates the output once the outcome is known."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Make a signal raise UserError in the block, which may wait for input indefinitely."""
        try:
            self._is_interruptible = True
            self._raise_if_signalled()
            yield
        finally:
            self._is_interruptible = False
            if self.signal_number and self.node:
                self.node.cancel_sends()

    def _raise_if_signalled(self) -> None:
        if self.signal_number and self._is_interruptible:
            self._is_interruptible = False
            raise UserError(f"interrupted by signal {self.signal_number}")

    def _handle_signal(self, number: int, _frame: object) -> None:
        self._loop.call_soon_threadsafe(self._stop_sending, bool(self.signal_number))
        self.signal_number = self.signal_number or number
        self._raise_if_signalled()

    def _stop_sending(self, is_repeated: bool) -> None:
        if self.node:
            self.node.cancel_sends()
        if self._task:
            timeout = _RESPONSE_TIMEOUT_S if self.node and not is_repeated else 0
            self._loop.call_later(timeout, self._task.cancel)
