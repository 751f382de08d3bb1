"""Bundle reception (RFC 9171, section 5.6), for one block from a convergence layer at a time.

1. Decline the block if the store cannot take it, or if it does not decode.
2. Delete the bundles that are unintelligible, have an unsupported block or exceed their hop limit.
3. Offer the others to the agent, which discards duplicates and expired bundles and decides on admission.
4. Queue the requested status reports.
5. Store the admitted bundles, complete any reassembly, and acknowledge after the commit.
"""

from collections.abc import Callable
from dataclasses import dataclass

from dtnd.agent.agent import Agent
from dtnd.errors import DecodeError
from dtnd.link.peer import Peer
from dtnd.processing.clock import Clock
from dtnd.processing.decoding import BundleDecoder
from dtnd.processing.flags import (
    EXPIRED_BY_CLOCK,
    FRAGMENT,
    HOP_LIMIT_EXCEEDED,
    REPORT_REQUESTS,
    REPORT_UNKNOWN_BLOCK,
    REWRITTEN,
    UNDATED,
    UNINTELLIGIBLE,
    UNSUPPORTED_BLOCK,
)
from dtnd.processing.reassembly import Reassembler
from dtnd.processing.status_reports import StatusReporter
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.store import Store
from dtnd.wire import BytesLike
from dtnd.wire.bundle import extract_valid_bundles, read_primary
from dtnd.wire.ids import RangeSet

ALL_INDICES_END = 1 << 62
"""The range of indices up to this declines a block whose bundle count is unknown."""
_DELETION_REASONS = {
    UNINTELLIGIBLE: "unintelligible",
    UNSUPPORTED_BLOCK: "unsupported-block",
    HOP_LIMIT_EXCEEDED: "hop-limit",
}
_FLAGS_TO_PROCESS = ~(REWRITTEN | UNDATED | FRAGMENT)


@dataclass(eq=False)
class BlockReceiver:
    """The sink for one link's blocks."""

    _peer: Peer
    _agent: Agent
    _store: Store
    _clock: Clock
    _decoder: BundleDecoder
    _reassembler: Reassembler
    _status_reporter: StatusReporter
    _can_decline: bool
    """Whether the neighbour waits for an acknowledgement, and so keeps a bundle that is declined."""

    @property
    def is_store_unavailable(self) -> bool:
        return bool(self._store.committer.failure or self._store.disk.full_reason)

    def record_activity(self, now: float) -> None:
        """Notify the agent that the neighbour is responsive."""
        self._agent.control.record_activity(self._peer.number, now)

    def receive_block(
        self, block: BytesLike, start_time: float, acknowledge: Callable[[RangeSet], None]
    ) -> None:
        """Call `acknowledge` with the indices of the declined bundles, once all the others are on disk.

        `start_time` is when the block's first byte arrived, or any later time.
        """
        now = self._clock.get_time()
        if start_time <= self._clock.last_step_time:
            start_time = now
        encoded = (
            None if self._store.check_capacity(len(block)) else self._decode_block(block, start_time, now)
        )
        if encoded is None:
            acknowledge(RangeSet([0, ALL_INDICES_END]))
            return
        if any(flags & _FLAGS_TO_PROCESS for flags in {bundle.flow.flags for bundle in encoded.bundles}):
            declined = self._receive_flagged_bundles(encoded, now)
        else:
            declined = self._agent.admission.receive_bundles(self._peer.number, encoded.bundles, now)
        self._store.add_bundles(encoded)
        self._reassembler.complete_bundles(now)
        self._peer.counts["received_bytes"] += sum([bundle.size for bundle in encoded.bundles])
        self._store.committer.add_commit_callback(lambda: acknowledge(RangeSet.from_values(declined)))

    def _decode_block(self, block: BytesLike, start_time: float, now: float) -> EncodedBundles | None:
        """Return the block's bundles, or None if it is malformed and must be declined."""
        delay = self._peer.get_inbound_delay(start_time)
        try:
            return self._decoder.decode_block(block, start_time, now, delay)
        except DecodeError as error:
            self._peer.record_rejection("malformed", str(error))
        if not self._peer.is_third_party:
            return None
        # A third-party node cannot decode declined indices, and would retransmit all bundles indefinitely.
        try:
            return self._decoder.decode_block(extract_valid_bundles(block), start_time, now, delay)
        except DecodeError:
            return EncodedBundles(b"", [], [], [])

    def _receive_flagged_bundles(self, encoded: EncodedBundles, now: float) -> list[int]:
        """Run steps 2 to 4 for each bundle, and return the indices of the declined ones."""
        agent, bundles = self._agent, encoded.bundles
        deletion_reasons = [
            next((reason for flag, reason in _DELETION_REASONS.items() if bundle.flow.flags & flag), "")
            for bundle in bundles
        ]
        offered, declined = [], set()
        for index, (bundle, reason) in enumerate(zip(bundles, deletion_reasons, strict=True)):
            if reason:
                agent.accounting.count_discarded(bundle, reason)
            elif bundle.flow.flags & EXPIRED_BY_CLOCK and self._can_decline:
                declined.add(index)
                agent.accounting.count_declined([bundle])
                self._peer.record_rejection(
                    "too-old", "a bundle that this node's clock shows as expired; check both clocks"
                )
            else:
                offered.append(index)
        for index in agent.admission.receive_bundles(
            self._peer.number, [bundles[index] for index in offered], now
        ):
            declined.add(offered[index])
        for index, (bundle, start) in enumerate(zip(bundles, [0, *encoded.ends], strict=False)):
            if bundle.flow.flags & (REPORT_REQUESTS | REPORT_UNKNOWN_BLOCK):
                reason = deletion_reasons[index] or "expired" * (bundle.expires <= now)
                if bundle.is_stored or (reason and index not in declined):
                    primary = read_primary(encoded.data, start)
                    self._status_reporter.report_reception(primary, bundle, reason, now)
        return sorted(declined)
