"""Decides whether a real run's timing was close enough to its scenario for the results to be valid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from dtnd.agent.record import RunRecord
from dtnd.agent.workload import get_recording_end
from dtnd.errors import UserError
from dtnd.link.tolerance import MAX_LATENESS_S, SCHEDULING_NOISE_S, get_delay_tolerance
from dtnd.scenario.network import Network
from dtnd.scenario.units import format_seconds
from dtnd.testbed.observations import (
    Deviation,
    FaultInterval,
    Outcome,
    Timing,
    find_deviations,
    find_faults,
    get_node_threshold,
)
from dtnd.testbed.replay import MODEL_TOLERANCE, find_delivery_change, find_delivery_mismatch

MAX_LATE_SHARE = 0.01
MAX_MISSED_SHARE = 0.1
MAX_MISSED_PACKETS = 100
"""Nodes may send this fraction or this count of packets outside their windows, whose ends are inexact."""
_MAX_LISTED_DEVIATIONS = 1000
_MIN_DELAY_EXCESS_S = 0.025
"""In real seconds. A smaller excess over a link's short delay is scheduling noise."""
_DESCRIPTIONS = {
    "late-start": "node {} was not running",
    "stall": "node {} was suspended or overloaded",
    "late-packets": "a shaper held overdue packets for node {}",
    "shaper-down": "the shaper of node {} was not running",
    "late-fault": "a fault of node {} was overdue",
    "late-recovery": "the return of node {} from a fault was overdue",
}

Report = dict[str, Any]
"""A shaper's report, as `dtnd shaper --report` writes it."""


def list_links(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """Return the measurements of every link direction in `reports`."""
    return [link for report in reports for link in report["links"]]


def get_shaper_kind(reports: list[Report]) -> str:
    """Return the kind of shaper that wrote `reports`: "tun" if any fell back to it, "" if there are none."""
    return max((str(report["shaper"]) for report in reports), default="")


def _suggest_speed(speed: float, factor: float) -> str:
    """Return a remedy that suggests half of `speed * factor`, rounded down to one significant digit."""
    target_speed = speed * factor / 2
    magnitude = 10 ** math.floor(math.log10(target_speed))
    return f"try --speed {target_speed // magnitude * magnitude:g}"


def check_lateness(reports: Sequence[Report], speed: float) -> None:
    """Raise UserError if over MAX_LATE_SHARE of the packets were late or lost to a shaper overrun."""
    links = list_links(reports)
    overrun_count = sum(report["overruns"] for report in reports) + sum(
        link["dropped"]["overrun"] for link in links
    )
    packet_count = overrun_count + sum(link["packets"] for link in links)
    # A shaper in an older deployment reports the count over the limit as "late".
    late_count = overrun_count + sum(link.get("late_over_limit", link["late"]) for link in links)
    if late_count <= MAX_LATE_SHARE * packet_count:
        return
    max_lateness_s = max(link["late_max_s"] for link in links)
    # The load is proportional to the speed.
    factor = min(MAX_LATENESS_S / max(max_lateness_s, MAX_LATENESS_S), 1 - 0.9 * overrun_count / packet_count)
    raise UserError(
        f"this machine could not keep up at speed {speed:g}: {late_count / packet_count:.1%} of packets were "
        f"more than {MAX_LATENESS_S} s late "
        f"(at worst {max_lateness_s:.2f} s; {overrun_count} lost to overruns), "
        f"so the results are wrong; {_suggest_speed(speed, factor)}"
    )


def check_missed_windows(network: Network, links: list[dict[str, Any]]) -> None:
    """Raise UserError if dtnd nodes that know the actual windows sent too many packets outside them.

    Such nodes lag behind the clock. TCP links are excluded: the kernel retransmits after a window closes.
    """
    if network.planned is not network.actual:
        return
    tcp_links = {(network.names[sender], network.names[receiver]) for sender, receiver in network.tcp_pairs}
    dtnd_links = [
        link
        for link in links
        if not network.nodes[link["from"]].image
        and network.nodes[link["from"]].implementation == "dtnd"
        and (link["from"], link["to"]) not in tcp_links
    ]
    missed_count = sum(link["dropped"]["closed"] for link in dtnd_links)
    sent_count = sum(link["packets"] + link["lost"] for link in dtnd_links)
    if missed_count > max(MAX_MISSED_PACKETS, MAX_MISSED_SHARE * sent_count):
        speed = network.scenario.speed
        raise UserError(
            f"the nodes could not keep up at speed {speed:g}: they sent {missed_count / sent_count:.0%} of "
            "their packets outside their windows, so the results are wrong; "
            f"try --speed {speed / 5:.2g}"
        )


def _describe_deviation(deviation: Deviation) -> str:
    return (
        f"{_DESCRIPTIONS[deviation.cause].format(deviation.node)} for {format_seconds(deviation.length)} "
        f"from scenario time {format_seconds(deviation.start_s)}"
    )


def _describe_deviations(deviations: Sequence[Deviation]) -> Iterator[str]:
    """Yield one warning for each cause, describing its longest deviation."""
    for cause in _DESCRIPTIONS:
        if matches := [deviation for deviation in deviations if deviation.cause == cause]:
            suffix = f" (the longest of {len(matches):,} such intervals)" if len(matches) > 1 else ""
            yield f"timing deviated: {_describe_deviation(matches[0])}{suffix}"


def _describe_slow_links(links: list[dict[str, Any]], speed: float) -> Iterator[str]:
    """Yield a warning for the link whose measured delay exceeds its tolerance by the largest factor."""
    excesses = []
    for link in links:
        planned, measured = link["planned_delay_s"], link["measured_delay_s"]
        tolerance = min(get_delay_tolerance(planned, speed), max(planned / speed, _MIN_DELAY_EXCESS_S))
        if measured is not None and measured - planned > tolerance * speed:
            excesses.append(((measured - planned) / speed / tolerance, link))
    if excesses:
        ratio, link = max(excesses, key=lambda excess: excess[0])
        suffix = f" (the worst of {len(excesses):,} such links)" if len(excesses) > 1 else ""
        yield (
            f"timing deviated: the link from {link['from']} to {link['to']} had a mean delay of "
            f"{format_seconds(link['measured_delay_s'])}, "
            f"not {format_seconds(link['planned_delay_s'])}{suffix}, "
            f"which adds to latency; {_suggest_speed(speed, 1 / ratio)}"
        )


def _compute_speed_limit(network: Network) -> float:
    """Return the speed above which scheduling noise, which no deviation records, can change deliveries."""
    timelines = network.actual.timelines.values()
    lengths = [window.end - window.start for timeline in timelines for window in timeline.windows]
    shortest_interval = min(MODEL_TOLERANCE * get_recording_end(network), median(lengths or [math.inf]))
    return max(1.0, shortest_interval / SCHEDULING_NOISE_S)


def _check_speed_limit(
    network: Network,
    delivered: int,
    faults: Sequence[FaultInterval],
    until: float,
    learned: Mapping[str, dict[str, Any]] | None,
) -> None:
    """Raise UserError if the speed exceeds its limit and deliveries differ from the simulator's."""
    speed, limit = network.scenario.speed, _compute_speed_limit(network)
    if speed <= limit:
        return
    if (expected := find_delivery_mismatch(network, faults, until, learned, delivered)) is not None:
        raise UserError(
            f"at speed {speed:g} the run or its contacts are too short for real processes, so the results "
            f"are wrong: {delivered:,} were delivered, and the simulator delivers {expected:,}; "
            f"{_suggest_speed(speed, limit / speed)}"
        )


def _check_deliveries(
    network: Network,
    delivered: int,
    faults: Sequence[FaultInterval],
    deviations: Sequence[Deviation],
    until: float,
    learned: Mapping[str, dict[str, Any]] | None,
) -> None:
    """Raise UserError unless simulation shows that `deviations` did not change the delivery count."""
    try:
        change = find_delivery_change(network, faults, deviations, until, learned, delivered)
    except UserError as error:
        evidence = f"the simulator cannot rule that out ({error})"
    else:
        if change is None:
            return
        evidence = "the simulator delivers {:,} with exact timing and {:,} with this run's".format(*change)
    longest, speed = deviations[0], network.scenario.speed
    remedy = _suggest_speed(speed, get_node_threshold(network, longest.node) / longest.length)
    if any(deviation.cause == "late-start" for deviation in deviations):
        remedy = f"start every node before time zero (raise DTND_LEAD or dtnd_lead), or {remedy}"
    raise UserError(
        f"deliveries may be wrong at speed {speed:g}: {_describe_deviation(longest)}, and {evidence}; "
        f"{remedy}"
    )


def build_outcome(
    network: Network,
    records: list[RunRecord],
    reports: list[Report],
    until: float,
    applied_faults: Sequence[FaultInterval] = (),
    learned: Mapping[str, dict[str, Any]] | None = None,
) -> Outcome:
    """Return the outcome of a run that reached the scenario time `until`, with its timing assessed.

    `applied_faults` has the runner's signal times, and `learned` the learners' initial state.
    """
    # "final" has a shaper's measurements at the scenario's duration, after which a deployment runs on.
    reports = [report | (report.get("final") or {}) for report in reports]
    faults = find_faults(network, records, applied_faults, until)
    deviations = find_deviations(network, records, reports, faults, until)
    links, speed = list_links(reports), network.scenario.speed
    error = None
    try:
        check_lateness(reports, speed)
        check_missed_windows(network, links)
        if network.scenario.traffic:
            delivered = sum(record.rewind_counts().traffic_counters.delivered for record in records)
            _check_speed_limit(network, delivered, faults, until, learned)
            if deviations:
                _check_deliveries(network, delivered, faults, deviations, until, learned)
    except UserError as failure:
        error = str(failure)
    warnings = [*_describe_deviations(deviations), *_describe_slow_links(links, speed)]
    timing = Timing(error is None, error, warnings, deviations[:_MAX_LISTED_DEVIATIONS])
    return Outcome(records, get_shaper_kind(reports) or "no", links, until, False, faults, timing)
