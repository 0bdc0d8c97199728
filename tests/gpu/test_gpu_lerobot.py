"""LeRobot's flow policies in real graphs, against LeRobot's own chunks on the CPU. They need the lerobot extra."""

from functools import partial

import pytest
from cuda_support import needs_gpu

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
import torch
from lerobot_cases import (
    TWO,
    Case,
    Robots,
    assert_continues_as_lerobot,
    assert_rounds_as_little_as_lerobot,
    mixed_requests,
)

from vla_runtime.engine.loading import load_policy

pytestmark = needs_gpu
SAVERS = {"pi0": tiny.save_pi, "pi05": partial(tiny.save_pi, kind="pi05"), "smolvla": tiny.save_smolvla}


@pytest.fixture(params=SAVERS)
def load(request, tmp_path, caplog):
    folder = SAVERS[request.param](tmp_path / "checkpoint", cameras=TWO)

    def load(dtype, tolerance):
        with tiny.small_gemma():
            policy = load_policy(str(folder), {"tolerance": tolerance}, device="cuda:0", dtype=dtype)
            assert "slower" not in caplog.text
            return Case(folder, policy, tiny.Original(folder))

    return load


def test_chunks_are_lerobots_in_batches_and_windows_of_several_sizes(load):
    case = load(torch.float32, 1e-9)
    for count, depth in ((7, 0), (1, 0), (3, 2), (2, 0)):
        requests = (3 * mixed_requests(case.policy.spec))[-count:]
        for request, chunk in zip(requests, Robots(case.policy, requests, depth).chunks(requests), strict=True):
            assert_continues_as_lerobot(case, request, chunk)


def test_bfloat16_is_about_as_near_to_float32_as_lerobots(load):
    assert_rounds_as_little_as_lerobot(load(torch.bfloat16, 0.0))
