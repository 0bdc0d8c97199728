"""Drafts by finding the output's end earlier in the sequence, and repeating what followed it."""

import numpy as np

from vla_runtime.decode.sequence import Sequence

LONGEST_MATCH = 8


def continuation(tokens: list[int], depth: int, shortest_match: int) -> list[int]:
    """What followed the longest, then the latest, earlier match of the end. A longer match earns a longer draft."""
    history = np.array(tokens)
    ends, matched = np.arange(1, len(tokens)), 0  # a match covers tokens[end - matched : end]
    while matched < LONGEST_MATCH and len(ends):
        longer = ends[ends > matched]
        longer = longer[history[longer - matched - 1] == history[-matched - 1]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < shortest_match:
        return []
    following = tokens[ends[-1] :]  # repeated, in case the match is so recent that the text is looping
    return [
        following[j % len(following)] for j in range(depth if matched == LONGEST_MATCH else min(depth, 2 * matched))
    ]


class LookupDrafter:
    def propose(self, sequences: list[Sequence], depths: list[int]) -> list[list[int]]:
        return [continuation(s.tokens, depth, shortest_match=1) for s, depth in zip(sequences, depths, strict=True)]

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        pass
