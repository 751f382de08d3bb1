"""The control messages between neighbours: advertisements, queries, summaries and delivery receipts.

A greeting is the group of messages that a node sends when a contact opens, and in response to a query.
"""

from collections.abc import Iterable
from functools import partial

from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.expiring_ids import ExpiringIdSet, group_ids_by_expiry
from dtnd.agent.retention import Retention
from dtnd.agent.state import AgentState
from dtnd.scenario.units import UNLIMITED
from dtnd.wire.ids import ID_LIMIT, RangeSet
from dtnd.wire.messages import KINDS, Availability, Message, Query, Receipts, State, Summary

_GOSSIP_DELAY_S = 1.0
"""Scenario seconds for which new receipts are batched before they are sent."""


class ControlProtocol:
    """Sends control messages to `outbox`, and applies those received to the neighbours' state."""

    def __init__(self, state: AgentState, retention: Retention) -> None:
        self._state, self._retention = state, retention
        self.outbox: list[tuple[int, Message]] = []
        """The messages to send, each with its neighbour's node number. The driver empties it."""
        self._unsent_receipts = ExpiringIdSet()

    def send_message(self, neighbour: Neighbour, message: Message) -> None:
        """Append `message` to `outbox`, unless the link is down or the neighbour is a third-party node."""
        if neighbour.window and not neighbour.is_third_party:
            self._state.accounting.counters.control_sent[KINDS[type(message)]] += 1
            self.outbox.append((neighbour.number, message))

    def send_greeting(self, neighbour: Neighbour, now: float, includes_summary: bool = False) -> None:
        """Send all receipts, an advertisement, the algorithms' state and, if needed, a summary."""
        if receipts := self._state.history.receipts:
            for until, ids in receipts.pages.items():
                self.send_message(neighbour, Receipts(until, ids.boundaries[:]))
        self._send_advertisement(neighbour, self._state.controller.room(now), now)
        for hook in self._state.hooks.on_greeting:
            hook(neighbour, now)
        # The summary is last, because it allows the neighbour to start sending.
        if includes_summary or self._state.router.replicates:
            self.send_message(neighbour, Summary(0, ID_LIMIT, self._build_summary()))

    def _build_summary(self) -> list[int]:
        """Return the range boundaries of the ids of which this node accepts no replica."""
        if self._state.history.seen:
            return self._state.history.seen.ids.boundaries[:]
        ids = RangeSet.from_values(self._state.buffer.bundles)
        ids.update(self._state.history.arrived.ids)
        return ids.boundaries

    # Advertisements

    def advertise_capacity(self, now: float) -> None:
        """Advertise to each active neighbour whose estimate of the free capacity is off by over an eighth."""
        state = self._state
        buffer, controller = state.buffer, state.controller
        has_changed, buffer.has_changed = buffer.has_changed, False
        if not (
            has_changed and state.active_neighbours and controller.advertises and buffer.capacity < UNLIMITED
        ):
            return
        free_bytes = controller.room(now)
        local_bytes = self._get_local_free_bytes(free_bytes)
        for neighbour in state.active_neighbours.values():
            known_free, known_local = neighbour.advertised_free_bytes, neighbour.advertised_local_bytes
            if (free_bytes != known_free and abs(free_bytes - known_free) * 8 > known_free) or (
                local_bytes != known_local and abs(local_bytes - known_local) * 8 > known_local
            ):
                self._send_advertisement(neighbour, free_bytes, now)

    def request_advertisement(self, neighbour: Neighbour) -> None:
        """Make the next `advertise_capacity` advertise to `neighbour`, even if its estimate is correct."""
        neighbour.advertised_free_bytes, self._state.buffer.has_changed = -UNLIMITED, True

    def _send_advertisement(self, neighbour: Neighbour, free_bytes: int, now: float) -> None:
        local_bytes = self._get_local_free_bytes(free_bytes)
        neighbour.advertised_free_bytes, neighbour.advertised_local_bytes = free_bytes, local_bytes
        detail = self._state.controller.get_advertisement_detail(now)
        self.send_message(neighbour, Availability(free_bytes, local_bytes, detail))

    def _get_local_free_bytes(self, free_bytes: int) -> int:
        """Return the capacity for bundles destined for this node, given `free_bytes` for those in transit."""
        return (
            max(free_bytes, self._state.inbox.free_bytes) if self._state.inbox.receiver_counts else free_bytes
        )

    # Queries

    def schedule_query(self, neighbour: Neighbour, now: float) -> None:
        """Query `neighbour` after a backoff, because the message that sending waits for may be lost."""
        timer_name = "query", neighbour.number
        if neighbour.window and timer_name not in self._state.timers:
            backoff_s = neighbour.compute_backoff_s(neighbour.query_count, self._state.processing_margin_s)
            self._state.timers.set(timer_name, now + backoff_s, partial(self._send_query, neighbour))

    def cancel_query(self, neighbour: Neighbour) -> None:
        self._state.timers.cancel(("query", neighbour.number))

    def query_neighbours(self, now: float) -> None:
        """Query all active neighbours. After a restart during a contact they send no greeting unasked."""
        for neighbour in self._state.active_neighbours.values():
            self._send_query(neighbour, now)

    def _send_query(self, neighbour: Neighbour, now: float) -> None:
        router = self._state.router
        neighbour.query_count += 1
        neighbour.has_declined = False
        self.send_message(neighbour, Query(router.replicates and not neighbour.has_summary))
        router.retry(neighbour)

    # Reception

    def record_activity(self, number: int, now: float) -> Neighbour:
        """Record that a packet came from neighbour `number`, which ends its silence. Return the neighbour."""
        neighbour = self._state.neighbours[number]
        neighbour.last_received_time = now
        if neighbour.is_silent:
            neighbour.is_silent = False
            self._state.router.reconsider(neighbour)
        return neighbour

    def receive_messages(self, number: int, messages: Iterable[Message], now: float) -> None:
        """Apply control messages from neighbour `number`, calling `on_message` after each."""
        neighbour, state = self.record_activity(number, now), self._state
        for message in messages:
            state.accounting.counters.control_received[KINDS[type(message)]] += 1
            if type(message) is Availability:
                neighbour.free_bytes, neighbour.local_free_bytes, neighbour.detail = message
                neighbour.has_declined = False
                state.router.retry(neighbour)
            elif type(message) is Summary and state.router.replicates:
                self._apply_summary(neighbour, message)
            elif type(message) is Receipts:
                self._apply_receipts(message.until, RangeSet(message.boundaries), now)
            elif type(message) is Query:
                self.send_greeting(neighbour, now, message.summary)
            elif type(message) is State:
                for algorithm in (state.router, state.controller):
                    if algorithm.name == message.algorithm:
                        algorithm.on_state(neighbour, message.body, now)
            for hook in state.hooks.on_message:
                hook(neighbour, message, now)

    def _apply_summary(self, neighbour: Neighbour, summary: Summary) -> None:
        """Replace the neighbour's known ids within the range of `summary`. Its last page enables sending."""
        if summary.low == 0 and summary.high == ID_LIMIT:
            neighbour.known_ids = RangeSet(summary.boundaries)
        else:
            neighbour.known_ids.discard(summary.low, summary.high)
            neighbour.known_ids.update(RangeSet(summary.boundaries))
        if summary.high == ID_LIMIT:
            neighbour.has_summary = True
            self.cancel_query(neighbour)
            self._state.router.reconsider(neighbour)

    # Delivery receipts

    def announce_delivery(self, bundles: list[Bundle], now: float) -> None:
        """Issue delivery receipts for `bundles`, if receipts are on."""
        if self._state.history.receipts:
            for until, ids in group_ids_by_expiry(bundles):
                self._apply_receipts(until, ids, now)

    def _apply_receipts(self, until: float, ids: RangeSet, now: float) -> None:
        """Keep receipts for `ids` up to the time `until`, drop those bundles, and schedule the gossip."""
        receipts, stored = self._state.history.receipts, self._state.buffer.bundles
        if not receipts or until <= now or receipts.is_full:
            return
        if until in receipts.pages:
            ids -= receipts.pages[until]
        if not ids:
            return
        for id_set in (receipts, self._unsent_receipts, self._state.history.seen):
            if id_set:
                id_set.add(until, ids)
        if ids.count_values() < len(stored):
            delivered = [
                stored[n] for start, end in ids.iterate_ranges() for n in range(start, end) if n in stored
            ]
        else:
            delivered = [bundle for bundle_id, bundle in stored.items() if bundle_id in ids]
        # A receipt may overtake the destination's acknowledgement, and then substitutes for it.
        forwarded = {
            bundle: None
            for bundle in delivered
            for transfer in bundle.active_transfers
            if transfer.is_open and transfer.neighbour.number == bundle.destination
        }
        self._retention.remove_forwarded(list(forwarded), now)
        redundant = [b for b in delivered if b.is_stored and b.flow.destination != self._state.number]
        self._retention.drop_bundles(redundant, "already-delivered", now)
        self._state.timers.advance_deadline("gossip", now + _GOSSIP_DELAY_S, self._gossip_receipts)

    def _gossip_receipts(self, now: float) -> None:
        receipts, self._unsent_receipts = self._unsent_receipts, ExpiringIdSet()
        for neighbour in self._state.active_neighbours.values():
            for until, ids in receipts.pages.items():
                self.send_message(neighbour, Receipts(until, ids.boundaries))
