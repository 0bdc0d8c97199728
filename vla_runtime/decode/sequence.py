"""One sequence being decoded, and what its drafter must offer."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from vla_runtime.decode.acceptance import Belief, Guess
from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockTable
from vla_runtime.decode.sampling import NO_TOKEN, Choices, Logprobs, Sampling, choose, penalise

Grammar = Callable[[list[int]], Collection[int]]  # the output so far -> the tokens that may follow; none ends it
FinishReason = Literal["stop", "length", "error", "cancelled"]


class Drafter(Protocol):
    """Guesses what the target will say, at next to no cost. A bad guess costs time, and changes nothing else."""

    def propose(self, sequence: "Sequence", depth: int) -> Guess:
        """At most `depth` tokens to follow the output."""

    def observe(self, sequence: "Sequence", predicted: list[int]) -> None:
        """After a miss: what the target chose for the positions after the output, though from a wrong draft."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Between steps the cache holds at most `length - 1` tokens: the newest one is fed by the next pass."""

    prompt: list[int] | Tensor  # ids, or embeddings [length, hidden]
    prompt_ids: list[int] | None = None  # for embeddings: equal ids, equal rows. Negative for a row that is no token
    two_way: bool = False  # the prompt's rows all see each other, so they go in at once and are never shared
    positions: np.ndarray | None = None  # [3, length], for the prompt; the output goes on from the highest
    max_tokens: int  # the longest output, a forced prefix included
    output: list[int] = field(default_factory=list)  # starts as the forced prefix
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Collection[int] = ()
    grammar: Grammar | None = None
    drafter: Drafter | None = None
    depth: int | None = 0  # None: the planner chooses at each step
    weight: float = 1.0  # what its tokens are worth; the heavier go first
    top_logprobs: int | None = None  # None: no log-probabilities

    finish_reason: FinishReason | None = None
    error: str | None = None
    logprobs: list[Logprobs] = field(default_factory=list)  # for each chosen token
    table: BlockTable = field(default_factory=BlockTable)
    knacks: dict[str, Belief] = field(default_factory=lambda: defaultdict(Belief))  # by drafter
    reused_tokens: int = 0  # of the prompt, that the cache already held
    passes: int = 0  # of the target, that gave this sequence a token
    chosen_tokens: int = 0
    grammar_tokens: int = 0
    _block_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)  # kept, since a tensor is slow to tell
        if isinstance(self.prompt, list):
            self.prompt_ids = self.prompt

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    @property
    def uncached(self) -> int:
        return self.length - self.table.length

    @property
    def tokens(self) -> list[int]:
        """All that a drafter can read."""
        return (self.prompt_ids or []) + self.output

    def block_keys(self) -> list[bytes]:
        """A key for each full block before the newest token. It stands for all tokens up to the block's end."""
        keys, count = self._block_keys, (self.length - 1) // BLOCK_TOKENS
        if self.prompt_ids is not None and len(keys) < count and not self.two_way and self.positions is None:
            tokens = self.tokens
            for start in range(len(keys) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS):
                block = array("q", tokens[start : start + BLOCK_TOKENS]).tobytes()
                keys.append(hashlib.blake2b(b"".join([*keys[-1:], block]), digest_size=16).digest())
        return keys

    def positions_between(self, start: int, stop: int) -> np.ndarray | None:
        if self.positions is None:
            return None
        later = np.arange(max(start, self.prompt_length), stop) - self.prompt_length + self.positions.max() + 1
        return np.concatenate([self.positions[:, start:stop], np.tile(later, (3, 1))], axis=1)

    def choices(self, logits: Tensor, allowed: list[Collection[int]] | None, paths: list[list[int]]) -> Choices:
        """The token that each row of logits chooses. Row j follows the output and then `paths[j]`."""
        scores, known = penalise(logits, self.sampling, self.output, paths), len(self.output)
        return choose(scores, self.sampling, [known + len(path) for path in paths], allowed)

    def commit(self, token: int) -> None:
        """Every chosen token passes through here, one at a time, so that none runs past an end."""
        if token == NO_TOKEN:
            self.fail(f"the model's logits hold NaN or infinity after {len(self.output)} tokens")
            return
        self.output.append(token)
        self.chosen_tokens += 1
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        self.follow_grammar()

    def fail(self, cause: str | Exception) -> None:
        self.finish_reason = "error"
        self.error = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"

    def follow_grammar(self) -> None:
        """Appends the tokens that the grammar fixes, which need no pass, and ends the sequence when it is due."""
        while self.finish_reason is None:
            allowed = None if self.grammar is None else self.grammar(self.output)
            if allowed is not None and not allowed:
                self.finish_reason = "stop"
            elif len(self.output) >= self.max_tokens:
                self.finish_reason = "length"
            elif allowed is not None and len(allowed) == 1:
                self.output += allowed
                self.grammar_tokens += 1
                if self.output[-1] in self.stop_tokens:
                    self.finish_reason = "stop"
            else:
                return
