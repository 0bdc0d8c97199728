"""A fingerprint changes with whatever decides a policy's actions, and with nothing else."""

import shutil
from types import SimpleNamespace

import numpy as np
import torch

from vla_runtime.common import checkpoints
from vla_runtime.config import EngineOptions
from vla_runtime.engine.fingerprint import fingerprint

FACTORY = EngineOptions(policy="mine:load")


def test_a_checkpoint_is_known_by_its_files_wherever_they_lie(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "model.safetensors").write_bytes(b"weights")
    (first / "config.json").write_text("{}")
    second = shutil.copytree(first, tmp_path / "second")
    (second / "README.md").write_text("Notes change no action.")
    digests = [checkpoints.digest(first), checkpoints.digest(second)]
    for name in ("model.safetensors", "config.json"):
        (second / name).write_text("other")
        digests.append(checkpoints.digest(second))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_a_factorys_policy_is_known_by_its_numbers():
    def policy(bias=0.0, gain=1.0, offset=0.0, path="here"):
        network = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
        torch.nn.init.constant_(network.weight, 1)
        torch.nn.init.constant_(network.bias, bias)
        return SimpleNamespace(parts={"network": network}, gain=gain, offsets=[np.array([offset])], path=path)

    same = {fingerprint(FACTORY, one) for one in (policy(), policy(path="there"))}
    others = {fingerprint(FACTORY, one) for one in (policy(bias=1), policy(gain=2.0), policy(offset=1.0))}
    assert (len(same), len(same | others)) == (1, 4)


def test_options_count_and_speculation_does_not():
    def of(**options):
        return fingerprint(EngineOptions(policy="mine:load", **options), SimpleNamespace(fingerprint="v1"))

    assert of() == of(speculation="off")
    assert of() != of(policy_options={"steps": 5})
    assert of() != fingerprint(FACTORY, SimpleNamespace(fingerprint="v2"))
