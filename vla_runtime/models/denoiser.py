"""Runs a denoising network's steps for a batch of robots, on the device.

Euler's flow steps, DDPM's and DDIM's all have one form:

    point[i + 1] = keep[i] * point[i] + pull[i] * aim[i] + kick[i]

`aim[i]` is the clean chunk that the network sees from `point[i]`, and `kick[i]` is noise that was drawn beforehand.
A row of a pass is one robot's point at one step, so a pass may hold several robots, or several steps of one robot.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Stage, completed
from vla_runtime.backends.cuda.device import Device, Work
from vla_runtime.backends.transfers import Eager, send
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.errors import named

PADDED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_ROWS = PADDED_ROWS[-1]
GPU_TOLERANCE = 0.003  # In normalised units. It is about what bfloat16 rounds away.


@dataclass(frozen=True)
class Schedule:
    """Each is float32 [steps]. A kick is `spread` times unit normal noise."""

    keep: np.ndarray
    pull: np.ndarray
    spread: np.ndarray

    def __len__(self) -> int:
        return len(self.keep)


class DenoisingNetwork(Protocol):
    """The robots are those that it was last conditioned on. When it is handed over, there is at least one."""

    schedule: Schedule
    shape: tuple[int, int]  # Of a point: steps of the chunk, and axes.
    backend: str

    def assign(self, robots: list[int]) -> None:
        """Says whose each row of the next passes is."""

    def aims(self, points: Tensor, steps: Tensor, robots: Tensor) -> Tensor:
        """float32 [rows, *shape] in and out. It reads nothing back from the device, so that it can be recorded."""


class Begun(NamedTuple):
    """A batch of robots that the network has been conditioned on."""

    noise: np.ndarray  # [robots, *shape]: the first points.
    kicks: np.ndarray | None  # [robots, steps, *shape], of unit variance. None if the schedule adds no noise.
    finish: Callable[[np.ndarray], list[Floats]]  # Turns the last points into chunks in the robots' units.


@runtime_checkable
class DenoisingPolicy(Protocol):
    """A `BatchPolicy` that lets the engine take its denoising steps."""

    denoiser: "Denoiser"
    tolerance: float  # How far a drafted point may lie from the verified path, in normalised units.

    def batch_key(self, request: ChunkRequest) -> Hashable:
        """Only requests with equal keys are begun together."""

    def begin(self, requests: Sequence[ChunkRequest], memories: Sequence[Any]) -> Begun:
        """It replaces the batch that was begun before."""


def default_tolerance(device: torch.device, dtype: torch.dtype) -> float:
    return GPU_TOLERANCE if device.type != "cpu" and dtype != torch.float32 else 0.0


class Denoiser:
    def __init__(self, network: DenoisingNetwork, device: torch.device, recorder: Device | None) -> None:
        """With a recorder, passes are padded and replayed as graphs."""
        self.network = network
        self.device = device
        self.schedule = schedule = network.schedule
        self.passes = 0  # How many it has run.
        self._recorder = recorder or Eager()
        self._coefficients = torch.tensor(np.stack([schedule.keep, schedule.pull, schedule.spread], 1), device=device)
        self._rows = torch.zeros(MAX_ROWS, 2, dtype=torch.int64, device=device)  # Each row's step and robot.
        self._points = torch.zeros(MAX_ROWS, *network.shape, dtype=torch.float32, device=device)
        self._results = self._points.new_zeros(MAX_ROWS, 2, *network.shape)  # The next point, and the aim.
        self._host_results = torch.zeros_like(self._results, device="cpu", pin_memory=device.type == "cuda")
        self._kicks = self._points.new_zeros(MAX_ROWS, len(schedule), *network.shape) if schedule.spread.any() else None
        self._graphs: dict[int, Work] = {}
        if recorder is not None:
            self._record()

    @property
    def padded_rows(self) -> tuple[int, ...]:
        return PADDED_ROWS if self._graphs else ()

    @property
    def method(self) -> str:
        return self._recorder.method if self._graphs else Eager.method

    @torch.inference_mode()
    def set_kicks(self, kicks: np.ndarray | None) -> None:
        if self._kicks is not None and kicks is not None:
            send(self._recorder, self._kicks, kicks)

    def run(
        self, points: np.ndarray, steps: list[int], robots: list[int], passes: int = 1
    ) -> Generator[Stage, None, tuple[np.ndarray, np.ndarray]]:
        """Takes each row through so many steps with one wait. Returns the new points, and the last pass's aims."""
        count = len(points)
        try:
            with torch.inference_mode(), self._recorder.current():
                rows = self._load(points, steps, robots)
                work = self._graphs.get(rows) or partial(self._pass, rows)
                for _ in range(passes):
                    work()
                self._recorder.download(self._host_results[:count], self._results[:count])
            yield Stage.IN_FLIGHT
        finally:
            self._recorder.wait()
        self.passes += passes
        results = self._host_results.numpy()[:count].copy()
        return results[:, 0], results[:, 1]

    def plainly(self, begun: Begun) -> list[Floats]:
        """Every step in turn, for a caller with no planner."""
        count = len(begun.noise)
        self.set_kicks(begun.kicks)
        points, _ = completed(self.run(begun.noise, [0] * count, list(range(count)), len(self.schedule)))
        return begun.finish(points)

    def _load(self, points: np.ndarray, steps: list[int], robots: list[int]) -> int:
        """Returns the padded count of rows. A padding row starts at step 0, so that it stays inside the schedule."""
        rows = PADDED_ROWS[bisect_left(PADDED_ROWS, len(points))] if self._graphs else len(points)
        padding = [0] * (rows - len(points))
        self.network.assign(robots + padding)
        send(self._recorder, self._rows, np.array([steps + padding, robots + padding], np.int64).T)
        send(self._recorder, self._points, points)
        return rows

    def _pass(self, rows: int) -> None:
        points = self._points[:rows]
        steps, robots = self._rows[:rows].unbind(1)
        aims = self.network.aims(points, steps, robots)
        keep, pull, spread = self._coefficients[steps][:, :, None, None].unbind(1)
        points.mul_(keep).addcmul_(pull, aims)
        if self._kicks is not None:
            points.addcmul_(spread, self._kicks[robots, steps])
        torch.stack([points, aims], dim=1, out=self._results[:rows])
        # Recording runs a pass twice, however few steps there are.
        steps.add_(1).clamp_(max=len(self.schedule) - 1)

    @torch.inference_mode()
    def _record(self) -> None:
        """The graphs are trusted only if one of them equals the plain pass on other inputs."""
        graphs = {}
        try:
            with self._recorder.current():
                for rows in reversed(PADDED_ROWS):  # The smaller ones then find their memory in the largest's pool.
                    self.network.assign([0] * rows)
                    graphs[rows] = self._recorder.record(partial(self._pass, rows))
            points = np.random.default_rng(0).standard_normal((1, *self.network.shape), np.float32)
            middle = [len(self.schedule) // 2]
            expected, _ = completed(self.run(points, middle, [0]))
            self._graphs = graphs
            replayed, _ = completed(self.run(points, middle, [0]))
            if np.linalg.norm(replayed - expected) <= 0.01 * np.linalg.norm(expected - points):
                return
            problem = "differs from the plain call"
        except Exception as error:  # The step may read a value back, or its widest pass may not fit the device.
            problem = f"could not be recorded ({named(error)})"
        self._graphs = {}
        logging.getLogger(__name__).warning("A denoising step runs without a graph, which is slower: it %s.", problem)
