"""Drafts with a small model that shares the target's tokenizer, its noise and its grammar."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from vla_runtime.decode.batch import Feed
from vla_runtime.decode.cache import BlockTable
from vla_runtime.decode.decoder import PREFILL_ROWS
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import NO_TOKEN
from vla_runtime.decode.sequence import Sequence


@dataclass
class Progress:
    table: BlockTable = field(default_factory=BlockTable)
    tokens: list[int] = field(default_factory=list)  # those in the table


class ModelDrafter:
    def __init__(self, runner: Runner, target_vocabulary: int) -> None:
        self.runner, self.target_vocabulary = runner, target_vocabulary
        self._progress: dict[Sequence, Progress] = {}

    def propose(self, sequences: list[Sequence], depths: list[int]) -> list[list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in sequences}
        room = {s: min(d, self.runner.context_tokens - len(s.tokens)) for s, d in zip(sequences, depths, strict=True)}
        active = [sequence for sequence in sequences if room[sequence] > 0 and sequence.tokens]
        while active:
            feeds = [self._feed(sequence, drafts[sequence]) for sequence in active]
            results = zip(active, feeds, self.runner.forward(feeds), strict=True)
            active = [
                sequence
                for sequence, feed, logits in results
                if not feed.logit_rows
                or (self._extend(sequence, drafts[sequence], logits) and len(drafts[sequence]) < room[sequence])
            ]
        return list(drafts.values())

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        if (progress := self._progress.pop(sequence, None)) is not None:
            self.runner.cache.release(progress.table)

    def _feed(self, sequence: Sequence, draft: list[int]) -> Feed:
        """Rolls the cache back to where it agrees with the sequence, however long ago that was, and feeds the rest."""
        progress, tokens = self._progress.setdefault(sequence, Progress()), sequence.tokens + draft
        self.runner.cache.reserve(
            progress.table, min(len(sequence.prompt) + sequence.max_tokens, self.runner.context_tokens)
        )
        kept = min(len(progress.tokens), len(tokens) - 1)
        while progress.tokens[:kept] != tokens[:kept]:
            kept -= 1
        progress.table.length, progress.tokens = kept, tokens[: kept + PREFILL_ROWS]
        # The target's vocabulary may be padded further than ours.
        rows = [min(token, self.runner.vocabulary - 1) for token in progress.tokens[kept:]]
        return Feed(progress.table, rows, logit_rows=int(len(progress.tokens) == len(tokens)))

    def _extend(self, sequence: Sequence, draft: list[int], logits: Tensor) -> bool:
        """Adds a token, and those that the grammar then fixes. Says whether another could follow."""
        if logits.shape[1] != self.target_vocabulary:
            logits = F.pad(logits, (0, self.target_vocabulary - logits.shape[1]), value=-1e30)
        permitted = [sequence.grammar(sequence.output + draft)] if sequence.grammar else None
        (token,) = sequence.choices(logits, permitted, ahead=len(draft))
        if token == NO_TOKEN or token in sequence.stop_tokens:
            return False
        draft.append(token)
        while sequence.grammar and len(allowed := sequence.grammar(sequence.output + draft)) <= 1:
            if not allowed or len(draft) >= sequence.max_tokens:
                return False
            draft += allowed
        return True
