"""Decides which bundles from applications and neighbours enter the buffer."""

from collections.abc import Sequence

from dtnd.agent.bundle import Bundle, Flow, Neighbour, get_flow_and_note, split_runs
from dtnd.agent.control_protocol import ControlProtocol
from dtnd.agent.reassembly import has_reassembly_space, is_duplicate_fragment
from dtnd.agent.retention import Retention
from dtnd.agent.state import AgentState
from dtnd.wire.ids import RangeSet, get_first_id


class BundleAdmission:
    """Filters duplicates, consults the congestion controller, and stores what is admitted."""

    def __init__(self, state: AgentState, retention: Retention, control: ControlProtocol) -> None:
        self._state, self._retention, self._control = state, retention, control
        self.next_id = get_first_id(state.number)

    def create_bundles(self, flow: Flow, sizes: Sequence[int], created: float, now: float) -> list[Bundle]:
        """Create and store a bundle for each payload size, up to the first that is not admitted.

        `created` is the scenario time from which their lifetime runs. Return the stored bundles.
        """
        expires, start_id = created + flow.lifetime, self.next_id
        bundles = [Bundle(bundle_id, size, expires, flow) for bundle_id, size in enumerate(sizes, start_id)]
        if declined := self._admit_run(bundles, None, now):
            del bundles[-len(declined) :]
        self.next_id = start_id + len(bundles)
        return bundles

    def receive_bundles(self, number: int, copies: list[Bundle], now: float) -> list[int]:
        """Admit a block from neighbour `number`. Return the indices of the copies that it must keep."""
        sender, declined = self._control.record_activity(number, now), []
        self._state.history.prune_expired(now)
        for run in split_runs(copies, get_flow_and_note):
            if new_copies := self._filter_duplicates(run, sender, now):
                declined += self._admit_run(new_copies, sender, now)
        if self._state.router.replicates:
            sender.known_ids.update(RangeSet.from_values([copy.id for copy in copies]))
        accepted_bytes = sum([copy.size for copy in copies]) - sum([copy.size for copy in declined])
        sender.advertised_free_bytes -= accepted_bytes
        sender.advertised_local_bytes -= accepted_bytes
        self._state.buffer.has_changed = True
        if not declined:
            return []
        self._state.accounting.count_declined(declined)
        declined_ids = {copy.id for copy in declined}
        return [index for index, copy in enumerate(copies) if copy.id in declined_ids]

    def _filter_duplicates(self, copies: list[Bundle], sender: Neighbour, now: float) -> list[Bundle]:
        """Add `sender` to the path of `copies`, which share flow and note. Return the new, unexpired ones.

        A primary copy is never dropped for having been seen: it may be the last copy, routed back here.
        """
        history, note = self._state.history, copies[0].note.add_hop(sender.number)
        is_local = copies[0].flow.destination == self._state.number
        known = history.arrived if is_local else history.seen if note.spare else history.receipts
        ids, stored = {copy.id for copy in copies}, self._state.buffer.bundles
        for copy in copies:
            copy.note = note
        if (
            len(ids) == len(copies)
            and stored.keys().isdisjoint(ids)
            and min([copy.expires for copy in copies]) > now
            and not (known and known.ids.intersect_range(min(ids), max(ids) + 1))
        ):
            return copies
        new_copies: dict[int, Bundle] = {}
        for copy in copies:
            if copy.id in stored and not is_local:
                self._merge_duplicate(stored[copy.id], copy, sender, now)
            elif copy.expires > now and not (
                copy.id in stored or copy.id in new_copies or (known and copy.id in known.ids)
            ):
                new_copies[copy.id] = copy
                continue
            self._state.accounting.count_discarded(copy, "duplicate" if copy.expires > now else "expired")
        return list(new_copies.values())

    def _merge_duplicate(self, stored: Bundle, copy: Bundle, sender: Neighbour, now: float) -> None:
        """Make `stored` the primary copy if its duplicate `copy` was, and call `on_duplicate`."""
        if not copy.note.spare:
            # The sender will free its copy, so the stored one must outlive every transfer begun before now.
            if stored.active_transfers:
                self._retention.renewed_ids.add(stored.id)
            if stored.note.spare:
                self._retention.replace_note(stored, stored.note._replace(spare=False))
        for hook in self._state.hooks.on_duplicate:
            hook(stored, copy, sender, now)

    def _admit_run(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> list[Bundle]:
        """Store the admissible `bundles`, which are of one flow, and return the declined ones.

        An application (`sender` is None) keeps its order: all bundles after a declined one are declined.
        """
        flow, buffer, controller = bundles[0].flow, self._state.buffer, self._state.controller
        is_local = flow.destination == self._state.number
        if is_local and self._state.history.arrived.is_full:
            return bundles
        if is_local and flow.assembly_id:
            return [bundle for bundle in bundles if not self._admit_local_fragment(bundle, sender, now)]
        # Bundles for a registered receiver do not compete with those in transit.
        # Otherwise two full nodes with bundles for each other would deadlock.
        has_receiver = is_local and flow.service in self._state.inbox.receiver_counts
        declined: list[Bundle] = []
        start = 0
        while start < len(bundles):
            if has_receiver:
                allowed_bytes = controller.limit_backlog(bundles[start], self._state.inbox.free_bytes, now)
            else:
                allowed_bytes = controller.allowance(bundles[start], now)
            end = start
            if has_receiver or not controller.sees_every_arrival:
                while end < len(bundles) and (allowed_bytes := allowed_bytes - bundles[end].size) >= 0:
                    end += 1
            if end == start:
                bundle = bundles[start]
                end += 1
                self._retention.expire_bundles(now)
                is_admitted = (
                    bundle.size <= buffer.capacity and not has_receiver and controller.admit(bundle, now)
                )
                if not (is_admitted and bundle.size <= buffer.free_bytes):
                    if sender is None:
                        return bundles[start:]
                    declined.append(bundle)
                    start = end
                    continue
            self._store_run(bundles[start:end], sender, now)
            start = end
        return declined

    def admit_fragment(self, fragment: Bundle, overrides_controller: bool, now: float) -> bool:
        """Admit a fragment from an application, and return whether it is stored.

        With `overrides_controller`, a fragment for another node is stored whenever it fits the buffer.
        """
        is_forced = overrides_controller and fragment.destination != self._state.number
        if (
            self._admit_run([fragment], None, now)
            and is_forced
            and fragment.size <= self._state.buffer.free_bytes
        ):
            self._store_run([fragment], None, now)
        return fragment.is_stored

    def _admit_local_fragment(self, fragment: Bundle, sender: Neighbour | None, now: float) -> bool:
        """Store or discard a fragment destined for this node. Return False if it is declined."""
        if is_duplicate_fragment(fragment, self._state):
            self._state.accounting.count_discarded(fragment, "duplicate")
            return True
        if not has_reassembly_space(fragment, sender, self._state, now):
            return False
        if reassembly := self._state.inbox.reassemblies.get(fragment.flow.assembly_id):
            fragment.expires = reassembly.expires  # No fragment is useful without the others.
        self._store_run([fragment], sender, now)
        return True

    def _store_run(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        """Count and store admitted `bundles` of one flow, and call `on_stored`."""
        accounting = self._state.accounting
        if sender:
            accounting.counters.received += len(bundles)
        else:
            accounting.counters.created += len(bundles)
        accounting.breakdown.add_run("received" if sender else "created", bundles)
        if bundles[0].flow.destination == self._state.number:
            self._state.history.prune_expired(now)
            self._record_arrival(bundles, now)
        self._retention.add_bundles(bundles, now)
        for hook in self._state.hooks.on_stored:
            hook(bundles, sender, now)

    def _record_arrival(self, bundles: list[Bundle], now: float) -> None:
        """Record that `bundles` reached this node, their destination, so that other copies are dropped."""
        self._state.history.arrived.add_bundles(bundles)
        self._control.announce_delivery(bundles, now)

    def complete_reassemblies(self, now: float) -> list[Bundle]:
        """Record the arrival of newly reassembled bundles, or drop their fragments if they are duplicates.

        Return a zero-size record for each original id and assembly id, which a daemon must persist.
        """
        inbox, records = self._state.inbox, []
        completed, inbox.completed_reassemblies = inbox.completed_reassemblies, []
        for reassembly in completed:
            if reassembly.is_complete and reassembly.id in self._state.history.arrived.ids:
                self._retention.drop_bundles(reassembly.fragments[:], "duplicate", now)
            elif reassembly.is_complete:
                for bundle_id in (reassembly.id, reassembly.flow.assembly_id):
                    records.append(Bundle(bundle_id, 0, reassembly.expires, reassembly.flow))
                    self._record_arrival(records[-1:], now)
        return records

    def drop_superseded_fragments(self, now: float) -> None:
        """Drop the fragments of incomplete bundles that have arrived complete by another route."""
        for reassembly in list(self._state.inbox.reassemblies.values()):
            if not reassembly.is_complete and reassembly.id in self._state.history.arrived.ids:
                self._retention.drop_bundles(reassembly.fragments[:], "duplicate", now)
