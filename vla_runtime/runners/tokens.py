"""The draft-verify round, for text and actions alike. At depth 0 it is plain decoding."""

import math
from collections.abc import Callable, Collection, Generator
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from vla_runtime.backends.base import Stage
from vla_runtime.backends.batch import BLOCK_TOKENS, Segment
from vla_runtime.backends.choices import NO_TOKEN, Choices, Sampled, TokenMask
from vla_runtime.config import Batching
from vla_runtime.errors import DecodeError, PromptTooLong
from vla_runtime.models.costs import CostModel, PassSize
from vla_runtime.models.limits import check_ids
from vla_runtime.models.model import MAX_PREFILL_ROWS, Model, Progress
from vla_runtime.models.sampling import logprobs_of
from vla_runtime.runners.base import Runner, WorkItem
from vla_runtime.runners.batcher import Batcher, chunk_prefills
from vla_runtime.speculation import verification
from vla_runtime.speculation.draft import NO_DRAFT, Draft
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.head_speculator import HeadSpeculator
from vla_runtime.speculation.offer import StepLimits
from vla_runtime.speculation.sequence import MASKING_S, SHORT_ROWS, Sequence
from vla_runtime.speculation.speculator import Speculator, drop_drafter
from vla_runtime.speculation.stats import Stats

STALL_PASSES = 3  # A pass with a chunk of prefill in it may take as long as this many without one.
UNNOTICED_S = 0.01  # Or it may take this long.
LONGEST_PREFILL_S = 2.0  # This is the limit while nobody is decoding. Newcomers and cancellations wait so long.
LONGEST_SLICE_S = 0.025  # Beside robots, a pass is kept so short that none of its slices takes longer.
SHORTEST_PREFILL_ROWS = 16


class Entry(NamedTuple):
    """One sequence's part in a pass."""

    sequence: Sequence
    draft: Draft
    allowed: verification.Allowed
    segment: Segment


class TokenRunner(Runner[None]):
    def __init__(
        self, model: Model, drafter: ModelDrafter | HeadDrafter | None = None, batching: Batching | None = None
    ) -> None:
        self.model = model
        self.batching = batching or Batching()
        self.stats = Stats()
        self.context_tokens = min(model.context_tokens, model.pool.limit_blocks * BLOCK_TOKENS)
        self._batcher = Batcher(model.pool, self.batching.max_batch, self.stats)
        self._drafter = drafter
        self.plan_with(model.costs)
        self._shortest_window = min(filter(None, model.network.windows), default=model.context_tokens)
        self._round: Generator[Progress, None, None] | None = None
        self._progress: Progress | None = None  # Where the round stands. It is None between rounds.
        self._is_sliced = False
        self._round_s = 0.0  # The time that the round has taken so far, less that of the models' passes.
        self._launched_at = 0.0
        self._resumed_at = 0.0  # It is kept only in a round that is sliced.
        self._last_rows = 1
        self._last_count = 1  # The sequences in the last pass.
        self.rounds = 0  # How many have ended.
        self.on_finish: Callable[[Sequence], None] | None = None  # It is called while the sequence has its blocks.

    @property
    def sequences(self) -> list[Sequence]:
        """The unfinished ones, whether they run or wait."""
        return self._batcher.sequences

    def plan_with(self, costs: CostModel) -> None:
        """Starts a new speculator, which knows nothing of earlier drafts."""
        drafter = self._drafter
        self.speculator = (
            HeadSpeculator(costs, drafter) if isinstance(drafter, HeadDrafter) else Speculator(costs, drafter)
        )
        # A method of our own would make a cycle, and a swap would then need a full collection to free the weights.
        self._batcher.on_release = self.speculator.release

    def add(self, sequence: Sequence) -> None:
        """It joins the next round. One that needs no pass at all is finished on return."""
        self._check(sequence)
        if isinstance(sequence.prompt, Tensor):
            sequence.prompt = sequence.prompt.to(self.model.device, self.model.dtype)
            if sequence.prompt.requires_grad:
                sequence.prompt = sequence.prompt.detach()
        sequence.max_tokens = min(sequence.max_tokens, self.context_tokens - sequence.prompt_length)
        sequence.follow_grammar()
        self.stats.prompt_tokens += sequence.prompt_length
        if sequence.finish_reason is None:
            self.sequences.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """A round that is under way still writes to the sequence's blocks, so it keeps them until that round ends."""
        if sequence.finish_reason is None:
            sequence.finish_reason = "cancelled"
        if self._round is None:
            self._batcher.retire()

    @property
    def next_item_s(self) -> float:
        if isinstance(self._progress, float):
            return self._progress
        return self.model.costs.seconds_for_rows(self._last_rows)

    def propose(self, now_ns: int) -> WorkItem | None:
        return WorkItem(self, self.next_item_s) if self.sequences else None

    def launch(self, work: WorkItem) -> bool:
        started = self._start_timing()
        if self._round is None:
            self._is_sliced = work.budget_s is not None
            self._round = self._draft_and_verify()
            self._resume()
        spent_s = 0.0
        while isinstance(slice_s := self._progress, float):
            if spent_s and work.budget_s is not None and spent_s + slice_s > work.budget_s:
                break
            self._resume()
            spent_s = max(spent_s + slice_s, self.model.clock() - started)
        return self._progress is Stage.IN_FLIGHT

    def finish(self) -> None:
        while self._progress is Stage.IN_FLIGHT:
            self._resume()
        self._round_s += self.model.clock() - self._passes_s() - self._launched_at
        if self._round is None:
            self.speculator.costs.observe_overhead(self._round_s, self._last_count)
            self._round_s = 0.0

    def _draft_and_verify(self) -> Generator[Progress, None, None]:
        """Drafts, checks all drafts in one pass, and commits what the target itself would have chosen."""
        if batch := self._batcher.admit():
            scheduled, limits = self._schedule(batch)
            emitting = [sequence for sequence, rows in scheduled.items() if rows == sequence.uncached]
            drafts = {}
            if self._speculates(emitting):
                drafts = dict(zip(emitting, (yield from self.speculator.draft(emitting, limits)), strict=True))
            yield from self._verify(scheduled, drafts)
        if self.on_finish is not None:
            for sequence in self.sequences:
                if sequence.finish_reason is not None:
                    self.on_finish(sequence)
        self._batcher.retire()
        self.rounds += 1

    def _verify(self, scheduled: dict[Sequence, int], drafts: dict[Sequence, Draft]) -> Generator[Progress, None, None]:
        """If the pass fails, each sequence is tried alone and with no draft, so that only its cause fails."""
        entries, choices = yield from self._lay_out(scheduled, drafts)
        if not entries:
            return
        try:
            sampled = yield from self.model.run([entry.segment for entry in entries], choices, self._is_sliced)
        except Exception as error:
            if len(entries) == 1 and not entries[0].draft.tokens:
                entries[0].sequence.fail(error)
                return
        else:
            yield from self._commit(entries, sampled)
            return
        for entry in entries:
            yield from self._verify({entry.sequence: scheduled[entry.sequence]}, {})

    def _schedule(self, batch: list[Sequence]) -> tuple[dict[Sequence, int], StepLimits]:
        """How many of each sequence's uncached tokens go into the pass."""
        pass_s = LONGEST_SLICE_S * self.model.slices_in_a_pass if self._is_sliced else math.inf
        scheduled = {sequence: sequence.uncached for sequence in batch}
        rows = sum(scheduled.values())
        prefill_rows = MAX_PREFILL_ROWS
        may_need_chunks = rows > SHORTEST_PREFILL_ROWS and max(scheduled.values()) > SHORT_ROWS
        if may_need_chunks or (self.speculator.model is not None and (len(batch) > 1 or self._is_sliced)):
            prefill_rows = self._prefill_rows(scheduled, min(pass_s, LONGEST_PREFILL_S))
        if may_need_chunks and rows > prefill_rows:
            scheduled = chunk_prefills(scheduled, prefill_rows)
            rows = sum(scheduled.values())
        return scheduled, StepLimits(batch, rows, prefill_rows, pass_s, self._is_sliced)

    def _prefill_rows(self, uncached: dict[Sequence, int], limit_s: float) -> int:
        costs = self.speculator.costs
        if decoding := sum(count <= SHORT_ROWS for count in uncached.values()):
            limit_s = min(limit_s, max(STALL_PASSES * costs.seconds(PassSize(decoding)), UNNOTICED_S))
        rows = max(costs.rows_within(limit_s) - decoding, 0)
        attending_s = rows * costs.attended_s * max(sequence.table.length for sequence in uncached)
        return min(max(int(rows * limit_s / (limit_s + attending_s)), SHORTEST_PREFILL_ROWS), MAX_PREFILL_ROWS)

    def _speculates(self, emitting: list[Sequence]) -> bool:
        above = self.batching.disable_speculation_above
        if above is not None and len(emitting) > above:
            return False
        return any([sequence.depth != 0 for sequence in emitting])  # noqa: C419 (A list is quicker here.)

    def _lay_out(
        self, scheduled: dict[Sequence, int], drafts: dict[Sequence, Draft]
    ) -> Generator[Progress, None, tuple[list[Entry], Choices]]:
        entries = []
        choices = Choices()
        vocabulary = self.model.vocabulary
        for sequence, rows in scheduled.items():
            if self._is_sliced and self._masks_must_wait(sequence):
                yield MASKING_S
            if sequence.finish_reason is not None:
                continue
            try:
                draft = drafts.get(sequence, NO_DRAFT)
                allowed = [sequence.allowed]
                if draft.tokens:
                    room = self._room_for(sequence, len(draft.tokens))
                    draft, allowed = verification.prune(sequence, draft, room, vocabulary, self._shortest_window)
                segment = sequence.segment(rows, draft)
                if segment.logit_rows:
                    sequence.add_choices(choices, draft, allowed, vocabulary)
                entries.append(Entry(sequence, draft, allowed, segment))
            except Exception as error:  # Its own grammar has raised, or named tokens that there are not.
                sequence.fail(error)
        return entries, choices

    def _masks_must_wait(self, sequence: Sequence) -> bool:
        """A whole batch's masks may take longer than a robot can wait, so robots get a turn between two sequences."""
        return isinstance(sequence.allowed, TokenMask) and self.model.clock() - self._resumed_at > MASKING_S

    def _room_for(self, sequence: Sequence, drafted: int) -> int:
        """How many drafted tokens fit. A draft takes free blocks, and preempts nobody."""
        length = sequence.length
        slots = len(sequence.table.blocks) * BLOCK_TOKENS
        if length + drafted > slots:
            self.model.pool.reserve(sequence.table, min(length + drafted, self.context_tokens))
            slots = len(sequence.table.blocks) * BLOCK_TOKENS
        return (slots if slots < self.context_tokens else self.context_tokens) - length

    def _commit(self, entries: list[Entry], sampled: Sampled) -> Generator[Progress, None, None]:
        first_row = pass_rows = 0
        scored: list[tuple[Sequence, int]] = []  # The rows whose log-probabilities are wanted.
        for sequence, draft, allowed, segment in entries:
            if self._is_sliced and self._masks_must_wait(sequence):
                if scored:  # Tokens may be collected during the pause, and need their log-probabilities then.
                    _add_logprobs(scored, sampled)
                    scored = []
                yield MASKING_S
            pass_rows += segment.rows
            chosen = sampled.tokens[first_row : first_row + segment.logit_rows]
            if chosen and sequence.finish_reason is None:
                try:
                    rows = self._commit_one(sequence, draft, allowed, segment, chosen)
                    if sequence.top_logprobs is not None:
                        scored += [(sequence, first_row + row) for row in rows if chosen[row] != NO_TOKEN]
                except Exception as error:  # Its own grammar has raised.
                    sequence.fail(error)
            elif chosen:  # It was cancelled during the pass. Its draft's keys must not pass for its own tokens'.
                sequence.table.length -= len(draft.tokens)
            first_row += segment.logit_rows
        if scored:
            _add_logprobs(scored, sampled)
        self._last_rows = pass_rows
        self._last_count = len(entries)
        self.stats.steps["compute" if self.speculator.costs.is_compute_bound(pass_rows) else "memory"] += 1

    def _commit_one(
        self, sequence: Sequence, draft: Draft, allowed: verification.Allowed, segment: Segment, chosen: list[int]
    ) -> list[int]:
        """Returns the rows at which the target chose one of the new tokens."""
        if chosen[0] == NO_TOKEN:
            if draft.tokens:  # NaN in a drafted row gets past any mask, so the rows are run again with no draft.
                sequence.table.length -= segment.rows
                sequence.depth = 0
                return []
            check_ids([min(allowed[0][:1] if isinstance(allowed[0], range) else allowed[0])], self.model.vocabulary)
        known = len(sequence.output)
        accepted, rows = verification.commit(sequence, draft, allowed, chosen)
        if draft.parents is not None:
            path = list(verification.accepted_rows(draft, chosen))
            self.speculator.note_path(sequence, sequence.prompt_length + known - 1, path)
        self.stats.tokens += len(rows) - (chosen[rows[-1]] == NO_TOKEN)
        self.stats.drafts[draft.drafter, len(draft.tokens), accepted] += 1
        try:
            predicted = []
            if accepted < len(draft.tokens) and sequence.finish_reason is None:
                predicted = self.speculator.predictions(sequence, draft, chosen, len(sequence.output) - known)
            self.speculator.learn(sequence, known, len(draft.tokens), accepted)
            if predicted and sequence.drafter is not None and NO_TOKEN not in predicted:
                sequence.drafter.observe(sequence, predicted)
        except Exception as error:
            drop_drafter(sequence, error)
        return rows

    def _resume(self) -> None:
        assert self._round is not None
        # If the round raises, it is over too.
        steps = self._round
        self._round = self._progress = None
        if self._is_sliced:
            self._resumed_at = self.model.clock()
        self._progress = next(steps, None)
        if self._progress is not None:
            self._round = steps

    def _start_timing(self) -> float:
        now = self.model.clock()
        self._launched_at = now - self._passes_s()
        return now

    def _passes_s(self) -> float:
        return self.model.busy_s + self.speculator.busy_s

    def _check(self, sequence: Sequence) -> None:
        prompt = sequence.prompt
        width = self.model.network.hidden_size
        if isinstance(prompt, Tensor):
            well_formed = prompt.is_floating_point() and prompt.shape[1:] == (width,)
        else:
            well_formed = isinstance(prompt, list) and all(issubclass(t, Integral) for t in set(map(type, prompt)))
        if not well_formed:
            raise DecodeError(f"A prompt is a list of token ids, or a tensor of embeddings, [length, {width}].")
        if (positions := sequence.positions) is not None:
            if positions.shape != (3, sequence.prompt_length):
                raise DecodeError(f"The prompt's positions must be [3, {len(prompt)}], not {positions.shape}.")
            if positions.min(initial=0) < 0:
                raise DecodeError("The prompt's positions must not be negative.")
            if (weights := self.model.network.weights) is not None and weights.rope.axes is None:
                raise DecodeError("This decoder has no rotary positions in three axes. Leave out the prompt's.")
        self.check_length(sequence.length if sequence.prompt_length else 0)
        if sequence.max_tokens < 1:
            raise DecodeError(f"max_tokens must be at least 1, not {sequence.max_tokens}.")
        self.check_tokens([*(prompt if isinstance(prompt, list) else ()), *sequence.output])

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise DecodeError("The prompt is empty. Give the model something to continue.")
        if tokens >= self.context_tokens:
            holder = "this model's context" if self.context_tokens == self.model.context_tokens else "the KV cache"
            raise PromptTooLong(
                f"The prompt has {tokens} tokens, and {holder} holds {self.context_tokens}, the answer included. "
                "Shorten the prompt."
            )

    def check_tokens(self, tokens: Collection[int]) -> None:
        check_ids(tokens, self.model.vocabulary)


def _add_logprobs(scored: list[tuple[Sequence, int]], sampled: Sampled) -> None:
    """All sequences' are computed together, since on a GPU each read is a wait. If that fails, each is tried alone."""
    rows = [row for _, row in scored]
    top = max(sequence.top_logprobs or 0 for sequence, _ in scored)
    try:
        found = logprobs_of(sampled.logits(), rows, [sampled.tokens[row] for row in rows], top)
    except Exception as error:  # The device may have no memory left for them.
        sequences = dict.fromkeys(sequence for sequence, _ in scored)
        for alone in sequences:
            if len(sequences) == 1:
                alone.fail(error)
            else:
                _add_logprobs([(sequence, row) for sequence, row in scored if sequence is alone], sampled)
        return
    for (sequence, _), logprobs in zip(scored, found, strict=True):
        sequence.logprobs.append(logprobs._replace(top=logprobs.top[: sequence.top_logprobs]))
