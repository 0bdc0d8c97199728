"""Gymnasium environments and policies small enough to reason about. Importing this registers `toy/Puck-v0`."""

from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from vla_runtime.common.clock import VirtualClock, ticks_to_ns
from vla_runtime.common.compatibility import Layout, check_observation, check_robot
from vla_runtime.contracts import PolicySpec
from vla_runtime.control.controller import Pacing
from vla_runtime.control.safety import Limits
from vla_runtime.rollout.episodes import play
from vla_runtime.rollout.simulators import prepare_simulator
from vla_runtime.rollout.virtual_link import VirtualLink


class Puck(gymnasium.Env):
    """Moves by its action. The cameras are told apart by their grey level, and their top row is white."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, cameras=(), low=-1.0, judge="is_success", says=None, render_mode=None):
        self.cameras, self.judge, self.says, self.render_mode = cameras, judge, says, render_mode
        self.action_space = spaces.Box(low, 1.0, (2,))
        anywhere, picture = spaces.Box(-100, 100, (2,)), spaces.Box(0, 255, (12, 16, 3), np.uint8)
        pixels = {"pixels": spaces.Dict(dict.fromkeys(cameras, picture))} if cameras else {}
        self.observation_space = spaces.Dict({"at": anywhere, "goal": anywhere} | pixels)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(2, 9, (2, 2)).astype(np.float32)
        self.over = False
        return self.seen(), {"instruction": self.says} if self.says else {}

    def step(self, action):
        assert not self.over
        assert action.dtype == np.float32
        self.at = self.at + action
        distance = float(np.linalg.norm(self.goal - self.at))
        self.over = distance < 0.01
        return self.seen(), -distance, self.over, False, {self.judge: self.over} if self.judge else {}

    def seen(self):
        pixels = {name: np.full((12, 16, 3), 10 * index, np.uint8) for index, name in enumerate(self.cameras, 1)}
        for picture in pixels.values():
            picture[0] = 255
        return {"at": self.at, "goal": self.goal.copy()} | ({"pixels": pixels} if pixels else {})

    def render(self):
        return np.full((30, 40, 3), 77, np.uint8)


gymnasium.register("toy/Puck-v0", entry_point="toy_envs:Puck", max_episode_steps=40)


def spec(actions=2, state=0, scene=0, cameras=None, **fields):
    """As a checkpoint that names nothing gives it."""
    state_names = ("",) * state + tuple(f"environment_state.{index}" for index in range(scene))
    fields = {"rate_hz": 0, "action_names": ("",) * actions, "state_names": state_names, "chunk_steps": 8} | fields
    return PolicySpec(cameras=cameras or {}, **fields)


class Homing:
    """Reads the puck and its goal, and gets there in a straight line from where the prefix leaves it."""

    spec = spec(state=4)

    def check_task(self, task):
        pass

    def predict(self, observation, prefix):
        left, actions = observation.state[2:] - observation.state[:2] - prefix.sum(0), list(prefix)
        while len(actions) < self.spec.chunk_steps:
            actions.append(left / max(np.linalg.norm(left) / 0.5, 1))
            left = left - actions[-1]
        return np.array(actions)


class Circling(Homing):
    """For PushT: from a picture's brightness and the agent's position, so that both must arrive unchanged."""

    spec = spec(state=2, cameras={"image": (96, 96)})

    def predict(self, observation, prefix):
        angles = observation.images["image"].mean() + np.arange(self.spec.chunk_steps) / 4
        return (observation.state + 256) / 2 + 80 * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def needs(module):
    return pytest.mark.skipif(find_spec(module) is None, reason=f"{module} is not installed")


def make(env, policy, mapping=None, **options):
    simulator = prepare_simulator(env, options, mapping or {})(policy)
    if policy is not None:
        check_observation(check_robot(policy, simulator.spec), simulator.observe())
    return simulator


def run(simulator, engine, seeds=(0,), delay_ticks=0, **pacing):
    clock, delay_ns = VirtualClock(), ticks_to_ns(delay_ticks, simulator.spec.rate_hz)
    link = VirtualLink(engine, "go", clock, delay_ns, Layout.of(simulator.spec))
    return list(play(simulator, link, clock, Pacing(expected_delay_ns=delay_ns, **pacing), seeds))


def at_rest(simulator):
    return Limits(simulator.spec).at_rest(simulator.observe().state)
