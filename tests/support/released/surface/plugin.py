"""A user's package, written against release 0.1.0. It has one class for each protocol, and only the public imports."""

import numpy as np
from transformers import LlamaConfig, LlamaForCausalLM
from vla_policies.codecs.bins import BinCodec

from vla_runtime.contracts import Axis, Observation, PolicySpec, Prompt, RobotSpec


class Carriage:
    spec = RobotSpec(rate_hz=30, axes=(Axis("angle", -90, 90, max_step=2),), state_names=("angle",), cameras={})
    angle = 0.0

    def observe(self):
        return Observation(state=np.array([self.angle]), task="turn")

    def send_action(self, action):
        self.angle = float(action[0])


class Turntable(Carriage):
    def observe(self):
        return Observation(state=np.array([self.angle]))

    def connect(self):
        pass

    def disconnect(self, release):
        pass


class Dial(Carriage):
    ticks = 0

    def reset(self, seed, task=None):
        self.angle = 0.0
        self.ticks = 0

    def send_action(self, action):
        super().send_action(action)
        self.ticks += 1

    def outcome(self):
        if self.angle >= 5:
            return "success"
        return "timeout" if self.ticks >= 20 else None

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Turning:
    spec = PolicySpec(rate_hz=30, action_names=("angle",), state_names=("angle",), cameras={}, chunk_steps=8)

    def check_task(self, task):
        pass


class Alone(Turning):
    def predict(self, observation, prefix):
        return np.full((8, 1), 10.0)


class Batched(Turning):
    def new_memory(self):
        return []

    def predict_batch(self, requests, memories):
        return [np.full((8, 1), request.observation.state[0] + 10) for request in requests]


class Spelt(Turning):
    """Every one of its bins is beyond the goal, so any weights will do."""

    def __init__(self):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.decoder = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).eval()
        self.codec = BinCodec([10], [20], 8, 8, first_id=4)

    def prompt(self, observation):
        return Prompt(rows=[1, 3])
