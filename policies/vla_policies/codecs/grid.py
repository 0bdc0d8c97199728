"""Evenly spaced values for each axis, numbered from 0."""

from collections.abc import Sequence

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

    def levels(self, actions: Floats) -> Floats:
        """Actions [..., axes] in units of bins, not yet rounded."""
        return np.asarray(((actions - self.first) / self.width).clip(0, self.count - 1))

    def nearest(self, actions: Floats) -> list[int]:
        """The level of each value, step after step."""
        if np.isnan(actions).any():
            raise ValueError("an action is NaN")
        levels: list[int] = np.rint(self.levels(actions)).astype(int).ravel().tolist()
        return levels

    def actions(self, levels: Sequence[int]) -> Floats:
        """The whole steps among `levels`, [steps, axes]."""
        whole = np.array(levels[: len(levels) - len(levels) % self.axes], dtype=int).reshape(-1, self.axes)
        return np.asarray(self.first + whole * self.width)
