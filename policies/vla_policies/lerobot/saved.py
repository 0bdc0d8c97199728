"""A checkpoint's config.json and its two processor files, as plain data whose shape has been checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from vla_policies.tensors import AGAIN
from vla_runtime.common.checkpoints import read_json
from vla_runtime.errors import InputError

STATE, SCENE, ACTION = "observation.state", "observation.environment_state", "action"
TOKENS = "observation.language.tokens"
TOKEN_MASK = "observation.language.attention_mask"
TOKENIZER = "tokenizer_processor"
PIPELINES = ("policy_preprocessor.json", "policy_postprocessor.json")
FLOW_TYPES = ("smolvla", "pi0", "pi05")
PADDING_TYPES = (*FLOW_TYPES, "pi0_fast")  # they pad the state, resize frames, and mask a camera that is missing
MASKING_TYPES = (*PADDING_TYPES, "fineart_vla", "xvla")  # They can do without any of their cameras.
KNOWN_TYPES = ("act", "diffusion", *PADDING_TYPES)  # we know just how they use their processors
USUAL_STEPS = (
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "normalizer_processor",
    "unnormalizer_processor",
    "relative_actions_processor",
    "absolute_actions_processor",
    TOKENIZER,
    "smolvla_new_line_processor",
    "pi0_new_line_processor",
    "pi05_prepare_state_tokenizer_processor_step",
)
RENAMED_STEPS = {"delta_actions_processor": "relative_actions_processor"}  # LeRobot 0.5.1 saved this name.
# LeRobot does not check a step's settings. It would ignore these, fail on the first chunk, or take "false" for true.
STEP_SETTINGS: dict[str, tuple[tuple[type, ...], str]] = {
    "rename_map": ((dict, type(None)), "a table"),
    "eps": ((int, float), "a number"),
    "enabled": ((bool,), "true or false"),
}
MAX_SIZE = 4096  # of a chunk, a history, a vector or a frame's side

Step = dict[str, Any]


@dataclass(frozen=True)
class Feature:
    kind: str  # STATE, VISUAL, ENV or ACTION
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Saved:
    folder: Path
    config: Mapping[str, Any]
    features: Mapping[str, Feature]  # the inputs and the action, by the keys that the network reads
    pipelines: Mapping[str, list[Step]]  # by file; none in a checkpoint from before LeRobot had processors

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_config(folder)
        path = folder / "config.json"
        if not isinstance(config.get("type"), str):
            raise InputError(f'{path} does not say what policy it is. Add its LeRobot type, as in "type": "act".')
        features = read_features(config.get("input_features"), path) | read_features(
            config.get("output_features"), path
        )
        if ACTION not in features or len(features[ACTION].shape) != 1:
            raise InputError(f"{path} names no action among its output_features. Name a trained policy's checkpoint.")
        present = [name for name in PIPELINES if (folder / name).exists()]
        if len(present) == 1:
            raise InputError(f"{folder} lacks {next(name for name in PIPELINES if name not in present)}. {AGAIN}")
        return cls(folder, config, features, {name: _read_steps(folder / name) for name in present})

    @property
    def type(self) -> str:
        return str(self.config.get("type"))

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.pipelines.values() for step in steps]

    def unusual_steps(self, *files: str) -> list[str]:
        """Steps of which we know nothing: they may keep state, or scale values."""
        names = [name_of(step) for file in files or self.pipelines for step in self.pipelines[file]]
        return [name for name in names if name not in USUAL_STEPS]

    def settings(self, step_name: str) -> dict[str, Any]:
        """Of the first such step; empty if there is none."""
        return next((step["config"] for step in self.steps if name_of(step) == step_name), {})

    def count(self, *keys: str, default: int = 1) -> int:
        """The first of these settings that the config has."""
        for key in keys:
            if (value := self.config.get(key)) is not None:
                if type(value) is not int or not 0 < value <= MAX_SIZE:
                    raise InputError(
                        f"{key} in {self.folder / 'config.json'} must be from 1 to {MAX_SIZE}, not {value!r}."
                    )
                return value
        return default

    def source_key(self, key: str) -> str:
        """What the training data called it, before the saved rename map."""
        renames = self.settings("rename_observations_processor").get("rename_map")
        return next((old for old, new in renames.items() if new == key), key) if isinstance(renames, dict) else key


def read_config(folder: Path) -> dict[str, Any]:
    """Some releases of LeRobot left the type out of config.json, and the training run's settings still have it."""
    config = read_json(folder / "config.json")
    if "type" not in config and "output_features" in config:
        trained = read_json(folder / "train_config.json").get("policy")
        if isinstance(trained, dict) and "type" in trained:
            config["type"] = trained["type"]
    return config


def name_of(step: Step) -> str:
    return str(step.get("registry_name", step.get("class")))


def read_features(table: Any, path: Path) -> dict[str, Feature]:
    try:
        features = {key: Feature(str(own["type"]), tuple(own["shape"])) for key, own in (table or {}).items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"Each feature in {path} needs a type and a shape. {AGAIN}") from error
    for key, feature in features.items():
        if not feature.shape or any(type(side) is not int or not 0 < side <= MAX_SIZE for side in feature.shape):
            raise InputError(f"{key} in {path} must have sides of 1 to {MAX_SIZE}, not {list(feature.shape)}.")
    return {key: _channels_first(feature) for key, feature in features.items()}


def _channels_first(feature: Feature) -> Feature:
    """A dataset that names its axes otherwise leaves (height, width, 3) in the config. The network gets no other."""
    shape = feature.shape
    if feature.kind == "VISUAL" and len(shape) == 3 and shape[0] != 3 == shape[2]:
        return Feature(feature.kind, (3, *shape[:2]))
    return feature


def _read_steps(path: Path) -> list[Step]:
    steps = read_json(path).get("steps")
    if not isinstance(steps, list) or not all(
        isinstance(step, dict)
        and step.keys() & {"registry_name", "class"}
        and all(isinstance(step.setdefault(part, {}), dict) for part in ("config", "artifacts"))
        for step in steps
    ):
        raise InputError(f"{path} holds no list of processor steps. {AGAIN}")
    for step in steps:
        if name_of(step) in RENAMED_STEPS:
            step["registry_name"] = RENAMED_STEPS[name_of(step)]
        if name_of(step) in USUAL_STEPS:
            _check_settings(step["config"], path)
    return steps


def _check_settings(settings: dict[str, Any], path: Path) -> None:
    for key, (kinds, wanted) in STEP_SETTINGS.items():
        if key in settings and type(settings[key]) not in kinds:
            raise InputError(f"{key} in {path} must be {wanted}, not {settings[key]!r}.")
