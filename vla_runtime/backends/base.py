"""What a model asks of a back end, and what a back end asks of a model."""

from collections.abc import Generator
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.backends.cuda.device import Device
from vla_runtime.backends.weights import Linear, Weights

Result = TypeVar("Result")


class Stage(Enum):
    """Why a pass has handed control back before its end."""

    SLICE_DONE = auto()  # A bounded part of it is done, and other work may run before the next.
    IN_FLIGHT = auto()  # The device is working, and the host is free until it resumes the pass.


def completed(steps: Generator[Any, None, Result]) -> Result:
    """Runs a generator to its end, for a caller with nothing to do in between."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


class LayerOps(Protocol):
    """A layer's operations on one batch. The residual stream is float32, and all else has the model's dtype."""

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        """Adds `delta` to the stream in place, and returns the stream's RMS norm."""

    def rotate_and_cache(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> None:
        """Applies RoPE to the queries in place, and writes the rotated keys and the values to the rows' slots."""

    def attend(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        """What each row's queries gather from the cache, [rows, heads * head_dim]."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """The activation of each row's first half, times its second half."""

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        """The rows whose logits are wanted."""


class Ops(LayerOps, Protocol):
    """All of a transformer's operations."""

    taps: tuple[int, ...]  # Those of the cache.

    def tap(self, layer: int, stream: Tensor) -> None:
        """Writes each row of the stream to its slot, for one of `taps`."""

    def embed(self) -> Tensor:
        """The stream that enters the first layer, [rows, hidden]."""

    def add_adaptive_norm(
        self, stream: Tensor, delta: Tensor | None, last_table: Tensor, table: Tensor, steps: Tensor
    ) -> Tensor:
        """`add_norm` for tables of a scale, a shift and a gate, [steps, 3, hidden]. `delta` takes the last gate."""


class BatchBuffer(Protocol):
    """Holds one batch after another, each with blocks of one token. A graph may record its operations."""

    @property
    def ops(self) -> Ops: ...

    @property
    def tokens(self) -> Tensor:
        """One for each row, padding included."""

    def load(self, batch: Batch) -> None: ...


class DraftBuffer(Protocol):
    """Holds one of a head drafter's batches after another. A graph may record its operations, and `descend`."""

    @property
    def ops(self) -> LayerOps: ...

    @property
    def tokens(self) -> Tensor: ...

    def load(self, batch: Batch) -> None: ...

    def descend(self, width: int, hidden: Tensor) -> None:
        """Each sequence's `width` rows become the next level of its tree, with these masks, int64 [rows]."""


class Network(Protocol):
    @property
    def weights(self) -> Weights | None:
        """None for a network that runs another library's layers."""

    def forward(self, ops: Any, sliced: bool) -> Generator[None, None, Tensor]:
        """Returns the logits, [logit rows, vocabulary]. If `sliced`, it yields after each layer."""


class Executor(Protocol):
    """Runs passes of one network over one KV cache."""

    backend: str
    method: str  # How it runs them, in a few words for reports.
    padded_rows: tuple[int, ...]  # A pass costs as much as one of the next of these sizes. Empty if nothing is padded.
    can_slice: bool

    def run(self, batch: Batch, choices: Choices, sliced: bool) -> Generator[Stage, None, Sampled]:
        """Caches every row, and chooses a token for each logit row."""


class Backend(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype

    @property
    def recorder(self) -> Device | None:
        """What records its graphs, if it has any."""

    def batch_buffer(self, weights: Weights, cache: KVCache, rows: int, sequences: int, longest: int) -> BatchBuffer:
        """For batches of up to these sizes. `longest` counts one sequence's keys."""

    def draft_buffer(
        self, weights: Weights, cache: KVCache, rows: int, sequences: int, logit_rows: int, longest: int
    ) -> DraftBuffer:
        """Only a back end that records graphs heeds the sizes, to which it pads each batch."""

    def linear(self, weights: list[Tensor], bias: Tensor | None, is_head: bool = False) -> Linear:
        """One product for these weights, [outputs, inputs], stacked along their outputs."""

    def convolutions(self, layers: nn.Sequential) -> nn.Module:
        """What runs these layers on one image at a time. It may be the layers themselves."""

    def executor(self, network: Network, cache: KVCache, context_tokens: int, max_batch: int) -> Executor: ...
