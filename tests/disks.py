"""Failing disks for tests: a small tmpfs in its own mount namespace, and system call fault injection."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import wait_until


class SmallDisk:
    """A tmpfs of `size` that only a child process mounts. Others reach it through `path`, in /proc."""

    def __init__(self, mount_point, size):
        mount_point.mkdir()
        script = f'mount -t tmpfs -o size={size} none "$0" && echo ok && '
        script += 'while read -r option; do mount -o "remount,$option" "$0"; echo $?; done'
        user_options = ["--map-root-user"] if os.geteuid() else []
        self._mount_process = subprocess.Popen(
            ["unshare", "--mount", *user_options, "sh", "-c", script, mount_point],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self._mount_process.stdout.readline() != "ok\n":
            self.close()
            pytest.skip("needs a mount namespace")
        self.path = Path(f"/proc/{self._mount_process.pid}/root{mount_point}")

    def remount_with(self, option):
        print(option, file=self._mount_process.stdin, flush=True)
        assert self._mount_process.stdout.readline() == "0\n"

    def fill_free_space(self):
        """Write a file that takes all the free space."""
        with suppress(OSError), open(self.path / "filler", "ab", buffering=0) as filler:
            while filler.write(bytes(1 << 16)):
                pass
        assert shutil.disk_usage(self.path).free == 0

    def release_space(self):
        (self.path / "filler").unlink()

    def close(self):
        self._mount_process.communicate()


@contextmanager
def inject_fault(process, system_calls, fault):
    """Inject strace's `fault`, such as `error=EIO`, into the `system_calls` of `process` in the block."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    command = [
        "strace",
        "-fqq",
        "-o",
        os.devnull,
        f"-etrace={system_calls}",
        f"-einject={system_calls}:{fault}",
    ]
    tracer = subprocess.Popen([*command, "-p", str(process.pid)], stderr=subprocess.DEVNULL)

    def is_attached():
        if tracer.poll() is not None:
            pytest.skip("needs permission to trace a process")
        threads = Path(f"/proc/{process.pid}/task").glob("*/status")
        with suppress(OSError):
            return all("TracerPid:\t0\n" not in status.read_text() for status in threads)

    try:
        wait_until(is_attached)
        yield
    finally:
        tracer.kill()
        tracer.wait()
