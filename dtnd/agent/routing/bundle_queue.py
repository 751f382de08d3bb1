"""CGR's queue of bundles that have the same routes, sorted by expiry."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

from dtnd.agent.bundle import Bundle

_get_expiry = attrgetter("expires")


class RouteKey(NamedTuple):
    """The properties of a bundle that determine its routes."""

    destination: int
    excluded_nodes: tuple[int, ...]
    """The nodes that the bundle has visited, preceded by its `avoid` mark if it has one."""
    size_class: int
    """An index into `RouteSearch.size_limits`."""
    priority: int


class BundleQueue:
    """A sorted list with a head index, so that removal near the front does not shift the other items."""

    def __init__(self, route_key: RouteKey, source: int, service: int, now: float) -> None:
        self.route_key = route_key
        self.source = source
        self.service = service
        self.created_time = now
        self._items: list[Bundle] = []
        """The entries before `_head` are None."""
        self._head = 0

    def __bool__(self) -> bool:
        return len(self._items) > self._head

    @property
    def first(self) -> Bundle:
        return self._items[self._head]

    @property
    def last(self) -> Bundle:
        return self._items[-1]

    def add(self, bundles: list[Bundle]) -> None:
        items, bundles = self._items, sorted(bundles, key=_get_expiry)
        if not self or bundles[0].expires >= items[-1].expires:
            items += bundles
        else:
            low = self.find_index_after(bundles[0].expires)
            high = self.find_index_after(bundles[-1].expires)
            self.replace_range(low, high, sorted(items[low:high] + bundles, key=_get_expiry))

    def remove(self, bundles: list[Bundle]) -> None:
        low = bisect_left(self._items, min(map(_get_expiry, bundles)), self._head, key=_get_expiry)
        high = self.find_index_after(max(map(_get_expiry, bundles)))
        removed = set(bundles)
        self.replace_range(low, high, [bundle for bundle in self._items[low:high] if bundle not in removed])

    def find_index_after(self, time: float) -> int:
        """Return the index of the first bundle that expires after `time`. Any change invalidates it."""
        if self and self._items[self._head].expires > time:
            return self._head
        return bisect_right(self._items, time, self._head, key=_get_expiry)

    def peek(self, index: int, count: int) -> list[Bundle]:
        """Return up to `count` bundles from `index` on, without removing them."""
        return self._items[index : index + count]

    def replace_range(self, low: int, high: int, bundles: list[Bundle]) -> None:
        """Replace the items at the indices `[low, high)` with `bundles`, which must preserve the order."""
        items, head = self._items, self._head
        freed_count = high - low - len(bundles)
        if freed_count > 0 and (low - head) * 16 <= len(items) - high:
            # The items before `low` are few: shift those instead of the tail.
            items[head:high] = [None] * freed_count + items[head:low] + bundles  # type: ignore[assignment]
            self._head += freed_count
            if 2 * self._head > len(items):
                del items[: self._head]
                self._head = 0
        else:
            items[low:high] = bundles
