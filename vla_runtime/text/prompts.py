"""Turns text, or a chat with images, into the model's tokens."""

import copy
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from vla_runtime.common.encoding import is_utf8
from vla_runtime.errors import DecodeError, PromptTooLong
from vla_runtime.text.pictures import MAX_IMAGES, Picture
from vla_runtime.text.structured.calls import Call, describe, result_text
from vla_runtime.text.structured.shape import Tool
from vla_runtime.text.tiling import MARKERS, Tiling

ROLES = ("system", "user", "assistant", "tool")
SLICE_CHARACTERS = 2**14  # A long text is checked in slices, so that checks can end early and share the GIL.
USUAL_TOKEN_CHARACTERS = 6  # Prose has fewer for each token, so prose that fits is not tokenised twice.


@dataclass(frozen=True)
class Turn:
    role: str
    parts: Sequence[str | Picture]
    name: str | None = None
    calls: Sequence[Call] = ()  # An assistant's.
    call_id: str | None = None  # The call that a tool's turn answers.


class TemplateRefusal(DecodeError):
    """The model's chat template has raised."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # an image's rows have a negative id that stands for its content
    pictures: list[Picture] = field(default_factory=list)


class Prompter:
    """Use from one thread at a time. It has a tokenizer of its own, since encoding changes a tokenizer's settings."""

    def __init__(self, tokenizer: Any, tiling: Tiling | None, context_tokens: int) -> None:
        self._tokenizer, self._tiling, self._context_tokens = copy.deepcopy(tokenizer), tiling, context_tokens
        self.chats = bool(tokenizer.chat_template)
        self.sees = tiling is not None
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        self._escape = secrets.token_hex(16)  # put inside a special token's spelling, where a user wrote it

    def copy(self) -> "Prompter":
        """One for another thread."""
        twin = copy.copy(self)
        twin._tokenizer = copy.deepcopy(self._tokenizer)
        return twin

    def raw(self, text: str) -> Prompt:
        """As it stands: here the spelling of a special token is that token."""
        self._check(text)
        self._refuse_far_too_long(text)
        return Prompt(list(self._tokenizer.encode(text, verbose=False)))

    def check_images(self, count: int) -> None:
        if count and self._tiling is None:
            raise DecodeError("This model reads no images. Choose a vision-language model, such as SmolVLM2.")
        if count > MAX_IMAGES:
            raise DecodeError(f"A prompt may have {MAX_IMAGES} images at most, and this one has {count}.")

    def chat(self, turns: list[Turn], tools: Sequence[Tool] = ()) -> Prompt:
        """What a turn says stays text, even if it spells one of the template's own tokens."""
        first, *others = turns = _with_calls_as_text(turns)
        if not tools:
            return self._chat(turns)
        described = describe(tools)
        if first.role == "system":
            return self._chat([replace(first, parts=[*first.parts, "\n" + described]), *others])
        try:
            return self._chat([Turn("system", [described]), *turns])
        except TemplateRefusal:  # Some templates have no system role.
            return self._chat([replace(first, parts=[described + "\n", *first.parts]), *others])

    def _chat(self, turns: list[Turn]) -> Prompt:
        pictures = [part for turn in turns for part in turn.parts if isinstance(part, Picture)]
        self.check_images(len(pictures))
        if not self.chats:
            raise DecodeError("This model has no chat template. Give it plain text to continue.")
        self._check("".join(part for turn in turns for part in turn.parts if isinstance(part, str)))
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        for message, turn in zip(messages, turns, strict=True):
            if turn.name is not None:
                self._check(turn.name)
                message["name"] = self._escaped(turn.name)
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise whatever it likes, as on roles that do not alternate
            raise TemplateRefusal(f"The model's chat template refuses these messages: {str(error)[:200]}") from error
        self._refuse_far_too_long(text.replace(self._escape, ""))  # Only now, since a template may leave text out.
        if self._tiling is None:
            return Prompt(self._encode(text))
        first, *others = text.split(MARKERS[1])
        if len(others) != len(pictures):
            raise DecodeError("The model's chat template has no place for an image in one of these messages.")
        spelt = [self._tiling.spell(picture) for picture in pictures]
        ids = self._encode(first + "".join(image + rest for image, rest in zip(spelt, others, strict=True)))
        stand_ins = iter(
            -1 - int.from_bytes(picture.digest[:8]) // 2
            for picture, image in zip(pictures, spelt, strict=True)
            for _ in range(image.count(MARKERS[1]))
        )
        return Prompt([next(stand_ins) if token == self._tiling.image_token else token for token in ids], pictures)

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        """A vision-language model's template takes a list of parts, and others take a string."""
        if turn.role not in ROLES:
            raise DecodeError(f"A message's role must be one of {', '.join(ROLES)}, not {turn.role!r}.")
        parts: list[dict[str, str]] = []
        for part in turn.parts:
            if isinstance(part, Picture):
                parts.append({"type": "image"})
            elif parts and "text" in parts[-1]:
                parts[-1]["text"] += "\n" + self._escaped(part)
            else:
                parts.append({"type": "text", "text": self._escaped(part)})
        return "".join(part["text"] for part in parts) if self._tiling is None else parts

    def _escaped(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + self._escape + match[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        pieces = self._special.split(text) if self._escape in text else [text]
        return [
            token
            for piece in pieces
            for token in self._tokenizer.encode(
                piece.replace(self._escape, ""),
                add_special_tokens=False,
                split_special_tokens=self._escape in piece,
                verbose=False,
            )
        ]

    def _check(self, text: str) -> None:
        if not all(map(is_utf8, _slices(text))):
            raise DecodeError("The prompt is not valid UTF-8. Check your terminal's or file's encoding.")
        if len(text) > self._context_tokens * self._longest_token:
            raise self._too_long(text)

    def _refuse_far_too_long(self, text: str) -> None:
        """Counts tokens up to twice the context. A cut may add a few, so a count just over it would prove nothing."""
        if len(text) <= max(USUAL_TOKEN_CHARACTERS * self._context_tokens, SLICE_CHARACTERS):
            return
        tokens = 0
        for piece in _slices(text):
            tokens += len(self._tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            if tokens > 2 * self._context_tokens:
                raise self._too_long(text)

    def _too_long(self, text: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {len(text)} characters, and the context holds {self._context_tokens} tokens. "
            "Shorten the prompt."
        )


def _with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Every template can then show them. Results become one turn of the user's, in the order of their calls."""
    plain = []
    places: dict[str | None, int] = {}  # By a call's id.
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if any(turn.calls and turn.role != "assistant" for turn in run):
            raise DecodeError("Only an assistant's message may have tool_calls.")
        if any((turn.call_id is not None) != are_results for turn in run):
            raise DecodeError("A message has a tool_call_id if its role is 'tool', and only then.")
        if not are_results:
            for turn in run:
                places.update({call.id: place for place, call in enumerate(turn.calls)})
                parts = [*filter(None, turn.parts), *(call.as_text() for call in turn.calls)]
                plain.append(replace(turn, parts=parts) if turn.calls else turn)
            continue
        if strays := [turn.call_id for turn in run if turn.call_id not in places]:
            raise DecodeError(f"The tool_call_id {strays[0]!a:.80} is that of no call in an earlier message.")
        results: list[str | Picture] = []
        for turn in sorted(run, key=lambda turn: places[turn.call_id]):
            results += [part for part in turn.parts if isinstance(part, Picture)]
            results.append(result_text("\n".join(part for part in turn.parts if isinstance(part, str))))
        plain.append(Turn("user", results))
    return plain


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + SLICE_CHARACTERS] for start in range(0, len(text), SLICE_CHARACTERS))
