"""Grows a draft as a tree, likeliest token first, from a drafter that can name several tokens for one place."""

import heapq
from collections.abc import Hashable
from typing import Protocol

from vla_runtime.speculation.acceptance import Acceptance, Belief
from vla_runtime.speculation.draft import Draft

NAME = "tree"


class Branching(Protocol):
    def options(self, output: list[int]) -> dict[int, Hashable]:
        """Tokens that might follow, each with its category."""

    def show(self, output: list[int]) -> None:
        """The output and the tree's trunk: what the predictions that it next observes will have followed."""


def grow(
    drafter: Branching, output: list[int], acceptance: Acceptance, nodes: int, deepest: int, least: float = 0.0
) -> tuple[Draft, list[float]]:
    """Also gives each token's chance of being accepted. These fall, so any first few tokens are the best tree."""
    parents, chances, trunk = list[int](), list[float](), (-1, output)
    draft, neutral = Draft(NAME, parents=parents), Belief()
    waiting: list[tuple[float, int, int, list[int]]] = []  # minus the chance, the parent, the token, those before it
    path, chance = output, 1.0
    while len(parents) < nodes:
        categorised = drafter.options(path) if len(path) - len(output) < deepest else {}
        options = {token: acceptance.rate(NAME, category, neutral) for token, category in categorised.items()}
        scale = chance / max(sum(options.values()), 1)
        for token, own in options.items():
            heapq.heappush(waiting, (-own * scale, len(parents) - 1, token, path))
        if not waiting or (chance := -waiting[0][0]) <= least:
            break
        _, parent, token, before = heapq.heappop(waiting)
        path = [*before, token]
        if parent == trunk[0]:
            trunk = len(parents), path
        draft.tokens.append(token)
        parents.append(parent)
        chances.append(chance)
    drafter.show(trunk[1])
    return draft, chances


def learn(drafter: Branching, output: list[int], gained: int, acceptance: Acceptance) -> None:
    """Every option for the last `gained` tokens is scored, whether it was verified or not."""
    for place in range(len(output) - gained, len(output)):
        for token, category in drafter.options(output[:place]).items():
            acceptance.observe(NAME, category, Belief(variance=0.0), token == output[place])
