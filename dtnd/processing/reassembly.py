"""Application data unit reassembly (RFC 9171, section 5.9). The fragments stay separate in the store."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from dtnd.agent.agent import Agent
from dtnd.agent.bundle import Bundle
from dtnd.agent.inbox import ReassemblyState
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.database import ChecksumError
from dtnd.storage.delivered_ids import DeliveredIdLog
from dtnd.storage.store import Store
from dtnd.wire import BytesLike
from dtnd.wire.bundle import Primary, read_primary

_MIN_CHUNK_BYTES = 1 << 19
_MAX_CHUNK_BYTES = 4 << 20


class Reassembler:
    """Records completed reassemblies, and reads their payloads from the stored fragments."""

    def __init__(self, agent: Agent, store: Store, delivered_ids: DeliveredIdLog) -> None:
        self._agent, self._store, self._delivered_ids = agent, store, delivered_ids

    def complete_bundles(self, now: float) -> None:
        """Record the arrival of each bundle whose last fragment was just added, in the same commit."""
        for bundle in (
            self._agent.admission.complete_reassemblies(now)
            if self._agent.inbox.completed_reassemblies
            else ()
        ):
            self._delivered_ids.on_stored([bundle], None, now)

    def _read_fragment(self, bundle: ReassemblyState, fragment: Bundle) -> EncodedBundles | None:
        """Return the fragment's bytes, or None if `bundle` has lost a fragment."""
        while bundle.is_complete:
            # The store drops the corrupt bundle, which may be another one in the same batch.
            with suppress(ChecksumError):
                return self._store.index.read_bundles([fragment])
        return None

    def read_primary_block(self, bundle: ReassemblyState) -> Primary | None:
        """Return the primary block of one fragment of `bundle`, or None if it has lost a fragment."""
        encoded = self._read_fragment(bundle, bundle.fragments[0])
        return read_primary(encoded.data) if encoded else None

    def read_payload_chunks(self, bundle: ReassemblyState) -> Iterator[BytesLike]:
        """Yield the payload in order, in at least one chunk. Stop early if a fragment is lost meanwhile."""
        pending: list[BytesLike] = []
        yielded_end = read_end = 0
        for fragment in sorted(bundle.fragments, key=attrgetter("offset")):
            end = fragment.offset + fragment.size
            if end <= read_end and bundle.size:
                continue
            if (encoded := self._read_fragment(bundle, fragment)) is None:
                return
            base = encoded.payload_starts[0] - fragment.offset
            pending.append(memoryview(encoded.data)[base + read_end : base + end])
            read_end = end
            if read_end - yielded_end >= _MIN_CHUNK_BYTES or read_end == bundle.size:
                data = memoryview(pending[0] if len(pending) == 1 else b"".join(pending))
                for offset in range(0, len(data) or 1, _MAX_CHUNK_BYTES):
                    yield data[offset : offset + _MAX_CHUNK_BYTES]
                if read_end == bundle.size:
                    return
                pending, yielded_end = [], read_end
