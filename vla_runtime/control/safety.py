"""A robot's limits as arrays, with a value for each axis. They keep no state; `control/gate.py` applies them."""

import numpy as np

from vla_runtime.contracts import Floats, RobotSpec
from vla_runtime.errors import InputError

STAYING = ("position", "gripper")  # these hold by keeping their value, and the others by going to zero
KINDS = (*STAYING, "velocity", "delta")
# The next five are shares of an axis's range.
OVERSHOOT = 0.5  # An action that is further outside a joint's own range spoils its chunk.
LOOSE_OVERSHOOT = 3.0  # The same for any other range, which a sound policy may well exceed.
READING_OVERSHOOT = 0.25  # A reading that is further outside a joint's own range is not believed.
MAX_ERROR = 0.1
JITTER = 0.01  # Readings agree if they differ by no more than this, or than a step.


class Limits:
    def __init__(self, robot: RobotSpec, driver: RobotSpec | None = None) -> None:
        """`driver` is real hardware's own spec, before a config narrowed it. A simulator has none."""
        axes = robot.axes
        if unknown := [axis.name for axis in axes if axis.kind not in KINDS]:
            raise InputError(f"The axis {unknown[0]!r} needs a kind ({', '.join(KINDS)}), so that it can hold.")
        self.names = [axis.name for axis in axes]
        self._low, self._high = _ranges(robot)
        self._max_step = np.array([np.inf if axis.max_step is None else axis.max_step for axis in axes])
        self._stays = np.array([axis.kind in STAYING for axis in axes])
        self._is_position = np.array([axis.kind == "position" for axis in axes])
        self._starts = np.where(self._stays, [axis.start or 0.0 for axis in axes], 0.0)
        self.measured = self._stays & [axis.start is None for axis in axes]
        self.tracked = self.measured & self._is_position
        kept = [axis.name for axis, measured in zip(axes, self.measured, strict=True) if measured]
        if unmeasured := [name for name in kept if name not in robot.state_names]:
            raise InputError(f"The robot's state has no value named {unmeasured[0]!r}, so that axis could not hold.")
        if not ((self._low <= self._high) & (self._max_step > 0)).all():
            raise InputError("Each of the robot's axes needs low <= high, and a max_step above 0 or none.")
        if not all(axis.max_error is None or axis.max_error > 0 for axis in axes):
            raise InputError("An axis's max_error must be above 0.")
        self._state_columns = [robot.state_names.index(name) for name in kept]

        # A config may fence an arm into a corner. What is wild or implausible still depends on all that it can reach.
        own_low, own_high = _ranges(driver or robot)
        is_known = np.isfinite(own_low) & np.isfinite(own_high)
        self._reach = np.where(is_known, own_low, self._low), np.where(is_known, own_high, self._high)
        width = np.where(self._reach[1] > self._reach[0], self._reach[1] - self._reach[0], np.inf)
        self.width = width
        is_joint = is_known & self._is_position & (driver is not None)
        self._action_margin = width * np.where(is_joint, OVERSHOOT, LOOSE_OVERSHOOT)
        if driver is None:  # Simulators clip their efforts, and policies count on that.
            self._action_margin[~self._stays] = np.inf
        self._reading_margin = width * np.where(is_joint, READING_OVERSHOOT, 1.0)
        usual_error = np.maximum(MAX_ERROR * width, 2 * self._max_step)
        self.max_error = np.array([axis.max_error or usual for axis, usual in zip(axes, usual_error, strict=True)])
        # An arm that is nearer than this to its command has only sagged, and its commands do not restart.
        self.slack = (2 * self._max_step).clip(self.max_error / 2, self.max_error)
        self.near = np.where(self.tracked, self.max_error / 2, np.inf)  # A reading so near its command is following.
        self.jitter = np.maximum(JITTER * width, self._max_step)

    def at_rest(self, state: Floats) -> Floats:
        """The command that keeps the robot where it is measured to be."""
        command = self._starts.copy()
        command[self.measured] = state[self._state_columns]
        if not np.isfinite(command).all():
            raise InputError(f"The robot's state is not finite ({state}), so it cannot be held. Check its sensors.")
        return command

    def hold(self, last: Floats) -> Floats:
        return np.where(self._stays, last, 0.0)

    def hold_in_range(self, last: Floats) -> Floats:
        """A hold, in which an axis that is outside its range takes a step back towards it."""
        inside = last.clip(self._low, self._high)
        return self.hold(inside.clip(last - self._max_step, last + self._max_step))

    def toward(self, pose: Floats, last: Floats) -> Floats:
        """The action that takes the positions to `pose`. Grippers keep what they hold."""
        return np.where(self._is_position, pose.clip(self._low, self._high), self.hold(last))

    def command(self, action: Floats | None, last: Floats, ease: float = 1.0) -> Floats:
        """What to send for `action` after `last`. The step limit is applied last, so it also holds out of range.

        `ease`, above 0 and up to 1, scales the step limits, and the ranges of velocities and deltas.
        """
        if action is None or not np.isfinite(action).all():  # before clipping, which would turn infinity into a limit
            return self.hold(last)
        low, high, step = self._low, self._high, self._max_step
        if ease != 1:
            scale = np.where(self._stays, 1.0, ease)
            low, high, step = low * scale, high * scale, step * ease
        return _clip(_clip(action, low, high), last - step, last + step)

    def leaps(self, action: Floats, last: Floats) -> bool:
        """Whether a position is over a step away."""
        distance = np.abs(action.clip(self._low, self._high) - last)
        return bool((self._is_position & (distance > self._max_step * (1 + 1e-6))).any())

    def flaw(self, actions: Floats) -> str | None:
        """What is wrong with these steps, if anything. A slight overshoot is not, since it is clipped."""
        if actions.shape[1:] != self._low.shape or not np.isfinite(actions).all():
            return "the chunk has the wrong width, or holds NaN or infinity"
        is_wild = self.is_wild(actions)
        if not is_wild.any():
            return None
        step, axis = np.argwhere(is_wild)[0]
        limits = f"{self._low[axis]:g} to {self._high[axis]:g}"
        return f"the chunk sends {self.names[axis]} to {actions[step, axis]:g}, far outside its range of {limits}"

    def is_wild(self, actions: Floats) -> np.ndarray:
        wild: np.ndarray = np.abs(actions - actions.clip(*self._reach)) > self._action_margin
        return wild

    def is_outside(self, pose: Floats) -> np.ndarray:
        outside: np.ndarray = self.measured & (np.abs(pose - pose.clip(*self._reach)) > self.jitter)
        return outside

    def is_implausible(self, pose: Floats, leniency: float = 1.0) -> np.ndarray:
        implausible: np.ndarray = np.abs(pose - pose.clip(*self._reach)) > leniency * self._reading_margin
        return implausible


def _clip(values: Floats, low: Floats, high: Floats) -> Floats:
    """For a few values this is quicker than numpy's own, and every tick waits for it."""
    clipped: Floats = np.minimum(np.maximum(values, low), high)
    return clipped


def _ranges(robot: RobotSpec) -> tuple[Floats, Floats]:
    low, high = np.array([(axis.low, axis.high) for axis in robot.axes], dtype=np.float64).T
    return low, high
