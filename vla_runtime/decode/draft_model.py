"""Drafts with a small model that shares the target's tokenizer, its noise and its grammar."""

import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.batch import Feed, load_of
from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockTable
from vla_runtime.decode.runner import PREFILL_ROWS, Runner
from vla_runtime.decode.sampling import NO_TOKEN, Choices, fetch
from vla_runtime.decode.sequence import Sequence

NAME = "model"
CONFIDENCES = (200, 350, 500, 650, 800, 900, 970)  # per mille. A token's grade is where its probability falls


@dataclass
class Progress:
    table: BlockTable = field(default_factory=BlockTable)
    tokens: list[int] = field(default_factory=list)  # those in the table
    verified: int = 0  # how many of them are known to be the sequence's own


class ModelDrafter:
    """Its cache catches up with a sequence only when it is asked to draft, however long ago it last did."""

    def __init__(self, runner: Runner, target_vocabulary: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.runner, self.target_vocabulary, self.clock = runner, target_vocabulary, clock
        self.costs = runner.measure_costs()
        self._progress: dict[Sequence, Progress] = {}

    def room(self, sequence: Sequence) -> int:
        """The longest draft that its context allows."""
        known = len(sequence.prompt_ids or ()) + len(sequence.output)
        return self.runner.context_tokens - known if known else 0

    def backlog(self, sequence: Sequence) -> int:
        """Rows that it would have to feed before the newest token."""
        table = self._catch_up(sequence).table
        return len(sequence.prompt_ids or ()) + len(sequence.output) - 1 - table.length

    def extend(self, guesses: dict[Sequence, Guess], backlog_rows: int = PREFILL_ROWS) -> list[Sequence]:
        """One pass, which adds a token to each guess. Returns the sequences for which another could follow.

        It feeds at most `backlog_rows` of old tokens. A sequence that is further behind gets nearer, and no token.
        """
        started, feeds = self.clock(), {}
        for sequence, guess in guesses.items():
            progress = self._progress[sequence] if guess.tokens else self._catch_up(sequence)
            wanted = (sequence.tokens + guess.tokens)[progress.table.length :]
            rows = wanted[: 2 + max(backlog_rows, 0)]
            backlog_rows -= max(len(rows) - 2, 0)
            if self.runner.cache.pool.reserve(progress.table, progress.table.length + len(rows)):
                # The target's vocabulary may be padded further than ours, and an image's rows have no token.
                known = [min(max(token, 0), self.runner.vocabulary - 1) for token in rows]
                feeds[sequence] = Feed(progress.table, known, logit_rows=int(len(rows) == len(wanted)))
                progress.tokens += rows
        if not feeds:
            return []
        load = load_of(list(feeds.values()))
        results = zip(feeds, self.runner.forward(list(feeds.values())), strict=True)
        chosen = fetch({s: self._choose(s, guesses[s].tokens, logits) for s, logits in results if logits.shape[0]})
        going = [s for s, (token, permille) in chosen.items() if self._add_token(s, guesses[s], token, permille)]
        self.costs.observe(load, self.clock() - started)
        return going

    def release(self, sequence: Sequence) -> None:
        if sequence in self._progress:
            self.runner.cache.pool.release(self._catch_up(sequence).table)
            del self._progress[sequence]

    def _catch_up(self, sequence: Sequence) -> Progress:
        """Rolls back to where the cache agrees with the sequence, and takes over what others have cached."""
        progress, tokens = self._progress.setdefault(sequence, Progress()), sequence.tokens
        kept, limit = progress.verified, min(progress.table.length, len(tokens) - 1)
        while kept < limit and progress.tokens[kept] == tokens[kept]:
            kept += 1
        progress.table.length = kept
        keys = sequence.block_keys()[: self.runner.context_tokens // BLOCK_TOKENS]
        self.runner.cache.pool.share(progress.table, keys)
        progress.tokens, progress.verified = tokens[: progress.table.length], progress.table.length
        return progress

    def _choose(self, sequence: Sequence, draft: list[int], logits: Tensor) -> Choices:
        """The next token, and its probability per mille."""
        self.runner.pause()
        logits, grammar = logits.float(), sequence.grammar
        if logits.shape[1] != self.target_vocabulary:
            logits = F.pad(logits, (0, self.target_vocabulary - logits.shape[1]), value=-1e30)
        token = sequence.choices(logits, [grammar(sequence.output + draft)] if grammar else None, [draft])
        chances = logits.softmax(1)
        if isinstance(token, list):  # already on the host, where each further call to torch shows
            return [*token, int(1000 * chance) if (chance := chances.numpy().item(token[0])) > 0 else 0]  # or NaN
        return torch.cat([token, (1000 * chances[0, token]).long()])

    def _add_token(self, sequence: Sequence, guess: Guess, token: int, permille: int) -> bool:
        """Also adds those that the grammar then fixes. Says whether another could follow."""
        draft, grammar = guess.tokens, sequence.grammar
        if token == NO_TOKEN or token in sequence.stop_tokens:
            return False
        draft.append(token)
        guess.grades.append(bisect(CONFIDENCES, permille))
        while grammar and len(allowed := grammar(sequence.output + draft)) <= 1:
            if not allowed or len(draft) >= sequence.max_tokens:
                return False
            draft += allowed
            guess.grades.append("fixed")
        return True
