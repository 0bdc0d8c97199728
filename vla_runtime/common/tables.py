"""Reads a TOML file, or keywords, into dataclasses. Every mistake is named."""

import difflib
import math
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
Table = TypeVar("Table")


def read_toml(file: str | Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(file, MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from error
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version!r}, and this release reads {FORMAT_VERSION}.")
    return table


def beside(file: str | Path, name: Any) -> Any:
    """A path in a file is relative to that file, if something lies there."""
    path = Path(os.path.expanduser(file)).parent / name if isinstance(name, str) and name else None
    return str(path) if path is not None and os.path.exists(path) else name  # noqa: PTH110 (Path.exists may raise)


def overlaid(below: Any, above: Any) -> Any:
    """`above` wins, key by key within a table."""
    if not isinstance(below, Mapping) or not isinstance(above, Mapping):
        return above
    return {**below, **{key: overlaid(below.get(key), value) for key, value in above.items()}}


def check_keys(given: Collection[str], known: Collection[str], where: str = "", of: str = "") -> None:
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, 1, 0.5)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The keys here are: {', '.join(known) or 'none'}."
            raise InputError(f"Unknown key {where + str(key)!r}{of}. {hint}")


def build(kind: type[Table], table: Mapping[str, Any], where: str = "") -> Table:
    hints = get_type_hints(kind)
    check_keys(table, hints, where)
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in table and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{where}{field.name} is missing. Give it as an option, or in the --config file.")
    return kind(**{key: _value(value, hints[key], where + key) for key, value in table.items()})


def checked(value: Any, kind: Any, where: str) -> Any:
    """`value` as the plain type `kind`. A value of any other type is passed as it is."""
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    if not all(one is type(None) or get_origin(one) is Literal or one in tuple(WORDS) for one in kinds):
        return value
    return _value(str(value) if kinds[0] is str and type(value) in (int, float) else value, kind, where)


def _value(value: Any, kind: Any, where: str) -> Any:
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    for one in kinds:
        if one is Any or (get_origin(one) is Literal and value in get_args(one)):
            return value
        if get_origin(one) is dict and isinstance(value, Mapping):
            return {key: _value(item, get_args(one)[1], f"{where}.{key}") for key, item in value.items()}
        if isinstance(one, type) and is_dataclass(one) and isinstance(value, Mapping):
            return build(one, value, f"{where}.")
        if one is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        if one in (int, float) and type(value) in (int, float):
            if abs(value) < math.inf and (one is float or value == int(value)):
                return one(value)
        elif type(value) is one:
            return value
    wanted = [
        " or ".join(map(repr, get_args(k))) if get_origin(k) is Literal else WORDS.get(k, "a table")
        for k in kinds
        if k is not type(None)
    ]
    raise InputError(f"{where} must be {' or '.join(wanted)}, not {value!r}.")
