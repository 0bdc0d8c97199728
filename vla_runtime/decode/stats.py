"""Counts of what a decoder has done, for users to see."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    steps: Counter[str] = field(default_factory=Counter)  # by what bound them: "memory" or "compute"
    tokens: int = 0  # that the model chose
    prompt_tokens: int = 0
    reused_tokens: int = 0  # found in the cache when their sequence started
    preemptions: int = 0
    depths: Counter[int] = field(default_factory=Counter)  # once for each sequence and step
    # By drafter, then by position in the draft, from 1.
    drafted: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    accepted: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def count_draft(self, drafter: str, depth: int, accepted: int) -> None:
        self.depths[depth] += 1
        for position in range(1, depth + 1):
            self.drafted[drafter][position] += 1
            self.accepted[drafter][position] += position <= accepted

    def clear(self) -> None:
        vars(self).update(vars(Stats()))

    def summary(self) -> dict[str, Any]:
        drafters = {
            name: {
                "drafted": drafted.total(),
                "accepted": self.accepted[name].total(),
                "acceptance_by_position": [self.accepted[name][at] / drafted[at] for at in sorted(drafted)],
            }
            for name, drafted in self.drafted.items()
        }
        drafted = sum(counts.total() for counts in self.drafted.values())
        return {
            "tokens": self.tokens,
            "prompt_tokens": self.prompt_tokens,
            "reused_tokens": self.reused_tokens,
            "preemptions": self.preemptions,
            "memory_bound_steps": self.steps["memory"],
            "compute_bound_steps": self.steps["compute"],
            "mean_depth": drafted / max(self.depths.total(), 1),
            "wasted_tokens": drafted - sum(counts.total() for counts in self.accepted.values()),
            "drafters": drafters,
        }
