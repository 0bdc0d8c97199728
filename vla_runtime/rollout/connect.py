"""Gets a rollout its engine: a child process on the wall clock, this process on the virtual one."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from vla_runtime.collector import frozen_heap
from vla_runtime.compatibility import check_robot
from vla_runtime.contracts import ChunkRequest, PolicySpec, Robot
from vla_runtime.control.clock import MILLISECOND_NS, SECOND_NS, Clock, VirtualClock, WallClock, ticks_covering
from vla_runtime.control.link import Link
from vla_runtime.engine.options import EngineOptions
from vla_runtime.errors import InputError
from vla_runtime.net.child import ChildEngine
from vla_runtime.net.client import RemoteLink

WARM_UP_CHUNKS = 3
SILENCE_LIMIT_NS = 5 * SECOND_NS  # beyond twice the engine's own time for a first step


@dataclass(frozen=True)
class Connection:
    link: Link
    clock: Clock
    path: str
    delay_ns: int  # from an observation to its chunk's first step


@contextmanager
def in_process(options: EngineOptions, robot: Robot, latency_ns: int) -> Iterator[Connection]:
    # Imported here because they bring torch, which the wall clock keeps out of the robot's process.
    from vla_runtime.engine.engine import Engine
    from vla_runtime.rollout.virtual_link import VirtualLink

    clock = VirtualClock()
    link = VirtualLink(Engine.load(options), robot.observe().task, clock, latency_ns)
    check_robot(link.spec, robot.spec)
    yield Connection(link, clock, link.path, latency_ns)


@contextmanager
def in_child(options: EngineOptions, robot: Robot, latency_ns: int) -> Iterator[Connection]:
    with (
        ChildEngine(options) as child,
        RemoteLink(child.endpoint(), robot.observe().task, child.check_alive) as link,
    ):
        check_robot(link.spec, robot.spec)
        delays_ns = [_time_one_chunk(link, robot, request_id) for request_id in range(-WARM_UP_CHUNKS, 0)]
        link.silence_limit_ns = SILENCE_LIMIT_NS + 2 * delays_ns[-1]
        link.added_delay_ns = latency_ns
        with frozen_heap():
            yield Connection(link, WallClock(), link.path, delays_ns[-1] + latency_ns)


def check_delay(policy: PolicySpec, delay_ns: int) -> None:
    """With one request in flight, a chunk must cover the wait for itself and the wait for the next."""
    ticks = ticks_covering(delay_ns, policy.rate_hz)
    facts = (
        f"A delay of {delay_ns / MILLISECOND_NS:.0f} ms is {ticks} ticks, and a chunk has {policy.chunk_steps} steps"
    )
    remedy = "Cut the delay, use longer chunks, or choose --execution sync."
    if ticks >= policy.chunk_steps:
        raise InputError(f"{facts}, so every chunk would come too late. {remedy}")
    if 2 * ticks > policy.chunk_steps:
        logging.getLogger(__name__).warning("%s, less than twice that, so the robot will often hold. %s", facts, remedy)


def _time_one_chunk(link: Link, robot: Robot, request_id: int) -> int:
    """Nothing moves: the chunk is thrown away."""
    started_ns, first_step_ns = time.monotonic_ns(), None
    prefix = np.empty((0, len(robot.spec.axes)))
    link.submit(
        ChunkRequest(request_id=request_id, episode=request_id, tick=0, observation=robot.observe(), prefix=prefix)
    )
    while True:
        for piece, at_ns in link.poll():
            first_step_ns = first_step_ns or at_ns
            if piece.final:
                return first_step_ns - started_ns
        time.sleep(0.002)
