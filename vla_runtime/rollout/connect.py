"""Gets a rollout its engine: a server or a child process on the wall clock, this process on the virtual one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vla_runtime.common.clock import Clock, VirtualClock, WallClock
from vla_runtime.common.collector import frozen_heap
from vla_runtime.common.compatibility import Layout
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import Simulator
from vla_runtime.control.delay import measure_delay
from vla_runtime.control.link import Link
from vla_runtime.errors import InputError
from vla_runtime.protocol.client import RemoteLink, served_policies
from vla_runtime.rollout.expert_link import ExpertLink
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


@contextmanager
def to_expert(fit: Fit) -> Iterator[Connection]:
    simulator, clock = fit(None), VirtualClock()
    if (expert_action := getattr(simulator, "expert_action", None)) is None:
        raise InputError("This simulator has no scripted expert. Choose another --policy.")
    yield Connection(simulator, ExpertLink(simulator.spec, expert_action, clock), clock, "the simulator's expert", 0)


@contextmanager
def in_process(options: EngineOptions, fit: Fit, latency_ns: int) -> Iterator[Connection]:
    # Imported here because they bring torch, which the wall clock keeps out of the robot's process.
    from vla_runtime.engine.policy import PolicyRunner
    from vla_runtime.rollout.virtual_link import VirtualLink

    runner = PolicyRunner.load(options, fingerprinted=True)
    clock = VirtualClock()
    simulator = fit(runner.spec)
    link = VirtualLink(runner, simulator.observe().task, clock, latency_ns, Layout.of(simulator.spec))
    yield Connection(simulator, link, clock, runner.path, latency_ns, runner.backend)


@contextmanager
def in_child(options: EngineOptions, fit: Fit, latency_ns: int) -> Iterator[Connection]:
    with ChildEngine(options) as child:
        watching: dict[str, Any] = {"watch": child.check_alive, "reconnect_s": CHILD_RECONNECT_S}
        with on_server(child.endpoint(), fit, latency_ns, **watching) as connection:
            yield connection


@contextmanager
def on_server(server: str, fit: Fit, latency_ns: int, **options: Any) -> Iterator[Connection]:
    """If the server has several policies and none is named, the simulator is made as it is, and one must fit it."""
    served = served_policies(server, options.get("keys"), options.get("insecure", False))
    simulator = fit(served.get(options.get("policy") or (next(iter(served)) if len(served) == 1 else "")))
    with RemoteLink(server, simulator.spec, simulator.observe().task, **options) as link:
        first_ns, whole_ns = measure_delay(link, simulator.observe)
        link.expect(whole_ns)
        link.added_delay_ns = latency_ns
        with frozen_heap():
            yield Connection(simulator, link, WallClock(), link.path, first_ns + latency_ns, link.backend)
