"""The Python client of a node's application socket."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Unpack, cast

from dtnd.application import protocol
from dtnd.daemon.client.connection import BundleIterator, Connection, Disconnected as Disconnected
from dtnd.daemon.client.payloads import StreamedPayload, group_payloads
from dtnd.daemon.client.received import Received
from dtnd.daemon.client.send_progress import SendProgress, get_send_outcome
from dtnd.daemon.client.send_request import SendOptions as SendOptions, build_send_request, parse_service
from dtnd.errors import UserError
from dtnd.storage.state_directory import open_socket_path, translate_connection_errors
from dtnd.wire import BytesLike

_DEFAULT_LIFETIME_S = 604_800.0
_MAX_COALESCED_BYTES = 1 << 18
"""Payloads up to this size share a frame with those that other tasks send in the same loop iteration."""


class Refused(UserError):
    """The node did not accept every bundle. `accepted` has the ids of the first ones, which it stores."""

    uncertain_count = 0

    def __init__(self, reason: str, accepted: list[str]) -> None:
        super().__init__(reason)
        self.accepted = accepted


class _UnsendableError(UserError):
    """The client detected that a payload, or the rest of it, cannot be sent. The caller sees `Refused`."""


class _CoalescedSends(NamedTuple):
    """Concurrent `send` calls with equal `arguments`, which `task` sends as one batch once it starts."""

    arguments: tuple[str, float | str, SendOptions]
    payloads: list[bytes]
    task: asyncio.Task[list[str]]


class Node(Connection):
    """The client API of a node. Any number of tasks may send at once, and their bundles share commits."""

    def __init__(self, state_directory: Path) -> None:
        super().__init__(state_directory)
        self._send_lock = asyncio.Lock()
        self._coalesced: _CoalescedSends | None = None
        self._cancellation_count = 0

    async def send(
        self,
        eid: str,
        data: BytesLike | StreamedPayload,
        lifetime: float | str = _DEFAULT_LIFETIME_S,
        **options: Unpack[SendOptions],
    ) -> str:
        """Send `data` to `eid`, and return the bundle's id once it is on the node's disk.

        `lifetime` is in scenario seconds, or text such as "1h". Raise `Refused` if the node rejects it.
        """
        if type(data) is not bytes or len(data) > min(_MAX_COALESCED_BYTES, self.capacity):
            self._coalesced = None
            # Use a task, as coalesced sends do, so that sends keep their order.
            return (await asyncio.create_task(self.send_batch(eid, [data], lifetime, **options)))[0]
        if self._coalesced is None or self._coalesced.arguments != (eid, lifetime, options):
            payloads: list[bytes] = []
            task = asyncio.create_task(self._send_coalesced(eid, payloads, lifetime, options))
            self._coalesced = _CoalescedSends((eid, lifetime, options), payloads, task)
        index = len(self._coalesced.payloads)
        self._coalesced.payloads.append(data)
        try:
            return (await asyncio.shield(self._coalesced.task))[index]
        except (UserError, OSError) as error:
            accepted, uncertain_count = get_send_outcome(error)
            if index < len(accepted):
                return accepted[index]
            call_error = Refused(str(error), []) if isinstance(error, Refused) else copy(error)
            is_uncertain = index < len(accepted) + uncertain_count
            vars(call_error).update(accepted=[], uncertain_count=int(is_uncertain))
            raise call_error from None

    async def _send_coalesced(
        self, eid: str, payloads: list[bytes], lifetime: float | str, options: SendOptions
    ) -> list[str]:
        """Close the coalesced batch `payloads` to further calls, and send it."""
        if self._coalesced and self._coalesced.payloads is payloads:
            self._coalesced = None
        return await self.send_batch(eid, payloads, lifetime, **options)

    async def send_file(
        self,
        eid: str,
        path: str | os.PathLike[str],
        lifetime: float | str = _DEFAULT_LIFETIME_S,
        **options: Unpack[SendOptions],
    ) -> str:
        """Like `send`, for a regular file of any size. A large file is streamed rather than loaded."""
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            payload = StreamedPayload(size, file.read) if size > protocol.LARGE_PAYLOAD_BYTES else file.read()
            return await self.send(eid, payload, lifetime, **options)

    async def send_batch(
        self,
        eid: str,
        payloads: Iterable[BytesLike | StreamedPayload],
        lifetime: float | str = _DEFAULT_LIFETIME_S,
        **options: Unpack[SendOptions],
    ) -> list[str]:
        """Send one bundle per payload and return the ids. `payloads` is consumed as the node accepts them.

        Any exception, including one from `payloads` or a cancellation, has two attributes: `accepted`, the
        ids of the first payloads, and `uncertain_count`, the number of further ones that got no response.
        """
        progress = SendProgress()
        try:
            request = build_send_request(self.number, self.name, eid, lifetime, options)
            progress.source = request["source"]
            try:
                await self._write_frames(payloads, request, progress)
            except Exception as error:
                progress.local_error = progress.local_error or error
            await progress.wait_for_responses(0)
            if progress.local_error and not isinstance(progress.local_error, _UnsendableError):
                raise progress.local_error
            if reason := progress.rejection_reason or progress.local_error:
                raise Refused(str(reason), progress.accepted)
        except BaseException as error:
            # All calls on the connection share its error, so copy it to attach this call's outcome.
            call_error = copy(error) if error is self.error else error
            progress.annotate_error(call_error)
            if call_error is error:
                raise
            raise call_error from progress.local_error
        return progress.accepted

    def cancel_sends(self) -> None:
        """Make the send calls in progress stop waiting for buffer space, and read no further payloads.

        Each returns if the node accepted all of its payloads, and otherwise raises `Refused`.
        """
        self._cancellation_count += 1
        self.write_frame({"op": "cancel"})

    async def _write_frames(
        self, payloads: Iterable[BytesLike | StreamedPayload], request: dict[str, Any], progress: SendProgress
    ) -> None:
        """Write `payloads` as frames under flow control, until the last, a rejection or a cancellation."""
        cancellation_count, is_upload_incomplete = self._cancellation_count, False
        async with (
            self._send_lock,
            aclosing(self._generate_frames(progress.iterate_payloads(payloads), request)) as frames,
        ):
            try:
                async for fields, data in frames:
                    if progress.pending_frames:
                        # `payloads` may have blocked the loop, so check for a rejection or a disconnection.
                        # The first iteration polls the socket; its callbacks run before the second resumes.
                        await asyncio.sleep(0)
                        await asyncio.sleep(0)
                    # Within this limit the node keeps reading, so it sees a `cancel` frame.
                    byte_count = len(data) + 64 * (len(fields["sizes"]) + 1)
                    await progress.wait_for_responses(protocol.MAX_QUEUED_BYTES - byte_count)
                    await self._writable.wait()
                    if progress.rejection_reason:
                        return
                    if cancellation_count != self._cancellation_count:
                        raise _UnsendableError("the send was cancelled")
                    response = self._write_request("answer", request | fields, data)
                    request["follows"] = True
                    offset, total_size = fields.get("piece", (0, 0))
                    is_upload_incomplete = offset + len(data) < total_size
                    progress.add_frame(
                        response, 0 if is_upload_incomplete else len(fields["sizes"]), byte_count
                    )
            finally:
                if is_upload_incomplete:
                    self.write_frame({"op": "abandon"})

    async def _generate_frames(
        self, payloads: Iterable[BytesLike | StreamedPayload], request: dict[str, Any]
    ) -> AsyncGenerator[tuple[dict[str, Any], BytesLike], None]:
        """Yield the extra fields and the data of each `send` frame. A large payload is split into chunks."""
        for item in group_payloads(payloads):
            if not isinstance(item, StreamedPayload):
                group, sizes = item
                if protocol.check_payload_size(max(sizes), self.capacity):
                    index = next(
                        i for i, size in enumerate(sizes) if protocol.check_payload_size(size, self.capacity)
                    )
                    if index:
                        yield {"sizes": sizes[:index]}, b"".join(group[:index])
                    self._check_size(sizes[index], is_single_frame=True)
                yield {"sizes": sizes}, group[0] if len(group) == 1 else b"".join(group)
                continue
            chunk_bytes = (
                await self._query_node("piece-size", request["destination"]) if request["fragment"] else 0
            )
            self._check_size(item.size, is_single_frame=not chunk_bytes)
            for offset in range(0, item.size, chunk_bytes or item.size):
                size = min(chunk_bytes or item.size, item.size - offset)
                if len(data := item.read(size)) != size:
                    raise _UnsendableError(
                        f"the payload became shorter than its {item.size} bytes while it was read"
                    )
                yield {"sizes": [size]} | ({"piece": (offset, item.size)} if chunk_bytes else {}), data

    def _check_size(self, size: int, is_single_frame: bool) -> None:
        """Raise if the node cannot accept a payload of `size` bytes, in one frame if `is_single_frame`."""
        if reason := protocol.check_payload_size(size, self.capacity, is_single_frame):
            raise _UnsendableError(reason)

    def receive(self, service: int | str, count: int | None = None) -> AsyncIterator[Received]:
        """Return an iterator over the bundles of `service`, which ends after `count` if that is given.

        A bundle is acknowledged, and deleted by the node, when the next is requested, on `acknowledge`, or
        when the `connect` block ends without an exception. Otherwise the node delivers it again.
        """
        return BundleIterator(self, parse_service(service), count, is_batched=False)

    def receive_batches(self, service: int | str, count: int | None = None) -> AsyncIterator[list[Received]]:
        """Like `receive`, but each step yields a list of all the bundles that have arrived."""
        return BundleIterator(self, parse_service(service), count, is_batched=True)

    def receive_files(
        self, service: int | str, folder: str | os.PathLike[str], count: int | None = None
    ) -> AsyncIterator[list[str]]:
        """Like `receive_batches`, but stream payloads to synced files in `folder` and yield their paths."""
        return BundleIterator(self, parse_service(service), count, is_batched=True, directory=Path(folder))

    async def acknowledge(self) -> None:
        """Acknowledge every bundle yielded so far, and return once the node has deleted them from disk."""
        for queue in self.queues.values():
            queue.processed_count, queue.yielded_count = queue.processed_count + queue.yielded_count, 0
        self.write_acknowledgements()
        await self._write_request("answer", {"op": "sync"})

    async def status(self) -> dict[str, Any]:
        """Return the node's status, as `dtnd status --json` prints it."""
        return dict((await self._write_request("status", {"op": "status"}))["status"])

    async def report_radio(self, neighbour: int, snr_db: float, csi: float) -> None:
        """Report the channel to `neighbour`: its signal-to-noise ratio, and its quality `csi` from 0 to 1."""
        self.write_frame({"op": "radio", "neighbour": neighbour, "snr_db": float(snr_db), "csi": float(csi)})
        await self.round_trip(self.number)

    async def round_trip(self, node: int | str) -> float | None:
        """Return the planned round-trip time to `node` in real seconds, or None if there is no route."""
        return cast(float | None, await self._query_node("round-trip", node))

    async def _query_node(self, op: str, node: int | str) -> Any:
        """Send the query `op` about `node`, a node number or an endpoint ID, and return the result."""
        response = await self._write_request(
            "status", {"op": op, "destination" if isinstance(node, str) else "node": node}
        )
        if "error" in response:
            raise _UnsendableError(response["error"])
        return response["status"]


@asynccontextmanager
async def connect(state: str | os.PathLike[str]) -> AsyncIterator[Node]:
    """Connect to the node whose state directory is `state`. Raise `Disconnected` if it is not running."""
    state_directory = Path(state)
    with (
        translate_connection_errors(state_directory, Disconnected),
        open_socket_path(state_directory) as path,
    ):
        _, node = await asyncio.get_running_loop().create_unix_connection(lambda: Node(state_directory), path)
    try:
        hello = await node.hello
        if hello["version"] != protocol.VERSION:
            raise UserError(f"{state_directory}: the node runs another version of dtnd; restart it")
        node.number, node.name = hello["node"], hello["name"]
        yield node
        if node.queues:
            await node.acknowledge()
    finally:
        node.write_acknowledgements()
        node.transport.close()
        node.error = node.error or Disconnected(f"{state_directory}: the `connect` block has ended")
        for queue in node.queues.values():
            queue.clear()
