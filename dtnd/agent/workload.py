"""The application that sources and sinks the scenario's traffic at one node, and records the results."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import repeat

from dtnd.agent.agent import Agent
from dtnd.agent.algorithm import Hooks
from dtnd.agent.breakdown import get_drop_counter
from dtnd.agent.bundle import TRAFFIC_SERVICE, Bundle, Flow, Neighbour, Transfer, split_runs
from dtnd.agent.record import RunRecord, Sample
from dtnd.scenario.model import WEEK_S
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import Message
from dtnd.wire.ids import SEQUENCE_MASK

_MAX_CHECKPOINT_INTERVAL_S = 60.0


def get_sampling_interval(network: Network) -> float:
    """Return the scenario seconds between samples: 400 samples a node, or fewer with many nodes."""
    return network.duration / max(40, min(400, 10_000 // len(network.nodes)))


def get_recording_end(network: Network) -> float:
    """Return the scenario time up to which results are recorded."""
    return network.scenario.duration or WEEK_S


def get_checkpoint_interval(network: Network) -> float:
    """Return the scenario seconds between an idle daemon's writes of `RunRecord.alive_until`."""
    max_interval_s = _MAX_CHECKPOINT_INTERVAL_S * network.scenario.speed
    return (
        min(max_interval_s, get_sampling_interval(network)) if network.scenario.duration else max_interval_s
    )


class Workload(Hooks):
    """Offers and consumes one node's scenario traffic, and fills its `RunRecord`.

    Rows are recorded up to the scenario's duration, or for a week. After that only counters change.
    """

    def __init__(self, agent: Agent, record: RunRecord) -> None:
        self.agent = agent
        self.record = record
        record.counters, agent.accounting.breakdown = agent.accounting.counters, record.breakdown
        self._recording_end = get_recording_end(agent.network)
        self._deliveries_end = self._recording_end if agent.network.scenario.start else -math.inf
        agent.hooks.add(self)
        self._peak_bytes, self._peak_time = 0, -math.inf
        self._sampled_peak_bytes = 0
        self._get_flow = cache(Flow)
        """Returns one instance for equal arguments, so that bundles share it."""
        self._rate_credit = 0.0
        self._last_sample: Sample | None = None
        if agent.network.scenario.traffic:
            agent.inbox.receiver_counts[TRAFFIC_SERVICE] = 1

    def offer_message(self, message: Message, now: float) -> Bundle | None:
        """Return a stored bundle for `message`, or None if it is throttled or refused."""
        time, number, source, destination, size, lifetime, priority = message
        agent, counters = self.agent, self.record.traffic_counters
        counters.offered += 1
        counters.offered_bytes += size
        if agent.controller.period > 1:
            self._rate_credit += 1 / agent.controller.period
            if self._rate_credit < 1:
                counters.throttled += 1
                return None
            self._rate_credit -= 1
        flow = self._get_flow(source, destination, TRAFFIC_SERVICE, lifetime, priority)
        bundles = agent.admission.create_bundles(flow, (size,), time, now)
        if not bundles:
            counters.refused += 1
            agent.accounting.counters.refused += 1
            return None
        counters.created += 1
        if time < self._recording_end and not self.record.final_counts:
            rows = self.record.created
            rows.sequence.append((bundles[0].flow.original_id or bundles[0].id) & SEQUENCE_MASK)
            rows.message.append(number)
            rows.size.append(size)
            rows.time.append(time)
            rows.checksum.append(0)
        return bundles[0]

    def set_checksum(self, bundle: Bundle, checksum: int) -> None:
        """Record the payload's `checksum` for the `bundle` that `offer_message` has just returned."""
        rows = self.record.created
        if rows and rows.sequence[-1] == (bundle.flow.original_id or bundle.id) & SEQUENCE_MASK:
            rows.checksum[-1] = checksum

    def collect_bundles(self) -> list[Bundle]:
        """Dequeue the delivered traffic, up to the first reassembled bundle."""
        self.agent.inbox.ready_services.discard(TRAFFIC_SERVICE)
        return self.agent.inbox.pop_bundles(TRAFFIC_SERVICE, math.inf, math.inf)

    def consume_bundles(
        self, bundles: list[Bundle], now: float, checksums: Iterable[int] | None = None
    ) -> None:
        """Record the delivery of `bundles`, with their payload `checksums`, and remove them."""
        counters, rows, count = self.record.traffic_counters, self.record.delivered, len(bundles)
        counters.delivered += count
        counters.delivered_bytes += sum([bundle.size for bundle in bundles])
        if now <= self._recording_end:
            rows.source.extend([bundle.flow.source for bundle in bundles])
            rows.sequence.extend([bundle.id & SEQUENCE_MASK for bundle in bundles])
            rows.time.extend(repeat(now, count))
            rows.checksum.extend(checksums or repeat(0, count))
        self.agent.retention.remove_delivered(bundles, now)

    def record_sample(self, now: float) -> None:
        """Append a sample of the buffer and the controller, if either has changed since the last."""
        controller, last = self.agent.controller, self._last_sample
        q_values = controller.q_values()
        if last and last.q == q_values:
            q_values = last.q  # Samples share an unchanged table, to save memory.
        # A plain tuple, because most calls find no change, and constructing a `Sample` is slower.
        values = self.agent.buffer.used_bytes, controller.state, controller.reward, q_values
        if self._peak_bytes > self._sampled_peak_bytes and self._peak_time <= self._recording_end:
            # A new peak gets a sample of its own, because the occupancy may have fallen again.
            self._sampled_peak_bytes = self._peak_bytes
            last = self._last_sample = Sample(
                self._peak_time, self._peak_bytes, *(last[2:] if last else values[1:])
            )
            self.record.samples.append(last)
        if now <= self._recording_end and (last is None or values != last[1:]):
            self._last_sample = Sample(now, *values)
            self.record.samples.append(self._last_sample)

    def freeze_counts(self) -> None:
        """Snapshot the counters at the scenario's duration, so that later work changes no result."""
        self.record.stored = len(self.agent.buffer)
        self.record.final_counts = self.record.encode_counts()

    def finish_record(self) -> RunRecord:
        """Return the record, completed with the stored count and the learned state."""
        self.record.stored = len(self.agent.buffer)
        self.record.learned = self.agent.save_learned()
        return self.record

    # Hooks. While `Breakdown.excess` is empty, no stored bundle needs a correction.

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        self.record.breakdown.add_run("stored", bundles)
        if self.agent.buffer.used_bytes > self._peak_bytes:
            self._peak_bytes, self._peak_time = self.agent.buffer.used_bytes, now

    def on_send(self, transfer: Transfer, now: float) -> None:
        if self.record.breakdown.excess:
            self.record.breakdown.add("relayed", transfer.bundles)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        if not self.record.breakdown.excess:
            return
        self.record.breakdown.add("stored", bundles, -1)
        if reason not in ("delivered", "forwarded", "fragmented"):
            self.record.breakdown.add(get_drop_counter(reason), bundles)
        elif reason == "delivered" and now <= self._deliveries_end:
            self._record_deliveries(bundles, now)

    def _record_deliveries(self, bundles: list[Bundle], now: float) -> None:
        """Record application deliveries, counting all fragments of a bundle as one."""
        reassembled: dict[int, Bundle] = {}
        for run in split_runs(bundles):
            if (flow := run[0].flow).service == TRAFFIC_SERVICE:
                continue
            if flow.assembly_id:
                reassembled[flow.assembly_id] = Bundle(
                    flow.original_id, flow.total_bytes, run[0].expires, flow
                )
            else:
                self.record.add_application_deliveries(run, now)
        for bundle in reassembled.values():
            self.record.add_application_deliveries([bundle], now)
