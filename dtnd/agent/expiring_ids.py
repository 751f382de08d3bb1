"""Sets of bundle ids that keep each id at least until its bundle has expired."""

import math

from dtnd.agent.bundle import Bundle, split_runs
from dtnd.wire.ids import FIRST_HASHED_ID, RangeSet

MAX_RANGES = 2_000_000
MAX_PAGES = 100_000
_MAX_EXPIRED_RANGES, _MAX_EXPIRED_PAGES = 10_000, 256


def _round_up_expiry(expires: float, lifetime: float, extra_steps: int) -> float:
    """Round `expires` up to a step of about `lifetime`, so that a steady flow fills only a few pages."""
    step = float(1 << max(6, int(lifetime).bit_length()))
    return (expires // step + 1 + extra_steps) * step


def group_ids_by_expiry(bundles: list[Bundle], extra_steps: int = 0) -> list[tuple[float, RangeSet]]:
    """Return, for each run of `bundles`, the time at which its ids may be pruned, and the ids."""
    if len(bundles) == 1:
        bundle = bundles[0]
        until = _round_up_expiry(bundle.expires, bundle.flow.lifetime, extra_steps)
        return [(until, RangeSet([bundle.id, bundle.id + 1]))]
    return [
        (
            _round_up_expiry(max([b.expires for b in run]), run[0].flow.lifetime, extra_steps),
            RangeSet.from_values([b.id for b in run]),
        )
        for run in split_runs(bundles)
    ]


class ExpiringIdSet:
    """Bundle ids, in pages that are pruned whole."""

    extra_steps = 0
    """Each step keeps an id for at least one more lifetime after its bundle's expiry."""

    def __init__(self) -> None:
        self.ids = RangeSet()
        self.pages: dict[float, RangeSet] = {}
        """The same ids, by the scenario time at which they may be pruned."""
        self.next_prune_time = math.inf

    @property
    def is_full(self) -> bool:
        return len(self.ids.boundaries) >= 2 * MAX_RANGES or len(self.pages) >= MAX_PAGES

    def add(self, until: float, ids: RangeSet) -> None:
        """Keep `ids` up to the scenario time `until`."""
        if until not in self.pages:
            self.pages[until] = RangeSet()
            self.next_prune_time = min(self.next_prune_time, until)
        self.pages[until].update(ids)
        self.ids.update(ids)

    def add_bundles(self, bundles: list[Bundle]) -> None:
        """Keep the ids of `bundles` until after their expiry."""
        for until, ids in group_ids_by_expiry(bundles, self.extra_steps):
            self.add(until, ids)

    def shift_expiry(self, seconds: float) -> None:
        """Keep every page `seconds` longer."""
        self.pages = {until + seconds: ids for until, ids in self.pages.items()}
        self.next_prune_time += seconds

    def prune_expired(self, now: float) -> None:
        """Remove the pages that have expired at `now`."""
        for until in [until for until in self.pages if until <= now]:
            self.ids.difference_update(self.pages.pop(until))
        self.next_prune_time = min(self.pages, default=math.inf)


class ArrivedIdSet(ExpiringIdSet):
    """The ids of bundles that reached this node as their destination.

    They are kept longer, because a measured bundle age is a lower bound and a duplicate may arrive late.
    """

    extra_steps = 1

    def prune_expired(self, now: float) -> None:
        """Remove expired pages, except the latest. Remove all hashed ids: a clockless source reuses them."""
        range_count = 0
        for index, until in enumerate(sorted((until for until in self.pages if until <= now), reverse=True)):
            page = self.pages.pop(until)
            retained = page.intersect_range(0, FIRST_HASHED_ID)
            range_count += len(retained.boundaries) // 2
            if retained and range_count <= _MAX_EXPIRED_RANGES and index < _MAX_EXPIRED_PAGES:
                self.pages[until] = retained
                page -= retained
            self.ids.difference_update(page)
        self.next_prune_time = min((until for until in self.pages if until > now), default=math.inf)


class IdHistory:
    """The id sets with which a node detects duplicates."""

    def __init__(self, tracks_seen: bool) -> None:
        self.arrived = ArrivedIdSet()
        """Bundles that reached this node as their destination. A daemon persists this set."""
        self.seen = ExpiringIdSet() if tracks_seen else None
        """Bundles that were stored here or are known to be delivered."""
        self.receipts: ExpiringIdSet | None = None
        """Bundles that are known to be delivered. None while delivery receipts are off."""

    def get_id_sets(self) -> list[ExpiringIdSet]:
        return [id_set for id_set in (self.arrived, self.seen, self.receipts) if id_set]

    def prune_expired(self, now: float) -> None:
        for id_set in (self.arrived, self.seen, self.receipts):
            if id_set and now >= id_set.next_prune_time:
                id_set.prune_expired(now)

    def add_arrived_ids(self, until: float, ids: RangeSet) -> None:
        """Restore a page of the `ids` that arrived before a restart, to be kept up to the time `until`."""
        for id_set in self.get_id_sets():
            id_set.add(until, ids)
