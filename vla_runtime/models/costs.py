"""What a pass costs on this machine. It is measured at load, and corrected by the passes that follow."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# At these row counts the cost is a free parameter. Kernels work in tiles, so among few rows the curve is a staircase.
KNOTS = (*range(1, 17), 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 512, 2048)
NOISE = 0.15  # The noise in one timing, as a share of it.
DRIFT = 0.05  # How far the whole machine's speed moves between two observations.
RESHAPING = 0.001  # How far each parameter moves alone.
OBSERVE_EVERY_S = 0.025  # Learning from every pass would slow a small model down.
TABLE_ROWS = 512


class PassSize(NamedTuple):
    rows: int
    quiet_rows: int = 0  # Those that need no logits.
    sequences: int = 1
    context: int = 0  # The cached tokens, over all sequences.
    attended: int = 0  # The same, counted once for each row.


class CostModel:
    """A Kalman filter. A pass costs a piecewise linear function of its rows, plus a term for each of its other sizes.

    When the machine slows down, all costs rise together, also those that are not being observed. Otherwise noise
    would pass for a change in the curve's shape.
    """

    def __init__(
        self, seconds_by_rows: Mapping[int, float], padded_rows: Sequence[int] = (), learns: bool = True
    ) -> None:
        """A pass is padded to the next of `padded_rows`. Past the largest size timed, rows cost their average."""
        self.learns = learns
        self._unit_overhead_s = 0.0
        self._padded_rows = padded_rows
        self._knots = [*padded_rows, 2 * padded_rows[-1]] if padded_rows else list(KNOTS)
        knots = np.array(self._knots, dtype=np.float64)
        rows, seconds = map(np.array, zip(*sorted(seconds_by_rows.items()), strict=True))
        row_s = max((seconds[-1] - seconds[0]) / max(rows[-1] - rows[0], 1), 0.002 * seconds[0])
        curve = np.interp(knots, rows, seconds) + row_s * np.maximum(knots - rows[-1], 0)
        likely_other_terms = row_s * np.array([0.15, 0.2, 2e-4, 2e-4])
        self._mean = np.concatenate([curve, np.zeros_like(likely_other_terms)])

        of_curve = np.s_[: len(knots), : len(knots)]
        nearness = np.exp(-2 * abs(np.log(knots[:, None] / knots)))
        self._covariance = np.diag(np.concatenate([np.zeros_like(curve), likely_other_terms**2]))
        self._covariance[of_curve] = np.outer(curve, curve) * (0.2**2 + 0.08**2 * nearness)
        self._covariance[of_curve] += np.outer(knots, knots) * (0.1 * row_s) ** 2
        self._reshaping = np.zeros_like(self._covariance)
        self._reshaping[of_curve] = np.outer(curve, curve) * nearness * RESHAPING**2
        self._unobserved_s = 0.0
        self._publish()

    def seconds(self, size: PassSize) -> float:
        return max(self.seconds_for_rows(size.rows) + sum(map(operator.mul, size[1:], self._other_terms)), 1e-7)

    def seconds_for_rows(self, rows: int) -> float:
        if (seconds := self._seconds_by_rows.get(rows)) is None:
            upper, share = self._between(rows)
            seconds = (1 - share) * self._curve[upper - 1] + share * self._curve[upper]
            self._seconds_by_rows[rows] = seconds
        return seconds

    def extra_s(self, rows: int) -> list[float]:
        """What 0, 1, 2... further rows would add to a pass. Doubt counts in their favour, so that they get tried."""
        if rows not in self._extra_s_by_rows:
            count = len(self._knots)
            here = self._features(PassSize(rows, sequences=0))
            extra = self._mean[:count] - here @ self._mean
            if self.learns:
                shared = self._covariance @ here
                variance = self._covariance.diagonal()[:count] - 2 * shared[:count] + here @ shared
                extra -= 0.5 * np.sqrt(np.maximum(variance, 0))
            totals = np.arange(rows + 1, rows + min(64 * rows, TABLE_ROWS) + 1)
            if self._padded_rows:
                table = extra[np.searchsorted(self._padded_rows, totals)]
            else:
                table = np.interp(totals, self._knots, extra)
            self._extra_s_by_rows[rows] = [0.0, *np.maximum(table, 0).tolist()]
        return self._extra_s_by_rows[rows]

    def rows_within(self, seconds: float) -> int:
        rows = int(np.interp(seconds, np.maximum.accumulate(self._curve), self._knots))
        return self._knots[bisect_right(self._knots, rows) - 1] if self._padded_rows else rows

    def is_compute_bound(self, rows: int) -> bool:
        """Twice the rows would cost half as much again. Below that, reading weights and making calls are the cost."""
        return 2 * rows > self._knots[-1] or self.seconds_for_rows(2 * rows) >= 1.5 * self.seconds_for_rows(rows)

    def is_due(self, rows: int) -> bool:
        """Counts a pass of so many rows, and says whether it should be observed."""
        self._unobserved_s += self.seconds_for_rows(rows)
        return self.learns and self._unobserved_s >= OBSERVE_EVERY_S

    def observe(self, size: PassSize, seconds: float) -> None:
        self._unobserved_s = 0.0
        features = self._features(size)
        self._covariance += (DRIFT**2 * self._mean)[:, None] * self._mean + self._reshaping
        shared = self._covariance @ features
        predicted = float(features @ self._mean)
        variance = float(features @ shared) + (NOISE * max(predicted, 0.1 * seconds, 1e-7)) ** 2
        # One stall, or one page fault, must not bend the curve.
        surprise = min(max(seconds - predicted, -2 * variance**0.5), 2 * variance**0.5)
        self._mean += shared * (surprise / variance)
        self._covariance -= (shared / variance)[:, None] * shared
        self._publish()

    def overhead_s(self, sequences: int) -> float:
        """What a step takes besides its passes. The step itself costs about as much as each of its sequences."""
        return self._unit_overhead_s * (sequences + 1)

    def observe_overhead(self, seconds: float, sequences: int) -> None:
        """A stall is no overhead, so the estimate rises only slowly."""
        if self.learns:
            known_s = self._unit_overhead_s
            self._unit_overhead_s += 0.05 * (min(seconds / (sequences + 1), 2 * known_s + 1e-4) - known_s)

    def _publish(self) -> None:
        """Every step reads the estimates, so they are kept as Python's own floats."""
        mean: list[float] = self._mean.tolist()
        self._curve = mean[: len(self._knots)]
        self._other_terms = mean[len(self._knots) :]
        self.attended_s = max(mean[-1], 0.0)  # What each cached token adds to the cost of a row.
        self._seconds_by_rows: dict[int, float] = {}
        self._extra_s_by_rows: dict[int, list[float]] = {}

    def _between(self, rows: int) -> tuple[int, float]:
        """The knot above a pass of so many rows, and how far the pass is on the way to it from the knot below."""
        knots = self._knots
        if self._padded_rows and rows <= self._padded_rows[-1]:
            rows = knots[bisect_left(knots, rows)]
        upper = min(max(bisect_right(knots, rows), 1), len(knots) - 1)
        return upper, (rows - knots[upper - 1]) / (knots[upper] - knots[upper - 1])

    def _features(self, size: PassSize) -> np.ndarray:
        features = np.zeros(len(self._mean))
        upper, share = self._between(size.rows)
        features[upper - 1] = 1 - share
        features[upper] = share
        features[len(self._knots) :] = size[1:]
        return features
