"""Offsets the clocks of a daemon under test; see `Cluster.set_clock_offset` and `simulate_reboot`.

The offsets are the target of a symbolic link, which is replaced atomically and read on every call.
"""

import builtins
import io
import os
import time

original_open = io.open
original_time_ns = time.time_ns
original_clock_gettime_ns = time.clock_gettime_ns


def read_offsets_ns():
    """Return the wall clock's offset and the simulated time in system suspend, in nanoseconds."""
    return [int(seconds) * 10**9 for seconds in os.readlink(os.environ["CLOCK_OFFSET_PATH"]).split()]


def get_clock_ns(clock_id):
    return original_clock_gettime_ns(clock_id) + (
        read_offsets_ns()[1] if clock_id == time.CLOCK_BOOTTIME else 0
    )


def open_file(file, *arguments, **options):
    """Open `file` like `open`, but redirect the kernel's boot id to the simulated one, if it exists."""
    if str(file) == "/proc/sys/kernel/random/boot_id":
        boot_id_path = os.environ["CLOCK_OFFSET_PATH"].removesuffix(".clock") + ".boot_id"
        file = boot_id_path if os.path.exists(boot_id_path) else file
    return original_open(file, *arguments, **options)


builtins.open = io.open = open_file
time.time_ns = lambda: original_time_ns() + sum(read_offsets_ns())
time.time = lambda: time.time_ns() / 1e9
time.clock_gettime_ns = get_clock_ns
time.clock_gettime = lambda clock_id: get_clock_ns(clock_id) / 1e9
