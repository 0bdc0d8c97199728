"""Writes policies' subtasks: on the token runner, with the last one as the draft, or in one call of the policy's."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.config import Batching
from vla_runtime.contracts import MAX_SUBTASK_CHARACTERS, ChunkRequest
from vla_runtime.models.blocks import blocks_for
from vla_runtime.models.model import Model
from vla_runtime.models.subtasks import MAX_SUBTASK_TOKENS, CallWriter, SubtaskWriter, TokenWriter
from vla_runtime.runners.base import Runner, WorkItem
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters.lookup import continuation
from vla_runtime.speculation.sequence import Sequence

MAX_TEXTS = 8  # So many are decoded together. Each needs a cache as long as a prefix.
UNAWAITED_WEIGHT = 0.1
CALLS_REMEMBERED = 3


@dataclass(eq=False, kw_only=True)
class Writing:
    """One text, from its observation to its result."""

    request: ChunkRequest
    is_awaited: bool  # A chunk cannot begin without it.
    depth: int | None
    draft: list[int]
    tokens: list[int] = field(default_factory=list)
    result: str | Exception | None = None


class SubtaskRunner(Runner[None]):
    is_bounded: bool  # Its items are a pass or less, and never a whole text.

    def __init__(self, writer: SubtaskWriter, clock: Callable[[], int]) -> None:
        self._check_subtask = writer.check_subtask
        self._clock = clock
        self._unstarted: list[Writing] = []

    def add(self, writing: Writing) -> None:
        self._unstarted.append(writing)

    def cancel(self, writing: Writing) -> None:
        if writing in self._unstarted:
            self._unstarted.remove(writing)

    def _next_unstarted(self) -> Writing | None:
        """The awaited go first, and among equals the older."""
        return max(self._unstarted, key=lambda writing: writing.is_awaited, default=None)

    def _checked(self, written: object) -> str:
        """A subtask steers a robot and is shown to people, so it is one line of printable text, or a failure."""
        if not isinstance(written, str):
            raise ValueError(f"it is a {type(written).__name__}, not text")
        text = " ".join(written.split())
        if not any(character.isalnum() for character in text):
            raise ValueError(f"it has no words: {text[:40]!r}" if text else "it is empty")
        if len(text) > MAX_SUBTASK_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_SUBTASK_CHARACTERS}")
        if not text.isprintable() or "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError(f"it is not printable: {text[:40]!r}")
        self._check_subtask(text)
        return text


class TokenSubtasks(SubtaskRunner):
    """A text's first item makes its prompt, with a vision pass unless a chunk has had one. The rest are rounds."""

    is_bounded = True

    def __init__(self, writer: TokenWriter, max_batch: int, clock: Callable[[], int]) -> None:
        super().__init__(writer, clock)
        max_batch = min(max_batch, MAX_TEXTS)
        blocks = max_batch * blocks_for(writer.decoder.context_tokens)
        self.tokens = TokenRunner(
            Model(writer.decoder, blocks, max_batch=max_batch), None, Batching(max_batch=max_batch)
        )
        self._writer = writer
        self._sequences: dict[Writing, Sequence] = {}
        self._prompt_s = 0.0  # What the last one took.
        self._is_launched = False

    def cancel(self, writing: Writing) -> None:
        super().cancel(writing)
        if (sequence := self._sequences.pop(writing, None)) is not None:
            self.tokens.cancel(sequence)

    def propose(self, now_ns: int) -> WorkItem | None:
        if self._startable() is not None:
            return WorkItem(self, self._prompt_s)
        return WorkItem(self, self.tokens.next_item_s) if self.tokens.sequences else None

    def launch(self, work: WorkItem) -> bool:
        if (writing := self._startable()) is not None:
            self._start(writing)
            return False
        for writing, sequence in self._sequences.items():
            sequence.weight = 1.0 if writing.is_awaited else UNAWAITED_WEIGHT
        self._is_launched = True
        return self.tokens.launch(work)

    def finish(self) -> None:
        if self._is_launched:
            self._is_launched = False
            self.tokens.finish()
        for writing in [own for own, sequence in self._sequences.items() if sequence.finish_reason is not None]:
            sequence = self._sequences.pop(writing)
            writing.tokens = sequence.output
            try:
                writing.result = self._text_of(sequence)
            except Exception as error:  # A tokenizer may raise anything.
                writing.result = error

    def _startable(self) -> Writing | None:
        """A prefill that nobody waits for would slow the rounds of a text that somebody does."""
        writing = self._next_unstarted()
        if writing is None or writing.is_awaited or not any(other.is_awaited for other in self._sequences):
            return writing
        return None

    def _start(self, writing: Writing) -> None:
        self._unstarted.remove(writing)
        began_ns = self._clock()
        try:
            prompt = self._writer.prompt(writing.request.observation)
            sequence = Sequence(
                prompt=prompt.rows,
                two_way=prompt.two_way,
                max_tokens=MAX_SUBTASK_TOKENS,
                stop_tokens=self._writer.stop_tokens,
                drafter=LastSubtaskDrafter(writing.draft, list(prompt.token_ids)),
                depth=writing.depth,
            )
            self.tokens.add(sequence)
        except Exception as error:  # The policy's own code may raise anything.
            writing.result = error
        else:
            self._sequences[writing] = sequence
        self._prompt_s = (self._clock() - began_ns) / SECOND_NS

    def _text_of(self, sequence: Sequence) -> str:
        if sequence.finish_reason == "length":  # Half an instruction may mean something else than the whole.
            raise ValueError(f"it did not end within {MAX_SUBTASK_TOKENS} tokens")
        if sequence.finish_reason != "stop":
            raise ValueError(sequence.error)
        return self._checked(self._writer.text(sequence.output[:-1]))


class LastSubtaskDrafter:
    """A subtask is mostly the last one again. A new one takes its words from that, and from the task."""

    def __init__(self, last: list[int], prompt: list[int]) -> None:
        self._last = last
        self._prompt = prompt

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        output = sequence.output
        if len(output) < len(self._last) and output == self._last[: len(output)]:
            tokens = self._last[len(output) :][:depth]
            # A subtask that changes mostly does so at its first token.
            return Draft("last subtask", tokens, [len(output) + place == 0 for place in range(len(tokens))])
        return continuation([*self._prompt, *self._last, *output], depth if output else 0)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass


class CallSubtasks(SubtaskRunner):
    is_bounded = False

    def __init__(self, writer: CallWriter, clock: Callable[[], int]) -> None:
        super().__init__(writer, clock)
        self._writer = writer
        self._calls_s: deque[float] = deque([0.0], maxlen=CALLS_REMEMBERED)

    def propose(self, now_ns: int) -> WorkItem | None:
        return WorkItem(self, max(self._calls_s)) if self._unstarted else None

    def launch(self, work: WorkItem) -> bool:
        if (writing := self._next_unstarted()) is not None:
            self._unstarted.remove(writing)
            began_ns = self._clock()
            try:
                writing.result = self._checked(self._writer.write(writing.request))
            except Exception as error:  # The policy's own code may raise anything.
                writing.result = error
            self._calls_s.append((self._clock() - began_ns) / SECOND_NS)
        return False
