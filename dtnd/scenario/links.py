"""Expands `[[links]]` tables into windows, and merges them with imported contacts into contact plans."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from random import Random
from typing import NamedTuple

from dtnd.scenario.model import Contact, Link, Node, Scenario, TransportSettings
from dtnd.scenario.packed import unpack_windows
from dtnd.scenario.plan import Pair, Plan, Window
from dtnd.scenario.validation import ErrorFactory

MAX_LINK_CONTACTS = 1_000_000
"""The limit on the contacts of one periodic link."""
MAX_TOTAL_CONTACTS = 5_000_000
"""The limit on the sum over all periodic links."""

NamedContacts = dict[tuple[str, str], list[Window]]
"""Windows by (sender name, receiver name)."""


class ContactSource(NamedTuple):
    """The contacts of the table `key`, "plan" or "mobility". `actual` may be `planned` itself."""

    key: str
    settings: TransportSettings
    planned: NamedContacts
    actual: NamedContacts


def _is_periodic(contacts: list[Contact] | str | None) -> bool:
    return isinstance(contacts, str) and contacts.lower() == "periodic"


def _generate_periodic_windows(link: Link, scenario: Scenario) -> list[Window]:
    """Return the `[periodic]` pattern at a seeded phase, up to the end of the plan period or of the run."""
    pattern, horizon = scenario.periodic, scenario.repeat or scenario.duration
    if pattern is None or horizon is None:
        raise ValueError("periodic contacts need a duration, and a [periodic] table with length and gap")
    period = pattern.length + pattern.gap
    if horizon / period > MAX_LINK_CONTACTS:
        raise ValueError(
            f"more than {MAX_LINK_CONTACTS:,} periodic contacts; lengthen the gap, or use 'repeat'"
        )
    # The phase is a fraction of the period, so a sweep over `gap` keeps the links' relative phases.
    phase = Random(f"phase {' '.join(sorted(link.directions[0]))} {scenario.seed}").random()
    starts = (round((cycle + phase) * period, 3) for cycle in range(-1, math.ceil(horizon / period)))
    max_end = scenario.repeat or math.inf
    return [
        Window(
            max(0.0, start), min(max_end, round(start + pattern.length, 6)), link.rate, link.delay, link.loss
        )
        for start in starts
        if -pattern.length < start < horizon
    ]


def _build_windows(link: Link, contacts: list[Contact] | str | None, scenario: Scenario) -> list[Window]:
    """Expand `contacts`, which is `link.contacts` or `link.actual`. Raise ValueError if it is invalid."""
    always_up = Window(0.0, math.inf, link.rate, link.delay, link.loss)
    if contacts is None:
        return [always_up]
    if _is_periodic(contacts):
        return _generate_periodic_windows(link, scenario)
    if isinstance(contacts, str):
        return unpack_windows(contacts, always_up)
    return [
        Window(
            contact.start,
            contact.end,
            link.rate if contact.rate is None else contact.rate,
            link.delay if contact.delay is None else contact.delay,
            link.loss if contact.loss is None else contact.loss,
        )
        for contact in contacts
    ]


class PlanBuilder:
    """Collects the windows and transport settings of every link direction.

    `get_node(name, key)` looks up a node that the table `key` refers to. Methods raise UserError for invalid
    input.
    """

    def __init__(
        self, scenario: Scenario, get_node: Callable[[str, str], Node], build_error: ErrorFactory
    ) -> None:
        self._scenario, self._get_node, self._build_error = scenario, get_node, build_error
        self._planned: dict[Pair, list[Window]] = {}
        self._actual: dict[Pair, list[Window]] = {}
        self.transport_settings: dict[Pair, TransportSettings] = {}
        self.link_keys: dict[Pair, str] = {}

    def _add_direction(
        self,
        ends: tuple[str, str],
        planned: list[Window],
        actual: list[Window],
        settings: TransportSettings,
        key: str,
    ) -> None:
        """Add windows to the direction `ends`. `settings` also apply to a reverse that has none."""
        pair = self._get_node(ends[0], key).id, self._get_node(ends[1], key).id
        # Directions and plans share equal lists, so a list must not be mutated.
        if pair in self._planned:
            planned, actual = self._planned[pair] + planned, self._actual[pair] + actual
        self._planned[pair], self._actual[pair] = planned, actual
        self.transport_settings[pair], self.link_keys[pair] = settings, key
        if pair[::-1] not in self._planned:
            self.transport_settings[pair[::-1]], self.link_keys[pair[::-1]] = settings, key

    def _check_start_times(self, key: str, window_lists: Iterable[list[Window]]) -> None:
        """Reject a contact that starts after the first plan period."""
        period = self._scenario.repeat
        if period and any(w.start >= period and w.end > period for w in chain.from_iterable(window_lists)):
            raise self._build_error(
                key, f"a contact starts after the plan repeats at {period:g} s; raise 'repeat'"
            )

    def _check_periodic_contact_count(self) -> None:
        """Reject periodic links whose contacts total more than MAX_TOTAL_CONTACTS."""
        pattern, horizon = self._scenario.periodic, self._scenario.repeat or self._scenario.duration
        link_count = sum(
            _is_periodic(link.contacts) + _is_periodic(link.actual) for link in self._scenario.links
        )
        if pattern and horizon and link_count * horizon / (pattern.length + pattern.gap) > MAX_TOTAL_CONTACTS:
            raise self._build_error(
                "periodic",
                f"more than {MAX_TOTAL_CONTACTS:,} periodic contacts over all links; "
                "lengthen the gap, or use 'repeat'",
            )

    def _check_period_overlap(self, plan: Plan) -> None:
        """Reject a contact that extends into the next period and overlaps its direction's first contact."""
        for pair, timeline in plan.timelines.items():
            if period := timeline.period:
                first, last = timeline.windows[0], timeline.windows[-1]
                if last.start >= period or last.end > period + first.start:
                    raise self._build_error(
                        self.link_keys[pair],
                        f"the contact that ends at {last.end:g} s overlaps another after the plan repeats "
                        f"at {period:g} s; end it by then, or raise 'repeat'",
                    )

    def build_plans(self, sources: Iterable[ContactSource]) -> tuple[Plan, Plan]:
        """Return the planned and the actual plan of `sources` and the scenario's `[[links]]`.

        Both have the same directions. They are one object if they are equal or the scenario is opportunistic.
        """
        scenario = self._scenario
        for key, settings, planned, actual in sources:
            self._check_start_times(key, chain(planned.values(), actual.values()))
            for ends in planned if planned is actual else planned | actual:
                self._add_direction(ends, planned.get(ends, []), actual.get(ends, []), settings, key)
        self._check_periodic_contact_count()
        for index, link in enumerate(scenario.links):
            key = f"links.{index}"
            try:
                windows = _build_windows(link, link.contacts, scenario)
                actual_windows = (
                    windows if link.actual is None else _build_windows(link, link.actual, scenario)
                )
            except ValueError as error:
                raise self._build_error(key, str(error)) from None
            self._check_start_times(key, (windows, actual_windows))
            for ends in link.directions:
                self._add_direction(ends, windows, actual_windows, link, key)
        actual_plan = Plan(self._actual, scenario.repeat)
        is_shared = scenario.opportunistic or self._planned == self._actual
        plans = actual_plan if is_shared else Plan(self._planned, scenario.repeat), actual_plan
        for plan in plans if scenario.repeat else ():
            self._check_period_overlap(plan)
        return plans
