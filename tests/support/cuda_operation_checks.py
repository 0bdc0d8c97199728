"""Each operation of the cuda back end against the torch back end's. A subclass gives `device` and `dtype`."""

import math
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from cuda_support import assert_close
from tiny_models import mask_of

pytest.importorskip("triton")

from vla_runtime.backends.batch import BLOCK_TOKENS, MAX_TREE_NODES, Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache, LayerShape
from vla_runtime.backends.choices import NO_TOKEN, Choices, RowRule
from vla_runtime.backends.cuda.device import device_for
from vla_runtime.backends.cuda.inputs import Layout
from vla_runtime.backends.cuda.ops import SAMPLER_BLOCK, CudaOps
from vla_runtime.backends.cuda.shapes import Shapes
from vla_runtime.backends.reference import sampler
from vla_runtime.backends.reference.ops import TorchOps
from vla_runtime.backends.weights import Architecture, Rope, Weights

# No width is a power of two, and the widest take more than one block of their kernel.
SIZES = Architecture(
    vocabulary=SAMPLER_BLOCK + 37, hidden=72, intermediate=1100, heads=4, kv_heads=2, head_dim=16, eps=1e-2
)
BLOCKS = 32


def segment(blocks, cached, rows, **options):
    return Segment(BlockTable(blocks, cached), list(range(1, rows + 1)), rows, **options)


def deep_tree():
    """Its last node hangs from the root, so that it uses the highest bit of `hidden`."""
    return [node // 2 - 1 for node in range(MAX_TREE_NODES - 1)] + [-1]


# Each has its segments and its window. The blocks are out of order, as they are in a cache that has been in use.
ATTENTION = {
    "first token": ([segment([3], 0, 1)], None),
    "decoding": ([segment([9, 2, 7, 4, 11], 70, 1), segment([5], 15, 1), segment([1, 8], 16, 1)], None),
    "chains": ([segment([6, 1, 3], 29, 5), segment([2], 0, 2)], None),
    "prefill chunk": ([segment([8, 0, 5, 2], 19, 35)], None),
    "trees": ([segment([4, 2, 9], 29, 6, parents=[-1, -1, 0, 1, 2]), segment([7], 3, 4, parents=[-1, -1])], None),
    "largest tree": ([segment([5, 3, 1, 7, 0], 9, MAX_TREE_NODES + 1, parents=deep_tree())], None),
    "shared prefix": ([segment([6, 2, 1], 33, 2), segment([6, 2, 4], 32, 3), segment([6, 9], 20, 1)], None),
    "sliding window": ([segment([9, 2, 7, 4, 11, 0], 75, 6), segment([5], 2, 1)], 37),
    "window shorter than the rows": ([segment([3, 1], 4, 14)], 3),
    "tree in a window": ([segment([4, 2], 20, 5, parents=[-1, -1, 1, 0])], 9),
    "two-way block": ([segment([2, 6, 4], 0, 37, two_way_rows=35), segment([1], 5, 1)], None),
}


class Pair:
    """Both back ends' operations on one batch, each with its own copy of a cache. Ours runs on the padded shape."""

    def __init__(self, device, dtype, segments, sizes=SIZES, choices=None, multiprocessors=1, axes=None):
        torch.manual_seed(0)
        self.device = device
        self.dtype = dtype
        batch = Batch(segments)
        self.rows = batch.rows
        rope = Rope(0.7 ** torch.arange(sizes.head_dim // 2, device=device), 1.1, axes)
        embedding = self.random(sizes.vocabulary, sizes.hidden)
        weights = Weights(architecture=sizes, embedding=embedding, rope=rope, layers=[], final_norm=None, head=None)
        self.caches = self._caches(sizes, batch)
        self.theirs = TorchOps(batch, self.caches[1], weights)

        self.shape = Shapes(sizes, 4, multiprocessors).padded_for(batch.rows, len(segments), len(batch.logit_rows))
        layout = Layout(self.shape, sizes.vocabulary, three_axes=axes is not None)
        choices = choices or Choices()
        inputs = np.zeros(layout.size(batch, choices), np.int64)
        layout.fill(inputs, batch, choices)
        columns = layout.views(torch.from_numpy(inputs).to(device))
        given = torch.cat([*batch.embeddings, self.random(1, sizes.hidden)])
        self.backend_device = device_for(device)
        shared_bytes = self.backend_device.shared_bytes
        self.ours = CudaOps(self.shape, columns, given, self.caches[0], weights, rope.table(256), shared_bytes)

    def random(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def padded(self, rows):
        """A padding row may hold anything."""
        return torch.cat([rows, rows.new_full((self.shape.rows - len(rows), rows.shape[1]), math.nan)])

    def run(self, name, *arguments):
        with self.backend_device.current():
            result = getattr(self.ours, name)(*arguments)
        return result if result is None else result[: self.rows]

    def _caches(self, sizes, batch):
        """Every slot that is not one of the batch's holds NaN, so a stray read shows."""
        shapes = {0: LayerShape(sizes.kv_heads, sizes.head_dim, sizes.head_dim)}
        caches = [KVCache(shapes, self.device, self.dtype, BLOCKS * BLOCK_TOKENS) for _ in range(2)]
        used = [
            segment.table.blocks[index // BLOCK_TOKENS] * BLOCK_TOKENS + index % BLOCK_TOKENS
            for segment in batch.segments
            for index in range(segment.table.length + segment.rows)
        ]
        for ours, theirs in zip(caches[0].layer(0), caches[1].layer(0), strict=True):
            ours.fill_(math.nan)
            ours[:, used] = self.random(*ours.shape)[:, used]
            theirs.copy_(ours)
        return caches


class OperationChecks:
    @pytest.fixture
    def pair(self, device, dtype):
        return lambda *arguments, **options: Pair(device, dtype, *arguments, **options)

    def test_embedding_takes_tokens_and_given_rows(self, pair, device, dtype):
        first, second = torch.randn(3, SIZES.hidden).to(device, dtype).split([1, 2])
        segments = [segment([0], 0, 1, embeddings=first), segment([1], 0, 2, embeddings=second)]
        both = pair(segments, replace(SIZES, embedding_scale=1.7))
        assert_close(both.run("embed").to(dtype), both.theirs.embed().to(dtype))

    @pytest.mark.parametrize("adds", [False, True])
    def test_norm(self, pair, adds):
        both = pair([segment([0], 0, 3)])
        stream = both.random(3, SIZES.hidden, dtype=torch.float32)
        weight = both.random(SIZES.hidden, dtype=torch.float32)
        delta = both.random(3, SIZES.hidden)
        our_stream = both.padded(stream)
        ours = both.run("add_norm", our_stream, both.padded(delta) if adds else None, weight)
        assert_close(ours, both.theirs.add_norm(stream, delta if adds else None, weight))
        assert_close(our_stream[:3], stream)

    @pytest.mark.parametrize("gelu", [False, True])
    def test_gate(self, pair, gelu):
        both = pair([segment([0], 0, 2)], replace(SIZES, gelu=gelu))
        gate_up = 2 * both.random(2, 2 * SIZES.intermediate)
        assert_close(both.run("gate", gate_up), both.theirs.gate(gate_up))

    @pytest.mark.parametrize("kind", ["plain", "norms", "three axes"])
    def test_rotation_writes_the_rows_slots_and_no_other(self, pair, device, kind):
        segments = [segment([4, 2], 14, 4, parents=[-1, -1, 1]), segment([7], 0, 1)]
        axes = None
        if kind == "three axes":
            axes = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2], device=device)
            segments[0].rope_positions = np.arange(12).reshape(3, 4) * 7
        sizes = replace(SIZES, heads=3, kv_heads=1, head_dim=16 if kind == "three axes" else 64)
        both = pair(segments, sizes, axes=axes)
        qkv = both.random(5, sizes.qkv_width)
        norms = both.random(2, sizes.head_dim, dtype=torch.float32) if kind == "norms" else None
        our_qkv = both.padded(qkv)
        both.run("rotate_and_cache", 0, our_qkv, norms)
        both.theirs.rotate_and_cache(0, qkv, norms)
        queries = sizes.heads * sizes.head_dim
        assert_close(our_qkv[:5, :queries], qkv[:, :queries])
        for ours, theirs in zip(both.caches[0].layer(0), both.caches[1].layer(0), strict=True):
            assert_close(ours, theirs)

    @pytest.mark.parametrize("is_split", [False, True], ids=["whole", "split"])
    @pytest.mark.parametrize("case", ATTENTION)
    def test_attention(self, pair, case, is_split):
        segments, window = ATTENTION[case]
        is_large = sum(segment.rows for segment in segments) > 16
        sizes = replace(SIZES, heads=2, kv_heads=1) if is_large else SIZES  # The interpreter is slow.
        both = pair(segments, sizes, multiprocessors=24 if is_split else 1)
        assert (both.shape.splits > 1) == is_split
        self.check_attention(both, sizes, window)

    @pytest.mark.parametrize("heads", [(2, 2, 32), (3, 1, 64), (7, 1, 128), (8, 1, 256), (32, 1, 16)], ids=str)
    @pytest.mark.parametrize("case", ["decoding", "prefill chunk"])
    def test_attention_of_other_heads(self, pair, case, heads):
        sizes = replace(SIZES, heads=heads[0], kv_heads=heads[1], head_dim=heads[2])
        self.check_attention(pair(ATTENTION[case][0], sizes), sizes, None)

    @staticmethod
    def check_attention(both, sizes, window):
        qkv = both.random(both.rows, sizes.qkv_width)
        expected = both.theirs.attend(0, qkv, window)
        assert expected.isfinite().all()
        assert_close(both.run("attend", 0, both.padded(qkv), window), expected)

    def test_greedy_choices(self, pair):
        size = SIZES.vocabulary
        logits = torch.randn(9, size, generator=torch.Generator().manual_seed(0)).clamp(-3, 3)
        logits[0, size - 1] = 9
        logits[1, [5, 40, SAMPLER_BLOCK + 5]] = 9  # Of equal logits the lowest token wins.
        logits[2, [9, 15, 20]] = torch.tensor([9.0, 5, 9])
        logits[3, [3, 4, 5]] = torch.tensor([4.0, 9, 5])
        logits[4, [7, 8]] = torch.tensor([9.0, 5])
        logits[5, [7, 8]] = torch.tensor([-1.0, -2])
        logits[6, 77] = math.nan
        logits[7, 77] = math.inf
        rules = [
            RowRule(row=3, allowed=[3, 5, size - 1]),
            RowRule(row=4, edits=dict.fromkeys(range(9, 300), (1.0, -1.0)) | {7: (1.5, -1.5)}),
            RowRule(row=5, allowed=[7, 8], edits={7: (3.0, 0.5)}),
            RowRule(row=8, allowed=[]),
        ]
        choices = Choices([0, 0, 10] + [0] * 6, [2**31, size, 20] + [size] * 6, rules)
        assert self.check_sampler(pair, logits, choices) == [size - 1, 5, 15, 5, 8, 8, *[NO_TOKEN] * 3]

    def test_masks(self, pair):
        size = SIZES.vocabulary
        logits = torch.randn(7, size, generator=torch.Generator().manual_seed(0)).clamp(-3, 3)
        logits[0, [62, 63, 64]] = torch.tensor([9.0, 8, 9])  # The last bit of a word is its sign.
        logits[1, 7] = math.nan  # It is not allowed, so it does no harm.
        sets = [[0, 63, 65], [size - 1], [5, 9], range(1, size, 3), range(2, size, 3), [40], []]
        rules = [RowRule(row=row, mask=mask_of(tokens)) for row, tokens in enumerate(sets)]
        rules[2].edits = {4: (1.0, 90.0), 9: (1.0, 20.0)}
        rules[3] = replace(rules[3], temperature=1.0, noise_key=3)
        rules[4] = replace(rules[4], temperature=2.0, noise_key=4, top_k=9, top_p=0.8)
        tokens = self.check_sampler(pair, logits, Choices([0] * 7, [size] * 7, rules))
        assert (tokens[:3], tokens[3] % 3, tokens[4] % 3, tokens[5:]) == ([63, size - 1, 9], 1, 2, [40, NO_TOKEN])

    def test_draws(self, pair):
        logits = torch.randn(12, SIZES.vocabulary, generator=torch.Generator().manual_seed(0))
        keys = torch.randint(-(2**63), 2**63 - 1, (12,), generator=torch.Generator().manual_seed(1)).tolist()
        rules = [RowRule(row=row, temperature=0.5 + row / 4, noise_key=key) for row, key in enumerate(keys)]
        rules[0].temperature = 1e-45
        rules[1].allowed = list(range(3, SIZES.vocabulary, 50))
        rules[2].edits = {11: (1.0, 30.0)}
        rules[3].top_k = 2**70
        choices = Choices([0] * 11 + [100], [SIZES.vocabulary] * 11 + [200], rules, want_probabilities=True)
        tokens = self.check_sampler(pair, logits, choices)
        assert (torch.tensor(tokens) != logits.argmax(dim=1)).sum() > 8

    @pytest.mark.parametrize(
        ("truncation", "kept"), [({"top_k": 3}, 3), ({"top_p": 0.6}, 3), ({"top_k": 4, "top_p": 0.55}, 2)], ids=str
    )
    def test_truncation_keeps_its_last_token_and_not_the_next(self, pair, truncation, kept):
        """The noise is chosen so that, without truncation, those two tokens would win."""
        ranked = [50, 7, 33, 2, 41]
        logits = torch.full((1, 61), -20.0)
        logits[0, ranked] = 2 * torch.tensor([0.28, 0.24, 0.2, 0.16, 0.12]).log()

        def draw(key):
            return sampler.sample(logits, Choices([0], [61], [RowRule(row=0, temperature=2.0, noise_key=key)])).item()

        keys = [next(key for key in count() if draw(key) == token) for token in ranked[kept - 1 : kept + 1]]
        rules = [RowRule(row=row, temperature=2.0, noise_key=key, **truncation) for row, key in enumerate(keys)]
        last, other = self.check_sampler(pair, logits.repeat(2, 1), Choices([0, 0], [61, 61], rules))
        assert last == ranked[kept - 1]
        assert other in ranked[:kept]

    @staticmethod
    def check_sampler(pair, logits, choices):
        rows, vocabulary = logits.shape
        both = pair([segment([0], 0, rows)], replace(SIZES, vocabulary=vocabulary), choices)
        logits = logits.to(both.device, both.dtype)
        results = torch.zeros(both.shape.logit_rows, 2, device=both.device)
        both.run("sample", both.padded(logits), results)
        expected = sampler.sample(logits, choices)
        assert results[:rows, 0].tolist() == expected.tolist()
        assert not results[rows:].any()
        if choices.want_probabilities:
            torch.testing.assert_close(results[:rows, 1], sampler.probabilities_of(logits, expected), atol=0, rtol=1e-4)
        return expected.tolist()
