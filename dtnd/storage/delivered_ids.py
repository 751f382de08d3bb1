"""Persists the ids of the bundles that reached their destination here, so that none is delivered twice."""

from collections import defaultdict

from dtnd.agent.agent import Agent
from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.expiring_ids import ArrivedIdSet
from dtnd.storage.database import Change, Database
from dtnd.storage.record_format import ARRIVED
from dtnd.wire.ids import RangeSet
from dtnd.wire.packing import pack


class DeliveredIdLog(Hooks):
    """A log of the agent's arrived ids, which are grouped into pages by expiry.

    Each commit appends one record per page with the new ids. A page's records are merged once they are
    numerous.
    """

    def __init__(self, agent: Agent, database: Database, epoch: float) -> None:
        self._agent = agent
        self._epoch = epoch
        self._new_ids = ArrivedIdSet()
        self._record_numbers: dict[float, list[int]] = defaultdict(list)
        """The numbers of the stored records of each page, by the page's expiry."""
        self._last_number = 0
        for key, (absolute_expiry, boundaries) in database.items(ARRIVED):
            self._last_number = int.from_bytes(key)
            until = float(round(absolute_expiry - epoch))
            self._record_numbers[until].append(self._last_number)
            agent.history.add_arrived_ids(until, RangeSet(list(boundaries)))

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        """Queue the ids of `bundles` for the next commit if this node is their destination."""
        if bundles[0].flow.destination == self._agent.number:
            self._new_ids.add_bundles(bundles)

    def shift_expiry(self, seconds: float) -> None:
        """Move every page's expiry by `seconds` after a step of scenario time. Stored records stay valid."""
        self._epoch -= seconds
        self._new_ids.shift_expiry(seconds)
        self._record_numbers = defaultdict(
            list, {until + seconds: numbers for until, numbers in self._record_numbers.items()}
        )

    def get_changes(self) -> list[Change]:
        """Return the changes that append the new ids, merge long pages and delete expired ones."""
        pages, changes = self._agent.arrived_ids.pages, []
        for until, ids in self._new_ids.pages.items():
            if until in pages:
                if len(self._record_numbers[until]) > 64 + len(pages[until].boundaries) // 16:
                    changes += self._delete_page(until)
                    ids = pages[until]
                self._last_number += 1
                self._record_numbers[until].append(self._last_number)
                changes.append(
                    (ARRIVED, self._last_number.to_bytes(8), pack((until + self._epoch, ids.boundaries)))
                )
        self._new_ids = ArrivedIdSet()
        for until in self._record_numbers.keys() - pages.keys():
            changes += self._delete_page(until)
        return changes

    def _delete_page(self, until: float) -> list[Change]:
        """Drop the page that expires at `until`, and return the changes that delete its records."""
        return [(ARRIVED, number.to_bytes(8), None) for number in self._record_numbers.pop(until)]
