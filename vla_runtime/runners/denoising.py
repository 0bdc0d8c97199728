"""A policy that denoises: the draft-verify round over its steps. With windows of 1 it is the plain sampler."""

import time
from collections.abc import Callable, Generator
from itertools import accumulate
from typing import cast

import numpy as np

from vla_runtime.backends.base import Stage, completed
from vla_runtime.common.clock import SECOND_NS
from vla_runtime.contracts import BatchPolicy
from vla_runtime.models.costs import CostModel, PassSize
from vla_runtime.models.denoiser import MAX_ROWS, PADDED_ROWS, DenoisingPolicy
from vla_runtime.runners.base import WorkItem
from vla_runtime.runners.opaque import Call, OpaqueRunner
from vla_runtime.speculation.windows import Path, WindowPlanner

FIXED_COSTS = {1: 1e-3, MAX_ROWS: 3e-3}  # In seconds, by rows: for runs that must repeat, and for the interpreter.
TIMED_ROWS = (1, 4, 16)  # Where passes are not padded.

Steps = Generator[Stage, None, None]


class DenoisingRunner(OpaqueRunner):
    """Robots are begun together as for one call. A work item is then one pass, or all the plain steps that are left."""

    def __init__(self, policy: DenoisingPolicy, max_batch: int, clock: Callable[[], int]) -> None:
        super().__init__(cast(BatchPolicy, policy), min(max_batch, MAX_ROWS), clock)
        self.denoiser = policy.denoiser
        self._denoising = policy
        self._planner = WindowPlanner(self._measure_costs() if policy.tolerance else _fixed_costs())
        self._batch: Steps | None = None
        self._stage: Stage | None = None
        self._busy_ns = 0  # What the present batch has taken, without other runners' items in between.
        self._launched_at_ns = 0

    def plan_repeatably(self) -> None:
        self._planner = WindowPlanner(_fixed_costs())

    def propose(self, now_ns: int) -> WorkItem | None:
        return WorkItem(self, self.next_item_s) if self._waiting or self._batch is not None else None

    def launch(self, work: WorkItem) -> bool:
        self._launched_at_ns = self._clock()
        if self._batch is None and self._waiting:
            first = max(self._waiting, key=lambda call: call.weight)
            key = self._denoising.batch_key(first.request)
            alike = [call for call in self._waiting if self._denoising.batch_key(call.request) == key]
            self._batch = self._serve(self._take(alike))
        self._resume()
        return self._stage is Stage.IN_FLIGHT

    def finish(self) -> None:
        while self._stage is Stage.IN_FLIGHT:
            self._resume()
        self._busy_ns += self._clock() - self._launched_at_ns

    def _resume(self) -> None:
        self._stage = None if self._batch is None else next(self._batch, None)
        if self._stage is None:
            self._batch = None

    def _serve(self, calls: list[Call]) -> Steps:
        """If the batch fails, each robot is tried alone, so that only the cause fails."""
        self._busy_ns = self._launched_at_ns - self._clock()
        try:
            yield from self._denoise(calls)
        except Exception as error:
            if len(calls) == 1:
                calls[0].result = error
                return
        else:
            self._learn(len(calls), max(self._busy_ns + self._clock() - self._launched_at_ns, 1) / SECOND_NS)
            return
        for call in calls:
            yield from self._serve([call])

    def _denoise(self, calls: list[Call]) -> Steps:
        begun = self._denoising.begin([call.request for call in calls], [call.memory for call in calls])
        self.denoiser.set_kicks(begun.kicks)
        paths = []
        for robot, call in enumerate(calls):
            kicks = None if begun.kicks is None else begun.kicks[robot]
            depth = call.depth if self._denoising.tolerance else 0
            paths.append(Path(self.denoiser.schedule, begun.noise[robot], kicks, depth))
        going = dict(enumerate(paths))
        while going:
            yield from self._draft_and_verify(going)
            for robot, path in going.items():
                if calls[robot].is_cancelled:
                    path.give_up()
            if going := {robot: path for robot, path in going.items() if path.steps_left}:
                yield Stage.SLICE_DONE
        chunks = begun.finish(np.stack([path.point for path in paths]))
        for call, path, chunk in zip(calls, paths, chunks, strict=True):
            call.passes = path.passes
            call.result = chunk

    def _draft_and_verify(self, paths: dict[int, Path]) -> Steps:
        started = time.perf_counter()
        windows = self._planner.windows(list(paths.values()))
        if max(windows) == 1:
            yield from self._take_plain_steps(paths, min(path.steps_left for path in paths.values()))
            return
        if not all(path.can_draft for path in paths.values()):
            yield from self._take_plain_steps(paths, 1)
            return
        drafts = [path.draft(window) for path, window in zip(paths.values(), windows, strict=True)]
        robots = [robot for robot, window in zip(paths, windows, strict=True) for _ in range(window)]
        steps = [path.step + n for path, window in zip(paths.values(), windows, strict=True) for n in range(window)]
        launched = time.perf_counter()
        _, aims = yield from self.denoiser.run(np.concatenate(drafts), steps, robots)
        pass_s = time.perf_counter() - launched
        for path, draft, stop in zip(paths.values(), drafts, accumulate(windows), strict=True):
            kept = path.verify(draft, aims[stop - len(draft) : stop], self._denoising.tolerance)
            self._planner.learn(path, len(draft), kept)
        costs = self._planner.costs
        costs.observe_overhead(time.perf_counter() - started - pass_s, len(paths))
        if costs.is_due(len(steps)):
            costs.observe(PassSize(len(steps), sequences=0), pass_s)

    def _take_plain_steps(self, paths: dict[int, Path], count: int) -> Steps:
        points = np.stack([path.point for path in paths.values()])
        points, aims = yield from self.denoiser.run(points, [path.step for path in paths.values()], list(paths), count)
        for path, point, aim in zip(paths.values(), points, aims, strict=True):
            path.take_plain_steps(point, count, aim)

    def _measure_costs(self) -> CostModel:
        denoiser = self.denoiser
        if denoiser.padded_rows and denoiser.device.type == "cpu":
            return _fixed_costs(PADDED_ROWS)
        seconds = {}
        for rows in denoiser.padded_rows or TIMED_ROWS:
            points = np.zeros((rows, *denoiser.network.shape), np.float32)
            timings = []
            for _ in range(3):
                started = time.perf_counter()
                completed(denoiser.run(points, [0] * rows, [0] * rows))
                timings.append(time.perf_counter() - started)
            seconds[rows] = min(timings)
        return CostModel(seconds, denoiser.padded_rows)


def _fixed_costs(padded_rows: tuple[int, ...] = ()) -> CostModel:
    return CostModel(FIXED_COSTS, padded_rows, learns=False)
