"""The batch that every back end reads: each sequence's new rows, end to end, as columns of integers.

A sequence's keys lie in blocks of the KV cache, and its block table lists those in order. Key number n of a sequence
is in slot `table[n // 16] * 16 + n % 16`. Sequences that share a prefix list the same blocks.

One rule says what a row attends to. It sees the first `visible` keys of its sequence, except those that `hidden` names:
bit d of `hidden` stands for the key d places before the row's own. Here are three rows after two cached tokens:

                                 indices    positions   visible    hidden
    causal                       2  3  4    2  3  4     3  4  5    0  0     0
    two-way                      2  3  4    2  3  4     5  5  5    0  0     0
    tree: a, b, then c after a   2  3  4    2  2  3     3  4  5    0  0b10  0b10

A layer with a sliding window also leaves out the keys numbered `position - window` or lower.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

BLOCK_TOKENS = 16
MAX_TREE_NODES = 63  # With this many, `hidden` still fits a signed 64-bit integer.


@dataclass(eq=False, slots=True)
class BlockTable:
    """Where one sequence's keys and values lie. To roll back, lower `length`, but never into the shared blocks."""

    blocks: list[int] = field(default_factory=list)
    length: int = 0  # How many tokens are cached.
    shared: int = 0  # How many of the leading blocks other sequences may read.

    def slots(self, indices: Iterable[int]) -> list[int]:
        blocks = self.blocks
        return [blocks[index // BLOCK_TOKENS] * BLOCK_TOKENS + index % BLOCK_TOKENS for index in indices]


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a pass. They follow the `table.length` tokens that are already cached."""

    table: BlockTable
    tokens: list[int]
    logit_rows: int  # Logits are wanted for this many of the last rows.
    parents: list[int] | None = None  # If the last tokens are a tree: the node that each follows, or -1 for the root.
    embeddings: Tensor | None = None  # [rows, hidden]: rows that come before `tokens`.
    two_way_rows: int = 0  # The sequence's first rows, which all see each other. They come in one segment.
    rope_positions: np.ndarray | None = None  # [3, rows]: positions in time, height and width, as for a chain.

    @property
    def rows(self) -> int:
        return len(self.tokens) + (0 if self.embeddings is None else self.embeddings.shape[0])


class Batch:
    """The columns are lists, since for a few dozen rows a list is built faster than an array. Back ends pack them."""

    def __init__(self, segments: list[Segment], block_tokens: int = BLOCK_TOKENS) -> None:
        self.segments = segments
        self.block_tokens = block_tokens
        self.spans: list[tuple[int, int, int]] = []  # For each segment: its first row, its rows, its cached tokens.
        # These six have an entry for each row.
        self.tokens: list[int] = []  # A token's id, or -1 - k for row k of the embeddings.
        self.indices: list[int] = []  # The number of the row's own key in its sequence.
        self.positions: list[int] = []  # How many tokens come before it. In a tree that is less than its index.
        self.visible: list[int] = []
        self.hidden: list[int] = []
        self.table_starts: list[int] = []  # Where its sequence's block table starts in `blocks`.
        self.blocks: list[int] = []
        self.logit_rows: list[int] = []
        self.embeddings: list[Tensor] = []
        self.embedding_rows = 0
        self.has_rope_positions = False
        for segment in segments:
            self._append(segment)
        self.rows = len(self.tokens)
        self.longest = max(self.visible)  # The most keys that any sequence has after this pass.

    def _append(self, segment: Segment) -> None:
        first_row = len(self.tokens)
        if segment.embeddings is not None:
            first = self.embedding_rows
            self.embedding_rows += segment.embeddings.shape[0]
            self.embeddings.append(segment.embeddings)
            self.tokens += range(-1 - first, -1 - self.embedding_rows, -1)
        self.tokens += segment.tokens
        end_row = len(self.tokens)
        rows = end_row - first_row
        cached = segment.table.length
        indices = range(cached, cached + rows)
        self.spans.append((first_row, rows, cached))
        self.indices += indices
        self.positions += indices
        self.hidden += [0] * rows
        first_causal = cached
        if segment.two_way_rows > cached:
            first_causal = min(segment.two_way_rows, cached + rows)
            self.visible += [segment.two_way_rows] * (first_causal - cached)
        self.visible += range(first_causal + 1, cached + rows + 1)
        self.table_starts += [len(self.blocks)] * rows
        self.blocks += segment.table.blocks
        self.logit_rows += range(end_row - segment.logit_rows, end_row)
        if segment.parents is not None:
            self._branch(segment.parents, end_row - len(segment.parents))
        if segment.rope_positions is not None:
            self.has_rope_positions = True

    def _branch(self, parents: list[int], first_row: int) -> None:
        """Turns the rows from `first_row` on from a chain into a tree. The row before them is its root."""
        for node, parent in enumerate(parents):
            row = first_row + node
            distance = node - parent
            rows_between = (1 << distance) - 2
            self.hidden[row] = (self.hidden[row - distance] << distance) | rows_between
            self.positions[row] = self.positions[row - distance] + 1

    def rope_positions(self) -> np.ndarray:
        """[3, rows]. A sequence that brings none of its own has the same position on all three axes."""
        result = np.tile(np.array(self.positions), (3, 1))
        for segment, (first_row, rows, cached) in zip(self.segments, self.spans, strict=True):
            if segment.rope_positions is not None:
                rows_of_segment = slice(first_row, first_row + rows)
                result[:, rows_of_segment] = segment.rope_positions[:, result[0, rows_of_segment] - cached]
        return result
