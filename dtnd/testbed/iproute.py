"""Runs the iproute2 tools `ip` and `tc`."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from typing import Any

from dtnd.errors import UserError


class IprouteError(UserError):
    """An `ip` or `tc` command failed."""


def _run_tool(
    tool: str, arguments: list[str], script: str = "", enter: Callable[[], None] | None = None
) -> str:
    """Run `tool` with `script` as its standard input, and return its standard output."""
    # A service's PATH, and an unprivileged user's on Debian, lack sbin.
    program = shutil.which(tool, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if program is None:
        raise UserError(f"'{tool}' is not installed; install iproute2, as with 'apt-get install iproute2'")
    result = subprocess.run(
        [program, *arguments], input=script, capture_output=True, text=True, process_group=0, preexec_fn=enter
    )
    if result.returncode:
        cause, _, line = result.stderr.strip().partition("Command failed -:")
        command = script.splitlines()[int(line.split()[0]) - 1] if line else " ".join(arguments)
        raise IprouteError(f"{tool} {command}: {' '.join(cause.split())}")
    return result.stdout


def run_batch(tool: str, commands: Iterable[str], enter: Callable[[], None] | None = None) -> None:
    """Run `commands` in order, and raise IprouteError at the first that fails.

    `enter` is called in the child process, to move it into a network namespace.
    """
    if script := "".join(f"{command}\n" for command in commands):
        _run_tool(tool, ["-batch", "-"], script, enter)


def run_query(tool: str, command: str) -> list[dict[str, Any]]:
    """Run a command such as "link show", and return its decoded JSON output."""
    return list(json.loads(_run_tool(tool, ["-json", *command.split()]) or "[]"))
