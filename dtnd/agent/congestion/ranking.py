"""A buffer's bundles in eviction order."""

import heapq
from collections.abc import Callable
from itertools import count

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.node_view import NodeView


class Ranking(Hooks):
    """Orders bundles by `key`, which may change only with a bundle's note, then by order of arrival.

    The heap is built on first use, so it costs nothing in a buffer that never overflows.
    """

    def __init__(self, node: NodeView, key: Callable[[Bundle], float]) -> None:
        self._node = node
        self._key = key
        self._heap: list[tuple[float, int, Bundle]] = []
        self._serials: dict[Bundle, int] = {}
        self._serial_counter = count()
        node.add_hooks(self)

    def on_stored(self, bundles: list[Bundle], sender: Neighbour | None, now: float) -> None:
        for bundle in bundles:
            self.on_renoted(bundle)

    def on_renoted(self, bundle: Bundle) -> None:
        if len(self._heap) > 2 * len(self._node.buffer) + 64:
            self._heap, self._serials = [], {}
        elif self._heap:
            serial = self._serials.setdefault(bundle, next(self._serial_counter))
            heapq.heappush(self._heap, (self._key(bundle), serial, bundle))

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        for bundle in bundles if self._serials else ():
            self._serials.pop(bundle, None)

    def select_lowest(self, byte_count: int) -> list[Bundle]:
        """Return the lowest-ranked droppable bundles that total `byte_count`, or all if there are fewer."""
        if byte_count <= 0:
            return []
        if not self._heap:
            self._serials = dict(zip(self._node.buffer, self._serial_counter, strict=False))
            self._heap = sorted((self._key(b), serial, b) for b, serial in self._serials.items())
        heap, local_number, selected = self._heap, self._node.number, []
        valid_entries: dict[Bundle, tuple[float, int, Bundle]] = {}
        while heap and byte_count > 0:
            key, _, bundle = entry = heapq.heappop(heap)
            if not bundle.is_stored or bundle in valid_entries or key != self._key(bundle):
                continue
            if bundle.flow.destination != local_number:
                valid_entries[bundle] = entry
                if not bundle.active_transfers:
                    selected.append(bundle)
                    byte_count -= bundle.size
        for entry in valid_entries.values():
            heapq.heappush(heap, entry)
        return selected
