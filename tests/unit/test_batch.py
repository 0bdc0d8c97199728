"""The batch's one rule of visibility, against masks that are built from ancestry alone."""

from dataclasses import dataclass
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import model_of, tiny

from vla_runtime.backends.batch import BLOCK_TOKENS, MAX_TREE_NODES, Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache, LayerShape
from vla_runtime.backends.reference.attention import PagedAttention

BLOCKS = 32
SLOTS = BLOCKS * BLOCK_TOKENS


@dataclass
class Shape:
    """A sequence's cached tokens, then a chain of new ones, and then a tree whose root is the chain's last."""

    cached: int
    chain: int
    parents: list[int]
    two_way: int = 0

    @property
    def length(self):
        return self.cached + self.chain + len(self.parents)

    def lineage(self, key):
        """The key and all that it follows, the oldest first."""
        first_node = self.cached + self.chain
        if key < first_node:
            return list(range(key + 1))
        return [*self.lineage(first_node + self.parents[key - first_node]), key]

    def seen(self, key, window):
        """A window is counted along the lineage, as if the branch had been decoded token by token."""
        lineage = self.lineage(key)
        return {*lineage[-window if window else 0 :], *range(key + 1, self.two_way)}

    def segment(self, blocks, tokens=None):
        tokens = tokens or [0] * self.length
        rows = self.length - self.cached
        table = BlockTable(blocks, self.cached)
        return Segment(table, tokens[self.cached :], rows, self.parents or None, two_way_rows=self.two_way)


@st.composite
def shapes(draw, window):
    """As verification does, it keeps a tree shallower than the window."""
    cached = draw(st.sampled_from([0, 0, 1, 15, 16, 33]))
    shape = Shape(cached, draw(st.integers(1, 20)), [])
    if not cached:
        shape.two_way = draw(st.integers(0, shape.chain))
    depths = {-1: 0}
    for node in range(draw(st.sampled_from([0, 0, 3, 12, MAX_TREE_NODES]))):
        parent = draw(st.sampled_from([other for other in depths if not window or depths[other] + 1 < window]))
        depths[node] = depths[parent] + 1
        shape.parents.append(parent)
    return shape


def block_tables(shapes, seed):
    """Scattered blocks. All sequences that have cached a whole block share their first."""
    free = Random(seed).sample(range(BLOCKS), BLOCKS)
    shared = free.pop()
    tables = [[free.pop() for _ in range(shape.length // BLOCK_TOKENS + 1)] for shape in shapes]
    for shape, blocks in zip(shapes, tables, strict=True):
        if shape.cached >= BLOCK_TOKENS:
            blocks[0] = shared
    return tables


def test_the_worked_examples():
    def columns(**options):
        batch = Batch([Segment(BlockTable([0], 2), [7, 8, 9], 3, **options)])
        return batch.indices, batch.positions, batch.visible, batch.hidden

    assert columns() == ([2, 3, 4], [2, 3, 4], [3, 4, 5], [0, 0, 0])
    assert columns(two_way_rows=5) == ([2, 3, 4], [2, 3, 4], [5, 5, 5], [0, 0, 0])
    assert columns(parents=[-1, -1]) == ([2, 3, 4], [2, 3, 3], [3, 4, 5], [0, 0, 0b10])


@pytest.mark.parametrize("window", [None, 2, 5, 24])
@given(data=st.data(), seed=st.integers(0, 99))
def test_each_row_attends_to_the_slots_of_its_lineage_and_no_others(window, data, seed):
    """With equal scores, and a value that marks its slot, attention's output shows which slots a row has read."""
    drawn = data.draw(st.lists(shapes(window), min_size=1, max_size=3))
    tables = block_tables(drawn, seed)
    batch = Batch([shape.segment(blocks) for shape, blocks in zip(drawn, tables, strict=True)])
    cache = KVCache({0: LayerShape(1, SLOTS, SLOTS)}, torch.device("cpu"), torch.float32, SLOTS)
    cache.layer(0)[1][0] = torch.eye(SLOTS)
    read = PagedAttention(batch, cache).attend(0, torch.zeros(1, batch.rows, SLOTS), window)[:, 0]
    slots = []
    positions = []
    for shape, blocks in zip(drawn, tables, strict=True):
        for key in range(shape.cached, shape.length):
            seen = shape.seen(key, window)
            slots.append(sorted(blocks[n // BLOCK_TOKENS] * BLOCK_TOKENS + n % BLOCK_TOKENS for n in seen))
            positions.append(len(shape.lineage(key)) - 1)
    assert [row.nonzero()[:, 0].tolist() for row in read] == slots
    assert batch.positions == positions


@pytest.fixture(scope="module", params=[None, 5])
def windowed(request):
    """transformers' own model, and ours on each back end of the CPU."""
    options = {"sliding_window": request.param, "max_position_embeddings": 200}
    ours = [model_of(tiny("mistral", **options), backend, start_blocks=BLOCKS) for backend in ("torch", "auto")]
    return request.param, tiny("mistral", **options), ours


@given(data=st.data(), seed=st.integers(0, 99))
def test_a_pass_gives_the_logits_of_transformers_under_that_mask(windowed, data, seed):
    window, stock, ours = windowed
    drawn = data.draw(st.lists(shapes(window), min_size=1, max_size=3))
    tables = block_tables(drawn, seed)
    random = Random(seed)
    prefix = random.choices(range(61), k=BLOCK_TOKENS)
    texts = [(prefix + random.choices(range(61), k=shape.length))[: shape.length] for shape in drawn]
    expected = []
    for shape, tokens in zip(drawn, texts, strict=True):
        mask = torch.full((shape.length, shape.length), -torch.inf)
        for key in range(shape.length):
            mask[key, list(shape.seen(key, window))] = 0
        positions = torch.tensor([[len(shape.lineage(key)) - 1 for key in range(shape.length)]])
        with torch.inference_mode():
            logits = stock(torch.tensor([tokens]), attention_mask=mask[None, None], position_ids=positions).logits
        expected.append(logits[0, shape.cached :])
    sequences = list(zip(drawn, tables, texts, strict=True))
    for model in ours:
        for shape, blocks, tokens in sequences:
            if shape.cached:
                model.logits([Segment(BlockTable(blocks), tokens[: shape.cached], 1)])
        logits = model.logits([shape.segment(blocks, tokens) for shape, blocks, tokens in sequences])
        torch.testing.assert_close(logits, torch.cat(expected), atol=3e-4, rtol=1e-4)
