"""Recorded vision passes against the plain calls. A subclass gives `device` and `recording_device`."""

from dataclasses import replace

import numpy as np
import pytest
import tiny_vlas
import torch
import transformers
from safetensors.torch import save_file
from vla_policies.openvla.eyes import TOWERS, Eyes
from vla_policies.pi0_fast import network as pi0_fast
from vla_policies.reference import policy as reference
from vla_policies.vlm import family as vlm
from vla_policies.vlm.recipe import MODEL_TYPES

from vla_runtime.backends.base import completed
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.engine.loading import network_for
from vla_runtime.models.graphs import recorder_on
from vla_runtime.models.vision import VisionTower

MANIFEST = {
    "format_version": 1,
    "family": "vlm",
    "chunk_steps": 2,
    "cameras": {"top": [40, 56]},
    "codec": {"type": "integers", "bins": 100},
    "action": {"names": ["lift"], "low": [0], "high": [1]},
}


def assert_close(ours, expected):
    """cuDNN rounds a convolution's float32 inputs, and may choose another algorithm for a recording."""
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)


def openvla_eyes(device):
    """Two blocks of width 32 in each tower, over four patches."""
    linears = {"projector.fc1": (32, 64), "projector.fc2": (32, 32), "projector.fc3": (32, 32)}
    shapes = {}
    for tower in TOWERS:
        linears[f"{tower}.patch_embed.proj"] = (32, 3, 14, 14)
        shapes |= {f"{tower}.pos_embed": (1, 4, 32), f"{tower}.cls_token": (1, 1, 32), f"{tower}.reg_token": (1, 4, 32)}
        for block in (f"{tower}.blocks.{index}" for index in range(2)):
            linears |= {f"{block}.{name}": (32, 32) for name in ("attn.proj", "mlp.fc1", "mlp.fc2")}
            linears |= {f"{block}.attn.qkv": (96, 32), f"{block}.norm1": (32,), f"{block}.norm2": (32,)}
            shapes |= {f"{block}.{name}.scale_factor": (32,) for name in ("ls1", "ls2")}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    settings = {
        "tvf_do_letterbox": False,
        "tvf_resize_params": [{"size": [28, 28], "interpolation": 3}] * 2,
        "tvf_crop_params": [{"output_size": [28, 28]}] * 2,
        "tvf_normalize_params": [{"mean": [mean] * 3, "std": [0.3] * 3} for mean in (0.4, 0.6)],
    }
    torch.manual_seed(0)
    return Eyes({name: 0.2 * torch.randn(shape).to(device) for name, shape in shapes.items()}, settings, 1)


def pi0_fast_network(folder, device):
    torch.manual_seed(0)
    text = transformers.GemmaModel(transformers.GemmaConfig(**tiny_vlas.TEXT | {"head_dim": 16}))
    sizes = tiny_vlas.VISION | {"num_attention_heads": pi0_fast.VISION_HEADS, "vision_use_head": False}
    parts = {
        "model.language_model": text,
        "model.vision_tower": transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes)),
        "model.multi_modal_projector.linear": torch.nn.Linear(32, 32),
        "lm_head": torch.nn.Linear(32, text.config.vocab_size, bias=False),
    }
    weights = {
        f"{pi0_fast.PREFIX}{part}.{name}": weight
        for part, module in parts.items()
        for name, weight in module.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors")
    return pi0_fast.Network(folder, str(device), torch.float32)


class VisionChecks:
    @pytest.fixture
    def counter(self, device, recording_device):
        return CountingDevice(device, recording_device)

    @staticmethod
    def check(counter, call, inputs, record):
        """All results are kept until the end, since a later replay must not overwrite an earlier one's."""
        with torch.inference_mode():
            expected = [call(given) for given in inputs]
            assert (expected[0] - expected[1]).abs().max() > 0.05
            record(recorder_on(counter))
            counter.counts.clear()
            for ours, plain in zip([call(given) for given in inputs], expected, strict=True):
                assert_close(ours, plain)
        assert counter.counts == {"replays": len(inputs)}

    @pytest.mark.parametrize("kind", MODEL_TYPES)
    def test_a_users_model(self, device, counter, tmp_path, monkeypatch, kind):
        for part in tiny_vlas.stock_vlm(kind):
            part.save_pretrained(tmp_path)
        wording = {"text": "<image>{task}", "chat": False} if kind == "paligemma" else {}
        tiny_vlas.write_json(tmp_path / "vla_policy.json", MANIFEST | {"prompt": wording})
        policy = vlm.load(tmp_path, device=str(device), dtype=torch.float32)
        first, second, _ = tiny_vlas.observations(["top"])
        second = replace(second, task=first.task)
        other_size = tiny_vlas.observations(["top"], size=(120, 60))[0]
        expected = policy.prompt(other_size).rows

        def load(record):
            monkeypatch.setattr("vla_runtime.engine.loading.recorder_for", lambda *_: record)
            with torch.inference_mode(False):
                network_for(policy, "torch")

        self.check(counter, lambda observation: policy.prompt(observation).rows, [first, second], load)
        assert_close(policy.prompt(other_size).rows, expected)

    def test_the_reference_policy(self, device, counter):
        """The frames are made up, because the simulator is not part of the engine extra."""
        policy = reference.load(device=str(device))
        blank = blank_observation(policy.spec, "put the red block in the left bin")
        random = np.random.default_rng(0)
        noise = {name: random.integers(0, 256, frame.shape, np.uint8) for name, frame in blank.images.items()}
        observations = [blank, replace(blank, images=noise)]
        self.check(counter, policy.prompt, observations, policy.record_vision)

    def test_openvla(self, device, counter):
        eyes = openvla_eyes(device)
        frames = [observation.images["top"] for observation in tiny_vlas.observations(["top"])]
        self.check(counter, eyes, frames[:2], lambda record: eyes.record(record, frames[2]))

    def test_pi0_fast(self, device, counter, tmp_path):
        network = pi0_fast_network(tmp_path, device)
        pixels = torch.randn(2, 3, 3, network.side, network.side).to(device).unbind()
        self.check(counter, lambda given: network.see(given), pixels, lambda record: network.record_vision(record, 3))

    def test_a_text_models_tower(self, device, counter, monkeypatch):
        def load(record):
            monkeypatch.setattr("vla_runtime.models.vision.recorder_for", lambda *_: record)
            towers.append(VisionTower(tiny_vlas.stock_vlm("smolvlm")[0], TorchBackend(device, torch.float32)))

        towers = []
        load(None)
        self.check(counter, lambda tile: completed(towers[-1].encode(tile)), torch.randn(2, 3, 32, 32).unbind(), load)

    @pytest.mark.parametrize("problem", ["could not be recorded", "differs from the plain call"])
    def test_a_call_that_cannot_be_replayed_says_so_and_still_works(self, device, counter, caplog, problem):
        """Afterwards the device must still record."""
        settings = {"scale": 2.0}

        def function(x):
            if problem == "could not be recorded":
                return x * x.sum().item()
            settings["scale"] += 1  # A graph keeps the value that it was recorded with.
            return x * settings["scale"]

        record = recorder_on(counter)
        ones = torch.ones(3, device=device)
        assert record(function, ones) is function
        assert problem in caplog.text
        negate = record(torch.neg, ones)
        assert negate is not torch.neg
        assert negate(2 * ones).tolist() == [-2] * 3
