"""The client end of the application socket: matches responses to requests and queues delivered bundles."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import add
from pathlib import Path
from typing import Any

from dtnd.application import protocol
from dtnd.daemon.client.received import Received, ReceiveQueue, write_files
from dtnd.errors import DecodeError, UserError
from dtnd.wire import BytesLike

Response = asyncio.Future[dict[str, Any]]
"""Resolves to the fields of a frame from the node."""


class Disconnected(UserError, ConnectionError):
    """The node is not running, or has closed the connection."""

    accepted: Sequence[str] = ()
    uncertain_count = 0


class Connection(protocol.FrameProtocol):
    """Handles the frames from the node whose state directory is `state_directory`."""

    def __init__(self, state_directory: Path) -> None:
        super().__init__(protocol.MAX_PAYLOAD_BYTES + (16 << 20))
        self.number, self.name, self.capacity = 0, "", 0
        """The node's ipn number, its name, and its buffer size in bytes, which limits a payload."""
        self.on_waiting: Callable[[str], None] = lambda reason: None
        """Called every second while the node makes a sender wait."""
        self.on_progress: Callable[[str, int, int], None] = lambda stage, done_bytes, total_bytes: None
        """Called for a fragmented bundle, with stage "arriving" at the node, then "receiving" from it."""
        self.error: UserError | OSError | None = None
        """Why the connection is unusable. Every later call raises it."""
        self.queues: dict[int, ReceiveQueue] = {}
        """By service number."""
        self.hello: Response = asyncio.get_running_loop().create_future()
        self._state_directory = state_directory
        self._pending_responses: dict[str, deque[Response]] = {"answer": deque(), "status": deque()}
        """By the `op` of the response. The responses with one `op` arrive in the order of their requests."""
        self._is_draining = False
        self._writable = asyncio.Event()
        self._writable.set()

    def _write_request(self, response_op: str, fields: dict[str, Any], data: BytesLike = b"") -> Response:
        """Write a frame, and return the future of its response, which has the `op` `response_op`."""
        if self.error:
            raise self.error
        self.write_frame(fields, data)
        self._pending_responses[response_op].append(response := asyncio.get_running_loop().create_future())
        return response

    def write_acknowledgements(self) -> None:
        """Acknowledge to the node the bundles that the application has processed."""
        for service, queue in self.queues.items():
            if queue.processed_count:
                self.write_frame({"op": "acknowledge", "service": service, "count": queue.processed_count})
                queue.processed_count = 0

    def on_frame_received(self, fields: dict[str, Any], data: memoryview) -> None:
        op = fields["op"]
        if op in self._pending_responses:
            if not (response := self._pending_responses[op].popleft()).done():
                response.set_result(fields)
        elif op == "bundles":
            queue, starts = self.queues[fields["service"]], fields["starts"]
            slices = map(slice, starts, map(add, starts, fields["sizes"]))
            # Creating a view for a payload costs as much as copying a few kilobytes twice.
            if len(data) > 4096 * len(starts):
                payloads = map(bytes, map(data.__getitem__, slices))
            else:
                payloads = map(data.tobytes().__getitem__, slices)
            for source, creation_time, sequences in fields["runs"]:
                rows = zip(repeat(source), repeat(creation_time), sequences, payloads)
                queue.bundles.extend(map(tuple.__new__, repeat(Received), rows))
            queue.changed.set()
        elif op in ("begin", "piece", "void"):
            self._handle_chunk_frame(self.queues[fields["service"]], fields, data)
        elif op == "arriving":
            self.on_progress(op, fields["done"], fields["size"])
        elif op == "waiting":
            self.on_waiting(fields["reason"])
        elif op == "hello":
            self.capacity = fields["capacity"]
            if not self.hello.done():
                self.hello.set_result(fields)
        else:
            self.error = UserError(fields["error"])

    def _handle_chunk_frame(self, queue: ReceiveQueue, fields: dict[str, Any], data: memoryview) -> None:
        """Apply a chunked payload's frame to `queue`. Close the connection on a file write error."""
        try:
            if fields["op"] == "begin":
                queue.begin_payload(fields["stamp"], fields["size"])
            elif fields["op"] == "piece":
                queue.add_chunk(data)
                self.on_progress("receiving", queue.received_bytes, queue.total_bytes)
            else:
                queue.discard_payload()
        except OSError as error:
            error.filename, self.error = error.filename or str(queue.directory), error
            self.write_acknowledgements()
            self.transport.close()

    def on_invalid_frame(self, error: DecodeError) -> None:
        self.error = UserError(f"{self._state_directory}: the node sent an invalid frame: {error}")
        super().on_invalid_frame(error)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _should_dispatch(self) -> bool:
        return not (self.error if self._is_draining else self.transport.is_closing())

    def _drain_socket(self) -> None:
        """Dispatch the frames that the node wrote before it closed the connection.

        asyncio stops reading when a write fails, but the unread frames may hold responses, or the `refused`
        frame with the cause.
        """
        self._is_draining = True
        descriptor = self.transport.get_extra_info("socket").fileno()
        # Neither ECONNRESET after the last frame nor a callback's exception may leave requests pending.
        with suppress(Exception):
            self.buffer_updated(0)
            while byte_count := os.readv(descriptor, [self.get_buffer(-1)]):
                self.buffer_updated(byte_count)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, ConnectionError) and not self.error:
            self._drain_socket()
        self.error = self.error or Disconnected(f"{self._state_directory}: the node stopped; see its log")
        self._writable.set()
        for response in chain([self.hello], *self._pending_responses.values()):
            if not response.done():
                response.set_exception(self.error)
                response.exception()  # Mark it as retrieved, or asyncio logs it once per pending request.
        for queue in self.queues.values():
            queue.changed.set()


class BundleIterator(AsyncIterator[Any]):
    """Registers for `service` and yields up to `count` of its bundles, or without limit if that is None.

    It yields lists if `is_batched`, of file paths if `directory` is given too. Each step acknowledges the
    bundles of the previous one.
    """

    def __init__(
        self,
        connection: Connection,
        service: int,
        count: int | None,
        is_batched: bool,
        directory: Path | None = None,
    ) -> None:
        self._connection, self._is_batched = connection, is_batched
        self._remaining_count = float("inf") if count is None else count
        self._queue = connection.queues.setdefault(service, ReceiveQueue(directory))
        if self._queue.directory != directory:
            raise UserError(
                f"service {service} is already received into {self._queue.directory or 'memory'}; "
                "use a new connection"
            )
        missing_count = None if count is None else max(0, count - len(self._queue.bundles))
        connection.write_frame({"op": "receive", "service": service, "count": missing_count})

    async def __anext__(self) -> Any:
        connection, queue = self._connection, self._queue
        if queue.yielded_count and not queue.processed_count:
            asyncio.get_running_loop().call_soon(connection.write_acknowledgements)
        queue.processed_count, queue.yielded_count = queue.processed_count + queue.yielded_count, 0
        if self._remaining_count <= 0:
            raise StopAsyncIteration
        while not queue.bundles or connection.error:
            if connection.error:
                raise connection.error
            queue.changed.clear()
            await queue.changed.wait()
        if not self._is_batched:
            self._remaining_count -= 1
            queue.yielded_count += 1
            return queue.bundles.popleft()
        batch = [queue.bundles.popleft() for _ in range(int(min(self._remaining_count, len(queue.bundles))))]
        self._remaining_count -= len(batch)
        try:
            items = write_files(queue.directory, batch) if queue.directory else batch
        except OSError as error:
            # Acknowledgements count from the oldest bundle, so none may follow an unwritten one.
            connection.error = error
            raise
        queue.yielded_count += len(batch)
        return items
