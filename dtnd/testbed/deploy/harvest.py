"""Collects one node's run record and shaper report for `dtnd gather`. Deployments invoke it by this name.

python -m dtnd.testbed.deploy.harvest REPORT_PATH [STATE_DIRECTORY]
"""

import errno
import json
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtnd.errors import UserError
from dtnd.storage.run_record import NoRecordError, read_record
from dtnd.storage.state_directory import STORE, open_socket_path


def _is_node_running(state_directory: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, open_socket_path(state_directory) as path:
        probe.setblocking(False)  # A suspended node accepts nothing, and its backlog may be full.
        return probe.connect_ex(path) in (0, errno.EAGAIN)


def _collect_record(state_directory: Path) -> dict[str, Any]:
    """Return "record" (None if the node never started), "running", and "alive", the Unix time it covers."""
    if (state_directory / STORE).exists():
        is_running = _is_node_running(state_directory)
        # A node writes to its store when it stops.
        alive = time.time() if is_running else (state_directory / STORE / "data.mdb").stat().st_mtime
        with suppress(NoRecordError):
            return {"record": read_record(state_directory).to_plain(), "alive": alive, "running": is_running}
    return {"record": None}


def collect_results(state_directory: Path | None, report_path: Path) -> dict[str, Any]:
    """Return a node's record and its shaper's report. `state_directory` is None for a third-party node."""
    results = _collect_record(state_directory) if state_directory else {}
    if report_path.exists():
        results["shaper"] = json.loads(report_path.read_bytes())
    return results


if __name__ == "__main__":
    try:
        json.dump(collect_results(Path(sys.argv[2]) if sys.argv[2:] else None, Path(sys.argv[1])), sys.stdout)
    except UserError as error:
        sys.exit(f"dtnd: {error}")
