"""Finds and reads a norm_stats.json."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.openpi.setups import Setup
from vla_policies.reading import reading
from vla_runtime.common import tables
from vla_runtime.common.checkpoints import OPENPI_STATISTICS, openpi_statistics, read_json
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

EPSILON = 1e-6  # openpi adds this to each spread.
PARTS = ("mean", "std", "q01", "q99")


@dataclass(frozen=True)
class Scale:
    """It maps `origin` to `bottom`, and `origin + unit` to one more."""

    origin: Floats
    unit: Floats
    bottom: float

    def normalised(self, values: Floats) -> Floats:
        return (values - self.origin) / self.unit + self.bottom

    def restored(self, values: Floats) -> Floats:
        return (values - self.bottom) * self.unit + self.origin


@dataclass(frozen=True)
class Statistics:
    file: Path
    state: Scale
    actions: Scale


def read_statistics(folder: Path, setup: Setup, may_be_path: bool) -> Statistics:
    """Only the user's own option may name a path outside the checkpoint."""
    file = _find(folder, setup.statistics, may_be_path)
    with reading(file):
        content = read_json(file)
        sets = content["norm_stats"]
        widths = {"state": setup.platform.state_size, "actions": setup.platform.action_size}
        tables.check_keys(content, ["norm_stats"], of=f" in {file}")
        tables.check_keys(sets, widths, of=f" in {file}")
        for key in widths:
            tables.check_keys(sets[key], PARTS, f"{key}.", f" in {file}")
        state, actions = (_scale(key, sets[key], width, setup) for key, width in widths.items())
    return Statistics(file, state, actions)


def _find(folder: Path, name: str, may_be_path: bool) -> Path:
    places = [folder / "assets" / name / OPENPI_STATISTICS]
    if may_be_path:
        given = Path(os.path.expanduser(name))
        places += [given, given / OPENPI_STATISTICS]
    for place in filter(os.path.isfile, places):
        return place
    if others := [file.parent.relative_to(folder / "assets").as_posix() for file in openpi_statistics(folder)]:
        raise InputError(
            f"{folder} has no statistics named {name!r}. It has: {', '.join(others)}. "
            "If the setup is right, choose with --policy-option statistics=NAME."
        )
    raise InputError(
        f"{folder} has no assets/{name}/{OPENPI_STATISTICS}; openpi's converter often leaves it behind. Copy the "
        "original checkpoint's assets folder here, or name the file with --policy-option statistics=PATH."
    )


def _scale(key: str, parts: dict[str, Any], width: int, setup: Setup) -> Scale:
    needed = ("mean", "q01", "q99") if setup.is_pi05 else ("mean", "std")
    vectors = {part: _vector(f"{key}.{part}", parts.get(part)) for part in needed}
    mean = vectors["mean"]
    if any(len(vector) != len(mean) for vector in vectors.values()):
        raise ValueError(f"the lists under {key} differ in length")
    # Some files are padded with zeros to the network's width. Anything else there is another robot's axis.
    if len(mean) < width or (np.abs(mean[width:]) > EPSILON).any():
        found = len(mean) if len(mean) < width else np.flatnonzero(np.abs(mean) > EPSILON)[-1] + 1
        raise ValueError(f"{key} has {found} values, and {setup.platform.name} has {width}. Check the setup")
    origin = vectors["q01" if setup.is_pi05 else "mean"][:width]
    spread = vectors["q99"][:width] - origin if setup.is_pi05 else vectors["std"][:width]
    if (spread < 0).any():
        raise ValueError(f"{key} has a negative spread")
    if setup.is_pi05:
        return Scale(origin, (spread + EPSILON) / 2, -1.0)
    return Scale(origin, spread + EPSILON, 0.0)


def _vector(name: str, values: Any) -> Floats:
    if values is None:
        raise ValueError(f"it has no {name}, which this setup needs. openpi's compute_norm_stats.py writes it")
    if not isinstance(values, list) or not all(type(one) in (int, float) and math.isfinite(one) for one in values):
        raise ValueError(f"{name} must be a list of finite numbers")
    return np.array(values, np.float64)
