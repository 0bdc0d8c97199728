"""Drafts a chunk's tokens with no training, for codecs with one token for each value."""

import numpy as np

from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.decode.sequence import Sequence


class ActionDrafter:
    """Guesses how far each axis moves in each step, and adds that to its last verified value.

    Increments survive a miss, where absolute values would all be off by it. They come from the previous chunk at
    first, then from what the target predicted past its last rejection. Where neither says, an axis keeps its pace.
    One drafter serves one chunk.
    """

    def __init__(self, codec: ActionCodec, shape: tuple[int, int], previous: Floats) -> None:
        self._codec = codec
        self._increments = np.full(shape, np.nan)  # [steps, axes]; the first step's is its whole value
        self._increments[: len(previous)] = previous - _step_before(previous)
        self._steps, self._axes = np.indices(shape)
        self._guess = codec.encode(np.zeros(shape))  # the last whole chunk guessed; it fills out a partial step

    def propose(self, sequences: list[Sequence], depths: list[int]) -> list[list[int]]:
        output = sequences[0].output
        values = self._values(output)
        increments = self._increments.copy()
        increments.flat[: len(output)] = (values - _step_before(values)).flat[: len(output)]
        last_known = np.maximum.accumulate(np.where(np.isnan(increments), 0, self._steps))
        pace = np.where(last_known > 0, increments[last_known, self._axes], 0)
        self._guess = self._codec.encode(np.where(np.isnan(increments), pace, increments).cumsum(axis=0))
        return [self._guess[len(output) :]]

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        # Each prediction is measured from the guess that the target was shown, not from its own previous prediction.
        shown, said = self._values([]), self._values(sequence.output + predicted)
        fresh = slice(len(sequence.output), len(sequence.output) + len(predicted))
        self._increments.flat[fresh] = (said - _step_before(shown)).flat[fresh]

    def release(self, sequence: Sequence) -> None:
        pass

    def _values(self, tokens: list[int]) -> Floats:
        return self._codec.decode(tokens + self._guess[len(tokens) :])


def has_one_token_per_value(codec: ActionCodec, axes: int) -> bool:
    """Tried on two unlike steps, since a codec that spells digits is short for some values."""
    return all(len(codec.encode(np.full((1, axes), value))) == axes for value in (-1e6, 1e6))


def _step_before(values: Floats) -> Floats:
    before = np.zeros_like(values)
    before[1:] = values[:-1]
    return before
