"""The draft-verify step, for text and actions alike. At depth 0 it is plain decoding."""

import time
from collections.abc import Callable, Collection
from numbers import Integral

from torch import Tensor

from vla_runtime.config import Batching
from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.batch import Feed, load_of
from vla_runtime.decode.blocks import BLOCK_TOKENS
from vla_runtime.decode.costs import CostCurve, Load
from vla_runtime.decode.draft import Draft, usable
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.limits import check_ids
from vla_runtime.decode.runner import PREFILL_ROWS, Runner
from vla_runtime.decode.sampling import NO_TOKEN, Choices, fetch, logprobs_of
from vla_runtime.decode.scheduler import SHORT_ROWS, Scheduler, share_rows
from vla_runtime.decode.sequence import Sequence
from vla_runtime.decode.speculator import Speculator
from vla_runtime.decode.stats import Stats
from vla_runtime.errors import DecodeError, PromptTooLong

STALL_PASSES = 3  # a step with a piece of a prompt in it may take as long as this many without
UNNOTICED_S = 0.01  # or this long
LONGEST_PIECE_S = 2.0  # with nobody decoding; newcomers and cancellations wait this long
SHORTEST_PIECE_ROWS = 16


class Decoder:
    def __init__(
        self,
        runner: Runner,
        draft_model: ModelDrafter | None = None,
        batching: Batching | None = None,
        costs: CostCurve | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner, self.batching, self.stats, self._clock = runner, batching or Batching(), Stats(), clock
        self._last_pass_ended: float | None = None  # less the draft model's time so far; None after a rest
        self.pool, self.longest_piece_s = runner.cache.pool, LONGEST_PIECE_S
        self.context_tokens = min(runner.context_tokens, self.pool.limit_blocks * BLOCK_TOKENS)
        self.speculator = Speculator(costs or runner.measure_costs(), draft_model)
        self._scheduler = Scheduler(
            self.pool, self.batching.max_batch, self.stats, lambda sequence: self.speculator.release(sequence)
        )

    @property
    def sequences(self) -> list[Sequence]:
        """The unfinished ones, whether they run or wait."""
        return self._scheduler.sequences

    def add(self, sequence: Sequence) -> None:
        """Sequences may join between any two steps. One that needs no pass at all is finished on return."""
        self._check(sequence)
        sequence.max_tokens = min(sequence.max_tokens, self.context_tokens - sequence.prompt_length)
        sequence.follow_grammar()
        self.stats.prompt_tokens += sequence.prompt_length
        if not self.sequences:
            self._last_pass_ended = None
        if sequence.finish_reason is None:
            self.sequences.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        sequence.finish_reason = sequence.finish_reason or "cancelled"
        self._scheduler.retire()

    def step(self) -> None:
        """Drafts, checks all drafts in one pass, and commits what the target itself would have chosen."""
        if not (batch := self._scheduler.admit()):
            return
        piece_rows = self._piece_rows(batch)
        rows = share_rows(batch, piece_rows)
        guesses = self._guess(batch, rows, piece_rows)
        drafts = {sequence: self._usable(sequence, guesses.get(sequence, Guess(""))) for sequence in rows}
        feeds = {s: _feed(s, rows[s], draft) for s, draft in drafts.items() if s.finish_reason is None}
        load, started = load_of(list(feeds.values())), self._clock()
        logits = {s: own for s, own in self._forward(feeds).items() if own.shape[0]}  # none before a prompt's end
        for sequence, choices in fetch({s: self._choose(s, drafts[s], logits[s]) for s in logits}).items():
            if choices[:1] == [NO_TOKEN] and drafts[sequence].tokens:  # NaN in a drafted row gets past any mask
                sequence.table.length, sequence.depth = sequence.length - rows[sequence], 0
                continue
            try:
                self._verify(sequence, drafts[sequence], choices, logits[sequence])
            except Exception as error:  # from its own grammar or drafter
                sequence.fail(error)
        if feeds:
            self._record(load, started)
        self._scheduler.retire()

    def _verify(self, sequence: Sequence, draft: Draft, choices: list[int], logits: Tensor) -> None:
        """A row's choice counts only while the output still agrees with the drafted tokens before that row."""
        if sequence.finish_reason is not None:
            return
        output, start, chosen_before = sequence.output, len(sequence.output), sequence.chosen_tokens
        row = agreed = cached = 0
        while True:
            if len(output) == start + agreed:  # otherwise the grammar has already fixed this token
                sequence.commit(choices[row])
                if sequence.top_logprobs is not None and choices[row] != NO_TOKEN:
                    sequence.logprobs.append(logprobs_of(logits[row], choices[row], sequence.top_logprobs))
            if sequence.finish_reason or (following := draft.row_after(row, output[start + agreed])) is None:
                break
            row, agreed = following, agreed + 1
            cached += row <= draft.trunk  # a branch lies in the wrong slots, so the next pass feeds it again
        sequence.table.length = sequence.prompt_length + start + cached  # the rollback
        sequence.passes += 1
        self.stats.tokens += sequence.chosen_tokens - chosen_before
        self.stats.count_draft(draft.drafter, len(draft.tokens), agreed)
        self.speculator.learn(sequence, output[start:])
        predicted = choices[len(output) - start : draft.trunk + 1]
        if sequence.drafter is not None and predicted and NO_TOKEN not in predicted and sequence.finish_reason is None:
            sequence.drafter.observe(sequence, predicted)

    def _choose(self, sequence: Sequence, draft: Draft, logits: Tensor) -> Choices:
        self.runner.pause()  # sampling over a large vocabulary takes milliseconds a row
        try:
            return sequence.choices(logits, draft.allowed, draft.paths)
        except Exception as error:  # a grammar may name tokens that there are not
            sequence.fail(error)
            return []

    def _record(self, load: Load, started: float) -> None:
        costs, now = self.speculator.costs, self._clock()
        costs.observe(load, now - started)
        if self._last_pass_ended is not None:
            costs.observe_overhead(started - self.speculator.model_s - self._last_pass_ended)
        self._last_pass_ended = now - self.speculator.model_s
        self.stats.steps["compute" if costs.is_compute_bound(load.rows) else "memory"] += 1

    def _piece_rows(self, batch: list[Sequence]) -> int:
        """How many rows of prompts this step may take on."""
        costs, decoding = self.speculator.costs, sum(sequence.uncached <= SHORT_ROWS for sequence in batch)
        if decoding == len(batch) == 1:
            return PREFILL_ROWS
        limit_s = self.longest_piece_s
        if decoding:
            limit_s = min(limit_s, max(STALL_PASSES * costs.seconds(Load(decoding)), UNNOTICED_S))
        rows = max(costs.rows_within(limit_s) - decoding, 0)
        attending_s = rows * costs.attended_s * max(sequence.table.length for sequence in batch)
        return min(max(int(rows * limit_s / (limit_s + attending_s)), SHORTEST_PIECE_ROWS), PREFILL_ROWS)

    def _guess(self, batch: list[Sequence], rows: dict[Sequence, int], piece_rows: int) -> dict[Sequence, Guess]:
        emitting = [sequence for sequence, count in rows.items() if count == sequence.uncached]
        above = self.batching.disable_speculation_above
        if all(sequence.depth == 0 for sequence in emitting) or (above is not None and len(emitting) > above):
            return {}
        context = sum(sequence.length for sequence in batch)
        plain = Load(len(batch), 0, len(batch), context, context)
        # A draft model is several times smaller, so it may take on more of its backlog than the target of a prompt.
        return self.speculator.draft(emitting, plain, sum(rows.values()), min(4 * piece_rows, PREFILL_ROWS))

    def _usable(self, sequence: Sequence, guess: Guess) -> Draft:
        self.pool.reserve(sequence.table, min(sequence.length + len(guess.tokens), self.context_tokens))
        room = min(len(sequence.table.blocks) * BLOCK_TOKENS, self.context_tokens) - sequence.length
        try:
            return usable(sequence, guess, room, self.runner.vocabulary)
        except Exception as error:  # from its own grammar
            sequence.fail(error)
            return Draft("")

    def _forward(self, feeds: dict[Sequence, Feed]) -> dict[Sequence, Tensor]:
        """If the pass fails, each sequence is tried alone, so that only the guilty fail."""
        try:
            return dict(zip(feeds, self.runner.forward(list(feeds.values())), strict=True)) if feeds else {}
        except Exception as error:
            if len(feeds) == 1:
                next(iter(feeds)).fail(error)
                return {}
        return {s: logits for sequence in feeds for s, logits in self._forward({sequence: feeds[sequence]}).items()}

    def _check(self, sequence: Sequence) -> None:
        prompt, width = sequence.prompt, self.runner.embedding_width
        if isinstance(prompt, Tensor):
            well_formed = prompt.is_floating_point() and prompt.shape[1:] == (width,)
        else:
            well_formed = isinstance(prompt, list) and all(
                issubclass(kind, Integral) for kind in set(map(type, prompt))
            )
        if not well_formed:
            raise DecodeError(f"A prompt is a list of token ids, or a tensor of embeddings, [length, {width}].")
        if sequence.positions is not None and sequence.positions.shape != (3, len(prompt)):
            raise DecodeError(f"The prompt's positions must be [3, {len(prompt)}], not {sequence.positions.shape}.")
        self.check_length(sequence.length if len(prompt) else 0)
        if sequence.max_tokens < 1:
            raise DecodeError(f"max_tokens must be at least 1, not {sequence.max_tokens}.")
        self.check_tokens([*(prompt if isinstance(prompt, list) else ()), *sequence.output])

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise DecodeError("The prompt is empty. Give the model something to continue.")
        if tokens >= self.context_tokens:
            holder = "this model's context" if self.context_tokens == self.runner.context_tokens else "the KV cache"
            raise PromptTooLong(
                f"The prompt has {tokens} tokens, and {holder} holds {self.context_tokens}, the answer included. "
                "Shorten the prompt."
            )

    def check_tokens(self, tokens: Collection[int]) -> None:
        check_ids(tokens, self.runner.vocabulary)


def _feed(sequence: Sequence, rows: int, draft: Draft) -> Feed:
    """The next `rows` of what the cache lacks, then the draft."""
    start, prompt = sequence.table.length, sequence.prompt
    stop = start + rows
    logit_rows = len(draft.paths) if stop == sequence.length else 0
    tokens = sequence.output[max(start - sequence.prompt_length, 0) : max(stop - sequence.prompt_length, 0)]
    tokens += draft.tokens
    embeddings, in_prompt = None, start < sequence.prompt_length
    if isinstance(prompt, list):
        tokens = prompt[start:stop] + tokens
    elif in_prompt:
        embeddings = prompt[start:stop]
    two_way_rows = sequence.prompt_length if sequence.two_way and in_prompt else 0
    positions = sequence.positions_between(start, stop + len(draft.tokens))
    parents = draft.parents if draft.trunk < len(draft.tokens) else None
    return Feed(sequence.table, tokens, logit_rows, embeddings, two_way_rows, positions, parents)
