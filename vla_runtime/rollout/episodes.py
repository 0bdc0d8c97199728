"""Plays episodes of a simulator through the control loop."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vla_runtime import plugins
from vla_runtime.contracts import Simulator
from vla_runtime.control.clock import MILLISECOND_NS, Clock
from vla_runtime.control.controller import Pacing
from vla_runtime.control.link import Link
from vla_runtime.control.loop import ControlLoop
from vla_runtime.control.trace import Trace
from vla_runtime.errors import InputError


@dataclass(frozen=True)
class Episode:
    seed: int
    task: str
    outcome: str
    trace: Trace


def make_simulator(env: str) -> Simulator:
    simulator = plugins.make("env", env)
    if not isinstance(simulator, Simulator):
        raise InputError(
            f"{env} gave a {type(simulator).__name__}, which is not a simulator. "
            "It needs spec, reset, observe, send_action, outcome and render."
        )
    return simulator


def play(
    simulator: Simulator, link: Link, clock: Clock, pacing: Pacing, seeds: Iterable[int], task: str | None = None
) -> Iterator[Episode]:
    """Request ids run on from one episode to the next, so a late reply cannot be taken for a new one."""
    next_request_id = 0
    for index, seed in enumerate(seeds):
        while link.trouble is not None:  # or an absent engine would cost episode after episode
            link.poll()
            clock.sleep_until(clock.now_ns() + 50 * MILLISECOND_NS)
        simulator.reset(seed, task)
        instruction = simulator.observe().task
        loop = ControlLoop(simulator, link, clock, pacing, episode=index, first_request_id=next_request_id)
        try:
            while (outcome := simulator.outcome()) is None:
                loop.tick()
        finally:
            loop.stop()
        next_request_id += len(loop.trace.requests)
        yield Episode(seed, instruction, outcome, loop.trace)
