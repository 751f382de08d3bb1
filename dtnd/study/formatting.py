"""Formats a run's `Summary` as text, for both the terminal and the HTML report."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from dtnd.scenario.units import format_bytes, format_seconds

if TYPE_CHECKING:  # `results` imports numpy, which would slow down `dtnd status`.
    from dtnd.study.results import Summary

BOUND_METHOD_LABELS = {
    "linear-programme": "linear programme",
    "earliest-arrival": "earliest arrival, which ignores link rates and relay buffers",
}
"""The display text of each value of `Bound.method`."""

_EXPANDED_LABELS = {
    "icn": "ICN (Increased Congestion Notification)",
    "dcn": "DCN (Decreased Congestion Notification)",
    "broadcast-icn": "broadcast-icn (Increased Congestion Notification)",
    "broadcast-dcn": "broadcast-dcn (Decreased Congestion Notification)",
    "NC": "NC (Non-Congested)",
    "PC": "PC (Prospective-Congested)",
    "DC": "DC (Decrease-Congested)",
    "C": "C (Congested)",
}
"""The names are those of the Smart-DTN-CC paper."""


class Table(NamedTuple):
    """A table of formatted cells."""

    header: list[str]
    rows: list[list[str]]


def expand_abbreviation(name: str) -> str:
    """Spell out a Smart-DTN-CC state, control message kind or action. Return any other `name` unchanged."""
    return _EXPANDED_LABELS.get(name, name)


def _format_percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1%}"


def _format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {expand_abbreviation(name)}" for name, count in counts.items())


def describe_run(summary: "Summary") -> str:
    """Return one line with the run's duration, seed and backend, and any timing problem."""
    backend = f"on real daemons, {summary.shaper} shaper" if summary.shaper else "simulated"
    if summary.timing and not summary.timing.valid:
        backend += "; INVALID: timing deviated from the scenario"
    elif summary.timing and summary.timing.warnings:
        backend += "; timing deviated from the scenario (see the warnings)"
    return f"{_format_seconds(summary.until_s)}, seed {summary.seed}, {backend}"


def format_headline_metrics(summary: "Summary") -> list[tuple[str, str, str]]:
    """Return the run's headline metrics as (label, value, detail) rows."""
    median, p95 = _format_seconds(summary.latency_median_s), _format_seconds(summary.latency_p95_s)
    not_created = f"{summary.refused:,} refused (source buffer full), {summary.throttled:,} throttled"
    if summary.missed:
        not_created += f", {summary.missed:,} missed (source not running)"
    rows = [
        ("offered", f"{summary.offered:,}", format_bytes(summary.offered_bytes)),
        ("created", f"{summary.created:,}", not_created),
        ("delivered", f"{summary.delivered:,}", format_bytes(summary.delivered_bytes)),
        (
            "delivery ratio",
            _format_percent(summary.delivery_ratio),
            f"of offered; {summary.created_delivery_ratio:.1%} of created",
        ),
        (
            "latency",
            _format_seconds(summary.latency_mean_s),
            f"mean; median {median}, 95th percentile {p95}" if summary.delivered else "",
        ),
        ("relayed", f"{summary.relayed:,}", f"goodput {summary.goodput:.3f} (delivered / relayed)"),
        ("dropped", f"{sum(summary.dropped.values()):,}", _format_counts(summary.dropped)),
        ("still stored", f"{summary.stored:,}", "matches the bundle counters" if summary.balanced else ""),
        ("control messages", f"{sum(summary.control_sent.values()):,}", _format_counts(summary.control_sent)),
    ]
    if bound := summary.bound:
        detail = (
            f"of {format_bytes(bound.bytes)}; {_format_percent(summary.bound_share)} "
            f"of {bound.bundles:,} bundles ({BOUND_METHOD_LABELS[bound.method]})"
        )
        rows.insert(4, ("share of bound", _format_percent(summary.bound_bytes_share), detail))
    return rows


def list_integrity_warnings(summary: "Summary") -> list[str]:
    """Return a warning for each failed integrity check: bundle counters, checksums and arrival matching."""
    unbalanced_nodes = [name for name, node in summary.nodes.items() if not node.balanced]
    node_list, excluded = ", ".join(unbalanced_nodes[:10]), "and are not counted as deliveries"
    failure_counts = {
        f"the bundle counters do not match the stored bundle count at {node_list}": len(unbalanced_nodes),
        f"{summary.corrupted:,} arrivals had a corrupted payload, {excluded}": summary.corrupted,
        f"{summary.unmatched:,} arrivals match no source's record, {excluded}": summary.unmatched,
        f"{summary.duplicates:,} arrivals were duplicates, {excluded}": summary.duplicates,
    }
    return [warning for warning, count in failure_counts.items() if count]


def tabulate_sources(summary: "Summary") -> Table:
    """Return one row per traffic source. The `missed` column appears only if a message was missed."""
    counters = ["offered", "refused", "throttled", *["missed"] * bool(summary.missed), "delivered"]
    rows = [
        [
            name,
            *(f"{getattr(metrics, counter):,}" for counter in counters),
            format_bytes(metrics.delivered_bytes),
            _format_percent(metrics.delivery_ratio),
            _format_seconds(metrics.latency_mean_s),
        ]
        for name, metrics in summary.sources.items()
    ]
    return Table(["source", *counters, "bytes", "delivery ratio", "mean latency"], rows)


def tabulate_applications(summary: "Summary") -> Table:
    """Return one row for the bundles outside the scenario's traffic, or no row if there were none."""
    metrics = summary.applications
    counts = {
        "offered": metrics.offered,
        "refused": metrics.refused,
        "delivered": metrics.delivered,
        "relayed": metrics.relayed,
        "dropped": sum(metrics.dropped.values()),
        "stored": metrics.stored,
    }
    row = [
        "applications",
        *(f"{count:,}" for count in counts.values()),
        format_bytes(metrics.delivered_bytes),
        f"{metrics.goodput:.3f}",
        _format_seconds(metrics.latency_mean_s),
    ]
    return Table(
        ["other bundles", *counts, "bytes", "goodput", "mean latency"], [row] if any(counts.values()) else []
    )


def _format_interval(start: float, end: float | None) -> str:
    return f"{_format_seconds(start)} to {'the end' if end is None else _format_seconds(end)}"


def tabulate_faults(summary: "Summary") -> Table:
    """Return one row per node fault, with its planned and its actual interval."""
    rows = [
        [
            fault.node,
            fault.action,
            "no"
            if fault.planned_start_s is None
            else _format_interval(fault.planned_start_s, fault.planned_end_s),
            "skipped" if fault.start_s is None else _format_interval(fault.start_s, fault.end_s),
        ]
        for fault in summary.faults
    ]
    return Table(["fault at", "action", "planned", "actual"], rows)


def tabulate_deviations(summary: "Summary") -> Table:
    """Return one row per interval in which a node deviated from the scenario's timing."""
    rows = [
        [deviation.node, deviation.cause, *map(_format_seconds, (deviation.start_s, deviation.length))]
        for deviation in (summary.timing.deviations if summary.timing else ())
    ]
    return Table(["node", "cause", "start", "duration"], rows)


def _format_delay(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.3f} s"


def tabulate_links(summary: "Summary") -> Table:
    """Return one row per link direction with the shaper's measurements. A simulated run has no rows."""
    rows = [
        [
            f"{link['from']} > {link['to']}",
            _format_delay(link.get("planned_delay_s")),
            _format_delay(link.get("measured_delay_s")),
            *("-" if link.get(key) is None else f"{link[key]:,}" for key in ("packets", "lost")),
            _format_percent(link.get("late_share")),
            _format_seconds(link.get("late_max_s")),
        ]
        for link in summary.links or ()
    ]
    return Table(["link", "planned delay", "measured delay", "packets", "lost", "late", "max lateness"], rows)
