"""The reference network: image, instruction and state become a prompt, and a stock Llama writes the chunk."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from vla_policies.reference.config import ReferenceConfig

FEATURES = 32
KEYPOINT_OCTAVES = 4
CONTEXT_WIDTH = 384
WORD_MAXIMUM_MEAN = 1.5  # of the largest among a sentence's unit normal embeddings; subtracted to centre it


def fourier(values: Tensor, octaves: int) -> Tensor:
    """[...] in -1..1 -> [..., 2 * octaves]."""
    angles = values.unsqueeze(-1) * _frequencies(octaves, values.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


# These constants serve training too, which cannot use a tensor that was made in inference mode.
@cache
@torch.inference_mode(False)
def _frequencies(octaves: int, device: torch.device) -> Tensor:
    return torch.pi / 4 * 2.0 ** torch.arange(octaves, device=device)


@cache
@torch.inference_mode(False)
def _cell_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """[rows * columns, 2]: x and y, from -1 to 1 across the image."""
    y, x = ((torch.arange(cells, device=device) * 2 + 1) / cells - 1 for cells in (rows, columns))
    return torch.stack([x.repeat(rows), y.repeat_interleave(columns)], dim=1)


def shrink(image: Tensor, shape: tuple[int, int]) -> Tensor:
    """uint8 [height, width, 3], on the CPU. Training and running must shrink alike."""
    if image.shape[:2] == shape:
        return image
    pixels = image.contiguous()[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, shape, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


class Locator(nn.Module):
    """Finds keypoints in each camera's image: for each, the words choose a filter over convolutional features."""

    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.features: nn.Module = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, FEATURES, 3, padding=1),
            nn.ReLU(),
        )
        self.filter_shape = max(len(config.cameras), 1), config.keypoints, FEATURES
        width = self.filter_shape[0] * config.keypoints * FEATURES
        self.filter = nn.EmbeddingBag(len(config.words) + 1, width, mode="max", padding_idx=0)
        # With no words, every keypoint would get the same filter.
        self.wordless = None if config.words else nn.Parameter(torch.randn(width))

    def forward(self, images: Sequence[Tensor], words: Tensor) -> Tensor:
        """A batch of images for each camera -> x and y of each keypoint, [batch, 2 * cameras * keypoints]."""
        return self.locate(images, self.filters(words))

    def filters(self, words: Tensor) -> Tensor:
        """Ids [batch, words] -> [cameras, batch, keypoints, features]."""
        filters: Tensor = self.filter(words) + (-WORD_MAXIMUM_MEAN if self.wordless is None else self.wordless)
        return filters.view(len(words), *self.filter_shape).transpose(0, 1)

    def locate(self, images: Sequence[Tensor], filters: Tensor) -> Tensor:
        found = [self.keypoints(self.heatmaps(batch, filters[camera])) for camera, batch in enumerate(images)]
        return torch.cat(found, dim=1).flatten(1) if found else filters.new_zeros(filters.shape[1], 0)

    def heatmaps(self, images: Tensor, filters: Tensor) -> Tensor:
        """One camera's bytes, [batch, height, width, 3], and filters -> logits [batch, keypoints, rows, columns]."""
        features = self.features(images.permute(0, 3, 1, 2).float() / 64 - 2)
        return torch.bmm(filters, features.flatten(2)).view(*filters.shape[:2], *features.shape[2:])

    @staticmethod
    def keypoints(heatmaps: Tensor) -> Tensor:
        """Each heatmap's centre of mass, [batch, keypoints, 2]: x and y, from -1 to 1 across the image."""
        return heatmaps.flatten(2).softmax(dim=2) @ _cell_centres(*heatmaps.shape[2:], heatmaps.device)


class Prompter(nn.Module):
    """Fuses keypoints, instruction and state into one token, and one more for each axis."""

    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.hidden = config.hidden
        self.words = nn.EmbeddingBag(len(config.words) + 1, 32, mode="max", padding_idx=0)
        self.state_mean = nn.Buffer(torch.tensor(config.state_mean), persistent=False)
        self.state_std = nn.Buffer(torch.tensor(config.state_std), persistent=False)
        self.keypoint_mean = nn.Buffer(torch.tensor(config.keypoint_mean), persistent=False)
        self.keypoint_std = nn.Buffer(torch.tensor(config.keypoint_std), persistent=False)
        self.measured = nn.Buffer(torch.tensor([[c is not None] for c in config.pose_columns]), persistent=False)
        self.fuse = nn.Sequential(
            nn.Linear(len(config.keypoint_mean) * 2 * KEYPOINT_OCTAVES + 32 + len(config.state_names), CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, (1 + len(config.action_names)) * config.hidden),
        )

    def forward(self, keypoints: Tensor, words: Tensor, state: Tensor, pose: Tensor) -> Tensor:
        """`pose` [batch, axes, hidden] is the measured pose embedded as action tokens: the step before the first."""
        return self.combine(keypoints, self.instruction(words), state, pose)

    def instruction(self, words: Tensor) -> Tensor:
        embedded: Tensor = self.words(words)
        return embedded - WORD_MAXIMUM_MEAN

    def combine(self, keypoints: Tensor, instruction: Tensor, state: Tensor, pose: Tensor) -> Tensor:
        senses = [
            2 * fourier((keypoints - self.keypoint_mean) / self.keypoint_std, KEYPOINT_OCTAVES).flatten(1),
            instruction,
            (state - self.state_mean) / self.state_std,
        ]
        context = self.fuse(torch.cat(senses, dim=1)).view(len(pose), -1, self.hidden).to(pose.dtype)
        prompt: Tensor = context + F.pad(pose * self.measured, (0, 0, 1, 0))
        return prompt


class ReferenceNetwork(nn.Module):
    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.locator = Locator(config)
        self.prompter = Prompter(config)
        axes = len(config.action_names)
        llama = {
            "vocab_size": config.token_count,
            "hidden_size": config.hidden,
            "intermediate_size": config.intermediate,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "max_position_embeddings": 1 + axes + config.most_chunk_tokens,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
            "bos_token_id": None,
            "eos_token_id": None,
        }
        self.decoder = LlamaForCausalLM(LlamaConfig.from_dict(llama))
