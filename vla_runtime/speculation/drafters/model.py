"""Drafts with a small model that shares the target's tokenizer, its noise and its grammar."""

import math
import time
from bisect import bisect
from collections.abc import Generator
from dataclasses import dataclass, field

from vla_runtime.backends.batch import BLOCK_TOKENS, BlockTable, Segment
from vla_runtime.backends.choices import NO_TOKEN, Choices, TokenMask
from vla_runtime.models.costs import PassSize
from vla_runtime.models.model import MAX_PREFILL_ROWS, Model, Progress
from vla_runtime.models.sampling import add_rows
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import Sequence

CONFIDENCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)  # A token's category is where its probability falls among these.
BACKLOG_FACTOR = 4  # It is several times smaller than its target, so it takes on that many more rows in a pass.


@dataclass
class Cached:
    """What the draft model's cache holds of one sequence."""

    table: BlockTable = field(default_factory=BlockTable)
    tokens: list[int] = field(default_factory=list)
    verified: int = 0  # How many of those are known to be the sequence's own.


class ModelDrafter:
    """Its cache catches up with a sequence only when it is asked to draft, however long ago it last did."""

    def __init__(self, model: Model, target_vocabulary: int) -> None:
        self.model = model
        self._shared_vocabulary = range(min(model.vocabulary, target_vocabulary))
        self._cached: dict[Sequence, Cached] = {}

    def room(self, sequence: Sequence) -> int:
        """The longest draft that its context allows."""
        known = len(sequence.prompt_ids or ()) + len(sequence.output)
        return self.model.context_tokens - known if known else 0

    def backlog(self, sequence: Sequence) -> int:
        """The rows that it would have to feed before the newest token."""
        table = self._catch_up(sequence).table
        return len(sequence.prompt_ids or ()) + len(sequence.output) - 1 - table.length

    def pass_and_row_s(self, sequences: int, context: int) -> tuple[float, float]:
        """What a pass costs by itself, and what each sequence adds to it."""
        count = max(sequences, 2)
        one_s, all_s = (self.model.costs.seconds(PassSize(n, 0, n, n * context, n * context)) for n in (1, count))
        row_s = min(max(all_s - one_s, 0) / (count - 1), one_s)
        return one_s - row_s, row_s

    def extend(
        self, drafts: dict[Sequence, Draft], prefill_rows: int = MAX_PREFILL_ROWS, sliced: bool = False
    ) -> Generator[Progress, None, list[Sequence]]:
        """One pass, which adds a token to each draft. Returns the sequences for which another could follow.

        `prefill_rows` is the target's limit for a pass. A sequence that is far behind gets nearer, and gets no token.
        """
        backlog_rows = min(BACKLOG_FACTOR * prefill_rows, MAX_PREFILL_ROWS)
        segments = []
        choices = Choices(want_probabilities=True)
        choosing = []
        for sequence, draft in drafts.items():
            cached = self._cached[sequence] if draft.tokens else self._catch_up(sequence)
            wanted = (sequence.tokens + draft.tokens)[cached.table.length :]
            tokens = wanted[: 2 + max(backlog_rows, 0)]
            backlog_rows -= max(len(tokens) - 2, 0)
            if not self.model.pool.reserve(cached.table, cached.table.length + len(tokens)):
                continue
            # The target's vocabulary may be padded further than ours, and an image's rows have no token.
            known = [min(max(token, 0), self.model.vocabulary - 1) for token in tokens]
            segments.append(Segment(cached.table, known, logit_rows=int(len(tokens) == len(wanted))))
            cached.tokens += tokens
            if len(tokens) == len(wanted):
                self._add_choice(choices, sequence, draft)
                choosing.append(sequence)
        if not segments:
            return []
        sampled = yield from self.model.run(segments, choices, sliced)
        results = zip(choosing, sampled.tokens, sampled.probabilities, strict=True)
        # Beside robots, the masks for the whole batch's drafts share one limit.
        deadline = min([one.masking_deadline() for one in choosing], default=math.inf) if sliced else math.inf
        return [one for one, token, chance in results if _append(one, drafts[one], token, chance, deadline)]

    def release(self, sequence: Sequence) -> None:
        if sequence in self._cached:
            self.model.pool.release(self._catch_up(sequence).table)
            del self._cached[sequence]

    def _catch_up(self, sequence: Sequence) -> Cached:
        """Rolls back to where the cache agrees with the sequence, and takes over what others have cached."""
        cached = self._cached.setdefault(sequence, Cached())
        tokens = sequence.tokens
        kept = cached.verified
        limit = min(cached.table.length, len(tokens) - 1)
        while kept < limit and cached.tokens[kept] == tokens[kept]:
            kept += 1
        cached.table.length = kept
        self.model.pool.share(cached.table, sequence.block_keys()[: self.model.context_tokens // BLOCK_TOKENS])
        cached.tokens = tokens[: cached.table.length]
        cached.verified = cached.table.length
        return cached

    def _add_choice(self, choices: Choices, sequence: Sequence, draft: Draft) -> None:
        grammar = sequence.grammar
        allowed = self._shared_vocabulary if grammar is None else grammar(sequence.output + draft.tokens)
        vocabulary = len(self._shared_vocabulary)
        add_rows(choices, sequence.sampling, sequence.output, [draft.tokens], [allowed], vocabulary, lenient=True)


def _append(sequence: Sequence, draft: Draft, token: int, probability: float, deadline: float) -> bool:
    """It also adds the tokens that the grammar then fixes, and says whether another could follow."""
    if token == NO_TOKEN or token in sequence.stop_tokens:
        return False
    draft.tokens.append(token)
    draft.categories.append(bisect(CONFIDENCES, probability))
    while sequence.grammar:
        if isinstance(sequence.allowed, TokenMask) and time.perf_counter() > deadline:
            return False
        if len(allowed := sequence.grammar(sequence.output + draft.tokens)) > 1:
            break
        if not allowed or len(draft.tokens) >= sequence.max_tokens:
            return False
        draft.tokens += allowed
        draft.categories.append("fixed")
    return True
