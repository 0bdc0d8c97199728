"""Robot processes that replay a simulator's observations through the real client.

A real robot does not run on the engine's cores, and a simulator for each would take most of them.
"""

import math
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from vla_runtime.contracts import Observation, RobotSpec
from vla_runtime.robot.client import PolicyClient
from vla_runtime.robot.limits import untracked

JOINING_S = 0.35  # for each robot: they time their first chunks one after another
SETTLING_S = 2.0


@dataclass(frozen=True)
class Recording:
    spec: RobotSpec
    task: str
    ticks: list[Observation]  # several episodes, end to end

    def from_anywhere(self, seed: int) -> Iterator[Observation]:
        start = random.Random(seed).randrange(len(self.ticks))
        while True:
            yield from self.ticks[start:] + self.ticks[:start]


def start_robots(
    pool: Executor, recording: Recording, server: str, count: int, seconds: float
) -> tuple[list[Future[dict[str, Any]]], float]:
    """Also gives the time at which the counting begins."""
    joins_at = time.monotonic() + 0.5
    go_at = joins_at + count * JOINING_S
    times = [(joins_at + number * JOINING_S, go_at) for number in range(count)]
    return [pool.submit(_drive, recording, server, n, *own, seconds) for n, own in enumerate(times)], go_at + SETTLING_S


def gather(robots: list[Future[dict[str, Any]]]) -> dict[str, Any]:
    results = [robot.result() for robot in robots]
    return {
        "robots": len(results),
        "starved_tick_rate": 1 - sum(own["moving"] for own in results) / sum(own["ticks"] for own in results),
        "worst_robot": max(1 - own["moving"] / own["ticks"] for own in results),
    }


def wake(seconds: float) -> int:
    """Keeps a worker busy, so that the pool starts another."""
    time.sleep(seconds)
    return os.getpid()


def _drive(
    recording: Recording, server: str, seed: int, joins_at: float, go_at: float, seconds: float
) -> dict[str, Any]:
    """Every tick without an action counts as starved, whatever the cause."""
    seen, counts = recording.from_anywhere(seed), []
    time.sleep(max(joins_at - time.monotonic(), 0))
    quietly = {"confirm_after_s": math.inf, "on_notice": lambda _: None}
    with PolicyClient(server, untracked(recording.spec), recording.task, **quietly) as client:  # type: ignore[arg-type]
        client.pause()
        client.act((first := next(seen)).state, first.images)
        time.sleep(max(go_at + random.Random(seed).uniform(0, 0.3) - time.monotonic(), 0))
        client.resume()
        for until in (go_at + SETTLING_S, go_at + SETTLING_S + seconds):
            for _, observation in zip(client.ticks(), seen, strict=False):
                client.act(observation.state, observation.images)
                if time.monotonic() > until:
                    break
            counts.append(client.status())
    before, after = counts
    return {"ticks": after["ticks"] - before["ticks"], "moving": after["moving_ticks"] - before["moving_ticks"]}
