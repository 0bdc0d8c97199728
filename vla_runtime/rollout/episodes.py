"""Plays episodes of a simulator through the control loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from vla_runtime.common.clock import MILLISECOND_NS, Clock
from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.control.goals import Decision
from vla_runtime.control.link import Link
from vla_runtime.control.loop import ControlLoop
from vla_runtime.control.trace import Frame, Trace
from vla_runtime.rollout.simulators import prepare_simulator


@dataclass(frozen=True)
class Step:
    """A task planner's decision, and the tick before which it took effect."""

    tick: int
    decision: Decision
    is_staged: bool  # The simulator set a new scene for it.


@dataclass(frozen=True)
class Episode:
    seed: int
    task: str  # With a goal, the planner's first, if it gave one.
    outcome: str
    trace: Trace
    rewards: tuple[float, ...] = ()  # one for each tick, if the simulator has any
    steps: tuple[Step, ...] = ()
    taskless_ticks: tuple[int, ...] = ()  # On these the planner had given the policy no task.


def make_simulator(env: str, policy: PolicySpec | None = None) -> Simulator:
    return prepare_simulator(env, {}, {})(policy)


def await_engine(link: Link, clock: Clock) -> None:
    """Otherwise an absent engine would cost episode after episode."""
    while link.trouble is not None:
        link.poll()
        clock.sleep_until(clock.now_ns() + 50 * MILLISECOND_NS)


def play(
    simulator: Simulator,
    link: Link,
    clock: Clock,
    pacing: Pacing,
    seeds: Iterable[int],
    task: str | None = None,
    record: Callable[[Frame], None] = lambda _: None,
) -> Iterator[Episode]:
    """Request ids run on from one episode to the next, so a late reply cannot be taken for a new one."""
    next_request_id = 0
    for seed in seeds:
        await_engine(link, clock)
        simulator.reset(seed, task)
        instruction = simulator.observe().task
        loop = ControlLoop(simulator, link, clock, pacing, episode=seed, first_request_id=next_request_id)
        try:
            while (outcome := simulator.outcome()) is None:
                if (frame := loop.tick()) is not None:
                    record(frame)
        finally:
            loop.stop()
        next_request_id += len(loop.trace.requests)
        yield Episode(seed, instruction, outcome, loop.trace, tuple(getattr(simulator, "rewards", ())))
