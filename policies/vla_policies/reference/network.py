"""The reference network: image, instruction and state become a prompt, and a stock Llama writes the chunk."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from vla_policies.reference.config import ReferenceConfig

HEATMAP_STRIDE_PX = 4
CONTEXT_WIDTH = 384
WORD_MAXIMUM_MEAN = 1.5  # of the largest among a sentence's unit normal embeddings; subtracted to centre it


def fourier(values: Tensor, octaves: int) -> Tensor:
    """[...] in -1..1 -> [..., 2 * octaves]."""
    angles = values[..., None] * (torch.pi / 4 * 2.0 ** torch.arange(octaves, device=values.device))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Locator(nn.Module):
    """Finds what the instruction names: the words choose a filter over convolutional features."""

    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
        )
        self.filter = nn.EmbeddingBag(len(config.words) + 1, 32, mode="max", padding_idx=0)

    def heatmap(self, images: Tensor, words: Tensor) -> Tensor:
        """uint8 [batch, height, width, 3] and ids [batch, words] -> logits [batch, rows, columns]."""
        pixels = images.permute(0, 3, 1, 2).float() / 64 - 2
        weights = self.filter(words) - WORD_MAXIMUM_MEAN
        return torch.sum(self.features(pixels) * weights[:, :, None, None], dim=1)

    @staticmethod
    def keypoint(heatmap: Tensor) -> Tensor:
        """The heatmap's centre of mass, [batch, 2]: x and y, from -1 to 1 across the image."""
        weights = heatmap.flatten(1).softmax(dim=1).view_as(heatmap)
        profiles = weights.sum(dim=1), weights.sum(dim=2)
        centres = [(torch.arange(p.shape[1], device=p.device) * 2 + 1) / p.shape[1] - 1 for p in profiles]
        return torch.stack([p @ centre for p, centre in zip(profiles, centres, strict=True)], dim=1)


class Prompter(nn.Module):
    """Fuses keypoint, instruction and state into one token, and one more for each axis."""

    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.hidden = config.hidden
        self.words = nn.EmbeddingBag(len(config.words) + 1, 32, mode="max", padding_idx=0)
        self.state_mean = nn.Buffer(torch.tensor(config.state_mean), persistent=False)
        self.state_std = nn.Buffer(torch.tensor(config.state_std), persistent=False)
        self.fuse = nn.Sequential(
            nn.Linear(2 * 8 + 32 + len(config.state_names), CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, (1 + len(config.action_names)) * config.hidden),
        )

    def forward(self, keypoint: Tensor, words: Tensor, state: Tensor, pose: Tensor) -> Tensor:
        """`pose` [batch, axes, hidden] is the measured pose embedded as action tokens: the step before the first."""
        senses = [
            2 * fourier(keypoint, 4).flatten(1),
            self.words(words) - WORD_MAXIMUM_MEAN,
            (state - self.state_mean) / self.state_std,
        ]
        context = self.fuse(torch.cat(senses, dim=1)).unflatten(1, (-1, self.hidden)).to(pose.dtype)
        return torch.cat([context[:, :1], context[:, 1:] + pose], dim=1)


class ReferenceNetwork(nn.Module):
    def __init__(self, config: ReferenceConfig) -> None:
        super().__init__()
        self.locator = Locator(config)
        self.prompter = Prompter(config)
        axes = len(config.action_names)
        llama = {
            "vocab_size": axes * config.bins,
            "hidden_size": config.hidden,
            "intermediate_size": config.intermediate,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "max_position_embeddings": 1 + axes * (1 + config.chunk_steps),
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
            "bos_token_id": None,
            "eos_token_id": None,
        }
        self.decoder = LlamaForCausalLM(LlamaConfig.from_dict(llama))
