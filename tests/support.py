"""The polling loop and the command-line runner that all tests use."""

import subprocess
import sys
import time

DTND = [sys.executable, "-m", "dtnd"]


def run_cli(*arguments, prefix=(), timeout=120, **options):
    """Run `dtnd` with `arguments` in a subprocess and return its `CompletedProcess`, with text output.

    `prefix` is a wrapper command such as `ip netns exec NAME`. `options` go to `subprocess.run`.
    """
    command = [*prefix, *DTND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def wait_until(condition, timeout=60, interval=0.02):
    """Call `condition` every `interval` seconds and return its first true value, within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition!r} was still false after {timeout} s"
        time.sleep(interval)
    return value
