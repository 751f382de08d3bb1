"""CCC, credit-based congestion control: a full buffer drops the bundles with the least credit."""

from typing import ClassVar

from dtnd.agent.bundle import Bundle, Transfer
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.congestion.ranking import Ranking
from dtnd.agent.schema_types import Finite
from dtnd.scenario.model import Share, Table


def _get_zero_credit_time(bundle: Bundle) -> float:
    """Return when the credit of `bundle` reaches zero.

    Credit falls by one per second, so the mark holds only its excess over the remaining lifetime.
    """
    return bundle.expires + float(bundle.note.marks.get("credit", 0.0))


def compute_credit(bundle: Bundle, now: float) -> float:
    return max(0.0, _get_zero_credit_time(bundle) - now)


def _compute_credit_mark(bundle: Bundle, change: float, now: float) -> float:
    """Return the `credit` mark after adding `change` times the maximum credit, which is the lifetime."""
    max_credit = bundle.flow.lifetime
    return min(max_credit, max(0.0, compute_credit(bundle, now) + change * max_credit)) - (
        bundle.expires - now
    )


class Ccc(Controller):
    mark_schemas: ClassVar = {"credit": Finite}

    class Settings(Table):
        penalty: Share = 0.1
        """Credit that the sender's copy loses on replication, as a share of the bundle's lifetime."""
        reward: Share = 0.1
        """Credit that the receiver's copy gains on replication, as a share of the bundle's lifetime."""

    settings: Settings

    def setup(self) -> None:
        self._ranking = Ranking(self.node, _get_zero_credit_time)

    def on_send(self, transfer: Transfer, now: float) -> None:
        if not transfer.is_move:
            transfer.notes = [
                note.marked(credit=_compute_credit_mark(bundle, self.settings.reward, now))
                for bundle, note in zip(transfer.bundles, transfer.notes, strict=True)
            ]

    def on_outcome(self, transfer: Transfer, now: float) -> None:
        if not transfer.is_move:
            for bundle in transfer.taken:
                self.node.renote(
                    bundle,
                    bundle.note.marked(credit=_compute_credit_mark(bundle, -self.settings.penalty, now)),
                )

    def admit(self, bundle: Bundle, now: float) -> bool:
        """Drop the bundles with the least credit, but none with more credit than `bundle`."""
        arrival_credit = compute_credit(bundle, now)
        candidates = self._ranking.select_lowest(bundle.size - self.node.buffer.free_bytes)
        return self.node.make_room(
            bundle.size,
            [b for b in candidates if compute_credit(b, now) <= arrival_credit],
            "buffer-full",
            now,
        )
