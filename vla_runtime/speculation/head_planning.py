"""Decides how many levels a head drafts, and whether it drafts at all, before its confidences are known. Pure logic.

Each draft shows what each of its levels added: the tokens that its nodes were expected to buy beyond the price of their
rows, less what the free drafter's chain would have bought there. A level is drafted while that pays for its time.
"""

from dataclasses import dataclass, field
from itertools import accumulate

PROBING_SHARE = 0.01  # This share of the time goes on drafting deeper than seems best, to see whether that has changed.
FIRST_TRIALS = 3
FADING = 0.05


@dataclass
class Experience:
    """At one load."""

    gains: list[float] = field(default_factory=list)  # For each level, in tokens for each sequence.
    gain_counts: list[int] = field(default_factory=list)
    seconds: dict[int, float] = field(default_factory=dict)  # By the count of levels, for each sequence.
    trials: dict[int, int] = field(default_factory=dict)
    drafts: int = 0
    tried_at: dict[int, int] = field(default_factory=dict)  # In drafts.
    best: int = 0
    probe: int = 0
    probe_s: float = 0.0  # What a probe takes beyond the best, for each sequence.


class HeadPlanning:
    def __init__(self, levels: tuple[int, ...]) -> None:
        self._levels = levels
        self._by_load: dict[int, Experience] = {}
        self._credit_s = 0.0

    def levels_for(self, sequences: int, step_s: float) -> int:
        """With 0, the head rests for this step."""
        known = self._experience(sequences)
        self._credit_s = min(self._credit_s + PROBING_SHARE * step_s, 2 * sequences * known.probe_s)
        if known.trials.get(known.probe, 0) < FIRST_TRIALS:
            return known.probe
        if self._credit_s < sequences * known.probe_s:
            return known.best
        self._credit_s -= sequences * known.probe_s
        return known.probe

    def charge(self, seconds: float) -> None:
        """After a rest, the head must catch up with its sequences before it can draft. That delays the next probe."""
        self._credit_s -= seconds

    def learn(self, sequences: int, gains: list[float], seconds: float, rate: float) -> None:
        """`gains` has one for each level, and is for all the sequences. `rate` is the engine's, in tokens a second."""
        known = self._experience(sequences)
        for level, gain in enumerate(gains):
            if level == len(known.gains):
                known.gains.append(0.0)
                known.gain_counts.append(0)
            known.gain_counts[level] += 1
            known.gains[level] += max(FADING, 1 / known.gain_counts[level]) * (gain / sequences - known.gains[level])
        levels = len(gains)
        known.trials[levels] = known.trials.get(levels, 0) + 1
        known.drafts += 1
        known.tried_at[levels] = known.drafts
        each_s = seconds / sequences
        before_s = known.seconds.get(levels, each_s)
        if known.trials[levels] <= FIRST_TRIALS:  # The first drafts meet cold caches.
            known.seconds[levels] = min(before_s, each_s)
        else:
            known.seconds[levels] += 2 * FADING * (min(each_s, 2 * before_s) - before_s)
        self._decide(known, rate)

    def _decide(self, known: Experience, rate: float) -> None:
        totals = list(accumulate(known.gains))
        surpluses = {levels: totals[levels - 1] - rate * seconds for levels, seconds in known.seconds.items()}
        likeliest = max(surpluses, key=lambda levels: surpluses[levels])
        known.best = likeliest if surpluses[likeliest] > 0 else 0
        # The neighbours take turns, since a shallower draft's time is known only from drafting it.
        place = self._levels.index(likeliest)
        neighbours = [levels for levels in self._levels[max(place - 1, 0) : place + 2] if levels != known.best]
        known.probe = min(neighbours, key=lambda levels: known.tried_at.get(levels, 0), default=known.best)
        lost_tokens = surpluses.get(known.best, 0.0) - surpluses.get(known.probe, 0.0)
        known.probe_s = max(lost_tokens / rate, 0.1 * known.seconds[likeliest])

    def _experience(self, sequences: int) -> Experience:
        load = (sequences - 1).bit_length()
        if load not in self._by_load:
            self._by_load[load] = Experience(probe=self._levels[min(1, len(self._levels) - 1)])
        return self._by_load[load]
