"""Makes one tree of a head's candidates and the free drafter's chain, with each node's chance of being accepted."""

import heapq
import math
from bisect import bisect
from collections.abc import Hashable
from typing import NamedTuple

from vla_runtime.models.heads.passes import Candidates
from vla_runtime.speculation.acceptance import Acceptance, Belief
from vla_runtime.speculation.draft import Draft

NAME = "head"
CONFIDENCES = (-2.0, -0.7, 0.7)  # In log-odds. A correction is learnt for each stretch between them.
OVERLOOKED = -2.0  # At first, a chain's token loses so much in log-odds if it is not among the head's candidates.
NOWHERE = -1


class Node(NamedTuple):
    depth: int
    place: int  # Among the head's candidates at that depth, or NOWHERE.
    is_on_chain: bool


class Option(NamedTuple):
    token: int
    category: Hashable
    log_odds: float  # By the drafters' own account.
    node: Node


ROOT = Node(0, 0, True)


class HeadTree:
    def __init__(
        self, candidates: Candidates, is_sequential: bool, chain: Draft, samples: bool, acceptance: Acceptance
    ) -> None:
        self.chain = chain
        self._acceptance = acceptance
        self._candidates = candidates
        self._is_sequential = is_sequential
        self._samples = samples
        self._options: dict[Node, list[Option]] = {}

    def grow(self, nodes: int, deepest: int, least: float) -> tuple[Draft, list[float], list[int]]:
        """Also gives each token's chance and depth. The chances fall, so any first few tokens are the best tree."""
        parents: list[int] = []
        chances: list[float] = []
        depths: list[int] = []
        draft = Draft(NAME, parents=parents)
        waiting: list[tuple[float, int, int, Node]] = []  # Minus the chance, the parent, the token, and its node.
        node = ROOT
        chance = 1.0
        while len(parents) < nodes:
            options = self.options(node) if node.depth < deepest else []
            for option, rate in zip(options, self._rates(options), strict=True):
                if chance * rate > least:
                    heapq.heappush(waiting, (-chance * rate, len(parents) - 1, option.token, option.node))
            if not waiting:
                break
            minus_chance, parent, token, node = heapq.heappop(waiting)
            chance = -minus_chance
            draft.tokens.append(token)
            parents.append(parent)
            chances.append(chance)
            depths.append(node.depth)
        return draft, chances, depths

    def learn(self, gained: list[int]) -> int:
        """Every option along the true path is scored, verified or not. Gives how many of the chain's were right."""
        acceptance = self._acceptance
        node: Node | None = ROOT
        for truth in gained:
            if node is None:
                break
            options = self.options(node)
            for option in options:
                acceptance.observe(NAME, option.category, Belief(option.log_odds, 0.0), option.token == truth)
            node = next((option.node for option in options if option.token == truth), None)
        hits = 0
        for token, category, truth in zip(self.chain.tokens, self.chain.categories, gained, strict=False):
            acceptance.observe(self.chain.drafter, category, Belief(variance=0.0), token == truth)
            if token != truth:
                break
            hits += 1
        return hits

    def options(self, node: Node) -> list[Option]:
        if node not in self._options:
            self._options[node] = self._find_options(node)
        return self._options[node]

    def _rates(self, options: list[Option]) -> list[float]:
        """The head's other candidates share what the chain's token leaves, so that a weak head cannot spoil a chain."""
        rates = [self._acceptance.rate(NAME, option.category, Belief(option.log_odds)) for option in options]
        on_chain = sum([rate for option, rate in zip(options, rates, strict=True) if option.node.is_on_chain])
        others = sum(rates) - on_chain
        if on_chain + others <= 1:
            return rates
        scale = (1 - on_chain) / others
        return [rate if option.node.is_on_chain else rate * scale for option, rate in zip(options, rates, strict=True)]

    def _find_options(self, node: Node) -> list[Option]:
        depth = node.depth
        chain = self.chain
        guess = chain.tokens[depth] if node.is_on_chain and depth < len(chain.tokens) else None
        guess_log_odds = 0.0 if guess is None else self._acceptance.log_odds(chain.drafter, chain.categories[depth])
        options = []
        if depth < len(self._candidates):
            for place, (token, parent, log_probability) in enumerate(self._candidates[depth]):
                # NaN fails the comparison too.
                if log_probability > -30 and (parent == node.place or not self._is_sequential):
                    log_odds = log_probability - math.log(max(-math.expm1(log_probability), 1e-4))
                    category = bisect(CONFIDENCES, log_odds), guess is None, token == guess, self._samples
                    if token == guess:
                        log_odds = max(log_odds, guess_log_odds)
                    options.append(Option(int(token), category, log_odds, Node(depth + 1, place, token == guess)))
        if guess is not None and all(option.token != guess for option in options):
            category_of_guess = "overlooked" if options else "beyond", self._samples
            log_odds = guess_log_odds + (OVERLOOKED if options else 0.0)
            options.append(Option(guess, category_of_guess, log_odds, Node(depth + 1, NOWHERE, True)))
        return options
