"""Ants routing and Accelerated Ants: an arriving bundle reinforces the reverse path to the nodes it visited.

Equation numbers are those of Matsuo and Mori, "Accelerated Ants Routing in Dynamic Networks".
"""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import Field

from dtnd.agent.bundle import MAX_PATH_LENGTH, Bundle, Neighbour, Transfer
from dtnd.agent.routing.next_hop import NextHopRouter, NextHopSettings
from dtnd.agent.routing.router import map_notes
from dtnd.agent.schema_types import Finite, Unsigned
from dtnd.scenario.model import Period

StepCount = Annotated[int, Field(ge=0, le=MAX_PATH_LENGTH)]

_MIN_PROBABILITY = 1e-9
"""Prevents the probabilities of all remaining neighbours from underflowing to zero in a long run."""


class Ants(NextHopRouter):
    """Selects the next hop at random, with the learned probabilities as weights."""

    mark_schemas: ClassVar = {"visits": tuple[tuple[Unsigned, Finite], ...]}
    """With `hop_time`, the last `backward_steps` nodes of the path, each with its time of sending."""

    class Settings(NextHopSettings):
        no_return: bool = False
        """Whether to exclude the previous hop, unless it is the only neighbour."""
        backward_steps: StepCount = 0
        """N of backward exploration, at most 32: an arrival reinforces the routes to the last N nodes of its
        path, besides its source."""
        k: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
        """Learning rate: the reinforcement is k / f(c), for the path cost c."""
        power: Annotated[float, Field(ge=0, le=8)] = 1.0
        """f(c) is c to this power."""
        hop_time: Period | None = None
        """If set, c is the elapsed time in units of this period. Otherwise c is the hop count."""

    settings: Settings

    def setup(self) -> None:
        self.probabilities: dict[int, dict[int, float]] = {}
        """By destination and neighbour. Only the ratios between the active neighbours matter."""

    def _get_weights(self, destination: int, neighbours: Iterable[int]) -> list[float]:
        """Return the probability of each of `neighbours`. One without an entry gets the uniform value."""
        row, uniform = self.probabilities.get(destination, {}), 1 / max(1, len(self.node.active_neighbours))
        return [row.get(number, uniform) for number in neighbours]

    def choose(self, destination: int, previous: int, neighbours: list[int]) -> int:
        if self.settings.no_return:
            neighbours = [number for number in neighbours if number != previous] or neighbours
        return self.node.random.choices(neighbours, self._get_weights(destination, neighbours))[0]

    def reset_neighbour(self, number: int) -> None:
        for row in self.probabilities.values():
            row.pop(number, None)

    def _reinforce_route(self, origin: int, sender: int, cost: float) -> None:
        """Raise the probability of `sender` as next hop to `origin`: Equations 6 to 8, and 9 to 11."""
        delta = self.settings.k / max(1.0, cost) ** self.settings.power
        neighbours = list(self.node.active_neighbours)
        if sender not in self.node.active_neighbours:
            if self.settings.memory == "reset":
                return
            neighbours.append(sender)
        weights = self._get_weights(origin, neighbours)
        scale, row = sum(weights) * (1 + delta), self.probabilities.setdefault(origin, {})
        for number, weight in zip(neighbours, weights, strict=True):
            row[number] = max(_MIN_PROBABILITY, weight / scale)
        row[sender] += delta / (1 + delta)

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        if sender is None:
            return
        first, settings = bundles[0], self.settings
        note, step_count = first.note, settings.backward_steps
        # For a node that was visited twice, the cost of the later visit replaces the earlier one.
        if settings.hop_time is None:
            recent_nodes = note.path[-step_count:] if step_count else ()
            costs: dict[int, float] = {first.flow.source: note.hops}
            costs.update(zip(recent_nodes, range(len(recent_nodes), 0, -1), strict=True))
        else:
            visits = [
                (first.flow.source, first.created),
                *(note.marks.get("visits", ())[-step_count:] if step_count else ()),
            ]
            costs = {node: (now - time) / settings.hop_time for node, time in visits}
        for origin, cost in costs.items():
            if origin != self.node.number and origin in self.node.topology.names:
                self._reinforce_route(origin, sender.number, cost)

    def on_send(self, transfer: Transfer, now: float) -> None:
        if self.settings.hop_time and (step_count := self.settings.backward_steps):
            visit = self.node.number, now
            transfer.notes = map_notes(
                lambda note: note.marked(visits=(*note.marks.get("visits", ()), visit)[-step_count:]),
                transfer.notes,
            )

    def save(self) -> Any:
        return {
            str(node): {str(number): p for number, p in row.items()}
            for node, row in self.probabilities.items()
        }

    def restore(self, saved: Any) -> None:
        self.probabilities = {
            int(node): {int(number): max(_MIN_PROBABILITY, float(p)) for number, p in row.items()}
            for node, row in saved.items()
        }


class AcceleratedAnts(Ants):
    """Ants routing with the no-return rule and N-step backward exploration enabled."""

    class Settings(Ants.Settings):
        no_return: bool = True
        """As for `ants`."""
        backward_steps: StepCount = 2
        """As for `ants`."""
