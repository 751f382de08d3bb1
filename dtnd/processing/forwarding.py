"""Bundle forwarding (RFC 9171, section 5.4): turns the agent's transfers into the bytes that a link sends."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Neighbour, Transfer
from dtnd.link.peer import Peer
from dtnd.processing.clock import Clock
from dtnd.processing.decoding import BundleDecoder
from dtnd.processing.flags import REWRITTEN
from dtnd.processing.fragmentation import Fragmenter
from dtnd.processing.trailer import encode_trailer
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.database import ChecksumError
from dtnd.storage.store import Store
from dtnd.system.scheduler import PollScheduler
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.eid import Ipn
from dtnd.wire.extensions import encode_forwarded_blocks
from dtnd.wire.ids import RangeSet
from dtnd.wire.ion import adapt_for_ion

_MAX_ATTEMPTS_PER_POLL = 8


class BundleRewriter:
    """Updates the bundle age, hop count and previous node blocks of outgoing bundles."""

    def __init__(self, decoder: BundleDecoder, clock: Clock, node_number: int) -> None:
        self._decoder, self._clock, self._node_number = decoder, clock, node_number

    def needs_rewriting(self, bundles: list[Bundle]) -> bool:
        """Return whether any of `bundles` cannot be sent exactly as it is stored."""
        if any(flags & REWRITTEN for flags in {bundle.flow.flags for bundle in bundles}):
            return True
        return self._clock.forward_step_time > -math.inf and any(map(self._has_wrong_creation_time, bundles))

    def _has_wrong_creation_time(self, bundle: Bundle) -> bool:
        """Return whether `bundle` was created here before the wall clock stepped forward."""
        return bundle.flow.source == self._node_number and bundle.created < self._clock.forward_step_time

    def rewrite_bundles(
        self, encoded: EncodedBundles, now: float, should_strip_origin: bool
    ) -> list[BytesLike]:
        """Return the bundles' bytes with updated extension blocks (step 4), computed once per run and age."""
        view, bundles, local_number = memoryview(encoded.data), iter(encoded.bundles), self._node_number
        parts: list[BytesLike] = []
        start = 0
        for run in self._decoder.scanner.scan_bundles(view):
            sample, extensions = run.sample, self._decoder.classify_run(run)[1]
            if should_strip_origin and extensions.origin:
                origins = {block.number for block in sample.blocks if block.type == bp.ORIGIN}
                extensions = extensions._replace(
                    rewritten_numbers=extensions.rewritten_numbers | origins - extensions.secured_numbers
                )
            primary_size = sample.blocks[0].start - sample.start
            header_size = sample.blocks[-1].start - sample.start
            blocks_by_age: dict[int | None, bytes] = {}
            for time, end, bundle in zip(run.rows.creation_times, run.rows.ends, bundles, strict=False):
                age = None
                if extensions.age_ms is not None or not time or self._has_wrong_creation_time(bundle):
                    age = max(0, round((now - bundle.created + bundle.flow.age_offset_s) * 1000))
                if age not in blocks_by_age:
                    previous_node = None if bundle.flow.source == local_number else Ipn(local_number, 0)
                    blocks_by_age[age] = encode_forwarded_blocks(
                        run.sample_data, sample, extensions, previous_node, age
                    )
                parts += (
                    view[start : start + primary_size],
                    blocks_by_age[age],
                    view[start + header_size : end],
                )
                start = end
        return parts


@dataclass(eq=False)
class Forwarder:
    """The source of one link's blocks, to which the link reports each block's outcome."""

    _peer: Peer
    _agent: Agent
    _store: Store
    _clock: Clock
    _rewriter: BundleRewriter
    _fragmenter: Fragmenter
    _scheduler: PollScheduler
    _receiver_name: str
    """The neighbour's name if the scenario gives it no `id`, so that it can check its number. Else empty."""

    @property
    def neighbour(self) -> Neighbour:
        return self._agent.neighbours[self._peer.number]

    @property
    def may_have_block(self) -> bool:
        return self._peer.number in self._agent.ready_neighbours

    def get_next_block(
        self, now: float, get_max_bytes: Callable[[Transfer, int], float] | None = None
    ) -> tuple[Transfer, BytesLike] | None:
        """Start the next transfer to the neighbour and return it with its bytes, or None if there is none.

        `get_max_bytes(transfer, block_bytes)` returns the link's size limit for one bundle.
        """
        peer, agent = self._peer, self._agent
        if peer.number not in agent.ready_neighbours:
            return None
        for _ in range(_MAX_ATTEMPTS_PER_POLL):
            transfer = agent.build_transfer(peer.number, now)
            if transfer is None:
                agent.ready_neighbours.discard(peer.number)
                return None
            try:
                block = self._encode_block(transfer)
                max_bytes = get_max_bytes(transfer, len(block)) if get_max_bytes else math.inf
                if not self._fragmenter.fragment_oversized_bundles(transfer, len(block), max_bytes, now):
                    peer.counts["sent_bytes"] += transfer.size
                    return transfer, block
            except ChecksumError:
                agent.transfers.fail_transfer(transfer, now)
        agent.ready_neighbours.add(peer.number)
        self._scheduler.schedule_poll()
        return None

    def reload_block(self, token: Transfer) -> BytesLike | None:
        """Return the transfer's bytes again, or None if a clock step or a removal would change them."""
        if token.start_time <= self._clock.last_step_time or not all(
            bundle.is_stored for bundle in token.bundles
        ):
            return None
        try:
            return self._encode_block(token)
        except ChecksumError:
            return None

    def on_transfer_acknowledged(self, token: Transfer, declined: RangeSet | None, now: float) -> None:
        """Report that the neighbour has accepted the transfer's bundles, except the indices in `declined`."""
        self._agent.transfers.acknowledge_transfer(token, declined, now)

    def on_transfer_failed(self, token: Transfer, has_timed_out: bool, now: float) -> None:
        """Return the transfer's bundles to the router."""
        self._agent.transfers.fail_transfer(token, now, has_timed_out)

    def should_keep_waiting(self, token: Transfer, now: float) -> bool:
        """Return whether the transfer should stay open until the next contact."""
        return self._agent.transfers.should_resume_transfer(token, now)

    def _encode_block(self, transfer: Transfer) -> BytesLike:
        """Read the transfer's bundles from the store and return them as one block. Raise ChecksumError."""
        peer, store, bundles = self._peer, self._store, transfer.bundles
        # A third-party destination has no use for dtnd's origin block, and strict decoders reject it.
        should_strip_origin = peer.is_third_party and bundles[0].flow.destination == peer.number
        if should_strip_origin or self._rewriter.needs_rewriting(bundles):
            parts = self._rewriter.rewrite_bundles(
                store.index.read_bundles(bundles), transfer.start_time, should_strip_origin
            )
        else:
            parts = [store.index.read_extent(extent) for extent in store.index.find_extents(bundles)]
        # A third-party neighbour's `block_bytes` is zero, so its block is exactly one bundle.
        if not peer.is_third_party:
            parts.append(encode_trailer(transfer, peer.local_number, self._receiver_name, self._clock))
        block = parts[0] if len(parts) == 1 else b"".join(parts)
        return adapt_for_ion(block) if peer.config.implementation == "ion" else block
