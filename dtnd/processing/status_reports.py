"""Generates bundle status reports (RFC 9171, sections 6.1.1 and 6.2), within a rate limit."""

import time
from contextlib import suppress

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import NOTES_SERVICE, TRAFFIC_SERVICE, Bundle, Flow, Transfer
from dtnd.errors import DecodeError
from dtnd.processing.clock import Clock
from dtnd.processing.flags import REPORT_UNKNOWN_BLOCK
from dtnd.processing.node_directory import NodeDirectory
from dtnd.processing.transmission import BundleOptions, Transmitter
from dtnd.scenario.network import Network
from dtnd.storage.store import Store
from dtnd.system.log import log, should_log
from dtnd.system.scheduler import PollScheduler
from dtnd.wire import bundle as bp, reports
from dtnd.wire.eid import Eid, Ipn

_BURST_S = 10
"""The token bucket holds the reports of this many real seconds."""
_MIN_LIFETIME_S = 86_400.0
_REASON_CODES = {
    "expired": reports.LIFETIME_EXPIRED,
    "unintelligible": reports.BLOCK_UNINTELLIGIBLE,
    "unsupported-block": reports.BLOCK_UNSUPPORTED,
    "hop-limit": reports.HOP_LIMIT_EXCEEDED,
}
"""By drop reason. Any other drop is reported as depleted storage."""
_UNREPORTED_REMOVALS = {"forwarded", "fragmented", "duplicate", "already-delivered", "unfinished", "damaged"}
"""The bundle still exists elsewhere, was never complete, or cannot be read."""


class StatusReporter(Hooks):
    """Queues and sends the status reports that bundles request.

    Its hooks must run before the store's, because they read bundles that are being removed.
    """

    def __init__(
        self,
        network: Network,
        name: str,
        store: Store,
        clock: Clock,
        directory: NodeDirectory,
        scheduler: PollScheduler,
    ) -> None:
        """`name` is this node's name in `network`."""
        self._node_names, self._name, self._config = network.names, name, network.nodes[name]
        self._store, self._clock, self._directory, self._scheduler = store, clock, directory, scheduler
        self._tokens, self._refilled_at = float(self._config.status_reports * _BURST_S), time.monotonic()
        self._pending: list[tuple[Eid, Flow, bytes]] = []
        self._omitted_count = 0

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        for bundle in [bundle for bundle in transfer.taken if bundle.flow.flags & bp.REPORT_FORWARDING]:
            self._report_stored_bundle(bundle, "forwarding", reports.NO_INFORMATION, now)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        if reason == "delivered":
            requesting = [bundle for bundle in bundles if bundle.flow.flags & bp.REPORT_DELIVERY]
            for bundle in {bundle.flow.assembly_id or bundle.id: bundle for bundle in requesting}.values():
                self._report_stored_bundle(bundle, "delivery", reports.NO_INFORMATION, now)
        elif reason not in _UNREPORTED_REMOVALS:
            code = _REASON_CODES.get(reason, reports.DEPLETED_STORAGE)
            for bundle in [bundle for bundle in bundles if bundle.flow.flags & bp.REPORT_DELETION]:
                self._report_stored_bundle(bundle, "deletion", code, now)

    def _report_stored_bundle(self, bundle: Bundle, event: str, code: int, now: float) -> None:
        if bundle.store_offset and self._take_token():
            with suppress(DecodeError):
                self._queue_report(
                    bp.read_primary(self._store.index.read_bundle_header(bundle)), bundle, event, code, now
                )

    def report_reception(self, primary: bp.Primary, bundle: Bundle, deletion_reason: str, now: float) -> None:
        """Queue the reports that a received bundle requests. `deletion_reason` is empty if it was kept."""
        flags = bundle.flow.flags
        for is_requested, event, code in (
            (flags & bp.REPORT_RECEPTION, "reception", reports.NO_INFORMATION),
            (flags & REPORT_UNKNOWN_BLOCK, "reception", reports.BLOCK_UNSUPPORTED),
            (
                deletion_reason and flags & bp.REPORT_DELETION,
                "deletion",
                _REASON_CODES.get(deletion_reason, 0),
            ),
        ):
            if is_requested and self._take_token():
                self._queue_report(primary, bundle, event, code, now)

    def _take_token(self) -> bool:
        """Return whether the rate limit `status_reports` allows one more report, and count that report."""
        rate, now = self._config.status_reports, time.monotonic()
        self._tokens = min(self._tokens + (now - self._refilled_at) * rate, rate * _BURST_S)
        self._refilled_at = now
        if self._tokens >= 1:
            self._tokens -= 1
            return True
        if rate:
            self._record_omission(f"they exceed 'status_reports' = {rate} per second")
        return False

    def _record_omission(self, cause: str) -> None:
        self._omitted_count += 1
        if should_log(self._omitted_count):
            log.warning("%d status reports omitted so far: %s", self._omitted_count, cause)

    def _queue_report(self, primary: bp.Primary, bundle: Bundle, event: str, code: int, now: float) -> None:
        """Encode a report of `event` with the reason code `code`, for `send_reports` to send."""
        target = self._directory.resolve_endpoint(primary.report_to)
        if target.node not in self._node_names or target.service in (TRAFFIC_SERVICE, NOTES_SERVICE):
            self._record_omission("the scenario has no such report-to endpoint")
            return
        events = {event: self._clock.to_dtn_time_ms(now) if primary.flags & bp.REPORT_TIME else None}
        extent = (primary.fragment[0], bundle.size) if primary.fragment and event != "delivery" else None
        report = reports.Report(events, code, primary.source, primary.creation_time, primary.sequence, extent)
        flow = Flow(self._config.id, *target, max(bundle.flow.lifetime, _MIN_LIFETIME_S))
        self._pending.append((primary.report_to, flow, reports.encode(report)))
        self._scheduler.schedule_poll()

    def send_reports(self, transmitter: Transmitter, now: float) -> None:
        """Create a bundle for each queued report. The hooks cannot, because the agent is not reentrant."""
        pending, self._pending = self._pending, []
        for destination, flow, payload in pending:
            source = Ipn(flow.source, 0) if isinstance(destination, Ipn) else f"dtn://{self._name}/"
            options = BundleOptions(destination, source, flags=bp.IS_ADMINISTRATIVE)
            if self._store.check_capacity(len(payload)) or not transmitter.create_bundles(
                flow, [payload], options, now
            ):
                self._record_omission("the buffer or the disk is full")
