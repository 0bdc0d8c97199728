"""Evenly spaced values for each axis, numbered from 0."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from vla_runtime.contracts import Floats


class Grid:
    """`count` values from `low` to `high`: both ends among them, or the `centres` of that many equal bins."""

    def __init__(
        self, low: Sequence[float] | Floats, high: Sequence[float] | Floats, count: int, *, centres: bool = False
    ) -> None:
        bottom, top = np.array(low, dtype=np.float64), np.array(high, dtype=np.float64)
        if bottom.ndim != 1 or bottom.shape != top.shape or not len(bottom):
            raise ValueError("low and high must each hold one number for each axis")
        if not (np.isfinite(top - bottom).all() and (bottom <= top).all()):
            raise ValueError("each axis's low and high must be finite, and in that order")
        if count < 2:
            raise ValueError(f"an axis needs at least 2 values, not {count}")
        self.count, self.axes = count, len(bottom)
        self.width = np.maximum(top - bottom, 1e-9) / (count if centres else count - 1)
        self.first = bottom + self.width / 2 if centres else bottom
        # A chunk has few values, and for so few Python's own floats are several times quicker than numpy's calls.
        self._scales: list[tuple[float, float]] = list(zip(self.first.tolist(), self.width.tolist(), strict=True))

    def levels(self, actions: Floats) -> Floats:
        """Actions [..., axes] in units of bins, not yet rounded."""
        return np.asarray(((actions - self.first) / self.width).clip(0, self.count - 1))

    def nearest(self, actions: Floats) -> list[int]:
        """The level of each value, step after step."""
        actions = np.asarray(actions)
        if actions.shape[-1:] != (self.axes,):
            raise ValueError(f"actions of shape {actions.shape} do not have {self.axes} axes")
        values = actions.ravel().tolist()
        if any(map(math.isnan, values)):
            raise ValueError("an action is NaN")
        top = self.count - 1
        levels = [(value - first) / width for value, (first, width) in zip(values, cycle(self._scales))]
        return [0 if level < 0 else top if level > top else round(level) for level in levels]

    def actions(self, levels: Sequence[int]) -> Floats:
        """The whole steps among `levels`, [steps, axes]."""
        whole = levels[: len(levels) - len(levels) % self.axes]
        values = [first + level * width for level, (first, width) in zip(whole, cycle(self._scales))]
        return np.array(values, dtype=np.float64).reshape(-1, self.axes)
