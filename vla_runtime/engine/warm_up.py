"""Runs a policy on blank observations, so that no robot meets a cold one, and times it."""

import logging

import numpy as np

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError

TASK = "pick up the object"  # unless the policy has an `example_task`
TOGETHER = 8
SLOW_NS = 2 * SECOND_NS  # a policy that takes longer for its first chunk is timed alone, to keep start-up short


def warm_up(runner: PolicyRunner) -> float | None:
    """The seconds that one chunk takes among others; None if the policy makes nothing of a blank observation."""
    task, seconds = getattr(runner.policy, "example_task", TASK), []
    try:
        began_ns = runner.clock()
        actions = _chunks(runner, task, np.empty((0, len(runner.spec.action_names))), 1)
        together = TOGETHER if runner.clock() - began_ns < SLOW_NS else 1
        for _ in range(2):
            count, began_ns = min(runner.max_batch, together), runner.clock()
            _chunks(runner, task, actions[: len(actions) // 4], count)
            seconds.append((runner.clock() - began_ns) / SECOND_NS / count)
    except InputError as error:
        logging.getLogger(__name__).warning(
            "The policy could not be warmed up, so its first chunk may be slow. %s", error
        )
        return None
    return min(seconds)


def _chunks(runner: PolicyRunner, task: str, prefix: Floats, count: int) -> Floats:
    observation, pieces = blank_observation(runner.spec, task), []
    history = (observation,) * runner.spec.history_ticks
    request = ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=prefix, history=history)
    for session in [runner.open_session(task) for _ in range(count)]:
        runner.submit(session, request)
    while runner.busy:
        pieces += [piece for _, piece in runner.step()]
    if faults := [piece.fault for piece in pieces if piece.fault is not None]:
        raise InputError(faults[0])
    return np.concatenate([piece.actions for piece in pieces])
