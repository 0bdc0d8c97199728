"""A simulator and policies small enough to reason about. Tests also name them as `toys:NAME`."""

import numpy as np

from vla_runtime.contracts import Axis, Observation, PolicySpec, RobotSpec


class Rail:
    """A carriage that goes exactly where it is sent. Its state also tells the tick."""

    spec = RobotSpec(
        rate_hz=30,
        axes=(Axis("x", -500, 500, max_step=50), Axis("fan", -1, 1, "velocity")),
        state_names=("x", "tick"),
        cameras={},
    )
    length_ticks = 120

    def __init__(self):
        self.reset(0)

    def reset(self, seed, task=None):
        self.sent = []

    def observe(self):
        x = self.sent[-1][0] if self.sent else -3.0
        return Observation(images={}, state=np.array([x, len(self.sent)]), task="go")

    def send_action(self, action):
        self.sent.append(action.tolist())

    def outcome(self):
        return "success" if len(self.sent) >= self.length_ticks else None

    def render(self):
        return np.zeros((40, 60, 3), np.uint8)


class ShortRail(Rail):
    length_ticks = 15


class Clockwork:
    """Sends the carriage to x = the tick that each step is meant for."""

    spec = PolicySpec(rate_hz=30, action_names=("x", "fan"), state_names=("x", "tick"), cameras={}, chunk_steps=16)

    def __init__(self):
        self.prefixes = {}

    def check_task(self, task):
        pass

    def predict(self, observation, prefix):
        tick = int(observation.state[1])
        self.prefixes[tick] = prefix.tolist()
        return np.stack([tick + np.arange(16.0), np.full(16, 0.5)], axis=1)


class Chatty(Clockwork):
    def predict(self, observation, prefix):
        print("thinking")
        return super().predict(observation, prefix)


class So101(Clockwork):
    """Sends every joint a little beyond its range."""

    NAMES = tuple(
        f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
    )
    spec = PolicySpec(rate_hz=30, action_names=NAMES, state_names=NAMES, cameras={"top": (48, 64)}, chunk_steps=16)

    def predict(self, observation, prefix):
        return np.tile([0.2 if name.endswith(".vel") else 105.0 for name in self.NAMES], (16, 1))


class LeKiwi(So101):
    NAMES = (*(f"arm_{name}" for name in So101.NAMES), "x.vel", "y.vel", "theta.vel")
    spec = PolicySpec(rate_hz=30, action_names=NAMES, state_names=NAMES, cameras={"front": (48, 64)}, chunk_steps=16)
