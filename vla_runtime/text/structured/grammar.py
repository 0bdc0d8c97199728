"""llguidance's matcher as a `Grammar`: a function from an output, drafted or real, to the tokens that may follow."""

import re
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher

from vla_runtime.backends.choices import TokenMask
from vla_runtime.errors import one_line
from vla_runtime.speculation.sequence import DeadEnd

CACHED_MASKS = 96  # A whole tree's, so that what was computed to draft is not computed again to verify and to commit.
RECENT_TOKENS = 48  # Two outputs that are asked for in turn seldom differ before so many from their end.


def mask_of(matcher: LLMatcher) -> TokenMask:
    return TokenMask(np.frombuffer(matcher.compute_bitmask(), np.uint8))


class TextGrammar:
    """The matcher rolls back to where the output differs from the last one, so calls may come in any order."""

    def __init__(self, start: LLMatcher, first: TokenMask) -> None:
        self._start = start
        self._first = first
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []
        self._keys = [0]  # A hash of each prefix of those tokens.
        self._masks: dict[int, Collection[int]] = {}  # By key, with the oldest first.

    def __call__(self, output: list[int]) -> Collection[int]:
        if not output:
            return self._first
        shared = self._shared_length(output)
        keys = [self._keys[shared]]
        for token in output[shared:]:
            keys.append(hash((keys[-1], token)))
        if (allowed := self._masks.get(keys[-1])) is None:
            allowed = self._masks[keys[-1]] = self._compute(output, shared, keys)
            if len(self._masks) > CACHED_MASKS:
                del self._masks[next(iter(self._masks))]
        return allowed

    def _compute(self, output: list[int], shared: int, keys: list[int]) -> Collection[int]:
        matcher = self._matcher
        matcher.rollback(len(self._consumed) - shared)
        matcher.consume_tokens(output[shared:])
        self._consumed[shared:] = output[shared:]
        self._keys[shared:] = keys
        allowed = () if matcher.is_stopped() else mask_of(matcher)
        if not matcher.is_error():
            return allowed
        # A matcher never leaves an error. If only a draft led there, the real output goes on with a new one.
        self._matcher = self._start.deep_copy()
        self._consumed = []
        self._keys = [0]
        reason = one_line(re.split("\n|; consider", matcher.get_error())[0])  # The advice is for a grammar's author.
        return DeadEnd(f"the schema cannot be followed after {len(output)} tokens ({reason})")

    def _shared_length(self, output: list[int]) -> int:
        consumed = self._consumed
        most = min(len(output), len(consumed))
        shared = max(most - RECENT_TOKENS, 0)
        if output[:shared] != consumed[:shared]:
            shared = 0
        while shared < most and output[shared] == consumed[shared]:
            shared += 1
        return shared
