"""Drafts by finding the output's end earlier in the sequence, and repeating what followed it."""

import numpy as np

from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import Sequence

LONGEST_MATCH = 8


def continuation(tokens: list[int], depth: int) -> Draft:
    """What followed the longest, then the latest, earlier match of the end. A longer match earns a longer draft."""
    history = np.array(tokens)
    ends, matched = np.arange(1, len(tokens)), 0  # a match covers tokens[end - matched : end]
    while matched < LONGEST_MATCH and len(ends):
        longer = ends[ends > matched]
        longer = longer[history[longer - matched - 1] == history[-matched - 1]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    draft = Draft("lookup")
    following = tokens[ends[-1] :] if matched else []  # repeated, in case the match is so recent that the text loops
    for j in range(depth if matched == LONGEST_MATCH else min(depth, 2 * matched)):
        draft.tokens.append(following[j % len(following)])
        draft.categories.append(min(matched + j, LONGEST_MATCH))
    return draft


class LookupDrafter:
    def propose(self, sequence: Sequence, depth: int) -> Draft:
        return continuation(sequence.tokens, depth)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass
