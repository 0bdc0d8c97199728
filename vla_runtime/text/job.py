"""One generation: turns its sequence's tokens into text, and ends it at a stop string."""

from collections import deque
from dataclasses import dataclass, field

from vla_runtime.models.sampling import Logprobs
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.text.detokenizer import Detokenizer
from vla_runtime.text.prompts import Prompt
from vla_runtime.text.structured.calls import Call, CallReader


@dataclass(frozen=True)
class Token:
    id: int
    offset: int  # where its text starts in the whole text, in characters
    logprobs: Logprobs | None


@dataclass(frozen=True, kw_only=True)
class Delta:
    """Text that is certain, and the tokens that it starts with or holds."""

    text: str
    tokens: list[Token] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # Pieces of tool calls, which come after all text.
    finish_reason: str | None = None  # "stop", "tool_calls", "length", "cancelled" or "error"
    error: str | None = None


class TextJob:
    """Tokens are read one at a time, so where the text ends does not depend on how many a pass accepted."""

    def __init__(
        self,
        prompt: Prompt,
        sequence: Sequence,
        stops: tuple[str, ...],
        detokenizer: Detokenizer,
        calls: CallReader | None = None,
    ) -> None:
        self.prompt, self.sequence = prompt, sequence
        self.token_ids: list[int] = []  # up to the end token, or the one that completed a stop string
        self.finish_reason: str | None = None
        self._stops, self._detokenizer = stops, detokenizer
        self._calls = calls
        self._held_text, self._sent_characters = "", 0  # the first might be the start of a stop string
        self._held_tokens: deque[Token] = deque()

    @property
    def has_news(self) -> bool:
        return len(self.token_ids) < len(self.sequence.output) or self.sequence.finish_reason is not None

    def collect(self) -> Delta | None:
        """What is new since the last call."""
        sequence, stopped = self.sequence, False
        while not stopped and (index := len(self.token_ids)) < len(sequence.output):
            self.token_ids.append(token := sequence.output[index])
            if token not in sequence.stop_tokens:
                logprobs = sequence.logprobs[index] if index < len(sequence.logprobs) else None
                self._held_tokens.append(Token(token, self._sent_characters + len(self._held_text), logprobs))
                stopped = self._append(self._detokenizer.add(token))
        if not stopped and sequence.finish_reason is not None:
            stopped = self._append(self._detokenizer.flush(), final=True)
        self.finish_reason = "stop" if stopped else sequence.finish_reason
        calls = []
        text_has_ended = self.finish_reason is not None
        if self._calls is not None and not stopped:
            calls = self._calls.take()
            text_has_ended |= self._calls.text_has_ended
            if self._calls.count and self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        certain = len(self._held_text) - (0 if text_has_ended else self._doubtful_characters())
        text, self._held_text = self._held_text[:certain], self._held_text[certain:]
        self._sent_characters += certain
        tokens, all_count = [], self.finish_reason is not None and not stopped
        while self._held_tokens and (all_count or self._held_tokens[0].offset < self._sent_characters):
            tokens.append(self._held_tokens.popleft())
        if not text and not calls and self.finish_reason is None:
            return None
        error = sequence.error if self.finish_reason == "error" else None
        return Delta(text=text, tokens=tokens, calls=calls, finish_reason=self.finish_reason, error=error)

    def _append(self, piece: str, final: bool = False) -> bool:
        """Says whether the text has now met a stop string, and if so cuts it there."""
        self._held_text += piece if self._calls is None else self._calls.add(piece, final)
        if found := [at for stop in self._stops if (at := self._held_text.find(stop)) >= 0]:
            self._held_text = self._held_text[: min(found)]
        return bool(found)

    def _doubtful_characters(self) -> int:
        text = self._held_text
        return next((len(text) - at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)), 0)
