"""Mistakes in a checkpoint's small files, put into words. Needs no torch."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.tensors import weight_files
from vla_runtime.common import hub
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError, one_line

MAX_COUNT = 4096  # of a chunk's steps, an action's values or a state's
MAX_BINS = 100_000


@contextmanager
def reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a broken file makes transformers, tokenizers or yaml raise nearly anything
        cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"Cannot use {what}: {cause or type(error).__name__}.") from error


@contextmanager
def noting(problems: list[InputError]) -> Iterator[None]:
    """Adds a mistake to `problems` and goes on. Several checks may meet the same one, which is listed once."""
    try:
        yield
    except InputError as error:
        if str(error) not in map(str, problems):
            problems.append(error)


def count(what: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return value


def bounds(what: str, low: Any, high: Any, width: int | None = None) -> tuple[Floats, Floats]:
    """Statistics from JSON. Without `width`, any width will do that both have."""
    for values in (low, high):
        if not isinstance(values, list) or not all(type(v) in (int, float) and math.isfinite(v) for v in values):
            raise ValueError(f"the statistics {what} must be lists of finite numbers")
    if not len(low) == len(high) == (width := width or count(f"the width of {what}", len(low))):
        raise ValueError(f"the statistics {what} have {len(low)} and {len(high)} values, not {width}")
    if any(bottom > top for bottom, top in zip(low, high, strict=True)):
        raise ValueError(f"the statistics {what} are in the wrong order")
    return np.array(low, np.float64), np.array(high, np.float64)


def weight_problems(folder: Path) -> tuple[InputError, ...]:
    try:
        weight_files(folder)
    except InputError as error:
        return (error,)
    return ()


def small_files(ref: str, option: str) -> Path:
    """The folder of a tokenizer or a configuration. From Hugging Face come neither weights nor code."""
    if os.path.isdir(folder := os.path.expanduser(ref)):  # noqa: PTH112 (Path.is_dir may raise)
        return Path(folder)
    try:
        return hub.download(ref, hub.SMALL_FILES)
    except hub.HubError as error:
        raise InputError(
            f"The {option} {ref} is not a folder, and Hugging Face did not give it ({error}). "
            f"Say where it is with --policy-option {option}=FOLDER_OR_HUB_ID; a gated one needs `hf auth login`."
        ) from error
