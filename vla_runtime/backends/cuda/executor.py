"""Runs a pass on a GPU as one upload, one replay of a graph that also samples, and one wait."""

from collections.abc import Generator
from functools import partial

import torch
from torch import Tensor

from vla_runtime.backends.base import Network, Stage, completed
from vla_runtime.backends.batch import BLOCK_TOKENS, Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.backends.cuda.device import Device, Work
from vla_runtime.backends.cuda.inputs import Layout, mask_words
from vla_runtime.backends.cuda.ops import CudaOps
from vla_runtime.backends.cuda.shapes import MAX_PADDED_LOGIT_ROWS, PADDED_ROWS, Shape, Shapes
from vla_runtime.backends.weights import Weights

LIST_ENTRIES = 2**20  # The room for a step's penalties and lists of allowed tokens. A step with more runs unrecorded.


class Buffers:
    """What a pass reads and writes besides the weights and the cache. Graphs have recorded their addresses."""

    def __init__(self, weights: Weights, cache: KVCache, input_size: int, rows: int, logit_rows: int) -> None:
        sizes = weights.architecture
        pinned = cache.device.type == "cuda"
        self.host_inputs = torch.zeros(input_size, dtype=torch.int64, pin_memory=pinned)
        self.inputs = torch.zeros(input_size, dtype=torch.int64, device=cache.device)
        self.given = torch.zeros(rows, sizes.hidden, dtype=cache.dtype, device=cache.device)
        self.logits = torch.zeros(logit_rows, sizes.vocabulary, dtype=cache.dtype, device=cache.device)
        self.results = torch.zeros(logit_rows, 2, dtype=torch.float32, device=cache.device)
        self.host_results = torch.zeros(logit_rows, 2, dtype=torch.float32, pin_memory=pinned)
        self.input_array = self.host_inputs.numpy()
        self.result_array = self.host_results.numpy()


class CudaExecutor:
    backend = "cuda"
    padded_rows: tuple[int, ...] = PADDED_ROWS
    can_slice = False

    def __init__(
        self, network: Network, weights: Weights, cache: KVCache, context_tokens: int, max_batch: int, device: Device
    ) -> None:
        """Allocates the cache and records every graph, so that no request waits for either."""
        self.method = device.method
        self._network = network
        self._weights = weights
        self._cache = cache
        self._device = device
        self._rope_table = weights.rope.table(context_tokens)
        self._shapes = Shapes(weights.architecture, max_batch, device.multiprocessors)
        cache.allocate()
        layouts = [self._layout(shape) for shape in self._shapes.padded.values()]
        table_entries = max_batch * (context_tokens // BLOCK_TOKENS + 1)
        input_size = max(layout.tail_start for layout in layouts) + table_entries + LIST_ENTRIES
        input_size += MAX_PADDED_LOGIT_ROWS * mask_words(weights.architecture.vocabulary)
        self._buffers = Buffers(weights, cache, input_size, PADDED_ROWS[-1], MAX_PADDED_LOGIT_ROWS)
        # The largest goes first, so that the others find its memory in the pool that they share.
        self._graphs = {layout.shape: (layout, self._record(layout)) for layout in reversed(layouts)}

    def run(self, batch: Batch, choices: Choices, sliced: bool) -> Generator[Stage, None, Sampled]:
        count = len(batch.logit_rows)
        layout, buffers, work = self._prepare(batch, choices)
        layout.fill(buffers.input_array, batch, choices)
        try:
            with self._device.current():
                self._upload(buffers, layout.size(batch, choices))
                if batch.embeddings:
                    torch.cat(batch.embeddings, out=buffers.given[: batch.embedding_rows])
                work()
                self._device.download(buffers.host_results, buffers.results)
            yield Stage.IN_FLIGHT
        finally:
            # Even a pass that failed or was abandoned is waited for, since the next one reuses its pinned memory.
            self._device.wait()
        tokens, probabilities = buffers.result_array[:count].T
        wanted = probabilities.tolist() if choices.want_probabilities else []
        return Sampled(tokens.astype(int).tolist(), wanted, lambda: buffers.logits[:count])

    def _prepare(self, batch: Batch, choices: Choices) -> tuple[Layout, Buffers, Work]:
        sizes = (batch.rows, len(batch.spans), len(batch.logit_rows))
        if (shape := self._shapes.padded_for(*sizes)) is not None:
            layout, replay = self._graphs[shape]
            if layout.size(batch, choices) <= len(self._buffers.input_array):
                return layout, self._buffers, replay
        # A batch that no graph holds runs the same kernels one by one. They are long, so launching costs little.
        layout = self._layout(self._shapes.exact(batch.rows, len(batch.spans), max(len(batch.logit_rows), 1)))
        buffers = Buffers(self._weights, self._cache, layout.size(batch, choices), batch.rows, layout.shape.logit_rows)
        return layout, buffers, partial(self._pass, self._ops(layout, buffers), buffers)

    def _record(self, layout: Layout) -> Work:
        """The recording is made on padding alone, which writes nothing to the cache."""
        layout.pad(self._buffers.input_array)
        with self._device.current():
            self._upload(self._buffers, layout.tail_start)
        self._device.wait()
        return self._device.record(partial(self._pass, self._ops(layout, self._buffers), self._buffers))

    def _upload(self, buffers: Buffers, size: int) -> None:
        self._device.upload(buffers.inputs[:size], buffers.host_inputs[:size])

    def _pass(self, ops: CudaOps, buffers: Buffers) -> None:
        logits: Tensor = completed(self._network.forward(ops, False))
        buffers.logits[: len(logits)].copy_(logits)
        ops.sample(logits, buffers.results)

    def _layout(self, shape: Shape) -> Layout:
        return Layout(shape, self._weights.architecture.vocabulary, three_axes=self._weights.rope.axes is not None)

    def _ops(self, layout: Layout, buffers: Buffers) -> CudaOps:
        columns = layout.views(buffers.inputs)
        shared_bytes = self._device.shared_bytes
        return CudaOps(layout.shape, columns, buffers.given, self._cache, self._weights, self._rope_table, shared_bytes)
