"""A transformer's sizes and weights, in the form in which the back ends read them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Module):
    """A matrix product in a back end's own format. It can stand in for torch's layer in a transformers model."""

    weight_bytes: int


class TorchLinear(Linear):
    """torch's own product, which on a GPU is cuBLAS's."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.weight_bytes = weight.nbytes

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    gelu: bool = False  # The MLP's gate is the tanh form of GELU, as in Gemma. Otherwise it is SiLU.
    qk_norm: bool = False  # Each head of the queries and keys is normalised, as in Qwen 3.
    embedding_scale: float = 1.0

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    """The norms' weights are float32, whatever the model's dtype is."""

    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [2, head_dim]: for the queries, then for the keys.
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    window: int | None


class Rope:
    """Rotary position embeddings, as a table that grows with the longest sequence."""

    def __init__(self, frequencies: Tensor, scale: float = 1.0, axes: Tensor | None = None) -> None:
        self._frequencies = frequencies  # float32 [head_dim / 2], in radians for each position.
        self._scale = scale
        self.axes = axes  # int64 [head_dim / 2]: whether a frequency follows time, height or width, as in Qwen-VL.
        self._table = frequencies.new_empty(0, 2 * len(frequencies))

    def table(self, length: int) -> Tensor:
        """float32 [at least `length`, head_dim]: each position's cosines, then its sines."""
        if length > self._table.shape[0]:
            positions = torch.arange(1 << (length - 1).bit_length(), device=self._frequencies.device)
            angles = positions[:, None].float() * self._frequencies
            self._table = torch.cat([angles.cos(), angles.sin()], dim=1) * self._scale
        return self._table


@dataclass(frozen=True, kw_only=True)
class Weights:
    architecture: Architecture
    embedding: Tensor  # [vocabulary, hidden]
    rope: Rope
    layers: list[LayerWeights]
    final_norm: Tensor
    head: Linear

    @property
    def linears(self) -> list[Linear]:
        in_layers = [linear for w in self.layers for linear in (w.qkv, w.output, w.gate_up, w.down)]
        return [*in_layers, self.head]
