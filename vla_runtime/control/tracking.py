"""Judges a real robot's readings against its commands, and says when the commands must restart from its pose.

An arm lags and sags, so it is never quite where it was sent. A position axis is following while it is within
`max_error` of some command of the last half second. Only after an outage can it have been moved by something else.
"""

from collections import deque

import numpy as np

from vla_runtime.contracts import Floats
from vla_runtime.control.safety import Limits

LAG_S = 0.5
FRESH_S = 0.27  # A reading lets the robot move for this long.
AGREEING_READINGS = 3
AGREEING_S = 0.2  # Where commands can be withheld meanwhile, the readings must agree for this long too.
COMPARED_HZ = 30  # No more readings than this are compared, or a fast robot's noise would never let them agree.
STILL = 1 / 8  # Of the jitter, from one reading to the next.


class Doubt(Exception):
    """It says why a reading is not believed."""


class Unsettled(Doubt):
    """The commands must restart from the measured pose, and the readings do not agree on it yet."""


class Tracker:
    def __init__(self, limits: Limits, rate_hz: int, state: Floats, can_withhold: bool) -> None:
        """Without `can_withhold` a command goes out on every tick, so the first reading is taken on trust."""
        self.fresh_ticks = max(round(FRESH_S * rate_hz), 1)
        self.is_adrift = can_withhold  # The arm may not be where it was last sent.
        self._limits = limits
        self._can_withhold = can_withhold
        self._lag_ticks = max(round(LAG_S * rate_hz), 1)
        self._agreeing_ticks = round(AGREEING_S * rate_hz) if can_withhold else 0
        self._compared_ticks = max(rate_hz // COMPARED_HZ, 1)
        self._compared_at = -self._compared_ticks
        self._has_begun = not can_withhold
        self._awaits_agreement = can_withhold
        self._was_resumed = False
        self._motors_were_out = False  # When the operator resumed.
        self._has_changed = False  # Some reading has, since the last that was believed.
        self._trusts_next = False
        self._believed_at: int | None = None
        self._commands: deque[tuple[int, Floats]] = deque()  # Recent ones, with their ticks.
        pose = limits.at_rest(state)
        self._known_pose = pose  # The last that was believed before the arm went adrift.
        self._last_pose = pose
        self._is_still = np.ones(len(pose), bool)
        self._nudge = np.zeros(len(pose))  # The last restart, for an axis whose arm may only have sagged by it.
        self._agreeing = 0  # How many readings in a row.
        self._agreeing_since = 0
        self._unsettled = 0  # How many readings have awaited agreement, since the last that did not.
        # For each axis, the span of the commands since its reading last changed.
        self._lowest = pose
        self._highest = pose

    @property
    def is_unsure(self) -> bool:
        return self._can_withhold and self._awaits_agreement

    @property
    def is_settling(self) -> bool:
        """The newest reading says that the arm is elsewhere, and the readings have not yet had time to agree."""
        return self.is_unsure and self._agreeing > 0 and self._unsettled <= self._agreeing_ticks + AGREEING_READINGS

    @property
    def has_begun(self) -> bool:
        return self._has_begun

    def is_fresh(self, tick: int) -> bool:
        return self._believed_at is not None and tick - self._believed_at <= self.fresh_ticks

    def note_command(self, command: Floats, tick: int) -> None:
        if self._commands and self._nudge.any():
            self._nudge[command != self._commands[-1][1]] = 0
        self._commands.append((tick, command))
        if len(self._commands) > self._lag_ticks:
            self._commands.popleft()

    def lose_track(self) -> None:
        self.is_adrift = True
        self._believed_at = None

    def note_failed_reading(self) -> None:
        self.lose_track()
        self._agreeing = 0

    def note_resume(self, motors_were_out: bool) -> None:
        """The operator has looked, so an arm that is not following starts again from where it is."""
        self.lose_track()
        self._was_resumed = True
        self._motors_were_out = motors_were_out

    def trust_next_reading(self) -> None:
        self._trusts_next = True

    def read(self, state: Floats, command: Floats, tick: int, must_agree: bool = False) -> Floats | None:
        """`command` is the one in force. Gives the command to restart from, if there is one. Raises Doubt."""
        was_following = self._believed_at is not None and not must_agree
        self._believed_at = None
        is_trusted, self._trusts_next = self._trusts_next, False
        pose = self._limits.at_rest(state)
        # This is the usual reading. The tick's command waits for it, so it is judged with as little as will do.
        if was_following and (np.abs(pose - command) <= self._limits.near).all():
            self._agrees(pose, command, tick)
            self._known_pose = pose
            self._has_changed = False
            self._believed_at = tick
            return None
        error = self._error(pose, command, tick)
        self._check_plausible(pose, error)
        agrees = self._agrees(pose, command, tick)
        if is_trusted and not self._limits.is_outside(pose).any():
            agrees = True
            self._is_still[:] = True
        restarts = self._moved_axes(pose, command, error) if self._has_begun else self._limits.measured
        self._awaits_agreement = bool(must_agree or restarts.any()) and not agrees
        self._unsettled = self._unsettled + 1 if self._awaits_agreement else 0
        if self._awaits_agreement:
            raise Unsettled("The robot starts from where it is measured to be, once its readings keep still.")
        restart = None
        if restarts.any():
            may_be_sag = (error > 0) & (error <= self._limits.max_error) & self._has_begun
            self._nudge = np.where(restarts, (pose - command) * may_be_sag, self._nudge)
            restart = command = np.where(restarts, pose, command)
            self._commands = deque((at, np.where(restarts, pose, old)) for at, old in self._commands)
            self._known_pose = np.where(restarts, pose, self._known_pose)
        if self._was_resumed or restart is not None:
            is_near = restarts | (error <= self._limits.max_error)
            self._lowest = np.where(is_near, command, self._lowest)
            self._highest = np.where(is_near, command, self._highest)
        self._check_following(pose, command, np.where(restarts, 0.0, error))
        if not self.is_adrift:
            self._known_pose = pose
        self.is_adrift = self._was_resumed = self._has_changed = False
        self._has_begun = True
        self._believed_at = tick
        return restart

    def _error(self, pose: Floats, command: Floats, tick: int) -> Floats:
        """How far each position is from all recent commands. A gripper stops at what it grasps, so it has none."""
        recent = np.array([command, *(old for at, old in self._commands if tick - at <= self._lag_ticks)])
        error = np.abs(pose - pose.clip(recent.min(axis=0), recent.max(axis=0)))
        return np.where(self._limits.tracked, error, 0.0)

    def _check_plausible(self, pose: Floats, error: Floats) -> None:
        """An arm far outside its range is believed if it was seen to go there, or while it follows the commands."""
        limits = self._limits
        if self._has_begun:
            has_jumped = np.abs(pose - self._last_pose) > 2 * limits.jitter
            implausible = limits.is_implausible(pose) & (error > limits.max_error / 2) & has_jumped
        else:
            implausible = limits.is_implausible(pose, leniency=2)
        if implausible.any():
            self.note_failed_reading()
            axis = int(implausible.argmax())
            raise Doubt(f"{limits.names[axis]} reads {pose[axis]:g}, far outside its range.")

    def _agrees(self, pose: Floats, command: Floats, tick: int) -> bool:
        if tick - self._compared_at < self._compared_ticks and self._compared_ticks > 1:
            return False
        self._compared_at = tick
        change = np.abs(pose - self._last_pose)
        self._has_changed |= bool(change.any())
        self._is_still = change <= STILL * self._limits.jitter
        if not self._agreeing or (self._limits.measured & (change > self._limits.jitter)).any():
            self._agreeing = 0
            self._agreeing_since = tick
        self._agreeing += 1
        self._last_pose = pose
        self._lowest = np.where(change > 0, command, np.minimum(self._lowest, command))
        self._highest = np.where(change > 0, command, np.maximum(self._highest, command))
        return self._agreeing >= AGREEING_READINGS and tick - self._agreeing_since >= self._agreeing_ticks

    def _moved_axes(self, pose: Floats, command: Floats, error: Floats) -> np.ndarray:
        """An axis that has only sagged keeps its command, or each restart would lower it again."""
        if not self.is_adrift:
            return np.zeros(len(pose), bool)
        limits = self._limits
        slack = limits.slack
        has_moved = (error > slack) & (np.abs(pose - self._known_pose) > slack)
        # Within max_error it may be sag: if it repeats the last restart, or has not come to rest in a running loop.
        repeats = ((pose - command) * self._nudge > 0) & (error <= 1.25 * np.abs(self._nudge))
        may_be_sag = (error <= limits.max_error) & (repeats | ~(self._is_still | self._can_withhold))
        is_left_behind = self._was_resumed & (error > limits.max_error)
        may_be_frozen = self._highest - self._lowest > limits.max_error / 2
        if self._was_resumed and self._motors_were_out and self._has_changed:
            may_be_frozen[:] = False  # The sensors live, and a joint without power would never show that its own does.
        # A gripper may stop anywhere between where it was and its command, on what it grasps.
        strayed = pose - pose.clip(np.minimum(self._known_pose, command), np.maximum(self._known_pose, command))
        grippers = limits.measured & ~limits.tracked & (np.abs(strayed) > slack) & ~limits.is_outside(pose)
        moved: np.ndarray = ((has_moved & ~may_be_sag) | is_left_behind) & ~may_be_frozen | grippers
        return moved

    def _check_following(self, pose: Floats, command: Floats, error: Floats) -> None:
        limits = self._limits
        is_frozen = limits.tracked & (self._highest - self._lowest > limits.max_error)
        if (strays := is_frozen | (error > limits.max_error)).any():
            axis = int(strays.argmax())
            how = "has not changed with its commands" if is_frozen[axis] else f"was sent to {command[axis]:.4g}"
            raise Doubt(
                f"The arm does not follow: {limits.names[axis]} reads {pose[axis]:.4g} and {how} "
                f"(max_error is {limits.max_error[axis]:.3g}). Check its sensor, and that nothing blocks it."
            )
