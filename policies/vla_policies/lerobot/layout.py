"""What a checkpoint expects of a robot. What it does not say is left open, for the robot to fill."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.saved import ACTION, MASKING_TYPES, MAX_SIZE, PADDING_TYPES, SCENE, STATE, Saved
from vla_policies.lerobot.statistics import Statistics, trained_state_width
from vla_runtime.common.checkpoints import read_json
from vla_runtime.common.compatibility import MAX_RATE_HZ, names_of_scene
from vla_runtime.common.datasets import camera_name, local_places, value_names
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError

BLIND_TO_SCENE = (*PADDING_TYPES, "vqbet", "multi_task_dit", "vla0")  # even where their config lists it
# These list a camera for each slot that they fill by themselves. A frame in such a slot would change their actions.
SLOTTED_TYPES = (*MASKING_TYPES, "evo1", "g05")
EMPTY_SLOT = re.compile(r"empty_(camera_)?\d+")
HORIZON_TYPES = ("diffusion", "multi_task_dit")  # they predict from their oldest observation's tick on


@dataclass(frozen=True, kw_only=True)
class Wiring:
    """Where the parts of an observation go, by the keys that the network reads."""

    cameras: Mapping[str, str]  # key -> the robot's name for it
    vectors: Mapping[str, slice]  # key -> its part of the robot's state
    ages_ticks: tuple[int, ...]  # of the observations that it reads, oldest first; the last is 0


def read_wiring(saved: Saved, statistics: Statistics, options: Reading) -> Wiring:
    vectors, width = {}, trained_state_width(saved, statistics)
    if width:
        vectors[STATE] = slice(0, width)
    if SCENE in saved.features and saved.type not in BLIND_TO_SCENE:
        vectors[SCENE] = slice(width, width + saved.features[SCENE].shape[0])
    frames, stride = saved.count("n_obs_steps"), 1
    if saved.type == "pi05" and (
        saved.config.get("use_visual_memory") or saved.config.get("use_proprioceptive_memory")
    ):
        frames, stride = saved.count("memory_frames"), saved.count("memory_stride")
    elif saved.type in PADDING_TYPES:
        frames = 1  # whatever n_obs_steps says
    if (frames - 1) * stride > MAX_SIZE:
        raise InputError(f"{saved.folder} reads {(frames - 1) * stride} earlier ticks, and {MAX_SIZE} is the limit.")
    ages = tuple(range((frames - 1) * stride, -1, -stride))
    return Wiring(cameras=_cameras(saved, statistics, options), vectors=vectors, ages_ticks=ages)


def read_spec(saved: Saved, wiring: Wiring, options: Reading) -> PolicySpec:
    width, dataset = saved.features[ACTION].shape[0], _dataset(saved, options)
    action_names = value_names(saved.config.get("action_feature_names"), width) or _named_by(
        dataset, saved, ACTION, width
    )
    width = min(width, saved.count("postprocess_action_dim", default=width))  # EVO1 and WALL-OSS cut their padding off.
    state_width = wiring.vectors.get(STATE, slice(0, 0)).stop
    state_names = _named_by(dataset, saved, STATE, state_width)
    if not options.check_names:
        action_names = state_names = ()
    scene = wiring.vectors.get(SCENE, slice(0, 0))
    resizes = saved.type in PADDING_TYPES and saved.config.get("resize_imgs_with_padding", True)
    sizes = {name: saved.features[key].shape for key, name in wiring.cameras.items()}
    chunk_steps, replan_steps = _steps(saved, wiring)
    if options.replan_steps is not None and not 0 < options.replan_steps <= chunk_steps:
        raise InputError(f"replan_steps must be from 1 to the chunk's {chunk_steps}, not {options.replan_steps}.")
    if options.rate_hz is not None and not 0 <= options.rate_hz <= MAX_RATE_HZ:
        raise InputError(f"rate_hz must be from 1 to {MAX_RATE_HZ}, or 0 for the robot's, not {options.rate_hz}.")
    return PolicySpec(
        rate_hz=_rate(dataset.get("fps", saved.config.get("fps"))) if options.rate_hz is None else options.rate_hz,
        action_names=action_names[:width] or ("",) * width,
        state_names=(state_names or ("",) * state_width) + names_of_scene(scene.stop - scene.start),
        cameras={name: (0, 0) if resizes else (shape[1], shape[2]) for name, shape in sizes.items()},
        chunk_steps=chunk_steps,
        replan_steps=options.replan_steps or replan_steps,
        history_ticks=wiring.ages_ticks[0],
    )


def _steps(saved: Saved, wiring: Wiring) -> tuple[int, int]:
    """Of a chunk: all that the network predicts from the present tick on, and those that LeRobot plays."""
    ensembles = saved.type == "vla0" and saved.config.get("n_action_steps") == 0  # it then asks at every step
    played = 1 if ensembles else saved.count("n_action_steps", "action_chunk_size", "chunk_size")
    if saved.type == "tdmpc" and (repeats := saved.count("n_action_repeats")) > 1:
        played = repeats
    predicted = played
    if saved.type in ("act", "vla0", *PADDING_TYPES):
        predicted = saved.count("chunk_size", default=played)
    elif saved.type in HORIZON_TYPES:
        predicted = saved.count("horizon") - wiring.ages_ticks[0]
    if played > predicted:
        raise InputError(f"{saved.folder} predicts {predicted} steps, so n_action_steps cannot be {played}. Lower it.")
    return predicted, played


def _cameras(saved: Saved, statistics: Statistics, options: Reading) -> dict[str, str]:
    names = {
        key: camera_name(saved.source_key(key)) for key, feature in saved.features.items() if feature.kind == "VISUAL"
    }
    if saved.type in SLOTTED_TYPES:
        names = {key: name for key, name in names.items() if not EMPTY_SLOT.fullmatch(name)}
    if options.cameras is not None:
        wanted = {name.strip() for name in options.cameras.split(",")}
        if not wanted <= set(names.values()) or (saved.type not in MASKING_TYPES and len(wanted) < len(names)):
            some = "some" if saved.type in MASKING_TYPES else "all"
            raise InputError(f"cameras must name {some} of {', '.join(names.values())}; not {options.cameras!r}.")
        names = {key: name for key, name in names.items() if name in wanted}
    elif saved.type in MASKING_TYPES:
        # A fine-tune's config keeps its base model's cameras. Only those in its own data have statistics.
        trained = {key for key in statistics if key.startswith("observation.image")}
        kept = {key: name for key, name in names.items() if trained & {key, saved.source_key(key)}}
        if kept and len(kept) == len(trained):  # or else one of the rest may have been trained under another name
            names = kept
    for key in names:
        if len(shape := saved.features[key].shape) != 3 or shape[0] != 3:
            raise InputError(f"{saved.folder} reads {key} of shape {list(shape)}. Only RGB cameras are supported.")
    if len(set(names.values())) < len(names):
        raise InputError(
            f"Two cameras of {saved.folder} have one name: {', '.join(names)}. Rename one in its rename map."
        )
    return names


def _dataset(saved: Saved, options: Reading) -> dict[str, Any]:
    """The training data's meta/info.json, if it is on this machine."""
    if options.dataset is not None:
        if not _fits(info := read_json(Path(os.path.expanduser(options.dataset), "meta/info.json")), saved):
            width = saved.features[ACTION].shape[0]
            raise InputError(
                f"dataset must be a LeRobotDataset with actions of {width} values; {options.dataset} is not."
            )
        return info
    try:
        trained_on = read_json(saved.folder / "train_config.json")["dataset"]
        infos = [read_json(root / "meta/info.json") for root in local_places(trained_on)]
    except (InputError, KeyError, TypeError, AttributeError, OSError):  # it is only a hint
        return {}
    return next((info for info in infos if _fits(info, saved)), {})


def _fits(dataset: dict[str, Any], saved: Saved) -> bool:
    return _described(dataset, saved, ACTION).get("shape") == list(saved.features[ACTION].shape)


def _described(dataset: dict[str, Any], saved: Saved, key: str) -> dict[str, Any]:
    features = dataset.get("features")
    feature = features.get(saved.source_key(key)) if isinstance(features, dict) else None
    return feature if isinstance(feature, dict) else {}


def _named_by(dataset: dict[str, Any], saved: Saved, key: str, width: int) -> tuple[str, ...]:
    return value_names(_described(dataset, saved, key).get("names"), width)


def _rate(fps: Any) -> int:
    return round(fps) if isinstance(fps, int | float) and 1 <= fps <= MAX_RATE_HZ else 0
