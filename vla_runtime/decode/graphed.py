"""Replays a forward pass as a CUDA graph, one for each bucket of shapes. On a GPU, launching kernels is the cost."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vla_runtime.decode.batch import Batch
from vla_runtime.decode.limits import difference
from vla_runtime.decode.static import MAX_ROWS, Bucket, StaticBatch, bucket_for

OLDEST_TORCH = "2.15"  # in some before it, freeing one graph also frees a workspace that the others use
Replay = Callable[[], object]
Capture = Callable[[Replay], Replay]  # runs work on fixed tensors once, to set it up, then records it


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._newest: torch.cuda.CUDAGraph | None = None  # kept, since the pool that all share ends with its last graph

    def __call__(self, work: Replay) -> Replay:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    work()  # what is set up at first use must not be recorded
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph, pool = torch.cuda.CUDAGraph(), None if self._newest is None else self._newest.pool()
            collecting = gc.isenabled()
            gc.disable()  # freeing another graph now would spoil this one
            try:
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    work()
            finally:
                if collecting:
                    gc.enable()
        self._newest = graph
        return graph.replay


@dataclass
class Graph:
    inputs: StaticBatch
    replay: Replay
    trusted: bool = False


class GraphedForward:
    """A bucket's first pass is recorded. Its second, on other inputs, is replayed and run, and the two compared."""

    def __init__(self, eager: Any, capture: Capture, vocabulary: int) -> None:
        self._eager, self._vocabulary = eager, vocabulary
        self._capture: Capture | None = capture  # None once a graph has failed
        self._logits: Tensor | None = None  # every graph's

    @property
    def name(self) -> str:
        return f"{self._eager.name}{'' if self._capture is None else ' in graphs'}"

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        if self._capture is None or (bucket := bucket_for(batch)) is None:
            return self._run(embeddings, batch)
        graphs = batch.cache.while_unmoved()
        if (graph := graphs.get(bucket)) is None:
            try:
                graphs[bucket] = self._record(self._capture, bucket, embeddings, batch)
            except Exception as error:  # such as a model that reads a value back in the middle of a pass
                self._give_up(graphs, f"could not be captured ({type(error).__name__}: {str(error)[:120]})")
            return self._run(embeddings, batch)
        batch.pause()
        wanted = graph.inputs.load(embeddings, batch)
        graph.replay()
        assert self._logits is not None
        replayed = self._logits.index_select(0, wanted)
        if graph.trusted:
            return replayed
        logits = self._run(embeddings, batch)  # last, so that the cache holds its keys and values
        if logits.shape[0] and logits.isfinite().all():
            graph.trusted = (problem := difference(replayed, logits)) is None
            if not graph.trusted:
                self._give_up(graphs, f"differs from eager execution by {problem}")
        return logits

    def _run(self, embeddings: Tensor, batch: Batch | StaticBatch) -> Tensor:
        logits: Tensor = self._eager(embeddings, batch)
        return logits

    def _record(self, capture: Capture, bucket: Bucket, embeddings: Tensor, batch: Batch) -> Graph:
        if self._logits is None:
            self._logits = embeddings.new_empty(MAX_ROWS, self._vocabulary)
        inputs, out = StaticBatch(bucket, batch.cache, embeddings), self._logits[: bucket.sequences * bucket.rows]
        inputs.load(embeddings, batch)

        def work() -> None:
            inputs.begin_pass()
            out.copy_(self._run(inputs.embeddings, inputs))

        return Graph(inputs, capture(work))

    def _give_up(self, graphs: dict[Any, Any], why: str) -> None:
        logging.getLogger(__name__).warning("Taking a slower path, without CUDA graphs: one %s.", " ".join(why.split()))
        self._capture = self._logits = None
        graphs.clear()
