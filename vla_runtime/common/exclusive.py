"""Lets a policy be loaded on one thread while the engine serves on another.

A second thread that runs Python more than halves the engine's speed, because they share the interpreter. So a load
gives way between its parts. A part that is short, is timed or changes the whole process holds the engine instead.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

LOOK_EVERY_S = 0.001
LONGEST_WAIT_S = 0.1  # An engine that always has a robot waiting gives up a turn this often.


class Serving(NamedTuple):
    step_lock: AbstractContextManager[Any]  # The engine holds it during each step.
    robots_wait: Callable[[], bool]


_serving: ContextVar[Serving | None] = ContextVar("serving", default=None)


@contextmanager
def beside_engine(serving: Serving | None) -> Iterator[None]:
    token = _serving.set(serving)
    try:
        yield
    finally:
        _serving.reset(token)


def give_way() -> None:
    """Lets the engine catch up with its robots. Like `engine_held`, it does nothing unless `beside_engine`."""
    if (serving := _serving.get()) is None:
        return
    gives_up_at = time.monotonic() + LONGEST_WAIT_S
    time.sleep(LOOK_EVERY_S)  # The engine first reads what has come meanwhile.
    while serving.robots_wait() and time.monotonic() < gives_up_at:
        time.sleep(LOOK_EVERY_S)


@contextmanager
def engine_held() -> Iterator[None]:
    """Takes a turn between two of the engine's steps."""
    if (serving := _serving.get()) is None:
        yield
        return
    give_way()
    with serving.step_lock, beside_engine(None):
        yield
