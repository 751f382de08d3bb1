"""PRoPHET: a neighbour gets a replica if it has the higher delivery predictability for the destination.

Equation numbers are those of RFC 6693, section 2.1.2.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.routing.router import Router
from dtnd.agent.schema_types import Finite, Probability, SmallCount, Unsigned
from dtnd.scenario.model import Period, Share, Table, TimerPeriod

_ENTRIES_PER_PAGE = 80
"""A page is one message. An entry takes 14 bytes."""
_MIN_PREDICTABILITY = 1e-100
"""Aging removes an entry that falls to this value."""
_MAX_QUERIES = 4
"""A neighbour that has sent no table after this many queries is assumed to run another router."""
P_ENCOUNTER_FIRST, P_FIRST_THRESHOLD, DELTA = 0.5, 0.1, 0.01
"""The values that RFC 6693 recommends."""


@dataclass(slots=True)
class _NeighbourTable:
    """A neighbour's delivery predictabilities by destination, aged to `aged_time`."""

    exchange_id: float
    aged_time: float
    page_count: int
    received_pages: set[int] = field(default_factory=set)
    predictabilities: dict[int, float] = field(default_factory=dict)


def _validate_columns(body: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(body[4]) != len(body[5]):
        raise ValueError(f"{len(body[4])} nodes but {len(body[5])} predictabilities")
    return body


class Prophet(Router):
    state_schema = Annotated[
        tuple[Finite, Finite, SmallCount, SmallCount, tuple[Unsigned, ...], tuple[Probability, ...]],
        AfterValidator(_validate_columns),
    ]
    """The exchange id, the send time, the page index, the page count, destinations and predictabilities."""

    class Settings(Table):
        equations: Literal["original", "rfc6693"] = "original"
        """With "original", transitive predictability is added, as in the ONE simulator; "rfc6693" takes the
        maximum."""
        p_encounter: Share = 0.75
        """Predictability gained by an encounter."""
        beta: Share = 0.25
        """Scaling constant of transitivity: the weight of a neighbour's predictabilities."""
        gamma: Annotated[float, Field(gt=0, le=1)] = 0.98
        """Aging constant: the fraction of a predictability that remains after `time_unit`."""
        time_unit: Period = 30.0
        """Seconds over which a predictability decays by `gamma`."""
        typical_interval: Period = 1800.0
        """With "rfc6693", `p_encounter` is scaled down for encounters that are closer together than this."""
        refresh: TimerPeriod = 300.0
        """Interval at which an open contact counts as a new encounter."""

    settings: Settings
    replicates = True

    def setup(self) -> None:
        self.predictabilities: dict[int, float] = {}
        """This node's delivery predictabilities by destination, aged to `_aged_time`."""
        self._aged_time: float | None = None
        self._encounter_times: dict[int, float] = {}
        self._exchange_ids: dict[int, float] = {}
        """By neighbour, the start time of the current exchange. The receiver applies a repeated page once."""
        self._neighbour_tables: dict[int, _NeighbourTable] = {}
        self._outdated_neighbours: set[int] = set()
        """The neighbours whose copy of this node's table lacks a new destination."""

    def _compute_decay(self, elapsed_s: float) -> float:
        return float(self.settings.gamma ** (max(0.0, elapsed_s) / self.settings.time_unit))

    def _age_predictabilities(self, now: float) -> None:
        """Apply Equation 2 for the time since the previous call."""
        if self._aged_time is not None and now > self._aged_time:
            decay = self._compute_decay(now - self._aged_time)
            self.predictabilities = {
                node: aged
                for node, p in self.predictabilities.items()
                if (aged := p * decay) > _MIN_PREDICTABILITY
            }
        self._aged_time = now

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        settings, number = self.settings, neighbour.number
        self._age_predictabilities(now)
        if number not in self.predictabilities:
            self._schedule_updates(number, now)
        p_old = self.predictabilities.get(number, 0.0)
        if settings.equations == "original":
            self.predictabilities[number] = p_old + (1 - p_old) * settings.p_encounter
        elif p_old < P_FIRST_THRESHOLD:
            self.predictabilities[number] = P_ENCOUNTER_FIRST
        else:
            interval = now - self._encounter_times.get(number, now - settings.typical_interval)
            p_encounter = settings.p_encounter * min(1.0, interval / settings.typical_interval)
            self.predictabilities[number] = p_old + (1 - DELTA - p_old) * p_encounter  # Equation 1
        self._encounter_times[number] = self._exchange_ids[number] = now
        self.node.timers.set(
            ("prophet", number), now + settings.refresh, partial(self._repeat_encounter, neighbour)
        )

    def _repeat_encounter(self, neighbour: Neighbour, now: float) -> None:
        self.on_contact(neighbour, now)
        self.on_greeting(neighbour, now)

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        self._neighbour_tables.pop(neighbour.number, None)
        self.node.timers.cancel(("prophet", neighbour.number))

    def _schedule_updates(self, origin: int, now: float) -> None:
        """Announce a destination learned from `origin` to the other active neighbours before the refresh."""
        self._outdated_neighbours |= self.node.active_neighbours.keys() - {origin}
        if self._outdated_neighbours:
            self.node.timers.advance_deadline(
                "prophet", now + self.node.processing_margin_s, self._send_updates
            )

    def _send_updates(self, now: float) -> None:
        for number in sorted(self._outdated_neighbours & self.node.active_neighbours.keys()):
            self._exchange_ids[number] = now
            self.on_greeting(self.node.active_neighbours[number], now)
        self._outdated_neighbours.clear()

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        """Send this node's table in pages. An empty table is one page."""
        if neighbour.window is None:
            return
        self._age_predictabilities(now)
        nodes, values = list(self.predictabilities), list(self.predictabilities.values())
        starts = range(0, max(1, len(nodes)), _ENTRIES_PER_PAGE)
        for page_index, start in enumerate(starts):
            columns = nodes[start : start + _ENTRIES_PER_PAGE], values[start : start + _ENTRIES_PER_PAGE]
            self.tell(
                neighbour, (self._exchange_ids[neighbour.number], now, page_index, len(starts), *columns)
            )

    @staticmethod
    def filter_state(body: Any, node_numbers: Container[int]) -> Any:
        rows = [row for row in zip(*body[4:], strict=True) if row[0] in node_numbers]
        return (*body[:4], tuple(row[0] for row in rows), tuple(row[1] for row in rows))

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        """Apply transitivity to one page of the neighbour's table, unless it is stale or a duplicate."""
        exchange_id, send_time, page_index, page_count, nodes, values = body
        table = self._neighbour_tables.get(neighbour.number)
        if table is None or exchange_id > table.exchange_id:
            table = self._neighbour_tables[neighbour.number] = _NeighbourTable(exchange_id, now, page_count)
        if exchange_id < table.exchange_id or page_index in table.received_pages:
            return
        table.received_pages.add(page_index)
        self._age_predictabilities(now)
        local, remote, initial_count = (
            self.predictabilities,
            table.predictabilities,
            len(self.predictabilities),
        )
        weight = local.get(neighbour.number, 0.0) * self.settings.beta
        transit_decay = self._compute_decay(now - send_time)
        table_decay = self._compute_decay(now - table.aged_time) or 1.0
        # The neighbour applies this node's table in the same way, so its updated values are computed too.
        for node, value in zip(nodes, values, strict=True):
            p_local, p_remote = local.get(node, 0.0), value * transit_decay
            if self.settings.equations == "original":
                local[node] = p_local + (1 - p_local) * weight * p_remote
                remote[node] = (p_remote + (1 - p_remote) * weight * p_local) / table_decay
            else:
                local[node] = max(p_local, weight * p_remote)  # Equation 3
                remote[node] = p_remote / table_decay
        local.pop(self.node.number, None)
        if weight and len(local) > initial_count:
            self._schedule_updates(neighbour.number, now)
        self.reconsider(neighbour)

    def _get_neighbour_table(self, neighbour: Neighbour) -> tuple[dict[int, float], float]:
        """Return the predictabilities of `neighbour`, and the factor that ages them to `_aged_time`."""
        table = self._neighbour_tables.get(neighbour.number)
        return (
            (table.predictabilities, self._compute_decay((self._aged_time or 0.0) - table.aged_time))
            if table
            else ({}, 1.0)
        )

    def forwards(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        remote, decay = self._get_neighbour_table(neighbour)
        destination = bundle.flow.destination
        return remote.get(destination, 0.0) * decay > self.predictabilities.get(destination, 0.0)

    def candidates(self, neighbour: Neighbour) -> Iterable[Bundle]:
        """Return the bundles to forward, by descending predictability of `neighbour`: the RFC's GRTRMax."""
        (remote, decay), local = self._get_neighbour_table(neighbour), self.predictabilities
        sort_keys = {node: -p for node, p in remote.items() if p * decay > local.get(node, 0.0)}
        sort_keys[neighbour.number] = -1.0
        bundles = [bundle for bundle in self.node.buffer if bundle.flow.destination in sort_keys]
        return sorted(bundles, key=lambda bundle: sort_keys[bundle.flow.destination])

    def fill_transfer(self, transfer: Transfer, now: float) -> None:
        neighbour = transfer.neighbour
        table = self._neighbour_tables.get(neighbour.number)
        is_incomplete = table is None or len(table.received_pages) < table.page_count
        if is_incomplete and neighbour.can_respond and neighbour.query_count < _MAX_QUERIES:
            self.node.schedule_query(neighbour, now)
        super().fill_transfer(transfer, now)

    def save(self) -> Any:
        return {str(node): p for node, p in self.predictabilities.items()}

    def restore(self, saved: Any) -> None:
        self.predictabilities = {int(node): float(p) for node, p in saved.items()}
