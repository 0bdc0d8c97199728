"""A batch's columns on the device, for a network that records its own graphs."""

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices
from vla_runtime.backends.cuda.device import Device
from vla_runtime.backends.cuda.inputs import Layout
from vla_runtime.backends.cuda.ops import CudaOps
from vla_runtime.backends.cuda.shapes import Shapes
from vla_runtime.backends.transfers import send
from vla_runtime.backends.weights import Weights


class CudaBatchBuffer:
    """It starts with padding alone."""

    def __init__(
        self,
        weights: Weights,
        cache: KVCache,
        rows: int,
        sequences: int,
        longest: int,
        device: Device,
        logit_rows: int = 0,
        block_tokens: int = 1,
    ) -> None:
        sizes = weights.architecture
        shape = Shapes(sizes, sequences, device.multiprocessors).exact(rows, sequences, logit_rows)
        self._layout = Layout(shape, sizes.vocabulary, three_axes=False)
        self._device = device
        self._inputs = torch.zeros(
            self._layout.tail_start + sequences * (-(-longest // block_tokens)), dtype=torch.int64, device=cache.device
        )
        padding = np.empty(self._layout.tail_start, np.int64)
        self._layout.pad(padding)
        send(device, self._inputs, padding)
        self._columns = columns = self._layout.views(self._inputs)
        self.tokens = columns["tokens"]
        no_embeddings = torch.empty(0, device=cache.device)
        rope_table = weights.rope.table(longest)
        self.ops = CudaOps(shape, columns, no_embeddings, cache, weights, rope_table, device.shared_bytes, block_tokens)

    def load(self, batch: Batch) -> None:
        choices = Choices()
        inputs = np.empty(self._layout.size(batch, choices), np.int64)
        self._layout.fill(inputs, batch, choices)
        send(self._device, self._inputs, inputs)

    def descend(self, width: int, hidden: Tensor) -> None:
        columns = self._columns
        columns["indices"].add_(columns["indices"] >= 0, alpha=width)  # A padding row stays one.
        columns["visible"].add_(width)
        columns["positions"].add_(1)
        columns["hidden"].copy_(hidden)
