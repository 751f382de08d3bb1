"""Withholds bundles from the router for a time, so that they block no other bundle on a link."""

import math
from functools import partial

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.retention import Retention
from dtnd.agent.state import AgentState

_MAX_TRACKED_ASSEMBLIES = 1024


class Deferral(Hooks):
    """Withholds and releases waiting bundles.

    A withheld bundle is in a placeholder transfer, so that algorithms neither send nor drop it.
    """

    def __init__(self, state: AgentState, retention: Retention) -> None:
        self._state, self._retention = state, retention
        self._placeholder_neighbour = Neighbour(state.config, 0)
        self._backoffs: dict[int, tuple[int, float]] = {}
        """By `Flow.assembly_id`, the attempt count and the time at which the backoff ends."""
        self._until_contact_end: dict[int, list[Transfer]] = {}
        """By neighbour, the placeholders to release when the open contact ends."""

    def withhold_bundles(self, bundles: list[Bundle], now: float) -> Transfer:
        """Withdraw waiting `bundles` from the router. Return the placeholder for `release_bundles`."""
        self._state.router.withdraw_bundles(bundles)
        placeholder = Transfer(self._placeholder_neighbour, True, math.inf, None, now, is_open=False)
        placeholder.add(bundles)
        return placeholder

    def release_bundles(self, placeholder: Transfer, now: float) -> None:
        """Requeue the bundles of a `placeholder` from `withhold_bundles`."""
        placeholder.close()
        self._retention.requeue_bundles(placeholder.bundles, now)

    def _defer_bundles(self, bundles: list[Bundle], until: float, now: float) -> None:
        placeholder = self.withhold_bundles(bundles, now)
        self._state.timers.set(placeholder, until, partial(self.release_bundles, placeholder))

    def skip_contact(self, bundle: Bundle, neighbour: Neighbour, now: float) -> None:
        """Keep `bundle` from being offered to `neighbour` again during the open contact."""
        if self._state.router.replicates:
            neighbour.known_ids.add(bundle.id, bundle.id + 1)
        elif neighbour.window and not bundle.active_transfers:
            placeholder = self.withhold_bundles([bundle], now)
            self._until_contact_end.setdefault(neighbour.number, []).append(placeholder)
            # `on_contact_end` is not called between two adjacent windows.
            self._state.timers.set(
                (self, neighbour.number), neighbour.window.end, partial(self.on_contact_end, neighbour)
            )

    def on_contact_end(self, neighbour: Neighbour, now: float) -> None:
        for placeholder in self._until_contact_end.pop(neighbour.number, ()):
            self.release_bundles(placeholder, now)

    def defer_declined_fragments(self, bundles: list[Bundle], neighbour: Neighbour, now: float) -> bool:
        """Back off the fragments among `bundles` that their destination `neighbour` declined.

        A destination that lacks reassembly space declines all fragments of a bundle, so the other waiting
        ones are deferred too. Return whether `bundles` consists only of such fragments.
        """
        fragments = [b for b in bundles if b.flow.assembly_id and b.flow.destination == neighbour.number]
        for assembly_id in dict.fromkeys(fragment.flow.assembly_id for fragment in fragments):
            attempt_count, until = self._backoffs.pop(assembly_id, (0, now))
            candidates = fragments
            if until <= now:
                until = now + neighbour.compute_backoff_s(attempt_count, self._state.processing_margin_s)
                attempt_count, candidates = attempt_count + 1, list(self._state.buffer)
            self._backoffs[assembly_id] = attempt_count, until
            if len(self._backoffs) > _MAX_TRACKED_ASSEMBLIES:
                del self._backoffs[next(iter(self._backoffs))]
            self._defer_bundles(
                [b for b in candidates if b.flow.assembly_id == assembly_id and not b.active_transfers],
                until,
                now,
            )
        return len(fragments) == len(bundles)
