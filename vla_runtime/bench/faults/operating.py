"""Plays one schedule: the operator's part, and the time that the robot gets to resume."""

import contextlib
from typing import Any, Protocol

from vla_runtime.bench.faults.checker import Checker
from vla_runtime.bench.faults.schedule import FAULTY_TICKS, RATE_HZ
from vla_runtime.bench.faults.world import REFUSED_TASK, FaultyLink, World
from vla_runtime.errors import InputError

CONFIRM_AFTER_S = 2.5  # It is shorter than the default, so that schedules reach it.
RECOVERY_TICKS = 15 * RATE_HZ
PAUSES = ("pause", "moves by hand")


class Robot(Protocol):
    """The runtime under test."""

    pilot: Any

    def tick(self) -> None: ...

    def go_home(self) -> None:
        """Returns when the arm is there, or has stopped."""


def play(world: World, link: FaultyLink, robot: Robot) -> Checker:
    schedule = world.schedule
    checker = world.checker
    begun = set()
    paused_until = 0
    while world.tick < FAULTY_TICKS + RECOVERY_TICKS:
        for fault in schedule.faults:
            if fault.start <= world.tick and fault not in begun:
                begun.add(fault)
                if fault.kind in PAUSES:
                    paused_until = max(paused_until, fault.stop, world.tick + 1)
                    checker.is_paused = True
                    robot.pilot.pause()
                elif fault.kind == "stall":
                    world.stall(fault.stop - world.tick)
                else:
                    _give_order(robot, fault.kind)
        # Once the faults are over, the operator answers a robot that asks to be resumed.
        is_asked = world.tick >= FAULTY_TICKS and world.tick % 15 == 0 and robot.pilot.status()["paused"]
        if is_asked or (checker.is_paused and world.tick >= paused_until and robot.pilot.status()["paused"]):
            checker.is_paused = False
            checker.agreed_policy = str(link.fingerprint)
            robot.pilot.resume()
        robot.tick()
        if schedule.homes_at is not None and world.tick >= schedule.homes_at and not checker.is_paused:
            if robot.pilot.trouble is None:
                checker.is_homing = True
                robot.go_home()
                return checker
        elif world.tick > FAULTY_TICKS + 8 and checker.has_resumed:
            return checker
    checker.check_resumed()
    return checker


def _give_order(robot: Robot, kind: str) -> None:
    if kind == "new task":
        robot.pilot.set_task("go on")
    elif kind == "refused task":
        with contextlib.suppress(InputError):
            robot.pilot.set_task(REFUSED_TASK)
    elif kind == "stop and go":
        robot.pilot.stop_and_go()
