"""Checkpoints that LeRobot 0.4, 0.5 and 0.6 saved act as they did in those releases."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("lerobot")

import older_inputs
import tiny_lerobot as tiny
from safetensors.numpy import save_file
from vla_policies.lerobot import coverage, family
from vla_policies.lerobot.flow import FlowPolicy
from vla_policies.lerobot.saved import FLOW_TYPES

from vla_runtime import inspect_policy
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.engine.loading import load_policy

OLDER = Path(older_inputs.__file__).with_name("older_lerobot")
RELEASES = ("0.4.4", "0.5.1", "0.6.1")
TOLERANCE = 1e-3  # One rounding of its weights moves the actions of the pi0 of 0.6.1 by 7e-5.
# These stand for train_config.json, of which only the presence of one key is read.
TRAINED_BY_04 = {"seed": 1000}
TRAINED_LATER = {"seed": 1000, "cudnn_deterministic": False}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    with tiny.small_gemma():
        yield tiny.save_smolvlm(tmp_path_factory.mktemp("backbone"))


def restore(release, kind, tmp_path):
    folder = shutil.copytree(OLDER / release / kind, tmp_path / kind)
    weights = older_inputs.draw_weights(json.loads((folder / "shapes.json").read_text()))
    save_file(weights, folder / "model.safetensors")
    return folder


def options_for(kind, backbone):
    return {"backbone" if kind == "smolvla" else "tokenizer": backbone} if kind in FLOW_TYPES else {}


def distance_from_release(policy, folder):
    """In the robot's units, of which a standard deviation has 2 to 5."""
    frame, state = older_inputs.frame_and_state()
    observation = Observation(images={"top": frame}, state=state.astype(float), task=older_inputs.TASK)
    history = (observation,) * policy.spec.history_ticks
    request = ChunkRequest(
        request_id=0, episode=0, tick=0, observation=observation, prefix=np.empty((0, 3)), history=history
    )
    (ours,) = policy.predict_batch([request], [policy.new_memory()])
    theirs = np.array(json.loads((folder / "chunk.json").read_text()))
    return np.abs(ours[: len(theirs)] - theirs).max()


@pytest.mark.parametrize(
    ("release", "kind"), [*product(RELEASES, ["act", "diffusion", *FLOW_TYPES]), ("0.4.4", "vqbet")]
)
def test_a_checkpoint_acts_as_in_the_release_that_saved_it(release, kind, backbone, tmp_path):
    folder = restore(release, kind, tmp_path)
    (folder / "train_config.json").write_text(json.dumps(TRAINED_BY_04 if release < "0.5" else TRAINED_LATER))
    options = options_for(kind, backbone)
    assert not inspect_policy(str(folder), **options)["problems"]
    policy = load_policy(str(folder), options)
    assert isinstance(policy, FlowPolicy) == (kind in FLOW_TYPES)
    assert distance_from_release(policy, folder) < TOLERANCE
    (folder / "model.safetensors").unlink()  # A ResNet takes 45 MB.


@pytest.mark.parametrize("kind", FLOW_TYPES)
def test_lerobots_network_gets_the_inputs_of_04_too_and_the_option_decides(kind, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(coverage, "uncovered", lambda _: "the test says so")
    folder = restore("0.4.4", kind, tmp_path)
    options = options_for(kind, backbone)
    assert distance_from_release(load_policy(str(folder), options | {"as_lerobot_04": True}), folder) < TOLERANCE
    assert distance_from_release(load_policy(str(folder), options | {"as_lerobot_04": False}), folder) > 0.01


def test_a_smolvla_whose_release_cannot_be_told_says_so(backbone, tmp_path, caplog):
    folder = restore("0.4.4", "smolvla", tmp_path)
    assert "as_lerobot_04=true" in family.describe(folder).facts["release"]
    load_policy(str(folder), {"backbone": backbone})
    assert "as_lerobot_04=true" in caplog.text
    (folder / "train_config.json").write_text(json.dumps(TRAINED_BY_04))
    assert "as in LeRobot 0.4" in family.describe(folder).facts["release"]
    tiny.edit_json(folder / "config.json", {"load_vlm_weights": True})
    assert "release" not in family.describe(folder).facts


def test_a_pi0_that_04_saved_and_may_not_have_trained_runs_as_in_later_releases(tmp_path):
    assert "as_lerobot_04=true" in family.describe(restore("0.4.4", "pi0", tmp_path)).facts["release"]


def test_a_pi0_of_050_is_told_from_one_of_044_by_its_weights(tmp_path):
    folder = restore("0.5.1", "pi0", tmp_path)
    shutil.copy(OLDER / "0.4.4/pi0/config.json", folder)  # The two releases have the same settings.
    assert "release" not in family.describe(folder).facts
