"""The policies of one process, and the robots that they can carry."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import Layout, check_robot, replan_ticks, with_stand_ins
from vla_runtime.config import MAX_ROBOTS
from vla_runtime.contracts import ActionChunk, ChunkRequest
from vla_runtime.engine.engine import Engine, Session
from vla_runtime.engine.warm_up import warm_up
from vla_runtime.errors import InputError

SAFE_LOAD = 0.85  # of the robots' share of the time. Nearer to all of it, chance bursts starve them
CHUNKS_REMEMBERED = 200


class EngineFull(InputError):
    pass


@dataclass(eq=False)
class Served:
    name: str
    engine: Engine
    robots: int = 0
    chunks_per_second: float = 0.0  # that they ask for together
    counts: Counter[str] = field(default_factory=Counter)
    busy_s: float = 0.0  # this and the next fade together
    chunks: float = 0.0
    unfinished_s: float = 0.0

    @property
    def chunk_s(self) -> float:
        return self.busy_s / self.chunks if self.chunks else 0.0

    def record(self, seconds: float, pieces: list[ActionChunk]) -> None:
        """Time counts once it has led to a chunk, and only so much: a process that was frozen has not become slower."""
        self.unfinished_s += seconds
        if self.chunks:
            self.unfinished_s = min(self.unfinished_s, (20 + self.robots) * self.busy_s / self.chunks)
        for piece in pieces:
            if piece.final:
                self.counts["done" if piece.fault is None else "fault"] += 1
                if piece.fault is None:
                    kept = 1 - 1 / CHUNKS_REMEMBERED
                    self.busy_s, self.chunks = self.busy_s * kept + self.unfinished_s, self.chunks * kept + 1
                self.unfinished_s = 0.0


class Fleet:
    """Without `max_robots`, robots are admitted while their measured load fits `share` of the time."""

    def __init__(self, engines: Mapping[str, Engine], max_robots: int | None = None, share: float = 1.0) -> None:
        self.policies = {name: Served(name, engine) for name, engine in engines.items()}
        self._max_robots, self._share = max_robots, share
        self._homes: dict[Session, Served] = {}

    @property
    def busy(self) -> bool:
        return any(served.engine.busy for served in self.policies.values())

    @property
    def load(self) -> float:
        return sum(served.chunks_per_second * served.chunk_s for served in self.policies.values())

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
            specs = ((served, with_stand_ins(served.engine.spec)) for served in self.policies.values())
            each = max(served.chunk_s * spec.rate_hz / replan_ticks(spec) for served, spec in specs)
        return min(SAFE_LOAD * self._share / each, MAX_ROBOTS) if each else MAX_ROBOTS

    def warm_up(self) -> None:
        for served in self.policies.values():
            if (seconds := warm_up(served.engine)) is not None:
                served.chunks = CHUNKS_REMEMBERED / 2
                served.busy_s = seconds * served.chunks

    def admit(self, policy: str | None, robot: Layout, task: str) -> tuple[Served, Session]:
        served = self._choose(policy, robot)
        session, count = served.engine.open_session(task, robot), self.robots
        own_load = session.chunks_per_second * served.chunk_s
        if count >= (self._max_robots or MAX_ROBOTS):
            raise EngineFull(f"The engine is full: it has {count} robots, which is its limit.")
        if self._max_robots is None and count and self.load + own_load > SAFE_LOAD * self._share:
            raise EngineFull(
                f"The engine is full: its {count} robots take {self.load:.0%} of its time, and this one would take "
                f"{own_load:.0%}. Stop one, use a faster engine, or start it with --max-robots."
            )
        self._homes[session] = served
        served.robots += 1
        served.chunks_per_second += session.chunks_per_second
        return served, session

    def leave(self, session: Session) -> None:
        served = self._homes.pop(session)
        served.engine.cancel(session)
        served.robots -= 1
        served.chunks_per_second = max(served.chunks_per_second - session.chunks_per_second, 0.0)

    def submit(self, session: Session, request: ChunkRequest, reading_s: float = 0.0) -> None:
        """`reading_s` is what its pictures took to decode, which is part of the load."""
        self._homes[session].record(reading_s, [])
        self._homes[session].engine.submit(session, request)

    def step(self) -> list[tuple[Session, ActionChunk]]:
        """One step of the policy whose robot is the nearest to running dry."""
        if not (busy := [served for served in self.policies.values() if served.engine.busy]):
            return []
        served = busy[0] if len(busy) == 1 else min(busy, key=lambda served: served.engine.dry_at_ns)
        began_ns = served.engine.clock()
        pieces = served.engine.step()
        served.record((served.engine.clock() - began_ns) / SECOND_NS, [piece for _, piece in pieces])
        return pieces

    def _choose(self, policy: str | None, robot: Layout) -> Served:
        """With no name, the one policy that fits the robot."""
        if policy is not None and policy not in self.policies:
            raise InputError(f"The engine has no policy {policy!r}. It has: {', '.join(self.policies)}.")
        fitting, misfits = [], []
        for name in self.policies if policy is None else [policy]:
            try:
                check_robot(self.policies[name].engine.spec, robot)
                fitting.append(name)
            except InputError as error:
                misfits.append(f"{name}: {error}" if len(self.policies) > 1 else str(error))
        if not fitting:
            raise InputError(" ".join(misfits))
        if len(fitting) > 1:
            raise InputError(f"Several policies fit this robot: {', '.join(fitting)}. Name one with --policy.")
        return self.policies[fitting[0]]
