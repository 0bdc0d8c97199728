"""Any LeRobot teleoperator, plug-ins included, checked against the robot that it is to lead."""

import os
from typing import Any

from vla_envs.hardware.calibration import load_calibration
from vla_envs.hardware.devices import decoded, parts, registered_types
from vla_envs.hardware.lerobot import LeRobotDriver
from vla_runtime.common.overrides import overridden
from vla_runtime.contracts import Driver
from vla_runtime.errors import InputError


def make_teleoperator(teleop: Any, options: dict[str, Any], driver: Driver) -> Any:
    """From a type's name and the fields of its configuration, or from one that is already made. It opens no port."""
    made = _make(teleop, options) if isinstance(teleop, str) else teleop
    if isinstance(driver, LeRobotDriver):
        _check_ports(made, driver.robot)
        _check_units(made, driver.robot)
    return made


def _make(name: str, options: dict[str, Any]) -> Any:
    import lerobot.teleoperators as teleoperators

    known = registered_types(teleoperators.TeleoperatorConfig, teleoperators)
    if name not in known:
        raise InputError(f"Unknown teleoperator {name!r}. Choose {', '.join(sorted(known))}.")
    config = decoded(known[name], name, options, "teleop_options")
    with overridden(teleoperators.Teleoperator, "_load_calibration", load_calibration):
        return teleoperators.make_teleoperator_from_config(config)


def _check_ports(leader: Any, follower: Any) -> None:
    """Connecting a leader switches off the torque on its port, which would drop a follower that is holding."""
    if shared := _ports(leader) & _ports(follower):
        raise InputError(f"The teleoperator and the robot both have the port {min(shared)}. Give each its own.")


def _ports(device: Any) -> set[str]:
    ports = (getattr(getattr(part, "config", None), "port", None) for _, part in parts(device))
    return {os.path.realpath(port) for port in ports if isinstance(port, str)}


def _check_units(leader: Any, follower: Any) -> None:
    """Degrees and percentages have the same names and similar ranges, so no reading would give the mistake away."""
    expected = _units(follower)
    for motor, unit in _units(leader).items():
        if expected.get(motor, unit) != unit:
            raise InputError(
                f"The teleoperator gives {motor} in {unit}, and the robot takes it in {expected[motor]}. "
                "Give both the same use_degrees, or use the leader that was made for this robot."
            )


def _units(device: Any) -> dict[str, str]:
    """LeRobot's normalisation for each motor, by the name that the motor has on a leader."""
    arm_prefix = getattr(device, "arm_action_prefix", "")
    return {
        prefix + name.removeprefix(arm_prefix): motor.norm_mode.value
        for prefix, part in parts(device)
        for name, motor in getattr(getattr(part, "bus", None), "motors", {}).items()
        if hasattr(motor, "norm_mode")
    }
