"""Finds the environment that an id names."""

from collections.abc import Callable, Mapping
from typing import Any

from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.errors import InputError


def prepare(
    env: Any, options: Mapping[str, Any], mapping: Mapping[str, str]
) -> Callable[[PolicySpec | None], Simulator]:
    raise InputError(f"Unknown env {env!r}. Choose conveyor, or module:factory.")
