"""Checks a JSON schema, and narrows it where llguidance alone would let through an answer that is not valid."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from vla_runtime.common.encoding import is_utf8
from vla_runtime.errors import DecodeError
from vla_runtime.text.structured.strings import FORMATS, NARROWER_FORMATS, fixed_by_pattern, narrow_pattern

MAX_CHARACTERS = 2**17  # Of a response format, and of all tools together, as compact JSON.
MAX_NESTING = 64  # Of objects and arrays, and also of the schemas that $ref leads through.
MAX_PATTERN_CHARACTERS = 4096
MAX_ALTERNATIVES = 256  # Optional properties, or branches of a union. Each adds to the work for a token.
MAX_EXACT = 2**53 - 1  # llguidance reads numbers as float64, which holds whole numbers up to this one.

# These assert something, in one draft or another, that no grammar here can hold. A word of no draft asserts nothing.
UNSUPPORTED = frozenset(
    """$dynamicRef $recursiveRef contains dependencies dependentRequired dependentSchemas disallow divisibleBy else
    extends if maxContains minContains not propertyNames then unevaluatedItems unevaluatedProperties uniqueItems
    x-guidance""".split()  # noqa: SIM905
)
# These ask for nothing, and go before llguidance can refuse them.
IDLE = {"uniqueItems": False, "propertyNames": {"type": "string"}}
ANNOTATIONS = ("contentSchema", "deprecated", "$vocabulary")
DRAFTS = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
HOLD_A_MAP = ("properties", "patternProperties")
HOLD_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
COUNTS = ("maxItems", "maxLength", "maxProperties", "minItems", "minLength", "minProperties")
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # The side that each closes.


@dataclass(frozen=True)
class Schema:
    narrowed: dict[str, Any]  # Whatever it allows, the schema that was given allows too.
    parts: dict[str, dict[str, Any]]  # Its schemas by JSON pointer, each before those that hold it.
    fixed_characters: float  # No run of text that it leaves no choice in is longer, but for punctuation.


def bounded_copy(value: Any) -> Any:
    """Plain JSON within the limits. Unlike `json.dumps`, it gives up early and lets other threads run meanwhile."""
    characters = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal characters
        characters += len(item) + 3 if isinstance(item, str) else 2
        if characters > MAX_CHARACTERS:
            raise DecodeError(f"it may have {MAX_CHARACTERS} characters at most")
        if isinstance(item, Mapping | list | tuple):
            if depth > MAX_NESTING:
                raise DecodeError(f"it may be nested {MAX_NESTING} deep at most")
            if not isinstance(item, Mapping):
                return [copy(entry, depth + 1) for entry in item]
            if all(isinstance(key, str) for key in item):
                return {copy(key, depth): copy(entry, depth + 1) for key, entry in item.items()}
        elif isinstance(item, str):
            if is_utf8(item):
                return item
        elif item is None or isinstance(item, int) or (isinstance(item, float) and math.isfinite(item)):
            return item
        raise DecodeError(f"it holds {item!a:.60}, which is not JSON")

    return copy(value, 1)


def read_schema(given: Any) -> Schema:
    if given is False:
        raise DecodeError("the schema false allows no answer")
    root = {} if given is True else bounded_copy(given)
    if not isinstance(root, dict):
        raise DecodeError("a schema must be a JSON object")
    reader = _Reader(root)
    fixed_characters = reader.visit(root, "#", 1)
    reader.require_an_end()
    return Schema(root, reader.parts, fixed_characters)


def refusal(keyword: str, pointer: str, reason: str) -> DecodeError:
    return DecodeError(f"the keyword '{keyword}' at {pointer!a:.200} {reason}")


class _Reader:
    """Visits the schemas that an answer can meet, so a definition that nothing refers to may hold anything."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.parts: dict[str, dict[str, Any]] = {}
        self._root = root
        self._fixed_characters: dict[int, float] = {}  # By a schema's identity.

    def visit(self, schema: Any, pointer: str, depth: int) -> float:
        """Returns how many characters the schema may fix."""
        if not isinstance(schema, dict):
            return 0
        if id(schema) in self._fixed_characters:
            return self._fixed_characters[id(schema)]
        if depth > MAX_NESTING:
            raise refusal("$ref", pointer, f"leads through more than {MAX_NESTING} schemas")
        self._fixed_characters[id(schema)] = math.inf  # This is what a schema that holds itself finds.
        _check_keywords(schema, pointer)
        _check_numbers(schema, pointer)
        inner = [self.visit(part, place, depth + 1) for part, place in self._children(schema, pointer)]
        fixed = (sum(inner) + _own_fixed_characters(schema)) * max(schema.get("minItems", 1), 1)
        _narrow_format(schema, pointer)
        if "pattern" in schema:
            schema["pattern"] = narrow_pattern(schema["pattern"])
        if "oneOf" in schema and "anyOf" not in schema and self._are_tagged(schema["oneOf"]):
            schema["anyOf"] = schema.pop("oneOf")
        self.parts[pointer] = schema
        self._fixed_characters[id(schema)] = fixed
        return fixed

    def require_an_end(self) -> None:
        """A schema that must hold itself has no answer of finite length."""
        endless = {id(part) for part in self.parts.values()}
        while ending := [part for part in self.parts.values() if id(part) in endless and self._ends(part, endless)]:
            endless -= set(map(id, ending))
        if id(self._root) in endless:
            raise refusal("$ref", "#", "makes the schema require itself, so no answer could end")

    def _ends(self, schema: dict[str, Any], endless: set[int]) -> bool:
        needed = list(schema.get("allOf", ()))
        if "$ref" in schema:
            needed.append(self._target(schema["$ref"], "#"))
        if schema.get("type") == "object":
            needed += [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
        if schema.get("type") == "array" and schema.get("minItems"):
            needed.append(schema.get("prefixItems", [schema.get("items")])[0])
        unions = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        return endless.isdisjoint(map(id, needed)) and not any(endless.issuperset(map(id, one)) for one in unions)

    def _children(self, schema: dict[str, Any], pointer: str) -> Iterator[tuple[Any, str]]:
        for keyword, value in schema.items():
            if keyword == "$ref":
                yield self._target(value, pointer), value
            elif keyword in HOLD_A_MAP or keyword in HOLD_SCHEMAS:
                parts = {"": value}
                if keyword in HOLD_A_MAP:
                    parts = {"/" + name.replace("~", "~0").replace("/", "~1"): part for name, part in value.items()}
                elif isinstance(value, list):
                    parts = {f"/{index}": part for index, part in enumerate(value)}
                for step, part in parts.items():
                    if not isinstance(part, dict | bool):
                        raise refusal(keyword, pointer, "must hold schemas, which are objects or booleans")
                    yield part, f"{pointer}/{keyword}{step}"

    def _target(self, reference: Any, pointer: str) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise refusal("$ref", pointer, "must point into this schema, as #/$defs/name does. Nothing is fetched")
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if re.fullmatch("[0-9]{1,6}", step) and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not isinstance(target, dict | bool):
            raise refusal("$ref", pointer, f"points to {reference!a:.200}, where there is no schema")
        return target

    def _are_tagged(self, branches: list[Any]) -> bool:
        """Whether a required constant tells the objects apart. llguidance does not see that through a $ref."""
        tags = []
        for branch in branches:
            if isinstance(branch, dict) and "$ref" in branch:
                branch = self._target(branch["$ref"], "#")
            if not isinstance(branch, dict) or branch.get("type") != "object":
                return False
            properties = branch.get("properties", {})
            tags.append({name: _constants(properties.get(name)) for name in branch.get("required", ())})
        for name in tags[0]:
            values = [tag.get(name) or [None] for tag in tags]
            listed = [value for of_branch in values for value in of_branch]
            if all(isinstance(value, str | int) for value in listed) and len(set(listed)) == len(listed):
                return True
        return False


def _check_keywords(schema: dict[str, Any], pointer: str) -> None:
    for keyword, value in list(schema.items()):
        if keyword in ANNOTATIONS or (keyword in IDLE and value == IDLE[keyword]):
            del schema[keyword]
        elif keyword in UNSUPPORTED:
            raise refusal(keyword, pointer, "is not supported")
        elif keyword == "$schema" and not (isinstance(value, str) and DRAFTS.fullmatch(value)):
            raise refusal(keyword, pointer, "must name draft 4, 6, 7, 2019-09 or 2020-12. Nothing is fetched")
        elif keyword in ("$id", "id") and pointer != "#" and isinstance(value, str):
            del schema[keyword]
            if '"$ref"' in json.dumps(schema):
                raise refusal(keyword, pointer, "would change where a $ref points, which is not supported")
        elif keyword in HOLD_A_MAP and not isinstance(value, dict):
            raise refusal(keyword, pointer, "must be an object")
        elif keyword in ("allOf", "anyOf", "enum", "oneOf", "prefixItems") and not (isinstance(value, list) and value):
            raise refusal(keyword, pointer, "must be a list that is not empty")
        elif keyword == "required" and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            raise refusal(keyword, pointer, "must be a list of names")
        elif keyword == "pattern" and not (isinstance(value, str) and len(value) <= MAX_PATTERN_CHARACTERS):
            raise refusal(keyword, pointer, f"must be a string of {MAX_PATTERN_CHARACTERS} characters at most")
        elif keyword in ("properties", "required") and re.search("[\x00-\x1f\x7f]", "".join(value)):
            # Such a name has two spellings, so it could come a second time, with any value.
            raise refusal(keyword, pointer, "has a name with a control character, which is not supported")
    optional = schema.get("properties", {}).keys() - schema.get("required", ())
    if len(optional) > MAX_ALTERNATIVES:
        raise refusal("properties", pointer, f"may have {MAX_ALTERNATIVES} at most that are not required")
    for keyword in ("anyOf", "oneOf"):
        if len(schema.get(keyword, ())) > MAX_ALTERNATIVES:
            raise refusal(keyword, pointer, f"may have {MAX_ALTERNATIVES} branches at most")


def _check_numbers(schema: dict[str, Any], pointer: str) -> None:
    for keyword, value in list(schema.items()):
        is_number = type(value) in (int, float)
        if keyword in COUNTS:
            if not is_number or value % 1 or not 0 <= value < 2**31:
                raise refusal(keyword, pointer, f"must be a whole number from 0 to {2**31 - 1}")
            schema[keyword] = int(value)
        elif keyword in ("const", "enum") and not _is_exact(value):
            raise refusal(keyword, pointer, f"holds a number beyond {MAX_EXACT}, which is not supported")
        elif keyword == "multipleOf" and not (is_number and 0 < value <= MAX_EXACT and value * 64 % 1 == 0):
            # A reader that uses floats finds that 0.3 is no multiple of 0.1.
            raise refusal(keyword, pointer, "must be above 0, and whole or a multiple of 1/64, such as 0.5")
        elif keyword in BOUNDS and is_number:
            if value * BOUNDS[keyword] < -MAX_EXACT:
                raise refusal(keyword, pointer, f"is beyond {MAX_EXACT}, which is not supported")
            schema[keyword] = max(min(value, MAX_EXACT), -MAX_EXACT)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        bound = schema.get(inclusive) if schema.get(exclusive) is True else schema.get(exclusive)
        if isinstance(bound, int | float) and not isinstance(bound, bool) and schema.get("type") != "integer":
            schema.setdefault("allOf", []).append(_short_of(bound, inclusive))
    if schema.get("minProperties", 0) > len(set(schema.get("required", ()))) + 1:
        # A grammar cannot keep an answer from naming one property twice.
        raise refusal("minProperties", pointer, "may be one more than the number of required properties at most")


def _short_of(bound: float, keyword: str) -> dict[str, Any]:
    """A reader takes 0.99999999999999999 for 1, and -0 for 0, so an open bound is closed a little further in."""
    side = BOUNDS[keyword]
    moved = float(f"{bound - side * (abs(bound) * 1e-9 or 1e-30):.12g}")
    if side * moved <= 0:
        return {keyword: moved}
    # Under a bound of 0.999999999 alone, llguidance would not let a number end at 0.9 or 0.99.
    shorter = [math.trunc(moved * 10**digits) / 10**digits for digits in (1, 2, 3)]
    return {"anyOf": [{keyword: value} for value in dict.fromkeys([*shorter, moved])]}


def _narrow_format(schema: dict[str, Any], pointer: str) -> None:
    if "format" not in schema:
        return
    name = schema["format"]
    types = schema.get("type", "string")
    if "string" not in (types if isinstance(types, list) else [types]):
        del schema["format"]
    elif name not in FORMATS:
        raise refusal("format", pointer, f"is {name!a:.60}, and may be one of {', '.join(FORMATS)}")
    elif name in NARROWER_FORMATS:
        del schema["format"]
        schema.setdefault("allOf", []).append(NARROWER_FORMATS[name])


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= MAX_EXACT


def _constants(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _own_fixed_characters(schema: dict[str, Any]) -> float:
    """A generous count. The characters of a pattern count as often as its repetitions could ask for them."""
    fixed: float = 1 + sum(map(len, {*schema.get("properties", ()), *schema.get("required", ())}))
    fixed += max((len(json.dumps(value, ensure_ascii=False)) for value in _constants(schema)), default=0)
    fixed += schema.get("minLength", 0)
    patterns = [schema.get("pattern", ""), *schema.get("patternProperties", ())]
    return float(fixed + sum(map(fixed_by_pattern, patterns)))
