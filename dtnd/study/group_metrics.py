"""The parts of a `Summary` that cover one group of bundles: per source, per node, and from applications."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dtnd.agent.breakdown import get_drop_counter
from dtnd.agent.record import RunRecord
from dtnd.scenario.network import Network
from dtnd.scenario.traffic import iter_messages
from dtnd.study.delivery_table import DeliveryTable
from dtnd.testbed.observations import FaultInterval


@dataclass
class SourceMetrics:
    """One source's share of the scenario's traffic. Each field is defined at `Summary`."""

    offered: int = 0
    offered_bytes: int = 0
    created: int = 0
    refused: int = 0
    throttled: int = 0
    missed: int = 0
    delivered: int = 0
    delivered_bytes: int = 0
    delivery_ratio: float = 0.0
    latency_mean_s: float | None = None


@dataclass(frozen=True)
class NodeMetrics:
    """One node's counts of copies of the scenario's traffic."""

    received: int
    relayed: int
    dropped: int
    stored: int
    peak_bytes: int
    """The highest sampled buffer occupancy."""
    balanced: bool
    """Whether the node's bundle counters sum to the number of copies in its buffer."""


@dataclass(frozen=True)
class ApplicationMetrics:
    """Bundles outside the scenario's traffic: those of applications, pings, replies and status reports."""

    offered: int
    created: int
    refused: int
    delivered: int
    delivered_bytes: int
    relayed: int
    dropped: dict[str, int]
    declined: int
    stored: int
    delivery_ratio: float
    goodput: float
    latency_mean_s: float | None


def divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def sum_counters(counters: Iterable[Counter[str]]) -> dict[str, int]:
    """Return the positive totals of `counters`, sorted by key."""
    return dict(sorted(sum(counters, Counter()).items()))


def count_drops(record: RunRecord, is_application: bool = False) -> Counter[str]:
    """Count dropped copies by reason: of the scenario's traffic, or of other bundles if `is_application`."""
    return Counter(
        {
            reason: record.breakdown.count_application(get_drop_counter(reason))
            if is_application
            else record.breakdown.count_scenario(get_drop_counter(reason), total)
            for reason, total in record.counters.dropped.items()
        }
    )


def correct_relayed_count(relayed_count: int, arrival_count: int, faults: Sequence[FaultInterval]) -> int:
    """Return `relayed_count`, raised to `arrival_count` if a daemon was killed or crashed.

    Such a daemon loses its count of the transfers started since its last commit; their receivers do not.
    """
    has_lost_counts = any(fault.action in ("kill", "down") for fault in faults)
    return max(relayed_count, arrival_count) if has_lost_counts else relayed_count


def summarise_sources(
    network: Network, records: Sequence[RunRecord], deliveries: DeliveryTable, is_complete: bool
) -> dict[int, SourceMetrics]:
    """Return the metrics of each node that offered or created a message, by node number.

    `is_complete` means that every node ran until `deliveries.until`, so its own offered count is valid.
    Otherwise the offered messages are regenerated from the scenario.
    """
    sources: dict[int, SourceMetrics] = defaultdict(SourceMetrics)
    latency_sums: dict[int, float] = defaultdict(float)
    for chunk in deliveries.iterate_created():
        metrics, delivered = sources[chunk.source], chunk.select_rows(chunk.delivered < np.inf)
        metrics.created += len(chunk.size)
        metrics.delivered += len(delivered.size)
        metrics.delivered_bytes += int(delivered.size.sum(dtype=np.int64))
        latency_sums[chunk.source] += float(delivered.latency.sum())
    if is_complete and all(sources[record.node].created == len(record.created) for record in records):
        for record in records:
            sources[record.node].offered = record.traffic_counters.offered
            sources[record.node].offered_bytes = record.traffic_counters.offered_bytes
    else:
        for message in iter_messages(network, deliveries.until):
            sources[message.source].offered += 1
            sources[message.source].offered_bytes += message.size
    for record in records:
        metrics = sources[record.node]
        uncreated_count = max(0, metrics.offered - metrics.created)
        metrics.refused = min(record.traffic_counters.refused, uncreated_count)
        metrics.throttled = min(record.traffic_counters.throttled, uncreated_count - metrics.refused)
        metrics.delivery_ratio = divide_or_zero(metrics.delivered, metrics.offered)
        metrics.latency_mean_s = latency_sums[record.node] / metrics.delivered if metrics.delivered else None
    for metrics in sources.values():
        metrics.missed = max(0, metrics.offered - metrics.created - metrics.refused - metrics.throttled)
    return {node: metrics for node, metrics in sorted(sources.items()) if metrics.offered or metrics.created}


def summarise_node(record: RunRecord) -> NodeMetrics:
    counters, count_scenario = record.counters, record.breakdown.count_scenario
    return NodeMetrics(
        received=count_scenario("received", counters.received),
        relayed=count_scenario("relayed", counters.relayed),
        dropped=count_drops(record).total(),
        stored=count_scenario("stored", record.stored),
        peak_bytes=max((sample.used for sample in record.samples), default=0),
        balanced=counters.stored == record.stored,
    )


def summarise_applications(
    records: Sequence[RunRecord], faults: Sequence[FaultInterval]
) -> ApplicationMetrics:
    """Return the metrics of the bundles outside the scenario's traffic, summed over all nodes."""
    created, relayed, received, declined, stored = (
        sum(record.breakdown.count_application(counter) for record in records)
        for counter in ("created", "relayed", "received", "declined", "stored")
    )
    relayed = correct_relayed_count(relayed, received + declined, faults)
    refused = sum(max(0, record.counters.refused - record.traffic_counters.refused) for record in records)
    counters = [record.application_counters for record in records]
    delivered = sum(counter.delivered for counter in counters)
    return ApplicationMetrics(
        offered=created + refused,
        created=created,
        refused=refused,
        delivered=delivered,
        delivered_bytes=sum(counter.delivered_bytes for counter in counters),
        relayed=relayed,
        dropped=sum_counters(count_drops(record, is_application=True) for record in records),
        declined=declined,
        stored=stored,
        delivery_ratio=divide_or_zero(delivered, created + refused),
        goodput=divide_or_zero(delivered, relayed),
        latency_mean_s=sum(counter.latency_sum for counter in counters) / delivered if delivered else None,
    )
