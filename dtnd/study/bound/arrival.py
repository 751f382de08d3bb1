"""Finds the messages that could meet their deadlines with unlimited link rates and relay buffers."""

import numpy as np
from numpy.typing import NDArray

from dtnd.scenario.network import Network
from dtnd.study.contacts import ContactArray

MessageArray = NDArray[np.void]
"""Messages sorted by time, with the fields `time`, `deadline`, `source`, `destination` and `size`."""

_CONTACTS_PER_STEP = 500
"""Relaxing this many contacts costs one step of the search budget, as does visiting one node."""


class EarliestArrivalSearch:
    """Dijkstra's algorithm over contacts. A node is identified by its index in `node_ids`."""

    def __init__(self, network: Network, contacts: ContactArray, max_steps: int) -> None:
        self.node_ids = np.array(sorted(network.names))
        self._remaining_steps = float(max_steps)
        contacts = contacts[np.lexsort((contacts["end"], contacts["sender"]))]
        sender_offsets = np.searchsorted(contacts["sender"], self.node_ids[1:])
        self._starts, self._ends, self._delays = (
            np.split(contacts[name].copy(), sender_offsets) for name in ("start", "end", "delay")
        )
        self._receivers = np.split(np.searchsorted(self.node_ids, contacts["receiver"]), sender_offsets)

    @property
    def is_exhausted(self) -> bool:
        """Whether the searches so far have together exceeded `max_steps`."""
        return self._remaining_steps < 0

    def compute_arrival_times(
        self, source: int, start_time: float, destinations: NDArray[np.intp], horizon: float
    ) -> NDArray[np.float64]:
        """Return the earliest arrival at each of `destinations` from `source` at `start_time`.

        The search stops at `horizon`, so a result above `horizon` may be later than the true one.
        """
        arrival_times = np.full(len(self.node_ids), np.inf)
        visited_penalty = np.zeros(len(self.node_ids))
        unique_destinations = np.flatnonzero(np.bincount(destinations))
        arrival_times[source] = start_time
        while True:
            node = int((arrival_times + visited_penalty).argmin())
            now = arrival_times[node] + visited_penalty[node]
            if now > horizon or now >= arrival_times[unique_destinations].max():
                return arrival_times[destinations]
            visited_penalty[node] = np.inf
            usable = slice(self._ends[node].searchsorted(now, "right"), None)
            candidates = np.maximum(self._starts[node][usable], now) + self._delays[node][usable]
            np.minimum.at(arrival_times, self._receivers[node][usable], candidates)
            self._remaining_steps -= 1 + len(candidates) / _CONTACTS_PER_STEP


def find_deliverable(
    network: Network, offered: MessageArray, search: EarliestArrivalSearch
) -> NDArray[np.bool_]:
    """Return a mask of `offered`: False if a message exceeds its source's buffer or has no timely route.

    Arrival time is monotonic in creation time, which permits bisection: a search from one message's time
    accepts the earlier messages whose deadlines it meets, and rejects the later ones whose deadlines it
    misses.
    """
    is_deliverable = np.ones(len(offered), np.bool_)
    order = np.argsort(offered["source"], kind="stable")
    rows_by_source = np.split(order, np.searchsorted(offered["source"][order], search.node_ids[1:]))
    for source, source_rows in enumerate(rows_by_source):
        capacity = network.nodes[network.names[search.node_ids[source]]].buffer
        is_deliverable[source_rows] = offered["size"][source_rows] <= capacity
        undecided = [source_rows[is_deliverable[source_rows]]]
        while undecided and not search.is_exhausted:
            if not len(rows := undecided.pop()):
                continue
            middle, deadlines = len(rows) // 2, offered["deadline"][rows]
            destinations = np.searchsorted(search.node_ids, offered["destination"][rows])
            is_late = deadlines < search.compute_arrival_times(
                source, offered["time"][rows[middle]], destinations, deadlines.max()
            )
            is_deliverable[rows[middle:][is_late[middle:]]] = False
            undecided += [rows[:middle][is_late[:middle]], rows[middle + 1 :][~is_late[middle + 1 :]]]
    return is_deliverable
