"""Plans with a draft model, whose tokens take time to make and whose confidence is known only once they exist."""

import logging
from collections.abc import Generator
from dataclasses import replace

from vla_runtime.models.costs import PassSize
from vla_runtime.models.model import Progress
from vla_runtime.speculation import planner
from vla_runtime.speculation.acceptance import Acceptance, Belief
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.offer import Offer, StepLimits
from vla_runtime.speculation.planner import Prices, Prospect
from vla_runtime.speculation.sequence import Sequence

HORIZON_PASSES = 5  # So many of the draft model's passes are looked ahead. The plan is made again after each.
UNSEEN = "unseen"  # The drafter's name, and the one category, for its tokens before their confidence is known.
PROBING_SHARE = 0.005  # This share of the time goes on finding out whether an idle draft model has become useful.
LIKELY_TOKENS = 128  # So many are taken to be still to come, where the limit is further off.
HOPEFUL_CHANCES = [0.9, 0.81, 0.73]

Offers = dict[Sequence, Offer]
Prospects = dict[Sequence, Prospect]


class ModelPlanning:
    def __init__(self, drafter: ModelDrafter, acceptance: Acceptance) -> None:
        self._drafter = drafter
        self._acceptance = acceptance
        self._probing_credit_s = 0.0
        self._probed: Sequence | None = None  # It stays the same while its probes keep being right.

    def plan(
        self, offers: Offers, prospects: Prospects, prices: Prices, limits: StepLimits
    ) -> Generator[Progress, None, planner.Plan]:
        """Plans before the draft model runs, and again at the same price of time after each of its passes."""
        # On a full machine no token of the model's is worth the least that one costs, and nothing is spent.
        row_s = min((extra_s / rows for rows, extra_s in enumerate(prices.extra_s[1:16], 1)), default=prices.plain_s)
        least = (prices.draft_row_s + row_s) * sum(p.weight for p in prospects.values()) / prices.plain_s
        for sequence, prospect in prospects.items():
            self._foresee(sequence, offers[sequence], prospect, least, prices.draft_row_s)
        first = plan = planner.plan(list(prospects.values()), prices)
        while True:
            for sequence, depth, by_model in zip(prospects, plan.depths, plan.by_model, strict=True):
                offers[sequence].depth = depth
                offers[sequence].by_model = by_model
            if not (wanting := {sequence: offer for sequence, offer in offers.items() if offer.wants_model}):
                break
            yield from self._extend(wanting, limits)
            for sequence in prospects.keys() & wanting:
                self._foresee(sequence, offers[sequence], prospects[sequence])
            plan = planner.plan_at(list(prospects.values()), prices, first.rate)
        if not any(first.by_model):
            yield from self._probe(offers, prospects, prices, limits)
        return first

    def complete(self, offers: Offers, limits: StepLimits) -> Generator[Progress, None, None]:
        """Runs the draft model until each fixed depth is reached."""
        while wanting := {sequence: offer for sequence, offer in offers.items() if offer.wants_model}:
            yield from self._extend(wanting, limits)

    def earn_probing(self, step_s: float) -> None:
        self._probing_credit_s += PROBING_SHARE * step_s

    def learn(self, sequence: Sequence, offer: Offer, gained: list[int]) -> None:
        if sequence is self._probed and offer.model.tokens != gained[:1]:
            self._probed = None

    def _foresee(
        self, sequence: Sequence, offer: Offer, prospect: Prospect, least: float = 0.0, row_s: float = 0.0
    ) -> None:
        """Fills in the chances of the tokens that the model has drafted, and then of those that it might."""
        offsets = sequence.acceptance_offsets
        name = offer.model.drafter
        prospect.model = self._acceptance.chances(name, offer.model.categories[: offer.limit], offsets[name])
        prospect.drafted = len(prospect.model)
        prospect.catch_up_s = 0.0
        horizon = min(HORIZON_PASSES, offer.model_limit - prospect.drafted)
        ahead = self._acceptance.chances(UNSEEN, [UNSEEN] * horizon, offsets[UNSEEN])
        if prospect.drafted < len(offer.model.tokens) or not ahead or prospect.weight * ahead[0] <= least:
            return
        so_far = prospect.model[-1] if prospect.model else 1
        prospect.model += [so_far * chance for chance in ahead]
        if not prospect.drafted:
            to_come = min(sequence.max_tokens - len(sequence.output), max(LIKELY_TOKENS, len(sequence.output)))
            # This is the count at depth 1, where it matters. The target adds a token of its own to each pass.
            accepted = to_come * ahead[0] / (1 + ahead[0])
            # A draft that is accepted whole also leaves the draft model a row behind.
            prospect.catch_up_s = self._backlog_s(sequence) / accepted + row_s

    def _backlog_s(self, sequence: Sequence) -> float:
        if (rows := self._drafter.backlog(sequence)) <= 1:
            return 0.0
        costs = self._drafter.model.costs
        return max(costs.seconds(PassSize(rows + 1, rows)) - costs.seconds(PassSize(1)), 0.0)

    def _extend(self, offers: Offers, limits: StepLimits) -> Generator[Progress, None, None]:
        drafts = {sequence: offer.model for sequence, offer in offers.items()}
        try:
            going = yield from self._drafter.extend(drafts, limits.prefill_rows, limits.sliced)
        except Exception as error:
            logging.getLogger(__name__).warning("The draft model failed, and this step goes on without: %r", error)
            going = []
            for sequence in offers:
                self._drafter.release(sequence)
        for sequence, offer in offers.items():
            if sequence not in going:
                offer.model_limit = len(offer.model.tokens)
                offer.depth = min(offer.depth, offer.model_limit)

    def _probe(
        self, offers: Offers, prospects: Prospects, prices: Prices, limits: StepLimits
    ) -> Generator[Progress, None, None]:
        """An idle draft model teaches nothing, so now and then it guesses one token, which needs no row to score."""
        self.earn_probing(prices.plain_s)
        able = [sequence for sequence in prospects if offers[sequence].model_limit]
        if self._probed not in able:
            self._probed = self._choose_probe(able, prospects, prices)
        if self._probed is None:
            return
        offer = offers[self._probed]
        depth = offer.depth
        busy_before_s = self._drafter.model.busy_s
        yield from self._extend({self._probed: offer}, limits)
        offer.depth = depth
        self._probing_credit_s -= self._drafter.model.busy_s - busy_before_s

    def _choose_probe(self, able: list[Sequence], prospects: Prospects, prices: Prices) -> Sequence | None:
        pass_s = prices.draft_pass_s + prices.draft_row_s
        if not able or self._probing_credit_s < pass_s:
            return None
        hopes = [replace(prospect, model=HOPEFUL_CHANCES, catch_up_s=0.0) for prospect in prospects.values()]
        if not any(planner.plan(hopes, prices).by_model):  # The machine is full, so even good news would not help.
            self._probing_credit_s = 0.0
            return None
        cheapest = min(able, key=self._backlog_s)
        if self._probing_credit_s < pass_s + self._backlog_s(cheapest):
            return None
        cheapest.acceptance_offsets[UNSEEN] = Belief()
        self._acceptance.doubt(UNSEEN, UNSEEN)
        return cheapest
