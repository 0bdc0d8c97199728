"""A simulator's scripted expert in the place of an engine, for recording demonstrations."""

from collections.abc import Callable

import numpy as np

from vla_runtime.common.clock import Clock
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, PolicySpec, RobotSpec
from vla_runtime.control.link import Arrival


class ExpertLink:
    """It answers at once with one step, since the expert sees only the world as it is now."""

    trouble: str | None = None
    busy_ns: int | None = None

    def __init__(self, robot: RobotSpec, expert_action: Callable[[], Floats], clock: Clock) -> None:
        self.spec = PolicySpec(**vars(Layout.of(robot)), chunk_steps=1)
        self._expert_action, self._clock = expert_action, clock
        self._arrived: list[Arrival] = []

    def submit(self, request: ChunkRequest) -> None:
        piece = ActionChunk(request_id=request.request_id, first_step=0, actions=np.array([self._expert_action()]))
        self._arrived = [Arrival(piece, self._clock.now_ns())]

    def poll(self) -> list[Arrival]:
        arrived, self._arrived = self._arrived, []
        return arrived
