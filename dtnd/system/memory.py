"""Measures the process's memory use and limit, and returns unused memory to the kernel."""

import ctypes
import mmap
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dtnd.system.linux import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_MAPPED_BYTES = 16 << 20
_PAGE_FAULT_BYTES = 1 << 20
"""The approximate number of bytes that the kernel may map on one page fault."""


def keep_freed_memory() -> None:
    """Make glibc retain freed blocks. By default it unmaps each, so the next one faults in page by page."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def release_freed_memory() -> None:
    """Return glibc's free heap pages to the kernel."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the limit of the process's cgroup if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        cgroup = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        limits.append(int(Path(f"/sys/fs/cgroup{cgroup}/memory.max").read_text()))
    return min(limits)


def get_private_bytes() -> int:
    """Return the process's resident memory in bytes, excluding mapped files."""
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * mmap.PAGESIZE


class MappedFile:
    """Bounds the resident size of a file that a library has mapped read-only.

    Otherwise every page that is read would count towards the process's resident memory indefinitely.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._resident_bytes = 0

    @cached_property
    def _address_ranges(self) -> list[list[int]]:
        """The start and end address of each read-only shared mapping of the file."""
        name = os.fsencode(self._path.resolve())
        lines = [
            line.split() for line in Path("/proc/self/maps").read_bytes().splitlines() if line.endswith(name)
        ]
        return [[int(address, 16) for address in line[0].split(b"-")] for line in lines if line[1] == b"r--s"]

    def record_read(self, byte_count: int) -> None:
        """Count a read of `byte_count` bytes, and evict the file's pages above `_MAX_MAPPED_BYTES`.

        The file must still be mapped.
        """
        self._resident_bytes += max(byte_count, _PAGE_FAULT_BYTES)
        if self._resident_bytes > _MAX_MAPPED_BYTES:
            self._resident_bytes = 0
            for start, end in self._address_ranges:
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
