"""Splits a node's copy counts into scenario traffic and application traffic, in units of whole bundles."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from dtnd.agent.bundle import TRAFFIC_SERVICE, Bundle, split_runs

_ROUNDING_ERROR = 1e-6


def _round_up(count: float) -> int:
    """Round `count` up, so that a single dropped or stored fragment is visible as one bundle."""
    return max(0, math.ceil(count - _ROUNDING_ERROR))


def get_drop_counter(reason: str) -> str:
    return f"dropped/{reason}"


@dataclass(slots=True)
class Breakdown:
    """Corrections, by counter name, to `BundleCounters`, which counts every copy and fragment as one.

    A fragment is weighted by its share of the payload. Unfragmented scenario messages need no correction.
    """

    excess: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The amount by which each counter exceeds the count of scenario messages."""
    application: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """All other bundles: those of applications, pings, echo replies and status reports."""

    def add(self, counter: str, bundles: Iterable[Bundle], sign: int = 1) -> None:
        """Record that `counter` of `BundleCounters` changed by `sign` for each of `bundles`."""
        for run in split_runs(bundles):
            self.add_run(counter, run, sign)

    def add_run(self, counter: str, run: list[Bundle], sign: int = 1) -> None:
        """Do `add` for bundles of one flow, in constant time unless they are fragments."""
        flow = run[0].flow
        if flow.service != TRAFFIC_SERVICE or flow.assembly_id:
            weight = sum([bundle.size for bundle in run]) / flow.total_bytes if flow.total_bytes else len(run)
            if flow.service == TRAFFIC_SERVICE:
                self.excess[counter] += sign * (len(run) - weight)
            else:
                self.excess[counter] += sign * len(run)
                self.application[counter] += sign * weight

    def recount_stored(self, bundles: Iterable[Bundle]) -> None:
        """Recompute the "stored" corrections from `bundles`, the entire buffer, after a restart."""
        self.excess.pop("stored", None)
        self.application.pop("stored", None)
        self.add("stored", bundles)

    def count_scenario(self, counter: str, total: int) -> int:
        """Return the scenario's share of `total`, which is the value of `counter` in `BundleCounters`."""
        return _round_up(total - self.excess.get(counter, 0))

    def count_application(self, counter: str) -> int:
        """Return the value of `counter` for the bundles outside the scenario's traffic."""
        return _round_up(self.application.get(counter, 0))

    def to_plain(self) -> dict[str, dict[str, float]]:
        return {"excess": dict(self.excess), "application": dict(self.application)}

    @classmethod
    def from_plain(cls, plain: dict[str, dict[str, float]]) -> Self:
        return cls(**{name: defaultdict(float, counts) for name, counts in plain.items()})
