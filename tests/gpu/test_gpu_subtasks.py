"""pi0.5's subtask, and the chunk that acts on it, in graphs against the torch back end."""

import numpy as np
import pytest

pytest.importorskip("lerobot")

import torch
from cuda_support import needs_gpu
from lerobot_cases import Robots
from tiny_lerobot import small_gemma
from tiny_subtasks import DARK, LIGHT, request_in, save_pi05

from vla_runtime.engine.loading import load_policy

pytestmark = needs_gpu


def test_subtasks_and_their_chunks_equal_torchs(tmp_path, caplog):
    folder, _, _ = save_pi05(tmp_path)
    options = {"subtask": "wait", "subtask_every_s": 0}
    actions = []
    for backend, device in (("cuda", "cuda:0"), ("torch", "cpu")):
        with small_gemma():
            policy = load_policy(str(folder), options, device=device, dtype=torch.float32, engine_backend=backend)
        requests = [request_in(light, policy.spec, 32) for light in (False, True, True)]
        robots = Robots(policy, requests)
        pieces = robots.ask(requests) + robots.ask(requests[::-1])
        assert [piece.subtask for piece in pieces] == [DARK, LIGHT, LIGHT, LIGHT, LIGHT, DARK]
        actions.append([piece.actions for piece in pieces])
    assert "slower" not in caplog.text
    np.testing.assert_allclose(*actions, atol=2e-2)
