"""Counts of what a token runner has done, for users to see."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class Stats:
    steps: Counter[str] = field(default_factory=Counter)  # By what bound them: "memory" or "compute".
    tokens: int = 0  # Those that the model chose.
    prompt_tokens: int = 0
    reused_tokens: int = 0  # Those found in the cache when their sequence started.
    preemptions: int = 0
    # One count for each sequence and step, by its drafter, the tokens drafted, and the tokens accepted.
    drafts: Counter[tuple[str, int, int]] = field(default_factory=Counter)

    @property
    def depths(self) -> Counter[int]:
        depths: Counter[int] = Counter()
        for (_, drafted, _), count in list(self.drafts.items()):
            depths[drafted] += count
        return depths

    @property
    def drafted(self) -> dict[str, Counter[int]]:
        """By drafter, and then by position in the draft, from 1."""
        return self._by_position(only_accepted=False)

    @property
    def accepted(self) -> dict[str, Counter[int]]:
        return self._by_position(only_accepted=True)

    def copy(self) -> "Stats":
        return replace(self, steps=self.steps.copy(), drafts=self.drafts.copy())

    def clear(self) -> None:
        vars(self).update(vars(Stats()))

    def summary(self) -> dict[str, Any]:
        accepted = self.accepted
        drafters = {
            name: {
                "drafted": drafted.total(),
                "accepted": accepted[name].total(),
                "acceptance_by_position": [accepted[name][at] / drafted[at] for at in sorted(drafted)],
            }
            for name, drafted in self.drafted.items()
        }
        drafted_tokens = sum(counts.total() for counts in self.drafted.values())
        return {
            "tokens": self.tokens,
            "prompt_tokens": self.prompt_tokens,
            "reused_tokens": self.reused_tokens,
            "preemptions": self.preemptions,
            "memory_bound_steps": self.steps["memory"],
            "compute_bound_steps": self.steps["compute"],
            "mean_depth": drafted_tokens / max(self.drafts.total(), 1),
            "wasted_tokens": drafted_tokens - sum(counts.total() for counts in accepted.values()),
            "drafters": drafters,
        }

    def _by_position(self, only_accepted: bool) -> dict[str, Counter[int]]:
        counts: dict[str, Counter[int]] = defaultdict(Counter)
        # The list is a copy, because another thread may read while the engine's goes on counting.
        for (drafter, drafted, accepted), count in list(self.drafts.items()):
            for position in range(1, drafted + 1):
                counts[drafter][position] += 0 if only_accepted and position > accepted else count
        return counts
