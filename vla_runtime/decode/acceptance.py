"""Learns how often guesses are right: over all sequences for each grade of guess, and for each sequence apart."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

SURE = 5.0  # log-odds stay within this, so that a change of fortune is believed in a few tokens
GRADE_DOUBT, GRADE_DRIFT = 2.0, 0.0005  # variances: at first, and added with each observation
KNACK_DOUBT, KNACK_DRIFT = 0.4, 0.01
HOPELESS = 0.03  # a draft is cut where its chance falls below this


@dataclass(slots=True)
class Belief:
    log_odds: float = 0.0
    variance: float = KNACK_DOUBT


@dataclass(slots=True)
class Guess:
    """A drafter sorts its tokens into grades that it expects to fare alike, such as by the length of a match."""

    drafter: str
    tokens: list[int] = field(default_factory=list)
    grades: list[Hashable] = field(default_factory=list)
    parents: list[int] | None = None  # for a tree, the earlier token that each follows, or -1; the likeliest first

    def parent(self, node: int) -> int:
        return node - 1 if self.parents is None else self.parents[node]

    def first(self, count: int) -> "Guess":
        return Guess(self.drafter, self.tokens[:count], self.grades[:count], self.parents and self.parents[:count])


class Acceptance:
    """A token's log-odds are its grade's plus the sequence's knack with that drafter. Both are Kalman filters."""

    def __init__(self) -> None:
        self._grades: dict[str, dict[Hashable, Belief]] = defaultdict(
            lambda: defaultdict(lambda: Belief(variance=GRADE_DOUBT))
        )

    def chances(self, drafter: str, grades: Iterable[Hashable], knack: Belief) -> list[float]:
        """For each token, that it and all before it are accepted."""
        beliefs, chances, chance = self._grades[drafter], [], 1.0
        for grade in grades:
            chance /= 1 + math.exp(-beliefs[grade].log_odds - knack.log_odds)
            if chance < HOPELESS:
                break
            chances.append(chance)
        return chances

    def chance(self, drafter: str, grade: Hashable, knack: Belief) -> float:
        return 1 / (1 + math.exp(-self._grades[drafter][grade].log_odds - knack.log_odds))

    def observe(self, drafter: str, grade: Hashable, knack: Belief, right: bool) -> None:
        belief, chance = self._grades[drafter][grade], self.chance(drafter, grade, knack)
        information = max(chance * (1 - chance), 0.02)
        damping = 1 + information * (belief.variance + knack.variance)
        for part, drift in ((belief, GRADE_DRIFT), (knack, KNACK_DRIFT)):
            part.log_odds = min(max(part.log_odds + part.variance * (right - chance) / damping, -SURE), SURE)
            part.variance += drift - part.variance**2 * information / damping
        knack.log_odds *= 0.98  # what lasts belongs to the grade, where the next sequence finds it

    def doubt(self, drafter: str, grade: Hashable) -> None:
        """What is known of this grade is old."""
        self._grades[drafter][grade].variance = GRADE_DOUBT
