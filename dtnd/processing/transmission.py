"""Bundle transmission (RFC 9171, section 5.2): creates, encodes and stores bundles that originate here."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cbor2

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle, Flow
from dtnd.processing.clock import Clock
from dtnd.processing.flags import REPORT_REQUESTS, REWRITTEN
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.store import Store
from dtnd.wire import BytesLike, bundle as bp
from dtnd.wire.eid import NONE, Eid, Ipn
from dtnd.wire.extensions import encode_age_block
from dtnd.wire.ids import SEQUENCE_MASK, split_id
from dtnd.wire.runs import encode_run


class BundleOptions(NamedTuple):
    """The header fields of a new bundle that its flow does not determine."""

    destination: Eid | None = None
    source: Eid | None = None
    """If None, each endpoint ID is the flow's, in the ipn scheme."""
    report_to: Eid = NONE
    flags: int = 0
    """Bundle processing control flags."""
    hop_limit: int = 0


@lru_cache
def _encode_extension_blocks(incarnation: int, priority: int, hop_limit: int, has_age: bool) -> bytes:
    """Return a new bundle's origin block, and its hop count and bundle age blocks if it needs them."""
    contents = [
        (bp.ORIGIN, 2, [incarnation, priority]),
        *[(bp.HOP_COUNT, 3, [hop_limit, 0])] * (hop_limit > 0),
    ]
    blocks = [
        bp.encode_block(block_type, number, bp.IN_EVERY_FRAGMENT, bp.CRC32C, cbor2.dumps(content))
        for block_type, number, content in contents
    ]
    return b"".join(blocks) + encode_age_block(4, 0) * has_age


class Transmitter:
    """Creates this node's own bundles in the agent, and adds their encoded bytes to the store."""

    def __init__(self, agent: Agent, store: Store, clock: Clock) -> None:
        self._agent, self._store, self._clock = agent, store, clock
        self.upload_bytes = 0
        """The summed total lengths of the payloads that applications are now uploading in chunks."""

    def create_bundles(
        self, flow: Flow, payloads: Sequence[BytesLike], options: BundleOptions, now: float
    ) -> EncodedBundles | None:
        """Create and store a bundle per payload, up to the first that is not admitted. None if none is."""
        bundles = self._agent.admission.create_bundles(flow, list(map(len, payloads)), now, now)
        return self.store_bundles(bundles, payloads[: len(bundles)], options) if bundles else None

    def store_bundles(
        self, bundles: list[Bundle], payloads: Sequence[BytesLike], options: BundleOptions
    ) -> EncodedBundles:
        """Encode and store `bundles`, which the agent has just created in one call."""
        first = bundles[0]
        primary, extensions, flow = self.build_headers(first.flow, first.id, first.created, options)
        if flow is not first.flow:
            for bundle in bundles:
                bundle.flow = flow
        data, payload_starts, ends = encode_run(primary, extensions, payloads)
        self._store.add_bundles(encoded := EncodedBundles(data, bundles, payload_starts, ends))
        return encoded

    def build_headers(
        self, flow: Flow, bundle_id: int, created: float, options: BundleOptions
    ) -> tuple[bp.Primary, bytes, Flow]:
        """Return a new bundle's primary block, its extension blocks, and `flow` with the matching flags."""
        destination = options.destination or Ipn(flow.destination, flow.service)
        endpoints = destination, options.source or Ipn(flow.source, flow.source_service), options.report_to
        time, lifetime = self._clock.to_dtn_time_ms(created), min(round(flow.lifetime * 1000), (1 << 64) - 1)
        primary = bp.Primary(options.flags, bp.CRC32C, *endpoints, time, bundle_id & SEQUENCE_MASK, lifetime)
        if flags := options.flags & REPORT_REQUESTS | REWRITTEN * bool(options.hop_limit or not time):
            flow = flow._replace(flags=flags)
        incarnation = split_id(bundle_id)[0]
        return (
            primary,
            _encode_extension_blocks(incarnation, flow.priority, options.hop_limit, not time),
            flow,
        )
