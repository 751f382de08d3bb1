"""The cases of the rate-control study. Each is a scenario with two nodes and one link."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from random import Random
from typing import Any, NamedTuple

from dtnd.errors import UserError, format_suggestion
from dtnd.study.compare.experiment import MAX_RUNS

NAME = "rate-control"
TITLE = "TCP Reno and BBR on real kernels, against LTP's rate controls (needs root)"

DEFAULT_SEED_COUNT = 2
_LINK_RATE = 2e6
_BULK_BYTES, URGENT_BYTES = 20_000, 500
DEADLINE_SLACK_S = 2.0
"""An urgent bundle's deadline is the link's delay plus this."""

_PLANNED_RATE = f"{_LINK_RATE:.0f} bit/s"
SENDERS: dict[str, dict[str, Any]] = {
    "tcp-reno": {"transport": "tcp-reno", "rate": _PLANNED_RATE},
    "tcp-bbr": {"transport": "tcp-bbr", "rate": _PLANNED_RATE},
    "planned": {"rate_control": "planned", "rate": _PLANNED_RATE},
    "ensemble-paper": {"rate_control": "ensemble-paper", "rate": _PLANNED_RATE},
    # Like the kernel's algorithms, these two must discover the link's rate.
    "ensemble": {"rate_control": "ensemble"},
    "delay-threshold": {"rate_control": "delay-threshold"},
}
_DELAYS = {"20ms": (0.02, 30.0), "300ms": (0.3, 60.0), "1s": (1.0, 90.0)}
"""The one-way delay and the duration of the traffic, in seconds."""
SHARED = "shared"
"""The link on which the sender competes with a Reno flow."""
_DIMENSIONS = {
    "sender": list(SENDERS),
    "delay": list(_DELAYS),
    "link": ["steady", "lossy", "drops", "lossy-drops", SHARED],
}


class Case(NamedTuple):
    """One run of the study. The field names are columns of runs.csv."""

    sender: str
    delay: str
    link: str
    seed: int

    @property
    def delay_s(self) -> float:
        return _DELAYS[self.delay][0]

    @property
    def traffic_start_s(self) -> float:
        """Late enough for the TCP, TLS and TCPCL handshakes to complete."""
        return 1 + 10 * self.delay_s

    @property
    def contact_end_s(self) -> float:
        """A shared link runs for at least a minute, which a Reno flow needs to converge."""
        return self.traffic_start_s + max(_DELAYS[self.delay][1], 60 * (self.link == SHARED))

    def build_rate_schedule(self) -> list[tuple[float, float, float]]:
        """Return `(start, end, bit/s)` for each interval. The two capacity drops depend only on the seed."""
        start, end = self.traffic_start_s, self.contact_end_s
        if "drops" not in self.link:
            return [(0, end, _LINK_RATE)]
        random, duration = Random(f"drops {self.seed}"), end - start
        first, second = (start + duration * random.uniform(low, low + 0.1) for low in (0.2, 0.6))
        times = [0, first, first + 0.2 * duration, second, second + 0.2 * duration, end]
        factors = [1, random.uniform(0.3, 0.6), 1, random.uniform(0.3, 0.6), 1]
        return [
            (*interval, round(_LINK_RATE * factor))
            for interval, factor in zip(pairwise(times), factors, strict=True)
        ]

    def compute_capacity_bytes(self) -> float:
        """Return the bytes that the link can carry from the start of the traffic on."""
        return sum(
            (end - max(start, self.traffic_start_s)) * rate / 8
            for start, end, rate in self.build_rate_schedule()
        )

    def build_scenario(self) -> dict[str, Any]:
        actual = [
            {"start": start, "end": end, "rate": f"{rate:.0f} bit/s"}
            for start, end, rate in self.build_rate_schedule()
        ]
        link = {"between": ["a", "b"], "delay": self.delay_s, "loss": 0.01 * ("lossy" in self.link)}
        flow = {"from": "a", "to": "b", "start": self.traffic_start_s}
        bulk_count = int(1.1 * _LINK_RATE / 8 * (self.contact_end_s - self.traffic_start_s) / _BULK_BYTES)
        urgent_end = self.contact_end_s - DEADLINE_SLACK_S
        return {
            "duration": self.contact_end_s + self.delay_s + 1,
            "seed": self.seed,
            "defaults": {"metrics_port": 0},
            "nodes": {"a": {}, "b": {}},
            "links": [link | {"actual": actual} | SENDERS[self.sender]],
            "traffic": [
                flow | {"size": _BULK_BYTES, "interval": 0, "count": bulk_count},
                flow | {"size": URGENT_BYTES, "interval": 1, "priority": "urgent", "end": urgent_end},
            ],
        }


def select_cases(selection: Mapping[str, Sequence[Any]], seeds: Sequence[int]) -> list[Case]:
    """Return the cases for `seeds`, restricted to the values in `selection` (the `--vary` options).

    Unless `selection` names senders, only `ensemble` runs on the shared link.
    """
    for key, values in selection.items():
        if key not in _DIMENSIONS:
            raise UserError(
                f"--vary {key}: this study has no such dimension; {format_suggestion(key, _DIMENSIONS)}"
            )
        for value in map(str, values):
            if value not in _DIMENSIONS[key]:
                raise UserError(
                    f"--vary {key}: '{value}' is unknown; {format_suggestion(value, _DIMENSIONS[key])}"
                )
    senders, delays, links = (
        [value for value in values if value in selection.get(key, values)]
        for key, values in _DIMENSIONS.items()
    )
    if len(senders) * len(delays) * len(links) * len(seeds[: MAX_RUNS + 1]) > MAX_RUNS:
        raise UserError(f"--seeds: that makes more than {MAX_RUNS:,} runs, which is the limit; use fewer")
    return [
        Case(sender, delay, link, seed)
        for seed, delay, link, sender in product(seeds, delays[::-1], links, senders)
        if link != SHARED or sender == "ensemble" or "sender" in selection
    ]
