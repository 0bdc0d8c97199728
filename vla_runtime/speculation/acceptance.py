"""Learns how often drafted tokens are accepted: for each category over all sequences, and for each sequence apart."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

SURE = 5.0  # Log-odds stay within this, so that a change of fortune is believed in a few tokens.
# These are variances: at first, and what each observation adds.
CATEGORY_DOUBT = 2.0
CATEGORY_DRIFT = 0.0005
SEQUENCE_DOUBT = 0.4
SEQUENCE_DRIFT = 0.01
MEMORY_TOKENS = 100  # Beside a count of new tokens, the rate that was known weighs as much as this many.
HOPELESS = 0.03  # A draft is cut where its chance falls below this.


@dataclass(slots=True)
class Belief:
    log_odds: float = 0.0
    variance: float = SEQUENCE_DOUBT


class Acceptance:
    """A token's log-odds are its category's, plus its sequence's offset for that drafter. Each is a Kalman filter."""

    def __init__(self) -> None:
        self._beliefs: dict[str, dict[Hashable, Belief]] = defaultdict(
            lambda: defaultdict(lambda: Belief(variance=CATEGORY_DOUBT))
        )

    def chances(
        self, drafter: str, categories: Iterable[Hashable], offset: Belief, least: float = HOPELESS
    ) -> list[float]:
        """For each token, the chance that it and all before it are accepted, for as long as that is above `least`."""
        beliefs = self._beliefs[drafter]
        chances = []
        chance = rate = 1.0
        last_category: object = self
        for category in categories:
            if category != last_category:
                last_category = category
                rate = 1 / (1 + math.exp(-beliefs[category].log_odds - offset.log_odds))
            chance *= rate
            if chance <= least:
                break
            chances.append(chance)
        return chances

    def rate(self, drafter: str, category: Hashable, offset: Belief) -> float:
        return 1 / (1 + math.exp(-self._beliefs[drafter][category].log_odds - offset.log_odds))

    def log_odds(self, drafter: str, category: Hashable) -> float:
        return self._beliefs[drafter][category].log_odds

    def steady_rate(self) -> float | None:
        """The rate for every token, if all that were ever drafted have had one drafter and one category."""
        belief = self._only_belief()
        return None if belief is None else 1 / (1 + math.exp(-belief.log_odds))

    def observe_counts(self, hits: int, misses: int) -> None:
        """Many tokens at once. They teach something only while there is one category for them to belong to."""
        if not (count := hits + misses) or (belief := self._only_belief()) is None:
            return
        rate = (hits + MEMORY_TOKENS / (1 + math.exp(-belief.log_odds))) / (count + MEMORY_TOKENS)
        belief.log_odds = min(max(math.log(rate / (1 - rate)), -SURE), SURE)

    def observe(self, drafter: str, category: Hashable, offset: Belief, accepted: bool) -> None:
        belief = self._beliefs[drafter][category]
        rate = self.rate(drafter, category, offset)
        information = max(rate * (1 - rate), 0.02)
        damping = 1 + information * (belief.variance + offset.variance)
        for part, drift in ((belief, CATEGORY_DRIFT), (offset, SEQUENCE_DRIFT)):
            part.log_odds = min(max(part.log_odds + part.variance * (accepted - rate) / damping, -SURE), SURE)
            part.variance += drift - part.variance**2 * information / damping
        offset.log_odds *= 0.98  # What lasts belongs to the category, where the next sequence finds it.

    def doubt(self, drafter: str, category: Hashable) -> None:
        """Marks what is known of this category as old."""
        self._beliefs[drafter][category].variance = CATEGORY_DOUBT

    def _only_belief(self) -> Belief | None:
        beliefs = [belief for categories in self._beliefs.values() for belief in categories.values()]
        return beliefs[0] if len(beliefs) == 1 else None
