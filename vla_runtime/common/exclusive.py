"""Lets a policy be loaded on one thread while the engine serves on another.

Most of a load can run beside the engine. A part that changes the whole process, or that is timed, asks for the engine
to be held between two of its steps.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

LONGEST_REST_S = 0.05
_step_lock: ContextVar[AbstractContextManager[Any] | None] = ContextVar("step_lock", default=None)


@contextmanager
def beside_engine(step_lock: AbstractContextManager[Any]) -> Iterator[None]:
    """The engine holds `step_lock` during each step. It must be reentrant."""
    token = _step_lock.set(step_lock)
    try:
        yield
    finally:
        _step_lock.reset(token)


@contextmanager
def engine_held() -> Iterator[None]:
    """It does nothing unless this thread is `beside_engine`."""
    if (step_lock := _step_lock.get()) is None:
        yield
        return
    with step_lock:
        began = time.monotonic()
        yield
    # Locks are not fair, so without a rest this thread could take the next turn too.
    time.sleep(min(time.monotonic() - began, LONGEST_REST_S))
