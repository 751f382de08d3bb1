"""AFNER: a full buffer drops the bundles that have been forwarded more often than the average."""

from typing import ClassVar

from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.congestion.ranking import Ranking
from dtnd.agent.schema_types import Unsigned


def get_forwarding_count(bundle: Bundle) -> int:
    return int(bundle.note.marks.get("forwardings", 0))


class Afner(Controller):
    """Uses the average of this node's buffer, since no node can know the network-wide average."""

    mark_schemas: ClassVar = {"forwardings": Unsigned}

    def setup(self) -> None:
        self._ranking = Ranking(self.node, lambda bundle: -get_forwarding_count(bundle))
        self._forwarding_sum: int | None = None
        """The sum over stored bundles. Computed at the first overflow, after any reload from the store."""

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        if self._forwarding_sum is not None:
            self._forwarding_sum += sum(map(get_forwarding_count, bundles))

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        if self._forwarding_sum is not None:
            self._forwarding_sum -= sum(map(get_forwarding_count, bundles))

    def on_send(self, transfer: Transfer, now: float) -> None:
        transfer.notes = [
            note.marked(forwardings=get_forwarding_count(bundle) + 1)
            for bundle, note in zip(transfer.bundles, transfer.notes, strict=True)
        ]

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        if not transfer.is_move:
            for bundle in transfer.taken:
                self.node.renote(bundle, bundle.note.marked(forwardings=get_forwarding_count(bundle) + 1))
            if self._forwarding_sum is not None:
                self._forwarding_sum += len(transfer.taken)

    def admit(self, bundle: Bundle, now: float) -> bool:
        buffer = self.node.buffer
        if self._forwarding_sum is None:
            self._forwarding_sum = sum(map(get_forwarding_count, buffer))
        candidates = self._ranking.select_lowest(bundle.size - buffer.free_bytes)
        victims = [b for b in candidates if get_forwarding_count(b) * len(buffer) >= self._forwarding_sum]
        return self.node.make_room(bundle.size, victims, "buffer-full", now)
