"""How tools and their calls are written in a chat: the convention of Hermes, which Qwen and SmolLM follow too.

<tool_call>
{"name": "pick", "arguments": {"colour": "red"}}
</tool_call>
"""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vla_runtime.text.structured.shape import Tool

OPENING = "<tool_call>"
BEFORE_NAME = '\n{"name": "'
BEFORE_ARGUMENTS = '", "arguments": '
CLOSING = "}\n</tool_call>"  # The arguments are on one line, so they cannot hold this.


@dataclass(frozen=True)
class Call:
    """A call, or in a stream a piece of one. Only its first piece has the id and the name."""

    arguments: str  # JSON, as text.
    id: str | None = None
    name: str | None = None
    index: int = 0  # Among the answer's calls.

    def as_json(self) -> dict[str, Any]:
        if self.name is None:
            return {"function": {"arguments": self.arguments}}
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    def as_text(self) -> str:
        return f"{OPENING}{BEFORE_NAME}{self.name}{BEFORE_ARGUMENTS}{self.arguments}{CLOSING}"


def joined(pieces: Iterable[Call]) -> list[Call]:
    by_call: dict[int, list[Call]] = {}
    for piece in pieces:
        by_call.setdefault(piece.index, []).append(piece)
    return [replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in by_call.values()]


def describe(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps({"type": "function", "function": tool.shown}, ensure_ascii=False) for tool in tools)
    example = Call('{"argument": "value"}', name="function_name").as_text()
    return (
        f"You have these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"When a function helps with the request, call it by replying in exactly this form:\n{example}"
    )


def result_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


class CallReader:
    """Parts an answer into its text and its calls, as it comes. The grammar has kept them well formed."""

    def __init__(self, after_text: bool) -> None:
        """Without `after_text`, an answer is JSON or calls, and what JSON spells inside a string is no call."""
        self.count = 0
        self.text_has_ended = False
        self._after_text = after_text
        self._is_json = False
        self._in_arguments = False
        self._held = ""
        self._pieces: list[Call] = []

    def add(self, piece: str, final: bool = False) -> str:
        """Returns the part that is certain to be text."""
        self._held += piece
        text = ""
        if not self.text_has_ended:
            self._is_json |= not self._after_text and self._held[:1] not in ("", OPENING[0])
            if self._is_json:
                text, self._held = self._held, ""
            else:
                text, self.text_has_ended = self._read_to(OPENING)
            if final and self._after_text and not self.text_has_ended:
                text, self._held = text + self._held, ""
        while self.text_has_ended and self._read_call():
            pass
        return text

    def take(self) -> list[Call]:
        """What is new since the last time, in one piece for each call."""
        pieces, self._pieces = self._pieces, []
        return joined(pieces)

    def _read_call(self) -> bool:
        """Says whether it came to the end of a call."""
        if not self._in_arguments:
            head, found, rest = self._held.partition(BEFORE_ARGUMENTS)
            if not found:
                return False
            name = head.rpartition(BEFORE_NAME)[2]
            self._pieces.append(Call("", f"call_{secrets.token_hex(12)}", name, self.count))
            self._held = rest
            self.count += 1
        arguments, has_ended = self._read_to(CLOSING)
        self._in_arguments = not has_ended
        if arguments:
            self._pieces.append(Call(arguments, index=self.count - 1))
        return has_ended

    def _read_to(self, marker: str) -> tuple[str, bool]:
        """Takes what is before the marker, or before what may be its start, and says whether the marker was whole."""
        before, found, self._held = self._held.partition(marker)
        if not found:
            doubtful = next(size for size in reversed(range(len(marker))) if before.endswith(marker[:size]))
            self._held = marker[:doubtful]
            before = before.removesuffix(self._held)
        return before, bool(found)
