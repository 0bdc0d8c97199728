"""Finds and checks a checkpoint's statistics. Where they are missing, LeRobot would silently leave values unscaled."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.lerobot.saved import (
    ACTION,
    KNOWN_TYPES,
    PADDING_TYPES,
    PIPELINES,
    STATE,
    Saved,
    name_of,
    read_features,
)
from vla_policies.tensors import AGAIN, ONE_RUN, inside, read_small, weight_files
from vla_runtime.common.checkpoints import read_json
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

Statistics = dict[str, dict[str, Floats]]  # feature -> "mean", "q01"... -> values

NORMALISERS = ("normalizer_processor", "unnormalizer_processor")
NEEDED = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
SET_MARK = ".buffer."  # as in so100.buffer.action
FROM_DATASET = "Take them from a dataset of your robot, with --policy-option statistics=DATASET_FOLDER."
# Older checkpoints keep them among the weights, as in normalize_inputs.[so100_]buffer_observation_state.mean.
OLD_BUFFER = re.compile(r"(?:normalize_inputs|normalize_targets|unnormalize_outputs)\.(?:(.+?)_)?buffer_(.+)\.(\w+)")


def read_statistics(saved: Saved, chosen_set: str | None) -> dict[str, Statistics]:
    """By the name of the step that uses them. `chosen_set` may also be a dataset's folder, or its stats.json."""
    if chosen_set is not None and (file := _dataset_file(chosen_set)) is not None:
        steps = [name for name in NORMALISERS if not saved.pipelines or name in map(name_of, saved.steps)]
        if reason := _why_no_dataset_serves(saved, steps):
            raise InputError(f"{saved.folder} cannot take a dataset's statistics, since {reason}. {AGAIN}")
        return dict.fromkeys(steps, _of_dataset(file, saved))
    if not saved.pipelines:
        found = dict.fromkeys(NORMALISERS, _among_weights(saved))
    else:
        found = {
            name_of(step): _in_file(inside(saved.folder, step["state_file"])) if "state_file" in step else {}
            for step in saved.steps
            if name_of(step) in NORMALISERS
        }
    sets = sorted({key.partition(SET_MARK)[0] for own in found.values() for key in own if SET_MARK in key})
    if chosen_set is None and sets and not all(ACTION in own for own in found.values()):
        inputs = found.get(NORMALISERS[0], {})
        whole = [name for name in sets if not _scales_state(saved) or inputs.keys() & {STATE, name + SET_MARK + STATE}]
        remedy = f"None has the state's. {FROM_DATASET}"
        if whole:
            remedy = f"Choose your robot's, as in --policy-option statistics={whole[0]}."
        raise InputError(f"{saved.folder} keeps its statistics in sets: {', '.join(sets)}. {remedy}")
    if chosen_set is not None and chosen_set not in sets:
        raise InputError(
            f"{saved.folder} has no statistics {chosen_set!r}, and that is no dataset with a meta/stats.json. "
            f"Its sets: {', '.join(sets) or 'none'}."
        )
    prefix = f"{chosen_set}{SET_MARK}"
    return {
        step: {key: values for key, values in own.items() if SET_MARK not in key}
        | {key.removeprefix(prefix): values for key, values in own.items() if key.startswith(prefix)}
        for step, own in found.items()
    }


def check_statistics(saved: Saved, by_step: Mapping[str, Statistics], widths: Mapping[str, int]) -> None:
    """`widths` has each feature that will pass through the processors; a camera's is its channels."""
    for step, file in zip(NORMALISERS, PIPELINES, strict=True):
        if step not in by_step and saved.type not in KNOWN_TYPES and saved.unusual_steps(file):
            continue  # the type scales its values with a step of its own
        settings = saved.settings(step)
        modes = settings.get("norm_map", saved.config.get("normalization_mapping"))
        if not isinstance(modes, dict):
            raise InputError(f"{saved.folder} does not say how its values are normalised. {AGAIN}")
        declared = read_features(settings.get("features"), saved.folder / file)
        for key in widths if step == NORMALISERS[0] else [ACTION]:
            kind = saved.features[key].kind if key in saved.features else "STATE"
            # A type that we do not know may pad a vector first, and then declares the padded width.
            padded = declared[key].shape[:1] if key in declared and saved.type not in KNOWN_TYPES else ()
            parts = NEEDED.get(str(modes.get(kind)), ())
            if settings and key != ACTION and key not in declared:
                if parts and saved.type in KNOWN_TYPES:
                    raise InputError(f"{saved.folder / file} would leave {key} unscaled. {ONE_RUN}")
                continue
            for part in parts:
                values = by_step.get(step, {}).get(key, {}).get(part)
                if values is None:
                    remedy = AGAIN if _why_no_dataset_serves(saved, list(by_step)) else FROM_DATASET
                    raise InputError(f"{saved.folder} lacks statistics: it has no {part} of {key}. {remedy}")
                _check(saved.folder, f"{part} of {key}", values, (widths[key], *padded), kind)


def trained_state_width(saved: Saved, statistics: Statistics) -> int:
    """A fine-tune's config keeps its base model's state width. Its statistics have its own."""
    declared = saved.features[STATE].shape[0] if STATE in saved.features else 0
    parts = [values for part, values in statistics.get(STATE, {}).items() if part != "count" and values.ndim]
    trained = parts[0].shape[-1] if parts else declared
    # Some other types that pad the state pad its statistics too.
    pads = saved.type in PADDING_TYPES or (declared and saved.config.get("max_state_dim", trained) != trained)
    return trained if pads else declared


def _check(folder: Path, what: str, values: Any, widths: tuple[int, ...], kind: str) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"The statistics in {folder} are unusable: the {what} holds NaN or infinity. {AGAIN}")
    if kind != "VISUAL" and (width := values.shape[-1] if values.ndim else 1) not in widths:
        raise InputError(f"The {what} in {folder} has {width} values, and its config.json says {widths[0]}. {ONE_RUN}")


def _scales_state(saved: Saved) -> bool:
    modes = saved.settings(NORMALISERS[0]).get("norm_map", saved.config.get("normalization_mapping"))
    return STATE in saved.features and isinstance(modes, dict) and str(modes.get("STATE")) in NEEDED


def _dataset_file(name: str) -> Path | None:
    """A bare word is a set's name, even if a folder has that name too. Such a folder is given as ./NAME."""
    path = Path(os.path.expanduser(name))
    files = [path, path / "meta/stats.json"] if "/" in name or path.suffix == ".json" else []
    return next(filter(os.path.isfile, files), None)


def _why_no_dataset_serves(saved: Saved, steps: list[str]) -> str | None:
    modes = saved.config.get("normalization_mapping")
    has_cameras = any(feature.kind == "VISUAL" for feature in saved.features.values())
    if len(steps) < len(NORMALISERS):
        return "it scales its values with steps of its own"
    if saved.settings("relative_actions_processor").get("enabled") or saved.config.get("use_relative_actions"):
        return "its actions are relative, and a dataset's statistics are of absolute ones"
    if has_cameras and isinstance(modes, dict) and modes.get("VISUAL") in NEEDED:
        return "LeRobot usually trains with ImageNet's for the images, and not the dataset's"
    return None


def _of_dataset(file: Path, saved: Saved) -> Statistics:
    """The normaliser comes after the rename map, so it looks them up by the network's keys."""
    renamed = {saved.source_key(key): key for key in saved.features}
    try:
        return {
            renamed.get(key, key): {part: np.array(values, np.float32) for part, values in parts.items()}
            for key, parts in read_json(file).items()
            if key == ACTION or key in renamed or key.startswith("observation.")
        }
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{file} does not hold a dataset's statistics. Name a LeRobotDataset's folder.") from error


def _in_file(file: Path) -> Statistics:
    if not file.exists():
        raise InputError(f"{file.parent} lacks statistics: {file.name} is missing. {AGAIN}")
    statistics: Statistics = {}
    for name, values in read_small(file).items():
        key, _, part = name.rpartition(".")
        statistics.setdefault(key, {})[part] = values
    return statistics


def _among_weights(saved: Saved) -> Statistics:
    """LeRobot's own migration turns each underscore into a dot, and so loses a camera named left_wrist."""
    keys, statistics = {key.replace(".", "_"): key for key in saved.features}, Statistics()
    for file in weight_files(saved.folder):
        for name, values in read_small(file, OLD_BUFFER.fullmatch).items():
            if (match := OLD_BUFFER.fullmatch(name)) and match[2] in keys:
                key = f"{match[1]}{SET_MARK}{keys[match[2]]}" if match[1] else keys[match[2]]
                statistics.setdefault(key, {})[match[3]] = values
    return statistics
