"""The rules for admitting fragments at their destination, for reassembly (RFC 9171, section 5.9)."""

from dtnd.agent.bundle import Bundle, Neighbour
from dtnd.agent.state import AgentState
from dtnd.wire.ids import SEQUENCE_MASK

MAX_TOTAL_BYTES = SEQUENCE_MASK
"""The largest payload that can be reassembled, in bytes."""
MAX_INCOMPLETE_FRAGMENTS = 1_000_000
MAX_INCOMPLETE_BUNDLES = 50_000
REASSEMBLY_BUFFER_COUNT = 2
"""The reassembly space, in multiples of the buffer capacity. It is separate from the buffer."""
RELAYED_REASSEMBLY_BUFFER_COUNT = 64
"""The same for fragments from a dtnd relay. Declined fragments could fill that relay, and block those that
would complete another bundle."""


def is_duplicate_fragment(fragment: Bundle, state: AgentState) -> bool:
    """Return whether the original bundle has arrived, or every byte of `fragment` is stored already."""
    flow, start, arrived_ids = fragment.flow, fragment.offset, state.history.arrived.ids
    if flow.assembly_id in arrived_ids or flow.original_id in arrived_ids:
        return True
    reassembly = state.inbox.reassemblies.get(flow.assembly_id)
    return (
        reassembly is not None
        and reassembly.covered_ranges.intersect_range(start, start + fragment.size).count_values()
        == fragment.size
    )


def has_reassembly_space(fragment: Bundle, sender: Neighbour | None, state: AgentState, now: float) -> bool:
    """Return whether all missing bytes of the bundle of `fragment` fit the reassembly space.

    The bundle that was admitted last can therefore always complete, so concurrent ones cannot deadlock.
    """
    flow, buffer, inbox = fragment.flow, state.buffer, state.inbox
    reassembly = inbox.reassemblies.get(flow.assembly_id)
    if inbox.incomplete_fragment_count >= MAX_INCOMPLETE_FRAGMENTS:
        return False
    if reassembly is None:
        free_bytes = buffer.capacity - inbox.used_bytes
        if flow.service not in inbox.receiver_counts:
            free_bytes = min(free_bytes, buffer.free_bytes)
        if (
            len(inbox.reassemblies) >= MAX_INCOMPLETE_BUNDLES
            or inbox.incomplete_fragment_count > MAX_INCOMPLETE_FRAGMENTS // 2
            or flow.total_bytes > state.controller.limit_backlog(fragment, free_bytes, now)
        ):
            return False
    is_relayed = sender is not None and not sender.is_third_party and sender.number != flow.source
    max_bytes = buffer.capacity * (RELAYED_REASSEMBLY_BUFFER_COUNT if is_relayed else REASSEMBLY_BUFFER_COUNT)
    missing_bytes = flow.total_bytes - (reassembly.covered_ranges.count_values() if reassembly else 0)
    return buffer.reassembly_bytes + max(missing_bytes, fragment.size) <= max_bytes
