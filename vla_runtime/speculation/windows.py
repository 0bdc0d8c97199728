"""Speculation for denoisers: drafts the next points of a path, and keeps the steps that the network bears out.

Aims change slowly along a path, so the aims of the last pass are the draft. This is parallel sampling (ParaDiGMS),
with each robot's window of steps chosen by the planner.
"""

from collections.abc import Sequence

import numpy as np

from vla_runtime.models.costs import CostModel
from vla_runtime.models.denoiser import MAX_ROWS, Schedule
from vla_runtime.speculation import planner
from vla_runtime.speculation.acceptance import Acceptance, Belief

DRAFTER = "aims"
MAX_WINDOW = 32
LEAST_GAIN = 1.1  # Windows must be expected to be this much faster, since the plain steps are exact.


class Path:
    """One robot's way from noise to its chunk."""

    def __init__(self, schedule: Schedule, noise: np.ndarray, kicks: np.ndarray | None, depth: int | None) -> None:
        self.point = noise
        self.step = 0
        self.passes = 0
        self.depth = depth  # How many steps are drafted after the first. With None, the planner chooses.
        self.offset = Belief()
        self._schedule = schedule
        self._kicks = kicks
        self._aims = noise[None][:0]  # The latest guesses, for the steps from `step` on.

    @property
    def steps_left(self) -> int:
        return len(self._schedule) - self.step

    @property
    def can_draft(self) -> bool:
        return len(self._aims) > 0

    def draft(self, window: int) -> np.ndarray:
        """The points of the next `window` steps. Where there is no guess yet, the last aim is repeated."""
        return self._walk(self._aims[np.minimum(np.arange(window - 1), len(self._aims) - 1)])

    def verify(self, drafted: np.ndarray, aims: np.ndarray, tolerance: float) -> int:
        """Keeps each step at which the network was asked within `tolerance` of the corrected path, and counts them.

        The first step always was, so there are never more passes than steps.
        """
        corrected = self._walk(aims)
        held = np.abs(corrected[1:-1] - drafted[1:]).max(axis=(1, 2)) <= tolerance
        kept = 1 + int(held.cumprod().sum())
        self._move(corrected[kept], kept, aims[min(kept, len(aims) - 1) :])
        self.passes += 1
        return kept

    def take_plain_steps(self, point: np.ndarray, count: int, last_aim: np.ndarray) -> None:
        self._move(point, count, last_aim[None])
        self.passes += count

    def give_up(self) -> None:
        self._move(np.full_like(self.point, np.nan), 0, self._aims)

    def _move(self, point: np.ndarray, steps: int, aims: np.ndarray) -> None:
        """A point that is not finite ends the path, which would otherwise crawl on and hold its batch up."""
        self.point = point
        self.step = self.step + steps if np.isfinite(point).all() else len(self._schedule)
        self._aims = aims

    @np.errstate(all="ignore")
    def _walk(self, aims: np.ndarray) -> np.ndarray:
        """The present point, and the one after each aim."""
        steps = slice(self.step, self.step + len(aims))
        points = np.empty((len(aims) + 1, *self.point.shape), np.float32)
        points[0] = self.point
        points[1:] = self._schedule.pull[steps, None, None] * aims
        if self._kicks is not None:
            points[1:] += self._schedule.spread[steps, None, None] * self._kicks[steps]
        for index, keep in enumerate(self._schedule.keep[steps]):
            points[index + 1] += keep * points[index]
        return points


class WindowPlanner:
    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self._acceptance = Acceptance()

    def windows(self, paths: Sequence[Path]) -> list[int]:
        """How many of each path's steps go into the next pass."""
        most = min(MAX_WINDOW, MAX_ROWS // len(paths))
        windows = [min(1 + (path.depth or 0), path.steps_left, most) for path in paths]
        planned = [index for index, path in enumerate(paths) if path.depth is None]
        if not planned:
            return windows
        rows = sum(windows)
        # A batch ends with its last path, so a step is worth more to a path that lags.
        prospects = [planner.Prospect(weight=paths[i].steps_left, free=self._chances(paths[i])) for i in planned]
        pass_s = self.costs.seconds_for_rows(rows)
        extra_s = self.costs.extra_s(rows)[: MAX_ROWS - rows + 1]
        plan = planner.plan(prospects, planner.Prices(plain_s=pass_s + self.costs.overhead_s(rows), extra_s=extra_s))
        # Plain steps follow each other on the device, so they have none of the host's overhead.
        if plan.rate > LEAST_GAIN * sum(prospect.weight for prospect in prospects) / pass_s:
            for index, depth in zip(planned, plan.depths, strict=True):
                windows[index] += depth
        return windows

    def learn(self, path: Path, window: int, kept: int) -> None:
        for drafted in range(1, min(kept + 1, window)):
            self._acceptance.observe(DRAFTER, 0, path.offset, drafted < kept)

    def _chances(self, path: Path) -> list[float]:
        return self._acceptance.chances(DRAFTER, [0] * (min(MAX_WINDOW, path.steps_left) - 1), path.offset)
