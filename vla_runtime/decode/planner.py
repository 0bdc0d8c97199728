"""Chooses each sequence's drafter and depth for one step, to get the most weighted tokens for the time. Pure logic.

A slot is one drafted token. It is worth the chance that it and all before it are accepted. At a given price of time,
the best k slots over all sequences form a prefix of each, so one scan over k finds the best plan on any cost curve.
The right price is the rate that the best plan itself achieves, and a few rounds find it (Dinkelbach's method).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(kw_only=True, slots=True)
class Bid:
    """One sequence's offer. Element j of a list is the chance that drafts 0 to j are all accepted."""

    weight: float = 1.0  # what one of its tokens is worth
    free: list[float] = field(default_factory=list)  # from the drafter that costs nothing
    model: list[float] = field(default_factory=list)  # from the draft model
    drafted: int = 0  # how many of `model` exist already
    row_s: float = 0.0  # what its context adds to each row's cost
    catch_up_s: float = 0.0  # the draft model's backlog, spread over the drafts that it will get accepted


@dataclass(frozen=True, kw_only=True, slots=True)
class Prices:
    plain_s: float  # the step with no draft
    extra_s: Sequence[float]  # what 0, 1, 2... drafted rows add to it; no more may be drafted
    draft_pass_s: float = 0.0  # one pass of the draft model...
    draft_row_s: float = 0.0  # ...and each sequence in it


class Plan(NamedTuple):
    depths: list[int]
    by_model: list[bool]
    tokens: float  # expected, and weighted
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Slot(NamedTuple):
    loss: float  # its price less its worth: the lower the better
    depth: int
    bidder: int
    tokens: float
    seconds: float


def plan(bids: list[Bid], prices: Prices) -> Plan:
    best = _plain(bids, prices)
    while (better := plan_at(bids, prices, best.rate)).rate > best.rate * (1 + 1e-9):
        best = better
    return best


def plan_at(bids: list[Bid], prices: Prices, rate: float) -> Plan:
    """The plan with the most tokens to spare, if each second costs `rate` of them."""
    free = [_slots(index, bid, False, prices, rate) for index, bid in enumerate(bids)]
    best = _fill(bids, free, [False] * len(bids), 0, prices, rate)
    if not any(bid.model for bid in bids):
        return best
    # To choose a sequence's drafter, rows are priced as if all sequences went equally deep.
    deepest, last = max(max(len(bid.free), len(bid.model)) for bid in bids), len(prices.extra_s) - 1
    shares = [rate * prices.extra_s[min(len(bids) * depth, last)] / len(bids) for depth in range(deepest + 1)]
    modelled = [_slots(index, bid, True, prices, rate) for index, bid in enumerate(bids)]
    to_beat = [_surplus(slots, shares) if slots else -1.0 for slots in free]
    keen = [index for index, slots in enumerate(modelled) if _surplus(slots, shares) > to_beat[index]]
    for passes in range(max((len(modelled[index]) - bids[index].drafted + 1 for index in keen), default=0)):
        offers, by_model = list(free), [False] * len(bids)
        for index in keen:
            if _surplus(slots := modelled[index][: bids[index].drafted + passes], shares) > to_beat[index]:
                offers[index], by_model[index] = slots, True
        if any(by_model):
            other = _fill(bids, offers, by_model, passes, prices, rate)
            best = max(best, other, key=lambda plan: plan.tokens - rate * plan.seconds)
    return best


def _plain(bids: list[Bid], prices: Prices) -> Plan:
    return Plan([0] * len(bids), [False] * len(bids), sum(bid.weight for bid in bids), prices.plain_s)


def _slots(bidder: int, bid: Bid, by_model: bool, prices: Prices, rate: float) -> list[Slot]:
    """Those that would pay even if rows were free."""
    slots = []
    for depth, chance in enumerate(bid.model if by_model else bid.free, 1):
        seconds = bid.row_s
        if by_model and depth > bid.drafted:
            seconds += prices.draft_row_s + chance * bid.catch_up_s
        if (loss := rate * seconds - bid.weight * chance) >= 0:
            break
        slots.append(Slot(loss, depth, bidder, bid.weight * chance, seconds))
    return slots


def _surplus(slots: list[Slot], row_prices: list[float]) -> float:
    best = total = 0.0
    for slot in slots:
        total -= slot.loss
        best = max(best, total - row_prices[slot.depth])
    return best


def _fill(
    bids: list[Bid], offers: list[list[Slot]], by_model: list[bool], passes: int, prices: Prices, rate: float
) -> Plan:
    """Takes the best k slots, for the best k."""
    ranked = sorted(slot for slots in offers for slot in slots)
    taken, best, total = 0, 0.0, 0.0
    for count, (slot, extra_s) in enumerate(zip(ranked, prices.extra_s[1:], strict=False), 1):
        total -= slot.loss
        if total - rate * extra_s > best:
            taken, best = count, total - rate * extra_s
    depths, _, tokens, seconds = _plain(bids, prices)
    for slot in ranked[:taken]:
        depths[slot.bidder] = slot.depth
        tokens += slot.tokens
        seconds += slot.seconds
    seconds += prices.extra_s[taken] + passes * prices.draft_pass_s
    return Plan(depths, [used and depth > 0 for used, depth in zip(by_model, depths, strict=True)], tokens, seconds)
