"""Gets each sequence its draft for one step: asks the drafters and the planner, and learns from the outcome."""

import logging
import math
import time
from collections.abc import Generator
from itertools import takewhile
from typing import cast

from vla_runtime.backends.batch import MAX_TREE_NODES
from vla_runtime.models.costs import CostModel, PassSize
from vla_runtime.models.model import Progress
from vla_runtime.speculation import planner
from vla_runtime.speculation.acceptance import HOPELESS, Acceptance
from vla_runtime.speculation.draft import NO_DRAFT, Draft
from vla_runtime.speculation.drafters import trees
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.drafting_budget import DraftingBudget
from vla_runtime.speculation.model_planning import UNSEEN, ModelPlanning
from vla_runtime.speculation.offer import Offer, StepLimits
from vla_runtime.speculation.planner import Prices, Prospect
from vla_runtime.speculation.sequence import SHORT_ROWS, Sequence

MAX_PLANNED_DEPTH = 32
MAX_LOGIT_ROWS = 512  # In one pass. Each is as wide as the vocabulary.
PLAN_EVERY_S = 0.01  # For each sequence. Planning every step would slow a tiny model by a third.
STEADY_PLAN_EVERY_S = 0.06  # Plans are this far apart at least, while all tokens have one acceptance rate.
EAGER_STEPS = 200  # At first, acceptance is learnt from the steps between plans too.
# Planning costs up to 3% of a small model's step. After so many steps with no right guess, most steps go without it.
FRUITLESS_STEPS = 24
RESTING_STEPS = 7  # Between two that are planned.
BRANCHING_PRICE = 0.04  # In tokens for a row. Dearer rows go to a chain, which is cheaper to draft.
GROWING_S = 3e-5  # The time that it takes to add a token to a tree.


class Speculator:
    def __init__(self, costs: CostModel, model: ModelDrafter | None) -> None:
        self.costs = costs
        self.model = model
        self._acceptance = Acceptance()
        self._model_planning = None if model is None else ModelPlanning(model, self._acceptance)
        self._offers: dict[Sequence, Offer] = {}  # Those of this step from which there is something to learn.
        self._unplanned_s = math.inf
        self._unplanned_hits = 0
        self._unplanned_misses = 0
        self._steps = 0
        self._fruitless_steps = 0
        self._budget = DraftingBudget()
        # These are kept from the last plan, for the steps before the next. Prices are in tokens of average weight.
        self._planned_count = 1
        self._plain_s = 0.0
        self._row_price = 0.0
        self._branch_price = math.inf
        self._deepest = 0
        self._steady_rate: float | None = None  # It is set while all drafted tokens are equally likely.

    @property
    def busy_s(self) -> float:
        """The time that its own network's passes have taken so far."""
        return 0.0 if self.model is None else self.model.model.busy_s

    def draft(self, sequences: list[Sequence], limits: StepLimits) -> Generator[Progress, None, list[Draft]]:
        """It yields only inside the draft model's passes."""
        depths = [sequence.depth for sequence in sequences]
        is_ours = depths.count(None) == len(depths)
        if is_ours and self._rests():
            return [NO_DRAFT] * len(depths)
        began = time.perf_counter()
        is_due = None in depths and self._plan_is_due(len(sequences))
        if self.model is None and not is_due:
            drafts = self._draft_at_last_price(sequences)
        else:
            drafts = yield from self._draft_by_a_new_plan(sequences, limits)
        if is_ours and self.model is None:
            self._spend_since(began)
        return drafts

    def learn(self, sequence: Sequence, known_before: int, drafted: int, accepted: int) -> None:
        """Only the tokens up to the first miss are evidence, since the later ones followed a wrong one."""
        if sequence.depth is not None:
            return
        if accepted:
            self._fruitless_steps = 0
            self._budget.earn(accepted / self._planned_count)
        if (offer := self._offers.pop(sequence, None)) is None:
            self._unplanned_hits += accepted
            self._unplanned_misses += accepted < drafted
            return
        gained = sequence.output[known_before:]
        offsets = sequence.acceptance_offsets
        if offer.tree_chances is not None:
            trees.learn(cast(trees.Branching, sequence.drafter), sequence.output, len(gained), self._acceptance)
        for draft in (offer.free, offer.model):
            for token, category, truth in zip(draft.tokens, draft.categories, gained, strict=False):
                self._acceptance.observe(draft.drafter, category, offsets[draft.drafter], token == truth)
                if draft is offer.model:
                    self._acceptance.observe(UNSEEN, UNSEEN, offsets[UNSEEN], token == truth)
                if token != truth:
                    break
                self._fruitless_steps = 0
        if self._model_planning is not None:
            self._model_planning.learn(sequence, offer, gained)

    def note_path(self, sequence: Sequence, root: int, rows: list[int]) -> None:
        """After a tree has been verified: the place of its root, and the rows that were accepted."""

    def predictions(self, sequence: Sequence, draft: Draft, chosen: list[int], gained: int) -> list[int]:
        """What the target chose along the drafter's own guess, for the places after the tokens that it gained."""
        return chosen[gained : None if draft.parents is None else draft.trunk + 1]

    def release(self, sequence: Sequence) -> None:
        self._offers.pop(sequence, None)
        if self.model is not None:
            self.model.release(sequence)

    def _draft_by_a_new_plan(
        self, sequences: list[Sequence], limits: StepLimits
    ) -> Generator[Progress, None, list[Draft]]:
        self._acceptance.observe_counts(self._unplanned_hits, self._unplanned_misses)
        self._unplanned_hits = self._unplanned_misses = 0
        self._offers = offers = {sequence: self._offer(sequence, len(sequences)) for sequence in sequences}
        prospects = {sequence: self._prospect(sequence) for sequence in sequences if sequence.depth is None}
        if prospects:
            fixed_rows = sum(offer.depth for offer in offers.values())
            prices = self._prices(limits, len(prospects), limits.rows + fixed_rows)
            if self._model_planning is None:
                plan = planner.plan(list(prospects.values()), prices)
                for sequence, depth in zip(prospects, plan.depths, strict=True):
                    offers[sequence].depth = depth
            else:
                plan = yield from self._model_planning.plan(offers, prospects, prices, limits)
            self._remember(plan, list(prospects.values()), prices)
        if self._model_planning is not None:
            yield from self._model_planning.complete(offers, limits)
        return [offer.chosen for offer in offers.values()]

    def _rests(self) -> bool:
        self._fruitless_steps += 1
        is_its_turn = self._fruitless_steps <= FRUITLESS_STEPS or self._fruitless_steps % (RESTING_STEPS + 1) == 0
        if self._budget.allows() and is_its_turn:
            return False
        self._offers = {}
        self._unplanned_s += self._plain_s
        if self._model_planning is not None:
            self._model_planning.earn_probing(self._plain_s)
        return True

    def _spend_since(self, began: float) -> None:
        """A run that must repeat reads no clock."""
        if self.costs.learns:
            self._budget.spend(time.perf_counter() - began, self._plain_s)

    def _plan_is_due(self, count: int) -> bool:
        """Counts a step in which a depth is ours to choose."""
        self._steps += 1
        growth = count / self._planned_count
        if not 0.5 <= growth <= 2:  # The last plan's price is for another load.
            self._unplanned_s += self._plain_s * max(growth, 1)
            return self._unplanned_s >= PLAN_EVERY_S
        self._unplanned_s += self._plain_s
        if self._steady_rate is not None and self._unplanned_s < STEADY_PLAN_EVERY_S:
            return False
        return self._unplanned_s >= count * PLAN_EVERY_S

    def _draft_at_last_price(self, sequences: list[Sequence]) -> list[Draft]:
        """Between plans, each sequence takes the rows that are worth the price which the last plan put on a row."""
        count = len(sequences)
        price = self._row_price * sum([sequence.weight for sequence in sequences]) / count
        most_rows = MAX_LOGIT_ROWS // count - 1
        self._offers = {}
        drafts = []
        for sequence in sequences:
            if sequence.depth is not None:
                drafts.append(self._propose(sequence, min(sequence.depth, most_rows))[0])
                continue
            least = price / sequence.weight
            if self._steady_rate is not None:  # Then the depth is known beforehand, and nothing is drafted in vain.
                depth = int(math.log(max(least, HOPELESS), self._steady_rate))
                drafts.append(self._propose(sequence, min(depth, self._deepest, most_rows))[0])
                continue
            draft, chances = self._propose(sequence, min(self._deepest, most_rows), count)
            if self._steps <= EAGER_STEPS:
                self._offers[sequence] = Offer(len(draft.tokens), draft, tree_chances=chances)
            if chances is None:
                offset = sequence.acceptance_offsets[draft.drafter]
                depth = len(self._acceptance.chances(draft.drafter, draft.categories, offset, max(least, HOPELESS)))
            else:
                depth = sum(chance > least for chance in chances)
            drafts.append(draft.first(depth))
        return drafts

    def _offer(self, sequence: Sequence, count: int) -> Offer:
        """A fixed depth is settled here, and goes to the draft model if there is one."""
        wanted = MAX_PLANNED_DEPTH if sequence.depth is None else sequence.depth
        # The pass adds one token of its own after the last accepted draft.
        offer = Offer(min(wanted, sequence.max_tokens - len(sequence.output) - 1, MAX_LOGIT_ROWS // count - 1))
        if self.model is not None:
            offer.model_limit = max(min(offer.limit, self.model.room(sequence)), 0)
        if sequence.depth is not None and offer.model_limit:
            offer.by_model = True
            offer.depth = offer.model_limit
        else:
            offer.free, offer.tree_chances = self._propose(sequence, offer.limit, count)
            offer.depth = 0 if sequence.depth is None else len(offer.free.tokens)
        return offer

    def _propose(self, sequence: Sequence, depth: int, count: int = 1) -> tuple[Draft, list[float] | None]:
        """The free drafter's chain, or where rows are cheap its tree with each token's chance."""
        drafter = sequence.drafter
        room = sequence.max_tokens - len(sequence.output) - 1
        if drafter is None or depth <= 0 or room <= 0:
            return NO_DRAFT, None
        if self._branch_price >= BRANCHING_PRICE or sequence.depth is not None or not hasattr(drafter, "options"):
            return self._propose_chain(sequence, depth if depth < room else room), None
        most_rows = min(MAX_TREE_NODES + 1, MAX_LOGIT_ROWS // count)
        nodes = max(most_rows - min(sequence.uncached, SHORT_ROWS), 1)
        try:
            branching = cast(trees.Branching, drafter)
            return trees.grow(branching, sequence.output, self._acceptance, nodes, room, self._branch_price)
        except Exception as error:
            drop_drafter(sequence, error)
            return NO_DRAFT, None

    def _propose_chain(self, sequence: Sequence, depth: int) -> Draft:
        if sequence.drafter is None or depth <= 0:
            return NO_DRAFT
        try:
            return sequence.drafter.propose(sequence, depth).first(depth)
        except Exception as error:
            drop_drafter(sequence, error)
            return NO_DRAFT

    def _prospect(self, sequence: Sequence) -> Prospect:
        offer = self._offers[sequence]
        chances = offer.tree_chances
        if chances is None:
            name = offer.free.drafter
            chances = self._acceptance.chances(name, offer.free.categories, sequence.acceptance_offsets[name])
        return Prospect(weight=sequence.weight, free=chances, row_s=self.costs.attended_s * sequence.length)

    def _prices(self, limits: StepLimits, planned: int, rows: int) -> Prices:
        """An accepted token saves its sequence a place in a later pass, so a later pass's cost sets its worth."""
        count = len(limits.batch)
        context = sum([sequence.length for sequence in limits.batch])
        later_pass = PassSize(count, 0, count, context, context)
        plain_s = (self.costs.seconds(later_pass) + self.costs.overhead_s(count)) * planned / count
        extra_s = self.costs.extra_s(rows)
        if limits.pass_s < math.inf:
            spare_s = max(limits.pass_s - self.costs.seconds_for_rows(rows), 0.0)
            extra_s = list(takewhile(lambda seconds: seconds <= spare_s, extra_s))
        if self.model is None:
            return Prices(plain_s=plain_s, extra_s=extra_s)
        pass_s, row_s = self.model.pass_and_row_s(planned, context // count)
        return Prices(plain_s=plain_s, extra_s=extra_s, draft_pass_s=pass_s, draft_row_s=row_s)

    def _remember(self, plan: planner.Plan, prospects: list[Prospect], prices: Prices) -> None:
        """The price of a row is the slope of the cost curve near this plan."""
        drafted = sum(plan.depths)
        low = max(drafted - 6, 0)
        high = min(drafted + 6, len(prices.extra_s) - 1)
        row_s = (prices.extra_s[high] - prices.extra_s[low]) / (high - low) if high > low else prices.plain_s
        row_s += sum([prospect.row_s for prospect in prospects]) / len(prospects)
        mean_weight = sum([prospect.weight for prospect in prospects]) / len(prospects)
        self._row_price = plan.rate * row_s / mean_weight
        self._branch_price = self._row_price + plan.rate * GROWING_S
        self._unplanned_s = 0.0
        self._planned_count = len(self._offers)
        self._plain_s = prices.plain_s
        self._deepest = min(max(*plan.depths, 4) + 4, MAX_PLANNED_DEPTH)
        is_settled = self._steps > EAGER_STEPS and self._branch_price >= BRANCHING_PRICE
        self._steady_rate = self._acceptance.steady_rate() if is_settled else None


def drop_drafter(sequence: Sequence, error: Exception) -> None:
    """A sequence is exact without its drafter, so one that raises fails nothing."""
    logging.getLogger(__name__).warning("A drafter failed, and its sequence goes on without: %r", error)
    sequence.drafter = None
