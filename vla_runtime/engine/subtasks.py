"""Which subtask each robot acts on, when its next one is written, and when a chunk must wait for that.

A chunk acts only on a text that was written for its robot, episode and task, and not long ago. If there is none, it
waits for one from its own observation. Otherwise it goes ahead, and its encoded images give the next text when the
robots leave the engine time.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.call_job import CallJob
from vla_runtime.engine.scheduler import TEXT_TURN_S
from vla_runtime.errors import named
from vla_runtime.models.subtasks import CallWriter, Sight, SightedObservation, SubtaskWriter, TokenWriter
from vla_runtime.runners.base import WorkItem
from vla_runtime.runners.subtasks import CallSubtasks, SubtaskRunner, TokenSubtasks, Writing

OVERDUE_S = 10.0  # So long after the next subtask was due, in the robot's time, nothing acts on the old one.
PATIENCE_NS = SECOND_NS // 10  # If a chunk waits for its text, other robots' chunks keep that back for so long.


class SubtaskError(ValueError):
    """The policy wrote nothing that a robot may act on."""


@dataclass(frozen=True)
class Subtask:
    text: str
    task: str  # This and the next two are those of the request that it was written from.
    episode: int
    tick: int
    is_inherited: bool = False  # From the policy before a swap.


@dataclass(eq=False)
class RobotSubtasks:
    """One robot's."""

    current: Subtask | None = None
    draft: list[int] | None = None  # The last one's tokens, which outlast its episode, since they only save time.
    writing: Writing | None = None
    held: CallJob | None = None  # It waits for `writing`.
    is_stand_in: bool = False  # Its chunks are only timed and move nothing, so the task may replace a senseless text.


class Subtasks:
    def __init__(self, writer: SubtaskWriter, max_batch: int, clock: Callable[[], int]) -> None:
        self.writer = writer
        self.runner: SubtaskRunner
        if isinstance(writer, TokenWriter):
            self.runner = TokenSubtasks(writer, max_batch, clock)
        else:
            self.runner = CallSubtasks(cast(CallWriter, writer), clock)
        self._clock = clock
        self._writing: set[RobotSubtasks] = set()
        self._runs_out_ns: dict[RobotSubtasks, int] = {}  # When each robot's last chunk ends.
        self._served_at_ns = 0  # When the last item ended, or the first of the held chunks came.

    def assign(self, robot: RobotSubtasks, job: CallJob, depth: int | None) -> None:
        """Gives the job its subtask, or else holds it until `finish` returns it."""
        seen = job.request.observation
        job.request = replace(
            job.request,
            observation=SightedObservation(images=seen.images, state=seen.state, task=seen.task, sight=Sight()),
        )
        try:
            job.check()
        except Exception as error:  # The policy's check of the task may raise anything.
            job.subtask = error
            return
        if robot.writing is not None and not self._still_serves(robot.writing, job):
            self._cancel_writing(robot)
        age_s = self._age_s(robot.current, job)
        is_due = age_s is not None and self.writer.waits and age_s >= self.writer.every_s
        if robot.current is not None and age_s is not None and not is_due:
            job.subtask = robot.current.text
            return
        robot.current = None
        if not self._is_awaited():
            self._served_at_ns = self._clock()
        if robot.writing is None:
            self._write(robot, job, depth)
        assert robot.writing is not None
        robot.writing.is_awaited = True
        robot.held = job
        job.is_held = True

    def after_chunk(self, robot: RobotSubtasks, job: CallJob, depth: int | None) -> None:
        """The chunk is whole, so its images have been encoded. If the next text is due, it is written from them."""
        if not self.runner.is_bounded:
            now_ns = self._clock()
            moving = {other: end_ns for other, end_ns in self._runs_out_ns.items() if end_ns > now_ns}
            self._runs_out_ns = moving | {robot: job.runs_out_ns}
        if self.writer.waits or robot.writing is not None or robot.current is None:
            return
        age_s = self._age_s(robot.current, job)
        if robot.current.is_inherited or (age_s and age_s >= self.writer.every_s):
            self._write(robot, job, depth)

    def leave(self, robot: RobotSubtasks) -> None:
        self._cancel_writing(robot)
        self._runs_out_ns.pop(robot, None)

    def inherited(self, before: RobotSubtasks) -> RobotSubtasks:
        """After a swap a robot goes on with its subtask for one more text's time, so that the swap stops nobody."""
        if before.current is None:
            return RobotSubtasks()
        try:
            self.writer.check_subtask(before.current.text)
        except ValueError:
            return RobotSubtasks()
        return RobotSubtasks(replace(before.current, is_inherited=True))

    def propose(self, now_ns: int, chunk_s: float) -> WorkItem | None:
        """An item has no deadline, like any text's, unless a held chunk has seen no progress for too long."""
        if (work := self.runner.propose(now_ns)) is None:
            return None
        if deadlines := [robot.held.deadline_ns for robot in self._writing if robot.held is not None]:
            if now_ns - self._served_at_ns > PATIENCE_NS:
                work.deadline_ns = min(deadlines)
        elif not self.runner.is_bounded and work.seconds > self._slack_s(now_ns, chunk_s):
            return None
        return work

    def launch(self, work: WorkItem) -> bool:
        """There is always a budget, since a robot may ask at any moment."""
        return self.runner.launch(replace(work, budget_s=work.budget_s or TEXT_TURN_S))

    def finish(self) -> list[CallJob]:
        """Returns the held jobs that now have their subtask, or its failure."""
        self.runner.finish()
        self._served_at_ns = self._clock()
        released = []
        for robot in list(self._writing):
            assert robot.writing is not None
            if robot.writing.result is not None and (job := self._take_result(robot, robot.writing)) is not None:
                released.append(job)
        return released

    def _take_result(self, robot: RobotSubtasks, writing: Writing) -> CallJob | None:
        """After a failure the old subtask is not kept, since it may be over. The next chunk waits for a new one."""
        self._writing.remove(robot)
        robot.writing = None
        robot.current = None
        request = writing.request
        outcome: str | Exception
        if isinstance(writing.result, str):
            outcome = writing.result
            robot.current = Subtask(outcome, request.observation.task, request.episode, request.tick)
            robot.draft = writing.tokens
        elif robot.is_stand_in and type(writing.result) is ValueError:
            outcome = request.observation.task
        else:
            assert writing.result is not None
            cause = str(writing.result) if type(writing.result) is ValueError else named(writing.result)
            outcome = SubtaskError(f"the policy's subtask cannot be acted on: {cause}")
            if robot.held is None:
                logging.getLogger(__name__).warning("A robot's next chunk will wait, since %s.", outcome)
        job = robot.held
        robot.held = None
        if job is not None:
            job.is_held = False
            job.subtask = outcome
        return job

    def _write(self, robot: RobotSubtasks, job: CallJob, depth: int | None) -> None:
        robot.writing = Writing(request=job.request, is_awaited=False, depth=depth, draft=robot.draft or [])
        self._writing.add(robot)
        self.runner.add(robot.writing)

    def _cancel_writing(self, robot: RobotSubtasks) -> None:
        if robot.writing is not None:
            self.runner.cancel(robot.writing)
            self._writing.remove(robot)
            robot.writing = None

    def _still_serves(self, writing: Writing, job: CallJob) -> bool:
        """One that is awaited is never too old, or a slow engine would begin again each time that its robot asked."""
        request = writing.request
        age_s = _age_s(request.observation.task, request.episode, request.tick, job.request, job.spec.rate_hz)
        return age_s is not None and (writing.is_awaited or age_s <= OVERDUE_S)

    def _age_s(self, subtask: Subtask | None, job: CallJob) -> float | None:
        """None if the job may not act on it."""
        if subtask is None:
            return None
        age_s = _age_s(subtask.task, subtask.episode, subtask.tick, job.request, job.spec.rate_hz)
        return age_s if age_s is not None and age_s <= self.writer.every_s + OVERDUE_S else None

    def _is_awaited(self) -> bool:
        return any(robot.held is not None for robot in self._writing)

    def _slack_s(self, now_ns: int, chunk_s: float) -> float:
        """How long the engine may be away, if each robot that is moving must then get a chunk before any runs out."""
        ends_ns = [end_ns for end_ns in self._runs_out_ns.values() if end_ns > now_ns]
        return (min(ends_ns) - now_ns) / SECOND_NS - len(ends_ns) * chunk_s if ends_ns else float("inf")


def _age_s(task: str, episode: int, tick: int, request: ChunkRequest, rate_hz: int) -> float | None:
    """None if the request is for another task or episode."""
    if task != request.observation.task or episode != request.episode or tick > request.tick:
        return None
    return (request.tick - tick) / rate_hz
