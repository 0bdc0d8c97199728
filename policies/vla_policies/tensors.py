"""Checks safetensors files and reads their small tensors, with numpy alone: `vla inspect` runs in the base install."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vla_runtime.common.checkpoints import MissingWeights, read_json
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_SMALL_VALUES = 2**22
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
BLOCK_VALUES = 2**20
BF16_INFINITY = 0x7F80  # Without its sign, any larger pattern is a NaN.
# No policy runs its action expert's head. The statistics among older weights have a check of their own.
UNREAD = re.compile(r"expert\.lm_head\.|normalize_(inputs|targets|outputs)\.")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
AGAIN = "Copy or download the checkpoint again."
ONE_RUN = "Its files must all come from one training run."


def weight_files(folder: Path) -> list[Path]:
    """The weights' file, or their shards; each is there and whole."""
    if (folder / WEIGHTS).exists():
        files = [folder / WEIGHTS]
    elif isinstance(shards := read_json(folder / INDEX).get("weight_map"), dict) and shards:
        files = [inside(folder, name) for name in sorted(set(map(str, shards.values())))]
        if missing := [file.name for file in files if not os.path.exists(file)]:  # noqa: PTH110 (Path.exists may raise)
            raise MissingWeights(f"{folder} lacks some of its weights: {missing[0]} is missing. {AGAIN}")
    elif (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds a PEFT adapter alone. Merge it into its base (merge_and_unload) and save that."
        )
    elif pickles := sorted(path.name for path in folder.iterdir() if path.suffix in PICKLES):
        raise InputError(
            f"{folder} has no {WEIGHTS}, and {pickles[0]} is a pickle, which is never opened. "
            "Load it where you trust it, and save the policy with save_pretrained."
        )
    else:
        raise MissingWeights(f"{folder} has no weights: {WEIGHTS} is missing. {AGAIN}")
    for file in files:
        _header(file)
    return files


def inside(folder: Path, name: Any) -> Path:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{folder} names the file {name!r}, which lies outside it. {AGAIN}")
    return folder / name


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    return {name: tuple(entry["shape"]) for file in weight_files(folder) for name, entry in _header(file)[0].items()}


def read_small(file: Path, wanted: Callable[[str], Any] = bool) -> dict[str, Floats]:
    """Its floating-point tensors with a wanted name."""
    (entries, start), tensors = _header(file), {}
    for name, entry in entries.items():
        if wanted(name) and entry["dtype"] in FLOATS and (count := math.prod(entry["shape"])) <= MAX_SMALL_VALUES:
            values = np.fromfile(file, FLOATS[entry["dtype"]], count, offset=start + entry["data_offsets"][0])
            if entry["dtype"] == "BF16":  # the upper half of a float32
                values = (values.astype("<u4") << 16).view("<f4")
            tensors[name] = values.astype(np.float32).reshape(entry["shape"])
    return tensors


def check_values(folder: Path) -> None:
    """Refuses weights that hold NaN. It reads all of them, a few megabytes at a time."""
    for file in weight_files(folder):
        entries, start = _header(file)
        for name, entry in entries.items():
            if entry["dtype"] in FLOATS and not UNREAD.search(name) and _holds_nan(file, entry, start):
                raise InputError(
                    f"The weights in {folder} are unusable: {name} holds NaN. "
                    "If its training diverged, take an earlier checkpoint. If not, copy or download it again."
                )


def _holds_nan(file: Path, entry: dict[str, Any], start: int) -> bool:
    count = math.prod(entry["shape"])
    with file.open("rb") as opened:
        opened.seek(start + entry["data_offsets"][0])
        for done in range(0, count, BLOCK_VALUES):
            values = np.fromfile(opened, FLOATS[entry["dtype"]], min(BLOCK_VALUES, count - done))
            is_nan = (values & 0x7FFF) > BF16_INFINITY if entry["dtype"] == "BF16" else np.isnan(values)
            if is_nan.any():
                return True
    return False


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """The entries by name, and where their data starts."""
    try:
        with file.open("rb") as opened:
            if (first := opened.read(8)) == b"version ":
                raise InputError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
            if (length := int.from_bytes(first, "little")) > MAX_HEADER_BYTES:
                raise ValueError
            entries = json.loads(opened.read(length))
        entries.pop("__metadata__", None)
        for entry in entries.values():
            (begin, end), shape, dtype = entry["data_offsets"], entry["shape"], FLOATS.get(entry["dtype"])
            if any(type(number) is not int or number < 0 for number in (begin, end, *shape)):
                raise ValueError
            if dtype is not None and end - begin != math.prod(shape) * np.dtype(dtype).itemsize:
                raise ValueError
        whole = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        size = file.stat().st_size
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {AGAIN}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is truncated, or is no safetensors file. {AGAIN}") from error
    if size != whole:
        raise InputError(f"{file} is {'truncated' if size < whole else 'damaged'}: {size} bytes, not {whole}. {AGAIN}")
    return entries, 8 + length
