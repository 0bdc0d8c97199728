"""Admission: the policies of one process, and the robots that they can carry."""

from collections.abc import Mapping
from dataclasses import dataclass

from vla_runtime.common.compatibility import Layout, fitting_policy, replan_ticks, with_stand_ins
from vla_runtime.config import MAX_ROBOTS
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner, Session
from vla_runtime.engine.warm_up import warm_up
from vla_runtime.errors import InputError

SAFE_LOAD = 0.85  # of the robots' share of the time. Nearer to all of it, chance bursts starve them


class EngineFull(InputError):
    pass


@dataclass(eq=False)
class Served:
    name: str
    runner: PolicyRunner
    chunks_per_second: float = 0.0  # What its robots ask for together.

    @property
    def load(self) -> float:
        return self.chunks_per_second * self.runner.meter.chunk_s


class Fleet:
    """Without `max_robots`, robots are admitted while their measured load fits `share` of the time."""

    def __init__(self, runners: Mapping[str, PolicyRunner], max_robots: int | None = None, share: float = 1.0) -> None:
        self.policies = {name: Served(name, runner) for name, runner in runners.items()}
        self._max_robots, self._share = max_robots, share
        self._homes: dict[Session, Served] = {}

    @property
    def load(self) -> float:
        return sum(served.load for served in self.policies.values())

    @property
    def robots(self) -> int:
        return len(self._homes)

    @property
    def capacity(self) -> float:
        """About how many robots it would admit, if they are like those that it has, or else of its dearest policy."""
        if self._max_robots is not None:
            return self._max_robots
        if robots := self.robots:
            each = self.load / robots
        else:
            specs = ((served, with_stand_ins(served.runner.spec)) for served in self.policies.values())
            each = max(served.runner.meter.chunk_s * spec.rate_hz / replan_ticks(spec) for served, spec in specs)
        return min(SAFE_LOAD * self._share / each, MAX_ROBOTS) if each else MAX_ROBOTS

    def warm_up(self) -> None:
        for served in self.policies.values():
            served.runner.meter.start_from(warm_up(served.runner))

    def admit(self, policy: str | None, robot: Layout, task: str) -> tuple[Served, Session]:
        specs = {name: each.runner.spec for name, each in self.policies.items()}
        served = self.policies[fitting_policy(specs, policy, lambda _: robot)]
        session, count = served.runner.open_session(task, robot), self.robots
        own_load = session.chunks_per_second * served.runner.meter.chunk_s
        if count >= (self._max_robots or MAX_ROBOTS):
            raise EngineFull(f"The engine is full: it has {count} robots, which is its limit.")
        if self._max_robots is None and count and self.load + own_load > SAFE_LOAD * self._share:
            raise EngineFull(
                f"The engine is full: its {count} robots take {self.load:.0%} of its time, and this one would take "
                f"{own_load:.0%}. Stop one, use a faster engine, or start it with --max-robots."
            )
        self._homes[session] = served
        served.runner.meter.robots += 1
        served.chunks_per_second += session.chunks_per_second
        return served, session

    def leave(self, session: Session) -> None:
        served = self._homes.pop(session)
        served.runner.cancel(session)
        served.runner.meter.robots -= 1
        served.chunks_per_second = max(served.chunks_per_second - session.chunks_per_second, 0.0)

    def submit(self, session: Session, request: ChunkRequest, reading_s: float = 0.0) -> None:
        """`reading_s` is what its pictures took to decode, which is part of the load."""
        runner = self._homes[session].runner
        runner.meter.add_time(reading_s)
        runner.submit(session, request)
