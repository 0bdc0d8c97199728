"""Action codecs with one token for each value."""

from collections.abc import Sequence
from itertools import cycle
from operator import add, sub

import numpy as np

from vla_policies.codecs.grid import Grid
from vla_runtime.contracts import Floats


class BinCodec:
    """Each axis has `bins` evenly spaced values from `low` to `high`, and a block of token ids from `first_id` on.

    With `shared`, all axes use the same block; otherwise their blocks follow one another.
    """

    def __init__(
        self,
        low: Sequence[float] | Floats,
        high: Sequence[float] | Floats,
        bins: int,
        chunk_steps: int,
        *,
        first_id: int = 0,
        shared: bool = False,
    ) -> None:
        self.grid = Grid(low, high, bins)
        self.bins, self.axes, self.chunk_steps = bins, self.grid.axes, chunk_steps
        self._first_ids = [first_id + (0 if shared else axis * bins) for axis in range(self.axes)]
        self._blocks = [range(first, first + bins) for first in self._first_ids]

    def encode(self, actions: Floats) -> list[int]:
        return list(map(add, self.grid.nearest(actions), cycle(self._first_ids)))

    def decode(self, tokens: Sequence[int]) -> Floats:
        levels = list(map(sub, tokens, cycle(self._first_ids)))
        if levels and not 0 <= min(levels) <= max(levels) < self.bins:
            raise ValueError("a token is not one of its axis's bins")
        return self.grid.actions(levels)

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        count = len(tokens)
        return self._blocks[count % self.axes] if count < self.axes * self.chunk_steps else ()


class OpenVlaCodec:
    """OpenVLA's bins: the last `bins` ids below `vocabulary`, shared by all axes, the lowest value at the highest id.

    `bins` edges from `low` to `high` make one bin fewer. The spare token is for `high` itself, and means the last bin.
    """

    def __init__(
        self,
        low: Sequence[float] | Floats,
        high: Sequence[float] | Floats,
        *,
        vocabulary: int = 32000,
        bins: int = 256,
        chunk_steps: int = 1,
    ) -> None:
        self.grid = Grid(low, high, bins - 1, centres=True)
        self.bins, self.axes, self.chunk_steps = bins, self.grid.axes, chunk_steps
        self._high, self._ids = np.array(high), range(vocabulary - bins, vocabulary)

    def encode(self, actions: Floats) -> list[int]:
        levels = zip(self.grid.nearest(actions), (actions >= self._high).ravel().tolist(), strict=True)
        return [self._ids[0] if at_the_top else self._ids[-1] - level for level, at_the_top in levels]

    def decode(self, tokens: Sequence[int]) -> Floats:
        if not all(token in self._ids for token in tokens):
            raise ValueError("a token is not one of the action bins")
        return self.grid.actions([min(self._ids[-1] - token, self.bins - 2) for token in tokens])

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        return self._ids if len(tokens) < self.axes * self.chunk_steps else ()
