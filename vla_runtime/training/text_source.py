"""A text model answers the user's prompts, or prompts that it makes up itself."""

import hashlib
import json
import logging
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vla_runtime.config import Batching, Placement
from vla_runtime.errors import InputError, PromptTooLong
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.speculation.stats import Stats
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.training.prompts import Chat
from vla_runtime.training.samples import Sample, SampleStore

TOGETHER = 128
ANSWER_TOKENS = 256
MADE_UP_TOKENS = 64
MAX_PROMPT_TOKENS = 2048
HELD_OUT_PROMPTS = 16
MAX_REPEATS = 1000  # After so many known questions in a row, the model has no new ones.
PLACE = "\u2063PROMPT\u2063"  # It stands for the user's words in the chat template.


class TextSource:
    def __init__(self, model: str, prompts: list[Chat] | None, placement: Placement, seed: int) -> None:
        self._model = TextModel.load(model, placement=placement)
        self._seed = seed
        self._prompts = None if prompts is None else random.Random(seed).sample(prompts, len(prompts))
        self._held_out = self._prompts and self._prompts[: min(-(-len(self._prompts) // 10), HELD_OUT_PROMPTS)]
        self.network = self._model.network
        self.target = self._model.target
        digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
        self.identity = {"model": model, "prompts": None if prompts is None else digest}

    def samples(self, taps: tuple[int, ...], earlier: SampleStore) -> Iterator[tuple[Sample, int]]:
        """The questions that it makes up share the batch with the answers, so that the batch stays full."""
        runner = TextRunner(self._model, Batching(max_batch=TOGETHER), taps=taps)
        tokens = runner.tokens
        known = {tuple(sample.tokens[: sample.given].tolist()) for sample in earlier}
        known.update(tuple(answer.tokens) for answer in self._held_out_answers(runner))
        opening = self._opening(runner)
        chats = deque(self._prompts or ())
        finished: list[Sample] = []
        asked = earlier.inputs_begun
        repeats = 0

        def harvest(sequence: Sequence) -> None:
            _check(sequence)
            if sequence.prompt is opening:
                chats.append(self._as_chat(sequence))
            else:
                finished.append(Sample.of(sequence, tokens.model))

        tokens.on_finish = harvest
        while True:
            while chats and len(tokens.sequences) < TOGETHER:
                answer = self._answer(runner, chats.popleft())
                repeats += 1
                if answer is not None and tuple(answer.tokens) not in known:
                    known.add(tuple(answer.tokens))
                    tokens.add(answer)
                    repeats = 0
            while self._prompts is None and repeats < MAX_REPEATS and len(tokens.sequences) < TOGETHER:
                tokens.add(self._question(opening, asked))
                asked += 1
            if not tokens.sequences:
                return
            tokens.step()
            yield from ((sample, asked) for sample in finished)
            finished.clear()

    def try_out(self, head: Path | None, depth: int) -> Stats:
        model = self._model if head is None else self._model.with_head(str(head))
        runner = TextRunner(model, Batching(max_batch=HELD_OUT_PROMPTS))
        answers = self._held_out_answers(runner)
        runner.tokens.stats.clear()
        _finish(runner.tokens, [replace(answer, depth=depth, drafter=LookupDrafter()) for answer in answers])
        return runner.tokens.stats

    def _held_out_answers(self, runner: TextRunner) -> list[Sequence]:
        if self._held_out is None:
            opening = self._opening(runner)
            questions = [self._question(opening, -number) for number in range(1, HELD_OUT_PROMPTS + 1)]
            _finish(runner.tokens, questions)
            self._held_out = [self._as_chat(question) for question in questions]
        return [answer for chat in self._held_out if (answer := self._answer(runner, chat)) is not None]

    def _opening(self, runner: TextRunner) -> list[int]:
        """A chat model that is shown its template up to the user's words writes a likely question."""
        checkpoint = self._model.checkpoint
        tokenizer = checkpoint.tokenizer
        opening: list[int] = []
        if runner.prompter.chats:
            template = tokenizer.decode(runner.prompter.chat([Turn("user", [PLACE])]).ids)
            opening = tokenizer.encode(template.partition(PLACE)[0], add_special_tokens=False)
        return opening or [
            next(t for t in (tokenizer.bos_token_id, *sorted(checkpoint.stop_tokens), 0) if t is not None)
        ]

    def _question(self, opening: list[int], number: int) -> Sequence:
        sampling = Sampling(temperature=1.0, seed=self._seed * 2**32 + number % 2**32)
        stop_tokens = self._model.checkpoint.stop_tokens
        return Sequence(prompt=opening, max_tokens=MADE_UP_TOKENS, sampling=sampling, stop_tokens=stop_tokens)

    def _as_chat(self, question: Sequence) -> Chat:
        text = self._model.checkpoint.tokenizer.decode(question.output, skip_special_tokens=True)
        return [{"role": "user", "content": text.strip() or "?"}]

    def _answer(self, runner: TextRunner, chat: Chat) -> Sequence | None:
        """None if the prompt is too long to learn from."""
        try:
            if runner.prompter.chats:
                ids = runner.prompter.chat([Turn(message["role"], [message["content"]]) for message in chat]).ids
            else:
                ids = runner.prompter.raw("\n".join(message["content"] for message in chat)).ids
            runner.tokens.check_length(len(ids))
        except PromptTooLong:
            ids = None
        if ids is None or len(ids) > MAX_PROMPT_TOKENS:
            logging.getLogger(__name__).warning(
                "A prompt is too long, and is left out: %r...", chat[-1]["content"][:40]
            )
            return None
        return Sequence(prompt=ids, max_tokens=ANSWER_TOKENS, stop_tokens=self._model.checkpoint.stop_tokens)


def _finish(runner: TokenRunner, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        runner.add(sequence)
    for sequence in sequences:
        while sequence.finish_reason is None:
            runner.step()
        _check(sequence)


def _check(sequence: Sequence) -> None:
    if sequence.error is not None:
        raise InputError(f"The model failed on a prompt: {sequence.error}. If it is NaN, try --dtype float32.")
