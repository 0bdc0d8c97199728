"""Drafts a chunk's tokens with no training, for codecs with one token for each value and bins numbered in order."""

import numpy as np

from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.lookup import LookupDrafter
from vla_runtime.decode.sequence import Drafter, Sequence

FAR = 1e6  # beyond any axis's range


class ActionDrafter:
    """Guesses how many bins each axis moves in each step, and adds that to its last verified bin.

    Increments survive a miss, where absolute values would all be off by it. They come from the previous chunk at
    first, then from what the target predicted past its last rejection. Where neither says, an axis keeps its pace.
    One drafter serves one chunk.
    """

    def __init__(self, bounds: list[tuple[int, int]], previous: list[int]) -> None:
        """`previous` is what the last chunk planned for this one's ticks, as tokens."""
        self._bounds, self._axes = bounds, len(bounds)
        self._increments: dict[int, int] = {}  # by position; in the first step, the whole token
        self._shown = previous  # the output and the draft that the target last saw
        self._learn(0, previous)

    def propose(self, sequence: Sequence, depth: int) -> Guess:
        output, axes = sequence.output, self._axes
        tokens = self._shown = list(output)
        for position in range(len(output), len(output) + depth):
            increment = self._increments.get(position)
            if increment is None:
                increment = tokens[-axes] - tokens[-2 * axes] if position >= 2 * axes else 0
            lowest, highest = self._bounds[position % axes]
            tokens.append(min(max(self._step_before(position) + increment, lowest), highest))
        # One grade for all: a weak guess still earns its row, since the target's prediction there mends the next draft.
        return Guess("action", tokens[len(output) :], [0] * depth)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        self._learn(len(sequence.output), predicted)

    def _learn(self, first_position: int, tokens: list[int]) -> None:
        """A prediction is measured from the guess that the target was shown, not from its own previous prediction."""
        for position, token in enumerate(tokens, first_position):
            self._increments[position] = token - self._step_before(position)

    def _step_before(self, position: int) -> int:
        return self._shown[position - self._axes] if position >= self._axes else 0


def bin_bounds(codec: ActionCodec, axes: int) -> list[tuple[int, int]] | None:
    """Each axis's lowest and highest token; None if the codec does not spend one token on each value."""
    bottom, top = (codec.encode(np.full((1, axes), value)) for value in (-FAR, FAR))
    if not len(bottom) == len(top) == axes:
        return None
    return [(min(pair), max(pair)) for pair in zip(bottom, top, strict=True)]


def drafter_for(codec: ActionCodec, previous: Floats, played: Floats | None = None) -> Drafter:
    """The drafter for one chunk. `previous` [steps, axes] is what the last chunk planned from this one's first tick."""
    if getattr(codec, "streams", True) and (bounds := bin_bounds(codec, previous.shape[1])) is not None:
        return ActionDrafter(bounds, codec.encode(previous))
    return LookupDrafter()
