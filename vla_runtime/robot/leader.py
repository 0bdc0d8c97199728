"""Reads a LeRobot teleoperator on a thread of its own, so that the control loop never waits for it."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from vla_runtime.common import extras
from vla_runtime.common.clock import SECOND_NS, Clock, WallClock, ticks_to_ns
from vla_runtime.contracts import Driver, Floats, RobotSpec
from vla_runtime.control.safety import STAYING
from vla_runtime.errors import DriverError, InputError, named

ENTRY_POINTS = "vla_runtime.teleoperators"
MEMBERS = ("action_features", "is_connected", "is_calibrated", "connect", "get_action", "disconnect")
ARM_PREFIX = "arm_"  # A LeRobot robot on wheels has this before the names that its leader gives.
FRESH_NS = SECOND_NS // 5  # A reading is used for this long, or for two ticks if that is longer.
READINGS_PER_TICK = 2  # With one, the two threads would drift past each other, and some ticks would repeat a pose.
CLOSING_S = 1.0


class LeaderFault(Exception):
    """It says why the teleoperator's pose is not known."""


@dataclass(frozen=True)
class Reading:
    began_ns: int  # A call that was slow may have measured the pose at its very start.
    pose: Floats | None  # [axes], in the robot's order. It is None if there is a fault.
    fault: str = ""


class Leader:
    def __init__(self, teleoperator: Any, robot: RobotSpec, clock: Clock) -> None:
        """Raises InputError unless the teleoperator can drive this robot. Nothing is connected yet."""
        self._teleoperator = teleoperator
        self._clock = clock
        self._columns = _match(list(teleoperator.action_features), robot)
        self._axes = len(robot.axes)
        self._every_s = 1 / (READINGS_PER_TICK * robot.rate_hz)
        self._fresh_ns = max(FRESH_NS, ticks_to_ns(2, robot.rate_hz))
        self._newest = Reading(clock.now_ns(), None, "The teleoperator has not been read yet.")

    def pose(self) -> Floats:
        """The newest, with 0 for a velocity that the teleoperator does not give. Raises LeaderFault."""
        reading = self._newest
        if reading.pose is None:
            raise LeaderFault(reading.fault)
        if self._clock.now_ns() - reading.began_ns > self._fresh_ns:
            raise LeaderFault(f"The teleoperator has not answered within {self._fresh_ns / SECOND_NS:g} s.")
        return reading.pose

    def read(self) -> None:
        began_ns = self._clock.now_ns()
        try:
            self._newest = Reading(began_ns, self._as_pose(self._teleoperator.get_action()))
        except LeaderFault as fault:
            self._newest = Reading(began_ns, None, str(fault))
        except Exception as error:  # A teleoperator may raise anything.
            self._newest = Reading(began_ns, None, f"The teleoperator cannot be read ({named(error)}).")

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Raises unless the teleoperator is calibrated and gives a first pose. One that came connected stays so."""
        closed = threading.Event()
        thread = threading.Thread(target=self._keep_reading, args=(closed,), name="vla-leader", daemon=True)
        with contextlib.ExitStack() as stack:
            with _blaming_teleoperator("connect"):
                if not self._teleoperator.is_connected:
                    stack.callback(self._disconnect)
                    self._teleoperator.connect(calibrate=False)  # Calibrating would wait for the keyboard.
                if not self._teleoperator.is_calibrated:
                    raise InputError(
                        "The teleoperator's motors do not hold the calibration of its id. Run lerobot-calibrate for it."
                    )
            self.read()
            if self._newest.pose is None:
                raise DriverError(self._newest.fault)
            thread.start()
            stack.callback(thread.join, CLOSING_S)
            stack.callback(closed.set)
            yield

    def _keep_reading(self, closed: threading.Event) -> None:
        while not closed.wait(self._every_s):
            self.read()

    def _disconnect(self) -> None:
        """A teleoperator that fails or hangs here must not spoil the end of the robot's run."""

        def disconnect() -> None:
            try:
                if self._teleoperator.is_connected:
                    self._teleoperator.disconnect()
            except Exception as error:
                logging.getLogger(__name__).warning("The teleoperator could not disconnect (%s).", named(error))

        thread = threading.Thread(target=disconnect, name="vla-leader-closing", daemon=True)
        thread.start()
        thread.join(CLOSING_S)

    def _as_pose(self, action: Mapping[str, Any]) -> Floats:
        pose = np.zeros(self._axes)
        for name, column in self._columns.items():
            if name not in action:
                raise LeaderFault(f"The teleoperator gives no {name}, but {', '.join(map(str, action)) or 'nothing'}.")
            pose[column] = float(action[name])
            if not math.isfinite(pose[column]):
                raise LeaderFault(f"The teleoperator gives {pose[column]} for {name}.")
        return pose


def make_leader(teleop: Any, options: dict[str, Any], driver: Driver, robot: RobotSpec) -> Leader:
    """`teleop` is the name of a LeRobot type, or the teleoperator itself."""
    if isinstance(teleop, str):
        extras.require("lerobot")
    elif missing := [member for member in MEMBERS if member not in dir(teleop)]:
        raise InputError(f"A {type(teleop).__name__} is not a LeRobot teleoperator. It lacks {', '.join(missing)}.")
    with _blaming_teleoperator("be made"):
        make_teleoperator = entry_points(group=ENTRY_POINTS)["lerobot"].load()
        return Leader(make_teleoperator(teleop, options, driver), robot, WallClock())


def _match(names: list[str], robot: RobotSpec) -> dict[str, int]:
    """The robot's axis for each of the teleoperator's names. Only velocities and deltas may be left without one."""
    axes = [axis.name for axis in robot.axes]
    needed = {axis.name for axis in robot.axes if axis.kind in STAYING}
    matched = {name: name if name in axes else ARM_PREFIX + name for name in names}
    if not names or not needed <= set(matched.values()) <= set(axes):
        raise InputError(
            f"The teleoperator does not fit this robot. It gives {', '.join(names) or 'nothing'}, "
            f"and the robot takes {', '.join(axes)}."
        )
    return {name: axes.index(axis) for name, axis in matched.items()}


@contextlib.contextmanager
def _blaming_teleoperator(doing: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise DriverError(f"The teleoperator could not {doing} ({named(error)}).") from error
