"""The engine on the virtual clock: the real policy runs at once, and its reply is hidden until it is due."""

from dataclasses import replace

import numpy as np

from vla_runtime.common.clock import Clock
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.control.link import Arrival
from vla_runtime.engine.policy import PolicyRunner


class VirtualLink:
    trouble: str | None = None
    busy_ns: int | None = 0  # The whole delay is the link's.

    def __init__(
        self, runner: PolicyRunner, task: str, clock: Clock, delay_ns: int, robot: Layout | None = None
    ) -> None:
        self._runner = runner
        self.session = runner.open_session(task, robot)
        self.spec = self.session.spec
        self._clock, self._delay_ns = clock, delay_ns
        self._pending: list[Arrival] = []
        self._episode: int | None = None

    def submit(self, request: ChunkRequest) -> None:
        if request.episode != self._episode:
            self._episode = request.episode
            self._runner.plan_repeatably()
        pieces = self._runner.run(self.session, request)
        whole = pieces[-1]
        if whole.fault is None:
            whole = replace(whole, first_step=pieces[0].first_step, actions=np.concatenate([p.actions for p in pieces]))
        self._pending.append(Arrival(whole, self._clock.now_ns() + self._delay_ns))

    def poll(self) -> list[Arrival]:
        now_ns = self._clock.now_ns()
        arrived = [arrival for arrival in self._pending if arrival.at_ns <= now_ns]
        self._pending = [arrival for arrival in self._pending if arrival.at_ns > now_ns]
        return arrived
