"""Chooses each sequence's drafter and depth for one step, to get the most weighted tokens for the time. Pure logic.

A drafted token is worth the chance that it and all before it are accepted. At a given price of time, the best k tokens
over all sequences form a prefix of each one's draft, so one scan over k finds the best plan on any cost curve.
The right price is the rate that the best plan itself achieves, and a few rounds find it (Dinkelbach's method).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(kw_only=True, slots=True)
class Prospect:
    """What one sequence could gain. Element j of a list is the chance that drafted tokens 0 to j are all accepted."""

    weight: float = 1.0  # What one of its tokens is worth.
    free: list[float] = field(default_factory=list)  # From the drafter that costs nothing.
    model: list[float] = field(default_factory=list)  # From the draft model.
    drafted: int = 0  # How many of `model` exist already.
    row_s: float = 0.0  # What its context adds to each row's cost.
    catch_up_s: float = 0.0  # The draft model's backlog, spread over the tokens that it will get accepted.


@dataclass(frozen=True, kw_only=True, slots=True)
class Prices:
    plain_s: float  # The step with no draft.
    extra_s: Sequence[float]  # What 0, 1, 2... drafted rows add to it. No more than these may be drafted.
    draft_pass_s: float = 0.0  # One pass of the draft model.
    draft_row_s: float = 0.0  # Each sequence in such a pass.


class Plan(NamedTuple):
    depths: list[int]
    by_model: list[bool]
    tokens: float  # Expected, and weighted.
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


# A token that might be drafted: its price less its worth, its depth, its sequence's number, its worth, its seconds.
Candidate = tuple[float, int, int, float, float]


def plan(prospects: list[Prospect], prices: Prices) -> Plan:
    best = _plain(prospects, prices)
    while (better := plan_at(prospects, prices, best.rate)).rate > best.rate * (1 + 1e-9):
        best = better
    return best


def plan_at(prospects: list[Prospect], prices: Prices, rate: float) -> Plan:
    """The plan with the most tokens to spare, if each second costs `rate` of them."""
    count = len(prospects)
    free = [_candidates(index, prospect, False, prices, rate) for index, prospect in enumerate(prospects)]
    best = _fill(prospects, free, [False] * count, 0, prices, rate)
    if not any(prospect.model for prospect in prospects):
        return best
    # To choose a sequence's drafter, rows are priced as if all sequences went equally deep.
    deepest = max(max(len(prospect.free), len(prospect.model)) for prospect in prospects)
    most_rows = len(prices.extra_s) - 1
    row_prices = [rate * prices.extra_s[min(count * depth, most_rows)] / count for depth in range(deepest + 1)]
    modelled = [_candidates(index, prospect, True, prices, rate) for index, prospect in enumerate(prospects)]
    to_beat = [_surplus(candidates, row_prices) if candidates else -1.0 for candidates in free]
    keen = [index for index in range(count) if _surplus(modelled[index], row_prices) > to_beat[index]]
    for passes in range(max((len(modelled[index]) - prospects[index].drafted + 1 for index in keen), default=0)):
        offered = list(free)
        by_model = [False] * count
        for index in keen:
            candidates = modelled[index][: prospects[index].drafted + passes]
            if _surplus(candidates, row_prices) > to_beat[index]:
                offered[index] = candidates
                by_model[index] = True
        if any(by_model):
            other = _fill(prospects, offered, by_model, passes, prices, rate)
            best = max(best, other, key=lambda plan: plan.tokens - rate * plan.seconds)
    return best


def _plain(prospects: list[Prospect], prices: Prices) -> Plan:
    count = len(prospects)
    return Plan([0] * count, [False] * count, sum(prospect.weight for prospect in prospects), prices.plain_s)


def _candidates(index: int, prospect: Prospect, by_model: bool, prices: Prices, rate: float) -> list[Candidate]:
    """Those that would pay if rows were free."""
    candidates = []
    for depth, chance in enumerate(prospect.model if by_model else prospect.free, 1):
        seconds = prospect.row_s
        if by_model and depth > prospect.drafted:
            seconds += prices.draft_row_s + chance * prospect.catch_up_s
        worth = prospect.weight * chance
        if (loss := rate * seconds - worth) >= 0:
            break
        candidates.append((loss, depth, index, worth, seconds))
    return candidates


def _surplus(candidates: list[Candidate], row_prices: list[float]) -> float:
    best = total = 0.0
    for loss, depth, _, _, _ in candidates:
        total -= loss
        best = max(best, total - row_prices[depth])
    return best


def _fill(
    prospects: list[Prospect],
    offered: list[list[Candidate]],
    by_model: list[bool],
    passes: int,
    prices: Prices,
    rate: float,
) -> Plan:
    """Takes the best k candidates, for the best k."""
    ranked = sorted(candidate for candidates in offered for candidate in candidates)
    taken = 0
    best = total = 0.0
    for count, candidate in enumerate(ranked[: len(prices.extra_s) - 1], 1):
        total -= candidate[0]
        if (surplus := total - rate * prices.extra_s[count]) > best:
            taken = count
            best = surplus
    depths, _, tokens, seconds = _plain(prospects, prices)
    for _, depth, index, worth, candidate_s in ranked[:taken]:
        depths[index] = depth
        tokens += worth
        seconds += candidate_s
    seconds += prices.extra_s[taken] + passes * prices.draft_pass_s
    return Plan(depths, [used and depth > 0 for used, depth in zip(by_model, depths, strict=True)], tokens, seconds)
