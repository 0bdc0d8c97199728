"""One sequence being decoded, and what its drafter must offer."""

import hashlib
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from vla_runtime.backends.batch import BLOCK_TOKENS, BlockTable, Segment
from vla_runtime.backends.choices import NO_TOKEN, Choices, TokenMask
from vla_runtime.models.sampling import Logprobs, Sampling, add_argmax_rows, add_rows
from vla_runtime.speculation.acceptance import Belief
from vla_runtime.speculation.draft import Draft

# It takes the output so far, and gives the tokens that may follow. If there are none, the output is complete.
# A set that may be as wide as the vocabulary comes as a `TokenMask`.
Grammar = Callable[[list[int]], Collection[int]]
FinishReason = Literal["stop", "length", "error", "cancelled"]
ANY_TOKEN = range(2**31)
GREEDY = Sampling()
SHORT_ROWS = 8  # So few uncached tokens, such as one and those that its grammar fixed, do not count as a prefill.
MASKING_S = 0.004  # Masks take time, and robots may be waiting. After so long, a draft or a run of fixed tokens is cut.


class DeadEnd(tuple[int, ...]):
    """A grammar's answer where no token may follow, although the output is not complete. A draft ends before it."""

    reason: str

    def __new__(cls, reason: str) -> "DeadEnd":
        dead_end = super().__new__(cls)
        dead_end.reason = reason
        return dead_end


class Drafter(Protocol):
    """Guesses what the target will say, at next to no cost. A bad guess costs time, and changes nothing else."""

    def propose(self, sequence: "Sequence", depth: int) -> Draft:
        """At most `depth` tokens to follow the output."""

    def observe(self, sequence: "Sequence", predicted: list[int]) -> None:
        """After a miss: what the target chose for the positions after the output, though from a wrong draft."""


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """Between steps the cache holds at most `length - 1` tokens, since the newest one goes into the next pass."""

    prompt: list[int] | Tensor  # Token ids, or embeddings, [length, hidden].
    prompt_ids: list[int] | None = None  # For embeddings: equal ids mean equal rows. A row that is no token's is < 0.
    two_way: bool = False  # The prompt's rows all see each other, so they go in at once and are never shared.
    positions: np.ndarray | None = None  # [3, length], for the prompt. The output goes on from the highest.
    max_tokens: int  # The longest output, a forced prefix included.
    output: list[int] = field(default_factory=list)  # It starts as the forced prefix.
    sampling: Sampling = GREEDY
    stop_tokens: Collection[int] = ()
    grammar: Grammar | None = None
    drafter: Drafter | None = None
    depth: int | None = 0  # With None, the planner chooses at each step.
    weight: float = 1.0  # What its tokens are worth. The heavier go first.
    top_logprobs: int | None = None  # With None, there are no log-probabilities.

    finish_reason: FinishReason | None = None
    error: str | None = None
    allowed: Collection[int] = ANY_TOKEN  # What the grammar lets follow the output.
    logprobs: list[Logprobs] = field(default_factory=list)  # One for each token, those that the grammar fixes too.
    table: BlockTable = field(default_factory=BlockTable)
    acceptance_offsets: dict[str, Belief] = field(default_factory=lambda: defaultdict(Belief))  # By drafter.
    prompt_length: int = 0
    reused_tokens: int = 0  # Those of the prompt that the cache already held.
    passes: int = 0  # The target's passes that gave this sequence a token.
    chosen_tokens: int = 0
    grammar_tokens: int = 0
    _block_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)
        if isinstance(self.prompt, list):
            self.prompt_ids = self.prompt

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    @property
    def uncached(self) -> int:
        return self.prompt_length + len(self.output) - self.table.length

    @property
    def tokens(self) -> list[int]:
        """All that a drafter can read."""
        return (self.prompt_ids or []) + self.output

    def head_tokens(self, start: int, stop: int) -> list[int]:
        """The tokens at these places. A row that came as an embedding counts as token 0."""
        prompt_length = self.prompt_length
        output = self.output[max(start - prompt_length, 0) : max(stop - prompt_length, 0)]
        if start >= prompt_length:
            return output
        if self.prompt_ids is None:
            return [0] * (min(stop, prompt_length) - start) + output
        return [max(token, 0) for token in self.prompt_ids[start:stop]] + output

    def block_keys(self) -> list[bytes]:
        """A key for each full block before the newest token. It stands for all tokens up to the block's end."""
        keys = self._block_keys
        if self.prompt_ids is None or self.two_way or self.positions is not None:
            return keys
        if len(keys) < (count := (self.length - 1) // BLOCK_TOKENS):
            tokens = self.tokens
            for start in range(len(keys) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS):
                block = array("q", tokens[start : start + BLOCK_TOKENS]).tobytes()
                keys.append(hashlib.blake2b(b"".join([*keys[-1:], block]), digest_size=16).digest())
        return keys

    def segment(self, rows: int, draft: Draft) -> Segment:
        """The next `rows` of what the cache lacks, and then the draft."""
        start = self.table.length
        stop = start + rows
        prompt_length = self.prompt_length
        logit_rows = len(draft.tokens) + 1 if stop == prompt_length + len(self.output) else 0
        if start >= prompt_length:
            tokens = self.output[start - prompt_length : stop - prompt_length] + draft.tokens
            segment = Segment(self.table, tokens, logit_rows, draft.parents)
        else:
            tokens = self.output[: max(stop - prompt_length, 0)] + draft.tokens
            segment = Segment(self.table, tokens, logit_rows, draft.parents)
            if isinstance(self.prompt, list):
                segment.tokens = self.prompt[start:stop] + tokens
            else:
                segment.embeddings = self.prompt if start == 0 and stop >= prompt_length else self.prompt[start:stop]
            segment.two_way_rows = prompt_length if self.two_way else 0
        if self.positions is not None:
            in_output = np.arange(max(start, prompt_length), stop + len(draft.tokens)) - prompt_length
            later = np.tile(in_output + self.positions.max() + 1, (3, 1))
            segment.rope_positions = np.concatenate([self.positions[:, start:stop], later], axis=1)
        return segment

    def add_choices(self, choices: Choices, draft: Draft, allowed: list[Collection[int]], vocabulary: int) -> None:
        """Says how the rows of its draft are to be sampled. Row j is held to `allowed[j]`."""
        if not (self.sampling.is_argmax and add_argmax_rows(choices, allowed)):
            add_rows(choices, self.sampling, self.output, draft.paths(), allowed, vocabulary)

    def commit(self, token: int) -> None:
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

    def is_chosen_from(self, allowed: Collection[int]) -> bool:
        """Whether the token needs the target. One that the grammar fixes does only for its log-probability."""
        return len(allowed) > 1 or self.top_logprobs is not None

    def masking_deadline(self) -> float:
        """By `time.perf_counter`. Other grammars have none, so that a run on the virtual clock repeats."""
        return time.perf_counter() + MASKING_S if isinstance(self.allowed, TokenMask) else math.inf

    def follow_grammar(self) -> None:
        """Appends the tokens that the grammar fixes, which need no pass, and ends the sequence when it is due."""
        deadline = self.masking_deadline()
        while self.finish_reason is None:
            if self.grammar is not None:
                self.allowed = self.grammar(self.output)
            count = len(self.allowed)
            if isinstance(self.allowed, DeadEnd):
                self.fail(self.allowed.reason)
            elif count == 0:
                self.finish_reason = "stop"
            elif len(self.output) >= self.max_tokens:
                self.finish_reason = "length"
            elif not self.is_chosen_from(self.allowed) and time.perf_counter() < deadline:
                self.output += self.allowed
                self.grammar_tokens += 1
                if self.output[-1] in self.stop_tokens:
                    self.finish_reason = "stop"
            else:
                return
