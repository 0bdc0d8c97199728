"""Keeps Python's garbage collector out of real-time work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hides the objects that exist now. A full collection over torch's would take over 100 ms."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
