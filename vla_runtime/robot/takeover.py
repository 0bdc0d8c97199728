"""Turns the poses of a person's leader into the robot's actions, with no jump wherever the leader begins."""

import numpy as np

from vla_runtime.contracts import Floats, RobotSpec
from vla_runtime.control.gate import Gate
from vla_runtime.control.safety import STAYING
from vla_runtime.control.trace import TickRecord
from vla_runtime.robot.leader import Leader, LeaderFault

# How much of an offset goes for each unit of new travel. A joint thus moves at 0.5 to 1.5 times its leader's speed.
# A gripper loses its offset sooner, since a grasp needs all of its range.
CLOSING_RATES = {"position": 0.5, "gripper": 1.0}
# No hand moves a joint by this share of its range between two ticks. An encoder that wraps around does.
WRAP_SHARE = 0.75


class Coupling:
    """The arm goes to the leader's pose plus an offset, which starts as the whole distance between the two.

    The offset shrinks only when the leader goes where it has not been yet. So a leader that rests or trembles brings
    the arm no nearer, and the arm never moves against the hand. For an arm at 40 and a leader at 0:

        leader   0   20    0   -20   60
        arm     40   50   30     0   60
    """

    def __init__(self, robot: RobotSpec, leader: Floats, command: Floats) -> None:
        stays = [axis.kind in STAYING for axis in robot.axes]
        self._closing_rates = np.array([CLOSING_RATES.get(axis.kind or "", 0.0) for axis in robot.axes])
        self._low = np.array([axis.low for axis in robot.axes])
        self._high = np.array([axis.high for axis in robot.axes])
        self._offset = np.where(stays, command - leader, 0.0)
        self._lowest = leader
        self._highest = leader

    def action(self, leader: Floats) -> Floats:
        new_travel = np.maximum(leader - self._highest, 0) + np.maximum(self._lowest - leader, 0)
        self._lowest = np.minimum(self._lowest, leader)
        self._highest = np.maximum(self._highest, leader)
        # An offset that would push the arm beyond its range goes too, so that the arm turns back when the hand does.
        room = np.where(self._offset > 0, self._high - leader, leader - self._low)
        size = np.minimum(np.abs(self._offset) - self._closing_rates * new_travel, room)
        self._offset = np.sign(self._offset) * np.maximum(size, 0)
        action: Floats = leader + self._offset
        return action


class TakeOver:
    """The commands while a person has the arm. One is made for each take-over."""

    def __init__(self, leader: Leader, robot: RobotSpec, gate: Gate, longest_gap_ticks: int) -> None:
        """After a hold, or a gap of over `longest_gap_ticks`, the arm does not make up for what the leader did."""
        self.fault: str | None = None  # Why the leader is not being followed.
        self._leader = leader
        self._robot = robot
        self._gate = gate
        self._longest_gap_ticks = longest_gap_ticks
        self._stays = np.array([axis.kind in STAYING for axis in robot.axes])
        self._is_position = np.array([axis.kind == "position" for axis in robot.axes])
        self._coupling: Coupling | None = None
        self._last_pose: Floats | None = None
        self._last_command = gate.last
        self._last_tick = 0

    def command(self, now: int, lateness_ns: int) -> TickRecord:
        action = self._action(now)
        command = self._gate.command(action, now)
        self._last_command = command
        self._last_tick = now
        return TickRecord(
            command=command,
            request_id=None,
            limited=action is not None and not np.allclose(command, action, rtol=0, atol=1e-9),
            lateness_ns=lateness_ns,
            intervention=action is not None,
        )

    def _action(self, now: int) -> Floats | None:
        pose = self._believable_pose()
        if pose is None or not self._gate.may_move(now):
            self._coupling = None
            return None
        limits = self._gate.limits
        has_restarted = not np.array_equal(limits.hold(self._gate.last), limits.hold(self._last_command))
        if self._coupling is None or has_restarted or now - self._last_tick > self._longest_gap_ticks:
            self._coupling = Coupling(self._robot, pose, self._gate.last)
            self._gate.start_gently()
        return self._coupling.action(pose)

    def _believable_pose(self) -> Floats | None:
        last_pose = self._last_pose
        self._last_pose = None
        try:
            pose = self._leader.pose()
            self._check(pose, last_pose)
        except LeaderFault as fault:
            self.fault = str(fault)
            return None
        self.fault = None
        self._last_pose = pose
        return pose

    def _check(self, pose: Floats, last_pose: Floats | None) -> None:
        limits = self._gate.limits
        # A position may be anywhere, since it is offset. A velocity is sent as it is, so it is judged like a policy's.
        if (wild := limits.is_wild(pose) & ~self._stays).any():
            axis = int(wild.argmax())
            raise LeaderFault(f"The teleoperator gives {pose[axis]:g} for {limits.names[axis]}, far outside its range.")
        if last_pose is None:
            return
        if (wrapped := self._is_position & (np.abs(pose - last_pose) > WRAP_SHARE * limits.width)).any():
            axis = int(wrapped.argmax())
            raise LeaderFault(
                f"The teleoperator's {limits.names[axis]} leapt from {last_pose[axis]:.4g} to {pose[axis]:.4g}."
            )
