"""Adds admitted bundles to the buffer and removes them, keeping inbox, router and transfers consistent."""

from collections.abc import Callable

from dtnd.agent.bundle import Bundle, Note, Transfer, get_flow_and_note, split_runs
from dtnd.agent.state import AgentState


class Retention:
    """The only component that changes the buffer's contents."""

    on_queued: Callable[[list[Bundle], float], None]
    """Called with the bundles that have joined the router's queues, and the time."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self.abandoned_transfers: list[Transfer] = []
        """Transfers that need no outcome, because their bundles have left the buffer or were rerouted."""
        self.renewed_ids: set[int] = set()
        """Bundles whose primary copy came back during a transfer. That transfer must not free them."""

    def add_bundles(self, bundles: list[Bundle], now: float) -> None:
        """Store `bundles`, of one flow, with no admission check, no counting and no `on_stored` call."""
        self._state.buffer.add(bundles)
        if (seen := self._state.history.seen) and not seen.is_full:
            seen.add_bundles(bundles)
        flow = bundles[0].flow
        if flow.destination == self._state.number:
            self._state.inbox.add(flow.service, bundles)
        else:
            self._queue_bundles(bundles, now)

    def _queue_bundles(self, bundles: list[Bundle], now: float) -> None:
        self._state.router.queue_bundles(bundles, now)
        self.on_queued(bundles, now)

    def requeue_bundles(self, bundles: list[Bundle], now: float) -> None:
        """Return to the router those of `bundles` that are still stored."""
        if stored_bundles := [bundle for bundle in bundles if bundle.is_stored]:
            self._queue_bundles(stored_bundles, now)

    def replace_note(self, bundle: Bundle, note: Note) -> None:
        """Replace the note of a stored bundle. `note.path` must be unchanged, since routers index by it."""
        bundle.note = note
        for hook in self._state.hooks.on_renoted:
            hook(bundle)

    def replace_with_fragments(self, bundle: Bundle, fragments: list[Bundle], now: float) -> None:
        """Store `fragments` in place of `bundle`, which is destined for another node."""
        if not bundle.active_transfers:
            self._state.router.withdraw_bundles([bundle])
        self._remove_bundles([bundle], "fragmented", now)
        self._state.accounting.counters.fragmented += len(fragments) - 1
        sender = self._state.neighbours.get(bundle.note.path[-1]) if bundle.note.path else None
        for run in split_runs(fragments, get_flow_and_note):
            self.add_bundles(run, now)
            for hook in self._state.hooks.on_stored:
                hook(run, sender, now)

    def remove_forwarded(self, bundles: list[Bundle], now: float) -> None:
        """Remove stored bundles that a neighbour has acknowledged."""
        if bundles:
            self._state.accounting.counters.forwarded += len(bundles)
            self._remove_bundles(bundles, "forwarded", now)

    def remove_delivered(self, bundles: list[Bundle], now: float) -> None:
        """Remove bundles that an application has acknowledged, ignoring those no longer stored."""
        if bundles := [bundle for bundle in bundles if bundle.is_stored]:
            self._state.accounting.counters.delivered += len(bundles)
            self._remove_bundles(bundles, "delivered", now)
            self._state.inbox.remove(bundles, is_dequeued=True)

    def drop_bundles(self, bundles: list[Bundle], reason: str, now: float) -> None:
        """Delete stored bundles. `reason` is a short constant, because it labels a metric."""
        if bundles:
            self._state.accounting.counters.dropped[reason] += len(bundles)
            number = self._state.number
            self._state.router.withdraw_bundles(
                [b for b in bundles if not b.active_transfers and b.flow.destination != number]
            )
            self._remove_bundles(bundles, reason, now)
            if local_bundles := [bundle for bundle in bundles if bundle.flow.destination == number]:
                self._state.inbox.remove(local_bundles, is_dequeued=False)

    def expire_bundles(self, now: float) -> None:
        """Drop the bundles whose lifetime has ended at `now`."""
        if now >= self._state.buffer.next_expiry:
            self.drop_bundles(self._state.buffer.pop_expired(now), "expired", now)

    def _remove_bundles(self, bundles: list[Bundle], reason: str, now: float) -> None:
        self._state.buffer.remove(bundles)
        if in_flight_bundles := [bundle for bundle in bundles if bundle.active_transfers]:
            self._detach_transfers(in_flight_bundles)
        for hook in self._state.hooks.on_removed:
            hook(bundles, reason, now)

    def _detach_transfers(self, bundles: list[Bundle]) -> None:
        """Subtract removed `bundles` from their transfers, and abandon the transfers that become empty."""
        affected_transfers: dict[Transfer, None] = {}
        for bundle in bundles:
            self.renewed_ids.discard(bundle.id)
            for transfer in bundle.active_transfers:
                transfer.size -= bundle.size
                transfer.neighbour.in_flight_bytes -= bundle.size
                affected_transfers[transfer] = None
        for transfer in affected_transfers:
            if (
                transfer.is_open
                and not transfer.size
                and not any(bundle.is_stored for bundle in transfer.bundles)
            ):
                transfer.close()
                self._state.router.retry(transfer.neighbour)
                self.abandoned_transfers.append(transfer)
