"""An action space as axes, each of which knows how to hold: the world moves on while the policy thinks."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from vla_envs.gym.traits import Settings, Traits
from vla_runtime.contracts import Axis, PolicySpec
from vla_runtime.control.safety import KINDS, STAYING
from vla_runtime.errors import InputError, one_line


def flat_box(space: spaces.Space[Any]) -> spaces.Box:
    if not _is_continuous(space):
        raise InputError(
            f"The environment's actions are {one_line(space)}, and a policy's are real numbers. "
            "Choose an environment with a Box of floats, or wrap this one in a module:factory."
        )
    return cast(spaces.Box, spaces.flatten_space(space))


def _is_continuous(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_continuous, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def declared_axes(space: spaces.Space[Any], traits: Traits, policy: PolicySpec | None) -> tuple[Axis, ...]:
    """Named as the policy names them. An axis that only the space describes has no kind yet."""
    box = flat_box(space)
    axes = traits.axes or tuple(
        Axis(f"action.{index}", float(low), float(high), None)
        for index, (low, high) in enumerate(zip(box.low, box.high, strict=True))
    )
    if policy is None:
        return axes
    if len(policy.action_names) != len(axes):
        raise InputError(
            f"The policy's actions have {len(policy.action_names)} numbers, and this environment's have {len(axes)}. "
            "Choose the environment that it was trained for."
        )
    names = adopted(tuple(axis.name for axis in axes), policy.action_names, "actions")
    return tuple(replace(axis, name=name) for axis, name in zip(axes, names, strict=True))


def adopted(own: tuple[str, ...], wanted: tuple[str, ...], what: str) -> tuple[str, ...]:
    """Names are a dataset's choice, so the policy's win. The same names in another order are a real mismatch."""
    if own != wanted and sorted(own) == sorted(wanted):
        raise InputError(f"The policy orders its {what} {list(wanted)}, and the environment {list(own)}.")
    return tuple(theirs or ours for ours, theirs in zip(own, wanted, strict=True))


def with_kinds(axes: tuple[Axis, ...], settings: Settings, measured: Mapping[int, int], named: bool) -> list[Axis]:
    """`measured` has the indexes of the axes whose position is known; `named`: the state bears the axes' names."""
    if settings.hold is not None:
        kinds: list[Any] = [kind.strip() for kind in settings.hold.split(",")]
        if not set(kinds) <= set(KINDS) or len(kinds) not in (1, len(axes)):
            raise InputError(
                f"vla.hold must be one of {', '.join(KINDS)}, or {len(axes)} of them with commas between, "
                f"not {settings.hold!r}."
            )
        kinds *= len(axes) // len(kinds)
    else:
        told = named or settings.positions is not None
        if settings.positions is None and named and any(a.kind is None and a.low == -a.high for a in axes):
            raise InputError(
                "The axes are named like the state, as targets are, but their range lies evenly around zero, as that "
                "of deltas does. Say how they hold: --env-option vla.hold=position, or vla.hold=delta."
            )
        kinds = [axis.kind or _guess(axis, index in measured, told) for index, axis in enumerate(axes)]
        if any(axis.kind is None for axis in axes):
            logging.getLogger(__name__).warning(
                "While no action is ready, %s. If that is wrong for this environment, set --env-option vla.hold=%s.",
                _holding(kinds),
                "|".join(KINDS),
            )
    result = []
    for index, (axis, kind) in enumerate(zip(axes, kinds, strict=True)):
        if kind == "position" and index not in measured:
            raise InputError(
                f"The axis {axis.name!r} holds its position, and nothing says where it starts. "
                "Name the observation that measures the axes: --env-option vla.positions=KEY."
            )
        if kind == "gripper" and axis.start is None and index not in measured:
            axis = replace(axis, start=float(np.clip(0, axis.low, axis.high)))
        axis = axis if settings.clip else replace(axis, low=-math.inf, high=math.inf)
        result.append(replace(axis, kind=kind))
    return result


def _guess(axis: Axis, measured: bool, told: bool) -> str:
    """Zero is at rest for torques, speeds and deltas, whose ranges lie evenly around it. A target's seldom does."""
    if measured and (told or axis.low != -axis.high):
        return "position"
    return "velocity" if axis.low <= 0 <= axis.high else "gripper"


def _holding(kinds: list[str]) -> str:
    staying = [str(index) for index, kind in enumerate(kinds) if kind in STAYING]
    if len(staying) in (0, len(kinds)):
        return "the last action is repeated" if staying else "the action is zero"
    return f"the axes {', '.join(staying)} keep their last value and the others are zero"
