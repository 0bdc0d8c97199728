"""What the wire and the client cost, with a policy that costs nothing."""

import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Any

import numpy as np

from vla_runtime.bench.served import served
from vla_runtime.contracts import Axis, ChunkRequest, Floats, Observation, PolicySpec, RobotSpec
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.rollout.report import percentiles_ms

NAMES = tuple(f"joint_{number}" for number in range(7))
CAMERAS = dict.fromkeys(("left", "right", "wrist"), (224, 224))
IMPORT = """
import time
began = time.perf_counter()
from vla_runtime import PolicyClient
seconds = time.perf_counter() - began
import psutil
print(seconds, psutil.Process().memory_info().rss / 1e6)
"""


class Instant:
    spec = PolicySpec(rate_hz=30, action_names=NAMES, state_names=NAMES, cameras=CAMERAS, chunk_steps=16)

    def check_task(self, task: str) -> None:
        pass

    def predict(self, observation: Observation, prefix: Floats) -> Floats:
        return np.zeros((16, len(NAMES)))


def round_trips(seconds: float) -> list[dict[str, Any]]:
    """From handing over three raw frames until the chunk can be polled.

    At 30 Hz all threads go to sleep between requests, and waking them is much of the time.
    """
    robot = RobotSpec(rate_hz=30, axes=tuple(Axis(name, -1, 1) for name in NAMES), state_names=NAMES, cameras=CAMERAS)
    images = {name: np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) for name, shape in CAMERAS.items()}
    observation, rows = Observation(images=images, state=np.zeros(7, np.float32), task="stay"), []
    with (
        served(policy=f"{__name__}:Instant", bind="127.0.0.1:0", http="127.0.0.1:0") as server,
        RemoteLink(server["bind"], robot, observation.task) as link,
    ):
        asked = ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=np.zeros((2, 7)))
        numbers = count()
        for pace, pause_s in (("30 Hz", 1 / 30), ("back to back", 1 / 500)):
            durations_ns = []
            for _ in range(max(round(30 * seconds), 1)):
                request, began_ns = replace(asked, request_id=next(numbers)), time.monotonic_ns()
                link.submit(request)
                while not (arrivals := link.poll()):
                    time.sleep(pause_s)
                durations_ns.append(arrivals[0].at_ns - began_ns)
            rows.append({"pace": pace, **{f"{rank}_ms": ms for rank, ms in percentiles_ms(durations_ns).items()}})
    return rows


def client_import() -> dict[str, float]:
    runs = [subprocess.check_output([sys.executable, "-P", "-c", IMPORT], text=True).split() for _ in range(7)]
    return {"import_s": median(float(run[0]) for run in runs), "resident_mb": max(float(run[1]) for run in runs)}
