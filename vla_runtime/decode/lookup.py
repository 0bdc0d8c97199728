"""Drafts by finding the output's end earlier in the sequence, and repeating what followed it."""

import numpy as np

from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.sequence import Sequence

LONGEST_MATCH = 8


def continuation(tokens: list[int], depth: int) -> Guess:
    """What followed the longest, then the latest, earlier match of the end. A longer match earns a longer draft."""
    history = np.array(tokens)
    ends, matched = np.arange(1, len(tokens)), 0  # a match covers tokens[end - matched : end]
    while matched < LONGEST_MATCH and len(ends):
        longer = ends[ends > matched]
        longer = longer[history[longer - matched - 1] == history[-matched - 1]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    guess = Guess("lookup")
    following = tokens[ends[-1] :] if matched else []  # repeated, in case the match is so recent that the text loops
    for j in range(depth if matched == LONGEST_MATCH else min(depth, 2 * matched)):
        guess.tokens.append(following[j % len(following)])
        guess.grades.append(min(matched + j, LONGEST_MATCH))
    return guess


class LookupDrafter:
    def propose(self, sequence: Sequence, depth: int) -> Guess:
        return continuation(sequence.tokens, depth)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass
