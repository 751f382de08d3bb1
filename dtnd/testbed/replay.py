"""Tests whether timing deviations can change deliveries, by simulating the run with and without them."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from dtnd.scenario.limits import check_run_size
from dtnd.scenario.model import Fault
from dtnd.scenario.network import Network
from dtnd.sim.simulator import simulate
from dtnd.testbed.observations import Deviation, FaultInterval

DELIVERY_TOLERANCE = 0.01
"""The fraction of deliveries that timing deviations may add or remove in a valid run."""
MODEL_TOLERANCE = 0.05
"""The fraction of deliveries by which real daemons with exact timing may differ from the simulator."""
_IDENTICAL_TRIAL_COUNT = 3
_TRIAL_COUNT = 8
"""Any change of timing reorders random draws, so a real effect must show with several random salts."""


def _build_fault(node: str, is_pause: bool, start: float, end: float | None) -> Fault:
    return Fault.model_construct(
        node=node,
        at=start,
        action="pause" if is_pause else "kill",
        downtime=None if end is None else end - start,
    )


def _list_planned_faults(faults: Iterable[FaultInterval]) -> Iterable[Fault]:
    """Yield `faults` at their planned times. An unplanned fault is no timing error, so it is included."""
    for fault in faults:
        if fault.planned_start_s is None:
            yield from _list_actual_faults([fault], [])
        else:
            yield _build_fault(
                fault.node, fault.action == "pause", fault.planned_start_s, fault.planned_end_s
            )


def _list_actual_faults(faults: Iterable[FaultInterval], deviations: Iterable[Deviation]) -> Iterable[Fault]:
    """Yield `faults` at their actual times, and each outage in `deviations` as a pause or a kill."""
    for fault in faults:
        if fault.start_s is not None:
            yield _build_fault(fault.node, fault.action == "pause", fault.start_s, fault.end_s)
    for deviation in deviations:
        if deviation.cause not in ("late-fault", "late-recovery"):
            yield _build_fault(
                deviation.node,
                deviation.cause in ("stall", "late-packets"),
                deviation.start_s,
                deviation.end_s,
            )


def _count_deliveries(
    network: Network,
    until: float,
    learned: Mapping[str, dict[str, Any]] | None,
    faults: Iterable[Fault],
    salt: int,
) -> int:
    """Simulate `until` scenario seconds with `faults`, and return the delivery count.

    Every link is simulated as LTP at its planned rate, which suffices to show the effect of an outage.
    """
    variant = copy(network)
    variant.scenario = network.scenario.model_copy(update={"duration": until, "faults": list(faults)})
    check_run_size(variant)
    return sum(
        record.traffic_counters.delivered
        for record in simulate(variant, learned, salt=salt, approximate=True)
    )


def find_delivery_mismatch(
    network: Network,
    faults: Sequence[FaultInterval],
    until: float,
    learned: Mapping[str, dict[str, Any]] | None,
    delivered: int,
) -> int | None:
    """Return the nearest simulated count if `delivered` is outside the range of all trials, else None."""
    counts: list[int] = []
    for salt in range(_TRIAL_COUNT):
        counts.append(_count_deliveries(network, until, learned, _list_planned_faults(faults), salt))
        if min(counts) * (1 - MODEL_TOLERANCE) <= delivered <= max(counts) * (1 + MODEL_TOLERANCE):
            return None
    return min(counts, key=lambda count: abs(count - delivered))


def find_delivery_change(
    network: Network,
    faults: Sequence[FaultInterval],
    deviations: Sequence[Deviation],
    until: float,
    learned: Mapping[str, dict[str, Any]] | None,
    delivered: int,
) -> tuple[int, int] | None:
    """Return the simulated deliveries with exact and with actual timing, or None if they agree.

    Also return None if `delivered`, the real run's count, matches the simulation with exact timing.
    """
    count_deliveries = partial(_count_deliveries, network, until, learned)
    trials: list[tuple[int, int]] = []
    for salt in range(_TRIAL_COUNT):
        exact = count_deliveries(_list_planned_faults(faults), salt)
        if not trials and abs(delivered - exact) <= DELIVERY_TOLERANCE * exact:
            return None
        actual = count_deliveries(_list_actual_faults(faults, deviations), salt)
        trials.append((exact, actual))
        is_consistent = len({first < second for first, second in trials}) == 1
        if abs(actual - exact) <= DELIVERY_TOLERANCE * exact or not is_consistent:
            return None
        if trials == [(exact, actual)] * _IDENTICAL_TRIAL_COUNT:
            break  # The result does not depend on random draws.
    return trials[0]
