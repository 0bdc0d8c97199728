"""A flow policy's two transformers, on the same operations and weights as our decoder."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.base import BatchBuffer, Ops
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.weights import Linear, Weights


@dataclass(frozen=True, kw_only=True)
class PrefixTransformer:
    """Its only result is what it leaves in the cache."""

    weights: Weights
    # Where the expert attends across, these replace a layer's keys and values by the expert's view of them.
    projections: dict[int, tuple[Linear, Linear]] = field(default_factory=dict)

    @property
    def layer_count(self) -> int:
        return len(self.weights.layers)

    def forward(self, batch: BatchBuffer, sensed: Tensor, cache: KVCache, slots: Tensor) -> None:
        """The token -1 - k stands for row k of `sensed`. `slots` says where each row's keys go."""
        ops = batch.ops
        tokens = batch.tokens
        words = self.weights.embedding[tokens.clamp(min=0)].float() * self.weights.architecture.embedding_scale
        stream = torch.where(tokens[:, None] < 0, sensed[(-1 - tokens).clamp(min=0)], words)
        delta = None
        for index, layer in enumerate(self.weights.layers):
            qkv = layer.qkv(ops.add_norm(stream, delta, layer.attention_norm))
            ops.rotate_and_cache(index, qkv, layer.qk_norm)
            if index < self.layer_count - 1:
                attended = ops.attend(index, qkv, None)
                gate_up = layer.gate_up(ops.add_norm(stream, layer.output(attended), layer.mlp_norm))
                delta = layer.down(ops.gate(gate_up))
            for cached, project in zip(cache.layer(index), self.projections.get(index, ()), strict=False):
                projected = project(cached[:, slots].transpose(0, 1).flatten(1))
                cached.index_copy_(1, slots, projected.view(len(slots), len(cached), -1).transpose(0, 1))


@dataclass(frozen=True, kw_only=True)
class ActionExpert:
    """The denoising step reaches it through tables that are computed at load, with a last row for time 0.

    In pi0.5 the norms are such tables, float32 [steps + 1, 3, hidden]: a scale, a shift, and a gate for the block that
    follows. In pi0 and SmolVLA, `step_biases` is.
    """

    weights: Weights  # Its head gives the velocity. Like the three products below, it is float32.
    cache_layers: list[int]  # For each layer: the prefix's layer whose keys it reads.
    cross_layers: frozenset[int] = frozenset()  # Those of the prefix's layers at which it sees no keys of its own.
    is_causal: bool = False
    action_in: Linear
    step_biases: Tensor | None = None  # [steps + 1, hidden]. They are added after `action_in`, before `action_mlp`.
    action_mlp: Linear | None = None
    state_in: Linear | None = None  # It makes a row that comes before the actions'.

    @property
    def state_rows(self) -> int:
        return int(self.state_in is not None)

    @property
    def has_cross_attention(self) -> bool:
        return bool(self.cross_layers)

    def forward(self, own: BatchBuffer, cross: BatchBuffer, points: Tensor, steps: Tensor, states: Tensor) -> Tensor:
        """The velocity at `points`, [chunks, actions, axes]. `steps` is [chunks, actions]."""
        stream = self._embed(points, steps, states).flatten(0, 1)
        norm = _Norms(own.ops, stream, steps.flatten())
        delta = None
        for index, layer in zip(self.cache_layers, self.weights.layers, strict=True):
            ops = cross.ops if index in self.cross_layers else own.ops
            qkv = layer.qkv(norm.after(delta, layer.attention_norm))
            ops.rotate_and_cache(index, qkv, layer.qk_norm)
            attended = ops.attend(index, qkv, None)
            gate_up = layer.gate_up(norm.after(layer.output(attended), layer.mlp_norm))
            delta = layer.down(ops.gate(gate_up))
        velocities: Tensor = self.weights.head(norm.after(delta, self.weights.final_norm).float())
        return velocities.view(len(points), -1, points.shape[2])[:, self.state_rows :]

    def _embed(self, points: Tensor, steps: Tensor, states: Tensor) -> Tensor:
        rows: Tensor = self.action_in(points)
        if self.step_biases is not None and self.action_mlp is not None:
            rows = self.action_mlp(F.silu(rows + self.step_biases[steps]))
        if self.state_in is not None:
            rows = torch.cat([self.state_in(states)[:, None], rows], dim=1)
        return rows


class _Norms:
    """Adds each block's output to the stream, through the gate that the norm before that block gave."""

    def __init__(self, ops: Ops, stream: Tensor, steps: Tensor) -> None:
        self._ops = ops
        self._stream = stream
        self._steps = steps
        self._last: Tensor | None = None

    def after(self, delta: Tensor | None, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._ops.add_norm(self._stream, delta, weight)
        last = weight if self._last is None else self._last
        self._last = weight
        return self._ops.add_adaptive_norm(self._stream, delta, last, weight, self._steps)
