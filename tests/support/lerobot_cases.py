"""Robots that ask our engine for chunks, and LeRobot's own chunks to compare with."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from lerobot.policies import RTCConfig, reanchor_relative_rtc_prefix
from lerobot.processor import (
    NormalizerProcessorStep,
    RelativeActionsProcessorStep,
)
from safetensors.numpy import load_file
from tiny_lerobot import Original, random_request, small_gemma
from vla_policies.denoising import noise_seed

from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.engine.policy import PolicyRunner

TWO = {"top": (32, 48), "left_wrist": (32, 48)}
RELATIVE = {"use_relative_actions": True, "action_feature_names": ["pan", "lift", "gripper"]}
TASKS = ("stack the cubes", "go", "wipe the table with the sponge")


@dataclass
class Case:
    folder: object
    policy: object
    original: Original

    def assert_same(self, ours, theirs):
        assert self.distance(ours, theirs) < 1e-4

    def distance(self, ours, theirs):
        """In normalised units: the tiny checkpoints' std is also half of each of their ranges."""
        (file,) = self.folder.glob("policy_postprocessor*.safetensors")
        return np.abs((ours - theirs) / load_file(file)["action.std"]).max()

    def assert_is_lerobots(self, ours, request):
        theirs = self.original.chunk(request, noise_seed(0, request))
        assert ours.shape == (self.policy.spec.chunk_steps, 3)
        self.assert_same(ours[: len(theirs)], theirs)  # LeRobot's Diffusion keeps only the steps that it plays


def robot_for(request):
    return RobotSpec(
        rate_hz=30,
        axes=tuple(Axis(name, -9, 9) for name in RELATIVE["action_feature_names"]),
        state_names=("pan", "lift", "gripper", "environment_state.0", "environment_state.1")[
            : len(request.observation.state)
        ],
        cameras={name: image.shape[:2] for name, image in request.observation.images.items()},
    )


class Robots:
    """Sessions of one engine, which ask together."""

    def __init__(self, policy, requests, speculation="auto"):
        self.engine = PolicyRunner(policy, speculation, clock=lambda: 0)
        self.sessions = [self.engine.open_session("go", robot_for(request)) for request in requests]

    def ask(self, requests):
        """The pieces, by robot. One that has None does not ask."""
        for session, request in zip(self.sessions, requests, strict=True):
            if request is not None:
                self.engine.submit(session, request)
        pieces = {}
        while self.engine.busy:
            pieces |= dict(self.engine.step())
        return [pieces.get(session) for session in self.sessions]

    def chunks(self, requests):
        pieces = self.ask(requests)
        assert [piece.fault for piece in pieces if piece and piece.fault] == []
        return [piece and piece.actions for piece in pieces]


@contextmanager
def batch_sizes(policy):
    sizes = []
    preprocess = policy._preprocess

    def counted(requests, memories):
        sizes.append(len(requests))
        return preprocess(requests, memories)

    with patch.object(policy, "_preprocess", counted):
        yield sizes


def lerobots_rtc(original, request, left_over):
    """LeRobot's guided chunk for one robot; `left_over` is in the robot's units."""
    relative = next((step for step in original.pre.steps if isinstance(step, RelativeActionsProcessorStep)), None)
    normaliser = next(step for step in original.pre.steps if isinstance(step, NormalizerProcessorStep))
    left_over, state = (torch.tensor(own, dtype=torch.float32) for own in (left_over, request.observation.state))
    if relative is None or not relative.enabled:
        left_over = normaliser({"action": left_over})["action"]
    else:
        left_over = reanchor_relative_rtc_prefix(left_over, state, relative, normaliser, "cpu")
    delay = len(request.prefix)
    horizon = max(original.config.rtc_config.execution_horizon, delay)
    keywords = {"prev_chunk_left_over": left_over, "inference_delay": delay, "execution_horizon": horizon}
    return original.chunk(request, noise_seed(0, request), **keywords)[delay:]


@contextmanager
def guided(original, **settings):
    original.config.rtc_config = RTCConfig(**settings)
    original.policy.init_rtc_processor()
    try:
        yield original
    finally:
        original.config.rtc_config = None


def mixed_requests(spec):
    """Three robots, with different prompts, sizes of frame and delays."""
    delays = (0, 2, 5)
    sizes = ((40, 56), (64, 24), (32, 32))
    return [
        random_request(spec, seed, 3, np.full((delay, 3), 2.0 + seed), task, size)
        for seed, (delay, task, size) in enumerate(zip(delays, TASKS, sizes, strict=True))
    ]


def assert_continues_as_lerobot(case, request, chunk):
    if not len(request.prefix):
        case.assert_is_lerobots(chunk, request)
        return
    is_trained = len(request.prefix) <= getattr(case.original.config, "rtc_training_max_delay", 0)
    with guided(case.original, mode="trained" if is_trained else "guided") as original:
        case.assert_same(chunk, lerobots_rtc(original, request, request.prefix))


def assert_rounds_as_little_as_lerobot(case):
    """The policy was loaded in bfloat16."""
    with small_gemma():
        halved = Original(case.folder)
    if case.original.config.type == "smolvla":  # So LeRobot builds it, when it loads the backbone's weights.
        halved.policy.model.vlm_with_expert.to(torch.bfloat16)
    else:
        halved.policy.model.paligemma_with_expert.to_bfloat16_for_selected_params(torch.bfloat16)
    requests = [random_request(case.policy.spec, seed) for seed in range(8)]
    exact, theirs = (np.stack([own.chunk(r, noise_seed(0, r)) for r in requests]) for own in (case.original, halved))
    ours = np.stack(Robots(case.policy, requests).chunks(requests))
    assert 0 < np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(theirs - exact)
