"""SR, storage routing: a filling node pushes bundles to neighbours with free capacity, and later pulls them.

A push frees capacity only once it is acknowledged, so bundles are pushed before the buffer overflows.
"""

from collections import Counter
from itertools import islice
from typing import Any, ClassVar

from dtnd.agent.bundle import MAX_PATH_LENGTH, Bundle, Neighbour, Transfer
from dtnd.agent.congestion.none import DropFirstReceived
from dtnd.agent.schema_types import Signed, Unsigned
from dtnd.scenario.model import Share, Table
from dtnd.scenario.units import Seconds

_MAX_PUSH_CANDIDATES = 64
"""One push examines at most this many of the newest bundles."""


class StorageRouting(DropFirstReceived):
    mark_schemas: ClassVar = {"lender": Unsigned}
    state_schema = Signed

    class Settings(Table):
        pull_below: Share = 0.6
        """Buffer occupancy up to which a node retrieves the bundles that it pushed."""
        longest_delay: Seconds = 10.0
        """Maximum one-way delay of a link over which bundles are pushed."""
        storage_weight: Share = 0.5
        """Weight of storage in a neighbour's cost. Transfer time has the remaining weight."""

    settings: Settings
    advertises = True

    def setup(self) -> None:
        self._max_bundle_bytes = 0
        self._pending_marks: dict[Bundle, int | None] = {}
        """By bundle about to move, its `lender` mark: this node's number, or None if it is returning."""
        self._push_transfers: list[Transfer] = []
        self._pushed_bytes: Counter[int] = Counter()
        self._hosted_bundles: dict[int, dict[Bundle, None]] = {}
        """By neighbour, the stored bundles that it pushed, oldest first."""

    def admit(self, bundle: Bundle, now: float) -> bool:
        # A neighbour keeps a declined bundle, whereas an application's message would be lost.
        if bundle.note.hops and self._push_bundles(bundle.size):
            return False
        return super().admit(bundle, now)

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        if sender and bundles[0].note.marks.get("lender") == sender.number:
            self._hosted_bundles.setdefault(sender.number, {}).update(dict.fromkeys(bundles))
        if bundles[0].flow.destination != self.node.number:
            self._max_bundle_bytes = max(self._max_bundle_bytes, *[bundle.size for bundle in bundles])
            if self.node.buffer.free_bytes < self._max_bundle_bytes:
                self._push_bundles(self._max_bundle_bytes)

    def _push_bundles(self, size: int) -> bool:
        """Migrate bundles to free `size` bytes. Return whether the pending migrations will suffice."""
        node = self.node
        self._push_transfers = [transfer for transfer in self._push_transfers if transfer.is_open]
        queued_bundles = {
            b
            for n in node.active_neighbours.values()
            for b in n.migration_queue
            if b.is_stored and not b.active_transfers
        }
        missing_bytes = (
            size
            - node.buffer.free_bytes
            - sum(b.size for b in queued_bundles)
            - sum(t.size for t in self._push_transfers)
        )
        free_bytes = {
            n: n.free_bytes - n.in_flight_bytes - sum(b.size for b in n.migration_queue)
            for n in node.active_neighbours.values()
            if n.window
            and n.window.delay <= self.settings.longest_delay
            and n.can_respond
            and not n.is_silent
        }
        # The target must keep capacity for one more bundle, or it would start to push too.
        if max(free_bytes.values(), default=0) <= size:
            return missing_bytes <= 0
        for bundle in islice(reversed(node.buffer.bundles.values()), _MAX_PUSH_CANDIDATES):
            if missing_bytes <= 0:
                break
            path = bundle.note.path
            # Never to a node on its path, so pushing cannot loop.
            if (
                bundle.active_transfers
                or bundle in queued_bundles
                or bundle.destination == node.number
                or len(path) == MAX_PATH_LENGTH
            ):
                continue
            candidates = {
                n: byte_count
                for n, byte_count in free_bytes.items()
                if byte_count >= bundle.size + size and bundle.id not in n.known_ids and n.number not in path
            }
            if candidates:
                target = self._select_target(bundle.size, candidates)
                self._pending_marks[bundle] = node.number
                node.migrate([bundle], target)
                free_bytes[target] -= bundle.size
                missing_bytes -= bundle.size
        return missing_bytes <= 0

    def _select_target(self, size: int, free_bytes: dict[Neighbour, int]) -> Neighbour:
        """Return the key of `free_bytes` with the least weighted storage and time cost for `size` bytes."""
        times = {n: n.window.delay + size * 8 / n.window.rate for n in free_bytes if n.window}
        max_time, weight = max(times.values()) or 1.0, self.settings.storage_weight
        return min(
            free_bytes, key=lambda n: weight * size / free_bytes[n] + (1 - weight) * times[n] / max_time
        )

    def on_send(self, transfer: Transfer, now: float) -> None:
        if not (transfer.is_move and self._pending_marks):
            return
        pushed_bytes = 0
        for index, bundle in enumerate(transfer.bundles):
            if bundle in self._pending_marks:
                lender = self._pending_marks.pop(bundle)
                pushed_bytes += bundle.size if lender else 0
                # Send it as the primary copy, so that it is not declined as a previously seen replica.
                transfer.notes[index] = transfer.notes[index]._replace(spare=False).marked(lender=lender)
        if pushed_bytes:
            self._push_transfers.append(transfer)
            self._pushed_bytes[transfer.neighbour.number] += pushed_bytes

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        for bundle in bundles if self._pending_marks or self._hosted_bundles else ():
            self._pending_marks.pop(bundle, None)
            self._hosted_bundles.get(bundle.note.marks.get("lender", 0), {}).pop(bundle, None)
        for number in self._pushed_bytes.keys() & self.node.active_neighbours.keys():
            self._pull_bundles(self.node.active_neighbours[number])

    def on_greeting(self, neighbour: Neighbour, now: float) -> None:
        if neighbour.number in self._pushed_bytes:
            self._pull_bundles(neighbour)

    def _pull_bundles(self, holder: Neighbour) -> None:
        """Request pushed bundles from `holder`, up to the occupancy `pull_below`."""
        buffer = self.node.buffer
        free_bytes = int(self.settings.pull_below * buffer.capacity) - buffer.used_bytes
        if free_bytes >= self._max_bundle_bytes:
            self.tell(holder, free_bytes)
            self._pushed_bytes -= Counter({holder.number: free_bytes})

    def on_state(self, neighbour: Neighbour, body: Any, now: float) -> None:
        """Return to `neighbour` up to `body` bytes of the bundles that it pushed."""
        free_bytes, returning = body, []
        for bundle in self._hosted_bundles.get(neighbour.number, ()) if neighbour.window else ():
            if (free_bytes := free_bytes - bundle.size) < 0:
                break
            if bundle.destination != self.node.number:
                self._pending_marks[bundle] = None
                returning.append(bundle)
        if returning:
            self.node.migrate(returning, neighbour)
