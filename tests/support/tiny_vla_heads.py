"""Trains a head for a tiny token VLA, as a user would, on the few scenes whose answers the VLA knows."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from tiny_vlas import Case, actions_of, engine_for, open_session, request, run_together

from vla_runtime import train_drafter
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import Axis, PolicySpec, RobotSpec
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.training import fitting


@dataclass
class Slideshow:
    """A simulator whose episode shows one of a case's observations for one tick."""

    case: Case
    policy: PolicySpec

    def __post_init__(self):
        self.reset(0)
        self.spec = RobotSpec(
            rate_hz=self.policy.rate_hz or 30,
            axes=tuple(Axis(name or f"a{i}", -99, 99, "delta") for i, name in enumerate(self.policy.action_names)),
            state_names=tuple(name or f"s{i}" for i, name in enumerate(self.policy.state_names)),
            cameras={name: image.shape[:2] for name, image in self.seen.images.items()},
        )

    def reset(self, seed, task=None):
        self.seen = self.case.observations[seed % len(self.case.observations)]
        self.has_acted = False

    def observe(self):
        return self.seen

    def send_action(self, action):
        self.has_acted = True

    def outcome(self):
        return "success" if self.has_acted else None

    def render(self):
        return next(iter(self.seen.images.values()))


def check_head(case, out, **options):
    """The head changes no token, and saves passes."""
    spec = engine_for(case.folder, **options).spec
    policy = {"policy": str(case.folder), "policy_options": options, "device": "cpu", "dtype": "float32"}
    scenes = {"env": "tiny_vla_heads:Slideshow", "env_options": {"case": case, "policy": spec}}
    tokens = sum(len(answer.tokens) for answer in case.answers)
    with patch.object(fitting, "LEARNING_RATE", 0.1):  # All the samples make one batch, so there are only 40 steps.
        train_drafter(**policy, **scenes, out=out, tokens=tokens, epochs=40)
    engine = PolicyRunner.load(EngineOptions(**policy, draft=str(out)))
    sessions = [open_session(engine, observation, 6) for observation in case.observations]
    requests = [request(observation, axes=len(spec.action_names)) for observation in case.observations]
    engine.tokens.stats.clear()
    for (tokens, pieces), answer in zip(run_together(engine, sessions, requests), case.answers, strict=True):
        assert tokens == answer.tokens
        np.testing.assert_allclose(actions_of(pieces), answer.actions, atol=1e-5)
    accepted = [count for (name, _, count) in engine.tokens.stats.drafts.elements() if name == "head"]
    assert np.mean(accepted) > 1
