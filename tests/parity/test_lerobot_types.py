"""Every type of LeRobot's runs as in its own loop, or is refused with the reason."""

import sys
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
import tiny_types
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.chunk import ChunkPolicySpec
from lerobot.policies.flux3.configuration_flux3 import Flux3Config
from lerobot.policies.flux3.modeling_flux3 import Flux3Policy
from lerobot.policies.flux3.processor_flux3 import ActionHistoryUnnormalizerProcessorStep
from tiny_groot import HORIZON, save_groot
from tiny_lerobot import Original, random_request
from verdicts import verdict
from vla_policies.denoising import noise_seed
from vla_policies.lerobot import family, loading, types

from vla_runtime import InputError, inspect_policy
from vla_runtime.engine.loading import load_policy


def chunk_of(policy, request):
    return policy.predict_batch([request], [policy.new_memory()])[0]


def test_every_type_in_lerobots_registry_has_one_verdict():
    kinds = [types.TOKEN_TYPES, types.BATCHED_TYPES, types.STEPPED_TYPES, types.WATCHING_TYPES, types.PROVED_TYPES]
    ours = [kind for group in kinds for kind in group if kind != "vla0"]
    known = PreTrainedConfig.get_known_choices()
    assert sorted(ours) == sorted(kind for kind, config in known.items() if config.__module__.startswith("lerobot."))


@pytest.mark.parametrize(
    ("settings", "played"), [({"relative": True}, HORIZON), ({"embodiment": "libero_sim"}, 8)], ids=str
)
def test_groot_gives_lerobots_chunk_at_its_embodiments_length(tmp_path, settings, played):
    folder = save_groot(tmp_path / "checkpoint", **settings)
    assert inspect_policy(str(folder))["problems"] == ()
    policy = load_policy(str(folder))
    assert (policy.spec.chunk_steps, policy.spec.replan_steps) == (HORIZON, played)
    request = random_request(policy.spec, 1)
    ours = chunk_of(policy, request)
    np.testing.assert_allclose(ours, Original(folder).chunk(request, noise_seed(0, request)), atol=1e-4)
    if "embodiment" in settings:
        moved = str((tmp_path / "base").rename(tmp_path / "moved"))
        assert "--policy-option backbone=" in verdict(folder)
        again = load_policy(str(folder), {"replan_steps": 12, "backbone": moved})
        assert again.spec.replan_steps == 12
        assert np.array_equal(chunk_of(again, request), ours)
        (tmp_path / "moved").rename(tmp_path / "base")
    (statistics := tmp_path / "stats.json").write_text("{}")
    assert "steps of its own" in inspect_policy(str(folder), statistics=str(statistics))["problems"][0]
    if "relative" in settings:
        assert np.abs(ours - request.observation.state)[:, :2].max() <= 0.5 + 1e-5


def assert_runs_as_its_loop(folder, options=None, **changes):
    policy = load_policy(str(folder), options)
    request = random_request(policy.spec, 1)
    original = Original(folder, **changes)
    torch.manual_seed(noise_seed(0, request))
    theirs = [original.step(request.observation) for _ in range(policy.spec.replan_steps)]
    assert np.ptp(theirs, axis=0).min() > 1e-3
    np.testing.assert_allclose(chunk_of(policy, request)[: len(theirs)], theirs, atol=1e-4)
    return policy.spec


def test_nat_vla_runs_as_in_lerobots_loop(tmp_path):
    folder = tiny_types.save_nat_vla(tmp_path / "checkpoint")
    assert verdict(folder) == ""
    assert assert_runs_as_its_loop(folder).chunk_steps == 8


def test_xvla_is_given_neither_its_empty_camera_nor_one_that_is_left_out(tmp_path):
    cameras = {"top": (64, 64), "wrist": (64, 64)}
    folder = tiny_types.save_xvla(tmp_path / "checkpoint", cameras=cameras, empty_cameras=1)
    assert family.describe(folder).spec.cameras == cameras
    assert list(assert_runs_as_its_loop(folder, {"cameras": "top"}).cameras) == ["top"]


def test_evo1_has_the_axes_that_its_postprocessor_leaves(tmp_path):
    folder = tiny_types.save_evo1(tmp_path / "checkpoint", postprocess_action_dim=2, empty_cameras=1)
    spec = assert_runs_as_its_loop(folder)
    assert (len(spec.action_names), list(spec.cameras)) == (2, ["top"])


def test_a_type_whose_own_precision_fails_on_a_cpu_runs_in_float32(tmp_path):
    folder = tiny_types.save_lingbot_vla(tmp_path / "checkpoint")
    assert_runs_as_its_loop(folder, dtype=torch.float32)
    with pytest.raises(InputError, match=r"in LeRobot's own loop too .* another --device or --dtype"):
        load_policy(str(folder), dtype=torch.bfloat16)


def test_a_further_model_on_the_trainers_computer_is_named(tmp_path):
    folder = tiny.save_act(tmp_path, cameras={}, scene=2)
    tiny.edit_json(folder / "config.json", {"type": "vla_jepa", "jepa_encoder_name": "/home/user/vjepa"})
    assert "jepa_encoder_name in" in str(family.describe(folder).problems[0])
    tiny.edit_json(folder / "config.json", {"jepa_encoder_name": str(tmp_path)})
    assert family.describe(folder).problems == ()


def test_a_package_that_lerobot_would_miss_only_at_the_first_chunk_is_named_at_once(tmp_path, monkeypatch):
    folder = tiny.save_act(tmp_path, cameras={}, scene=2)
    tiny.edit_json(folder / "config.json", {"type": "groot"})
    monkeypatch.setitem(sys.modules, "tree", None)
    with pytest.raises(InputError, match="pip install dm-tree") as refusal:
        load_policy(str(folder))
    assert verdict(folder) == str(refusal.value)


class SmallFlux(PreTrainedPolicy):
    """It has flux3's settings, processors and loop, around a network of one layer."""

    config_class = Flux3Config
    name = "flux3"
    reset = Flux3Policy.reset
    select_action = Flux3Policy.select_action
    forward = get_optim_params = None

    def __init__(self, config, **_):
        super().__init__(config)
        self.layer = torch.nn.Linear(3, 3)
        self.reset()

    def predict_action_chunk(self, batch, **_):
        return self.layer(batch[tiny.STATE].mean(1))[:, None] + torch.linspace(0, 1, 32)[:, None]


@pytest.fixture
def save_flux(tmp_path, monkeypatch):
    for module in (tiny, loading):
        monkeypatch.setattr(module, "get_policy_class", lambda _: SmallFlux)
    spans = {"q01": [-1.0] * 3, "q99": [1.0] * 3}
    usual = {"normalization_stats": {"state": spans, "action": spans}, "camera_layout": "single"}
    return lambda **settings: tiny.save_policy(tmp_path, "flux3", **usual | settings)


def test_flux3_with_absolute_actions_and_a_history_runs_as_in_lerobots_loop(save_flux):
    folder = save_flux(action_representation="absolute", n_obs_steps=3)
    policy = load_policy(str(folder))
    request = random_request(policy.spec, 1)
    original = Original(folder)
    for observation in request.history:
        original.step(observation)
    original.policy.drop_queued_actions()
    theirs = [original.step(request.observation) for _ in range(32)]
    np.testing.assert_allclose(chunk_of(policy, request), theirs, atol=1e-5)


def test_flux3_with_deltas_is_refused_from_its_settings_and_would_fail_its_proof(save_flux, monkeypatch):
    folder = str(save_flux())
    assert "must see every tick's command" in inspect_policy(folder)["problems"][0]
    monkeypatch.setattr(family, "refusal", lambda _: None)
    with pytest.raises(InputError, match=r"cannot be run a chunk at a time: at tick 1 .* where LeRobot's loop gives"):
        load_policy(folder)


def test_whole_chunks_that_add_up_from_one_to_the_next_are_refused(save_flux, monkeypatch):
    folder = save_flux(action_representation="absolute")
    monkeypatch.setattr(SmallFlux, "chunk_inference_spec", lambda _: ChunkPolicySpec(32, 32))
    assert load_policy(str(folder)).spec.chunk_steps == 32

    def adding(step, deltas):
        sums = getattr(step, "total", 0) + deltas.reshape(1, -1, 3).cumsum(1)
        step.total = sums[:, -1:]
        return sums.reshape(deltas.shape)

    monkeypatch.setattr(ActionHistoryUnnormalizerProcessorStep, "action", adding)
    with pytest.raises(InputError, match="each chunk builds on the last"):
        load_policy(str(folder))


def test_a_datasets_statistics_are_refused_for_relative_actions(tmp_path):
    folder = tiny.save_pi(tmp_path / "checkpoint", use_relative_actions=True)
    (statistics := tmp_path / "stats.json").write_text("{}")
    assert "its actions are relative" in inspect_policy(str(folder), statistics=str(statistics))["problems"][0]


def watching(self, batch):
    return Flux3Policy.select_action(self, batch) + batch[tiny.STATE][:, -1]


@pytest.mark.parametrize(
    ("name", "method", "cause"),
    [
        ("select_action", watching, "at tick 1"),
        ("predict_action_chunk", lambda *_, **__: torch.zeros(1, 5, 3), "planned 5 steps"),
        ("predict_action_chunk", lambda *_, **__: torch.full((1, 32, 3), torch.nan), "give nan"),
    ],
)
def test_a_type_that_does_not_equal_its_own_loop_is_refused_at_load(save_flux, monkeypatch, name, method, cause):
    folder = save_flux(action_representation="absolute")
    monkeypatch.setattr(SmallFlux, name, method)
    with pytest.raises(InputError, match=cause):
        load_policy(str(folder))


@pytest.mark.parametrize("save", [tiny.save_vqbet, tiny.save_tdmpc, tiny.save_multi_task_dit])
def test_the_types_that_are_tested_would_pass_the_proof_too(tmp_path, monkeypatch, save):
    folder = str(save(tmp_path / "checkpoint"))
    trusted = load_policy(folder)
    monkeypatch.setattr("vla_policies.lerobot.stepped.STEPPED_TYPES", ())
    request = random_request(trusted.spec, 1)
    assert np.array_equal(chunk_of(load_policy(folder), request), chunk_of(trusted, request))


def test_smolvla_names_frames_that_were_padded_as_openpi_pads_them(tmp_path, caplog):
    policy = load_policy(str(tiny.save_smolvla(tmp_path / "checkpoint")))
    request = random_request(policy.spec, 1, size=(48, 64))
    for rows, warnings in [((0, 0), 0), ((16, 0), 0), ((8, 8), 1), ((8, 8), 1)]:
        frame = np.pad(request.observation.images["top"], (rows, (0, 0), (0, 0)))
        chunk_of(policy, replace(request, observation=replace(request.observation, images={"top": frame})))
        assert caplog.text.count("resize_with_pad") == warnings
