"""Turns `--env` into a simulator: a registered name, `module:factory`, or whatever the Gymnasium adapter takes."""

import importlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from vla_runtime.common import plugins
from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.errors import InputError

ADAPTER = "gymnasium"  # its entry point takes an id or an environment, the options and the mapping
ADAPTER_OPTIONS = "vla"  # the table of options that the adapter reads, and no environment gets

Fit = Callable[[PolicySpec | None], Simulator]


def prepare_simulator(env: str, options: Mapping[str, Any], mapping: Mapping[str, str], task: str | None = None) -> Fit:
    """Does the cheap checks now. The result is called once, with the policy's spec, or with None if there is none."""
    if not plugins.is_named("env", env):
        # torch imports triton when it likes, and triton's LLVM crashes the process if Mesa's OpenGL has loaded its own.
        with suppress(ImportError):
            importlib.import_module("triton")
    prepare: Callable[..., Fit] = plugins.find("env", ADAPTER)
    is_factory = plugins.is_named("env", env) or re.fullmatch(r"\w[\w.]*:\w+", env)
    if env == ADAPTER or not is_factory:
        return prepare(env, options, mapping)
    own = {key: value for key, value in options.items() if key != ADAPTER_OPTIONS}
    made = plugins.call(plugins.find("env", env), f"env {env!r}", (), own, {})
    if hasattr(made, "action_space"):
        return prepare(made, {key: options[key] for key in options.keys() - own.keys()}, mapping)
    if not isinstance(made, Simulator):
        raise InputError(
            f"{env} gave a {type(made).__name__}, which is not a simulator. "
            "It needs spec, reset, observe, send_action, outcome and render, or must be a gymnasium.Env."
        )
    if mapping or ADAPTER_OPTIONS in options:
        raise InputError(f"{env} names its own features. --map and {ADAPTER_OPTIONS}.* are for Gymnasium environments.")
    if task is not None:
        made.reset(0, task)  # a task that it does not know shows before an engine is started
    return lambda policy: made
