"""Computes a run's `Summary` from its nodes' records, in the same way for every backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import isfinite
from typing import Any, Literal

import numpy as np

from dtnd.agent.record import RunRecord
from dtnd.scenario.network import Network
from dtnd.study.delivery_table import DeliveryTable
from dtnd.study.group_metrics import (
    ApplicationMetrics,
    NodeMetrics,
    SourceMetrics,
    correct_relayed_count,
    count_drops,
    divide_or_zero,
    sum_counters,
    summarise_applications,
    summarise_node,
    summarise_sources,
)
from dtnd.testbed.observations import FaultInterval, Outcome, Timing

_SUMMED_SOURCE_FIELDS = (
    *("offered", "offered_bytes", "created", "refused"),
    *("throttled", "missed", "delivered", "delivered_bytes"),
)
"""The fields of `Summary` that are sums of the `SourceMetrics` field of the same name."""


@dataclass(frozen=True)
class Bound:
    """An upper bound on what any algorithm can deliver.

    `bundles` and `bytes` are maximised separately, so a single run may be unable to reach both.
    """

    bundles: int
    bytes: int
    method: Literal["linear-programme", "earliest-arrival"]
    offered: int
    offered_bytes: int


@dataclass(frozen=True)
class Summary:
    """The metrics of one run. The field names are the keys of summary.json.

    Bytes are payload bytes, and times are scenario seconds. A ratio with a zero denominator is 0.
    Only `applications` counts bundles outside the scenario's traffic. A fragment counts as its share of
    the original bundle's size.
    """

    scenario: str
    seed: int
    until_s: float
    """The end of the measured interval: the scenario's duration, or the time of an interruption."""
    offered: int
    """Messages that the sources would have sent without throttling."""
    offered_bytes: int
    created: int
    """Offered messages that became bundles."""
    refused: int
    """Offered messages rejected because the source's buffer was full."""
    throttled: int
    """Offered messages suppressed by the source's congestion controller."""
    missed: int
    """Messages offered while the source was down or paused, and not submitted before the end."""
    delivered: int
    """Bundles that reached their application intact, each counted once."""
    delivered_bytes: int
    relayed: int
    """Bundle transfers started, including last hops."""
    dropped: dict[str, int]
    """Dropped copies, by reason."""
    stored: int
    """Copies in buffers at the end of the run."""
    delivery_ratio: float
    """`delivered` / `offered`."""
    created_delivery_ratio: float
    """`delivered` / `created`. Throttling inflates it."""
    goodput: float
    """`delivered` / `relayed`."""
    latency_mean_s: float | None
    """From creation to delivery. Every latency is None if nothing was delivered."""
    latency_median_s: float | None
    latency_p95_s: float | None
    latency_max_s: float | None
    balanced: bool
    """Whether every node's bundle counters sum to the number of copies in its buffer."""
    corrupted: int
    """Arrivals whose payload checksum differs from the source's."""
    duplicates: int
    """Arrivals after a bundle's first."""
    unmatched: int
    """Arrivals that match no source's creation record."""
    declined: int
    """Copies that a receiving node declined to admit."""
    control_sent: dict[str, int]
    """Control messages, by kind."""
    control_received: dict[str, int]
    actions: dict[str, int]
    """How often the congestion controllers took each action."""
    sources: dict[str, SourceMetrics]
    nodes: dict[str, NodeMetrics]
    warnings: list[str]
    applications: ApplicationMetrics
    faults: list[FaultInterval] = field(default_factory=list)
    timing: Timing | None = None
    """None in the simulator."""
    shaper: str | None = None
    """relay, tun or netem; None in the simulator."""
    links: list[dict[str, Any]] | None = None
    """The shaper's measurements of each link direction."""
    bound: Bound | None = None
    bound_share: float | None = None
    """`delivered` / `bound.bundles`."""
    bound_bytes_share: float | None = None
    """`delivered_bytes` / `bound.bytes`."""

    def with_bound(self, bound: Bound) -> "Summary":
        """Return a copy with `bound` and the delivered shares of it. The share of a zero bound is 1."""
        return replace(
            self,
            bound=bound,
            bound_share=self.delivered / bound.bundles if bound.bundles else 1.0,
            bound_bytes_share=self.delivered_bytes / bound.bytes if bound.bytes else 1.0,
        )

    def to_plain(self) -> dict[str, Any]:
        """Return the summary as JSON-serialisable values."""
        return asdict(self)


def _list_warnings(network: Network, records: Sequence[RunRecord], timing: Timing | None) -> list[str]:
    """Return the warnings about the scenario, the run's timing and truncated delivery lists."""
    warnings = list(network.warnings)
    if timing:
        warnings += [timing.error, *timing.warnings] if timing.error else timing.warnings
    for record in records:
        listed_count = sum(row.bundle_count for row in record.application_deliveries)
        if listed_count < record.application_counters.delivered:
            warnings.append(
                f"node {network.names[record.node]} listed only the first {listed_count:,} of its "
                f"{record.application_counters.delivered:,} application deliveries; "
                "the counts include them all"
            )
    return warnings


def _replace_non_finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with None in place of NaN and infinity, which JSON cannot represent."""
    return {k: None if isinstance(v, float) and not isfinite(v) else v for k, v in values.items()}


def summarise_run(
    network: Network,
    records: Sequence[RunRecord],
    *,
    until: float | None = None,
    shaper: str | None = None,
    links: Iterable[Mapping[str, Any]] | None = None,
    faults: Sequence[FaultInterval] | None = None,
    timing: Timing | None = None,
) -> Summary:
    """Compute the `Summary` of a run of `network` from its nodes' `records`.

    Messages and deliveries after `until` (default: the duration) are ignored. `faults` defaults to the
    scenario's planned faults. `shaper`, `links` and `timing` are the testbed's, and None in the simulator.
    """
    until = network.duration if until is None else until
    if faults is None:
        planned_faults = sorted(network.scenario.faults, key=lambda fault: fault.at)
        faults = [FaultInterval.from_plan(fault, until) for fault in planned_faults if fault.at < until]
    records = [record.rewind_counts() for record in records]
    deliveries = DeliveryTable(records, until)
    is_complete = shaper is None and until == network.scenario.duration and not faults
    sources = summarise_sources(network, records, deliveries, is_complete)
    totals: dict[str, Any] = {
        name: sum(getattr(metrics, name) for metrics in sources.values()) for name in _SUMMED_SOURCE_FIELDS
    }
    mean = median = p95 = maximum = None
    if delivered := totals["delivered"]:
        latencies = deliveries.compute_latencies()
        mean = float(latencies.mean())
        median, p95, maximum = np.quantile(latencies, [0.5, 0.95, 1], overwrite_input=True).tolist()
    nodes = {network.names[r.node]: summarise_node(r) for r in sorted(records, key=lambda r: r.node)}
    declined = sum(
        record.breakdown.count_scenario("declined", record.counters.declined) for record in records
    )
    arrival_count = sum(node.received for node in nodes.values()) + declined
    relayed = correct_relayed_count(sum(node.relayed for node in nodes.values()), arrival_count, faults)
    return Summary(
        scenario=network.name,
        seed=network.scenario.seed,
        until_s=until,
        **totals,
        relayed=relayed,
        dropped=sum_counters(map(count_drops, records)),
        stored=sum(node.stored for node in nodes.values()),
        delivery_ratio=divide_or_zero(delivered, totals["offered"]),
        created_delivery_ratio=divide_or_zero(delivered, totals["created"]),
        goodput=divide_or_zero(delivered, relayed),
        latency_mean_s=mean,
        latency_median_s=median,
        latency_p95_s=p95,
        latency_max_s=maximum,
        balanced=all(node.balanced for node in nodes.values()),
        corrupted=deliveries.corrupted_count,
        duplicates=deliveries.duplicate_count,
        unmatched=deliveries.unmatched_count,
        declined=declined,
        control_sent=sum_counters(record.counters.control_sent for record in records),
        control_received=sum_counters(record.counters.control_received for record in records),
        actions=sum_counters(record.counters.actions for record in records),
        sources={network.names[node]: metrics for node, metrics in sources.items()},
        nodes=nodes,
        warnings=_list_warnings(network, records, timing),
        applications=summarise_applications(records, faults),
        faults=list(faults),
        timing=timing,
        shaper=shaper,
        links=None if links is None else [_replace_non_finite(link) for link in links],
    )


def summarise_outcome(network: Network, outcome: Outcome) -> Summary:
    """Compute the `Summary` of a testbed run from its `outcome`."""
    return summarise_run(
        network,
        outcome.records,
        until=outcome.until,
        shaper=outcome.shaper,
        links=outcome.links,
        faults=outcome.faults,
        timing=outcome.timing,
    )
