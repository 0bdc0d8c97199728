"""A whole run on hardware: handshake, connect, drive, hold, and let go only when told."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vla_runtime.common.clock import WallClock
from vla_runtime.common.collector import frozen_heap
from vla_runtime.common.events import EventLog
from vla_runtime.contracts import Driver, RobotSpec
from vla_runtime.recording.recorder import Recorder
from vla_runtime.robot.client import PolicyClient, task_or_goal
from vla_runtime.robot.config import RobotConfig, make_config
from vla_runtime.robot.console import Console, confirm, has_keyboard
from vla_runtime.robot.drivers import AlwaysOn, blaming_driver, make_driver
from vla_runtime.robot.episodes import Episodes
from vla_runtime.robot.hangs import WatchedDriver, exiting_if_stuck
from vla_runtime.robot.leader import make_leader
from vla_runtime.robot.limits import configured, unlimited, untracked, with_limits
from vla_runtime.robot.pilot import Pilot
from vla_runtime.robot.sensors import Observe
from vla_runtime.robot.watchdog import Watchdog

FAR = 1e9  # in place of a limit that a dry run lacks


class DriverClient(PolicyClient):
    """Reads the driver only on the ticks that need an observation."""

    def record_with(self, recorder: Recorder, robot_type: str, interventions: bool) -> Recorder:
        """It gets the cameras that the policy reads, under the policy's names."""
        self._pacing = replace(self._pacing, recording=recorder.wanted)
        return recorder.start(self._robot, robot_type, may_wait=False, hardware=True, interventions=interventions)

    def _open_events(self, file: str | Path | None, name: str | None) -> EventLog:
        return EventLog.chosen_or_default(file, "robot" if name is None else f"robot-{name}")

    def start(self, driver: Driver) -> tuple[Pilot, Observe]:
        observe = self._renaming(driver.observe)
        return self._start(blaming_driver("be read")(observe), driver.spec), observe


def run_robot(*, config: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """The options are those of `vla robot`, and win over the file `config`. `robot` and `teleop` may be objects.

    Runs until the operator quits, `duration_s` is over, the goal of a robot with no name has ended, or
    KeyboardInterrupt, and returns the last status. Its `failure` says why the run failed, if it did.
    """
    return run(make_config(config, options), may_exit=False)


def run(settings: RobotConfig, may_exit: bool) -> dict[str, Any]:
    """With `may_exit`, the process is ours to end if the driver hangs."""
    task_or_goal(settings.task, settings.goal)
    recorder = Recorder(settings.record, settings.rerun, settings.append)
    driver = make_driver(settings.robot, settings.options, settings.rate_hz, settings.task)
    robot_type = settings.robot if isinstance(settings.robot, str) else type(driver).__name__
    watched = WatchedDriver(driver)
    console = Console(watched.alarm)
    spec = configured(driver.spec, settings.limits)
    spec = with_limits(_for_dry_run(spec) if settings.dry_run else spec)
    leader = None if settings.teleop is None else make_leader(settings.teleop, settings.teleop_options, driver, spec)
    shared = (
        "policy",
        "keys",
        "insecure",
        "frames",
        "execution",
        "rename_cameras",
        "resize_cameras",
        "confirm_after_s",
        "name",
        "wait",
        "start_paused",
        "event_log",
        "goal",
        "planner",
        "tasks",
        "task_s",
        "planner_timeout_s",
    )
    chosen = {name: getattr(settings, name) for name in shared}
    send = (lambda _: None) if settings.dry_run else watched.send_action
    until = math.inf

    def is_over() -> bool:
        return console.quitting or time.monotonic() >= until

    with (
        exiting_if_stuck(watched, is_over, console.restore_terminal) if may_exit else contextlib.nullcontext(),
        DriverClient(settings.server, spec, settings.task, on_notice=console.notices.append, **chosen) as client,
        contextlib.nullcontext() if leader is None else leader.connected(),
        client.record_with(recorder, robot_type, interventions=leader is not None),
        Watchdog(send, WallClock(), spec.rate_hz) as motors,
        _connected(watched, motors, settings.release, client),
    ):
        pilot, observe = client.start(watched)
        motors.gate = pilot.gate
        pilot.leader = leader
        if isinstance(driver, AlwaysOn):
            pilot.instructions.on_planned = driver.stage
        episodes = Episodes(recorder, WallClock(), console.notices.append, pilot.events, is_attended=has_keyboard())
        until = time.monotonic() + (settings.duration_s or math.inf)
        ended = "quit"
        try:
            with frozen_heap(), console.attending(pilot, episodes, client.status):
                try:
                    while not is_over() and not _goal_ends_run(pilot, settings):
                        was_taken = drive(pilot, observe, motors)
                        episodes.note_tick(pilot.frame, is_recorded=was_taken and pilot.paused is None)
                    episodes.finish()
                    failure = pilot.failure(was_attended=console.quitting)
                    if settings.home and pilot.may_go_home:
                        failure = _go_home(pilot, observe, motors, console) or failure
                finally:
                    watched.bounded(motors.hold)
                    episodes.finish()  # A mark that came just before an interrupt still counts.
        except KeyboardInterrupt:
            ended = "interrupted"
            failure = watched.long_hang or watched.alarm() or pilot.failure(was_attended=True)
        return client.status() | {"ended": ended, "dry_run": settings.dry_run, "failure": failure}


def drive(pilot: Pilot, observe: Observe, motors: Watchdog) -> bool:
    """One tick. It says whether the motors took a command."""
    command = pilot.command(observe)
    error = motors.send(command)
    if command is not None:
        pilot.sent(error)
    return command is not None and error is None


def _goal_ends_run(pilot: Pilot, settings: RobotConfig) -> bool:
    """A robot with a name stays for its operator's next order."""
    pursuit = pilot.instructions.pursuit
    return settings.name is None and pursuit is not None and pursuit.is_over


def _for_dry_run(spec: RobotSpec) -> RobotSpec:
    if (problem := unlimited(spec)) is not None:
        logging.getLogger(__name__).warning("%s", problem)
        spec = replace(spec, axes=tuple(replace(a, low=max(a.low, -FAR), high=min(a.high, FAR)) for a in spec.axes))
    return untracked(spec)


@contextlib.contextmanager
def _connected(driver: WatchedDriver, motors: Watchdog, release: bool, client: PolicyClient) -> Iterator[None]:
    """While the question is open, the watchdog keeps sending the hold."""
    with blaming_driver("connect"):
        driver.connect()
    try:
        yield
    finally:
        client.close()  # its place is free for another robot
        if not release and driver.hang is None:
            release = confirm("The robot is holding. Release its motors? An arm will drop.")
        motors.stop()
        with blaming_driver("disconnect"):
            driver.bounded(lambda: driver.disconnect(release))


def _go_home(pilot: Pilot, observe: Observe, motors: Watchdog, console: Console) -> str | None:
    """Gives the fault that stopped it, if one did."""
    console.quitting = False
    pilot.go_home()
    while pilot.is_homing and not console.quitting:
        drive(pilot, observe, motors)
    return pilot.robot_fault and f"Homing stopped, and the robot held. {pilot.robot_fault}"
