"""VLA-0-Smol's checkpoints: SmolVLM2 in LeRobot's format, of the type vla0."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.codecs.grid import Grid
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.saved import ACTION, STATE
from vla_policies.lerobot.scale import Scale, check_pipelines
from vla_policies.reading import MAX_BINS, count, reading
from vla_policies.vlm.recipe import Framing, Recipe, Wording, integer_codec, single_token
from vla_runtime.common import tables
from vla_runtime.common.checkpoints import read_json
from vla_runtime.contracts import ActionCodec, Floats

EDGE = 1 + 1e-6  # the bins reach this far, so that a value at its limit is inside
BICUBIC = 3  # its processor names Lanczos, but the release of transformers that trains it falls back to this


@dataclass(frozen=True, kw_only=True)
class Options(Reading):
    shifted_patches: bool | None = None  # its trainer pins transformers 4.57.1, which shifts them in float32


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("type") == "vla0"


def read(folder: Path, **given: Any) -> Recipe:
    options = tables.build(Options, given)
    checkpoint = Checkpoint.read(folder, replace(options, backbone=None))
    config, spec = checkpoint.saved.config, checkpoint.spec
    axes, states = len(spec.action_names), len(spec.state_names)
    in_prompt, relative = config.get("use_state"), config.get("relative_actions")
    shifted = options.shifted_patches
    scale = cache(partial(Scale.of, checkpoint))  # not yet: a checkpoint without statistics can still be described

    def state_levels(state: Floats) -> list[int]:
        """A value below its range is written as -1."""
        edges = np.linspace(-EDGE, EDGE, bins + 1).astype(np.float32)[:-1]
        levels: list[int] = (np.searchsorted(edges, scale(STATE, states).normalised(state)) - 1).tolist()
        return levels

    def origin(state: Floats) -> Floats:
        """It adds the normalised state to the normalised action."""
        return scale(ACTION, axes).spread * scale(STATE, states).normalised(state)

    def codec(tokenizer: Any) -> ActionCodec:
        centre, reach = scale(ACTION, axes).centre, EDGE * scale(ACTION, axes).spread
        grid = Grid(centre - reach, centre + reach, bins, centres=True)
        minus_id = single_token(tokenizer, "-") if relative else None  # a move below the range was trained as -1
        grammar = {"leading_space": True, "strict": False, "minus_id": minus_id}
        return integer_codec(tokenizer, grid=grid, chunk_steps=spec.chunk_steps, end=None, **grammar)

    with reading(folder / "config.json"):
        check_pipelines(checkpoint)
        bins = count("n_state_bins", config.get("n_state_bins", 512), 2, MAX_BINS)  # for actions too
        if relative and states != axes:
            raise ValueError(f"its {axes} actions are relative to a state of {states} values")
        return Recipe(
            kind="VLA-0-Smol",
            spec=spec if in_prompt or relative else replace(spec, state_names=()),
            folder=folder,
            weights_prefix="model.vlm.",
            backbone=options.backbone or str(config["vlm_checkpoint"]),
            wording=Wording(
                text="Task: {task}, State: {state}, Actions: " if in_prompt else "Task: {task}, Actions: ",
                lower_case=True,
                underscores_as_spaces=True,
            ),
            framing=Framing(crop_pixels=config.get("crop_shape")),
            # Its do_image_splitting only enlarges: a frame with a side over 512 pixels is split either way.
            processor_options={
                "do_resize": bool(config.get("do_image_splitting")),
                "do_rescale": False,
                "resample": BICUBIC,
            },
            shifted_patches=config.get("precision", "float32") == "float32" if shifted is None else shifted,
            state_levels=state_levels if in_prompt else None,
            origin=origin if relative else None,
            codec=codec,
            codec_summary=f"integers as text, {bins} bins{', relative to the state' if relative else ''}",
            options=Options,
            problems=checkpoint.problems,
        )
