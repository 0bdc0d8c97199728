"""A model made ready for ragged passes over our KV cache, and checked against its own plain forward pass."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from vla_runtime.decode.batch import Batch, Feed
from vla_runtime.decode.blocks import BlockTable
from vla_runtime.decode.cache import KVCache
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.fused import FusedForward
from vla_runtime.decode.graphed import OLDEST_TORCH, Capture, CudaCapture, GraphedForward
from vla_runtime.decode.hooked import HookedForward
from vla_runtime.decode.limits import check_ids, context_tokens, difference, require_attention_only
from vla_runtime.decode.linears import LinearMaker, Rounding, packing_lanes
from vla_runtime.errors import DecodeError

CHECK_TOKENS = 7
PREFILL_ROWS = 504  # a longer prompt goes in pieces, which bounds a pass's memory
TIMED_ROWS = (1, 2, 4, 8, 16, 32)
TIMING_S = 0.3  # sizes are timed again while this lasts


class Forward(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, embeddings: Tensor, batch: Batch, /) -> Tensor:
        """[rows, hidden] -> logits [len(batch.logit_rows), vocabulary]"""


class Runner:
    """Takes the model over: its layers are replaced, so use it for nothing else afterwards."""

    def __init__(
        self,
        model: Any,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        *,
        portable: bool = False,
        rounding: Rounding = None,
        capture: Capture | None = None,  # by default CUDA's own, unless `portable`
    ) -> None:
        config = model.config.get_text_config()
        require_attention_only(model.config)
        self.device, self.dtype = device or model.device, dtype or model.dtype
        self.context_tokens = context_tokens(config)
        self.cache = KVCache()
        self.pause: Callable[[], None] = lambda: None  # called in each layer; other models may run meanwhile
        self._model_type, self.layer_count = config.model_type, config.num_hidden_layers
        self.embed = model.get_input_embeddings()
        self.vocabulary, self.embedding_width = map(int, self.embed.weight.shape)

        lanes = None if portable else packing_lanes(self.device, self.dtype)
        self.maker = maker = LinearMaker(self.device, self.dtype, lanes, rounding if lanes else None)
        model.eval().requires_grad_(False)
        fused = FusedForward(model, maker) if FusedForward.supports(model) else None
        maker.convert(model)
        for parameter in model.parameters():  # buffers keep their type: rotary frequencies need fp32
            parameter.data = parameter.data.to(self.device, self.dtype if parameter.is_floating_point() else None)
        model.to(self.device)
        self.weight_bytes = _bytes_for_a_token(model)
        self._choose_forward(model, fused, packed=maker.lanes is not None)
        if capture is None and self.device.type == "cuda" and not portable and torch.__version__ >= OLDEST_TORCH:
            capture = CudaCapture(self.device)
        if capture is not None:
            self._try_graphs(capture)

    @property
    def path(self) -> str:
        products = "portable" if self.maker.lanes is None else "packed"
        return f"{self._forward.name}, {products}" + (f" as {self.maker.rounding}" if self.maker.rounding else "")

    @torch.inference_mode()
    def forward(self, feeds: list[Feed]) -> list[Tensor]:
        """Runs one pass, caches every row, and returns each feed's logits, [logit_rows, vocabulary]."""
        batch = Batch(feeds, self.cache, self.device, self.dtype, self.pause)
        if batch.end_position > self.context_tokens:
            raise DecodeError(f"Position {batch.end_position} is past the model's context of {self.context_tokens}.")
        tokens = [token for feed in feeds for token in feed.tokens]
        check_ids(tokens, self.vocabulary)
        rows = self.embed(batch.indices(tokens))
        if any(feed.embeddings is not None for feed in feeds):
            embedded = rows.split_with_sizes([len(feed.tokens) for feed in feeds])
            parts = [part for feed, own in zip(feeds, embedded, strict=True) for part in (feed.embeddings, own)]
            rows = torch.cat([part.to(self.device, self.dtype) for part in parts if part is not None])
        logits = self._forward(rows, batch)
        for feed in feeds:
            feed.table.length += feed.rows
        return [logits] if len(feeds) == 1 else list(logits.split_with_sizes([feed.logit_rows for feed in feeds]))

    def measure_costs(self) -> CostCurve:
        """A first look at the cost of rows, on a cache of its own."""
        cache, self.cache = self.cache, KVCache()
        table, seconds, until = BlockTable(), dict[int, float](), time.perf_counter() + TIMING_S
        try:
            for turn in range(5):
                for rows in reversed(TIMED_ROWS):
                    table.length, rows = 0, min(rows, self.context_tokens)
                    started = time.perf_counter()
                    self.forward([Feed(table, [0] * rows, rows)])[0][:, 0].tolist()  # which waits for a GPU
                    seconds[rows] = min(time.perf_counter() - started, seconds.get(rows, float("inf")))
                if time.perf_counter() > until and turn >= 2 * isinstance(self._forward, GraphedForward):
                    break
        finally:
            self.cache = cache
        return CostCurve(seconds)

    @torch.inference_mode()
    def _choose_forward(self, model: Any, fused: FusedForward | None, packed: bool) -> None:
        random = torch.Generator().manual_seed(0)
        probes = torch.randint(self.vocabulary, (2, min(CHECK_TOKENS, self.context_tokens)), generator=random)
        model.set_attn_implementation("eager")  # the one implementation that every model has in full
        plain = model(input_ids=probes.to(self.device), use_cache=False).logits
        if not plain.isfinite().all():
            raise DecodeError(
                f"This {self._model_type} model gives NaN in {self.dtype}. Check its weights and the dtype."
            )
        for candidate in _candidates(model, fused, packed):
            self._forward: Forward = candidate
            if (problem := self._problem(probes.tolist(), plain)) is None:
                return
            if not isinstance(candidate, HookedForward):
                logging.getLogger(__name__).warning("Taking a slower path: the %s pass %s.", candidate.name, problem)
        raise DecodeError(f"{self._model_type} models are not supported: a cached, batched pass {problem}.")

    def _try_graphs(self, capture: Capture) -> None:
        """Two steps of one shape, so that a graph is recorded and compared with eager execution before any request."""
        self._forward, tables = GraphedForward(self._forward, capture, self.vocabulary), (BlockTable(), BlockTable())
        for tokens in ([1], [0]), ([0], [1]):
            self.forward([Feed(table, own, 1) for table, own in zip(tables, tokens, strict=True)])
        self.cache = KVCache()

    def _problem(self, probes: list[list[int]], plain: Tensor) -> str | None:
        """Feeds two sequences together, in pieces, with a wrong draft rolled back in between."""
        (a, b), tables = probes, (BlockTable(), BlockTable())
        self.cache = KVCache()
        try:
            first = self.forward([Feed(tables[0], a[:3] + b[:2], 5), Feed(tables[1], b[:-1], 2)])
            tables[0].length = 3
            second = self.forward([Feed(tables[1], b[-1:], 1), Feed(tables[0], a[3:], len(a) - 3)])
        except Exception as error:  # whatever a model raises here, it means the same: we cannot run it
            return f"failed ({type(error).__name__}: {str(error).splitlines()[0][:120] if str(error) else ''})"
        layers_cached, self.token_bytes = self.cache.layer_count, self.cache.token_bytes
        self.cache = KVCache()
        if layers_cached < self.layer_count:
            return f"reaches the attention of only {layers_cached} of its {self.layer_count} layers"
        ours, theirs = torch.cat([first[0][:3], second[1], first[1], second[0]]), torch.cat([plain[0], plain[1, -3:]])
        share = difference(ours, theirs, rounded=self.maker.rounding is not None)
        return share and f"differs from the model's plain one by {share}"


def _bytes_for_a_token(model: Any) -> int:
    """The weights that a pass of one row reads: every linear layer's, and those of the experts that it is sent to."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0
    experts = sum(stack[:chosen].nbytes for stack in model.parameters() if stack.ndim == 3)
    return int(experts + sum(getattr(module, "weight_bytes", 0) for module in model.modules()))


def _candidates(model: Any, fused: FusedForward | None, packed: bool) -> Iterator[Forward]:
    """The fastest first."""
    if fused is not None and packed:
        from vla_runtime.decode.compiled import CompiledForward  # needs llvmlite

        if CompiledForward.supports(fused):
            yield CompiledForward(fused)
    if fused is not None:
        yield fused
    yield HookedForward(model)
