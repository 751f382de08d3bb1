"""RRCC, retiring replicants: a limit on replicas per encounter, adapted to the drops of nearby nodes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion.none import DropFirstReceived
from dtnd.agent.schema_types import Unsigned
from dtnd.agent.totals import compute_ewma
from dtnd.scenario.model import Share, Table, TimerPeriod


@dataclass(slots=True)
class _Encounter:
    start_time: float
    budget: int


class Rrcc(DropFirstReceived):
    state_schema = tuple[Unsigned, Unsigned]

    class Settings(Table):
        initial_limit: Annotated[int, Field(ge=1)] = 1
        """Replicas allowed in the first encounter."""
        increase: Annotated[int, Field(ge=0)] = 1
        """Added to the limit when congestion has not risen."""
        decrease: Annotated[float, Field(gt=0, le=1)] = 0.2
        """Multiplies the limit when congestion has risen."""
        alpha: Share = 0.9
        """The weight of the latest encounter in the congestion value."""
        renewal: TimerPeriod = 60.0
        """Seconds after which a contact that has exhausted its budget counts as a new encounter."""
        limit_deliveries: bool = False
        """Whether a bundle's last hop uses the budget too."""

    settings: Settings

    def setup(self) -> None:
        self.limit = self.settings.initial_limit
        self.congestion = 0.0
        """The congestion value CV: the moving average of drops per replication."""
        self._drop_count = self._replication_count = 0
        self._neighbour_counts: dict[int, tuple[int, int]] = {}
        """By neighbour, its last reported drop count and replication count."""
        self._encounters: dict[int, _Encounter] = {}

    def adapt_limit(self, drop_count: int, replication_count: int) -> None:
        """Update the congestion value, then raise the limit additively or lower it multiplicatively."""
        settings, previous = self.settings, self.congestion
        if replication_count:
            self.congestion = compute_ewma(settings.alpha, drop_count / replication_count, previous)
        has_risen = self.congestion > previous
        self.limit = (
            math.ceil(self.limit * settings.decrease) if has_risen else self.limit + settings.increase
        )

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        if sender:
            self._replication_count += len(bundles)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        if reason == "buffer-full":
            self._drop_count += len(bundles)

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        self._encounters[neighbour.number] = _Encounter(now, self.limit)

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        if self._drop_count or self._replication_count:
            self.tell(neighbour, (self._drop_count, self._replication_count))

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        self._neighbour_counts[neighbour.number] = body

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        del self._encounters[neighbour.number]
        self.node.timers.cancel(("rrcc", neighbour.number))
        drop_count, replication_count = self._neighbour_counts.pop(neighbour.number, (0, 0))
        upstream_count = sum([bundle.note.hops - 1 for bundle in self.node.buffer if bundle.note.hops])
        self.adapt_limit(
            drop_count + self._drop_count, replication_count + self._replication_count + upstream_count
        )
        self._drop_count = self._replication_count = 0

    def _renew_encounter(self, neighbour: Neighbour, now: float) -> None:
        """End the encounter with `neighbour` and start another, within the same contact."""
        self.on_greeting(neighbour, now)
        self.on_contact_end(neighbour, now)
        self.on_contact(neighbour, now)
        self.node.router.retry(neighbour)

    def permit(self, bundles: list[Bundle], transfer: Transfer, now: float) -> int:
        neighbour = transfer.neighbour
        is_last_hop = bundles[0].flow.destination == neighbour.number
        if transfer.is_move or (is_last_hop and not self.settings.limit_deliveries):
            return len(bundles)
        encounter = self._encounters[neighbour.number]
        count = min(len(bundles), encounter.budget)
        encounter.budget -= count
        if count < len(bundles) and (timer := ("rrcc", neighbour.number)) not in self.node.timers:
            self.node.timers.set(
                timer, encounter.start_time + self.settings.renewal, partial(self._renew_encounter, neighbour)
            )
        return count

    def save(self) -> Any:
        return {"limit": self.limit, "congestion": self.congestion}

    def restore(self, saved: Any) -> None:
        self.limit, self.congestion = max(1, int(saved["limit"])), float(saved["congestion"])
