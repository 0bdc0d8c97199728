"""Runs the schedules against the pilot, the gate and the watchdog, as `vla robot` and `PolicyClient` join them."""

from collections import Counter
from typing import Any

import numpy as np

from vla_runtime.bench.faults.checker import Checker
from vla_runtime.bench.faults.operating import CONFIRM_AFTER_S, play
from vla_runtime.bench.faults.schedule import KINDS, RATE_HZ, draw
from vla_runtime.bench.faults.world import FaultyLink, World, robot_spec
from vla_runtime.common.clock import ticks_to_ns
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.contracts import Observation
from vla_runtime.control.controller import Pacing
from vla_runtime.errors import InputError
from vla_runtime.robot.pilot import Pilot
from vla_runtime.robot.run import drive
from vla_runtime.robot.watchdog import Watchdog

MAX_SCHEDULES = 10_000_000
SHOWN_VIOLATIONS = 20


class Runtime:
    def __init__(self, world: World, link: FaultyLink) -> None:
        schedule = world.schedule
        self._world = world
        self.pilot = Pilot(
            robot_spec(schedule.reach),
            link,
            world,
            Pacing(expected_delay_ns=ticks_to_ns(schedule.delay_ticks, RATE_HZ)),
            Observation(state=np.array(schedule.first_pose), task="go"),
            CONFIRM_AFTER_S,
            notify=lambda _: None,
            driver=None if schedule.own_loop else world.spec,
        )
        self._motors = Watchdog(world.send_action, world, RATE_HZ)
        if schedule.own_loop:
            world.send_action(self.pilot.gate.last)  # This is what the first `act` gives.
        else:
            self._motors.gate = self.pilot.gate
            world.while_stalled = self._motors.check

    def tick(self) -> None:
        if self._world.schedule.own_loop:
            command = self.pilot.command(self._world.observe)
            assert command is not None
            self._world.send_action(command)
        else:
            drive(self.pilot, self._world.observe, self._motors)

    def go_home(self) -> None:
        self.pilot.go_home()
        while self.pilot.is_homing:
            self.tick()


def check(seed: int) -> Checker:
    world = World(draw(seed))
    link = FaultyLink(world)
    return play(world, link, Runtime(world, link))


def measure(*, on_progress: OnProgress, schedules: int = 10_000, seed: int = 0) -> dict[str, Any]:
    if not 0 < schedules <= MAX_SCHEDULES or seed < 0:
        raise InputError(f"Give 1 to {MAX_SCHEDULES} schedules and a seed of 0 or more, not {schedules} and {seed}.")
    seeds = range(seed, seed + schedules)
    totals = Counter[str]()
    violations = []
    with worker_pool() as pool:
        for done, (counts, found) in enumerate(pool.map(_summary, seeds, chunksize=50), 1):
            totals.update(counts)
            violations += found
            on_progress("schedules", done, schedules)
    return {
        "schedules": schedules,
        "seed": seed,
        "faults": {part: totals[part] for part in KINDS},
        "played_ticks": totals["played"],
        "restarts": totals["restarts"],
        "violation_count": len(violations),
        "violations": violations[:SHOWN_VIOLATIONS],
        "failure": f"The checker found {len(violations)} violations." if violations else None,
    }


def _summary(seed: int) -> tuple[dict[str, int], list[dict[str, Any]]]:
    checker = check(seed)
    faults = draw(seed).faults
    counts = {part: sum(fault.kind in kinds for fault in faults) for part, kinds in KINDS.items()}
    counts |= {"played": len(checker.played_ticks), "restarts": checker.restarts}
    return counts, [{"seed": seed, "promise": name, "what": what} for name, what in checker.violations.items()]
