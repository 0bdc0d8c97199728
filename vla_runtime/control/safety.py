"""The last check before the motors."""

import numpy as np

from vla_runtime.contracts import Floats, RobotSpec
from vla_runtime.errors import InputError

STAYING = ("position", "gripper")  # these hold by keeping their value, and the others by going to zero
KINDS = (*STAYING, "velocity", "delta")


class Limits:
    def __init__(self, robot: RobotSpec) -> None:
        if unknown := [axis.name for axis in robot.axes if axis.kind not in KINDS]:
            raise InputError(f"The axis {unknown[0]!r} needs a kind ({', '.join(KINDS)}), so that it can hold.")
        self._low, self._high = np.array([(axis.low, axis.high) for axis in robot.axes], dtype=np.float64).T
        self._max_step = np.array([np.inf if axis.max_step is None else axis.max_step for axis in robot.axes])
        self._stays = np.array([axis.kind in STAYING for axis in robot.axes])
        self._starts = np.where(self._stays, [axis.start or 0.0 for axis in robot.axes], 0.0)
        self._measured = self._stays & [axis.start is None for axis in robot.axes]
        self._keeps_last = (self._stays & ~self._measured) | [axis.kind == "gripper" for axis in robot.axes]
        kept = [axis.name for axis, measured in zip(robot.axes, self._measured, strict=True) if measured]
        if unmeasured := [name for name in kept if name not in robot.state_names]:
            raise InputError(f"The robot's state has no value named {unmeasured[0]!r}, so that axis could not hold.")
        if not ((self._low <= self._high) & (self._max_step > 0)).all():
            raise InputError("Each of the robot's axes needs low <= high, and a max_step above 0 or none.")
        self._state_columns = [robot.state_names.index(name) for name in kept]

    def at_rest(self, state: Floats, last: Floats | None = None) -> Floats:
        """The command that keeps the robot where it is measured to be.

        A gripper keeps its `last`, and so its grasp. So does an axis with a `start`, which nothing measures.
        """
        command = self._starts.copy()
        command[self._measured] = state[self._state_columns]
        if not np.isfinite(command).all():
            raise InputError(f"The robot's state is not finite ({state}), so it cannot be held. Check its sensors.")
        return command if last is None else np.where(self._keeps_last, last, command)

    def hold(self, last: Floats) -> Floats:
        return np.where(self._stays, last, 0.0)

    def command(self, action: Floats | None, last: Floats, ease: float = 1.0) -> Floats:
        """What to send for `action` after `last`. The step limit is applied last, so it also holds out of range.

        `ease`, above 0 and up to 1, scales the step limits, and the ranges of velocities and deltas.
        """
        if action is None or not np.isfinite(action).all():  # before clipping, which would turn infinity into a limit
            return self.hold(last)
        scale, step = np.where(self._stays, 1.0, ease), self._max_step * ease
        return np.asarray(np.clip(action, self._low * scale, self._high * scale).clip(last - step, last + step))
