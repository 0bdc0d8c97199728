"""Any LeRobot robot, plug-ins included, through LeRobot's own classes."""

import logging
import math
from typing import Any

import numpy as np

from vla_envs.hardware.calibration import load_calibration
from vla_envs.hardware.devices import decoded, parts, registered_types
from vla_runtime.common.overrides import overridden
from vla_runtime.contracts import Axis, Floats, Observation, RobotSpec
from vla_runtime.errors import InputError

TORQUE_OPTION = "disable_torque_on_disconnect"
SPANS = {"range_m100_100": (-100.0, 100.0), "range_0_100": (0.0, 100.0)}  # by LeRobot's normalisation


def make_driver(robot: Any, options: dict[str, Any], rate_hz: int = 30) -> "LeRobotDriver":
    """From a type's name and the fields of its configuration, or from a robot that is already made."""
    return LeRobotDriver(_make_robot(robot, options) if isinstance(robot, str) else robot, rate_hz)


class LeRobotDriver:
    def __init__(self, robot: Any, rate_hz: int) -> None:
        self._robot, self._bus_lost = robot, False
        if not self._cut_torque(False):  # at once: LeRobot also disconnects a robot that is garbage
            logging.getLogger(__name__).warning(
                "This robot may go limp when the run ends, whatever you answer then. Support it before you quit."
            )
        features, ranges = robot.observation_features, _ranges(robot)
        self.spec = RobotSpec(
            rate_hz=rate_hz,
            axes=tuple(_axis(name, *ranges.get(name, (-math.inf, math.inf))) for name in robot.action_features),
            state_names=tuple(name for name, kind in features.items() if not isinstance(kind, tuple)),
            cameras={
                name: (kind[0], kind[1])
                for name, kind in features.items()
                if isinstance(kind, tuple) and kind[2:] == (3,)
            },
        )

    @property
    def robot(self) -> Any:
        """LeRobot's own object."""
        return self._robot

    def connect(self) -> None:
        if not self._robot.is_connected:
            self._robot.connect(calibrate=False)  # calibrating would wait for a keyboard, with the torque off
        if not self._robot.is_calibrated:
            self.disconnect(release=False)
            raise InputError("The motors do not hold the calibration of this robot's id. Run lerobot-calibrate for it.")

    def observe(self) -> Observation:
        try:
            seen, self._bus_lost = self._robot.get_observation(), False
        except ConnectionError:
            self._bus_lost = True
            raise
        state = np.array([seen[name] for name in self.spec.state_names], np.float32)
        return Observation(images={name: seen[name] for name in self.spec.cameras}, state=state)

    def send_action(self, action: Floats) -> None:
        """Writes to a motor bus get no answer, so only a read shows that its power is off and the arm has fallen."""
        has_wheels = any(axis.kind == "velocity" for axis in self.spec.axes)
        if self._bus_lost and (not has_wheels or hasattr(self._robot, "stop_base")):
            if has_wheels:
                self._robot.stop_base()
            raise ConnectionError("the motor bus does not answer")
        self._robot.send_action({axis.name: value for axis, value in zip(self.spec.axes, action.tolist(), strict=True)})

    def disconnect(self, release: bool) -> None:
        if self._cut_torque(release) or release:
            self._robot.disconnect()
        else:  # it has no way to disconnect and keep holding, so it stays connected until the process ends
            self._robot.disconnect = lambda: None

    def _cut_torque(self, on_disconnect: bool) -> bool:
        """Says whether the robot has that choice."""
        configs = [
            part.config for _, part in parts(self._robot) if hasattr(getattr(part, "config", None), TORQUE_OPTION)
        ]
        for config in configs:
            setattr(config, TORQUE_OPTION, on_disconnect)
        return bool(configs)


def _make_robot(name: str, options: dict[str, Any]) -> Any:
    import lerobot.cameras
    import lerobot.robots

    known = registered_types(lerobot.robots.RobotConfig, lerobot.robots, lerobot.cameras)
    if name not in known:
        raise InputError(f"Unknown robot {name!r}. Choose {', '.join(sorted(known))}, or module:factory.")
    config = decoded(known[name], name, options, "options")
    with overridden(lerobot.robots.Robot, "_load_calibration", load_calibration):
        return lerobot.robots.make_robot_from_config(config)


def _ranges(robot: Any) -> dict[str, tuple[float, float]]:
    """What the calibration allows, and LeRobot's own `joint_limits`."""
    ranges = {}
    for prefix, part in parts(robot):
        bus = getattr(part, "bus", None)
        for motor, span in (bus.calibration if hasattr(bus, "resolution") else {}).items():  # type: ignore[union-attr]
            if (own := bus.motors.get(motor)) is not None:  # type: ignore[union-attr]
                half = (span.range_max - span.range_min) * 180 / (bus.resolution(own.model) - 1)  # type: ignore[union-attr]
                ranges[f"{prefix}{motor}.pos"] = SPANS.get(own.norm_mode.value, (-half, half))
        for motor, (low, high) in (getattr(getattr(part, "config", None), "joint_limits", None) or {}).items():
            known = ranges.get(name := f"{prefix}{motor}.pos", (low, high))
            ranges[name] = max(known[0], low), min(known[1], high)
    return ranges


def _axis(name: str, low: float, high: float) -> Axis:
    """A wrong guess of the kind would make a hold a move, so only LeRobot's own suffixes are trusted."""
    if name.endswith(".pos"):
        return Axis(name, low, high, "gripper" if "gripper" in name else "position")
    return Axis(name, low, high, "velocity" if name.endswith((".vel", "_velocity")) else None)
