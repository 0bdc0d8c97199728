"""One's own policy: a stock transformers model, and a vla_policy.json that names its prompt, codec and statistics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vla_policies.codecs.bins import BinCodec
from vla_policies.codecs.grid import Grid
from vla_policies.reading import MAX_BINS, bounds, count, reading, weight_problems
from vla_policies.tensors import inside
from vla_policies.vlm.recipe import (
    Framing,
    Recipe,
    Wording,
    check_model_type,
    check_sides,
    integer_codec,
    single_token,
)
from vla_runtime.common import tables
from vla_runtime.common.checkpoints import MANIFEST, read_json
from vla_runtime.common.compatibility import MAX_RATE_HZ
from vla_runtime.contracts import ActionCodec, Floats, PolicySpec
from vla_runtime.errors import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Vector:
    low: Any = None  # each a list, with an entry for each value
    high: Any = None
    names: Any = None

    def read(self, what: str) -> tuple[tuple[str, ...], Floats, Floats]:
        low, high = bounds(f"{what}.low and {what}.high", self.low, self.high)
        if self.names is None:
            return ("",) * len(low), low, high
        if not _are_names(self.names) or len(self.names) != len(low):
            raise ValueError(f"{what}.names must be {len(low)} different names, one for each of its statistics")
        return tuple(self.names), low, high


@dataclass(frozen=True, kw_only=True)
class Action(Vector):
    relative: Any = None  # the names of those that are measured from the state's value of that name


@dataclass(frozen=True, kw_only=True)
class State(Vector):
    bins: int = 256

    def __post_init__(self) -> None:
        count("state.bins", self.bins, 2, MAX_BINS)

    def levels(self, state: Floats) -> list[int]:
        """A value on an edge is in the upper bin."""
        scaled = (state - np.array(self.low)) * self.bins / np.maximum(np.subtract(self.high, self.low), 1e-9)
        levels: list[int] = scaled.clip(0, self.bins - 1).astype(int).tolist()
        return levels


@dataclass(frozen=True, kw_only=True)
class CodecSettings:
    """`integers` needs a tokenizer that spells numbers digit by digit. `fast` scales each range to -1 to 1."""

    type: Literal["integers", "bins", "fast"] = "integers"
    bins: int = 256  # As integers, they are evenly spaced values from low to high.
    centres: bool = False  # The integers stand for the centres of that many bins instead.
    leading_space: bool = False  # A space comes before the first number too.
    end: str | None = None  # The token after a chunk. By default it is the end of the sequence.
    first_id: int | None = None  # The token of the first bin or code.
    shared: bool = True  # If not, each axis has the next block of ids.
    descending: bool = False  # FAST's codes count down from first_id.
    tokenizer: str = "action_tokenizer"  # The subfolder that holds FAST's tokenizer.


CODEC_KEYS = {
    "integers": ("type", "bins", "centres", "leading_space", "end"),
    "bins": ("type", "bins", "first_id", "shared"),
    "fast": ("type", "first_id", "descending", "tokenizer", "end"),
}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int
    family: str
    rate_hz: int = 0
    chunk_steps: int | None = None
    replan_steps: int | None = None
    cameras: dict[str, Any] = field(default_factory=dict)  # name -> [height, width], or null for any size
    images: Framing = field(default_factory=Framing)
    processor: dict[str, Any] = field(default_factory=dict)
    shifted_patches: bool = False  # This is for a SmolVLM trained in float32 on transformers 4.55 to 4.57.
    prompt: Wording = field(default_factory=Wording)
    codec: CodecSettings = field(default_factory=CodecSettings)
    action: Action = field(default_factory=Action)
    state: State | None = None


def recognises(folder: Path) -> bool:
    return read_json(folder / MANIFEST).get("family") == "vlm"


def read(folder: Path, **given: Any) -> Recipe:
    tables.check_keys(given, ())
    check_model_type(read_json(folder / "config.json").get("model_type"), folder)
    table = read_json(folder / MANIFEST)
    with reading(folder / MANIFEST):
        if (version := table.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
        try:
            own = tables.build(Manifest, table)
            tables.check_keys(table.get("codec", {}), CODEC_KEYS[own.codec.type], "codec.")
        except InputError as error:  # which does not name the file
            raise ValueError(error) from error
        return _recipe(folder, own)


def _recipe(folder: Path, own: Manifest) -> Recipe:
    steps, (action_names, low, high) = count("chunk_steps", own.chunk_steps), own.action.read("action")
    state_names = own.state.read("state")[0] if own.state else ()
    if own.state is None and "{state}" in own.prompt.text:
        raise ValueError("prompt.text holds {state}, so state must give its low and high")
    if not own.cameras:
        raise ValueError('cameras must name at least one, as in {"top": [480, 640]}')
    for name, sides in own.cameras.items():
        check_sides(f"cameras.{name}", [1, 1] if sides is None else sides)
    if own.prompt.system and not own.prompt.chat:
        raise ValueError("prompt.system needs prompt.chat")
    return Recipe(
        kind="vision-language model",
        spec=PolicySpec(
            rate_hz=count("rate_hz", own.rate_hz, 0, MAX_RATE_HZ),
            action_names=action_names,
            state_names=state_names,
            cameras={name: (sides[0], sides[1]) if sides else (0, 0) for name, sides in own.cameras.items()},
            chunk_steps=steps,
            replan_steps=count("replan_steps", steps if own.replan_steps is None else own.replan_steps, 1, steps),
        ),
        folder=folder,
        backbone=str(folder),
        wording=own.prompt,
        framing=own.images,
        processor_options=own.processor,
        shifted_patches=own.shifted_patches,
        state_levels=own.state.levels if own.state else None,
        origin=_origin(own.action.relative, action_names, state_names),
        codec=_codec(folder, own.codec, low, high, steps),
        codec_summary="FAST"
        if own.codec.type == "fast"
        else f"{own.codec.type}, {own.codec.bins} values for each axis",
        problems=weight_problems(folder),
    )


def _origin(relative: Any, actions: tuple[str, ...], states: tuple[str, ...]) -> Callable[[Floats], Floats] | None:
    if relative is None:
        return None
    if not _are_names(relative) or not set(relative) <= set(actions) & set(states):
        raise ValueError("action.relative must list names that both action.names and state.names have")
    return lambda state: np.array([state[states.index(name)] if name in relative else 0.0 for name in actions])


def _codec(folder: Path, own: CodecSettings, low: Floats, high: Floats, steps: int) -> Callable[[Any], ActionCodec]:
    grid = Grid(low, high, count("codec.bins", own.bins, 2, MAX_BINS), centres=own.centres)
    if own.type == "integers":
        return lambda tokenizer: integer_codec(
            tokenizer, grid=grid, chunk_steps=steps, leading_space=own.leading_space, strict=True, end=own.end
        )
    first_id = count("codec.first_id", own.first_id, 0, 2**24)
    if own.type == "bins":
        return lambda _: BinCodec(low, high, own.bins, steps, first_id=first_id, shared=own.shared)

    def fast(tokenizer: Any) -> ActionCodec:
        from vla_policies.codecs.fast import FastCodec, FastTokenizer  # which the base install cannot import

        return FastCodec(
            FastTokenizer.load(inside(folder, own.tokenizer)),
            (low + high) / 2,
            (high - low) / 2,
            steps,
            first_id=first_id,
            end_id=single_token(tokenizer, own.end or tokenizer.eos_token),
            descending=own.descending,
        )

    return fast


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(n and isinstance(n, str) for n in names) and len(set(names)) == len(names)
