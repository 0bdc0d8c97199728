"""ACT's temporal ensembling: each tick's action is a weighted mean of every chunk that covered that tick.

A robot that does not ask on every tick averages fewer chunks. A new episode or task starts afresh.
"""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from vla_runtime.contracts import Floats

PAPER_COEFFICIENT = 0.01


@dataclass(frozen=True)
class Ensemble:
    """Aligned by tick, so a robot need not ask at every one."""

    tick: int
    actions: Floats  # [steps, axes], the means from `tick` on
    counts: Floats  # [steps, 1], of the chunks in each mean
    weights: Floats  # [steps, 1], their sum

    @classmethod
    def after(cls, earlier: Self | None, tick: int, chunk: Floats, coefficient: float) -> Self:
        """The i-th chunk to cover a tick has the weight exp(-coefficient * i)."""
        sums, counts, weights = np.zeros(chunk.shape), np.zeros((len(chunk), 1)), np.zeros((len(chunk), 1))
        if earlier is not None and 0 < (gone := tick - earlier.tick) < len(chunk):
            counts[:-gone], weights[:-gone] = earlier.counts[gone:], earlier.weights[gone:]
            sums[:-gone] = earlier.actions[gone:] * earlier.weights[gone:]
        weight = np.exp(-coefficient * counts)
        return cls(tick, (sums + weight * chunk) / (weights + weight), counts + 1, weights + weight)
