"""Validates an application's `send` requests, and creates their bundles as buffer capacity allows."""

import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

from dtnd.agent.bundle import NOTES_SERVICE, TRAFFIC_SERVICE, Flow
from dtnd.application import protocol, requests
from dtnd.application.services import NodeServices
from dtnd.application.upload import Upload
from dtnd.errors import DecodeError, UserError
from dtnd.processing.node_directory import UNKNOWN_NODE, resolve_endpoint
from dtnd.processing.transmission import BundleOptions
from dtnd.scenario.network import Network
from dtnd.scenario.units import format_bytes
from dtnd.wire import bundle as bp, eid
from dtnd.wire.ids import SEQUENCE_MASK
from dtnd.wire.reports import REQUEST_FLAGS

RESERVED_SERVICES = {
    eid.ECHO_SERVICE: "pings",
    TRAFFIC_SERVICE: "the scenario's traffic",
    NOTES_SERVICE: "block trailers",
}
_WAITING_FRAME_INTERVAL_S = 1.0

_parse_eid = lru_cache(maxsize=256)(eid.parse_eid)


def parse_endpoint(network: Network, text: str) -> eid.Ipn:
    """Return the node and service numbers of endpoint ID `text`. Raise UserError if it cannot be used."""
    parsed = _parse_eid(text)
    endpoint = resolve_endpoint(
        parsed, lambda name: network.nodes[name].id if name in network.nodes else UNKNOWN_NODE
    )
    if endpoint.node not in network.names:
        known = ", ".join(f"{number} ({name})" for number, name in list(network.names.items())[:20])
        node = str(parsed).rpartition(".")[0] if isinstance(parsed, eid.Ipn) else f"'{parsed.split('/')[2]}'"
        raise UserError(f"the scenario has no node {node}; it has {known}")
    if (service := endpoint.service) in (TRAFFIC_SERVICE, NOTES_SERVICE):
        raise UserError(f"service {service} is reserved for {RESERVED_SERVICES[service]}; use another")
    return endpoint


class PendingSend:
    """A `send` request and its progress."""

    def __init__(self, request: requests.Send, data: memoryview) -> None:
        """`data` holds the payloads. Raise DecodeError if it does not match `request`."""
        self.request, self.data, self.offsets = request, data, [0, *accumulate(request.sizes)]
        if self.offsets[-1] != len(data):
            raise DecodeError(
                f"sizes sum to {self.offsets[-1]}, expected the frame's data length {len(data)}"
            )
        if request.piece and not (len(request.sizes) == 1 and request.fragment and len(data)):
            raise DecodeError("'piece' requires exactly one non-empty payload, and 'fragment' to be true")
        self.memory_bytes = len(data) + 64 * len(self.offsets)
        self.received_at = time.monotonic()
        self.reported_wait_s = 0.0
        self.accepted_count = 0
        self.runs: list[tuple[int, int, int]] = []
        """The bundles created so far: creation time, first sequence number and count."""


class SendHandler:
    """Handles the `send` requests of one connection, in order."""

    def __init__(
        self,
        node: NodeServices,
        write_frame: Callable[[dict[str, Any]], None],
        close_with_error: Callable[[str], None],
    ) -> None:
        self._node, self._write_frame, self._close_with_error = node, write_frame, close_with_error
        self._last_error = ""
        self._upload: Upload | None = None

    def on_node_restarted(self, node: NodeServices, loss_cause: str) -> None:
        """Continue with `node`, which has dropped any unfinished upload."""
        self._node = node
        if self._upload:
            self._upload, self._last_error = (
                None,
                loss_cause or "the node was reloaded during the send; send it again",
            )

    def abort_upload(self) -> None:
        if self._upload:
            self._upload.abort_transmission(self._node.clock.get_time())
            self._upload = None

    def process_send(self, pending: PendingSend, now: float) -> bool:
        """Create the request's remaining bundles and respond. Return False if it must wait for capacity."""
        request, node, error = pending.request, self._node, ""
        if not (request.piece and request.piece[0]):
            self.abort_upload()
        try:
            flow, options = self._validate_request(request)
            if node.store.is_backlogged:
                return False
            (self._add_chunk if request.piece else self._create_bundles)(pending, flow, options, now)
        except UserError as validation_error:
            error = str(validation_error)
        if not error and pending.accepted_count < len(request.sizes):
            buffer, wait_s = node.agent.buffer, time.monotonic() - pending.received_at
            error = (
                f"the buffer is full ({format_bytes(buffer.used_bytes)} of {format_bytes(buffer.capacity)})"
            )
            if (request.piece or (0, request.sizes[pending.accepted_count]))[1] <= buffer.free_bytes:
                error += (
                    f" for {request.destination}; the rest is reserved for other endpoints and priorities"
                )
            if request.timeout is None or wait_s < request.timeout:
                if wait_s >= pending.reported_wait_s + _WAITING_FRAME_INTERVAL_S:
                    pending.reported_wait_s = wait_s
                    self._write_frame({"op": "waiting", "reason": error})
                remaining_s = (request.timeout or math.inf) - wait_s
                node.scheduler.schedule_poll_within(min(_WAITING_FRAME_INTERVAL_S, remaining_s))
                return False
        if not (request.piece and request.follows and self._last_error):
            node.agent.accounting.counters.refused += len(request.sizes) - pending.accepted_count
        self._last_error = error
        if error:
            self.abort_upload()
        if pending.runs or not node.store.committer.failure:
            response = {"op": "answer", "runs": pending.runs, "error": error}
            node.store.committer.add_commit_callback(
                partial(self._write_frame, response), self._close_with_error
            )
        else:
            self._close_with_error(error)
        return True

    def _validate_request(self, request: requests.Send) -> tuple[Flow, BundleOptions]:
        """Return the flow and options of the request's bundles. Raise UserError if it must be refused."""
        network, agent = self._node.network, self._node.agent
        if request.follows and self._last_error:
            raise UserError(self._last_error)
        destination, source = (
            parse_endpoint(network, request.destination),
            parse_endpoint(network, request.source),
        )
        if source.node != agent.number:
            raise UserError(f"the source {request.source} is not an endpoint of this node")
        size = request.piece[1] if request.piece else max(request.sizes)
        if cause := protocol.check_payload_size(size, agent.buffer.capacity, not request.piece):
            raise UserError(cause)
        config = network.get_node_config(destination.node)
        if size > config.buffer and config.implementation == "dtnd":
            raise UserError(
                f"{size} bytes are more than the destination's buffer of {config.buffer}; "
                "raise 'buffer' in the scenario"
            )
        if cause := self._node.store.check_capacity(sum(request.sizes) + 100 * len(request.sizes)):
            raise UserError(cause)
        flags = bp.MUST_NOT_FRAGMENT * (not request.fragment)
        report_to: eid.Eid = eid.NONE
        if request.report:
            flags |= sum({REQUEST_FLAGS[event] for event in request.report}) | bp.REPORT_TIME
            parse_endpoint(network, text := request.report_to or f"ipn:{source.node}.0")
            report_to = _parse_eid(text)
        endpoints = _parse_eid(request.destination), _parse_eid(request.source), report_to
        flow = Flow(source.node, *destination, request.lifetime, request.priority, source.service)
        return flow, BundleOptions(*endpoints, flags, request.hop_limit)

    def _create_bundles(self, pending: PendingSend, flow: Flow, options: BundleOptions, now: float) -> None:
        """Create bundles from the request's remaining payloads, up to the first that is not admitted."""
        sizes, node = pending.request.sizes, self._node
        # A retry against a full buffer begins with one bundle, so its cost is independent of frame size.
        step = len(sizes) if sum(sizes) <= node.agent.buffer.free_bytes else 1
        while pending.accepted_count < len(sizes):
            offsets = pending.offsets[pending.accepted_count : pending.accepted_count + step + 1]
            payloads = [pending.data[start:end] for start, end in pairwise(offsets)]
            if encoded := node.transmitter.create_bundles(flow, payloads, options, now):
                creation_time, count = bp.read_primary(encoded.data).creation_time, len(encoded.bundles)
                pending.runs.append((creation_time, encoded.bundles[0].id & SEQUENCE_MASK, count))
                pending.accepted_count += count
            if not encoded or len(encoded.bundles) < len(payloads):
                return
            step *= 8

    def _add_chunk(self, pending: PendingSend, flow: Flow, options: BundleOptions, now: float) -> None:
        """Add the request's payload to the upload in progress, or begin one if its offset is zero."""
        node, (offset, total) = self._node, pending.request.piece or (0, 0)
        if not offset:
            # Uploads that cannot all fit the buffer at once would deadlock.
            if node.transmitter.upload_bytes + total > node.agent.buffer.capacity:
                return
            self._upload = Upload(node, flow, options, total, now)
        upload = self._upload
        if (
            upload is None
            or (offset, total) != (upload.size, upload.total)
            or offset + len(pending.data) > total
        ):
            raise UserError(f"the piece at offset {offset} of {total} does not continue the one before it")
        if not upload.is_intact:
            raise UserError("the bundle expired before its upload was complete; give it a longer lifetime")
        if upload.add_chunk(pending.data, now):
            pending.accepted_count = 1
            if upload.size == total:
                self._upload = None
                upload.complete_transmission(now)
                pending.runs.append((upload.primary.creation_time, upload.primary.sequence, 1))
        elif not offset:
            self.abort_upload()  # An upload that waits to begin must not count in `upload_bytes`.
