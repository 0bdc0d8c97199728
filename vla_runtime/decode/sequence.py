"""One sequence being decoded, and what its drafter must offer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor

from vla_runtime.decode.cache import BlockTable
from vla_runtime.decode.sampling import NO_TOKEN, Sampling, choose

Grammar = Callable[[list[int]], Collection[int]]  # the output so far -> the tokens that may follow; none ends it
FinishReason = Literal["stop", "length", "error", "cancelled"]


class Drafter(Protocol):
    """Guesses what the target will say. A bad guess costs time, and changes nothing else."""

    def propose(self, sequences: list["Sequence"], depths: list[int]) -> list[list[int]]:
        """For each sequence, at most its depth of tokens to follow its output."""

    def observe(self, sequence: "Sequence", predicted: list[int]) -> None:
        """After a miss: what the target chose for the positions after the output, though from a wrong draft."""

    def release(self, sequence: "Sequence") -> None:
        """The sequence has finished."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Between steps the cache holds at most `length - 1` tokens: the newest one is fed by the next pass."""

    prompt: list[int] | Tensor  # ids, or embeddings [length, hidden]
    max_tokens: int  # the longest output, a forced prefix included
    output: list[int] = field(default_factory=list)  # starts as the forced prefix
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Collection[int] = ()
    grammar: Grammar | None = None
    drafter: Drafter | None = None
    depth: int = 0

    finish_reason: FinishReason | None = None
    table: BlockTable = field(default_factory=BlockTable)
    passes: int = 0  # of the target, that gave this sequence a token
    chosen_tokens: int = 0
    grammar_tokens: int = 0

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def tokens(self) -> list[int]:
        """All that a drafter can read: an embedded prompt has no ids."""
        return self.prompt + self.output if isinstance(self.prompt, list) else list(self.output)

    def choices(self, logits: Tensor, allowed: list[Collection[int]] | None, ahead: int = 0) -> list[int]:
        """The token that each row of logits chooses. The first row is for `ahead` tokens past the output's end."""
        return choose(logits, self.sampling, len(self.output) + ahead, allowed)

    def commit(self, token: int) -> None:
        """Every chosen token passes through here, one at a time, so that none runs past an end."""
        if token == NO_TOKEN:
            self.finish_reason = "error"
            return
        self.output.append(token)
        self.chosen_tokens += 1
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        self.follow_grammar()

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
