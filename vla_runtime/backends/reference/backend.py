"""Runs a pass with torch's operations, one after the other."""

from collections.abc import Generator

import torch
from torch import Tensor, nn

from vla_runtime.backends.base import BatchBuffer, DraftBuffer, Executor, Network, Stage
from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.backends.cuda.device import Device
from vla_runtime.backends.reference import sampler
from vla_runtime.backends.reference.ops import TorchInputs, TorchOps
from vla_runtime.backends.weights import Linear, TorchLinear, Weights


class TorchBackend:
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @property
    def recorder(self) -> Device | None:
        return None

    def batch_buffer(self, weights: Weights, cache: KVCache, rows: int, sequences: int, longest: int) -> BatchBuffer:
        return TorchBatchBuffer(weights, cache)

    def draft_buffer(
        self, weights: Weights, cache: KVCache, rows: int, sequences: int, logit_rows: int, longest: int
    ) -> DraftBuffer:
        return TorchBatchBuffer(weights, cache)

    def linear(self, weights: list[Tensor], bias: Tensor | None, is_head: bool = False) -> Linear:
        placed = [weight.to(self.device, self.dtype) for weight in weights]
        weight = placed[0] if len(placed) == 1 else torch.cat(placed)
        return TorchLinear(weight, None if bias is None else bias.to(self.device, self.dtype))

    def convolutions(self, layers: nn.Sequential) -> nn.Module:
        return layers

    def executor(self, network: Network, cache: KVCache, context_tokens: int, max_batch: int) -> Executor:
        return TorchExecutor(network, cache)


class TorchBatchBuffer:
    ops: TorchOps
    tokens: Tensor

    def __init__(self, weights: Weights, cache: KVCache) -> None:
        self._weights = weights
        self._cache = cache

    def load(self, batch: Batch) -> None:
        self.ops = TorchOps(batch, self._cache, self._weights)
        self.tokens = self.ops.tokens

    def descend(self, width: int, hidden: Tensor) -> None:
        batch = self.ops.batch
        batch.spans = [(first_row, rows, cached + width) for first_row, rows, cached in batch.spans]
        batch.indices = [index + width for index in batch.indices]
        batch.visible = [keys + width for keys in batch.visible]
        batch.positions = [position + 1 for position in batch.positions]
        batch.hidden = hidden.tolist()
        batch.longest += width
        self.load(batch)


class TorchExecutor:
    padded_rows: tuple[int, ...] = ()

    def __init__(self, network: Network, cache: KVCache, backend: str = "torch", method: str = "op by op") -> None:
        self.backend = backend
        self.method = method
        # A GPU only queues its kernels, so stopping between two layers would free it for nobody.
        self.can_slice = cache.device.type == "cpu"
        self._network = network
        self._cache = cache

    def run(self, batch: Batch, choices: Choices, sliced: bool) -> Generator[Stage, None, Sampled]:
        logits = yield from self._forward(batch, sliced)
        if not batch.logit_rows:
            return Sampled([], [], lambda: logits)
        if logits.is_cpu:
            tokens = sampler.best_on_cpu(logits, choices)
            return (yield from finish_on_cpu(logits, choices, tokens, sliced))
        chosen = sampler.sample(logits, choices)
        probabilities = sampler.probabilities_of(logits, chosen) if choices.want_probabilities else chosen[:0]
        yield Stage.IN_FLIGHT
        return Sampled(chosen.tolist(), probabilities.tolist(), lambda: logits)

    def _forward(self, batch: Batch, sliced: bool) -> Generator[Stage, None, Tensor]:
        weights = self._network.weights
        ops = TorchInputs(batch, self._cache) if weights is None else TorchOps(batch, self._cache, weights)
        layers = self._network.forward(ops, sliced)
        while True:
            # The mode is entered anew for each slice, because whatever runs in between must not inherit it.
            with torch.inference_mode():
                try:
                    next(layers)
                except StopIteration as stop:
                    logits: Tensor = stop.value
                    return logits
            yield Stage.SLICE_DONE


def finish_on_cpu(logits: Tensor, choices: Choices, tokens: list[int], sliced: bool) -> Generator[Stage, None, Sampled]:
    """`tokens` holds the highest logit in each row's range, which is final for the rows that have no rule."""
    yield from sampler.apply_rules_on_cpu(logits, choices, tokens, sliced)
    probabilities = []
    if choices.want_probabilities:
        distributions = logits.float().softmax(dim=1).numpy()
        probabilities = [distributions.item(row, token) for row, token in enumerate(tokens)]
    return Sampled(tokens, probabilities, lambda: logits)
