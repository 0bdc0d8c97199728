"""Spreads items of work over workers that are slow to start. Each item's result comes once, whoever is lost.

A worker that hangs on a live node is waited for.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from vla_runtime.cluster.placement import Share
from vla_runtime.cluster.remote import LOSSES, MAX_LOSSES, Files, Warnings, result_of
from vla_runtime.errors import EngineDied, EngineError

PATIENCE_S = 90  # with no worker ready, before the user is told
Result = TypeVar("Result")
Work = Callable[[Iterator[int]], Iterator[Result]]  # takes one item for each result, and only when that is asked for


class Worker(Generic[Result]):
    """The actor."""

    def start(self, work: Work[Result], files: Files) -> None:
        self._warnings, self._items = Warnings(), deque[int]()
        files.find()
        self._results = work(iter(self._items.popleft, None))

    def is_alive(self) -> bool:
        return True

    def do(self, item: int) -> tuple[Result, list[str]]:
        self._items.append(item)
        return next(self._results), self._warnings.take()


@dataclass
class Post:
    """A worker, and those that replace it."""

    actor: Any = None
    item: int | None = None  # it gets none until Ray has found it a node
    failed_starts: int = 0


def spread(
    work: Work[Result], items: Sequence[int], workers: int, share: Share, files: Files, noun: str
) -> Iterator[Result]:
    """Yields results as they come. The workers end when the cluster is left."""
    waiting, unfinished, losses, shown = deque(items), len(items), Counter[int](), set[str]()
    calls: dict[Any, Post] = {}
    idle: list[Post] = []
    kind, log, worked_at = ray.remote(Worker).options(**share.options), logging.getLogger(__name__), time.monotonic()

    def hire(post: Post) -> None:
        post.actor, post.item = kind.remote(), None
        calls[post.actor.start.remote(work, files)] = post

    def warn_once(*warnings: str) -> None:
        for warning in warnings:
            if warning not in shown:
                shown.add(warning)
                log.warning("%s", warning)

    for _ in range(min(workers, len(items))):
        hire(Post())
    while unfinished:
        while waiting and idle:
            post = idle.pop()
            post.item = waiting.popleft()
            calls[post.actor.do.remote(post.item)] = post
        if len(waiting) < unfinished:
            worked_at = time.monotonic()
        elif time.monotonic() - worked_at > PATIENCE_S:
            warn_once("Waiting for Ray to find room for a worker. `ray status` shows what is in use.")
        for call in ray.wait(list(calls), timeout=0.5)[0]:
            post = calls.pop(call)
            try:
                answer = result_of(call)
            except (*LOSSES, EngineDied) as error:
                ray.kill(post.actor)  # it may only be out of reach
                if post.item is None:
                    post.failed_starts += 1
                else:
                    losses[post.item] += 1
                    waiting.appendleft(post.item)
                when = "without work" if post.item is None else f"on {noun} {post.item}"
                if (post.failed_starts if post.item is None else losses[post.item]) >= MAX_LOSSES:
                    raise EngineError(
                        f"{MAX_LOSSES} workers died {when}. Their nodes may be short of memory, or lack this package."
                    ) from error
                log.warning("A worker was lost %s. Another will take over.", when)
                hire(post)
                # Idle ones may have gone with it, and no item is to be blamed for that.
                calls |= {other.actor.is_alive.remote(): other for other in idle}
                idle.clear()
                continue
            item, post.item, post.failed_starts = post.item, None, 0
            idle.append(post)
            if item is not None:
                unfinished -= 1
                warn_once(*answer[1])
                yield answer[0]
