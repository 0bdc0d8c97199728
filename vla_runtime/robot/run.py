"""A whole run on hardware: handshake, connect, drive, hold, and let go only when told."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_runtime.common.collector import frozen_heap
from vla_runtime.contracts import Driver, Floats, RobotSpec
from vla_runtime.control.safety import Limits
from vla_runtime.errors import InputError
from vla_runtime.recording.recorder import Recorder
from vla_runtime.robot.client import PolicyClient
from vla_runtime.robot.config import RobotConfig, make_config
from vla_runtime.robot.console import Console, confirm
from vla_runtime.robot.drivers import blaming_driver, make_driver
from vla_runtime.robot.limits import configured, unlimited, with_limits
from vla_runtime.robot.pilot import Observe, Pilot
from vla_runtime.robot.watchdog import Watchdog

HOMING_EASE = 0.25  # of the step limits
FAR = 1e9  # in place of a limit that a dry run lacks


class DriverClient(PolicyClient):
    """Reads the driver only on the ticks that need an observation."""

    def record_with(self, recorder: Recorder, robot_type: str) -> Recorder:
        """It gets the cameras that the policy reads, under the policy's names."""
        self._pacing = replace(self._pacing, recording=recorder.wanted)
        return recorder.start(self._robot, robot_type, may_wait=False, hardware=True)

    def start(self, driver: Driver) -> tuple[Pilot, Observe]:
        observe = self._renaming(driver.observe)
        return self._start(blaming_driver("be read")(observe)), observe


def run_robot(*, config: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """The options are those of `vla robot`, and win over the file `config`. `robot` may be the driver itself.

    Runs until the operator quits, `duration_s` is over, or KeyboardInterrupt, and returns the last status.
    """
    settings = make_config(config, options)
    if settings.task is None:
        raise InputError("The robot needs a task. Give --task, or task in the --config file.")
    recorder = Recorder(settings.record, settings.rerun)
    driver, console = make_driver(settings.robot, settings.options, settings.rate_hz), Console()
    spec = with_limits(_limited(configured(driver.spec, settings.limits), settings.dry_run))
    shared = ("policy", "keys", "insecure", "frames", "execution", "rename_cameras", "confirm_after_s")
    chosen = {name: getattr(settings, name) for name in shared}
    send = (lambda _: None) if settings.dry_run else driver.send_action
    with (
        DriverClient(settings.server, spec, settings.task, on_notice=console.notices.append, **chosen) as client,
        client.record_with(recorder, settings.robot if isinstance(settings.robot, str) else type(driver).__name__),
        Watchdog(send, Limits(spec).hold, spec.rate_hz) as motors,
        _connected(driver, motors, settings.release, client),
    ):
        pilot, observe = client.start(driver)
        start, ended = pilot.controller.last_command, "quit"
        try:
            with frozen_heap(), console.attending(pilot, client.status):
                try:
                    _drive(pilot, observe, motors, console, recorder, settings)
                    if settings.home and pilot.trouble is None:
                        _go_home(start, pilot, motors, console, spec)
                finally:
                    motors.hold()
        except KeyboardInterrupt:
            ended = "interrupted"
        return client.status() | {"ended": ended, "dry_run": settings.dry_run}


def _limited(spec: RobotSpec, dry_run: bool) -> RobotSpec:
    if dry_run and (problem := unlimited(spec)) is not None:
        logging.getLogger(__name__).warning("%s", problem)
        return replace(spec, axes=tuple(replace(a, low=max(a.low, -FAR), high=min(a.high, FAR)) for a in spec.axes))
    return spec


@contextlib.contextmanager
def _connected(driver: Driver, motors: Watchdog, release: bool, client: PolicyClient) -> Iterator[None]:
    """While the question is open, the watchdog keeps sending the hold."""
    with blaming_driver("connect"):
        driver.connect()
    try:
        yield
    finally:
        motors.hold()
        client.close()  # its place is free for another robot
        release = release or confirm("The robot is holding. Release its motors? An arm will drop.")
        motors.send(None)
        with blaming_driver("disconnect"):
            driver.disconnect(release)


def _drive(
    pilot: Pilot, observe: Observe, motors: Watchdog, console: Console, recorder: Recorder, settings: RobotConfig
) -> None:
    until = time.monotonic() + (settings.duration_s or math.inf)
    while not console.quitting and time.monotonic() < until:
        error = motors.send(command := pilot.command(observe))
        if command is not None:
            pilot.sent(error)
        if pilot.frame is not None and command is not None and error is None:
            recorder.add(pilot.frame)
        else:
            recorder.end_episode()


def _go_home(start: Floats, pilot: Pilot, motors: Watchdog, console: Console, spec: RobotSpec) -> None:
    """Straight back to where the run began, slowly, unless a key stops it. Grippers keep what they hold."""
    limits, console.quitting = pilot.controller.limits, False
    command = limits.hold(pilot.controller.last_command)
    goal = np.where([axis.kind == "position" for axis in spec.axes], start, command)
    while not np.array_equal(following := limits.command(goal, command, HOMING_EASE), command):
        if console.quitting or pilot.has_orders or motors.send(command := following) is not None:
            return
        time.sleep(1 / spec.rate_hz)
