"""Runs a policy on blank observations, so that no robot meets a cold one, and times it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import Layout, blank_observation
from vla_runtime.common.exclusive import engine_held
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError

TASK = "pick up the object"  # unless the policy has an `example_task`
TOGETHER = 8
SLOW_NS = 2 * SECOND_NS  # a policy that takes longer for its first chunk is timed alone, to keep start-up short


def warm_up(runner: PolicyRunner) -> float | None:
    """The seconds that one chunk takes among others; None if the policy makes nothing of a blank observation."""
    try:
        return time_chunks(runner, blank_request(runner))
    except InputError as error:
        logging.getLogger(__name__).warning(
            "The policy could not be warmed up, so its first chunk may be slow. %s", error
        )
        return None


def example_task(runner: PolicyRunner) -> str:
    """One that the policy takes, for chunks that are only timed."""
    task: str = getattr(runner.policy, "example_task", next(iter(runner.known_tasks), TASK))
    return task


def blank_request(runner: PolicyRunner) -> ChunkRequest:
    observation = blank_observation(runner.spec, example_task(runner))
    history = (observation,) * runner.spec.history_ticks
    prefix = np.empty((0, len(runner.spec.action_names)))
    return ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=prefix, history=history)


def time_chunks(runner: PolicyRunner, request: ChunkRequest, robot: Layout | None = None) -> float:
    """The seconds that one such chunk takes among others. It raises InputError if the chunk fails."""
    # The first chunk may compile, so a serving engine is not held for it.
    actions, first_ns = run_chunks(runner, request, robot, 1, any_subtask=True)
    count = min(runner.max_batch, TOGETHER if first_ns < SLOW_NS else 1)
    continuing = replace(request, prefix=actions[: len(actions) // 4])
    times_ns = [run_chunks(runner, continuing, robot, count, engine_held, any_subtask=True)[1] for _ in range(2)]
    return min(times_ns) / SECOND_NS / count


def run_chunks(
    runner: PolicyRunner,
    request: ChunkRequest,
    robot: Layout | None,
    count: int,
    each_step: Callable[[], AbstractContextManager[None]] = nullcontext,
    any_subtask: bool = False,
) -> tuple[Floats, int]:
    """Gives all their steps, and the nanoseconds of work that they took, less that for their first subtasks.

    With `any_subtask`, a text that no robot may act on is no fault. A good policy may write such for blank frames.
    """
    for session in [runner.open_session(request.observation.task, robot) for _ in range(count)]:
        session.subtasks.is_stand_in = any_subtask
        runner.submit(session, request)
    pieces = []
    busy_ns = runner.unmetered_ns
    while runner.busy:
        with each_step():
            began_ns = runner.clock()
            pieces += [piece for _, piece in runner.step()]
            busy_ns += runner.clock() - began_ns
    if faults := [piece.fault for piece in pieces if piece.fault is not None]:
        raise InputError(faults[0])
    return np.concatenate([piece.actions for piece in pieces]), busy_ns - runner.unmetered_ns
