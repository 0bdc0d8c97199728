"""What decides a rollout's episodes, apart from their seeds, and how one process plays them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vla_runtime.config import EngineOptions
from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.control.delay import check_delay
from vla_runtime.control.trace import Frame
from vla_runtime.rollout import connect
from vla_runtime.rollout.episodes import Episode, play
from vla_runtime.rollout.goals import Goal, pursue
from vla_runtime.rollout.simulators import Fit, prepare_simulator


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Data only, so that it can be sent to a worker."""

    engine: EngineOptions | None  # None with a server, or the simulator's expert
    server: str | None
    link_options: dict[str, Any]  # for the server
    env: str
    env_options: dict[str, Any]
    mapping: dict[str, str]
    task: str | None
    first_seed: int
    clock: str
    pacing: Pacing
    latency_ns: int
    goal: Goal | None = None


class Stage:
    """A plan's simulator and engine in this process. Making one does only the cheap checks."""

    def __init__(self, plan: Plan, stack: ExitStack) -> None:
        """`stack` closes the simulator."""
        self._plan, self._stack = plan, stack
        self._make: Fit = prepare_simulator(plan.env, plan.env_options, plan.mapping, plan.task)
        self.fitted_to: PolicySpec | None = None

    def fit(self, policy: PolicySpec | None) -> Simulator:
        simulator, self.fitted_to = self._make(policy), policy
        self._stack.callback(getattr(simulator, "close", lambda: None))
        simulator.reset(self._plan.first_seed, self._plan.task)
        return simulator

    @contextmanager
    def connected(self) -> Iterator[connect.Connection]:
        with self._start() as engine:
            if self._plan.pacing.execution == "async":
                check_delay(engine.link, engine.delay_ns)
            yield engine

    def play(
        self, engine: connect.Connection, seeds: Iterable[int], record: Callable[[Frame], None] = lambda _: None
    ) -> Iterator[Episode]:
        pacing = replace(self._plan.pacing, expected_delay_ns=engine.delay_ns)
        task = self._plan.task
        if (goal := self._plan.goal) is None:
            return play(engine.simulator, engine.link, engine.clock, pacing, seeds, task, record)
        assert engine.task_planner is not None
        return pursue(
            engine.simulator, engine.link, engine.task_planner, engine.clock, pacing, seeds, goal, task, record
        )

    def _start(self) -> AbstractContextManager[connect.Connection]:
        plan = self._plan
        if plan.server is not None:
            return connect.on_server(plan.server, self.fit, plan.latency_ns, plan.goal, **plan.link_options)
        if plan.engine is None:
            return connect.to_expert(self.fit)
        start = connect.in_child if plan.clock == "wall" else connect.in_process
        return start(plan.engine, self.fit, plan.latency_ns, plan.goal)
