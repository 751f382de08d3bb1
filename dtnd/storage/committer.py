"""Group commit: changes accumulate while one commit runs on another thread, and the next one writes them all.

If a commit with new bundles fails, none of them has been acknowledged. `CommitError` then makes the node
restart from what is on disk. Until a retry succeeds, the node accepts nothing and its removals stay queued.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dtnd.storage.database import Change, Database
from dtnd.storage.disk_space import DiskSpaceMonitor
from dtnd.storage.index import BundleIndex
from dtnd.system.log import log

_COMMIT_DELAY_S = 0.2
"""How long a change that no callback awaits may stay in memory. The delay reduces flash wear."""
_RETRY_INTERVAL_S = 1.0

ErrorCallback = Callable[[str], None]


class CommitError(Exception):
    """A commit with new bundles failed, so memory no longer matches the disk. The argument is the cause."""


class Committer:
    """Writes the changes of `index` and of all participants in one transaction, then runs the callbacks.

    `on_commit` is called when a commit ends, successfully or not, and must only schedule work.
    """

    def __init__(
        self, database: Database, index: BundleIndex, disk: DiskSpaceMonitor, on_commit: Callable[[], None]
    ) -> None:
        self._database, self._index, self._disk, self._on_commit = database, index, disk, on_commit
        self.participants: list[Callable[[], list[Change]]] = []
        """Each returns its changes when a commit begins, so that they are consistent with the bundles."""
        self.failure = ""
        """Why the last commit failed, or "". Nothing is acknowledged until a retry succeeds."""
        self.commit_count = 0
        self.is_urgent = self._is_dirty = self._is_running_urgent = self._is_stopped = False
        """`is_urgent` is set when bundles are added: the next commit then starts without delay."""
        self.running_commit: asyncio.Future[None] | None = None
        self._retried_changes: list[Change] = []
        """The participants' changes from a failed commit."""
        self._next_waiters: list[tuple[Callable[[], None], ErrorCallback | None]] = []
        self._running_waiters = self._next_waiters.copy()
        self._timer: asyncio.Handle | None = None
        self._executor = ThreadPoolExecutor(1, "commit")

    def get_failure_message(self) -> str:
        """Return `failure` as a rejection reason for applications, or "" if commits succeed."""
        return self.failure and f"the node cannot write its store: {self.failure}"

    def mark_dirty(self) -> None:
        """Note a change to write: the next `flush` schedules a commit within `_COMMIT_DELAY_S`."""
        self._is_dirty = True

    def add_commit_callback(
        self, callback: Callable[[], None], on_error: ErrorCallback | None = None
    ) -> None:
        """Call `callback` once every bundle added so far is on disk: at once if they all are already.

        Callbacks run in the order of registration. If a commit fails first, `on_error` is called with the
        cause instead.
        """
        if self.is_urgent or self._next_waiters:
            self._next_waiters.append((callback, on_error))
        elif self.running_commit and self._is_running_urgent:
            self._running_waiters.append((callback, on_error))
        else:
            callback()

    def add_sync_callback(self, callback: Callable[[], None], on_error: ErrorCallback | None = None) -> None:
        """Like `add_commit_callback`, but wait until every change so far is on disk, including removals."""
        self._next_waiters.append((callback, on_error))

    def flush(self) -> None:
        """Start an urgent commit, or set the timer for a delayed one or a retry, unless one is running."""
        if self.running_commit or self._is_stopped:
            return
        if (self.is_urgent or self._next_waiters) and not self.failure:
            self._start_commit()
        elif not self._timer and (
            self._is_dirty
            or self.failure
            # On a full disk, even empty commits help: LMDB reuses a page two commits after it was freed.
            or (self._disk.full_reason and self._database.has_reclaimable_pages)
        ):
            delay_s = _RETRY_INTERVAL_S if self.failure else _COMMIT_DELAY_S
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._start_commit)

    def _start_commit(self) -> None:
        """Collect all changes, and submit them to the commit thread as one transaction."""
        if self._timer:
            self._timer.cancel()
        if self.failure:
            # After a failed sync LMDB may reject every operation, and a read-only disk may be writable again.
            self._database.close()
            self._database.open()
        changes = self._retried_changes + [
            change for get_changes in self.participants for change in get_changes()
        ]
        self.running_commit = asyncio.get_running_loop().run_in_executor(
            self._executor, self._database.commit_changes, self._index.begin_commit() + changes
        )
        self.running_commit.add_done_callback(partial(self._finish_commit, changes, self.is_urgent))
        self._is_running_urgent = self.is_urgent or bool(self._next_waiters)
        self._running_waiters, self._next_waiters = self._next_waiters, []
        self._retried_changes, self._timer = [], None
        self.is_urgent = self._is_dirty = False

    def _finish_commit(self, changes: list[Change], was_urgent: bool, commit: asyncio.Future[None]) -> None:
        """Run the callbacks of a successful `commit`, or queue the participants' `changes` for a retry."""
        waiters, self._running_waiters, self.running_commit = self._running_waiters, [], None
        self._on_commit()
        if error := commit.exception():
            self.is_urgent |= was_urgent
            # Only the last change of each table and key needs a retry.
            self._retried_changes = list({change[:2]: change for change in changes}.values())
            self._next_waiters[:0] = waiters
            self._handle_commit_error(error)
            return
        self._index.complete_commit()
        if self.failure:
            log.info("%s can be written again", self._database.path)
            self.failure = ""
            self._disk.check_capacity(0)
        self.commit_count += 1
        self._disk.update_free_bytes()
        for callback, _ in waiters:
            callback()

    def _handle_commit_error(self, error: BaseException) -> None:
        """Record the failure. Raise CommitError if it is the first and bundles exist only in memory."""
        has_new_bundles, is_first_failure = self._index.abort_commit(), not self.failure
        self.record_failure(error if isinstance(error, OSError) else OSError(0, str(error)))
        if not isinstance(error, OSError):
            raise error
        # On later failures the new bundles are the node's own, such as status reports. They stay in memory,
        # because a restart would only create them again.
        if is_first_failure and has_new_bundles and not self._is_stopped:
            self._is_stopped = True
            raise CommitError(self.failure)

    def record_failure(self, error: OSError) -> None:
        """Set `failure` from the write `error`, and fail every waiting callback."""
        if not self.failure:
            log.error(
                "cannot write to %s: %s; rejecting all bundles until a commit succeeds",
                self._database.path,
                error.strerror,
            )
        self.failure = f"{self._database.path}: {error.strerror}"
        self._fail_waiters(self.get_failure_message())

    def _fail_waiters(self, cause: str) -> None:
        waiters, self._next_waiters = self._next_waiters, []
        for _, on_error in waiters:
            if on_error:
                on_error(cause)

    async def close(self, write: bool = True) -> str:
        """Wait for the running commit, commit the remaining changes if `write`, and fail what still waits.

        Return the reason if the disk now lacks changes that were in memory, else "".
        """
        self._is_stopped, self._on_commit = True, lambda: None
        if self._timer:
            self._timer.cancel()
        await self._wait_for_commit()
        if write:
            self._start_commit()
            await self._wait_for_commit()
        self._executor.shutdown()
        reason = self.get_failure_message() or ("" if write else "the node's store is damaged; see its log")
        self._fail_waiters(reason or "the node stopped")
        return reason

    async def _wait_for_commit(self) -> None:
        while self.running_commit:
            await asyncio.wait([self.running_commit])
