"""Gets each sequence its draft for one step: asks the planner, runs the drafters, and learns from the outcome."""

import logging
import math
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import cast

from vla_runtime.decode import draft_model, planner, trees
from vla_runtime.decode.acceptance import Acceptance, Belief, Guess
from vla_runtime.decode.costs import CostCurve, Load
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.planner import Bid, Prices
from vla_runtime.decode.scheduler import SHORT_ROWS
from vla_runtime.decode.sequence import Sequence
from vla_runtime.decode.static import most_rows_each

MAX_PLANNED_DEPTH = 32
MAX_DRAFT_ROWS = 512  # in one pass: each has a row of logits, as wide as the vocabulary
HORIZON_PASSES = 5  # of the draft model, looked ahead; the plan is made again after each
UNSEEN = "unseen"  # a drafter's name and its one grade: the draft model's tokens, before their confidence is known
PROBING_SHARE = 0.005  # of the time, spent on finding out whether an idle draft model has become useful
PLAN_EVERY_S = 0.005  # for each sequence. Planning each step would slow a tiny model by a sixth
EAGER_STEPS = 200  # at first, acceptance is learnt from the steps between plans too
BRANCHING_PRICE = 0.04  # in tokens for a row. Dearer rows go to a chain, which is cheaper to draft
GROWING_S = 3e-5  # to add a token to a tree
LIKELY_TOKENS = 128  # still to come, where the limit is further off


@dataclass(slots=True)
class Offer:
    """One sequence's guesses in one step. Those that are not verified are scored all the same."""

    limit: int
    free: Guess = field(default_factory=lambda: Guess(""))
    model: Guess = field(default_factory=lambda: Guess(draft_model.NAME))
    chances: list[float] | None = None  # if the free guess is a tree
    model_limit: int = 0
    by_model: bool = False
    depth: int = 0


class Speculator:
    def __init__(self, costs: CostCurve, model: ModelDrafter | None) -> None:
        self.costs, self.model = costs, model
        self._acceptance = Acceptance()
        self._offers: dict[Sequence, Offer] = {}
        self._unplanned_s, self._plain_s, self._row_price, self._deepest = math.inf, 0.0, 0.0, 0
        self._coasted, self._branch_price = 0, math.inf
        self.model_s = 0.0  # spent in the draft model, so far
        self._probing_credit_s = 0.0
        self._probed: Sequence | None = None  # while its probes keep being right

    def draft(self, sequences: list[Sequence], plain: Load, rows: int, backlog_rows: int) -> dict[Sequence, Guess]:
        """The pass has `rows` before any draft. `plain` is a later one, once all in the batch are past their prompts.

        That one sets a token's worth, since an accepted draft saves its sequence a place in a later pass.
        """
        self._unplanned_s += self._plain_s
        coasting = self.model is None and self._unplanned_s < PLAN_EVERY_S * len(sequences)
        deepest = min(self._deepest + 4, MAX_PLANNED_DEPTH) if coasting else MAX_PLANNED_DEPTH
        self._offers = offers = {sequence: self._offer(sequence, deepest, len(sequences)) for sequence in sequences}
        bids = {sequence: self._free_bid(sequence) for sequence in sequences if sequence.depth is None}
        if coasting:
            self._coast(bids)
            self._coasted += 1
            if self._coasted > EAGER_STEPS:
                self._offers = {}  # from then on, the steps that are planned teach enough
        elif bids:
            self._plan(bids, self._prices(plain, len(bids), rows + sum(o.depth for o in offers.values())), backlog_rows)
        while wanting := self._wanting():
            self._run_model(wanting, backlog_rows)
        chosen = {s: offer.model if offer.by_model else offer.free for s, offer in offers.items()}
        return {s: guess.first(offers[s].depth) for s, guess in chosen.items()}

    def learn(self, sequence: Sequence, gained: list[int]) -> None:
        """Only tokens up to the first miss are evidence: the later ones followed a wrong one."""
        if sequence.depth is not None or (offer := self._offers.pop(sequence, None)) is None:
            return
        if offer.chances is not None:
            trees.learn(cast(trees.Branching, sequence.drafter), sequence.output, len(gained), self._acceptance)
        for guess in (offer.free, offer.model):
            for token, grade, truth in zip(guess.tokens, guess.grades, gained, strict=False):
                self._acceptance.observe(guess.drafter, grade, sequence.knacks[guess.drafter], token == truth)
                if guess is offer.model:
                    self._acceptance.observe(UNSEEN, UNSEEN, sequence.knacks[UNSEEN], token == truth)
                if token != truth:
                    break
        if sequence is self._probed and offer.model.tokens != gained[:1]:
            self._probed = None

    def release(self, sequence: Sequence) -> None:
        self._offers.pop(sequence, None)
        if self.model is not None:
            self.model.release(sequence)

    def _offer(self, sequence: Sequence, deepest: int, count: int) -> Offer:
        """A fixed depth is settled here, and goes to the draft model if there is one."""
        # The pass adds one token of its own after the last accepted draft.
        room = min(sequence.max_tokens - len(sequence.output) - 1, MAX_DRAFT_ROWS // count)
        offer = Offer(limit=min(deepest if sequence.depth is None else sequence.depth, room))
        if self.model is not None:
            offer.model_limit = max(min(offer.limit, self.model.room(sequence)), 0)
        if sequence.depth is not None and offer.model_limit:
            offer.by_model, offer.depth = True, offer.model_limit
        elif (drafter := sequence.drafter) is not None and offer.limit:
            try:
                if sequence.depth is None and self._branch_price < BRANCHING_PRICE and hasattr(drafter, "options"):
                    offer.limit = max(most_rows_each(count) - min(sequence.uncached, SHORT_ROWS), 1)  # a graph's limit
                    offer.free, offer.chances = trees.grow(
                        cast(trees.Branching, drafter),
                        sequence.output,
                        self._acceptance,
                        offer.limit,
                        room,
                        self._branch_price,
                    )
                else:
                    offer.free = drafter.propose(sequence, offer.limit)
            except Exception as error:  # a sequence is exact without its drafter
                logging.getLogger(__name__).warning("A drafter failed, and its sequence goes on without: %r", error)
                sequence.drafter = None
            offer.free = offer.free.first(offer.limit)
            offer.depth = 0 if sequence.depth is None else len(offer.free.tokens)
        return offer

    def _plan(self, bids: dict[Sequence, Bid], prices: Prices, backlog_rows: int) -> None:
        """Plans before the draft model runs, and again at the same price of time after each of its passes."""
        if self.model is not None:
            # The least that a token of the model's must be worth. On a full machine none is, and nothing is spent.
            row_s = min(extra_s / rows for rows, extra_s in enumerate(prices.extra_s[1:16], 1))
            least = (prices.draft_row_s + row_s) * sum(bid.weight for bid in bids.values()) / prices.plain_s
            for sequence, bid in bids.items():
                self._bid_model(sequence, bid, least, prices.draft_row_s)
        first = plan = planner.plan(list(bids.values()), prices)
        self._remember(plan, list(bids.values()), prices)
        while True:
            for sequence, depth, by_model in zip(bids, plan.depths, plan.by_model, strict=True):
                self._offers[sequence].depth, self._offers[sequence].by_model = depth, by_model
            if not (wanting := self._wanting()):
                break
            self._run_model(wanting, backlog_rows)
            for sequence in bids.keys() & wanting:
                self._bid_model(sequence, bids[sequence])
            plan = planner.plan_at(list(bids.values()), prices, first.rate)
        if self.model is not None and not any(first.by_model):
            self._probe(bids, prices, backlog_rows)

    def _wanting(self) -> list[Sequence]:
        return [s for s, offer in self._offers.items() if offer.by_model and len(offer.model.tokens) < offer.depth]

    def _free_bid(self, sequence: Sequence) -> Bid:
        guess, chances = self._offers[sequence].free, self._offers[sequence].chances
        if chances is None:
            chances = self._acceptance.chances(guess.drafter, guess.grades, sequence.knacks[guess.drafter])
        return Bid(weight=sequence.weight, free=chances, row_s=self.costs.attended_s * sequence.length)

    def _bid_model(self, sequence: Sequence, bid: Bid, least: float = 0.0, row_s: float = 0.0) -> None:
        """The tokens that it has drafted, by their confidence, then those that it might."""
        offer, knacks, chances = self._offers[sequence], sequence.knacks, self._acceptance.chances
        bid.model = chances(draft_model.NAME, offer.model.grades[: offer.limit], knacks[draft_model.NAME])
        bid.drafted, bid.catch_up_s = len(bid.model), 0.0
        ahead = chances(UNSEEN, [UNSEEN] * min(HORIZON_PASSES, offer.model_limit - bid.drafted), knacks[UNSEEN])
        if bid.drafted == len(offer.model.tokens) and ahead and bid.weight * ahead[0] > least:
            bid.model += [chance * (bid.model[-1] if bid.model else 1) for chance in ahead]
            if not bid.drafted:
                to_come = min(sequence.max_tokens - len(sequence.output), max(LIKELY_TOKENS, len(sequence.output)))
                accepted = to_come * ahead[0] / (1 + ahead[0])  # at depth 1, where it matters: the target adds its own
                # A draft that is accepted whole also leaves the draft model a row behind.
                bid.catch_up_s = self._backlog_s(sequence) / accepted + row_s

    def _prices(self, plain: Load, bidders: int, rows: int) -> Prices:
        plain_s = (self.costs.seconds(plain) + self.costs.overhead_s) * bidders / plain.sequences
        extra_s = self.costs.extra_s(rows)
        if self.model is None:
            return Prices(plain_s=plain_s, extra_s=extra_s)
        count, context = max(bidders, 2), plain.context // plain.sequences
        one_s, all_s = (self.model.costs.seconds(Load(n, 0, n, n * context, n * context)) for n in (1, count))
        row_s = min(max(all_s - one_s, 0) / (count - 1), one_s)
        return Prices(plain_s=plain_s, extra_s=extra_s, draft_pass_s=one_s - row_s, draft_row_s=row_s)

    def _remember(self, plan: planner.Plan, bids: list[Bid], prices: Prices) -> None:
        """Keeps the price of a row near this plan, in tokens of average weight."""
        drafted = sum(plan.depths)
        low, high = max(drafted - 6, 0), min(drafted + 6, len(prices.extra_s) - 1)
        row_s = (prices.extra_s[high] - prices.extra_s[low]) / (high - low) + fmean(bid.row_s for bid in bids)
        self._row_price = plan.rate * row_s / fmean(bid.weight for bid in bids)
        self._branch_price = self._row_price + plan.rate * GROWING_S
        self._unplanned_s, self._plain_s, self._deepest = 0.0, prices.plain_s, max(*plan.depths, 4)

    def _coast(self, bids: dict[Sequence, Bid]) -> None:
        """Between plans, each sequence takes the rows that are worth the last plan's price."""
        price = self._row_price * sum(bid.weight for bid in bids.values()) / max(len(bids), 1)
        for sequence, bid in bids.items():
            self._offers[sequence].depth = sum(bid.weight * chance > price for chance in bid.free)

    def _backlog_s(self, sequence: Sequence) -> float:
        assert self.model is not None
        rows = self.model.backlog(sequence)
        if rows <= 1:
            return 0.0
        return max(self.model.costs.seconds(Load(rows + 1, rows)) - self.model.costs.seconds(Load(1)), 0.0)

    def _run_model(self, sequences: list[Sequence], backlog_rows: int) -> None:
        assert self.model is not None
        started = self.model.clock()
        try:
            going = self.model.extend({s: self._offers[s].model for s in sequences}, backlog_rows)
        except Exception as error:
            logging.getLogger(__name__).warning("The draft model failed, and this step goes on without: %r", error)
            going = []
            for sequence in sequences:
                self.model.release(sequence)
        self.model_s += self.model.clock() - started
        for sequence in sequences:
            if sequence not in going:
                offer = self._offers[sequence]
                offer.model_limit = len(offer.model.tokens)
                offer.depth = min(offer.depth, offer.model_limit)

    def _probe(self, bids: dict[Sequence, Bid], prices: Prices, backlog_rows: int) -> None:
        """An idle draft model teaches nothing, so now and then it guesses one token, which needs no row to score."""
        self._probing_credit_s += PROBING_SHARE * prices.plain_s
        able = [sequence for sequence in bids if self._offers[sequence].model_limit]
        if self._probed not in able:
            self._probed, pass_s = None, prices.draft_pass_s + prices.draft_row_s
            if not able or self._probing_credit_s < pass_s:
                return
            hopes = [replace(bid, model=[0.9, 0.81, 0.73], catch_up_s=0.0) for bid in bids.values()]
            if not any(planner.plan(hopes, prices).by_model):  # the machine is full: even good news would not help
                self._probing_credit_s = 0.0
                return
            cheapest = min(able, key=self._backlog_s)
            if self._probing_credit_s < pass_s + self._backlog_s(cheapest):
                return
            self._probed, cheapest.knacks[UNSEEN] = cheapest, Belief()
            self._acceptance.doubt(UNSEEN, UNSEEN)
        assert self._probed is not None
        spent_s, offer = self.model_s, self._offers[self._probed]
        depth = offer.depth
        self._run_model([self._probed], backlog_rows)
        offer.depth = depth
        self._probing_credit_s -= self.model_s - spent_s
