"""The limits that hardware must have before it moves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vla_runtime.common.compatibility import check_observation
from vla_runtime.common.tables import check_keys
from vla_runtime.contracts import Axis, Observation, RobotSpec
from vla_runtime.control.safety import STAYING, Limits
from vla_runtime.errors import InputError

MAX_HARDWARE_RATE_HZ = 1000
SWEEP_S = {"position": 1.0, "gripper": 0.2}  # with no max_step given, crossing its range takes an axis this long


@dataclass(frozen=True, kw_only=True)
class AxisConfig:
    low: float = -math.inf
    high: float = math.inf
    max_step: float | None = None
    max_error: float | None = None
    kind: Literal["position", "delta", "velocity", "gripper"] | None = None


def configured(robot: RobotSpec, limits: Mapping[str, AxisConfig]) -> RobotSpec:
    """A configuration can narrow the range that a driver knows, and never widen it."""
    check_keys(limits, [axis.name for axis in robot.axes], "limits.")

    def merged(axis: Axis, own: AxisConfig) -> Axis:
        max_step = axis.max_step if own.max_step is None else own.max_step
        low, high = max(axis.low, own.low), min(axis.high, own.high)
        max_error = axis.max_error if own.max_error is None else own.max_error
        return replace(axis, low=low, high=high, kind=own.kind or axis.kind, max_step=max_step, max_error=max_error)

    return replace(robot, axes=tuple(merged(axis, limits.get(axis.name, AxisConfig())) for axis in robot.axes))


def untracked(robot: RobotSpec) -> RobotSpec:
    """For a robot whose readings are not meant to follow its commands."""
    return replace(robot, axes=tuple(replace(axis, max_error=math.inf) for axis in robot.axes))


def unlimited(robot: RobotSpec) -> str | None:
    names = [axis.name for axis in robot.axes if not (math.isfinite(axis.low) and math.isfinite(axis.high))]
    if not names:
        return None
    return (
        f"No limits are known for {', '.join(names)}, so the robot will not move. "
        f'Calibrate it, or give low and high in its config, under [limits."{names[0]}"].'
    )


def with_limits(robot: RobotSpec) -> RobotSpec:
    """Every axis has a range, and every position a step limit."""
    if not isinstance(robot, RobotSpec):
        raise InputError(f"A robot's spec must be a RobotSpec, not a {type(robot).__name__}.")
    if type(robot.rate_hz) is not int or not 1 <= robot.rate_hz <= MAX_HARDWARE_RATE_HZ:
        raise InputError(f"rate_hz must be a whole number from 1 to {MAX_HARDWARE_RATE_HZ}, not {robot.rate_hz!r}.")
    for names in ([axis.name for axis in robot.axes], robot.state_names):
        if not robot.axes or len(set(names)) < len(names):
            raise InputError(f"A robot needs at least one axis, and no name twice: {list(names)}.")
    if (problem := unlimited(robot)) is not None:
        raise InputError(problem)
    Limits(robot)

    def stepped(axis: Axis) -> Axis:
        if axis.max_step is not None or axis.kind not in SWEEP_S:
            return axis
        return replace(axis, max_step=max(axis.high - axis.low, 1e-9) / (SWEEP_S[axis.kind] * robot.rate_hz))

    return replace(robot, axes=tuple(map(stepped, robot.axes)))


def check_reading(robot: RobotSpec, seen: Observation, anchoring: bool = True, margin: float = 1.0) -> None:
    """A hold sends the measured pose to the motors, so one that is `margin` ranges outside its own is not believed."""
    arrays = [seen.state, *seen.images.values()] if isinstance(seen, Observation) else [None]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        raise InputError("observe must return an Observation whose state and images are numpy arrays.")
    check_observation(robot, seen)
    for axis in robot.axes if anchoring else ():
        if axis.kind in STAYING and axis.start is None:
            value = seen.state[robot.state_names.index(axis.name)]
            beyond = margin * (axis.high - axis.low)
            if beyond and not axis.low - beyond <= value <= axis.high + beyond:
                raise InputError(
                    f"{axis.name} reads {value:g}, far outside its range of {axis.low:g} to {axis.high:g}. "
                    "Check its units, or move it nearer by hand."
                )
