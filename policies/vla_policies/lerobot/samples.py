"""Checkpoints with random weights, for benchmarks. LeRobot builds and saves them, and nothing is downloaded."""

import importlib
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from tokenizers import Tokenizer, models, pre_tokenizers

from vla_policies.lerobot import pi
from vla_policies.lerobot.saved import ACTION, STATE
from vla_runtime.common.overrides import overridden

CAMERAS = ("top", "wrist")
JOINTS = 6
FRAME = (480, 640)
TINY_FRAME = (224, 224)
TINY_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_VOCABULARY = 272
# LeRobot's defaults are the published sizes. The tiny ones keep the published numbers of tokens and of steps.
TINY_SETTINGS: dict[str, dict[str, Any]] = {
    "act": {"dim_model": 32, "n_heads": 2, "dim_feedforward": 64, "n_encoder_layers": 1, "use_vae": False},
    "diffusion": {"down_dims": (16, 32), "use_separate_rgb_encoder_per_camera": False},
}
# These are the sizes of SmolVLM2-500M, which is SmolVLA's backbone.
SMOLVLM_TEXT = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "head_dim": 64,
    "vocab_size": 49280,
}
SMOLVLM_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
TINY_TEXT = TINY_LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": TINY_VOCABULARY}


class Sample:
    def __init__(self, kind: str, tiny: bool) -> None:
        self.frame = TINY_FRAME if tiny else FRAME
        self._kind = kind
        self._tiny = tiny
        self._network_class = get_policy_class(kind)
        # A benchmark that measures loading should find the code already imported.
        importlib.import_module("vla_policies.lerobot.assembly")

    def sized(self) -> AbstractContextManager[None]:
        """The checkpoint is saved and loaded in here."""
        return small_gemma(patch=14) if self._tiny and self._kind.startswith("pi") else nullcontext()

    def save(self, folder: Path, device: str) -> None:
        """The weights are made on the device, which for a GPU is far quicker."""
        inputs = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *self.frame)) for name in CAMERAS}
        inputs[STATE] = PolicyFeature(FeatureType.STATE, (JOINTS,))
        outputs = {ACTION: PolicyFeature(FeatureType.ACTION, (JOINTS,))}
        settings = self._settings(folder / "backbone")
        config = make_policy_config(
            self._kind, input_features=inputs, output_features=outputs, device=device, **settings
        )
        torch.manual_seed(0)
        with torch.device(device), redirect_stdout(io.StringIO()):  # LeRobot prints, and the output may be JSON.
            network = self._network_class(config)
        if self._kind == "smolvla":  # A trained one has its backbone's dtype.
            network.model.vlm_with_expert.to(torch.bfloat16)
        for parameter in network.parameters():
            if not parameter.any():  # Norms that start at zero would shut a pi0.5's expert out.
                torch.nn.init.normal_(parameter, std=0.02)
        statistics = {key: _statistics(feature) for key, feature in (inputs | outputs).items()}
        for part in (network, *make_pre_post_processors(config, dataset_stats=statistics)):
            part.save_pretrained(folder)

    def _settings(self, backbone: Path) -> dict[str, Any]:
        if self._kind == "smolvla":
            text, vision = (TINY_TEXT, TINY_LAYERS) if self._tiny else (SMOLVLM_TEXT, SMOLVLM_VISION)
            save_smolvlm(backbone, text, vision | {"image_size": 512, "patch_size": 16}, scale_factor=4)
            return {"vlm_model_name": str(backbone), "num_vlm_layers": 2 if self._tiny else 16}
        if self._kind.startswith("pi"):
            save_tokenizer(backbone)
            return {"text_tokenizer_name": str(backbone), "dtype": torch.bfloat16}
        return {"pretrained_backbone_weights": None} | (TINY_SETTINGS[self._kind] if self._tiny else {})


def _statistics(feature: Any) -> dict[str, torch.Tensor]:
    shape = (3, 1, 1) if feature.type is FeatureType.VISUAL else feature.shape
    values = {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0, "q01": -1.0, "q99": 1.0}
    return {part: torch.full(shape, value) for part, value in values.items()}


def save_tokenizer(folder: Path) -> Any:
    """It has a token for each byte, so its prompts are longer than a trained one's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    marks = {
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "image_token": "<image>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token="<pad>", extra_special_tokens=marks
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_smolvlm(folder: Path, text: dict[str, Any], vision: dict[str, Any], scale_factor: int) -> None:
    """A backbone's settings and processor, without weights."""
    settings = {"text_config": text | {"model_type": "llama"}, "vision_config": vision, "scale_factor": scale_factor}
    transformers.SmolVLMConfig.from_dict(settings | {"pad_token_id": 0, "image_token_id": 1}).save_pretrained(folder)
    images = transformers.SmolVLMImageProcessor()
    videos = transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(images, save_tokenizer(folder), videos).save_pretrained(folder)


@contextmanager
def small_gemma(patch: int) -> Iterator[None]:
    """The sizes of pi0 and pi0.5 are written in LeRobot's code. In here they are tiny."""

    def shrunk(model_class: Any) -> Callable[..., Any]:
        def make(config: Any) -> Any:
            config.get_text_config().update({"vocab_size": TINY_VOCABULARY, "initializer_range": 0.2})
            if vision := getattr(config, "vision_config", None):
                vision.update(TINY_LAYERS | {"patch_size": patch, "projection_dim": 32, "num_attention_heads": 16})
            return model_class(config=config)

        return make

    with ExitStack() as stack:
        stack.enter_context(overridden(pi, "VISION", replace(pi.VISION, width=32, mlp_width=64, layers=2, patch=patch)))
        stack.enter_context(overridden(pi, "VOCABULARY", TINY_VOCABULARY))
        for name in ("pi0", "pi05"):
            module = importlib.import_module(f"lerobot.policies.{name}.modeling_{name}")
            sizes = module.GemmaConfig(width=32, depth=2, mlp_dim=64, num_heads=2, num_kv_heads=1, head_dim=16)
            stack.enter_context(overridden(module, "get_gemma_config", lambda _, sizes=sizes: sizes))
            for part in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
                stack.enter_context(overridden(module, part, shrunk(getattr(module, part))))
        yield
