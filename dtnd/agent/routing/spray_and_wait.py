"""Spray and Wait: a bundle has a fixed copy count. A node with one copy sends only to the destination."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import Field

from dtnd.agent.bundle import Bundle, Neighbour, Note, Transfer
from dtnd.agent.routing.router import Router
from dtnd.agent.schema_types import Unsigned
from dtnd.scenario.model import Table


class SprayAndWait(Router):
    mark_schemas: ClassVar = {"copies": Unsigned}

    class Settings(Table):
        copies: Annotated[int, Field(ge=1, le=1_000_000)] = 10
        """Initial copy count of a bundle."""
        binary: bool = True
        """Whether a neighbour gets half of the copies, rounded down. Otherwise it gets one."""

    settings: Settings
    replicates = True

    def setup(self) -> None:
        # Most bundles are in the wait phase. These ordered sets avoid a buffer scan at each contact.
        self._in_spray_phase: dict[Bundle, None] = {}
        self._by_destination: dict[int, dict[Bundle, None]] = {}

    def get_copy_count(self, note: Note) -> int:
        """Return the copy count in `note`.

        An unmarked replica counts as one: another router sent it, and may have made any number of them.
        """
        return int(note.marks.get("copies", 1 if note.spare else self.settings.copies))

    def forwards(self, bundle: Bundle, neighbour: Neighbour, now: float) -> bool:
        return bundle in self._in_spray_phase

    def candidates(self, neighbour: Neighbour) -> Iterable[Bundle]:
        deliverable = self._by_destination.get(neighbour.number)
        return deliverable | self._in_spray_phase if deliverable else self._in_spray_phase

    def queue_bundles(self, bundles: list[Bundle], now: float) -> None:
        for bundle in bundles:
            self._by_destination.setdefault(bundle.flow.destination, {})[bundle] = None
            if self.get_copy_count(bundle.note) > 1:
                self._in_spray_phase[bundle] = None
        super().queue_bundles(bundles, now)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        for bundle in bundles:
            self._in_spray_phase.pop(bundle, None)
            self._by_destination.get(bundle.flow.destination, {}).pop(bundle, None)

    def _set_copy_count(self, bundle: Bundle, copy_count: int) -> None:
        self.node.renote(bundle, bundle.note.marked(copies=copy_count))
        if copy_count > 1:
            self._in_spray_phase[bundle] = None
        else:
            self._in_spray_phase.pop(bundle, None)

    def on_send(self, transfer: Transfer, now: float) -> None:
        """Deduct the neighbour's copies before the outcome, so that no other transfer carries them too."""
        for index, bundle in enumerate(() if transfer.is_move else transfer.bundles):
            if bundle.flow.destination != transfer.neighbour.number:
                copy_count = self.get_copy_count(bundle.note)
                sent_count = copy_count // 2 if self.settings.binary else 1
                transfer.notes[index] = transfer.notes[index].marked(copies=sent_count)
                self._set_copy_count(bundle, copy_count - sent_count)

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        """Restore the copies that the neighbour declined or did not acknowledge."""
        if transfer.returned and not transfer.is_move:
            sent_notes = dict(zip(transfer.bundles, transfer.notes, strict=True))
            for bundle in transfer.returned:
                if bundle.flow.destination != transfer.neighbour.number:
                    self._set_copy_count(
                        bundle, self.get_copy_count(bundle.note) + self.get_copy_count(sent_notes[bundle])
                    )
