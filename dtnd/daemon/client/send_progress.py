"""Tracks which payloads of one `send_batch` call the node has accepted."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from dtnd.errors import UserError

T = TypeVar("T")


class _PendingFrame(NamedTuple):
    response: asyncio.Future[dict[str, Any]]
    payload_count: int
    """The payloads that end in this frame: 0 for every chunk of a large payload but the last."""
    byte_count: int


class SendProgress:
    """The outcome so far of one send call.

    The payloads form three consecutive ranges: accepted, uncertain, and not accepted.
    """

    def __init__(self) -> None:
        self.source = ""
        """The source endpoint ID, with which each bundle id begins."""
        self.accepted: list[str] = []
        self.rejection_reason = ""
        """The first error in a response. The node rejects every later frame of the call."""
        self.local_error: Exception | None = None
        """The exception that ended the call in the client before every payload was written."""
        self.pending_frames: deque[_PendingFrame] = deque()
        self._pending_bytes = 0

    def iterate_payloads(self, payloads: Iterable[T]) -> Iterator[T]:
        """Yield `payloads`, and end normally if they raise, so that those already yielded are sent."""
        try:
            yield from payloads
        except Exception as error:
            self.local_error = error

    def add_frame(
        self, response: asyncio.Future[dict[str, Any]], payload_count: int, byte_count: int
    ) -> None:
        """Record a frame that has been written and awaits `response`."""
        self.pending_frames.append(_PendingFrame(response, payload_count, byte_count))
        self._pending_bytes += byte_count

    async def wait_for_responses(self, max_pending_bytes: int) -> None:
        """Return once at most `max_pending_bytes` await a response, or the node has rejected a payload."""
        self._collect_responses()
        while self.pending_frames and self._pending_bytes > max_pending_bytes:
            await self.pending_frames[0].response
            self._collect_responses()

    def _collect_responses(self) -> None:
        """Move the frames whose responses have arrived to `accepted`, in order, up to the first rejection."""
        while self.pending_frames:
            response, _, byte_count = self.pending_frames[0]
            if not response.done() or response.cancelled() or response.exception():
                return
            self.pending_frames.popleft()
            self._pending_bytes -= byte_count
            for creation_time, first, count in response.result()["runs"]:
                prefix = f"{self.source}-{creation_time}-"
                self.accepted += [f"{prefix}{sequence}" for sequence in range(first, first + count)]
            if reason := response.result()["error"]:
                self.rejection_reason = reason
                self.pending_frames.clear()

    def annotate_error(self, error: BaseException) -> None:
        """Set `accepted` and `uncertain_count` on `error`, and add a note for its traceback."""
        self._collect_responses()
        uncertain_count = sum(frame.payload_count for frame in self.pending_frames)
        # An exception that is a frozen dataclass rejects setattr, which add_note calls too.
        vars(error).update(accepted=self.accepted, uncertain_count=uncertain_count)
        if not isinstance(error, UserError) and (self.accepted or uncertain_count):
            with suppress(AttributeError):
                error.add_note(f"send_batch: {len(self.accepted)} accepted, {uncertain_count} uncertain")


def get_send_outcome(error: BaseException) -> tuple[list[str], int]:
    """Return the `accepted` and `uncertain_count` of `error`: `([], 0)` if it was raised before the send."""
    return vars(error).get("accepted", []), vars(error).get("uncertain_count", 0)
