"""The node's end of one application's connection. Responses are sent in the order of the requests."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from dtnd.application import protocol, requests
from dtnd.application.registration import Registration
from dtnd.application.sending import RESERVED_SERVICES, PendingSend, SendHandler, parse_endpoint
from dtnd.application.services import NodeServices
from dtnd.application.upload import choose_chunk_size
from dtnd.errors import DecodeError, UserError
from dtnd.link.peer import RadioReport

_MAX_QUEUED_REQUESTS = 4096


class ApplicationConnection(protocol.FrameProtocol):
    """Queues and serves one client's requests, and holds its registrations."""

    def __init__(
        self, get_services: Callable[[], NodeServices], connections: set["ApplicationConnection"]
    ) -> None:
        """The connection is in `connections` while it is open.

        `get_services` is called once it is established, because the node may have restarted by then.
        """
        super().__init__(protocol.LARGE_PAYLOAD_BYTES)
        self._get_services, self._connections = get_services, connections
        self._announced_capacity: int | None = None
        self._queue: deque[PendingSend | requests.Command] = deque()
        self._queued_bytes = 0
        self._registrations: dict[int, Registration] = {}
        self._is_writable = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._attach_services(self._get_services())
        self._sender = SendHandler(self._node, self.write_frame, self.close_with_error)
        self._connections.add(self)

    def _attach_services(self, node: NodeServices) -> None:
        """Use `node` from now on, and send a `hello` frame if its buffer capacity is new to the client."""
        self._node, number = node, node.agent.number
        if (capacity := node.agent.buffer.capacity) != self._announced_capacity:
            self._announced_capacity = capacity
            # A frame that fits an earlier, larger buffer may be in transit.
            self._max_data_bytes = max(self._max_data_bytes, min(capacity, protocol.MAX_PAYLOAD_BYTES))
            hello = {"op": "hello", "version": protocol.VERSION, "node": number}
            self.write_frame(hello | {"name": node.network.names[number], "capacity": capacity})

    def connection_lost(self, exc: Exception | None) -> None:
        """Requeue the unacknowledged bundles for the next receiver, and discard the pending requests."""
        self._connections.discard(self)
        for registration in self._registrations.values():
            registration.close()
        self._sender.abort_upload()
        self._node.scheduler.schedule_poll()

    def on_node_restarted(self, node: NodeServices, loss_cause: str) -> None:
        """Continue with `node`. `loss_cause` is empty unless uncommitted changes were lost in the restart."""
        self._attach_services(node)
        for registration in self._registrations.values():
            registration.on_node_restarted(node)
        self._sender.on_node_restarted(node, loss_cause)
        if loss_cause and any(isinstance(request, PendingSend) and request.runs for request in self._queue):
            self.close_with_error(loss_cause)
        self.transport.resume_reading()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._node.scheduler.schedule_poll()

    def close_with_error(self, cause: str) -> None:
        self.write_frame({"op": "refused", "error": cause})
        self.transport.close()

    def on_invalid_frame(self, error: DecodeError) -> None:
        self.close_with_error(str(error))

    def on_frame_received(self, fields: dict[str, Any], data: memoryview) -> None:
        """Queue a send or a command, and apply any other request at once.

        Pause reading if the queue is full.
        """
        request, node = requests.parse_request(fields), self._node
        if isinstance(request, requests.Receive):
            self._register_service(request)
        elif isinstance(request, requests.Acknowledge):
            if request.service not in self._registrations:
                raise DecodeError(
                    f"acknowledged service {request.service}, which this client does not receive"
                )
            self._registrations[request.service].acknowledge_bundles(request.count, node.clock.get_time())
        elif isinstance(request, requests.Radio):
            if request.neighbour not in node.peers:
                raise DecodeError(f"ipn:{request.neighbour} is not a neighbour of this node")
            report = RadioReport(request.snr_db, request.csi, node.clock.get_time())
            node.peers[request.neighbour].radio_report = report
        elif isinstance(request, requests.Send):
            self._queue.append(pending := PendingSend(request, data))
            self._queued_bytes += pending.memory_bytes
        elif request.op == "cancel":
            for queued in self._queue:
                if isinstance(queued, PendingSend):
                    queued.request.timeout = 0.0
        else:
            self._queue.append(request)
        if len(self._queue) > 1 and (
            self._queued_bytes > protocol.MAX_QUEUED_BYTES or len(self._queue) > _MAX_QUEUED_REQUESTS
        ):
            self.transport.pause_reading()
        node.scheduler.schedule_poll()

    def _register_service(self, request: requests.Receive) -> None:
        """Register for the request's service if needed, and set how many more bundles to deliver."""
        if (service := request.service) in RESERVED_SERVICES:
            raise DecodeError(f"service {service} is reserved for {RESERVED_SERVICES[service]}; use another")
        if service not in self._registrations:
            self._registrations[service] = Registration(self._node, service, self.write_frame)
        self._registrations[service].requested_count = math.inf if request.count is None else request.count

    def process_requests(self, now: float) -> None:
        """Handle the queued requests until one has to wait, then deliver bundles while the socket allows."""
        while self._queue and self._is_writable:
            request = self._queue[0]
            if isinstance(request, PendingSend):
                if not self._sender.process_send(request, now):
                    break
                self._queued_bytes -= request.memory_bytes
            else:
                self._run_command(request)
            self._queue.popleft()
            if not self._queue:
                self.transport.resume_reading()
        for registration in self._registrations.values():
            registration.deliver_bundles(lambda: self._is_writable and not self.transport.is_closing())

    def _run_command(self, request: requests.Command) -> None:
        """Execute an administrative command and write its response."""
        node = self._node
        if request.op == "sync":
            node.store.committer.add_sync_callback(
                partial(self.write_frame, {"op": "answer"}), self.close_with_error
            )
        elif request.op == "abandon":
            self._sender.abort_upload()
        elif request.op == "status":
            self.write_frame({"op": "status", "status": node.get_status()})
        else:
            try:
                eid = request.destination
                number = parse_endpoint(node.network, eid).node if eid else request.node
            except UserError as error:
                self.write_frame({"op": "status", "error": str(error)})
                return
            is_round_trip = request.op == "round-trip"
            result = (
                node.compute_round_trip(number) if is_round_trip else choose_chunk_size(node.network, number)
            )
            self.write_frame({"op": "status", "status": result})
