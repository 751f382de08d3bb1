"""Without a plan: how likely this node is to meet each other node soon, relative to an average node's 1."""

from collections import Counter
from typing import Any

from dtnd.agent.node_view import NodeView

_IN_CONTACT_LIKELIHOOD = 100.0
_SIGHTING_TIME_SCALE_S = 350.0
"""A reported sighting of about this age doubles the likelihood."""
_SIGHTING_AGE_OFFSET_S = 50.0
"""Bounds the effect of a very recent sighting."""
_AGE_PER_HOP_S = 60.0
"""Added to a sighting's age by each node that relays it."""
_MAX_SIGHTING_AGE_S = 1500.0
_MAX_REPORT_ROWS = 80
"""The number that fits a datagram."""
_MIN_ENCOUNTERS = 20
_RANDOM_DISPERSION = 1.5
"""The variance-to-mean ratio of random encounter counts. It exceeds 1 because encounters cluster."""


class Encounters:
    def __init__(self, node: NodeView, is_learning: bool) -> None:
        self._node = node
        self._is_learning = is_learning
        self._sightings: dict[int, tuple[float, bool]] = {}
        """By node: when it was last nearby, and whether this node met it or only received a report."""
        self._counts: Counter[int] = Counter()
        self._mean_count = 0.0
        self._total_count = self._sum_of_squares = 0
        self._prior_count = 0.0
        """The pseudo-count added for every node. Zero while the counts are consistent with chance."""
        self._reports: dict[int, tuple[float, dict[int, float]]] = {}
        """By active neighbour: its likelihood for unlisted nodes, and that for each listed node."""

    def record_encounter(self, number: int, count: int = 1) -> None:
        """Add `count` encounters with node `number`, and refit the prior of the gamma-Poisson model."""
        if not self._is_learning:
            return
        self._sum_of_squares += count * (2 * self._counts[number] + count)
        self._counts[number] += count
        self._total_count += count
        node_count = len(self._node.topology.names) - 1
        mean = self._mean_count = self._total_count / node_count
        excess_variance = self._sum_of_squares / node_count - mean * mean - _RANDOM_DISPERSION * mean
        is_significant = excess_variance > 0 and self._total_count >= _MIN_ENCOUNTERS
        self._prior_count = mean * mean / excess_variance if is_significant else 0.0

    def record_contact_end(self, number: int, now: float) -> None:
        self._sightings[number] = now, True
        self._reports.pop(number, None)

    def _estimate_frequency(self, count: int) -> float:
        """Return the posterior mean encounter rate of a node met `count` times, relative to the average."""
        prior_count = self._prior_count
        return (prior_count + count) / (prior_count + self._mean_count) if prior_count else 1.0

    def estimate_likelihood(self, number: int, now: float) -> float:
        """Return the relative likelihood that this node meets node `number` soon.

        Only a reported sighting raises it: that node may be approaching, whereas one just met is receding.
        """
        if number in self._node.active_neighbours:
            return _IN_CONTACT_LIKELIHOOD
        likelihood = self._estimate_frequency(self._counts.get(number, 0))
        if (sighting := self._sightings.get(number)) and not sighting[1]:
            likelihood += (
                _SIGHTING_TIME_SCALE_S / (max(0.0, now - sighting[0]) + _SIGHTING_AGE_OFFSET_S)
            ) ** 1.5
        return likelihood

    def get_reported_likelihood(self, neighbour_number: int, number: int) -> float:
        """Return the likelihood of meeting node `number` that the neighbour reported, by default 1."""
        report = self._reports.get(neighbour_number)
        return report[1].get(number, report[0]) if report else 1.0

    def build_report(self, now: float) -> Any:
        """Return the likelihood for unlisted nodes, and rows of node, sighting age, likelihood in tenths."""
        ages = {
            number: now - time
            for number, (time, _) in self._sightings.items()
            if self._prior_count or now - time < _MAX_SIGHTING_AGE_S
        } | dict.fromkeys(self._node.active_neighbours, 0.0)
        rows = [(n, int(age), int(10 * self.estimate_likelihood(n, now))) for n, age in ages.items()]
        if len(rows) > _MAX_REPORT_ROWS:
            rows = sorted(rows, key=lambda row: -row[2])[:_MAX_REPORT_ROWS]
        return self._estimate_frequency(0), rows

    def merge_report(self, neighbour_number: int, report: Any, now: float) -> None:
        """Store a neighbour's `build_report`, and adopt its sightings where they are newer."""
        default, rows = report
        if neighbour_number in self._node.active_neighbours:
            self._reports[neighbour_number] = default, {n: max(default, tenths / 10) for n, _, tenths in rows}
        sightings, names = self._sightings, self._node.topology.names
        for number, age, _ in rows:
            time = now - _AGE_PER_HOP_S - age
            if (number not in sightings or time > sightings[number][0]) and number in names:
                sightings[number] = time, False

    def save(self) -> list[list[int]]:
        return [[number, count] for number, count in self._counts.items()]

    def restore(self, saved: list[list[int]]) -> None:
        for number, count in saved:
            if number in self._node.topology.names:
                self.record_encounter(number, int(count))
