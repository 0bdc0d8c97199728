"""A text model answers the user's prompts, or prompts that it makes up itself."""

import hashlib
import json
import logging
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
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
from vla_runtime.training.samples import Sample

TOGETHER = 256
ANSWER_TOKENS = 256
MADE_UP_TOKENS = 64
MAX_PROMPT_TOKENS = 2048
HELD_OUT_PROMPTS = 16
MADE_UP_AT_ONCE = 256
PLACE = "\u2063PROMPT\u2063"  # It stands for the user's words in the chat template.


class TextSource:
    def __init__(self, model: str, prompts: list[Chat] | None, placement: Placement, seed: int) -> None:
        self._model = TextModel.load(model, placement=placement)
        self._seed = seed
        self._prompts = None if prompts is None else random.Random(seed).sample(prompts, len(prompts))
        self._held_out: list[Chat] | None = None
        self.network = self._model.network
        self.target = self._model.target
        digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
        self.identity = {"model": model, "prompts": None if prompts is None else digest}

    def samples(self, taps: tuple[int, ...], first_input: int) -> Iterator[tuple[Sample, int]]:
        runner = TextRunner(self._model, Batching(max_batch=TOGETHER), taps=taps)
        tokens = runner.tokens
        held_out = self._hold_out(runner)
        finished: deque[Sample] = deque()
        answers: set[Sequence] = set()

        def harvest(sequence: Sequence) -> None:
            if sequence in answers:
                answers.remove(sequence)
                _check(sequence)
                finished.append(Sample.of(sequence, tokens.model))

        tokens.on_finish = harvest
        prompts = self._made_up(runner, first_input) if self._prompts is None else self._given(first_input)
        begun = first_input
        for begun, chat in prompts:
            if chat not in held_out and (answer := self._answer(runner, chat)) is not None:
                answers.add(answer)
                tokens.add(answer)
            while len(tokens.sequences) >= TOGETHER:
                tokens.step()
            while finished:
                yield finished.popleft(), begun
        while answers:
            tokens.step()
        yield from ((sample, begun) for sample in finished)

    def try_out(self, head: Path | None, depth: int) -> Stats:
        model = self._model if head is None else self._model.with_head(str(head))
        runner = TextRunner(model, Batching(max_batch=HELD_OUT_PROMPTS))
        answers = [answer for chat in self._hold_out(runner) if (answer := self._answer(runner, chat)) is not None]
        runner.tokens.stats.clear()
        _finish(runner.tokens, [replace(answer, depth=depth, drafter=LookupDrafter()) for answer in answers])
        return runner.tokens.stats

    def _hold_out(self, runner: TextRunner) -> list[Chat]:
        if self._held_out is None and self._prompts is None:
            self._held_out = self._make_up(runner, range(-HELD_OUT_PROMPTS, 0))
        elif self._held_out is None and self._prompts is not None:
            self._held_out = self._prompts[: min(-(-len(self._prompts) // 10), HELD_OUT_PROMPTS)]
        assert self._held_out is not None
        return self._held_out

    def _given(self, first_input: int) -> Iterator[tuple[int, Chat]]:
        return islice(enumerate(self._prompts or (), 1), first_input, None)

    def _made_up(self, runner: TextRunner, first_input: int) -> Iterator[tuple[int, Chat]]:
        seen: set[str] = set()
        for first in count(first_input, MADE_UP_AT_ONCE):
            chats = self._make_up(runner, range(first, first + MADE_UP_AT_ONCE))
            fresh = {chat[0]["content"]: chat for chat in chats if chat[0]["content"] not in seen}
            if not fresh:
                return
            seen.update(fresh)
            yield from ((first + MADE_UP_AT_ONCE, chat) for chat in fresh.values())

    def _make_up(self, runner: TextRunner, numbers: range) -> list[Chat]:
        """A chat model that is shown its template up to the user's turn writes a likely question."""
        tokenizer = self._model.checkpoint.tokenizer
        stop_tokens = self._model.checkpoint.stop_tokens
        opening = [next(token for token in (tokenizer.bos_token_id, *sorted(stop_tokens), 0) if token is not None)]
        if runner.prompter.chats:
            template = tokenizer.decode(runner.prompter.chat([Turn("user", [PLACE])]).ids)
            opening = tokenizer.encode(template.partition(PLACE)[0], add_special_tokens=False) or opening
        questions = []
        for number in numbers:
            sampling = Sampling(temperature=1.0, seed=self._seed * 2**32 + number % 2**32)
            questions.append(
                Sequence(prompt=opening, max_tokens=MADE_UP_TOKENS, sampling=sampling, stop_tokens=stop_tokens)
            )
        _finish(runner.tokens, questions)
        texts = (tokenizer.decode(question.output, skip_special_tokens=True).strip() for question in questions)
        return [[{"role": "user", "content": text}] for text in texts if text]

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
