"""A speculator that also has a head. In a step where the head does not pay, it is the plain one."""

import logging
import time
from collections.abc import Generator
from dataclasses import replace

from vla_runtime.backends.batch import MAX_TREE_NODES
from vla_runtime.models.costs import CostModel
from vla_runtime.models.heads.passes import Candidates
from vla_runtime.models.model import Progress
from vla_runtime.speculation import planner
from vla_runtime.speculation.acceptance import HOPELESS, Belief
from vla_runtime.speculation.draft import NO_DRAFT, Draft
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.speculation.drafters.head_trees import HeadTree
from vla_runtime.speculation.head_planning import HeadPlanning
from vla_runtime.speculation.offer import Offer, StepLimits
from vla_runtime.speculation.sequence import SHORT_ROWS, Sequence
from vla_runtime.speculation.speculator import MAX_LOGIT_ROWS, Speculator

FIXED_LEVEL_COST = 0.1  # In runs that must repeat, a level counts as this share of a pass.
MAX_LEAST = 0.2  # A head is often right beyond its own confidence, so a likelier path always goes on.
MAX_FAILURES = 3  # In a row. After them the head is given up.


class HeadSpeculator(Speculator):
    def __init__(self, costs: CostModel, drafter: HeadDrafter) -> None:
        super().__init__(costs, None)
        self.drafter = drafter
        self._planning = HeadPlanning(drafter.head.levels)
        self._trees: dict[Sequence, HeadTree] = {}  # Those of this step.
        self._failures = 0

    @property
    def busy_s(self) -> float:
        return self.drafter.busy_s

    def draft(self, sequences: list[Sequence], limits: StepLimits) -> Generator[Progress, None, list[Draft]]:
        self._trees = {}
        ready = [sequence for sequence in sequences if sequence.depth != 0 and self.drafter.is_ready(sequence)]
        planned = sum([sequence.depth is None for sequence in ready])
        levels = self._planning.levels_for(planned, self._plain_s) if planned else 0
        if not levels:
            ready = [sequence for sequence in ready if sequence.depth is not None]
        if not ready or self._failures >= MAX_FAILURES:
            return (yield from super().draft(sequences, limits))
        possible = self.drafter.head.levels
        wanted = max(levels, *(sequence.depth or 0 for sequence in ready))
        levels = next((count for count in possible if count >= wanted), possible[-1])
        # A child is less likely than its parent, so below a row's price a path has nothing more to give.
        least = min(max(self._row_price, HOPELESS), MAX_LEAST) if planned == len(ready) else 0.0
        busy_s = self.drafter.busy_s
        try:
            candidates = yield from self.drafter.draft(ready, levels, least, limits.sliced)
            self._failures = 0
        except Exception as error:  # A sequence is exact without its head, so this fails nothing.
            logging.getLogger(__name__).warning("The head failed, and this step goes on without: %r", error)
            self._failures += 1
            for sequence in ready:
                self.drafter.release(sequence)
            return (yield from super().draft(sequences, limits))
        if candidates and self.costs.learns:
            self._planning.charge(self.drafter.busy_s - busy_s - self.drafter.draft_s)
        return self._choose(sequences, candidates, levels, limits)

    def learn(self, sequence: Sequence, known_before: int, drafted: int, accepted: int) -> None:
        if (tree := self._trees.pop(sequence, None)) is None:
            super().learn(sequence, known_before, drafted, accepted)
        else:
            self._offers.pop(sequence, None)
            hits = tree.learn(sequence.output[known_before:])
            self._budget.earn(hits / self._planned_count)

    def predictions(self, sequence: Sequence, draft: Draft, chosen: list[int], gained: int) -> list[int]:
        if (tree := self._trees.get(sequence)) is None:
            return super().predictions(sequence, draft, chosen, gained)
        return [chosen[row] for row in draft.rows_along(tree.chain.tokens)[gained:]]

    def note_path(self, sequence: Sequence, root: int, rows: list[int]) -> None:
        self.drafter.note_path(sequence, root, rows)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._trees.pop(sequence, None)
        self.drafter.release(sequence)

    def _choose(
        self, sequences: list[Sequence], candidates: dict[Sequence, Candidates], levels: int, limits: StepLimits
    ) -> list[Draft]:
        self._offers = offers = {
            sequence: self._offer(sequence, len(sequences)) for sequence in sequences if sequence not in candidates
        }
        gains = [0.0] * levels
        chains = self._chains([sequence for sequence in candidates if sequence.depth is None])
        began = self.drafter.clock()
        for sequence, own in candidates.items():
            offers[sequence] = self._offer_tree(sequence, own, chains.get(sequence, NO_DRAFT), len(sequences), gains)
        if prospects := {sequence: self._prospect(sequence) for sequence in sequences if sequence.depth is None}:
            prices = self._prices(limits, len(prospects), limits.rows + sum(offer.depth for offer in offers.values()))
            draft_s = self.drafter.draft_s if self.costs.learns else FIXED_LEVEL_COST * levels * prices.plain_s
            plan = planner.plan(list(prospects.values()), replace(prices, plain_s=prices.plain_s + draft_s))
            for sequence, depth in zip(prospects, plan.depths, strict=True):
                offers[sequence].depth = depth
            self._remember(plan, list(prospects.values()), prices)
            if planned := sum(sequence.depth is None for sequence in candidates):
                draft_s += (self.drafter.clock() - began) * self.costs.learns
                mean_weight = sum(prospect.weight for prospect in prospects.values()) / len(prospects)
                self._planning.learn(planned, gains, draft_s, plan.rate / mean_weight)
        return [offers[sequence].chosen for sequence in sequences]

    def _chains(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        """The untrained drafter's, for as long as they would repay their time without the head."""
        if not sequences or not self._budget.allows():
            return {}
        began = time.perf_counter()
        chains = {
            sequence: self._propose_chain(sequence, min(self._deepest, sequence.max_tokens - len(sequence.output) - 1))
            for sequence in sequences
        }
        self._spend_since(began)
        return chains

    def _offer_tree(
        self, sequence: Sequence, candidates: Candidates, chain: Draft, count: int, gains: list[float]
    ) -> Offer:
        """A fixed depth is so many of the head's own nodes. Otherwise it adds to `gains`, for each level."""
        room = sequence.max_tokens - len(sequence.output) - 1
        nodes = max(min(MAX_TREE_NODES + 1, MAX_LOGIT_ROWS // count) - min(sequence.uncached, SHORT_ROWS), 1)
        samples = sequence.sampling.temperature > 0
        tree = HeadTree(candidates, self.drafter.head.is_sequential, chain, samples, self._acceptance)
        self._trees[sequence] = tree
        if sequence.depth is not None:
            draft, chances, _ = tree.grow(min(nodes, sequence.depth), room, 0.0)
            return Offer(room, draft, chances, depth=len(chances))
        price = self._row_price
        draft, chances, depths = tree.grow(nodes, room, max(price / 2, HOPELESS))
        for chance, depth in zip(chances, depths, strict=True):
            if depth <= len(gains):
                gains[depth - 1] += max(chance - price, 0.0)
        alone = self._acceptance.chances(chain.drafter, chain.categories[: len(gains)], Belief())
        for level, chance in enumerate(alone):
            gains[level] -= max(chance - price, 0.0)
        return Offer(room, draft, chances)
