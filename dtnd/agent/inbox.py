"""The delivery queues of the bundles that are destined for this node, and their reassembly state."""

from collections import Counter, defaultdict, deque

from dtnd.agent.buffer import Buffer
from dtnd.agent.bundle import Bundle, split_runs
from dtnd.agent.totals import add_to_total
from dtnd.link.model import BUNDLE_OVERHEAD
from dtnd.wire.ids import RangeSet


class ReassemblyState(Bundle):
    """The original of some stored fragments. They stay in the buffer as received; it never enters it."""

    __slots__ = ("covered_ranges", "fragments", "is_complete", "stored_bytes")

    def __init__(self, fragment: Bundle) -> None:
        super().__init__(
            fragment.flow.original_id, fragment.flow.total_bytes, fragment.expires, fragment.flow
        )
        self.fragments: list[Bundle] = []
        self.covered_ranges = RangeSet()
        """The byte ranges of the payload that the fragments cover."""
        self.stored_bytes = 0
        """The payload bytes of the fragments, overlaps included."""
        self.is_complete = False
        """Whether the fragments cover the entire payload."""


def _is_reassembled(bundle: Bundle) -> bool:
    return isinstance(bundle, ReassemblyState) and bundle.is_complete


class Inbox:
    """One queue for each service number. A bundle stays in the buffer until its application acknowledges."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.used_bytes = 0
        """The payload bytes of complete bundles, including those collected and not yet acknowledged."""
        self.deliverable_bytes: Counter[int] = Counter()
        """`used_bytes`, by service."""
        self.incomplete_bytes: Counter[int] = Counter()
        """By service, the total payload sizes of the bundles that lack fragments."""
        self.reassemblies: dict[int, ReassemblyState] = {}
        """By `Flow.assembly_id`."""
        self.completed_reassemblies: list[ReassemblyState] = []
        """The reassemblies that have completed since the driver last emptied this list."""
        self._partial_bytes = self._reassembled_bytes = 0
        self.incomplete_fragment_count = 0
        """The fragments of incomplete bundles. They are not in `used_bytes`: no application can free them."""
        self.receiver_counts: Counter[int] = Counter()
        """By service, the number of applications that receive on it."""
        self.ready_services: set[int] = set()
        """The services that have gained bundles since the driver last emptied this set."""
        self._queues: dict[int, deque[Bundle]] = defaultdict(deque)
        self._stale_count = 0
        """An upper bound on the entries of `_queues` that have left the buffer."""

    @property
    def free_bytes(self) -> int:
        """The capacity for bundles whose service has a receiver. Bundles in transit do not reduce it."""
        return self._buffer.capacity - self.used_bytes + self._buffer.reassembly_bytes - self._partial_bytes

    @property
    def unread_bytes(self) -> int:
        """The bytes of `used_bytes` on services that have no receiver."""
        return self.used_bytes - sum([self.deliverable_bytes[service] for service in self.receiver_counts])

    def add(self, service: int, bundles: list[Bundle]) -> None:
        """Queue `bundles`, which are of one flow, for `service`. Fragments are reassembled first."""
        if bundles[0].flow.assembly_id:
            self._add_fragments(bundles)
        else:
            self._count_deliverable(service, sum([bundle.size for bundle in bundles]))
            self._queues[service].extend(bundles)
            self.ready_services.add(service)

    def _add_fragments(self, fragments: list[Bundle]) -> None:
        flow = fragments[0].flow
        state = self.reassemblies.get(flow.assembly_id) or self.reassemblies.setdefault(
            flow.assembly_id, ReassemblyState(fragments[0])
        )
        self._count_reassembly(state, -1)
        state.fragments += fragments
        for fragment in fragments:
            state.stored_bytes += fragment.size
            state.covered_ranges.add(fragment.offset, fragment.offset + fragment.size)
        if not state.is_complete and state.covered_ranges.boundaries == [0, state.size]:
            state.is_complete = True
            self.completed_reassemblies.append(state)
            self._queues[flow.service].append(state)
            self.ready_services.add(flow.service)
        self._count_reassembly(state, 1)

    def _count_reassembly(self, state: ReassemblyState, sign: int) -> None:
        """Add `state` to the byte totals if `sign` is 1, or subtract it if `sign` is -1."""
        if state.is_complete:
            self._reassembled_bytes += sign * state.stored_bytes
            self._count_deliverable(state.flow.service, sign * state.stored_bytes)
        elif state.fragments:
            self._partial_bytes += sign * state.stored_bytes
            self.incomplete_fragment_count += sign * len(state.fragments)
            add_to_total(self.incomplete_bytes, state.flow.service, sign * state.size)
            self._buffer.update_reassembly_bytes(
                self._partial_bytes, self._reassembled_bytes, self.used_bytes
            )

    def _count_deliverable(self, service: int, byte_count: int) -> None:
        self.used_bytes += byte_count
        add_to_total(self.deliverable_bytes, service, byte_count)
        if self._buffer.reassembly_bytes or self._reassembled_bytes:
            self._buffer.update_reassembly_bytes(
                self._partial_bytes, self._reassembled_bytes, self.used_bytes
            )

    def pop_bundles(self, service: int, max_bytes: float, max_bundles: float) -> list[Bundle]:
        """Dequeue up to `max_bundles` bundles of `service` within `max_bytes`; the first may be any size.

        Stop before a reassembled bundle, which `pop_reassembled` returns.
        """
        queue, bundles = self._queues.get(service), list[Bundle]()
        while queue and max_bundles > 0:
            bundle = queue.popleft()
            if bundle.is_stored:
                max_bytes -= bundle.size + BUNDLE_OVERHEAD
                if max_bytes < 0 and bundles:
                    queue.appendleft(bundle)
                    break
                bundles.append(bundle)
                max_bundles -= 1
            elif _is_reassembled(bundle):
                queue.appendleft(bundle)
                break
        return bundles

    def pop_reassembled(self, service: int) -> ReassemblyState | None:
        """Dequeue the next bundle of `service` if it is a reassembled one. Otherwise return None."""
        queue = self._queues.get(service)
        while queue and not queue[0].is_stored:
            if isinstance(bundle := queue.popleft(), ReassemblyState) and bundle.is_complete:
                return bundle
        return None

    def pop_all(self, service: int) -> list[Bundle]:
        """Dequeue all bundles of `service`, reassembled ones included."""
        return [
            bundle for bundle in self._queues.pop(service, ()) if bundle.is_stored or _is_reassembled(bundle)
        ]

    def requeue_bundles(self, service: int, bundles: list[Bundle]) -> None:
        """Return to the front of the queue `bundles` that an application did not acknowledge."""
        self._queues[service].extendleft(reversed(bundles))
        self.ready_services.add(service)

    def remove(self, bundles: list[Bundle], is_dequeued: bool) -> None:
        """Account for `bundles` that have left the buffer. Unless `is_dequeued`, they may still be queued."""
        if self.reassemblies:
            for assembly_id in {bundle.flow.assembly_id for bundle in bundles} - {0}:
                self._rebuild_reassembly(self.reassemblies.pop(assembly_id))
        for run in split_runs(bundles):
            if not run[0].flow.assembly_id:
                self._count_deliverable(run[0].flow.service, -sum([bundle.size for bundle in run]))
        if not is_dequeued:
            self._stale_count += len(bundles)
            if 2 * self._stale_count > sum(map(len, self._queues.values())):
                queues = {service: deque(self.pop_all(service)) for service in list(self._queues)}
                self._queues.update((service, queue) for service, queue in queues.items() if queue)
                self._stale_count = 0

    def _rebuild_reassembly(self, state: ReassemblyState) -> None:
        """Replace `state`, which has lost fragments, with one for the fragments that are still stored."""
        self._count_reassembly(state, -1)
        state.is_complete = False
        if remaining := [fragment for fragment in state.fragments if fragment.is_stored]:
            completed_count = len(self.completed_reassemblies)
            self._add_fragments(remaining)
            del self.completed_reassemblies[completed_count:]
