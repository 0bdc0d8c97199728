"""A policy on an engine, for a loop of the user's own."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from vla_runtime.common.clock import MILLISECOND_NS, WallClock
from vla_runtime.common.events import EventLog
from vla_runtime.common.resizing import Resizing
from vla_runtime.common.tasks import TaskSource
from vla_runtime.contracts import Floats, Image, Observation, RobotSpec
from vla_runtime.control.controller import Pacing
from vla_runtime.control.delay import check_delay, measure_delay
from vla_runtime.control.execution import check_execution
from vla_runtime.control.goals import PLANNER_TIMEOUT_S, TASK_S, GoalOptions, check_goal
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.control.safety import OVERSHOOT
from vla_runtime.errors import InputError
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.protocol.frames import Frames
from vla_runtime.robot.instructions import ask_about
from vla_runtime.robot.limits import check_reading, with_limits
from vla_runtime.robot.pauses import Pause
from vla_runtime.robot.pilot import AT_ROBOT, CONFIRM_AFTER_S, Pilot
from vla_runtime.robot.remote import RemoteControl
from vla_runtime.robot.sensors import Observe


class PolicyClient:
    """Making one connects, and compares the robot with the policy. If the engine goes, it holds and reconnects.

    `ticks` and `act` are for one thread. The other methods may be called from any.
    """

    def __init__(
        self,
        server: str,
        robot: RobotSpec,
        task: str | None = None,
        *,
        policy: str | None = None,
        keys: str | Path | None = None,
        insecure: bool = False,
        frames: Frames = "auto",
        execution: Literal["async", "sync"] = "async",
        rename_cameras: Mapping[str, str] | None = None,
        resize_cameras: Resizing | None = None,
        confirm_after_s: float = CONFIRM_AFTER_S,
        on_notice: Callable[[str], object] | None = None,
        name: str | None = None,
        wait: bool = False,
        start_paused: bool = False,
        event_log: str | Path | None = None,
        goal: str | None = None,
        planner: str | None = None,
        tasks: TaskSource | None = None,
        task_s: float = TASK_S,
        planner_timeout_s: float = PLANNER_TIMEOUT_S,
    ) -> None:
        """With a `name`, the engine's operator may pause, resume and retask the robot.

        With a `goal` in place of the task, the served model `planner` chooses a task, among `tasks`, every `task_s`.
        """
        first_text = task_or_goal(task, goal)
        self._goal_options = GoalOptions.given(planner, tasks, task_s, planner_timeout_s)
        check_execution(execution)
        if not confirm_after_s > 0:
            raise InputError(f"confirm_after_s must be above 0, not {confirm_after_s}.")
        self._names = _camera_names(robot, rename_cameras or {})
        robot = replace(with_limits(robot), cameras={self._names[name]: shape for name, shape in robot.cameras.items()})
        with ExitStack() as stack:
            self._events = stack.enter_context(self._open_events(event_log, name))
            link = RemoteLink(
                server,
                robot,
                first_text,
                policy=policy,
                keys=keys,
                insecure=insecure,
                frames=frames,
                resize_cameras=resize_cameras,
                reconnect_s=math.inf,
                policy_may_change=True,
                name=name,
                wait=wait,
                events=self._events,
                has_task=goal is None,
            )
            stack.callback(self._events.write, "ended")
            self._link = stack.enter_context(link)
            if planner is not None:
                link.task_planner.check(planner)
            self._first_pursuit = None if goal is None else self._pursuit_of(goal)
            link.check_known(self._goal_options.tasks)
            self._closing = stack.pop_all()
        if task is not None:
            self._events.write("task", task=task, by=AT_ROBOT)
        self._remote = RemoteControl(link, task or "", self._events, self._pursuit_of)
        link.answer_to(self._remote.report, self._remote.take)
        self._starts_paused = start_paused
        if self._link.unchecked:
            logging.getLogger(__name__).warning(
                "The checkpoint does not say its %s. Make sure that this robot's are those of the training data.",
                ", or its ".join(self._link.unchecked),
            )
        self._robot = replace(robot, cameras=self._link.cameras)
        self._task = task or link.example_task  # The first chunks are timed with it.
        self._pacing = Pacing(execution=execution)
        self._pausing = False
        self._pilot_options = confirm_after_s, on_notice
        self._pilot: Pilot | None = None
        self._early_orders: list[Callable[[Pilot], None]] = []  # Tasks and goals from before the first `act`.

    def ticks(self) -> Iterator[int]:
        """Yields when each tick is due, so that what is observed next is fresh."""
        for number in count():
            if self._pilot is not None:
                self._pilot.wait()
            yield number

    def act(self, state: ArrayLike, images: Mapping[str, Image] | None = None) -> Floats:
        """This tick's command, within the limits: a verified action, or a hold. Send it, whichever it is.

        While paused, the hold follows an arm that is moved by hand, to within two steps or so once it rests.
        The first call times three chunks, and holds. Later ones never wait for the engine, only for their tick.
        """
        observe = self._renaming(lambda: Observation(state=np.asarray(state, np.float32), images=images or {}))
        if self._pilot is None:  # by the end of that, the observation is too old to plan from
            return self._start(observe).gate.last.copy()
        command = self._pilot.command(observe)
        assert command is not None  # The user's own loop is always given one.
        return command

    def pause(self) -> None:
        self._pausing = True
        if self._pilot is not None:
            self._pilot.pause()

    def resume(self) -> None:
        """After `pause`, or after a gap that needs confirming."""
        self._pausing = False
        self._starts_paused = False
        if self._pilot is not None:
            self._pilot.resume()

    def set_task(self, task: str) -> None:
        """Waits up to 0.2 s for the engine. If the policy refuses the task, it raises, and the old one stands."""
        verdict = ask_about(self._link, task)
        self._order(lambda pilot: pilot.follow(task, verdict))

    def set_goal(self, goal: str) -> None:
        """The robot holds until the planner has chosen the first task. A later `set_task` ends the goal."""
        pursuit = self._pursuit_of(goal)
        self._order(lambda pilot: pilot.pursue(pursuit))

    def status(self) -> dict[str, Any]:
        """Empty before the first `act`."""
        if self._pilot is None:
            return {}
        status = self._pilot.status()
        status["latency_ms"] |= {stage: ns / MILLISECOND_NS for stage, ns in self._link.stages_ns.items()}
        return status | {"policy": self._link.policy, "sent_bytes": self._link.sent_bytes}

    def close(self) -> None:
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _order(self, order: Callable[[Pilot], None]) -> None:
        if self._pilot is None:
            self._early_orders.append(order)
        else:
            order(self._pilot)

    def _pursuit_of(self, goal: str) -> Pursuit:
        check_goal(goal)
        options = replace(self._goal_options, planner=self._link.task_planner.check(self._goal_options.planner))
        return Pursuit(goal, options, self._link.task_planner, WallClock(), self._link.spec.rate_hz)

    def _open_events(self, file: str | Path | None, name: str | None) -> EventLog:
        return EventLog(file)

    def _renaming(self, observe: Observe) -> Observe:
        def renamed() -> Observation:
            seen = observe()
            images = {
                new: seen.images[old]
                for old, new in self._names.items()
                if old in seen.images and new in self._robot.cameras
            }
            self._link.show(images)
            return Observation(images=images, state=seen.state, task=self._task)

        return renamed

    def _start(self, observe: Observe, driver: RobotSpec | None = None) -> Pilot:
        def checked() -> Observation:
            # The user's loop is sent its first reading back unconfirmed, so that is held to a narrower margin.
            check_reading(self._robot, seen := observe(), margin=OVERSHOOT if driver is None else 1.0)
            return seen

        first_ns, whole_ns = measure_delay(self._link, checked)
        self._link.expect(whole_ns)
        if self._pacing.execution == "async":
            check_delay(self._link, first_ns)
        pacing = replace(self._pacing, expected_delay_ns=first_ns if self._pacing.execution == "async" else whole_ns)
        first = checked()
        pilot = Pilot(self._robot, self._link, WallClock(), pacing, first, *self._pilot_options, driver, self._events)
        if self._first_pursuit is not None:
            pilot.instructions.set_goal(self._first_pursuit, AT_ROBOT)
        self._pilot = pilot
        pilot.note_gap(self._link.longest_outage_s)
        for order in self._early_orders:
            order(pilot)
        if self._starts_paused:
            pilot.pause_now(Pause.START)
        if self._pausing:
            pilot.pause()
        self._remote.attach(pilot)
        return pilot


def task_or_goal(task: str | None, goal: str | None) -> str:
    if goal is None:
        if task is None:
            raise InputError("The robot needs a task. Give --task or --goal, or one of them in the --config file.")
        return task
    if task is not None:
        raise InputError("Give a task or a goal, and not both: a goal's tasks are the planner's to choose.")
    check_goal(goal)
    return goal


def _camera_names(robot: RobotSpec, renamed: Mapping[str, str]) -> dict[str, str]:
    if unknown := [name for name in renamed if name not in robot.cameras]:
        raise InputError(
            f"The robot has no camera {unknown[0]!r} to rename. It has: {', '.join(robot.cameras) or 'none'}."
        )
    names = {name: renamed.get(name, name) for name in robot.cameras}
    if len(set(names.values())) < len(names):
        raise InputError(f"Two cameras would have the same name: {names}.")
    return names
