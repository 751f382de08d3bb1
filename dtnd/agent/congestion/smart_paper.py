"""Smart-DTN-CC as its paper describes it. Lossy: it discards live bundles. For reproduction and comparison.

docs/algorithms.md lists our interpretations where the paper is ambiguous.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import Field

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion import actions
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.congestion.learning import QTable, Wolf, compute_boltzmann_probabilities, sample_action
from dtnd.agent.congestion.notifications import CongestionNotifications
from dtnd.agent.congestion.ranking import Ranking
from dtnd.agent.congestion.states import NC, REWARD, C, StateMachine
from dtnd.agent.totals import compute_ewma
from dtnd.scenario.model import Period, Share, Table
from dtnd.scenario.units import Bytes
from dtnd.wire.messages import Dcn

K = 2
"""The factor by which A1 and A10 change the generation period."""
_MAX_PERIOD_EXPONENT = 1000


class ContactMap:
    """Predicts contacts by Equation 14, applied to gaps: an average of contact times lies in the past."""

    def __init__(self, weight: float) -> None:
        self._weight = weight
        self._last_times: dict[int, float] = {}
        self._mean_gaps: dict[int, float] = {}

    def record_contact(self, number: int, now: float) -> None:
        if number in self._last_times:
            gap = now - self._last_times[number]
            self._mean_gaps[number] = compute_ewma(self._weight, gap, self._mean_gaps.get(number, gap))
        self._last_times[number] = now

    def predict_next_contact(self) -> float | None:
        """Return the earliest predicted contact time, or None until some neighbour was met twice."""
        return min((self._last_times[number] + gap for number, gap in self._mean_gaps.items()), default=None)


class SmartPaper(Controller):
    class Settings(Table):
        selection: Literal["boltzmann", "wolf"] = "boltzmann"
        """Action selection rule."""
        gamma: Share = 0.2
        """Discount factor of Equation 2."""
        alpha: Share = 0.8
        """Weight of the newest sample in the moving average of buffer occupancy (Equation 13)."""
        threshold: Share = 0.6
        """Buffer occupancy below which a node is non-congested."""
        contact_weight: Share = 0.5
        """Weight of the newest gap between contacts in their moving average (lambda in Equation 14)."""
        temperature: Annotated[float, Field(gt=0)] = 1.0
        """Boltzmann temperature of Equation 6."""
        gamma_min: Annotated[float, Field(gt=0, lt=1)] = 0.1
        """WoLF's step size when losing."""
        icn_lifetime: Period = 600.0
        """Seconds for which an ICN stays valid."""
        largest_message: Bytes = 100_000
        """Bytes that must be free at the start of a contact for a node not to be congested."""
        discard_when_uncongested: bool = True
        """Whether A4, `discard-old`, is allowed in the non-congested state."""
        drop_oldest_fallback: bool = False
        """Whether to apply A7, instead of declining the arrival, if the chosen action freed too little."""
        longest_period: Annotated[float, Field(ge=1)] | None = None
        """Maximum generation period, as a multiple of the nominal one. If set, the minimum is 1."""

    settings: Settings
    advertises = True
    sees_every_arrival = True
    state = NC

    def setup(self) -> None:
        settings = self.settings
        allowed = dict(actions.ALLOWED_ACTIONS)
        if not settings.discard_when_uncongested:
            allowed[NC] = tuple(action for action in allowed[NC] if action != actions.A4)
        self.table = QTable(allowed, settings.gamma)
        self.wolf = Wolf(allowed, settings.gamma_min)
        self.machine = StateMachine(settings.alpha, settings.threshold)
        self.contacts = ContactMap(settings.contact_weight)
        self.notifications = CongestionNotifications(self.node, settings.icn_lifetime)
        self._expiry_ranking = Ranking(self.node, attrgetter("expires"))
        self._period_exponent = 0.0
        self._previous_step: tuple[str, str] | None = None
        """The state and action of the previous step."""
        self._tables: dict[str, dict[str, dict[str, Any]]] = {
            "q": self.table.q,
            "visits": self.table.visit_counts,
            "wolf": self.wolf.rho,
        }
        """The learned state, by its key in `save`."""
        self._action_handlers: dict[str, Callable[[int, float], object]] = {
            actions.A1: lambda size, now: self._scale_period(+1),
            actions.A2: lambda size, now: self.notifications.broadcast_message(
                self.notifications.build_icn(self.state == C, now)
            ),
            actions.A3: lambda size, now: self.node.expire_bundles(now),
            actions.A4: self._discard_old,
            actions.A5: self._discard_random,
            actions.A6: self._discard_before_next_contact,
            actions.A7: self._discard_oldest_until_space,
            actions.A8: self._migrate_bundles,
            actions.A9: lambda size, now: self.notifications.broadcast_message(Dcn()),
            actions.A10: lambda size, now: self._scale_period(-1),
            # Receiving and forwarding continue whichever action is chosen.
            actions.A11: lambda size, now: None,
            actions.A12: lambda size, now: None,
        }

    def admit(self, bundle: Bundle, now: float) -> bool:
        self.run_learning_step(bundle.size, now)
        if self.settings.drop_oldest_fallback:
            self._discard_oldest_until_space(bundle.size, now)
        return True

    def on_contact(self, neighbour: Neighbour, now: float) -> None:
        self.contacts.record_contact(neighbour.number, now)
        self.run_learning_step(min(self.settings.largest_message, self.node.buffer.capacity), now)

    def permit(self, bundles: list[Bundle], transfer: Transfer, now: float) -> int:
        is_last_hop = bundles[0].destination == transfer.neighbour.number
        return (
            len(bundles) if is_last_hop or not self.notifications.is_blocked(transfer.neighbour, now) else 0
        )

    def run_learning_step(self, size: int, now: float) -> None:
        """Reward the previous action by the current state, then choose and apply one (Algorithm 1).

        The node is congested if `size` bytes do not fit.
        """
        buffer = self.node.buffer
        self.state = state = self.machine.update_state(
            buffer.used_bytes / buffer.capacity, size > buffer.free_bytes
        )
        if self._previous_step:
            self.reward += REWARD[state]
            self.table.update(*self._previous_step, REWARD[state], state)
            self.wolf.update(*self._previous_step, REWARD[state])
        if self.settings.selection == "wolf":
            action = sample_action(self.wolf.rho[state], self.node.random)
        else:
            action = sample_action(
                compute_boltzmann_probabilities(self.table.q[state], self.settings.temperature),
                self.node.random,
            )
        self._previous_step = state, action
        self.node.count_action(action)
        self._action_handlers[action](size, now)

    def _scale_period(self, exponent: int) -> None:
        """Multiply the generation period by `K ** exponent`, within its limits."""
        max_period = self.settings.longest_period
        low, high = (
            (0, math.log(max_period, K)) if max_period else (-_MAX_PERIOD_EXPONENT, _MAX_PERIOD_EXPONENT)
        )
        self._period_exponent = min(high, max(low, self._period_exponent + exponent))
        # A source never creates more than its application offers.
        self.period = K ** max(0.0, self._period_exponent)

    def _discard_old(self, size: int, now: float) -> None:
        self.node.drop(self._expiry_ranking.select_lowest(1), "discard-old", now)

    def _discard_random(self, size: int, now: float) -> None:
        if bundles := list(self.node.droppable()):
            self.node.drop([self.node.random.choice(bundles)], "discard-random", now)

    def _discard_before_next_contact(self, size: int, now: float) -> None:
        self.node.expire_bundles(now)
        if (time := self.contacts.predict_next_contact()) and time >= self.node.buffer.next_expiry:
            victims = [bundle for bundle in self.node.droppable() if bundle.expires <= time]
            self.node.drop(victims, "discard-before-next-contact", now)

    def _discard_oldest_until_space(self, size: int, now: float) -> None:
        self.node.make_room(
            size, self._expiry_ranking.select_lowest(size - self.node.buffer.free_bytes), "buffer-full", now
        )

    def _migrate_bundles(self, size: int, now: float) -> None:
        """Move random bundles to random neighbours that can store them, until `size` bytes will be free."""
        node = self.node
        missing_bytes = size - node.buffer.free_bytes
        free_bytes = {
            n: n.free_bytes - n.in_flight_bytes - sum(b.size for b in n.migration_queue)
            for n in node.active_neighbours.values()
        }
        bundles = list(node.droppable()) if free_bytes else []
        node.random.shuffle(bundles)
        for bundle in bundles:
            if missing_bytes <= 0:
                return
            if candidates := [
                n for n in free_bytes if free_bytes[n] >= bundle.size and bundle.id not in n.known_ids
            ]:
                target = node.random.choice(candidates)
                node.migrate([bundle], target)
                free_bytes[target] -= bundle.size
                missing_bytes -= bundle.size

    def q_values(self) -> dict[str, float]:
        return {f"{state}/{action}": q for state, row in self.table.q.items() for action, q in row.items()}

    def save(self) -> Any:
        return deepcopy(self._tables)

    def restore(self, saved: Any) -> None:
        """Load a result of `save`, ignoring the actions that the current settings do not allow."""
        for key, table in self._tables.items():
            convert = int if key == "visits" else float
            for state, row in table.items():
                row |= {a: convert(value) for a, value in saved[key].get(state, {}).items() if a in row}
