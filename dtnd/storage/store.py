"""The bundle store: keeps on disk the bundles that the agent's buffer holds."""

import logging
from collections.abc import Callable
from contextlib import suppress

from dtnd.agent.algorithm import Hooks
from dtnd.agent.bundle import Bundle
from dtnd.storage.batch import EncodedBundles
from dtnd.storage.committer import Committer
from dtnd.storage.database import ChecksumError, Database
from dtnd.storage.disk_space import DiskSpaceMonitor
from dtnd.storage.index import BundleIndex
from dtnd.system.memory import get_memory_limit, get_private_bytes

_MAX_PENDING_BYTES = 32 << 20
_MAX_PENDING_BUNDLES = 1 << 18
_MIN_BUNDLES_FOR_MEMORY_LIMIT = 20_000
"""The memory limit applies only above this count, because the interpreter retains freed memory."""
_LOW_MEMORY_REASON = "the node's bundle records use half of its memory; wait until some bundles have left"


class Store(Hooks):
    """Holds the bundle index, the committer and the disk-space monitor.

    It adds backpressure, the memory limit and compaction, which involve all three.
    """

    def __init__(self, database: Database, epoch: float) -> None:
        self.on_commit: Callable[[], None] = lambda: None
        """Called when a commit ends, to schedule the work that depends on it."""
        self.on_corrupt: Callable[[list[Bundle]], None] = lambda bundles: None
        """Called with bundles that fail their checksums. It must remove them from the buffer."""
        self._database, self._is_memory_low, self._compacted_commit_count = database, False, -1
        self.index = index = BundleIndex(database, epoch, lambda bundles: self.on_corrupt(bundles))
        self.disk = DiskSpaceMonitor(database, index)
        self.committer = Committer(database, index, self.disk, lambda: self.on_commit())

    @property
    def is_backlogged(self) -> bool:
        """Whether applications must wait, because too much is uncommitted or memory is low."""
        return (
            self.index.pending_bytes > _MAX_PENDING_BYTES
            or self.index.pending_bundle_count > _MAX_PENDING_BUNDLES
            or self.index.uncommitted_bytes > self.disk.free_bytes
            or self._is_memory_low
        )

    @property
    def is_overloaded(self) -> bool:
        """Whether so much awaits a commit that the node must stop reading from its neighbours too."""
        return (
            self.index.pending_bytes > 4 * _MAX_PENDING_BYTES
            or self.index.pending_bundle_count > 2 * _MAX_PENDING_BUNDLES
        )

    def check_capacity(self, byte_count: int) -> str:
        """Return the rejection reason if commits fail, memory is low or `byte_count` more bytes do not fit.

        Return "" if the bytes may be added.
        """
        return self.committer.get_failure_message() or (
            _LOW_MEMORY_REASON if self._is_memory_low else self.disk.check_capacity(byte_count)
        )

    def add_bundles(self, encoded: EncodedBundles) -> None:
        """Queue for an immediate commit the bundles of `encoded` that the agent has admitted.

        Call it right after the agent has processed the records.
        """
        self.committer.is_urgent = True
        self.index.add_bundles(encoded)

    def on_removed(self, bundles: list[Bundle], reason: str, now: float) -> None:
        self.index.remove_bundles(bundles)
        self.committer.mark_dirty()

    def on_renoted(self, bundle: Bundle) -> None:
        if bundle.store_offset:
            self.index.mark_note_changed(bundle)
            self.committer.mark_dirty()

    def run_maintenance(self) -> None:
        """Check memory and disk space, clear stale readers and compact batches. Call it every few seconds."""
        is_memory_low = (
            self.index.count_bundles() > _MIN_BUNDLES_FOR_MEMORY_LIMIT
            and 2 * get_private_bytes() > get_memory_limit()
        )
        if is_memory_low and not self._is_memory_low:
            logging.getLogger("dtnd").warning(_LOW_MEMORY_REASON)
        self._is_memory_low = is_memory_low
        if self.committer.failure:
            return
        if not is_memory_low:
            self.disk.update_full_reason()
        if not self.committer.running_commit:
            self._database.clear_stale_readers()
        if self._compacted_commit_count != self.committer.commit_count:
            self._compacted_commit_count = self.committer.commit_count
            self._compact_batches()

    def _compact_batches(self) -> None:
        """Move the bundles of sparse or small batches into new ones, as far as memory and disk allow."""
        for batch in self.index.select_batches_to_compact():
            if self.is_backlogged or 2 * (self.index.pending_bytes + batch.live_bytes) > self.disk.free_bytes:
                return
            with suppress(ChecksumError):
                encoded = self.index.read_bundles([bundle for bundle in batch.bundles if bundle])
                self.index.remove_bundles(encoded.bundles)
                self.add_bundles(encoded)
