"""Plays episodes whose tasks a planner chooses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from vla_runtime.common.clock import MILLISECOND_NS, Clock
from vla_runtime.contracts import Floats, Observation, Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.control.goals import Decision, GoalOptions, TaskPlannerLink
from vla_runtime.control.link import Link
from vla_runtime.control.loop import ControlLoop
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.control.trace import Frame
from vla_runtime.errors import InputError
from vla_runtime.rollout.episodes import Episode, Step, await_engine

LOOK_EVERY_NS = 5 * MILLISECOND_NS
# Each change of task starts the policy afresh, under the next episode id. This many are set aside for each seed.
IDS_PER_SEED = 128
PLANNER_FAILED = "planner_failed"


@dataclass(frozen=True, kw_only=True)
class Goal:
    text: str
    options: GoalOptions


class Instructed:
    """The simulator as the policy sees it: with the planner's task, and never with the one that it is judged by."""

    def __init__(self, simulator: Simulator) -> None:
        self.spec = simulator.spec
        self.task = ""  # It stays through a hold, as the label of the recorded frames.
        self._simulator = simulator

    def observe(self) -> Observation:
        return replace(self._simulator.observe(), task=self.task)

    def send_action(self, action: Floats) -> None:
        self._simulator.send_action(action)


class GoalEpisode:
    """If `is_staged`, the simulator sets the scene for each task and says when it is done.

    Otherwise a task is done when its time is up, as on a robot, and the simulator judges the whole episode.
    """

    def __init__(self, simulator: Simulator, pursuit: Pursuit, is_staged: bool) -> None:
        self.steps: list[Step] = []
        self.taskless_ticks: list[int] = []
        self.robot = Instructed(simulator)
        self._simulator = simulator
        self._pursuit = pursuit
        self._is_staged = is_staged
        self._is_unstageable = False
        self._unrecorded: list[Decision] = []

    def await_first_task(self, link: Link, clock: Clock) -> None:
        """The episode begins only then, as it begins only once the engine is there."""
        while True:
            self._ask_if_due()
            if self._decide(tick=0):
                return
            link.poll()  # It raises if the engine has died.
            clock.sleep_until(clock.now_ns() + LOOK_EVERY_NS)

    def run(self, loop: ControlLoop, record: Callable[[Frame], None]) -> str:
        """Gives the outcome. The tick on which the planner ends an episode is played, as a hold."""
        pursuit = self._pursuit
        while True:
            before = pursuit.task
            self._decide(len(loop.trace.ticks))
            if pursuit.task != before:
                loop.controller.start_afresh()
            if pursuit.task is None:
                self.taskless_ticks.append(len(loop.trace.ticks))
            frame = loop.tick(may_ask=pursuit.task is not None and not self._is_unstageable)
            if frame is not None:
                record(replace(frame, goal=pursuit.goal, decisions=tuple(self._unrecorded)))
            self._unrecorded.clear()
            if self._is_staged and pursuit.task is not None and self._judged() == "success":
                pursuit.finish_task()
                loop.controller.start_afresh()
            elif not self._is_staged and loop.trace.ticks[-1].request_id is not None:
                pursuit.note_action()
            if (outcome := self._outcome()) is not None:
                return outcome
            self._ask_if_due()

    def _ask_if_due(self) -> None:
        self._pursuit.ask_if_due(lambda: self._simulator.observe().images)

    def _decide(self, tick: int) -> bool:
        if (decision := self._pursuit.decide()) is None:
            return False
        is_staged = False
        if decision.task is not None:
            self.robot.task = decision.task
            is_staged = self._is_staged and self._stage(decision.task)
        self.steps.append(Step(tick, decision, is_staged))
        self._unrecorded.append(decision)
        return True

    def _stage(self, task: str) -> bool:
        try:
            self._simulator.stage(task)  # type: ignore[attr-defined]
        except InputError:
            self._is_unstageable = True
        return not self._is_unstageable

    def _judged(self) -> str | None:
        return "unknown_task" if self._is_unstageable else self._simulator.outcome()

    def _outcome(self) -> str | None:
        state = self._pursuit.state
        if state == "failed":
            return PLANNER_FAILED
        if state == "impossible":
            return "impossible"
        if state == "met" and not self._pursuit.done:
            return "no_task"
        if self._is_staged and state != "working":
            return "success" if state == "met" else None
        return self._judged()  # A planner's word that the goal is met is no success, so the robot holds until this.


def pursue(
    simulator: Simulator,
    link: Link,
    planner: TaskPlannerLink,
    clock: Clock,
    pacing: Pacing,
    seeds: Iterable[int],
    goal: Goal,
    task: str | None = None,
    record: Callable[[Frame], None] = lambda _: None,
) -> Iterator[Episode]:
    """With `task`, that sets the scene and is what the simulator judges. Neither planner nor policy is shown it."""
    next_request_id = 0
    for seed in seeds:
        await_engine(link, clock)
        simulator.reset(seed, task)
        pursuit = Pursuit(goal.text, goal.options, planner, clock, simulator.spec.rate_hz)
        is_staged = task is None and callable(getattr(simulator, "stage", None))
        episode = GoalEpisode(simulator, pursuit, is_staged)
        episode.await_first_task(link, clock)
        first_task = episode.robot.task
        loop = ControlLoop(episode.robot, link, clock, pacing, seed * IDS_PER_SEED % 2**63, next_request_id)
        try:
            outcome = episode.run(loop, record)
        finally:
            loop.stop()
        next_request_id += len(loop.trace.requests)
        rewards = tuple(getattr(simulator, "rewards", ()))
        yield Episode(
            seed, first_task, outcome, loop.trace, rewards, tuple(episode.steps), tuple(episode.taskless_ticks)
        )
