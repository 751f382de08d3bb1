"""Executes trials in this process, in a local process pool, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from dtnd.errors import UserError
from dtnd.study.compare.dependencies import SourceFiles, hash_dtnd_sources, install_sources
from dtnd.study.extras import require_extra

T = TypeVar("T")

DASK_TIMEOUT_S = 10
"""The timeout for connecting to the scheduler, and again for its first worker."""

Dispatcher = Callable[..., Any]
"""`dispatch(sources, function, *arguments)` returns `function(*arguments)`, with `sources` importable."""


def call_locally(sources: SourceFiles, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in this process, where `sources` are already importable."""
    return function(*arguments)


@dataclass(frozen=True)
class Workers:
    """Where a comparison's work runs. The default is serial execution in this process."""

    pool: Executor | None = None
    """Runs trials concurrently."""
    dispatch: Dispatcher = call_locally
    """Runs the CPU-intensive calls within a trial."""

    def map_unordered(
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        """Call `function` with each argument tuple in `calls`. Yield (index, result) in completion order."""
        if self.pool is None:
            yield from enumerate(function(*call) for call in calls)
            return
        try:
            futures = {self.pool.submit(function, *call): index for index, call in enumerate(calls)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BrokenExecutor:
            raise UserError(
                "a worker process died, possibly out of memory; run again with fewer --jobs"
            ) from None


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _initialise_worker(parent_pipe: Connection) -> None:
    """Ignore SIGINT, and exit at EOF on `parent_pipe`, which occurs even if the parent is killed."""

    def exit_at_eof() -> None:
        wait([parent_pipe])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_at_eof, daemon=True).start()


@contextmanager
def open_local_workers(job_count: int) -> Iterator[Workers]:
    """Yield a pool of `job_count` worker processes, or serial execution if `job_count` is 1."""
    if job_count == 1:
        yield Workers()
        return
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader, ProcessPoolExecutor(job_count, context, _initialise_worker, (reader,)) as pool, writer:
        yield Workers(pool)


def _call_on_dask_worker(
    dtnd_hash: str, sources: SourceFiles, function: Callable[..., T], *arguments: Any
) -> T:
    """Install `sources` and call `function`. Raise UserError unless this dtnd matches `dtnd_hash`."""
    if dtnd_hash != hash_dtnd_sources():
        raise UserError(
            "--dask: a worker's dtnd code differs from this machine's; install the same code and restart it"
        )
    install_sources(sources)
    return function(*arguments)


@contextmanager
def open_dask_workers(address: str, job_count: int | None) -> Iterator[Workers]:
    """Yield workers that run on the Dask scheduler at `address`, `job_count` trials at a time.

    Local threads load the scenario files and cache the results, so Dask workers receive only resolved
    networks. `job_count` defaults to twice the cluster's thread count.
    """
    require_extra("dask", "--dask")
    import distributed
    from distributed.exceptions import WorkerStartTimeoutError

    client_class: Any = distributed.Client
    try:
        client = client_class(address, timeout=DASK_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"--dask {address}: {error}; use a running scheduler's tcp://HOST:PORT") from None

    def call_on_cluster(*call: Any) -> Any:
        try:
            # `partial` hides the arguments, which Dask would otherwise search for nested tasks.
            return client.submit(
                partial(_call_on_dask_worker, hash_dtnd_sources(), *call), pure=False
            ).result()
        except distributed.KilledWorker:
            raise UserError("--dask: a run killed its workers; check their logs and memory limits") from None

    with client:
        try:
            client.wait_for_workers(1, DASK_TIMEOUT_S)
            workers_without_dtnd = [name for name, spec in client.run(find_spec, "dtnd").items() if not spec]
        except WorkerStartTimeoutError:
            raise UserError(
                f"--dask {address}: the scheduler has no workers; start one with 'dask worker {address}'"
            ) from None
        if workers_without_dtnd:
            raise UserError(
                f"--dask: worker {workers_without_dtnd[0]} cannot import dtnd; install 'dtnd[study]' there"
            )
        pool = ThreadPoolExecutor(job_count or 2 * sum(client.nthreads().values()))
        try:
            yield Workers(pool, call_on_cluster)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
