"""A standby process that replaces a node's daemon after a fault, so that the node restarts on time.

python -m dtnd.cli.standby node ARGUMENT...

It imports the daemon's modules, which dominates start-up time, then runs `dtnd` when a byte arrives on stdin.
"""

import os
from importlib import import_module

from dtnd.cli import main

_NODE_MODULES = (
    "cli.node",
    "daemon.server",
    "daemon.metrics",
    "cla.ltp",
    "cla.udp",
    "scenario.load",
    "study.learners",
)

if __name__ == "__main__":
    for module in _NODE_MODULES:
        import_module(f"dtnd.{module}")
    if os.read(0, 1):
        main()
