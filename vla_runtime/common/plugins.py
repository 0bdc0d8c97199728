"""Finds policies, simulators, drivers, trainers and codecs: by entry point name, or as `module:factory`."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, Literal, cast

from vla_runtime.common import tables
from vla_runtime.common.exclusive import engine_held
from vla_runtime.errors import InputError

Kind = Literal["policy", "env", "robot", "trainer", "codec"]
GROUPS = {
    "policy": "vla_runtime.policies",
    "env": "vla_runtime.envs",
    "robot": "vla_runtime.robots",
    "trainer": "vla_runtime.trainers",
    "codec": "vla_runtime.codecs",
}


def installed(group: str) -> EntryPoints:
    with engine_held():  # It reads a file of every package, each of which would interrupt the engine.
        return entry_points(group=group)


def is_named(kind: Kind, ref: str) -> bool:
    return ref in installed(GROUPS[kind]).names


def find(kind: Kind, ref: str) -> Callable[..., Any]:
    registered = installed(GROUPS[kind])
    if ref in registered.names:
        factory: Callable[..., Any] = registered[ref].load()
        return factory
    if not re.fullmatch(r"\w[\w.]*:\w+", ref):
        folder = "a checkpoint's folder or Hugging Face id, " if kind == "policy" else ""
        raise InputError(
            f"Unknown {kind} {ref!r}. Choose {', '.join(sorted(registered.names))}, {folder}or module:factory."
        )
    module, name = ref.split(":")
    search_working_folder()
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise InputError(f"Cannot import the {kind} {ref!r}: {error}.") from error
    if not callable(found):
        raise InputError(f"Cannot load the {kind} {ref!r}: {module} has no function or class {name!r}.")
    return cast(Callable[..., Any], found)


def search_working_folder() -> None:
    """Lets a user's own modules be imported. It comes last on the path, so that they shadow nothing."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def make(kind: Kind, ref: str, *arguments: Any, **offered: Any) -> Any:
    """Calls the factory with `arguments`, and with those of `offered` that it names."""
    return call(find(kind, ref), f"{kind} {ref!r}", arguments, None, offered)


def call(
    factory: Callable[..., Any],
    what: str,
    arguments: Sequence[Any],
    options: Mapping[str, Any] | None,
    offered: Mapping[str, Any],
) -> Any:
    """`options` are the user's, so each must be one of its parameters, and of the plain type that it is given."""
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot call the {what} ({error}).") from error
    own = {name: one for name, one in list(signature.parameters.items())[len(arguments) :] if name not in offered}
    given = dict(options or {})
    if taken := sorted(given.keys() & offered.keys()):
        raise InputError(f"{taken[0]} is not an option of the {what}. Give it as --{taken[0]}.")
    if not any(one.kind is one.VAR_KEYWORD for one in own.values()):
        tables.check_keys(given, list(own), of=f" for the {what}")
    for name in given.keys() & own.keys():
        given[name] = tables.checked(given[name], own[name].annotation, name)
    given |= {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(*arguments, **given)
    except TypeError as error:
        raise InputError(f"Cannot call the {what} ({error}). Give its arguments defaults.") from error
    return factory(*arguments, **given)
