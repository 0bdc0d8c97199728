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


def collect_frozen() -> None:
    """Collects the frozen objects too, which stops every thread for 0.1 to 0.3 s."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
