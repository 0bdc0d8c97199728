"""The network as it is trained. The engine reads its weights into our own transformer, as it does pi0.5's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vla_policies.reference.network import CONTEXT_WIDTH, KEYPOINT_OCTAVES, Locator, fourier
from vla_policies.reference_flow.config import FlowConfig
from vla_runtime.models.expert_reading import time_waves
from vla_runtime.models.reader import ROPE_BASE

SENSED_ROWS = 4
PERIODS = (0.1, 4.0)  # The shortest and the longest of the waves that tell the expert the time.
EPS = 1e-6


class Sensing(nn.Module):
    """The reference policy's locator finds the named block. An MLP makes rows of that place and the state."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.locator = Locator(config)
        self.state_mean = nn.Buffer(torch.tensor(config.state_mean), persistent=False)
        self.state_std = nn.Buffer(torch.tensor(config.state_std), persistent=False)
        self.fuse = nn.Sequential(
            nn.Linear(len(config.keypoint_mean) * 2 * KEYPOINT_OCTAVES + len(config.state_names), CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, SENSED_ROWS * config.hidden),
        )

    def forward(self, keypoints: Tensor, states: Tensor) -> Tensor:
        senses = [2 * fourier(keypoints, KEYPOINT_OCTAVES).flatten(1), (states - self.state_mean) / self.state_std]
        rows: Tensor = self.fuse(torch.cat(senses, dim=1))
        return rows.view(len(states), SENSED_ROWS, -1)


class PlainNorm(nn.RMSNorm):
    def modulate(self, x: Tensor, conditions: Tensor, given: Tensor) -> tuple[Tensor, Tensor | float]:
        return self(x), 1.0


class AdaptiveNorm(nn.Module):
    def __init__(self, hidden: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.dense = nn.Linear(hidden, 3 * hidden)
        nn.init.zeros_(self.dense.weight)
        nn.init.zeros_(self.dense.bias)
        nn.init.ones_(self.dense.bias[2 * hidden :])

    def modulate(self, x: Tensor, conditions: Tensor, given: Tensor) -> tuple[Tensor, Tensor | float]:
        """`conditions` is [batch + 1, hidden], and its last row is for the given actions. Also returns the gate."""
        modulations = self.dense(conditions)
        scale, shift, gate = torch.where(given[..., None], modulations[-1], modulations[:-1, None]).chunk(3, dim=-1)
        return F.rms_norm(x, x.shape[-1:], eps=self.eps) * (1 + scale) + shift, gate


class Layer(nn.Module):
    """All query heads share one key head, as in Gemma."""

    def __init__(self, config: FlowConfig, norm: type[PlainNorm] | type[AdaptiveNorm]) -> None:
        super().__init__()
        hidden = config.hidden
        self.head_dim = hidden // config.heads
        self.input_layernorm = norm(hidden, EPS)
        self.post_attention_layernorm = norm(hidden, EPS)
        outputs = {"q_proj": hidden, "k_proj": self.head_dim, "v_proj": self.head_dim, "o_proj": hidden}
        self.self_attn = nn.ModuleDict({name: nn.Linear(hidden, width, bias=False) for name, width in outputs.items()})
        self.mlp = nn.ModuleDict(
            {name: nn.Linear(hidden, config.intermediate, False) for name in ("gate_proj", "up_proj")}
        )
        self.mlp["down_proj"] = nn.Linear(config.intermediate, hidden, bias=False)

    def keys_and_values(self, normed: Tensor, positions: Tensor) -> Tensor:
        """[2, batch, 1, rows, head_dim]"""
        keys = _rotate(self.self_attn["k_proj"](normed)[:, None], positions)
        return torch.stack([keys, self.self_attn["v_proj"](normed)[:, None]])

    def attend(self, normed: Tensor, positions: Tensor, keys_and_values: Tensor, seen: Tensor) -> Tensor:
        queries = _rotate(self.self_attn["q_proj"](normed).unflatten(2, (-1, self.head_dim)).transpose(1, 2), positions)
        keys, values = keys_and_values
        scores = queries.flatten(1, 2) @ keys[:, 0].mT * self.head_dim**-0.5
        attended = (scores.masked_fill(~seen[:, None], -torch.inf).softmax(dim=2) @ values[:, 0]).view(queries.shape)
        output: Tensor = self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        return output

    def feed_forward(self, normed: Tensor) -> Tensor:
        output: Tensor = self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))
        return output


class Stack(nn.Module):
    norm: AdaptiveNorm  # Only the expert has one at its end.

    def __init__(self, config: FlowConfig, norm: type[PlainNorm] | type[AdaptiveNorm]) -> None:
        super().__init__()
        self.stack = [Layer(config, norm) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.stack)


class FlowTransformer(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        hidden = config.hidden
        self.sensing = Sensing(config)
        self.embed_tokens = nn.Embedding(len(config.words) + 1, hidden)
        self.prefix = Stack(config, PlainNorm)
        self.expert = Stack(config, AdaptiveNorm)
        self.expert.norm = AdaptiveNorm(hidden, EPS)
        self.time_mlp_in = nn.Linear(hidden, hidden)
        self.time_mlp_out = nn.Linear(hidden, hidden)
        self.action_in_proj = nn.Linear(len(config.action_names), hidden)
        self.action_out_proj = nn.Linear(hidden, len(config.action_names))

    def forward(self, sensed: Tensor, words: Tensor, points: Tensor, times: Tensor, given: Tensor) -> Tensor:
        """The velocity at `points`. `words` is padded with 0 at its end, and `given` marks the actions that are."""
        seen = F.pad(words > 0, (SENSED_ROWS, 0), value=True)
        caches = self._prefix(torch.cat([sensed, self.embed_tokens(words)], dim=1), seen)
        positions = seen.sum(dim=1, keepdim=True) + torch.arange(points.shape[1], device=points.device)
        seen = F.pad(seen, (0, points.shape[1]), value=True)
        waves = time_waves(F.pad(times, (0, 1)), sensed.shape[2], *PERIODS)
        conditions = F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(waves))))
        x = self.action_in_proj(points)
        for layer, cache in zip(self.expert.stack, caches, strict=True):
            normed, gate = layer.input_layernorm.modulate(x, conditions, given)
            keys_and_values = torch.cat([cache, layer.keys_and_values(normed, positions)], dim=3)
            x = x + gate * layer.attend(normed, positions, keys_and_values, seen)
            normed, gate = layer.post_attention_layernorm.modulate(x, conditions, given)
            x = x + gate * layer.feed_forward(normed)
        velocity: Tensor = self.action_out_proj(self.expert.norm.modulate(x, conditions, given)[0])
        return velocity

    def _prefix(self, x: Tensor, seen: Tensor) -> list[Tensor]:
        positions = torch.arange(x.shape[1], device=x.device)[None]
        caches = []
        for layer in self.prefix.stack:
            normed = layer.input_layernorm(x)
            caches.append(layer.keys_and_values(normed, positions))
            if layer is not self.prefix.stack[-1]:
                x = x + layer.attend(normed, positions, caches[-1], seen)
                x = x + layer.feed_forward(layer.post_attention_layernorm(x))
        return caches


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE, for [batch, heads, rows, dim] and [batch, rows]."""
    half = x.shape[3] // 2
    angles = positions[:, None, :, None] * ROPE_BASE ** -(torch.arange(half, device=x.device) / half)
    low, high = x.chunk(2, dim=3)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], dim=3)
