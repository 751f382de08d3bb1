"""A large payload that an application sends in chunks, and that the node stores as one fragment per chunk.

No fragment is forwarded before the last is on disk. Until then each has a mark, so that a restarted node
can drop it.
"""

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import EMPTY_NOTE, Bundle, Flow, Transfer
from dtnd.agent.fragmentation import FRAGMENTS_PER_BUFFER, MAX_FRAGMENT_BYTES, build_fragment
from dtnd.application.services import NodeServices
from dtnd.processing.fragmentation import build_fragment_flow, get_implementation
from dtnd.processing.transmission import BundleOptions
from dtnd.scenario.network import Network
from dtnd.storage.batch import EncodedBundles
from dtnd.wire import BytesLike, bundle as bp

_UNFINISHED_MARK = "unfinished"
_UNFINISHED_NOTE = EMPTY_NOTE.marked(unfinished=1)
_MIN_CHUNK_BYTES = 1 << 14
_BYTES_AFTER_PAYLOAD = 6
"""A CRC-32C with its CBOR head, and the break code that ends the bundle."""


def choose_chunk_size(network: Network, destination: int) -> int:
    """Return a size of which several fit any relay's buffer, or 0 if `destination` may not reassemble."""
    size = max(_MIN_CHUNK_BYTES, min(MAX_FRAGMENT_BYTES, network.min_relay_buffer // FRAGMENTS_PER_BUFFER))
    return size if get_implementation(network, destination) == "dtnd" else 0


def drop_unfinished_uploads(agent: Agent, now: float) -> None:
    """Drop the fragments of the uploads that a restart interrupted."""
    fragments = [
        bundle
        for bundle in agent.buffer
        if bundle.flow.assembly_id and _UNFINISHED_MARK in bundle.note.marks and not bundle.note.path
    ]
    agent.retention.drop_bundles(fragments, "unfinished", now)


class Upload:
    """One chunked payload in progress. `size` of its `total` bytes are stored."""

    def __init__(
        self, node: NodeServices, flow: Flow, options: BundleOptions, total: int, now: float
    ) -> None:
        """Reserve an id for a bundle whose payload has `total` bytes."""
        self._node, bundle_id = node, node.agent.admission.next_id
        node.agent.admission.next_id += 1
        self.primary, self._extensions, flow = node.transmitter.build_headers(flow, bundle_id, now, options)
        self._flow = build_fragment_flow(flow, bundle_id, self.primary, total)
        self._expires = now + flow.lifetime
        self.total, self.size = total, 0
        self._fragments: list[Bundle] = []
        self._deferred_transfers: list[Transfer] = []
        node.transmitter.upload_bytes += total

    @property
    def is_intact(self) -> bool:
        """Whether the fragments so far are still stored.

        They expire together, so only the first is checked. A corrupt one is dropped alone, so all are
        checked before the last chunk.
        """
        is_last_chunk = self.total - self.size <= (self._fragments[-1].size if self._fragments else 0)
        return all(
            fragment.is_stored for fragment in (self._fragments if is_last_chunk else self._fragments[:1])
        )

    def add_chunk(self, chunk: BytesLike, now: float) -> bool:
        """Store `chunk` as the next fragment. Return False if it is not admitted."""
        agent = self._node.agent
        expires = self._fragments[0].expires if self._fragments else self._expires
        fragment = build_fragment(self._flow, self.size, len(chunk), expires)
        fragment.note = _UNFINISHED_NOTE
        # If the buffer holds only this upload, waiting would never release the capacity reserved for others.
        if not agent.admission.admit_fragment(fragment, agent.buffer.used_bytes == self.size, now):
            return False
        primary = self.primary._replace(flags=self.primary.flags | bp.IS_FRAGMENT)
        data = bp.encode(primary._replace(fragment=(self.size, self.total)), chunk, self._extensions)
        payload_start = len(data) - len(chunk) - _BYTES_AFTER_PAYLOAD
        self._node.store.add_bundles(EncodedBundles(data, [fragment], [payload_start], [len(data)]))
        if fragment.flow.destination != agent.number:
            self._deferred_transfers.append(agent.deferral.withhold_bundles([fragment], now))
        self._fragments.append(fragment)
        self.size += len(chunk)
        return True

    def complete_transmission(self, now: float) -> None:
        """Clear the marks, in the commit that stores the last chunk, and then release the fragments."""
        node = self._node
        node.transmitter.upload_bytes -= self.total
        for fragment in self._fragments:
            marks = {name: value for name, value in fragment.note.marks.items() if name != _UNFINISHED_MARK}
            node.agent.retention.replace_note(fragment, fragment.note._replace(marks=marks))
        node.reassembler.complete_bundles(now)

        def release_fragments() -> None:
            for transfer in self._deferred_transfers:
                node.agent.deferral.release_bundles(transfer, node.clock.get_time())
            node.scheduler.schedule_poll()

        node.store.committer.add_commit_callback(release_fragments)

    def abort_transmission(self, now: float) -> None:
        """Drop the fragments stored so far."""
        self._node.transmitter.upload_bytes -= self.total
        self._node.agent.retention.drop_bundles(
            [fragment for fragment in self._fragments if fragment.is_stored], "unfinished", now
        )
