"""Gets a rollout its engine: a server or a child process on the wall clock, this process on the virtual one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vla_runtime.collector import frozen_heap
from vla_runtime.compatibility import Layout
from vla_runtime.contracts import Robot
from vla_runtime.control.clock import Clock, VirtualClock, WallClock
from vla_runtime.control.delay import measure_delay
from vla_runtime.control.link import Link
from vla_runtime.engine.options import EngineOptions
from vla_runtime.net.child import ChildEngine
from vla_runtime.net.client import RemoteLink

CHILD_RECONNECT_S = 1  # nobody will start it again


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
    link = VirtualLink(Engine.load(options), robot.observe().task, clock, latency_ns, Layout.of(robot.spec))
    yield Connection(link, clock, link.path, latency_ns)


@contextmanager
def in_child(options: EngineOptions, robot: Robot, latency_ns: int) -> Iterator[Connection]:
    with ChildEngine(options) as child:
        watching = {"watch": child.check_alive, "reconnect_s": CHILD_RECONNECT_S}
        with on_server(child.endpoint(), robot, latency_ns, **watching) as connection:
            yield connection


@contextmanager
def on_server(server: str, robot: Robot, latency_ns: int, **options: Any) -> Iterator[Connection]:
    with RemoteLink(server, robot.spec, robot.observe().task, **options) as link:
        first_ns, whole_ns = measure_delay(link, robot.observe)
        link.expect(whole_ns)
        link.added_delay_ns = latency_ns
        with frozen_heap():
            yield Connection(link, WallClock(), link.path, first_ns + latency_ns)
