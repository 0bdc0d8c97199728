"""Admission: the policies of one process, and the robots that they can carry."""

from collections.abc import Mapping
from dataclasses import dataclass

from vla_runtime.common.compatibility import Layout, fitting_policy, replan_ticks, with_stand_ins
from vla_runtime.config import MAX_ROBOTS
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner, Session
from vla_runtime.engine.warm_up import example_task, warm_up
from vla_runtime.errors import InputError

SAFE_LOAD = 0.85  # of the robots' share of the time. Nearer to all of it, chance bursts starve them
SWAP_MARGIN = 1.15
SWAPS_REMEMBERED = 16


class EngineFull(InputError):
    pass


@dataclass(eq=False)
class Served:
    name: str
    runner: PolicyRunner
    chunks_per_second: float = 0.0  # What its robots ask for together.
    replaced: tuple[str, ...] = ()  # The fingerprints that it had before its swaps, the latest last.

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

    def admit(self, policy: str | None, robot: Layout, task: str | None) -> tuple[Served, Session]:
        """A robot that has a goal has no task yet."""
        specs = {name: each.runner.spec for name, each in self.policies.items()}
        served = self.policies[fitting_policy(specs, policy, lambda _: robot)]
        session, count = served.runner.open_session(task or example_task(served.runner), robot), self.robots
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

    def check_load(self, served: Served, runner: PolicyRunner) -> None:
        """Whether the robots that it has would fit, on the terms of admission, with this runner in place of theirs."""
        load = self.load - served.load + served.chunks_per_second * runner.meter.chunk_s
        # The times are noisy, and a full engine must still be able to take a checkpoint of the same size.
        limit = max(SAFE_LOAD * self._share, min(SWAP_MARGIN * self.load, self._share))
        if self._max_robots is None and self.robots > 1 and load > limit:
            raise EngineFull(
                f"It is too slow: the {self.robots} robots would take {load:.0%} of the engine's time, "
                f"where they now take {self.load:.0%}. Stop some of them first."
            )

    def replace(self, served: Served, runner: PolicyRunner, sessions: Mapping[Session, Session]) -> None:
        """`sessions` has a new one for each of its robots. The old runner must be idle."""
        old = served.runner
        for before, after in sessions.items():
            self._homes[after] = self._homes.pop(before)
            if old.spec.action_names == runner.spec.action_names:  # A plan is in its policy's order of axes.
                after.inherited_plan = before.plan
            if runner.subtasks is not None:
                after.subtasks = runner.subtasks.inherited(before.subtasks)
            old.cancel(before)
            before.last_job = None
        runner.meter.robots = old.meter.robots
        runner.meter.outcomes = old.meter.outcomes
        served.replaced = (*served.replaced, str(old.fingerprint))[-SWAPS_REMEMBERED:]
        served.runner = runner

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
