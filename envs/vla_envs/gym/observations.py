"""An observation as a flat table of keys, and the selections from it that a mapping writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vla_runtime.contracts import Floats, Image
from vla_runtime.errors import InputError

Table: TypeAlias = Mapping[str, Any]
WHOLE = "observation"  # the key of an observation that is one array
RENDER = "render"  # the key of the picture that `env.render()` draws
INFO = "info."


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Nested keys are joined by dots."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {key or WHOLE: value}
    tables = [flatten(item, f"{key}.{name}" if key else str(name)) for name, item in value.items()]
    return {name: leaf for table in tables for name, leaf in table.items()}


def is_picture(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.uint8 and value.ndim == 3 and _channel_axis(value) is not None


def is_numbers(value: Any) -> bool:
    try:
        return not is_picture(value) and np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # a ragged list
        return False


def as_rgb(picture: NDArray[Any]) -> Image:
    """From grey, RGB or RGBA, channels first or last. A copy: the environment may draw into its buffer again."""
    picture = np.moveaxis(picture, _channel_axis(picture) or 0, 2)
    return np.array(np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3)), order="C")


def _channel_axis(picture: NDArray[Any]) -> int | None:
    return next((axis for axis in (2, 0) if picture.shape[axis] in (1, 3, 4)), None)


@dataclass(frozen=True)
class Selection:
    """Keys joined by "+", each with Python's slices if need be: `qpos[:7]+gripper`, `front[::-1]`."""

    parts: tuple[tuple[str, tuple[slice, ...]], ...] = ()

    @classmethod
    def of(cls, *keys: str) -> Self:
        return cls(tuple((key, ()) for key in keys))

    @classmethod
    def parse(cls, text: str, table: Table) -> Self:
        if text in table:
            return cls.of(text)
        parts = []
        for part in text.split("+"):
            key, bracket, inside = part.strip().partition("[")
            if key not in table:
                raise InputError(f"The environment gives no {key!r}. It gives: {listing(table, info=True)}.")
            try:
                slices = tuple(map(_slice, inside.removesuffix("]").split(","))) if bracket else ()
                np.empty((1,) * (3 if key == RENDER else max(np.ndim(table[key]), 1)))[slices]
            except (ValueError, IndexError) as error:
                raise InputError(f"Cannot read {part!r}. Write it as {key}[START:STOP] or {key}[INDEX].") from error
            parts.append((key, slices))
        return cls(tuple(parts))

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key for key, _ in self.parts)

    def numbers(self, table: Table) -> Floats:
        pieces = [np.atleast_1d(_value(table, key))[slices].ravel() for key, slices in self.parts]
        return np.concatenate([np.empty(0), *pieces]).astype(np.float32)

    def picture(self, table: Table) -> Image:
        ((key, slices),) = self.parts
        return np.ascontiguousarray(as_rgb(_value(table, key))[slices])

    def names(self, table: Table, known: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
        """One for each of `numbers`. `known` has the names of some keys' values."""
        names: list[str] = []
        for key, slices in self.parts:
            values = np.atleast_1d(table[key])
            every = known.get(key, ())
            if len(every) != values.size:
                every = tuple(f"{key}.{index}" for index in range(values.size)) if values.size != 1 else (key,)
            names += np.reshape(every, values.shape)[slices].ravel().tolist()
        return tuple(names)


def _value(table: Table, key: str) -> Any:
    if key not in table:
        raise InputError(f"The environment gave {key!r} at first, and now does not. Map a key that every step has.")
    return table[key]


def _slice(text: str) -> slice:
    if not re.fullmatch(r"-?\d+|(-?\d+)?:(-?\d+)?(:(-?\d+)?)?", text := text.replace(" ", "")):
        raise ValueError(text)
    if ":" not in text:
        return slice(int(text), int(text) + 1 or None)
    return slice(*(int(bound) if bound else None for bound in text.split(":")))


def listing(table: Table, info: bool = False) -> str:
    described = []
    for key, value in table.items():
        if key.startswith(INFO) and not info:
            continue
        if key == RENDER:
            described.append(f"{key} (the picture that it draws)")
        elif is_picture(value):
            described.append("{} (picture {}x{})".format(key, *as_rgb(value).shape[:2]))
        elif is_numbers(value):
            described.append(f"{key} ({'x'.join(map(str, np.atleast_1d(value).shape))} numbers)")
    return ", ".join(described) or "nothing that a policy could read"
