"""A large fleet on the virtual clock. Policy, scheduler, planner and controllers are real; only time is modelled."""

import heapq
from collections import deque
from dataclasses import dataclass
from random import Random
from typing import Any

from vla_runtime.backends.batch import Segment
from vla_runtime.bench.replay import Recording
from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, VirtualClock
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.control.controller import Controller, Pacing
from vla_runtime.control.gate import Gate
from vla_runtime.control.link import Arrival
from vla_runtime.control.safety import Limits
from vla_runtime.engine.jobs import Job
from vla_runtime.engine.policy import PolicyRunner, Session
from vla_runtime.models.costs import CostModel

LONGEST_LINK_MS = 60  # each way; robots' links are spread evenly from none to this
SETTLING_S = 1.5


@dataclass(frozen=True)
class DeviceCosts:
    pass_ms: float
    row_ms: float

    def seconds(self, rows: int) -> float:
        return (self.pass_ms + self.row_ms * rows) / 1000


def first_come_first_served(jobs: list[Job], now_ns: int) -> list[float]:
    return [1.0] * len(jobs)


class ModelledLink:
    trouble: str | None = None
    busy_ns: int | None = None

    def __init__(self, world: "World", recording: Recording, delay_ns: int) -> None:
        self.session = world.engine.open_session(recording.task, Layout.of(recording.spec))
        self.spec, self.delay_ns = self.session.spec, delay_ns
        self._world, self.inbox = world, deque[Arrival]()

    def submit(self, request: ChunkRequest) -> None:
        self._world.send(self._world.clock.now_ns() + self.delay_ns, self.session, request)

    def poll(self) -> list[Arrival]:
        due = sum(arrival.at_ns <= self._world.clock.now_ns() for arrival in self.inbox)
        return [self.inbox.popleft() for _ in range(due)]


class World:
    """The engine has a time of its own, which each pass moves on by its modelled cost."""

    def __init__(self, engine: PolicyRunner, costs: DeviceCosts) -> None:
        assert engine.tokens is not None
        self.engine, self.clock, self.links = engine, VirtualClock(), dict[Session, ModelledLink]()
        self._engine_ns = self._sent = 0
        self._travelling: list[tuple[int, int, Session, ChunkRequest]] = []
        engine.clock = lambda: self._engine_ns
        curve = CostModel({rows: costs.seconds(rows) for rows in (1, 2048)}, learns=False)
        engine.tokens.plan_with(curve)
        run = engine.tokens.model.run

        def charged(segments: list[Segment], *others: Any) -> Any:
            self._engine_ns += round(costs.seconds(sum(segment.rows for segment in segments)) * SECOND_NS)
            return run(segments, *others)

        engine.tokens.model.run = charged  # type: ignore[method-assign, assignment]

    def send(self, arrives_ns: int, session: Session, request: ChunkRequest) -> None:
        self._sent += 1
        heapq.heappush(self._travelling, (arrives_ns, self._sent, session, request))

    def run_until(self, time_ns: int) -> None:
        while self._engine_ns < time_ns:
            while self._travelling and self._travelling[0][0] <= self._engine_ns:
                self.engine.submit(*heapq.heappop(self._travelling)[2:])
            if not self.engine.busy:
                self._engine_ns = min(self._travelling[0][0], time_ns) if self._travelling else time_ns
            for session, piece in self.engine.step():
                self.links[session].inbox.append(Arrival(piece, self._engine_ns + self.links[session].delay_ns))
        self.clock.sleep_until(time_ns)


def starved_share(engine: PolicyRunner, recording: Recording, robots: int, costs: DeviceCosts, seconds: float) -> float:
    """Takes the engine over."""
    world, random, rate_hz = World(engine, costs), Random(0), recording.spec.rate_hz
    fleet, starved = [], []
    for number, start_ns in enumerate(sorted(random.randrange(SECOND_NS // rate_hz) for _ in range(robots))):
        world.run_until(start_ns)
        link = ModelledLink(world, recording, random.randrange(LONGEST_LINK_MS * MILLISECOND_NS))
        world.links[link.session], seen = link, recording.from_anywhere(number)
        pacing = Pacing(expected_delay_ns=2 * link.delay_ns)
        controller = Controller(Gate(Limits(recording.spec), next(seen).state), link, world.clock, pacing, 0, 0)
        fleet.append((controller, seen, random.randrange(rate_hz // 2)))
    for tick in range(round((SETTLING_S + seconds) * rate_hz)):
        for controller, seen, first_tick in fleet:
            world.run_until(controller.deadline_ns(tick))
            observation = next(seen)
            if tick >= first_tick:
                controller.plan(tick, lambda: observation)  # noqa: B023 (called at once)
            held = controller.command(tick).request_id is None
            if tick >= SETTLING_S * rate_hz:
                starved.append(held)
    return sum(starved) / len(starved)
