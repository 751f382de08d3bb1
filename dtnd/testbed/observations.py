"""A run's outcome, with the faults and timing deviations derived from its records, in scenario seconds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from dtnd.agent.record import RunRecord
from dtnd.link.tolerance import MAX_LATENESS_S, get_stall_threshold
from dtnd.scenario.model import Fault
from dtnd.scenario.network import Network

DeviationCause = Literal["late-start", "stall", "late-packets", "shaper-down", "late-fault", "late-recovery"]


@dataclass
class FaultInterval:
    """One fault's planned and actual times. An end time is None if it is not within the run."""

    node: str
    action: Literal["kill", "restart", "pause", "down"]
    """The action is `down` if the node's process ended for a reason outside the scenario."""
    start_s: float | None = None
    """None if the runner never applied the fault."""
    end_s: float | None = None
    planned_start_s: float | None = None
    planned_end_s: float | None = None

    @classmethod
    def from_plan(cls, fault: Fault, until: float) -> Self:
        """Return `fault` as it happens in a run of `until` seconds with exact timing."""
        end = fault.end_time if fault.end_time < until else None
        return cls(fault.node, fault.action, fault.at, end, fault.at, end)

    def get_span(self) -> tuple[float, float]:
        """Return the actual start and end, each infinite if it did not happen."""
        return (
            math.inf if self.start_s is None else self.start_s,
            math.inf if self.end_s is None else self.end_s,
        )


@dataclass(frozen=True)
class Deviation:
    """An interval in which `node` did not follow the scenario's timing."""

    node: str
    cause: DeviationCause
    start_s: float
    end_s: float

    @property
    def length(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True)
class Timing:
    """The assessment of a run's timing."""

    valid: bool = True
    """False if deliveries may differ from those of a run with exact timing."""
    error: str | None = None
    """The reason that the run is not valid, with a suggested speed."""
    warnings: list[str] = field(default_factory=list)
    deviations: list[Deviation] = field(default_factory=list)
    """Longest first."""


@dataclass(frozen=True)
class Outcome:
    """The result of a testbed run: node records, shaper measurements and the timing assessment."""

    records: list[RunRecord]
    shaper: str
    """relay, tun or netem."""
    links: list[dict[str, Any]]
    """The shapers' measurements for each direction of each link."""
    until: float
    """The scenario time that the run reached."""
    interrupted: bool
    faults: list[FaultInterval] = field(default_factory=list)
    timing: Timing = field(default_factory=Timing)


def get_node_threshold(network: Network, name: str) -> float:
    """Return the length in scenario seconds above which a deviation at node `name` is significant."""
    number, speed = network.nodes[name].id, network.scenario.speed
    pairs = [pair for other in network.neighbours[number] for pair in ((number, other), (other, number))]
    return get_stall_threshold((network.actual[pair] for pair in pairs), speed) * speed


def _find_node_faults(
    network: Network, record: RunRecord, applied: list[FaultInterval], until: float
) -> list[FaultInterval]:
    """Return one node's `applied` faults, and its other downtime as unplanned faults.

    A kill or restart lasts until the new process is ready.
    """
    downtimes = [outage for outage in record.outages if outage.kind == "down" and outage.start < until]
    spans = [fault.get_span() for fault in applied if fault.action != "pause"]
    faults, tolerance = [], MAX_LATENESS_S * network.scenario.speed
    for fault in applied:
        end = fault.end_s
        if (
            fault.action != "pause"
            and end is not None
            and not any(lower <= end < upper for lower, upper in spans)
        ):
            ready_at = min((outage.end for outage in downtimes if outage.end >= end), default=math.inf)
            end = ready_at if ready_at < until else None
        faults.append(replace(fault, end_s=end))
    for _, start, stop in downtimes:
        is_planned = any(lower <= stop and start <= upper + tolerance for lower, upper in spans)
        if start > 0 and not is_planned and stop - start > tolerance:
            faults.append(
                FaultInterval(network.names[record.node], "down", start, stop if stop < until else None)
            )
    return faults


def find_faults(
    network: Network, records: Sequence[RunRecord], applied: Sequence[FaultInterval], until: float
) -> list[FaultInterval]:
    """Return all planned and unplanned faults by start time. `applied` has the runner's signal times."""
    by_node: dict[str, list[FaultInterval]] = defaultdict(list)
    for fault in applied:
        by_node[fault.node].append(fault)
    for record in records:
        name = network.names[record.node]
        by_node[name] = _find_node_faults(network, record, by_node[name], until)
    return sorted((fault for faults in by_node.values() for fault in faults), key=FaultInterval.get_span)


def _find_fault_delays(fault: FaultInterval) -> Iterator[Deviation]:
    """Yield the intervals by which the start and the end of `fault` were later than planned."""
    start, end = fault.get_span()
    if fault.planned_start_s is not None:
        yield Deviation(fault.node, "late-fault", fault.planned_start_s, start)
    if fault.planned_end_s is not None and fault.start_s is not None:
        yield Deviation(fault.node, "late-recovery", max(fault.planned_end_s, start), end)


def _find_outages(
    network: Network, records: Sequence[RunRecord], reports: Sequence[Mapping[str, Any]]
) -> Iterator[Deviation]:
    """Yield the nodes' stalls and late starts, and the deviations in the shapers' `reports`."""
    for record in records:
        for kind, start, end in record.outages:
            if kind == "stall" or start == 0:
                yield Deviation(
                    network.names[record.node], "stall" if kind == "stall" else "late-start", start, end
                )
    for report in reports:
        yield from (Deviation(*row) for row in report.get("deviations", ()))


def _subtract_spans(deviation: Deviation, spans: Iterable[tuple[float, float]]) -> Iterator[Deviation]:
    """Yield the parts of `deviation` outside all `spans`. A part may have a negative length."""
    start = deviation.start_s
    for span_start, span_end in sorted(spans):
        if span_start < deviation.end_s:
            yield replace(deviation, start_s=start, end_s=span_start)
            start = max(start, span_end)
    yield replace(deviation, start_s=start)


def find_deviations(
    network: Network,
    records: Sequence[RunRecord],
    reports: Sequence[Mapping[str, Any]],
    faults: Sequence[FaultInterval],
    until: float,
) -> list[Deviation]:
    """Return the significant deviations, longest first, excluding outages during the node's own faults."""
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    signalled_nodes = {fault.node for fault in faults if fault.planned_start_s is not None}
    candidates: list[Deviation] = []
    for fault in faults:
        spans[fault.node].append(fault.get_span())
        candidates += _find_fault_delays(fault)
    for outage in _find_outages(network, records, reports):
        # A node that is killed before its first checkpoint has no record of having started on time.
        if outage.cause != "late-start" or outage.node not in signalled_nodes:
            candidates += _subtract_spans(outage, spans[outage.node])
    thresholds = {name: get_node_threshold(network, name) for name in {item.node for item in candidates}}
    clipped = (replace(item, end_s=min(item.end_s, until)) for item in candidates)
    return sorted(
        (item for item in clipped if item.length > thresholds[item.node]), key=lambda item: -item.length
    )
