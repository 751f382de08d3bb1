"""Kills the nodes of a three-hop chain at random times, under load, on unreliable links.

python -m benchmarks.kills [KILLS]
"""

import asyncio
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.cluster import Cluster
from tests.storage.test_kills import run_kill_test

if __name__ == "__main__":
    kill_count = int(sys.argv[1]) if sys.argv[1:] else 200
    with tempfile.TemporaryDirectory() as directory, closing(Cluster(Path(directory))) as cluster:
        load = asyncio.run(run_kill_test(cluster, kill_count))
    print(
        f"{kill_count} kills: all {len(load.accepted)} accepted bundles arrived intact; "
        f"{load.duplicate_count} were redelivered"
    )
