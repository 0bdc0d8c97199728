"""The draft-verify step, for text and actions alike. At depth 0 it is plain decoding."""

from collections import defaultdict
from collections.abc import Collection
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from vla_runtime.decode.batch import Feed
from vla_runtime.decode.errors import DecodeError
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import NO_TOKEN
from vla_runtime.decode.sequence import Drafter, Sequence

PREFILL_ROWS = 504  # a longer prompt goes in pieces, which bounds a pass's memory


class Draft(NamedTuple):
    tokens: list[int]
    allowed: list[Collection[int]] | None  # what the grammar allows before each token, and after the last


class Decoder:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        """Sequences may join between any two steps. One that needs no pass at all is finished on return."""
        self._check(sequence)
        sequence.max_tokens = min(sequence.max_tokens, self.runner.context_tokens - len(sequence.prompt))
        self.runner.cache.reserve(sequence.table, len(sequence.prompt) + sequence.max_tokens)
        self.running.append(sequence)
        sequence.follow_grammar()
        self._retire()

    def cancel(self, sequence: Sequence) -> None:
        sequence.finish_reason = sequence.finish_reason or "cancelled"
        self._retire()

    def step(self) -> None:
        """Drafts, checks all drafts in one pass, and commits what the target itself would have chosen."""
        if not self.running:
            return
        guesses = self._guess()
        drafts = [self._usable(sequence, guesses.get(sequence, [])) for sequence in self.running]
        feeds = [_feed(sequence, draft.tokens) for sequence, draft in zip(self.running, drafts, strict=True)]
        for sequence, draft, logits in zip(self.running, drafts, self.runner.forward(feeds), strict=True):
            if logits.shape[0]:  # none while a long prompt is still going in
                _verify(sequence, draft.tokens, sequence.choices(logits, draft.allowed))
        self._retire()

    def _guess(self) -> dict[Sequence, list[int]]:
        groups: dict[Drafter, dict[Sequence, int]] = defaultdict(dict)
        for sequence in self.running:
            # The pass adds one token of its own after the last accepted draft.
            depth = min(sequence.depth, sequence.max_tokens - len(sequence.output) - 1)
            if sequence.drafter is not None and depth > 0 and _uncached(sequence) <= PREFILL_ROWS:
                groups[sequence.drafter][sequence] = depth
        return {
            sequence: guess[: depths[sequence]]
            for drafter, depths in groups.items()
            for sequence, guess in zip(depths, drafter.propose(list(depths), list(depths.values())), strict=True)
        }

    def _usable(self, sequence: Sequence, guess: list[int]) -> Draft:
        """Cut before the first token that the target could not say, or that nothing could follow."""
        grammar = sequence.grammar
        tokens, allowed = list[int](), [grammar(sequence.output)] if grammar else []
        for token in guess:
            if not 0 <= token < self.runner.vocabulary or token in sequence.stop_tokens:
                break
            if grammar:
                if token not in allowed[-1] or not (following := grammar([*sequence.output, *tokens, token])):
                    break
                allowed.append(following)
            tokens.append(token)
        return Draft(tokens, allowed or None)

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.finish_reason is not None:
                self.runner.cache.release(sequence.table)
                if sequence.drafter is not None:
                    sequence.drafter.release(sequence)
        self.running = [sequence for sequence in self.running if sequence.finish_reason is None]

    def _check(self, sequence: Sequence) -> None:
        prompt, width = sequence.prompt, self.runner.embedding_width
        if isinstance(prompt, Tensor):
            well_formed = prompt.is_floating_point() and prompt.shape[1:] == (width,)
        else:
            well_formed = isinstance(prompt, list) and all(isinstance(token, Integral) for token in prompt)
        if not well_formed:
            raise DecodeError(f"A prompt is a list of token ids, or a tensor of embeddings, [length, {width}].")
        if len(prompt) == 0:
            raise DecodeError("The prompt is empty. Give the model something to continue.")
        if sequence.length >= self.runner.context_tokens:
            raise DecodeError(
                f"The prompt has {sequence.length} tokens, and this model's context holds "
                f"{self.runner.context_tokens}, the answer included. Shorten the prompt."
            )
        if sequence.max_tokens < 1:
            raise DecodeError(f"max_tokens must be at least 1, not {sequence.max_tokens}.")
        if outside := [token for token in sequence.tokens if not 0 <= token < self.runner.vocabulary]:
            raise DecodeError(f"Token {outside[0]} is outside the model's vocabulary of {self.runner.vocabulary}.")


def _uncached(sequence: Sequence) -> int:
    return sequence.length - sequence.table.length


def _feed(sequence: Sequence, draft: list[int]) -> Feed:
    """Whatever the cache lacks, then the draft."""
    start, prompt = sequence.table.length, sequence.prompt
    stop = min(sequence.length, start + PREFILL_ROWS)
    logit_rows = 1 + len(draft) if stop == sequence.length else 0
    tokens = sequence.output[max(start - len(prompt), 0) : max(stop - len(prompt), 0)] + draft
    if isinstance(prompt, list):
        return Feed(sequence.table, prompt[start:stop] + tokens, logit_rows)
    return Feed(sequence.table, tokens, logit_rows, prompt[start:stop] if start < prompt.shape[0] else None)


def _verify(sequence: Sequence, draft: list[int], choices: list[int]) -> None:
    """Choice j follows draft[:j], so it counts only while the output still agrees with the draft."""
    start = len(sequence.output)
    sequence.passes += 1
    agreed = 0
    for row, choice in enumerate(choices):
        if len(sequence.output) == start + row:  # otherwise the grammar has already fixed this token
            sequence.commit(choice)
        if sequence.finish_reason or row == len(draft) or sequence.output[start + row] != draft[row]:
            break
        agreed += 1
    sequence.table.length = len(sequence.prompt) + start + agreed  # the rollback
    predicted = choices[len(sequence.output) - start :]
    if sequence.drafter is not None and predicted and NO_TOKEN not in predicted and sequence.finish_reason is None:
        sequence.drafter.observe(sequence, predicted)
