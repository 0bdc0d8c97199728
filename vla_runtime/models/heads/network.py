"""What EAGLE-3 and DFlash share: layers of our own transformer, fed from the target's hidden states."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.base import Backend, DraftBuffer, LayerOps
from vla_runtime.backends.batch import Batch, BlockTable
from vla_runtime.backends.cache import LayerShape, Taps, token_bytes
from vla_runtime.backends.choose import make_backend
from vla_runtime.backends.reference.sampler import hashed_noise
from vla_runtime.backends.weights import LayerWeights, Linear
from vla_runtime.errors import DecodeError
from vla_runtime.models import building
from vla_runtime.models.heads.config import HeadCheckpoint
from vla_runtime.models.loading import AnyNetwork

WIDTH = 4  # A draft has so many candidates at each level.


@dataclass(frozen=True)
class Noise:
    """The target samples with noise that its seed fixes, so a head that adds the same can foresee the draw."""

    keys: Tensor  # int64 [sequences, levels]
    temperatures: Tensor  # float32 [sequences]. A greedy sequence has 0.


class HeadNetwork(ABC):
    """Entry t of its cache stands for the target's state at token t. A draft goes on from the sequence's last entry."""

    levels: tuple[int, ...]  # The depths to which it can draft.
    is_sequential: bool  # A candidate follows one of the level before it. Otherwise it may follow any.
    draft_rows: int  # Each sequence's rows in the batches of `draft_batches`.

    def __init__(self, checkpoint: HeadCheckpoint, target: AnyNetwork, backend: Backend) -> None:
        self.config = checkpoint.config
        self.backend = backend
        self._tensors = checkpoint.tensors
        if (sizes := building.architecture_of(self.config.layer)) is None:
            raise DecodeError("The head's layers are of a kind that our transformer does not cover.")
        if self.config.is_foreign and target.weights is None and len(target.windows) in self.config.taps:
            raise DecodeError(
                "The head reads what leaves the model's last layer, and a model that runs in transformers' layers "
                "gives that only after its final norm. Train a head for it with `vla train drafter`."
            )
        self._target = target
        own_table = self._tensors.get("embed_tokens.weight")
        embedding = (
            target.embedding if own_table is None else own_table.to(backend.device, target.embedding.dtype, copy=True)
        )
        offsets = self._tensors.get("d2t")
        self._readout = self._tensors.get("lm_head.weight")
        if self._readout is None and target.weights is None:
            # In transformers' layers, a model's readout may have more rows than its embedding, or fewer.
            self._readout = target.readout()[1][: target.vocabulary]
        vocabulary = target.vocabulary if self._readout is None else len(self._readout)
        if vocabulary < WIDTH:
            raise DecodeError(f"The head has {vocabulary} tokens, and a draft needs {WIDTH} candidates at each level.")
        self.target_tokens = torch.arange(vocabulary, device=backend.device)
        if offsets is not None:
            self.target_tokens += offsets.to(backend.device, torch.int64)
        norms = {f"model.{name}": self._tensors[name] for name in self._tensors if name.endswith("norm.weight")}
        sizes = replace(sizes, vocabulary=vocabulary)
        self.weights = building.build_transformer(
            self.config.layer, sizes, backend, norms, embedding, self._linear
        ).weights
        self.cache_shapes = dict.fromkeys(
            range(len(self.weights.layers)), LayerShape(sizes.kv_heads, sizes.head_dim, sizes.head_dim)
        )
        self.taps = Taps(tuple(sorted(set(self.config.taps))), target.hidden_size)
        columns = [self.taps.layers.index(tap) for tap in self.config.taps]
        self._columns = None if self.config.taps == self.taps.layers else torch.tensor(columns, device=backend.device)
        # A few of its weights are far larger than the rest, which rounding would lose.
        unrounded = make_backend(backend.name, backend.device, backend.dtype)
        self.fc = self._linear(["fc"], unrounded)
        self.input_norm = self._norm("input_norm") if self.config.norm_before_fc else None
        self.tap_norms = None
        if self.config.fc_norm:
            self.tap_norms = torch.stack([self._norm(f"fc_norm.{column}") for column in range(len(columns))])
        self._read_own_weights()
        del self._tensors, self._target, self._readout

    @property
    def token_bytes(self) -> int:
        """Its own keys and values, and the states that the target keeps for it."""
        return token_bytes(self.cache_shapes, self.backend.dtype) + self.taps.token_bytes(self.backend.dtype)

    def fuse(self, states: Tensor) -> Tensor:
        """The target's states, [rows, taps, its hidden] -> float32 [rows, hidden]."""
        eps = self.weights.architecture.eps
        if self._columns is not None:
            states = states.index_select(1, self._columns)
        if self.tap_norms is not None:
            states = F.rms_norm(states.float(), states.shape[2:], eps=eps) * self.tap_norms
        joined = states.flatten(1)
        if self.input_norm is not None:
            joined = F.rms_norm(joined.float(), joined.shape[1:], self.input_norm, eps)
        fused: Tensor = self.fc(joined.to(self.backend.dtype))
        return fused.float()

    @abstractmethod
    def write_entries(self, context: DraftBuffer, states: Tensor) -> None:
        """Caches the entries of `context`, whose token for entry t is the sequence's token t + 1."""

    @abstractmethod
    def draft_batches(self, tables: list[BlockTable], newest_tokens: list[int]) -> list[Batch]:
        """For the buffers that `draft` takes. The tables already count the entries of its context."""

    @abstractmethod
    def draft(
        self, context: DraftBuffer, states: Tensor, buffers: list[DraftBuffer], levels: int, noise: Noise | None
    ) -> Tensor:
        """Caches the context's entries, and drafts on from them. It reads nothing back, so a graph can record it.

        It gives float32 [sequences, levels, WIDTH, 3]: each candidate's token, its parent's place in the level before,
        and its log-probability given that parent.
        """

    @abstractmethod
    def room(self, levels: int) -> int:
        """The keys that a draft writes after the entries."""

    @abstractmethod
    def _read_own_weights(self) -> None: ...

    def _embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weights.embedding).float()

    def _mlp(self, ops: LayerOps, layer: LayerWeights, stream: Tensor, attended: Tensor) -> Tensor:
        """Adds the attention's output to the stream, and gives what the next norm must add."""
        delta: Tensor = layer.down(
            ops.gate(layer.gate_up(ops.add_norm(stream, layer.output(attended), layer.mlp_norm)))
        )
        return delta

    def _log_probabilities(self, logits: Tensor, noise: Noise | None, levels: slice) -> Tensor:
        """`logits` is [sequences, rows, vocabulary]. Its rows are all of one level, or each of the next."""
        scores = logits.float()
        if noise is not None:
            temperatures = noise.temperatures[:, None, None]
            perturbed = scores / temperatures.clamp(min=1e-3) + hashed_noise(
                noise.keys[:, levels, None], self.target_tokens
            )
            scores = torch.where(temperatures > 0, perturbed, scores)
        return scores.log_softmax(dim=2)

    def _norm(self, name: str) -> Tensor:
        return self._tensors[f"{name}.weight"].to(self.backend.device, torch.float32, copy=True)

    def _linear(self, names: list[str], backend: Backend | None = None) -> Linear:
        backend = backend or self.backend
        is_head = names == [building.HEAD]
        if is_head and "lm_head.weight" not in self._tensors:
            if self._readout is not None:
                return backend.linear([self._readout], None, is_head)
            assert self._target.weights is not None
            return self._target.weights.head
        names = [name.removeprefix("model.") for name in names]
        has_bias = f"{names[0]}.bias" in self._tensors
        bias = torch.cat([self._tensors[f"{name}.bias"] for name in names]) if has_bias else None
        # The clones do not depend on the file, which may be overwritten while we serve.
        return backend.linear([self._tensors[f"{name}.weight"].clone() for name in names], bias, is_head)
