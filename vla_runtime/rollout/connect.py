"""Gets a rollout its engine: a server or a child process on the wall clock, this process on the virtual one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vla_runtime.common.clock import Clock, VirtualClock, WallClock
from vla_runtime.common.collector import frozen_heap
from vla_runtime.common.compatibility import Layout
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import Simulator
from vla_runtime.control.delay import measure_delay
from vla_runtime.control.goals import TaskPlannerLink
from vla_runtime.control.link import Link
from vla_runtime.errors import InputError
from vla_runtime.protocol.client import RemoteLink, served_policies
from vla_runtime.rollout.expert_link import ExpertLink
from vla_runtime.rollout.goals import Goal
from vla_runtime.rollout.simulators import Fit
from vla_runtime.server.child import ChildEngine

CHILD_RECONNECT_S = 1  # nobody will start it again


@dataclass(frozen=True)
class Connection:
    simulator: Simulator
    link: Link
    clock: Clock
    path: str
    delay_ns: int  # from an observation to its chunk's first step
    backend: str | None = None
    task_planner: TaskPlannerLink | None = None


@contextmanager
def to_expert(fit: Fit) -> Iterator[Connection]:
    simulator, clock = fit(None), VirtualClock()
    if (expert_action := getattr(simulator, "expert_action", None)) is None:
        raise InputError("This simulator has no scripted expert. Choose another --policy.")
    yield Connection(simulator, ExpertLink(simulator.spec, expert_action, clock), clock, "the simulator's expert", 0)


@contextmanager
def in_process(options: EngineOptions, fit: Fit, latency_ns: int, goal: Goal | None = None) -> Iterator[Connection]:
    # Imported here because they bring torch, which the wall clock keeps out of the robot's process.
    from vla_runtime.engine.policy import PolicyRunner
    from vla_runtime.engine.warm_up import example_task
    from vla_runtime.rollout.virtual_link import VirtualLink

    runner = PolicyRunner.load(options, fingerprinted=True)
    clock = VirtualClock()
    simulator = fit(runner.spec)
    task = simulator.observe().task if goal is None else example_task(runner)
    link = VirtualLink(runner, task, clock, latency_ns, Layout.of(simulator.spec))
    task_planner = None
    if goal is not None:
        from vla_runtime.rollout.virtual_planner import VirtualPlanner

        for listed in goal.options.tasks:
            runner.policy.check_task(listed)
        task_planner = VirtualPlanner(str(goal.options.planner), options, runner, clock, latency_ns)
    yield Connection(simulator, link, clock, runner.path, latency_ns, runner.backend, task_planner)


@contextmanager
def in_child(options: EngineOptions, fit: Fit, latency_ns: int, goal: Goal | None = None) -> Iterator[Connection]:
    with ChildEngine(options, None if goal is None else goal.options.planner) as child:
        watching: dict[str, Any] = {"watch": child.check_alive, "reconnect_s": CHILD_RECONNECT_S}
        with on_server(child.endpoint(), fit, latency_ns, goal, **watching) as connection:
            yield connection


@contextmanager
def on_server(server: str, fit: Fit, latency_ns: int, goal: Goal | None = None, **options: Any) -> Iterator[Connection]:
    """If the server has several policies and none is named, the simulator is made as it is, and one must fit it."""
    served = served_policies(server, options.get("keys"), options.get("insecure", False))
    simulator = fit(served.get(options.get("policy") or (next(iter(served)) if len(served) == 1 else "")))
    task = simulator.observe().task if goal is None else goal.text
    with RemoteLink(server, simulator.spec, task, has_task=goal is None, **options) as link:
        if goal is not None:
            link.task_planner.check(goal.options.planner)
            link.check_known(goal.options.tasks)
        first_ns, whole_ns = measure_delay(link, lambda: replace(simulator.observe(), task=link.example_task))
        link.expect(whole_ns)
        link.added_delay_ns = latency_ns
        with frozen_heap():
            delay_ns = first_ns + latency_ns
            yield Connection(simulator, link, WallClock(), link.path, delay_ns, link.backend, link.task_planner)
