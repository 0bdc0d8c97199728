"""An action codec with one token for each value."""

from collections.abc import Sequence

import numpy as np

from vla_runtime.contracts import Floats


class BinCodec:
    """Each axis has `bins` evenly spaced values from `low` to `high`, and a block of token ids of its own."""

    def __init__(self, low: Sequence[float], high: Sequence[float], bins: int, chunk_steps: int) -> None:
        self.bins, self.axes, self.chunk_steps = bins, len(low), chunk_steps
        self.low = np.array(low, dtype=np.float64)
        self.width = np.maximum(np.array(high) - self.low, 1e-9) / (bins - 1)
        self.first_ids = np.arange(self.axes) * bins

    def levels(self, actions: Floats) -> Floats:
        """Actions [..., axes] in units of bins, not yet rounded."""
        return np.asarray(((actions - self.low) / self.width).clip(0, self.bins - 1))

    def encode(self, actions: Floats) -> list[int]:
        tokens: list[int] = (np.rint(self.levels(actions)).astype(int) + self.first_ids).ravel().tolist()
        return tokens

    def decode(self, tokens: Sequence[int]) -> Floats:
        whole = len(tokens) - len(tokens) % self.axes
        levels = np.array(tokens[:whole], dtype=int).reshape(-1, self.axes) - self.first_ids
        if ((levels < 0) | (levels >= self.bins)).any():
            raise ValueError("a token is not one of its axis's bins")
        return np.asarray(self.low + levels * self.width)

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        if len(tokens) >= self.axes * self.chunk_steps:
            return ()
        first = len(tokens) % self.axes * self.bins
        return range(first, first + self.bins)
