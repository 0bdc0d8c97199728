"""Reads a TOML file, or keywords, into dataclasses. Every mistake is named."""

import difflib
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import cattrs

from vla_runtime.common.encoding import read_text
from vla_runtime.common.structuring import WrongType, make_converter, mistakes
from vla_runtime.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
GIVE_IT = "Give it as an option, or in the --config file."
Table = TypeVar("Table")


def read_toml(file: str | Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(file, MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from error
    version = checked(table.pop("format_version", FORMAT_VERSION), int, f"format_version in {file}")
    if version != FORMAT_VERSION:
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


def build(kind: type[Table], table: Mapping[str, Any], where: str = "", if_missing: str = GIVE_IT) -> Table:
    try:
        return _converter.structure(table, kind)
    except (cattrs.BaseValidationError, WrongType) as error:
        found = list(mistakes(error))
    # An unknown key comes first, since it is often a missing one that was misspelt.
    for path, cause in found:
        if isinstance(cause, cattrs.ForbiddenExtraKeysError):
            known = [field.name for field in fields(cause.cl)]
            check_keys(sorted(cause.extra_fields, key=str), known, where + "".join(f"{key}." for key in path))
    first = found[0]
    name = (where + ".".join(first.path)).removesuffix(".")
    if first.is_missing_key:
        raise InputError(f"{name} is missing. {if_missing}")
    if isinstance(first.error, WrongType):
        raise _refusal(name, first.error)
    raise first.error  # The dataclass has checked its own values.


def checked(value: Any, kind: Any, where: str) -> Any:
    """`value` as the plain type `kind`. A value of any other type is passed as it is."""
    if not _is_scalar(kind):
        return value
    if _members(kind)[0] is str and type(value) in (int, float):
        value = str(value)
    try:
        return _scalar(value, kind)
    except WrongType as error:
        raise _refusal(where, error) from None


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _is_scalar(kind: Any) -> bool:
    return all(one in (*WORDS, NoneType) or get_origin(one) is Literal for one in _members(kind))


def _scalar(value: Any, kind: Any) -> Any:
    """30.0 is a whole number and a path is text, but "30" is no number and 1 is not true."""
    for one in _members(kind):
        if get_origin(one) is Literal and value in get_args(one):
            return value
        if one is str and isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if one in (int, float) and type(value) in (int, float):
            if abs(value) <= sys.float_info.max and (one is float or value == int(value)):
                return one(value)
        elif type(value) is one:
            return value
    raise WrongType(value, kind)


def _refusal(where: str, error: WrongType) -> InputError:
    wanted = " or ".join(_in_words(one) for one in _members(error.kind) if one is not NoneType)
    return InputError(f"{where} must be {wanted}, not {error.value!r}.")


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    if get_origin(kind) in (list, tuple):
        is_fixed = get_origin(kind) is tuple and ... not in get_args(kind)
        return f"a list of {len(get_args(kind))}" if is_fixed else "a list"
    return WORDS.get(kind, "a table")


_converter = make_converter(forbid_extra_keys=True, name_items=True)
_converter.register_structure_hook_func(_is_scalar, _scalar)
for _kind in WORDS:  # cattrs has hooks of its own for these, which would win over a predicate's.
    _converter.register_structure_hook(_kind, _scalar)
