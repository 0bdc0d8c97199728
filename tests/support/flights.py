"""A pilot on virtual time, with the real engine behind it."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
from toys import Clockwork, Rail

from vla_runtime.common.clock import VirtualClock, ticks_to_ns
from vla_runtime.contracts import Axis, Observation, PolicySpec, RobotSpec
from vla_runtime.control.controller import Pacing
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.robot.pilot import Pilot
from vla_runtime.robot.run import drive
from vla_runtime.robot.watchdog import Watchdog
from vla_runtime.rollout.virtual_link import VirtualLink


class PilotsLink(VirtualLink):
    """A test gives the verdicts on tasks."""

    first_fingerprint = fingerprint = "first"
    replaced = ()

    def check_task(self, task):
        self.verdict = Future()
        return self.verdict

    def set_delay(self, ticks):
        self._delay_ns = ticks_to_ns(ticks, 30)


class Flight:
    """A carriage in a loop of the user's own."""

    def __init__(self, delay_ticks=2, max_step=50, **pacing):
        self.rail, self.clock, self.notices, self.policy = Rail(), VirtualClock(), [], Clockwork()
        self.link = PilotsLink(PolicyRunner(self.policy), "go", self.clock, ticks_to_ns(delay_ticks, 30))
        spec = replace(Rail.spec, axes=(replace(Rail.spec.axes[0], max_step=max_step), Rail.spec.axes[1]))
        pacing = Pacing(**{"expected_delay_ns": ticks_to_ns(2, 30)} | pacing)
        self.pilot = Pilot(spec, self.link, self.clock, pacing, self.rail.observe(), notify=self.notices.append)

    def run(self, ticks):
        """Says for each tick whether the robot had an action."""
        for _ in range(ticks):
            self.rail.send_action(self.pilot.command(self.rail.observe))
        return [fan != 0 for _, fan in self.rail.sent[-ticks:]]


class Arm:
    """One joint, which rests `sag` below its target. `lies` gives the next readings, and None there is the truth."""

    spec = RobotSpec(rate_hz=30, axes=(Axis("joint", -90, 90, max_step=2),), state_names=("joint",), cameras={})

    def __init__(self, pose, sag):
        self.pose, self.sag = pose, sag
        self.sent = []
        self.lies = iter(())

    def observe(self):
        lie = next(self.lies, None)
        if isinstance(lie, Exception):
            raise lie
        return Observation(state=np.array([self.pose if lie is None else lie]), task="go")

    def send_action(self, action):
        self.sent.append(float(action[0]))
        self.pose = self.sent[-1] - self.sag


class Stepper:
    """Moves the joint at `speed` from where it is, whatever the prefix says."""

    spec = PolicySpec(rate_hz=30, action_names=("joint",), state_names=("joint",), cameras={}, chunk_steps=30)

    def __init__(self, speed):
        self.speed = speed
        self.change = lambda chunk: chunk
        self.tasks = []

    def check_task(self, task):
        pass

    def predict(self, observation, prefix):
        self.tasks.append(observation.task)
        return self.change(observation.state + self.speed * np.arange(1.0, 31)[:, None])


class ArmFlight:
    """An arm as `vla robot` drives it, or with `own_loop` as `PolicyClient` does."""

    def __init__(self, *, pose=0.0, sag=0.0, reach=90, speed=0.25, delay_ticks=2, own_loop=False):
        self.arm, self.clock, self.notices, self.policy = Arm(pose, sag), VirtualClock(), [], Stepper(speed)
        self.link = PilotsLink(PolicyRunner(self.policy), "go", self.clock, ticks_to_ns(delay_ticks, 30))
        spec = replace(Arm.spec, axes=(replace(Arm.spec.axes[0], low=-reach, high=reach),))
        pacing = Pacing(expected_delay_ns=ticks_to_ns(2, 30))
        options = {"notify": self.notices.append, "driver": None if own_loop else Arm.spec}
        self.pilot = Pilot(spec, self.link, self.clock, pacing, self.arm.observe(), **options)
        self.motors = Watchdog(lambda command: self.arm.send_action(command), self.clock, 30)
        self.motors.gate = self.pilot.gate
        self._own_loop = own_loop

    def run(self, ticks):
        """Gives the commands that went out."""
        since = len(self.arm.sent)
        for _ in range(ticks):
            if self._own_loop:
                self.arm.send_action(self.pilot.command(self.arm.observe))
            else:
                drive(self.pilot, self.arm.observe, self.motors)
        return self.arm.sent[since:]
