"""Training episodes: the expert is disturbed as it works, and each tick is labelled with what it would do now."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vla_envs.conveyor.expert import GRASP_Z, expert_action
from vla_envs.conveyor.scene import cup_position
from vla_envs.conveyor.simulator import Conveyor
from vla_runtime.contracts import Floats, Observation

FRAME_EVERY_TICKS = 3


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    frame_ticks: list[int]
    observations: list[Observation]  # one for each frame tick
    keypoints: Floats  # [frames, 2]: the named block, in pixels (x, y)
    executed: Floats  # [ticks, axes]: what the arm was sent, mistakes included
    labels: Floats  # [ticks, axes]: what the expert would have sent
    slipped: NDArray[np.bool_]  # [ticks]: where the mistake was more than jitter


class Disturbance:
    """The mistakes that a late or imprecise policy makes: jitter, pauses, a bad aim, leaving without the block."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.jitter_rad = rng.choice([0.0, 0.002, 0.005, 0.01])
        self.slip_rate = rng.choice([0.0, 0.02, 0.05])  # per tick
        self.slip, self.slip_ticks, self.misjudge = "", 0, np.zeros(2)
        self.slipped: list[bool] = []  # For each tick so far.

    def apply(self, world: Conveyor, label: Floats) -> Floats:
        if self.slip_ticks == 0:
            self._maybe_slip(world)
        action = label.copy()
        self.slipped.append(self.slip_ticks > 0)
        if self.slip_ticks > 0:
            self.slip_ticks -= 1
            if self.slip == "pause":
                return np.append(world.data.ctrl, float(world.suction))
            if world.held is None:
                action = expert_action(world, self.misjudge, assume_held=self.slip == "leave")
        action[:4] += self.rng.normal(0, self.jitter_rad, 4)
        return action

    def _maybe_slip(self, world: Conveyor) -> None:
        about_to_seal = world.suction and world.held is None and cup_position(world.data.ctrl)[2] < GRASP_Z + 0.025
        if about_to_seal and self.rng.random() < 2 * self.slip_rate:
            self.slip, self.slip_ticks = "leave", int(self.rng.integers(5, 16))
        elif self.rng.random() < self.slip_rate:
            self.slip = str(self.rng.choice(["pause", "aim"]))
            self.slip_ticks = int(self.rng.integers(2, 10 if self.slip == "pause" else 20))
            self.misjudge = self.rng.normal(0, 0.025, 2)


def demonstrate(world: Conveyor, seed: int, chunk_steps: int) -> Demonstration | None:
    """One episode, run a chunk past its end so that every frame has a whole chunk. None if the expert failed."""
    world.reset(seed)
    disturbance = Disturbance(np.random.default_rng([seed, 1]))
    frame_ticks, observations, keypoints, executed, labels = [], [], [], [], []
    ticks_left = chunk_steps
    while ticks_left:
        outcome = world.outcome() if ticks_left == chunk_steps else "success"
        if outcome not in (None, "success") or world.held not in (None, world.task.colour):
            return None
        if outcome is not None:
            ticks_left -= 1
        elif world.ticks == 0 or (world.ticks + seed) % FRAME_EVERY_TICKS == 0:
            frame_ticks.append(world.ticks)
            observations.append(world.observe())
            keypoints.append(world.camera.project(world.block_position(world.task.colour)))
        labels.append(expert_action(world))
        executed.append(disturbance.apply(world, labels[-1]))
        world.send_action(executed[-1])
    return Demonstration(
        frame_ticks=frame_ticks,
        observations=observations,
        keypoints=np.array(keypoints),
        executed=np.array(executed),
        labels=np.array(labels),
        slipped=np.array(disturbance.slipped),
    )
