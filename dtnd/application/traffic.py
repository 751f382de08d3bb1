"""The source and sink of the scenario's traffic at a daemon."""

import math
from functools import reduce
from itertools import islice
from random import Random

from dtnd.agent.bundle import TRAFFIC_SERVICE
from dtnd.agent.record import RunRecord
from dtnd.agent.workload import Workload, get_recording_end, get_sampling_interval
from dtnd.application.protocol import MAX_PAYLOAD_BYTES
from dtnd.application.services import NodeServices
from dtnd.application.watchdog import Watchdog
from dtnd.link.tolerance import MAX_LATENESS_S
from dtnd.processing.delivery import read_deliverable_bundles
from dtnd.processing.transmission import BundleOptions
from dtnd.scenario.traffic import iter_messages
from dtnd.wire.bundle import crc32c

_MAX_MESSAGES_PER_POLL = 256


def _generate_payload(seed: int, size: int) -> bytes:
    """Return `size` random bytes. Their period is prime, so that a misplaced segment changes the checksum."""
    pattern = Random(seed).randbytes(min(size, 65_537))
    return (pattern * (size // 65_537 + 1))[:size]


class TrafficService:
    """Offers the scenario's messages when they are due, and consumes those that arrive.

    After a restart it offers the messages that were due meanwhile, with their original times.
    """

    def __init__(self, node: NodeServices, workload: Workload, record: RunRecord, offered_count: int) -> None:
        """`offered_count` messages of this run were offered before the node started."""
        self._node, self._workload, self._record, self.offered_count = node, workload, record, offered_count
        network, scenario = node.network, node.network.scenario
        for index, traffic in enumerate(scenario.traffic):
            if traffic.size and traffic.size[1] > MAX_PAYLOAD_BYTES:
                raise network.build_config_error(
                    f"traffic.{index}.size", f"a daemon's payload limit is {MAX_PAYLOAD_BYTES} bytes"
                )
        until = math.inf if scenario.repeat else scenario.duration or math.inf
        self._messages = islice(iter_messages(network, until, node.agent.number), offered_count, None)
        self._next_message = next(self._messages, None)
        self._sampling_interval = get_sampling_interval(network) if scenario.duration else math.inf
        self._sample_at = 0.0 if scenario.duration else math.inf
        self._end = get_recording_end(network)
        if node.clock.get_time() < self._end:
            record.final_counts = None  # The duration was extended.
        self._is_started = False
        # Without a shared time zero there is no run whose timing could deviate.
        self._watchdog = Watchdog(node, record) if scenario.start else None
        if not self._watchdog:
            record.alive_until = None

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.stop()

    @property
    def deadline(self) -> float:
        """The scenario time at which `process_traffic` must be called next."""
        deadline = self._sample_at if self._record.final_counts else min(self._sample_at, self._end)
        if self._next_message is None or self._node.store.is_backlogged or self._node.store.committer.failure:
            return deadline
        return min(deadline, self._next_message.time)

    def _end_run(self) -> None:
        """Freeze the run's counters, once."""
        if not self._record.final_counts:
            if self._watchdog and self._next_message:
                self._watchdog.report_delay(self._next_message.time, self._end)
            self._workload.freeze_counts()
            self._node.store.committer.mark_dirty()

    def _consume_bundles(self, now: float) -> None:
        """Deliver the traffic that has arrived, and record each payload's checksum."""
        node, inbox = self._node, self._node.agent.inbox
        while True:
            if (encoded := read_deliverable_bundles(inbox, node.store, TRAFFIC_SERVICE)).bundles:
                self._workload.consume_bundles(
                    encoded.bundles, now, list(map(crc32c, encoded.list_payloads()))
                )
            elif reassembled := inbox.pop_reassembled(TRAFFIC_SERVICE):
                chunks = node.reassembler.read_payload_chunks(reassembled)
                checksum = reduce(lambda crc, chunk: crc32c(chunk, crc), chunks, crc32c(b""))
                if reassembled.is_complete:
                    self._workload.consume_bundles([reassembled], now, [checksum])
                    node.agent.retention.remove_delivered(reassembled.fragments, now)
            else:
                return

    def process_traffic(self, now: float) -> None:
        """Consume the bundles that have arrived, offer the messages that are due, and take a due sample."""
        node, workload = self._node, self._workload
        if not self._is_started:
            self._is_started = True
            node.agent.accounting.breakdown.recount_stored(node.agent.buffer)
            if self._watchdog:
                self._watchdog.start(now)
        if now > self._end + MAX_LATENESS_S * node.clock.speed:
            self._end_run()  # The node was down or stalled at the end, so overdue messages stay missed.
        if TRAFFIC_SERVICE in node.agent.inbox.ready_services:
            self._consume_bundles(now)
        for _ in range(_MAX_MESSAGES_PER_POLL):
            message = self._next_message
            if (
                message is None
                or message.time > now
                or node.store.is_backlogged
                or node.store.committer.failure
            ):
                break
            self._next_message = next(self._messages, None)
            self.offered_count += 1
            node.store.committer.mark_dirty()
            if bundle := workload.offer_message(message, now):
                payload = _generate_payload(message.number, message.size)
                workload.set_checksum(bundle, crc32c(payload))
                node.transmitter.store_bundles([bundle], [payload], BundleOptions())
        if now >= self._end:
            self._end_run()
        if now >= self._sample_at:
            workload.record_sample(now)
            interval = self._sampling_interval
            self._sample_at = math.inf if now >= node.network.duration else (now // interval + 1) * interval
            if self._record.samples:
                node.store.committer.mark_dirty()
