"""Q-routing and dual reinforcement Q-routing. Equation numbers are those of the Accelerated Ants paper."""

from collections.abc import Container
from typing import Annotated, Any, ClassVar

from pydantic import Field

from dtnd.agent.bundle import Bundle, Neighbour, Note, Transfer, get_flow_and_note, split_runs
from dtnd.agent.routing.next_hop import NextHopRouter, NextHopSettings
from dtnd.agent.schema_types import NonNegative, Unsigned
from dtnd.agent.totals import compute_ewma

LearningRate = Annotated[float, Field(gt=0, le=1)]

_ENTRIES_PER_MESSAGE = 50
"""An entry takes at most 24 bytes."""
_MIN_HOP_TIME_S = 0.001
"""With a hop time of zero, a loop would cost no more than a direct path."""


class QRouting(NextHopRouter):
    """Selects the neighbour with the minimum estimated delivery time. Ties are broken at random."""

    state_schema = tuple[tuple[Unsigned, NonNegative, NonNegative], ...]
    """Entries of a destination, the estimated delivery time, and the size of the bundle that prompted it."""

    class Settings(NextHopSettings):
        alpha: LearningRate = 0.5
        """Learning rate of Equation 3."""

    settings: Settings

    def setup(self) -> None:
        self.q_table: dict[int, dict[int, float]] = {}
        """By neighbour and destination, the estimated delivery time in seconds. A missing entry is zero."""
        self._pending_estimates: dict[Neighbour, dict[int, int]] = {}
        """By neighbour and destination, the size of a received bundle for which no estimate is sent yet."""

    def _get_q_values(self, destination: int, neighbours: list[int]) -> list[float]:
        return [
            self.q_table[number].get(destination, 0.0) if number in self.q_table else 0.0
            for number in neighbours
        ]

    def choose(self, destination: int, previous: int, neighbours: list[int]) -> int:
        values = self._get_q_values(destination, neighbours)
        min_value = min(values)
        return self.node.random.choice(
            [number for number, value in zip(neighbours, values, strict=True) if value == min_value]
        )

    def reset_neighbour(self, number: int) -> None:
        self.q_table.pop(number, None)

    def _estimate_delivery_time(self, destination: int) -> float:
        """Return the seconds from arrival here to `destination`: the hold time plus t of Equation 2 or 4."""
        if destination == self.node.number:
            return 0.0
        active = self.node.active_neighbours
        next_hops = [destination] if self.settings.direct and destination in active else list(active)
        return self.hold_time_s + min(self._get_q_values(destination, next_hops), default=0.0)

    def _update_q_value(
        self, neighbour: Neighbour, destination: int, estimate_s: float, size: int, learning_rate: float
    ) -> None:
        """Apply Equation 3 or 5 to the `estimate_s` of `neighbour`, plus the hop time of `size` bytes."""
        if window := neighbour.window:
            hop_time_s = max(_MIN_HOP_TIME_S, window.delay + size * 8 / window.rate)
            row = self.q_table.setdefault(neighbour.number, {})
            row[destination] = compute_ewma(learning_rate, hop_time_s + estimate_s, row.get(destination, 0.0))

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        if sender and bundles[0].flow.destination in self.node.topology.names:
            self._pending_estimates.setdefault(sender, {})[bundles[0].flow.destination] = bundles[0].size
            # The timer batches the estimates for a whole block into one message.
            self.node.timers.advance_deadline("estimates", now, self._send_estimates)

    def _send_estimates(self, now: float) -> None:
        for neighbour, sizes in self._pending_estimates.items():
            entries = [(node, self._estimate_delivery_time(node), size) for node, size in sizes.items()]
            for start in range(0, len(entries), _ENTRIES_PER_MESSAGE):
                self.tell(neighbour, entries[start : start + _ENTRIES_PER_MESSAGE])
        self._pending_estimates.clear()

    @staticmethod
    def filter_state(body: Any, node_numbers: Container[int]) -> Any:
        return tuple(row for row in body if row[0] in node_numbers)

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        for destination, estimate_s, size in body:
            self._update_q_value(neighbour, destination, estimate_s, size, self.settings.alpha)

    def save(self) -> Any:
        return {
            str(number): {str(node): q for node, q in row.items()} for number, row in self.q_table.items()
        }

    def restore(self, saved: Any) -> None:
        self.q_table = {
            int(number): {int(node): float(q) for node, q in row.items()} for number, row in saved.items()
        }


class DrqRouting(QRouting):
    """Adds backward exploration: a bundle carries its sender's estimated delivery time to its source."""

    mark_schemas: ClassVar = {"back": tuple[Unsigned, NonNegative]}
    """The node that made the estimate, and the estimate in seconds."""

    class Settings(QRouting.Settings):
        beta: LearningRate = 0.5
        """Learning rate of Equation 5, for the reverse path."""

    settings: Settings

    def on_send(self, transfer: Transfer, now: float) -> None:
        notes: list[Note] = []
        for run in split_runs(transfer.bundles, get_flow_and_note):
            mark = self.node.number, self._estimate_delivery_time(run[0].source)
            notes += [transfer.notes[len(notes)].marked(back=mark)] * len(run)
        transfer.notes = notes

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        super().on_stored(bundles, sender, now)
        first = bundles[0]
        # A node that runs another router forwards an earlier node's mark, which must be ignored.
        author, estimate_s = first.note.marks.get("back", (0, 0.0))
        is_remote_source = first.source != self.node.number and first.source in self.node.topology.names
        if sender and is_remote_source and author == sender.number:
            self._update_q_value(sender, first.source, estimate_s, first.size, self.settings.beta)
