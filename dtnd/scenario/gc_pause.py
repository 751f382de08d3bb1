"""Pauses the garbage collector while millions of small objects are allocated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_OBJECTS_TO_PROMOTE = 200_000


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector inside the block.

    Windows form no reference cycles, but the collector would traverse all of them repeatedly as they
    accumulate.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MIN_OBJECTS_TO_PROMOTE:
            # This moves the new objects to the oldest generation without traversing the younger ones.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
