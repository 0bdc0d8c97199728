"""The padded shapes for which graphs are recorded, and how attention is launched for each.

A batch that fits no shape runs the same kernels without a graph. For a vocabulary of 150,000 in 16 bits, the graphs'
logits take about 1.1 GB while they are recorded, and 0.6 GB afterwards.
"""

from bisect import bisect_left
from dataclasses import dataclass

from triton import cdiv, next_power_of_2

from vla_runtime.backends.weights import Architecture

# Up to about 100 rows a pass takes little longer than one row, so padding there is nearly free.
PADDED_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
PADDED_SEQUENCES = (1, 4, 16, 64, 256)
MAX_PADDED_LOGIT_ROWS = 512  # The larger shapes are for two-way prompts, which need few logits.
MAX_SPLITS = 16


@dataclass(frozen=True, kw_only=True)
class Shape:
    rows: int
    logit_rows: int
    tiles: int  # A tile is a run of one sequence's rows, which attention takes together.
    tile_rows: int
    block_m: int  # A tile's rows times the query heads that share a key head, rounded up.
    splits: int  # Into how many parts a tile's keys are divided, so that a small batch still fills the device.


class Shapes:
    def __init__(self, sizes: Architecture, max_batch: int, multiprocessors: int) -> None:
        self._sizes = sizes
        self._multiprocessors = multiprocessors
        self._sequences = (*(count for count in PADDED_SEQUENCES if count < max_batch), max_batch)
        self.padded: dict[tuple[int, int], Shape] = {}
        for rows in PADDED_ROWS:
            # Each sequence has a row at least, so these are all the counts that a batch of so many rows can reach.
            for sequences in self._sequences[: bisect_left(self._sequences, rows) + 1]:
                self.padded[rows, sequences] = self.exact(rows, sequences, min(rows, MAX_PADDED_LOGIT_ROWS))

    def padded_for(self, rows: int, sequences: int, logit_rows: int) -> Shape | None:
        """None for a batch that is larger than any graph."""
        if rows > PADDED_ROWS[-1] or sequences > self._sequences[-1] or logit_rows > MAX_PADDED_LOGIT_ROWS:
            return None
        padded_rows = PADDED_ROWS[bisect_left(PADDED_ROWS, rows)]
        return self.padded[padded_rows, self._sequences[bisect_left(self._sequences, sequences)]]

    def exact(self, rows: int, sequences: int, logit_rows: int) -> Shape:
        """It holds any batch of at most these sizes."""
        sequences = min(sequences, rows)
        group = self._sizes.heads // self._sizes.kv_heads
        block_m = 16 if rows * group <= 16 * sequences else 64
        tile_rows = block_m // group
        programs = max(sequences, cdiv(rows, tile_rows)) * self._sizes.kv_heads
        return Shape(
            rows=rows,
            logit_rows=logit_rows,
            tiles=sequences + (rows - sequences) // tile_rows,
            tile_rows=tile_rows,
            block_m=block_m,
            splits=min(next_power_of_2(max(self._multiprocessors * 3 // 4 // programs, 1)), MAX_SPLITS),
        )
