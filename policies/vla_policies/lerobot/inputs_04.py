"""Gives pi0, pi0.5 and SmolVLA the inputs that they were trained on in LeRobot 0.4."""

from typing import Any

import torch
import torch.nn.functional as F
from lerobot.policies.common.vla_utils import resize_with_pad_torch
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from lerobot.processor import ObservationProcessorStep
from torch import Tensor

from vla_policies.lerobot.releases import BAR, PROMPT_STATE_WIDTH
from vla_policies.lerobot.saved import STATE
from vla_policies.lerobot.smolvla import position_ids
from vla_runtime.models.flow import Senses


def adapt_preprocessor(preprocessor: Any, config: Any) -> None:
    if config.type in ("pi0", "pi05"):
        steps = [
            PaddedStatePrompt() if isinstance(step, Pi05PrepareStateTokenizerProcessorStep) else step
            for step in preprocessor.steps
        ]
        preprocessor.steps = [*steps, Letterbox(config)]


def shift_patches(network: Any) -> None:
    """For SmolVLA on LeRobot's network."""

    def embed(module: Any, _: Any, inputs: dict[str, Tensor], __: Tensor) -> Tensor:
        patches = module.patch_embedding(inputs["pixel_values"])
        rows, columns = patches.shape[2:]
        ids = position_ids(rows, columns, module.num_patches_per_side, shifted=True, device=patches.device)
        embedded: Tensor = patches.flatten(2).transpose(1, 2) + module.position_embedding(ids)
        return embedded

    tower = network.model.vlm_with_expert.get_vlm_model().vision_model
    tower.embeddings.register_forward_hook(embed, with_kwargs=True)


class PaddedStatePrompt(Pi05PrepareStateTokenizerProcessorStep):  # type: ignore[misc]
    def __call__(self, transition: dict[str, Any]) -> Any:
        observation = transition["observation"]
        padding = (0, max(PROMPT_STATE_WIDTH - observation[STATE].shape[-1], 0))
        padded = observation | {STATE: F.pad(observation[STATE], padding)}
        return super().__call__(transition | {"observation": padded}) | {"observation": observation}


class Letterbox(ObservationProcessorStep):  # type: ignore[misc]
    """LeRobot's network leaves a frame alone if it already has the network's size."""

    def __init__(self, config: Any) -> None:
        self._keys = list(config.image_features)
        self._size = tuple(config.image_resolution)

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        for key in observation.keys() & self._keys:
            frames = observation[key]
            resized = resize_with_pad_torch(frames, *self._size)
            observation[key] = _fill_bars(resized, frames.shape[2], frames.shape[3], BAR)
        return observation

    def transform_features(self, features: Any) -> Any:
        return features


class DarkBars:
    """The same for our own transformer, which resizes the frames itself."""

    def __init__(self, senses: Senses) -> None:
        self._senses = senses
        self.rows = senses.rows
        self.rows_after_tokens = senses.rows_after_tokens
        self.pixel_shape = senses.pixel_shape

    def pixels(self, frames: Tensor) -> Tensor:
        return _fill_bars(self._senses.pixels(frames), frames.shape[1], frames.shape[2], 2 * BAR - 1)

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        return self._senses.encode(pixels, states)


def _fill_bars(pixels: Tensor, frame_height: int, frame_width: int, value: float) -> Tensor:
    """`pixels` is [frames, 3, height, width], with frames of the given size fitted into its centre."""
    height, width = pixels.shape[2:]
    ratio = max(frame_width / width, frame_height / height)
    rows = int(frame_height / ratio)
    columns = int(frame_width / ratio)
    top = (height - rows) // 2
    left = (width - columns) // 2
    picture = (..., slice(top, top + rows), slice(left, left + columns))
    filled = torch.full_like(pixels, value)
    filled[picture] = pixels[picture]
    return filled
