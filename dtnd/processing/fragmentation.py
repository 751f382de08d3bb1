"""Bundle fragmentation (RFC 9171, section 5.8) of stored bytes, for the agent or for a link's size limit."""

from contextlib import suppress

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Flow, Transfer
from dtnd.agent.fragmentation import MAX_FRAGMENT_BYTES, limit_fragment_count
from dtnd.errors import DecodeError
from dtnd.processing.flags import FRAGMENT
from dtnd.scenario.network import Network
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.database import ChecksumError
from dtnd.storage.store import Store
from dtnd.wire import bundle as bp
from dtnd.wire.eid import is_anonymous
from dtnd.wire.fragments import MAX_FRAGMENT_OVERHEAD, fragment_bundle
from dtnd.wire.ids import compute_hashed_id

_MAX_HOP_GROWTH_BYTES = 64
"""By how much the bundle age, hop count and previous node blocks may grow when a bundle is forwarded."""


def build_fragment_flow(flow: Flow, original_id: int, primary: bp.Primary, total: int) -> Flow:
    """Return the flow of the fragments of bundle `original_id`, whose payload has `total` bytes."""
    # Only the primary block identifies the reassembly, because a fragment may lack any other block.
    key = compute_hashed_id(
        (primary.source, primary.creation_time, primary.sequence, primary.destination, total)
    )
    return flow._replace(
        flags=flow.flags | FRAGMENT, assembly_id=key, original_id=original_id, total_bytes=total
    )


def get_implementation(network: Network, node_number: int) -> str:
    """Return the `implementation` of a node, or "other" if the scenario lacks the node."""
    return network.get_node_config(node_number).implementation if node_number in network.names else "other"


class Fragmenter:
    """Replaces a stored bundle with its fragments, in both the agent and the store."""

    def __init__(self, agent: Agent, store: Store, network: Network) -> None:
        self._agent, self._store, self._network = agent, store, network

    def fragment_oversized_bundles(
        self, transfer: Transfer, block_size: int, max_bytes: float, now: float
    ) -> bool:
        """Fragment the transfer's bundles that exceed `max_bytes`, the link's limit for one bundle.

        Return whether the transfer, whose block has `block_size` bytes, was cancelled for that.
        """
        if block_size <= max_bytes:
            return False
        stored, splits = self._store.index.read_bundles(transfer.bundles), []
        trailer_size = max(0, block_size - len(stored.data))
        for bundle, start, end in zip(stored.bundles, [0, *stored.ends], stored.ends, strict=False):
            payload_limit = max_bytes - (end - start - bundle.size) - trailer_size - _MAX_HOP_GROWTH_BYTES
            fragment_size = int(min(MAX_FRAGMENT_BYTES, payload_limit - MAX_FRAGMENT_OVERHEAD))
            if bundle.size > payload_limit and fragment_size > 0 and self._can_split(bundle):
                splits.append((bundle, fragment_size))
        if splits:  # Otherwise the link defers the transfer.
            self._agent.transfers.cancel_transfer(transfer, now)
        for bundle, fragment_size in splits:
            self.split_bundle(bundle, fragment_size, now)
        return bool(splits)

    def _can_split(self, bundle: Bundle) -> bool:
        """Return whether the bundle's flags and endpoints allow fragmentation, and the store has space."""
        if get_implementation(self._network, bundle.destination) == "hdtn" and not bundle.flow.assembly_id:
            return False  # HDTN does not reassemble.
        # A bundle whose primary block is corrupt is dropped when it is read with its checksum.
        with suppress(DecodeError):
            primary = bp.read_primary(self._store.index.read_bundle_header(bundle))
            if primary.flags & bp.MUST_NOT_FRAGMENT or is_anonymous(primary.source):
                return False
        return not self._store.check_capacity(2 * bundle.size)

    def split_bundle(self, bundle: Bundle, fragment_size: int, now: float) -> bool:
        """Replace `bundle` with fragments. Return False if it must not be fragmented, or the disk is full."""
        if not self._can_split(bundle):
            return False
        try:
            data = self._store.index.read_bundles([bundle]).data
        except ChecksumError:
            return not bundle.is_stored
        decoded, flow = bp.decode(data), bundle.flow
        if not flow.assembly_id:
            flow = build_fragment_flow(flow, bundle.id, decoded.primary, bundle.size)
        fragment_size = limit_fragment_count(bundle.size, fragment_size)
        fragments = self._agent.fragmentation.replace_bundle(bundle, flow, fragment_size, now)
        for fragment, (encoded, start) in zip(
            fragments, fragment_bundle(data, decoded, fragment_size), strict=True
        ):
            self._store.add_bundles(EncodedBundles(encoded, [fragment], [start], [len(encoded)]))
        return True
