"""What a pass costs on this machine. The curve is measured at load, and corrected by every pass after that."""

import operator
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# Row counts at which the cost is a free parameter. Kernels work in tiles, so among few rows the curve is a staircase.
KNOTS = np.array([*range(1, 17), 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 512, 2048], dtype=np.float64)
NOISE = 0.15  # of one timing, as a share of it
DRIFT = 0.05  # of the whole machine's speed, in each pass
RESHAPING = 0.001  # of each parameter alone, in each pass
OBSERVE_EVERY_S = 0.025  # of passes: learning from each one would slow a small model down
TABLE_ROWS = 512


class Load(NamedTuple):
    """The size of one pass."""

    rows: int
    quiet_rows: int = 0  # those that need no logits
    sequences: int = 1
    context: int = 0  # cached tokens, over all sequences
    attended: int = 0  # the same, counted once for each row


class CostCurve:
    """A Kalman filter. A pass costs a piecewise linear function of its rows, plus a term for each other size.

    When the machine slows down, all costs rise together, also those that are not being observed. Otherwise noise
    would pass for a change in the curve's shape.
    """

    def __init__(self, seconds_by_rows: Mapping[int, float], learns: bool = True) -> None:
        """Needs at least two sizes. Past the largest, the curve goes on at its average slope."""
        self.learns = learns
        rows, seconds = map(np.array, zip(*sorted(seconds_by_rows.items()), strict=True))
        row_s = max((seconds[-1] - seconds[0]) / (rows[-1] - rows[0]), 0.002 * seconds[0])
        curve = np.interp(KNOTS, rows, seconds) + row_s * np.maximum(KNOTS - rows[-1], 0)
        others = row_s * np.array([0.15, 0.2, 2e-4, 2e-4])  # their likely sizes
        self._mean = np.concatenate([curve, np.zeros_like(others)])
        nearness = np.exp(-2 * abs(np.log(KNOTS[:, None] / KNOTS)))
        self._covariance = np.diag(np.concatenate([np.zeros_like(curve), others**2]))
        shape = np.outer(curve, curve) * (0.2**2 + 0.08**2 * nearness) + np.outer(KNOTS, KNOTS) * (0.1 * row_s) ** 2
        self._covariance[: len(KNOTS), : len(KNOTS)] = shape
        self._reshaping = np.zeros_like(self._covariance)
        self._reshaping[: len(KNOTS), : len(KNOTS)] = np.outer(curve, curve) * nearness * RESHAPING**2
        self._knots = KNOTS.tolist()
        self.overhead_s = 0.0  # what a step takes besides its passes, the caller's own work included
        self._unobserved_s = 0.0
        self._tables: dict[int, list[float]] = {}

    @property
    def attended_s(self) -> float:
        """What each cached token adds to the cost of a row."""
        return max(self._mean.item(-1), 0.0)

    def seconds(self, load: Load) -> float:
        others = sum(map(operator.mul, load[1:], self._mean[len(KNOTS) :].tolist()))
        return max(self._at(load.rows) + others, 1e-7)

    def extra_s(self, rows: int) -> list[float]:
        """What 0, 1, 2... further rows would add to a pass. Doubt counts in their favour, so that they get tried."""
        if rows not in self._tables:
            count, here = len(KNOTS), self._features(Load(rows, sequences=0))
            extra = self._mean[:count] - here @ self._mean
            if self.learns:
                shared = self._covariance @ here
                variance = self._covariance.diagonal()[:count] - 2 * shared[:count] + here @ shared
                extra -= 0.5 * np.sqrt(np.maximum(variance, 0))
            table = np.interp(np.arange(rows + 1, rows + min(64 * rows, TABLE_ROWS) + 1), KNOTS, extra)
            self._tables[rows] = [0.0, *np.maximum(table, 0).tolist()]
        return self._tables[rows]

    def rows_within(self, seconds: float) -> int:
        return int(np.interp(seconds, np.maximum.accumulate(self._mean[: len(KNOTS)]), KNOTS))

    def is_compute_bound(self, rows: int) -> bool:
        """Twice the rows would cost half as much again. Below that, reading weights and making calls are the cost."""
        if 2 * rows > KNOTS[-1]:
            return True
        return self._at(2 * rows) >= 1.5 * self._at(rows)

    def observe_overhead(self, seconds: float) -> None:
        if self.learns:  # a pause by the caller is no overhead, so the estimate rises only slowly
            self.overhead_s += 0.05 * (min(seconds, 2 * self.overhead_s + 2e-4) - self.overhead_s)

    def observe(self, load: Load, seconds: float) -> None:
        self._unobserved_s += self._at(load.rows)
        if not self.learns or self._unobserved_s < OBSERVE_EVERY_S:
            return
        self._unobserved_s = 0.0
        self._tables.clear()
        mean, covariance, features = self._mean, self._covariance, self._features(load)
        covariance += (DRIFT**2 * mean)[:, None] * mean + self._reshaping
        shared, expected = covariance @ features, max(float(features @ mean), 0.1 * seconds, 1e-7)
        variance = float(features @ shared) + (NOISE * expected) ** 2
        # One stall, or one page fault, must not bend the curve.
        surprise = min(max(seconds - float(features @ mean), -2 * variance**0.5), 2 * variance**0.5)
        mean += shared * (surprise / variance)
        covariance -= (shared / variance)[:, None] * shared

    def _at(self, rows: int) -> float:
        upper, share = self._between(rows)
        return float((1 - share) * self._mean.item(upper - 1) + share * self._mean.item(upper))

    def _between(self, rows: int) -> tuple[int, float]:
        knots = self._knots
        upper = min(max(bisect_right(knots, rows), 1), len(knots) - 1)
        return upper, (rows - knots[upper - 1]) / (knots[upper] - knots[upper - 1])

    def _features(self, load: Load) -> np.ndarray:
        features, (upper, share) = np.zeros(len(self._mean)), self._between(load.rows)
        features[upper - 1], features[upper] = 1 - share, share
        features[len(KNOTS) :] = load[1:]
        return features
