"""Compiles a shape into a grammar. That may take a second, so a server does it on a thread of its own."""

import copy
import json
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from vla_runtime.backends.choices import TokenMask
from vla_runtime.errors import DecodeError, first_line, one_line
from vla_runtime.text.structured import calls
from vla_runtime.text.structured.grammar import TextGrammar, mask_of
from vla_runtime.text.structured.schemas import Schema, refusal
from vla_runtime.text.structured.shape import Shape, ShapeError, blaming
from vla_runtime.text.structured.vocabulary import guidance_tokenizer

# JSON is written on one line, as Python writes it. A model then cannot get lost in blanks, and more tokens are fixed.
LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# The first two bound the work for one token's mask, and the third bounds the memory for one answer.
LIMITS = LLParserLimits(step_lexer_fuel=200_000, step_max_items=50_000, max_lexer_states=50_000, verbose_errors=False)
# llguidance reads a run of fixed text to its end for each token of it. Where a run may be longer, none is skipped.
LONGEST_FIXED_RUN = 2048
CACHED_GRAMMARS = 16
NEVER_FAULTY = ("$defs", "definitions", "$schema", "$id", "description", "title")
BLAMING_S = 2.0  # For so long a schema that has failed is compiled again and again, to find the keyword.


@dataclass(frozen=True)
class Compiled:
    shape: Shape
    start: LLMatcher  # It is only ever copied.
    first: TokenMask

    def grammar(self) -> TextGrammar:
        """One for each sequence."""
        return TextGrammar(self.start, self.first)

    def call_reader(self) -> calls.CallReader | None:
        shape = self.shape
        return calls.CallReader(after_text=shape.schema is None and not shape.must_call) if shape.tools else None


class Compiler:
    """Use from one thread at a time."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = [token for token in stop_tokens if 0 <= token < vocabulary]
        self._vocabulary = vocabulary
        self._cache: dict[str, tuple[LLMatcher, TokenMask]] = {}  # The one that was used longest ago is first.

    def warm_up(self) -> None:
        """Reads the tokenizer. That holds the GIL, so a server does it before it has robots."""
        _ = self._guidance

    def copy(self) -> "Compiler":
        """One for another thread. The two share the tokenizer, which is read now."""
        self.warm_up()
        twin = copy.copy(self)
        twin._cache = {}
        return twin

    @cached_property
    def _guidance(self) -> LLTokenizer | str:
        """Or else why there is none."""
        if not self._stop_tokens:
            return "it has no end token"
        try:
            return guidance_tokenizer(self._tokenizer, self._stop_tokens, self._vocabulary)
        except Exception as error:  # The model can still write free text.
            return f"its tokenizer cannot be read ({first_line(error)})"

    def compile(self, shape: Shape) -> Compiled:
        param = "tools" if shape.tools else "response_format"
        if isinstance(self._guidance, str):
            raise ShapeError(f"Cannot use {param} with this model: {self._guidance}.", param)
        source = _source(shape)
        found = self._cache.pop(source, None) or self._start(source)
        if isinstance(found, str):
            schemas = {tool.param: tool.arguments for tool in shape.tools} | {"response_format": shape.schema}
            for place, schema in schemas.items():
                if schema is not None and (reason := self._fault(schema)):
                    with blaming(place):
                        raise self._refusal(schema, reason)
            raise ShapeError(f"Cannot use {param}: {found}.", param)
        self._cache[source] = found
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        return Compiled(shape, *found)

    def _start(self, source: str) -> tuple[LLMatcher, TokenMask] | str:
        """Or else the reason. llguidance lets go of the GIL in both steps."""
        assert isinstance(self._guidance, LLTokenizer)
        try:
            matcher = LLMatcher(self._guidance, source, log_level=0, limits=LIMITS)
            first = mask_of(matcher)
        except ValueError as error:
            return _reason(str(error))
        return _reason(matcher.get_error()) if matcher.is_error() else (matcher, first)

    def _fault(self, schema: Schema) -> str | None:
        found = self._start(_source(Shape(schema=schema)))
        return found if isinstance(found, str) else None

    def _refusal(self, schema: Schema, reason: str) -> DecodeError:
        """llguidance names no place. The culprit is the innermost keyword without which that fault is gone."""
        suspects = [(place, word) for place, part in schema.parts.items() for word in part if word not in NEVER_FAULTY]
        hints = reason.replace("regex", "pattern patternProperties").replace("too large", "allOf")
        hints = re.sub("min/maxProperties.*", "minProperties maxProperties", hints)
        suspects.sort(key=lambda suspect: (not re.search(rf"\b{re.escape(suspect[1])}\b", hints), suspect[1] == "type"))
        deadline = time.thread_time() + BLAMING_S
        for pointer, keyword in suspects:
            if time.thread_time() > deadline:
                break
            part = schema.parts[pointer]
            whole = part.copy()
            del part[keyword]
            is_culprit = self._fault(schema) != reason
            part.clear()
            part.update(whole)
            if is_culprit:
                return refusal(keyword, pointer, f"cannot be held to ({reason})")
        return DecodeError(reason)


def _source(shape: Shape) -> str:
    """In llguidance's dialect of Lark."""
    answers = []
    rules = []
    schemas = [tool.arguments for tool in shape.tools]
    if not shape.must_call and shape.schema is not None:
        schemas.append(shape.schema)
        answers.append("answer")
        rules.append(f"answer: {_json(shape.schema)}")
    if shape.tools:
        more = f" ({json.dumps(chr(10) + calls.OPENING)} call)*" if shape.several_calls else ""
        answers.append(f"opening call{more}")
        if shape.must_call or shape.schema is not None:
            rules.append(f"opening: {json.dumps(calls.OPENING)}")
        else:
            answers.append("TEXT")
            rules += ["TEXT: /(?s:.*)/", f"opening[lazy]: TEXT {json.dumps(calls.OPENING)}"]
        names = " | ".join(f"tool_{index}" for index in range(len(shape.tools)))
        rules.append(f"call: {json.dumps(calls.BEFORE_NAME)} ({names}) {json.dumps(calls.CLOSING)}")
        for index, tool in enumerate(shape.tools):
            rules.append(f"tool_{index}: {json.dumps(tool.name + calls.BEFORE_ARGUMENTS)} {_json(tool.arguments)}")
    options = {"no_forcing": not all(schema.fixed_characters <= LONGEST_FIXED_RUN for schema in schemas)}
    return "\n".join([f"%llguidance {json.dumps(options)}", f"start: {' | '.join(answers)}", *rules])


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema.narrowed | LAYOUT)}"


def _reason(error: str) -> str:
    """llguidance's words, without its quotation of our grammar and its advice on options that we do not offer."""
    error = re.split(r"\n\s*[0-9]+ \| |\n<non-verbose|\. Enable ", error)[0]
    error = re.sub(r"^at [0-9]+\([0-9]+\): (failed to compile JSON schema: )?", "", error)
    return one_line(error.replace("NoExtensionBias", "no answer can start"))
