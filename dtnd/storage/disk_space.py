"""The disk-space monitor: decides whether more bundles fit on the store's disk."""

from dtnd.storage.database import Database
from dtnd.storage.index import BundleIndex
from dtnd.system.log import log


class DiskSpaceMonitor:
    """Compares the free space of `database` with the uncommitted bytes of `index`."""

    def __init__(self, database: Database, index: BundleIndex) -> None:
        self._database, self._index = database, index
        self.free_bytes, self._rejected_bytes = database.get_free_bytes(), 0
        self.full_reason = ""
        """Why data was last rejected for lack of disk space. Empty again once that data would fit."""

    def check_capacity(self, byte_count: int) -> str:
        """Update `free_bytes`, and return the rejection reason if `byte_count` more do not fit, else ""."""
        self.free_bytes = self._database.get_free_bytes()
        # The index of small bundles adds an eighth, and a value is rounded up to whole pages.
        if (byte_count + self._index.uncommitted_bytes) * 9 // 8 + 4096 <= self.free_bytes:
            return ""
        if not self.full_reason:
            log.error("the disk of %s is full; rejecting bundles that do not fit", self._database.path)
        self.full_reason = f"the disk of {self._database.path} is full; free some space on it"
        self._rejected_bytes = byte_count
        return self.full_reason

    def update_free_bytes(self) -> None:
        self.free_bytes = self._database.get_free_bytes()

    def update_full_reason(self) -> None:
        """Set `full_reason` if no space is left. Clear it once the rejected data, or 16 MiB of it, fits."""
        self.update_free_bytes()
        if self.free_bytes <= 0:
            self.check_capacity(0)
        elif self.full_reason and not self.check_capacity(min(self._rejected_bytes, 16 << 20)):
            self.full_reason = ""
            log.info("the disk of %s has free space again", self._database.path)
