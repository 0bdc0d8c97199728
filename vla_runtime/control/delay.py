"""Measures the delay to an engine before anything moves, and says when a chunk cannot cover it."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, ticks_covering
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.control.link import Link
from vla_runtime.errors import EngineError, InputError

TIMED_CHUNKS = 3
MAX_IN_FLIGHT = 8
FIRST_PATIENCE_NS = 2 * SECOND_NS  # it doubles with each request that goes unanswered
LAST_PATIENCE_NS = 128 * SECOND_NS


def measure_delay(link: Link, observe: Callable[[], Observation]) -> tuple[int, int]:
    """From an observation to the first step, and to the last. Nothing moves: the chunks are thrown away."""
    timings: list[tuple[int, int]] = []
    patience_ns, prefix = FIRST_PATIENCE_NS, np.empty((0, len(link.spec.action_names)))
    for request_id in count(-(2**31)):  # below the ids of a run
        if link.trouble is not None:
            logging.getLogger(__name__).warning("Waiting for the engine. %s", link.trouble)
        while link.trouble is not None:
            link.poll()
            time.sleep(0.02)
        began_ns, first_ns, last_ns = time.monotonic_ns(), None, None
        seen = observe()
        request = ChunkRequest(request_id=request_id, episode=request_id, tick=0, observation=seen, prefix=prefix)
        link.submit(replace(request, history=(seen,) * link.spec.history_ticks))
        while last_ns is None and link.trouble is None and time.monotonic_ns() - began_ns < patience_ns:
            time.sleep(0.002)
            for piece, at_ns in link.poll():
                if piece.request_id == request_id:
                    first_ns, last_ns = first_ns or at_ns, at_ns if piece.final else last_ns
        if first_ns is not None and last_ns is not None:
            timings.append((first_ns - began_ns, last_ns - began_ns))
        elif link.trouble is None and (patience_ns := 2 * patience_ns) > LAST_PATIENCE_NS:
            raise EngineError(f"The engine gave no chunk in {LAST_PATIENCE_NS // SECOND_NS} s.")
        if len(timings) == TIMED_CHUNKS:
            break
    return sorted(timings)[TIMED_CHUNKS // 2]  # the first may have met a cold engine


def overlap_ticks(link: Link, delay_ticks: int) -> int | None:
    """How often to ask without waiting for the answers. None if that is not needed, or would not keep the robot fed.

    With one request in flight, a chunk must cover the wait for itself and the wait for the next. With several, the
    steps that are left of each chunk when it comes need only last until the next comes.
    """
    spec = link.spec
    if 2 * delay_ticks <= spec.chunk_steps or link.busy_ns is None:
        return None
    usable = spec.chunk_steps - delay_ticks
    # One step is kept in hand for a reply that is a little late.
    every = max(usable - 1, ticks_covering(link.busy_ns, spec.rate_hz), -(-delay_ticks // MAX_IN_FLIGHT))
    return every if every <= usable else None


def delay_problem(link: Link, delay_ns: int) -> str | None:
    policy = link.spec
    ticks = ticks_covering(delay_ns, policy.rate_hz)
    if 2 * ticks <= policy.chunk_steps or overlap_ticks(link, ticks) is not None:
        return None
    outcome = "every chunk would come too late" if ticks >= policy.chunk_steps else "the robot will often hold"
    return (
        f"A delay of {delay_ns / MILLISECOND_NS:.0f} ms is {ticks} ticks, and a chunk has {policy.chunk_steps} steps, "
        f"so {outcome}. Cut the delay, use longer chunks, or choose stop-and-go (--execution sync)."
    )


def check_delay(link: Link, delay_ns: int) -> None:
    if (problem := delay_problem(link, delay_ns)) is not None:
        if ticks_covering(delay_ns, link.spec.rate_hz) >= link.spec.chunk_steps:
            raise InputError(problem)
        logging.getLogger(__name__).warning("%s", problem)
