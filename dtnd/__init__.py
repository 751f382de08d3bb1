"""dtnd: a delay-tolerant networking daemon, simulator and testbed."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Summary", "connect", "simulate"]

if TYPE_CHECKING:
    from dtnd.daemon.client import connect
    from dtnd.study.results import Summary
    from dtnd.study.simulation import simulate
else:
    # Import lazily, so that an application that only calls `connect` does not pay for importing numpy.
    _DEFINING_MODULES = {
        "Summary": "dtnd.study.results",
        "connect": "dtnd.daemon.client",
        "simulate": "dtnd.study.simulation",
    }

    def __getattr__(name):
        if name not in _DEFINING_MODULES:
            raise AttributeError(f"module 'dtnd' has no attribute {name!r}")
        return getattr(import_module(_DEFINING_MODULES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
