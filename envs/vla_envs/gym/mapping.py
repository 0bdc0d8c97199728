"""Which of an environment's observations is which of a policy's features.

A camera takes the picture of its name. A lone camera takes the only picture, or else `render`, which is what the
environment draws. `state` takes the keys named like its values, or a usual key such as `agent_pos`, or the only key of
its width. A --map may also name `info.KEY`, and nested keys are joined by dots.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vla_envs.gym.observations import INFO, RENDER, WHOLE, Selection, Table, is_numbers, is_picture, listing
from vla_runtime.common.compatibility import ENVIRONMENT_STATE
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError

STATE, SCENE = "state", ENVIRONMENT_STATE.removesuffix(".")
USUAL_NAMES = {STATE: ("agent_pos", "state", "proprio"), SCENE: (SCENE,)}


@dataclass(frozen=True)
class Sources:
    cameras: Mapping[str, Selection]
    state: Selection
    scene: Selection


def vectors_read(policy: PolicySpec) -> dict[str, tuple[str, ...]]:
    """The names of the values in each of the two vectors that a policy may read."""
    scene = tuple(name for name in policy.state_names if name.startswith(ENVIRONMENT_STATE))
    return {STATE: policy.state_names[: len(policy.state_names) - len(scene)], SCENE: scene}


def short_name(key: str) -> str:
    """Without what LeRobot's keys and the environments' wrap around a name."""
    name = key.removeprefix("observation.").removeprefix("images.").removeprefix("pixels.")
    return "image" if name in ("pixels", WHOLE, RENDER) else name


def match(policy: PolicySpec | None, table: Table, mapping: Mapping[str, str]) -> Sources:
    """With no policy, the features are those that the mapping names, and otherwise all that there is."""
    given = {_feature(name, policy): Selection.parse(text, table) for name, text in mapping.items()}
    for feature, selection in given.items():
        _check_sort(feature, selection, table)
    observed = [key for key in table if not key.startswith(INFO)]
    pictures = [key for key in observed if is_picture(table[key])]
    if not pictures and not any(getattr(table[key], "ndim", 0) == 3 for key in observed):  # such as a camera of floats
        pictures = [key for key in observed if key == RENDER]
    widths = {key: int(np.size(table[key])) for key in observed if is_numbers(table[key])}
    if policy is None:
        found = _everything(pictures, [key for key in widths if np.ndim(table[key]) <= 1], given)
    else:
        found = _wanted(policy, table, pictures, widths, given)
    state, scene = found.pop(STATE, Selection()), found.pop(SCENE, Selection())
    return Sources(found, state, scene)


def _feature(name: str, policy: PolicySpec | None) -> str:
    if policy is None:
        return short_name(name)
    features = [*policy.cameras, *(feature for feature, names in vectors_read(policy).items() if names)]
    for spelling in (name, short_name(name)):
        if spelling in features:
            return spelling
    raise InputError(f"--map names {name!r}, which the policy does not read. It reads: {_reads(policy)}.")


def _check_sort(feature: str, selection: Selection, table: Table) -> None:
    keys = selection.keys
    if feature in USUAL_NAMES:
        if wrong := [key for key in keys if not is_numbers(table[key])]:
            raise InputError(f"{feature} needs numbers, and {wrong[0]!r} is not. There are: {listing(table)}.")
    elif len(keys) != 1 or not (keys[0] == RENDER or is_picture(table[keys[0]])):
        raise InputError(f"The camera {feature!r} needs one uint8 picture. The environment gives: {listing(table)}.")


def _everything(pictures: list[str], vectors: list[str], given: dict[str, Selection]) -> dict[str, Selection]:
    found = {} if given.keys() - USUAL_NAMES.keys() else {short_name(key): Selection.of(key) for key in pictures}
    scene = [key for key in vectors if short_name(key) == SCENE]
    state = [key for key in vectors if short_name(key) in USUAL_NAMES[STATE]][:1]
    state = state or [key for key in vectors if key not in scene]
    return found | {STATE: Selection.of(*state), SCENE: Selection.of(*scene)} | given


def _wanted(
    policy: PolicySpec, table: Table, pictures: list[str], widths: dict[str, int], given: dict[str, Selection]
) -> dict[str, Selection]:
    vectors = {feature: names for feature, names in vectors_read(policy).items() if names}
    for feature, names in vectors.items():
        if feature in given and (width := len(given[feature].numbers(table))) != len(names):
            raise InputError(f"The policy's {feature} has {len(names)} numbers, and --map gives it {width}.")
    found = dict(given)
    for name in policy.cameras:
        named = [key for key in pictures if name in (key, short_name(key))]
        named = named or [key for key in pictures if name in key.split(".")]
        if len(keys := named or (pictures if len(policy.cameras) == 1 else [])) == 1:
            found.setdefault(name, Selection.of(*keys))
    for feature, names in vectors.items():
        usual = [key for key in widths if short_name(key) in USUAL_NAMES[feature] and widths[key] == len(names)]
        if all(widths.get(name) == 1 for name in names):
            found.setdefault(feature, Selection.of(*names))
        elif len(usual) == 1:
            found.setdefault(feature, Selection.of(*usual))
    left = {feature: len(names) for feature, names in vectors.items() if feature not in found}
    for feature, width in left.items():  # a width decides only where each side has it once
        keys = [key for key in _unused(list(widths), found) if widths[key] == width]
        if len(keys) == 1 == list(left.values()).count(width):
            found[feature] = Selection.of(*keys)
    if missing := [feature for feature in (*policy.cameras, *vectors) if feature not in found]:
        spare = _unused(list(dict.fromkeys([*pictures, *table.keys() & {RENDER}])), found)
        examples = _examples(missing, vectors, spare, {key: widths[key] for key in _unused(list(widths), found)})
        raise InputError(
            f"Cannot tell what to give the policy as {' and '.join(missing)}. It reads: {_reads(policy)}. "
            f"The environment gives: {listing(table)}.\nIf it is among those, say which, as in: {examples}"
        )
    return {feature: found[feature] for feature in (*policy.cameras, *vectors)}


def _unused(keys: list[str], found: dict[str, Selection]) -> list[str]:
    return [key for key in keys if not any(key in selection.keys for selection in found.values())]


def _examples(
    missing: list[str], vectors: dict[str, tuple[str, ...]], pictures: list[str], widths: dict[str, int]
) -> str:
    spare, examples = iter(pictures), []
    for feature in missing:
        if feature in vectors:
            width = len(vectors[feature])
            fitting = [key for key in widths if widths[key] == width]
            fitting += ["+".join(widths)] if sum(widths.values()) == width else []
            fitting += [f"{key}[:{width}]" for key in widths if widths[key] > width]
            source = next(iter(fitting), "KEY+KEY")
            widths = {key: value for key, value in widths.items() if key != source}
        else:
            source = next(spare, "KEY")
        examples.append(f"--map {shlex.quote(f'{feature}={source}')}")
    return " ".join(examples)


def _reads(policy: PolicySpec) -> str:
    cameras = [f"{name} (picture{f' {h}x{w}' if h else ''})" for name, (h, w) in policy.cameras.items()]
    vectors = [f"{feature} ({len(names)} numbers)" for feature, names in vectors_read(policy).items() if names]
    return ", ".join(cameras + vectors) or "nothing"
