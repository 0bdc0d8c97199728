"""What an answer must look like, read from OpenAI's `response_format`, `tools` and `tool_choice`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict

from vla_runtime.errors import DecodeError
from vla_runtime.text.structured.schemas import Schema, bounded_copy, read_schema

MAX_TOOLS = 128
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ShapeKeywords(TypedDict, total=False):
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool


class ShapeError(DecodeError):
    def __init__(self, message: str, param: str = "") -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True)
class Tool:
    name: str
    arguments: Schema
    shown: dict[str, Any]  # What the model is told of it.
    param: str  # Where its schema is in the request.


@dataclass(frozen=True, kw_only=True)
class Shape:
    schema: Schema | None  # For an answer that calls no tool. With None, that is any text.
    tools: tuple[Tool, ...] = ()  # Those that may be called.
    must_call: bool = False
    several_calls: bool = False

    def check_stops(self, stops: Sequence[str]) -> None:
        if stops and (self.schema is not None or self.must_call):
            raise ShapeError("stop would cut the JSON short. Leave it out: the answer ends with its JSON.", "stop")


def read_shape(
    response_format: Any = None, tools: Any = None, tool_choice: Any = None, parallel_tool_calls: Any = True
) -> Shape | None:
    """Gives None for an answer that is free."""
    schema = None if response_format is None else _read_format(response_format)
    offered = () if tools is None else _read_tools(tools)
    if not isinstance(parallel_tool_calls, bool):
        raise ShapeError("parallel_tool_calls must be true or false.", "parallel_tool_calls")
    with blaming("tool_choice"):
        if isinstance(tool_choice, Mapping):
            name = _function(tool_choice, ("name",)).get("name")
            if not (offered := tuple(tool for tool in offered if tool.name == name)):
                raise DecodeError(f"there is no tool named {name!a:.80} in tools")
            return Shape(schema=None, tools=offered, must_call=True)
        if tool_choice not in (None, "none", "auto", "required"):
            raise DecodeError("it must be 'none', 'auto', 'required' or a function to call")
        if tool_choice == "required" and not offered:
            raise DecodeError("'required' needs tools")
    if tool_choice == "none" or not offered:
        return None if schema is None else Shape(schema=schema)
    return Shape(schema=schema, tools=offered, must_call=tool_choice == "required", several_calls=parallel_tool_calls)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise ShapeError(f"Cannot use {param}: {error}.", param) from error


def _read_format(given: Any) -> Schema | None:
    with blaming("response_format"):
        kind = given.get("type") if isinstance(given, Mapping) else None
        if kind in ("text", "json_object"):
            _fields(given, ("type",))
            return None if kind == "text" else read_schema({"type": "object"})
        if kind != "json_schema":
            raise DecodeError("its type must be 'text', 'json_object' or 'json_schema'")
        # The schema is always held to, whatever `strict` says.
        inner = _fields(given, ("type", "json_schema")).get("json_schema", {})
        if "schema" not in (fields := _fields(inner, ("name", "description", "schema", "strict"))):
            raise DecodeError("json_schema.schema is missing")
        return read_schema(fields["schema"])


def _read_tools(given: Any) -> tuple[Tool, ...]:
    with blaming("tools"):
        if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
            raise DecodeError(f"it must be a list of {MAX_TOOLS} tools at most")
        given = bounded_copy(given)
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        with blaming(f"tools[{index}]"):
            function = _function(entry, ("name", "description", "parameters", "strict"))
            name = function.get("name")
            if not isinstance(name, str) or not re.fullmatch("[A-Za-z0-9_.-]{1,64}", name):
                raise DecodeError("its name must be 1 to 64 letters, digits, underscores, dots or dashes")
            if name in tools:
                raise DecodeError(f"an earlier tool is named {name} too")
        with blaming(param := f"tools[{index}].function.parameters"):
            parameters = function.get("parameters") or NO_ARGUMENTS
            if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
                raise DecodeError("it must be a schema whose 'type' is 'object'")
            function.pop("strict", None)
            tools[name] = Tool(name, read_schema({"type": "object"} | parameters), function, param)
    return tuple(tools.values())


def _function(given: Any, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("type") != "function":
        raise DecodeError("its type must be 'function'")
    return _fields(_fields(given, ("type", "function")).get("function", {}), known)


def _fields(given: Any, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise DecodeError(f"an object with the keys {', '.join(known)} is missing")
    fields = {key: value for key, value in given.items() if value is not None}
    if unknown := [key for key in fields if key not in known]:
        raise DecodeError(f"{unknown[0]!a:.80} is not one of its keys, which are {', '.join(known)}")
    return fields
