"""Builds the transfers to neighbours, and applies their outcomes to the buffer."""

from dtnd.agent.bundle import Bundle, Neighbour, Note, Permit, Transfer
from dtnd.agent.control_protocol import ControlProtocol
from dtnd.agent.deferral import Deferral
from dtnd.agent.retention import Retention
from dtnd.agent.state import AgentState
from dtnd.link.model import compute_remaining_volume
from dtnd.scenario.plan import Pair, Plan
from dtnd.wire.ids import RangeSet

_MAX_PLANNED_BLOCK_S = 5.0
"""The transmission time of a block. A block delays all that follows it, so on a slow link it is smaller."""
_MAX_OPPORTUNISTIC_BLOCK_S = 0.25
"""Shorter, because a contact that ends without notice loses its last block."""


class TransferManager:
    """Frees a copy only when its transfer is acknowledged. Every other outcome requeues it."""

    def __init__(
        self,
        state: AgentState,
        retention: Retention,
        control: ControlProtocol,
        deferral: Deferral,
        is_planned: bool,
    ) -> None:
        self._state, self._retention, self._control, self._deferral = state, retention, control, deferral
        self._is_planned = is_planned
        self.permit: Permit | None = None
        """The controller's `permit`, or None if it does not override the default, which permits all."""

    def build_transfer(self, neighbour: Neighbour, now: float) -> Transfer | None:
        """Return the next transfer to `neighbour`, migrations first, or None if nothing may be sent."""
        window, router, buffer = neighbour.window, self._state.router, self._state.buffer
        if window is None or now >= window.end or not buffer.bundles:
            return None
        if (
            neighbour.is_silent
            or neighbour.has_declined
            or (router.replicates and neighbour.can_respond and not neighbour.has_summary)
        ):
            self._control.schedule_query(neighbour, now)
            return None
        if now >= buffer.next_expiry:
            self._retention.expire_bundles(now)
        duration_s = _MAX_PLANNED_BLOCK_S if self._is_planned else _MAX_OPPORTUNISTIC_BLOCK_S
        max_bytes = min(neighbour.max_block_bytes, window.rate / 8 * duration_s)
        if self._is_planned:
            max_bytes = min(max_bytes, compute_remaining_volume(window, now))
        transfer = self._build_migration(neighbour, max_bytes, now) if neighbour.migration_queue else None
        if transfer is None:
            transfer = Transfer(neighbour, not router.replicates, max_bytes, self.permit, now)
            router.fill_transfer(transfer, now)
            if not transfer.bundles:
                return None
        if transfer.is_move:
            transfer.notes = [bundle.note for bundle in transfer.bundles]
        else:
            transfer.notes = [Note(True, *bundle.note[1:]) for bundle in transfer.bundles]
        self._state.accounting.counters.relayed += len(transfer.bundles)
        for hook in self._state.hooks.on_send:
            hook(transfer, now)
        return transfer

    def _build_migration(self, neighbour: Neighbour, max_bytes: float, now: float) -> Transfer | None:
        """Return a transfer from the neighbour's migration queue, skipping removed and in-flight bundles."""
        transfer, queue = Transfer(neighbour, True, max_bytes, None, now), neighbour.migration_queue
        while queue and (not queue[0].is_stored or queue[0].active_transfers or transfer.add(queue[:1])):
            del queue[0]
        self._state.router.withdraw_bundles(transfer.bundles)
        return transfer if transfer.bundles else None

    def acknowledge_transfer(self, transfer: Transfer, declined_indices: RangeSet | None, now: float) -> None:
        """Complete a transfer whose bundles the neighbour has on disk, except at `declined_indices`."""
        neighbour = self._control.record_activity(transfer.neighbour.number, now)
        if not transfer.is_open:
            return
        taken, returned = transfer.bundles, []
        if declined_indices:
            returned = [bundle for index, bundle in enumerate(taken) if index in declined_indices]
            taken = [bundle for index, bundle in enumerate(taken) if index not in declined_indices]
        taken_bytes = sum([bundle.size for bundle in taken])
        neighbour.free_bytes -= taken_bytes
        neighbour.local_free_bytes -= taken_bytes
        if taken:
            neighbour.query_count = 0
            if self._state.router.replicates and neighbour.window:
                neighbour.known_ids.update(RangeSet.from_values([bundle.id for bundle in taken]))
        self._complete_transfer(transfer, taken, returned, now)
        # A declined replica is not offered again in this contact. Any other bundle is, after a backoff.
        if retries := [
            b for b in transfer.returned if transfer.is_move or b.flow.destination == neighbour.number
        ]:
            self._retention.requeue_bundles(retries, now)
            neighbour.has_declined |= not self._deferral.defer_declined_fragments(retries, neighbour, now)

    def fail_transfer(self, transfer: Transfer, now: float, timed_out: bool = False) -> None:
        """Requeue the bundles of an unacknowledged transfer.

        If it `timed_out` and nothing came from the neighbour since it started, mark the neighbour silent.
        """
        neighbour = transfer.neighbour
        if (
            timed_out
            and neighbour.window
            and neighbour.last_received_time < transfer.start_time
            and not neighbour.is_silent
        ):
            neighbour.is_silent = neighbour.can_respond
            self._state.router.reconsider(neighbour)
        if transfer.is_open:
            self._complete_transfer(transfer, [], transfer.bundles, now)
            self._retention.requeue_bundles(transfer.returned, now)

    def cancel_transfer(self, transfer: Transfer, now: float) -> None:
        """Requeue the bundles of a transfer of which no byte was sent, and do not count them as relayed."""
        self.fail_transfer(transfer, now)
        self._state.accounting.counters.relayed -= len(transfer.bundles)
        self._state.accounting.breakdown.add("relayed", transfer.bundles, -1)

    def should_resume_transfer(self, transfer: Transfer, now: float) -> bool:
        """Return whether a partly sent transfer should continue in the neighbour's next contact."""
        return transfer.is_open and self._state.router.should_wait_for_neighbour(
            transfer.bundles[0], transfer.neighbour, now
        )

    def abandon_stranded_transfers(self, plan: Plan, changed_pairs: set[Pair], now: float) -> None:
        """Requeue the bundles of the open transfers whose link has changed so that they cannot complete.

        Under the new `plan` they lack a return contact, or their link is down and not worth waiting for.
        """
        transfers = {t: None for b in self._state.buffer for t in b.active_transfers if t.is_open}
        for transfer in transfers:
            pair = self._state.config.id, transfer.neighbour.number
            can_send = plan[pair].get_window_at(now) or self.should_resume_transfer(transfer, now)
            if {pair, pair[::-1]} & changed_pairs and not (
                can_send and plan[pair[::-1]].get_next_window(now)
            ):
                self.fail_transfer(transfer, now)
                self._retention.abandoned_transfers.append(transfer)

    def _complete_transfer(
        self, transfer: Transfer, taken: list[Bundle], returned: list[Bundle], now: float
    ) -> None:
        """Close `transfer`, call `on_outcome`, and free the copies that moved or were delivered."""
        neighbour, retention = transfer.neighbour, self._retention
        transfer.close()
        self._state.router.retry(neighbour)
        transfer.taken = taken = [bundle for bundle in taken if bundle.is_stored]
        transfer.returned = [bundle for bundle in returned if bundle.is_stored]
        for hook in self._state.hooks.on_outcome:
            hook(transfer, now)
        arrived = []
        if self._state.history.receipts or not (transfer.is_move or self._state.config.accept_dropped):
            arrived = [bundle for bundle in taken if bundle.flow.destination == neighbour.number]
        forwarded = taken if transfer.is_move else arrived
        if renewed_ids := retention.renewed_ids:
            retention.requeue_bundles([bundle for bundle in forwarded if bundle.id in renewed_ids], now)
            forwarded = [bundle for bundle in forwarded if bundle.id not in renewed_ids]
            renewed_ids.difference_update(b.id for b in transfer.bundles if not b.active_transfers)
        retention.remove_forwarded([bundle for bundle in forwarded if bundle.is_stored], now)
        if arrived and neighbour.confirms_storage:
            self._control.announce_delivery(arrived, now)
