"""Holds a run to the gate's promises. It sees the commands and the truth, and uses none of the runtime's code."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from vla_runtime.bench.faults.schedule import RATE_HZ, Schedule
from vla_runtime.contracts import Floats

# These are the limits that the manual states, for this robot.
MAX_STEP = 2.0
MAX_ERROR = 18.0
FRESH_TICKS = 9
SLOWEST_READING_TICKS = 16
LAG_TICKS = RATE_HZ // 2
WATCHDOG_TICKS = 8
ROUNDING = 1e-6
WHEEL = 2
STAMP = 3


@dataclass
class Chunk:
    actions: Floats
    starts_at: int  # Its motion takes the arm to be moving from this tick on,
    first_own_step: int  # which is this step.
    policy: str
    has_come: set[int] = field(default_factory=set)
    is_spoilt: bool = False  # The robot can know that.


class Checker:
    def __init__(self, schedule: Schedule) -> None:
        self.violations: dict[str, str] = {}  # The first of each kind.
        self.chunks: dict[int, Chunk] = {}
        self.played_ticks: list[int] = []
        self.restarts = 0
        self.is_paused = False
        self.is_homing = False
        self.agreed_policy = "0"
        self._schedule = schedule
        self._tick = 0
        self._pose = np.array(schedule.first_pose)
        self._last: Floats | None = None
        self._recent: deque[tuple[int, Floats]] = deque(maxlen=4 * LAG_TICKS)
        self._readings: deque[Floats | None] = deque(maxlen=3)
        self._agreed: Floats | None = None  # The last of three readings in a row that agreed, since the last command.
        self._believable_at: int | None = None
        self._limp_at = -RATE_HZ
        self._refused_at = -RATE_HZ
        self._moved_at = -1

    def note_tick(self, tick: int, pose: Floats, is_limp: bool) -> None:
        self._tick = tick
        self._pose = pose.copy()
        if is_limp:
            self._limp_at = tick
        is_rolling = self._last is not None and self._last[WHEEL] != 0
        # The user's own loop has no watchdog of ours.
        if is_rolling and tick - self._moved_at > WATCHDOG_TICKS and not self._schedule.own_loop:
            self._require(self._refused_at >= self._moved_at, "fresh reading", "the wheel rolls on with no action")

    def note_reading(self, began: int, state: Floats | None) -> None:
        self._readings.append(state)
        readings = [reading for reading in self._readings if reading is not None]
        if len(readings) == 3 and np.abs(np.diff(readings, axis=0)).max() <= MAX_STEP:
            self._agreed = state
        is_whole = state is not None and np.isfinite(state).all() and self._tick - began <= SLOWEST_READING_TICKS
        self._believable_at = self._tick if is_whole else None

    def note_piece(self, number: int, first_step: int, steps: int, is_spoilt: bool) -> None:
        chunk = self.chunks[number]
        # A robot that has missed a piece has given the chunk up, and need not read the rest.
        chunk.is_spoilt |= is_spoilt and (not chunk.has_come or first_step == max(chunk.has_come) + 1)
        if not chunk.has_come or first_step == max(chunk.has_come) + 1:
            chunk.has_come.update(range(first_step, first_step + steps))

    def note_refusal(self) -> None:
        self._refused_at = self._tick

    def note_command(self, command: Floats, takes_hold: bool) -> None:
        """With `takes_hold`, the motors have been off until this command."""
        last = self._last
        joints = command[:2]
        self._require(bool(np.isfinite(command).all()) and abs(command[WHEEL]) <= 1, "range", f"{command}")
        if takes_hold and (last is None or last[WHEEL] == 0):
            gap = np.abs(joints - self._pose).max()
            self._require(
                gap <= MAX_ERROR / 2 + self._schedule.sag + 2 * MAX_STEP, "yank", f"the arm is {gap:.1f} away"
            )
        elif takes_hold and last is not None and command[WHEEL] == 0 and command[STAMP] == last[STAMP]:
            # The wheel must be stopped even if the arm has not settled. The arm may be sent part of the way to it.
            is_between = (joints - last[:2]) * (joints - self._pose) <= 0
            last = np.array([*np.where(is_between, joints, last[:2]), *last[2:]])
        self._check_change(command, np.array([*joints, 0, 0]) if last is None else last)
        self._last = command.copy()
        self._agreed = None
        self._recent.append((self._tick, joints.copy()))

    def check_resumed(self) -> None:
        """It is called once the faults have ended, and the robot has had time."""
        self._require(self.has_resumed, "resumes", "it does not move again, within its range")

    @property
    def has_resumed(self) -> bool:
        is_inside = self._last is not None and np.abs(self._last[:2]).max() <= self._schedule.reach + ROUNDING
        return is_inside and sum(tick > self._tick - 8 for tick in self.played_ticks[-8:]) == 8

    def _check_change(self, command: Floats, last: Floats) -> None:
        joints = command[:2]
        change = np.abs(joints - last[:2])
        is_action = command[STAMP] != last[STAMP]
        outside = (np.abs(joints) - self._schedule.reach).clip(min=0)
        was_outside = (np.abs(last[:2]) - self._schedule.reach).clip(min=0)
        comes_back = (was_outside > 0) & (np.abs(was_outside - outside - change) < ROUNDING)
        is_explained = (change <= MAX_STEP + ROUNDING) & (is_action | self.is_homing | comes_back | (change == 0))
        if (restarted := ~is_explained).any():
            self._check_restart(joints, last[:2], restarted)
        self._require(bool((outside <= was_outside + ROUNDING)[is_explained].all()), "range", f"{joints}")
        if is_action or command[WHEEL] != 0 or (change[is_explained] > 0).any():
            self._require(not self.is_paused, "pause", "it moves while paused")
            self._check_reading(joints)
        if is_action:
            self._check_action(int(command[STAMP]), last)
            self._moved_at = self._tick
            self.played_ticks.append(self._tick)

    def _check_restart(self, joints: Floats, last: Floats, axes: np.ndarray) -> None:
        """Only an arm that has been displaced is followed, and only to where it truly is."""
        self.restarts += 1
        jump = np.abs(joints - last)[axes].max()
        kind = "step limit" if jump > MAX_STEP + ROUNDING else "drift"
        miss = np.abs(joints - self._pose)[axes].max()
        self._require(miss <= 2 * MAX_STEP, kind, f"a jump of {jump:.1f} that ends {miss:.1f} from the arm")
        was_away = np.abs(last - self._pose)[axes].min()
        was_displaced = was_away > self._schedule.sag + 1 or self._tick - self._limp_at < LAG_TICKS
        self._require(was_displaced, "drift", f"the hold moves by {jump:.1f}, after the sag alone")
        if not self._schedule.own_loop:
            agree = self._agreed is not None and np.abs(joints - self._agreed)[axes].max() <= 2 * MAX_STEP
            self._require(agree, "agreeing readings", f"a jump of {jump:.1f} after the readings {list(self._readings)}")
        self._recent.append((self._tick, joints.copy()))

    def _check_reading(self, joints: Floats) -> None:
        read_at = self._believable_at
        reading = self._readings[-1] if self._readings else None
        if read_at is None or reading is None or self._tick - read_at > FRESH_TICKS:
            self._require(False, "fresh reading", "it moves without one")
            return
        earlier = [old for tick, old in self._recent if tick <= read_at - LAG_TICKS - 1]
        commands = np.array(
            [joints, *earlier[-1:], *(old for tick, old in self._recent if tick >= read_at - LAG_TICKS - 1)]
        )
        error = np.abs(reading - reading.clip(commands.min(axis=0), commands.max(axis=0))).max()
        self._require(error <= MAX_ERROR + MAX_STEP, "believable reading", f"it moves with a reading {error:.1f} off")

    def _check_action(self, stamp: int, last: Floats) -> None:
        number, step = divmod(stamp, 100)
        chunk = self.chunks[number]
        self._require(not chunk.is_spoilt, "whole chunk", f"step {step} of a chunk that is known to be unfit")
        self._require(chunk.policy == self.agreed_policy, "policy", "a chunk of a policy that was not agreed to")
        # The arm has stood still since the chunk's motion was to begin, so the chunk must not begin far along it.
        if self._moved_at < chunk.starts_at and not np.abs(last[:2]).max() > self._schedule.reach - MAX_STEP:
            action = chunk.actions[step, :2]
            skipped = np.abs(action - chunk.actions[chunk.first_own_step, :2]).max()
            leap = np.abs(action - last[:2]).max()
            is_late = skipped > 8 * MAX_STEP and leap > 8 * MAX_STEP and abs(action[0]) < 90
            self._require(not is_late, "really played", f"it starts at step {step}, {leap:.1f} from where it stood")

    def _require(self, holds: bool, promise: str, what: str) -> None:
        if not holds:
            self.violations.setdefault(promise, f"At tick {self._tick}: {what}.")
