"""The checks at load: a network against transformers' own pass, and a back end against torch's, on the real weights."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Backend, Executor, completed
from vla_runtime.backends.batch import BLOCK_TOKENS, Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, RowRule, Sampled, TokenMask
from vla_runtime.backends.reference import sampler
from vla_runtime.backends.reference.backend import TorchExecutor
from vla_runtime.common.exclusive import give_way
from vla_runtime.errors import DecodeError, named
from vla_runtime.models.limits import context_tokens

if TYPE_CHECKING:
    from vla_runtime.models.loading import AnyNetwork

PROBE_TOKENS = 7
LONG_PROBE_TOKENS = 40  # On a GPU so many rows of one sequence take the wider tiles of attention.
PROBE_BLOCKS = 3  # A cache needs this many for `backend_problem`.


def plain_logits(model: Any, backend: Backend) -> Tensor:
    """What a transformers model makes of the two probes, [2, tokens, vocabulary]."""
    give_way()
    config = model.config.get_text_config()
    probes = _probes(len(model.get_input_embeddings().weight), min(PROBE_TOKENS, context_tokens(config)))
    with torch.inference_mode():
        logits: Tensor = model(input_ids=torch.tensor(probes, device=backend.device), use_cache=False).logits
    _require_finite(logits, backend)
    return logits


def network_problem(network: "AnyNetwork", expected: Tensor) -> str | None:
    """Runs the two probes together on the torch back end, in chunks, with a wrong draft rolled back in between."""
    a, b = _probes(network.vocabulary, expected.shape[1])
    executor = _reference_executor(network)
    table_a = BlockTable([0])
    table_b = BlockTable([1])
    try:
        first = _run(executor, [Segment(table_a, a[:3] + b[:2], 5), Segment(table_b, b[:-1], 2)]).logits()
        table_a.length = 3
        second = _run(executor, [Segment(table_b, b[-1:], 1), Segment(table_a, a[3:], len(a) - 3)]).logits()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a model raises here, it means that we cannot run it.
        return f"failed ({named(error)[:160]})"
    if len(network.cache_shapes) < len(network.windows):
        return f"reaches the attention of only {len(network.cache_shapes)} of its {len(network.windows)} layers"
    ours = torch.cat([first[:3], second[1:], first[5:], second[:1]])
    share = _difference(ours, torch.cat([expected[0], expected[1, -3:]]), network.backend)
    return share and f"differs from the model's plain one by {share}"


def backend_problem(network: "AnyNetwork", executor: Executor) -> str | None:
    """Compares an executor with torch's on a prompt, and then on a tree. It writes to its cache's first blocks."""
    reference = _reference_executor(network)
    length = LONG_PROBE_TOKENS if executor.padded_rows else PROBE_TOKENS
    prompt, tree = _probes(network.vocabulary, max(min(length, network.context_tokens - 4), 1))
    blocks = list(reversed(range(length // BLOCK_TOKENS + 1)))
    tree = (tree * 4)[:4]
    for cached, tokens, logit_rows, parents in ((0, prompt, 1, None), (len(prompt), tree, 4, [-1, -1, 0])):
        expected = _run(reference, [Segment(BlockTable(blocks, cached), tokens, logit_rows, parents)]).logits()
        _require_finite(expected, network.backend)
        choices = _varied_choices(logit_rows, expected.shape[1])  # A head may be narrower than the embedding.
        sampled = _run(executor, [Segment(BlockTable(blocks, cached), tokens, logit_rows, parents)], choices)
        if (share := _difference(sampled.logits(), expected, network.backend)) is not None:
            return f"differs from torch's by {share}"
        if sampled.tokens != sampler.sample(sampled.logits(), choices).tolist():
            return "chooses other tokens than torch's"
    return None


def _probes(vocabulary: int, length: int) -> list[list[int]]:
    return torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).tolist()


def _reference_executor(network: "AnyNetwork") -> Executor:
    backend = network.backend
    cache = KVCache(network.cache_shapes, backend.device, backend.dtype, PROBE_BLOCKS * BLOCK_TOKENS)
    return TorchExecutor(network, cache)


def _run(executor: Executor, segments: list[Segment], choices: Choices | None = None) -> Sampled:
    give_way()
    batch = Batch(segments)
    count = len(batch.logit_rows)
    sampled = completed(executor.run(batch, choices or Choices([0] * count, [1] * count), False))
    for segment in segments:
        segment.table.length += segment.rows
    return sampled


def _varied_choices(rows: int, vocabulary: int) -> Choices:
    mask = TokenMask(np.full(4 * -(-vocabulary // 32), 0b01001011, np.uint8))
    rules = [
        RowRule(row=1, mask=mask, temperature=0.8, top_k=min(40, vocabulary), noise_key=1),
        RowRule(row=2, allowed=list(range(0, vocabulary, 7)), edits={0: (1.3, -0.5)}),
    ]
    return Choices([0] * rows, [vocabulary] * rows, [rule for rule in rules if rule.row < rows])


def _require_finite(logits: Tensor, backend: Backend) -> None:
    if not logits.isfinite().all():
        raise DecodeError(f"This model gives NaN in {backend.dtype}. Check its weights and the dtype.")


def _difference(ours: Tensor, theirs: Tensor, backend: Backend) -> str | None:
    """How far apart two ways of computing the same logits are, unless rounding explains it."""
    tolerance = 2e-4
    if backend.dtype != torch.float32:
        tolerance = 0.1
    elif getattr(backend, "rounding", None):
        tolerance = 0.02
    share = float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-12))
    return None if share <= tolerance else f"{share:.2%}"
