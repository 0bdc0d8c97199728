"""95% intervals and exact tests for success rates. Written out, because comparing runs needs no scipy."""

import math
from collections.abc import Sequence
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def interval(successes: int, count: int) -> tuple[float, float]:
    """Wilson's, which stays sensible at 0 or `count` successes."""
    middle = (successes + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return middle - half if successes else 0.0, middle + half if successes < count else 1.0


def difference_interval(first: Sequence[bool], second: Sequence[bool], paired: bool) -> tuple[float, float]:
    """Newcombe's, for the second rate less the first: each side joins the two Wilson intervals."""
    rate_a, rate_b = sum(first) / len(first), sum(second) / len(second)
    (low_a, high_a), (low_b, high_b) = interval(sum(first), len(first)), interval(sum(second), len(second))
    correlation = _correlation(first, second) if paired else 0.0

    def reach(x: float, y: float) -> float:
        return math.sqrt(max(x * x - 2 * correlation * x * y + y * y, 0))

    difference = rate_b - rate_a
    return difference - reach(rate_b - low_b, high_a - rate_a), difference + reach(high_b - rate_b, rate_a - low_a)


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact test: were the runs alike, each seed on which they differ would be a fair coin."""
    count = only_first + only_second
    tail = range(min(only_first, only_second) + 1)
    return min(2 * sum(math.exp(_log_choose(count, k) - count * math.log(2)) for k in tail), 1.0)


def unpaired_p_value(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Fisher's exact test: the chance of a split of the successes that is no likelier than this one."""
    a, b, successes = len(first), len(second), sum(first) + sum(second)
    chances = {
        k: math.exp(_log_choose(a, k) + _log_choose(b, successes - k) - _log_choose(a + b, successes))
        for k in range(max(successes - b, 0), min(successes, a) + 1)
    }
    seen = chances[sum(first)] * (1 + 1e-7)  # so that rounding splits no tie
    return min(sum(chance for chance in chances.values() if chance <= seen), 1.0)


def _correlation(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The phi coefficient, with Newcombe's correction for continuity."""
    count, wins_a, wins_b = len(first), sum(first), sum(second)
    excess = count * sum(a and b for a, b in zip(first, second, strict=True)) - wins_a * wins_b
    spread = math.sqrt(wins_a * (count - wins_a) * wins_b * (count - wins_b))
    return (max(excess - count / 2, 0) if excess > 0 else excess) / spread if spread else 0.0


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
