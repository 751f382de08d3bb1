"""A node's admission policy. The node advertises it, so that both ends of a link compute the same limits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dtnd.agent.congestion.smart.occupancy import Ingress
from dtnd.agent.congestion.smart.route_forecast import Egress
from dtnd.agent.schema_types import FiniteOrInfinity, Priority, Signed, SmallCount, Unsigned

ADVERTISEMENT_TAG = "smart-2"
"""Identifies the field layout. A node ignores an advertisement with another tag."""
MAX_NEXT_HOPS = 16

DETAIL_SCHEMAS = {
    ADVERTISEMENT_TAG: tuple[
        str,
        Unsigned,
        Unsigned,
        bool,
        tuple[Signed, ...],
        tuple[tuple[Signed, Priority, Signed, FiniteOrInfinity], ...],
        Signed,
        tuple[tuple[FiniteOrInfinity, Signed], ...],
        tuple[tuple[Unsigned, Unsigned, Priority, Unsigned, SmallCount, bool], ...],
    ]
}
"""The tag, followed by the fields of `Advertisement`."""


class Advertisement(NamedTuple):
    """The detail of an availability message. Fields are sent by position."""

    slot_bytes: int = 0
    """The size of one slot of the deadlock reserve: that of the largest bundle."""
    max_slot_count: int = 0
    """The maximum number of slots that a bundle must leave free."""
    is_exempt: bool = False
    """Whether bundles two hops from their destination may fill the buffer too."""
    next_hops: Sequence[int] = ()
    """The next hops of the stored bundles."""
    reservations: Sequence[tuple[int, int, int, float]] = ()
    """Capacity kept for waiting senders: an `Ingress`, its bytes, and their earliest arrival time."""
    replica_bytes: int = 0
    """The part of the advertised capacity that evictable replicas occupy."""
    eviction_costs: Sequence[tuple[float, int]] = ()
    """For the replicas to be evicted first: a cost, and the bytes of all replicas of at least that cost."""
    backlogs: Sequence[Sequence[Any]] = ()
    """The queues that may be near their limit: destination, service, priority, and a `Backlog`."""

    @classmethod
    def from_plain(cls, detail: Any) -> "Advertisement":
        """Decode a neighbour's `detail`. That of another controller gives an advertisement without limits."""
        has_length = isinstance(detail, tuple | list) and len(detail) == 1 + len(cls._fields)
        return cls(*detail[1:]) if has_length and detail[0] == ADVERTISEMENT_TAG else cls()

    def get_allowance(
        self, free_bytes: int, queue_limit: int, ingress: Ingress, size: int, egress: Egress, is_empty: bool
    ) -> int:
        """Return how many of `free_bytes` a run of bundles may take, the first of which has `size` bytes.

        `queue_limit` is the bytes that their queue may take, and `is_empty` is whether it is empty.
        """
        slot_count = self._count_reserved_slots(egress)
        usable_bytes = min(queue_limit, free_bytes - slot_count * self.slot_bytes)
        allowance = self._deduct_reservations(usable_bytes, ingress, size, egress)
        if is_empty and allowance < size:
            # Slots of its own size are enough, or a backlog of larger bundles would block a small one.
            usable_bytes = free_bytes - slot_count * min(size, self.slot_bytes)
            return min(size, queue_limit, self._deduct_reservations(usable_bytes, ingress, size, egress))
        return allowance

    def _deduct_reservations(self, free_bytes: int, ingress: Ingress, size: int, egress: Egress) -> int:
        """Return `free_bytes` less others' reservations of at least this priority due before departure."""
        own_bytes = same_priority_bytes = 0
        for neighbour_number, priority, reserved_bytes, arrival_time in self.reservations:
            if (neighbour_number, priority) == ingress:
                own_bytes = reserved_bytes
            elif priority > ingress[1] and arrival_time <= egress.departure_time:
                free_bytes -= reserved_bytes
            elif priority == ingress[1] and arrival_time <= egress.departure_time:
                same_priority_bytes += reserved_bytes
        # Senders with reservations may be blocked until a bundle in the opposite direction has passed.
        is_cross_traffic = self.max_slot_count and self.next_hops and egress.next_hop not in self.next_hops
        if own_bytes or is_cross_traffic:
            return max(free_bytes - same_priority_bytes, min(free_bytes, max(own_bytes, size)))
        return free_bytes - same_priority_bytes

    def _count_reserved_slots(self, egress: Egress) -> int:
        """Return the slots that a bundle must leave free: one for each hop before its last.

        The bundle nearest its destination can then always move, on any graph, up to `max_slot_count` hops.
        On longer routes, the last slot is open to a bundle whose next hop no stored bundle shares. A full
        node then always waits for two neighbours, which cannot continue indefinitely in a chain or a tree.
        """
        if self.is_exempt and egress.hop_count == 2:
            return 0
        slot_count = min(egress.hop_count - 1, self.max_slot_count)
        if (
            slot_count == self.max_slot_count
            and egress.next_hop not in self.next_hops
            and len(self.next_hops) < MAX_NEXT_HOPS
        ):
            slot_count -= 1
        return max(0, slot_count)

    def count_evictable_bytes(self, min_cost: float) -> int:
        """Return the bytes of the replicas that cost more than `min_cost`."""
        return max((byte_count for cost, byte_count in self.eviction_costs if cost > min_cost), default=0)
