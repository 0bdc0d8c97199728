"""VLA-0's checkpoints: a Qwen2.5-VL folder, with the run's config.yaml and statistics in it or beside it.

Our grammar is narrower than VLA-0's own, so the tokens are its tokens whenever those are a well-formed chunk. Actions
are in the dataset's own terms, and no file says whether they are deltas.
"""

import logging
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_policies.codecs.grid import Grid
from vla_policies.reading import MAX_BINS, bounds, count, reading, weight_problems
from vla_policies.vlm.recipe import Framing, Recipe, Wording, integer_codec
from vla_runtime.common import extras, tables
from vla_runtime.common.checkpoints import read_json
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError

SYSTEM = (  # the model was trained on these very words
    "Analyze the input image and predict robot actions for the next {steps} timesteps. Each action has {axes} "
    "dimensions. Output a single sequence of {values} integers (0-{top} each), representing the {steps} timesteps "
    "sequentially. Provide only space separated numbers. Nothing else."
)
CONVERSION = (
    "import json,pickle;"
    'json.dump(pickle.load(open("dataset_stats.pkl","rb")),open("dataset_stats.json","w"),default=lambda a:a.tolist())'
)
TOKEN_PIXELS = 28  # the side of the square that one of Qwen's image tokens covers


@dataclass(frozen=True, kw_only=True)
class Options:
    statistics: str | None = None  # the converted file, if it lies elsewhere
    data_config: str | None = None  # the file that the run's cfg_path names, if it lies elsewhere
    crop: float | None = None  # if the run does not say
    rate_hz: int = 0


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "qwen2_5_vl" and _run_folder(folder) is not None


def read(folder: Path, **given: Any) -> Recipe:
    options, run, problems = tables.build(Options, given), _run_folder(folder), weight_problems(folder)
    assert run is not None
    extras.require("engine")
    import yaml

    with reading(run / "config.yaml"):
        settings = yaml.safe_load((run / "config.yaml").read_bytes())
        model = settings["MODEL"]["QWEN"]
        for key, supported in (("action_type", "original"), ("history", 1), ("rgb_input", True)):
            if model[key] != supported:
                raise ValueError(f"its {key} is {model[key]!r}, and only {supported!r} is supported")
        steps, axes, cameras = (count(key, model[key]) for key in ("horizon", "original_action_dim", "num_cam"))
        top, (side, width) = count("num_bins_actions", model["num_bins_actions"], 1, MAX_BINS), model["rgb_img_size"]
        if side != width or side % TOKEN_PIXELS:
            raise ValueError(f"its rgb_img_size must be a square whose side is a multiple of {TOKEN_PIXELS}")
        data = _data_settings(settings["DATALOADER"]["ROBOVERSE"], run, options.data_config)
        if data.get("LEROBOT.convert_ori_act_to_delta_act", "").lower() in ("true", "1"):
            raise ValueError("it was trained with convert_ori_act_to_delta_act, which is not supported")
        names = re.findall(r"\w+", data.get("IMAGE.cam_list", ""))
        names = names if len(set(names)) == len(names) == cameras else [f"camera{n + 1}" for n in range(cameras)]
        crop = float(data.get("IMAGE.crop_img", 1)) if options.crop is None else options.crop
        framing = Framing(crop=crop, resize=side, side_by_side=bool(model["tiled_rgb_imgs"]))
        system = SYSTEM.format(steps=steps, axes=axes, values=steps * axes, top=top)
        wording = Wording(system=system, number_images=bool(model["add_vision_id"]))

    def grid() -> Grid:
        return Grid(*_statistics(run, options.statistics, axes), top + 1)

    try:
        grid()
    except InputError as error:
        problems += (error,)
    return Recipe(
        kind="VLA-0",
        spec=PolicySpec(
            rate_hz=options.rate_hz,
            action_names=("",) * axes,
            state_names=(),
            cameras=dict.fromkeys(names, (0, 0)),
            chunk_steps=steps,
            replan_steps=steps,
        ),
        folder=folder,
        backbone=str(folder),
        wording=wording,
        framing=framing,
        processor_options={"do_resize": False},
        codec=lambda words: integer_codec(
            words, grid=grid(), chunk_steps=steps, leading_space=False, strict=False, may_end_early=True
        ),
        codec_summary=f"integers as text, 0 to {top}",
        options=Options,
        problems=problems,
    )


def _data_settings(loader: dict[str, Any], run: Path, named: str | None) -> dict[str, str]:
    """By SECTION.key: those of the file at `cfg_path`, which lies in the trainer's checkout, under `cfg_opts`."""
    import yaml

    saved, data = str(loader.get("cfg_path") or ""), {}
    places = [Path(os.path.expanduser(named))] if named else [base / saved for base in (run, *run.absolute().parents)]
    if file := next((place for place in places if named or (saved and place.is_file())), None):
        with reading(file):
            sections = {name: own for name, own in yaml.safe_load(file.read_bytes()).items() if isinstance(own, dict)}
        data = {f"{name}.{key}": str(value) for name, own in sections.items() for key, value in own.items()}
    elif saved:
        logging.getLogger(__name__).warning(
            "The run's data settings, %r, were not found, so its crop, its cameras and whether its actions are deltas "
            "may be wrong. Name that file with --policy-option data_config=FILE.",
            saved,
        )
    words = (loader.get("cfg_opts") or "").split(":")  # KEY:VALUE:KEY:VALUE
    return data | dict(zip(words[::2], words[1::2], strict=False))


def _run_folder(folder: Path) -> Path | None:
    for run in (folder, Path(os.path.normpath(folder.absolute())).parent):
        if (file := run / "config.yaml").is_file() and file.stat().st_size <= tables.MAX_FILE_BYTES:
            with reading(file):
                if b"qwen_model_id" in file.read_bytes():
                    return run
    return None


def _statistics(run: Path, named: str | None, axes: int) -> tuple[Any, Any]:
    file = run / "dataset_stats.json" if named is None else Path(os.path.expanduser(named))
    if file.suffix == ".pkl" or (named is None and not file.exists()):
        pickled = (file.parent / "dataset_stats.pkl").exists()
        raise InputError(
            f"{run} {'has its statistics only' if pickled else 'lacks statistics. VLA-0 saves them'} in "
            "dataset_stats.pkl, a pickle, which is never opened. If you trust that file, convert it in its folder, "
            f"and leave the result in {run} or name it with --policy-option statistics=FILE:\n"
            f"python -c {shlex.quote(CONVERSION)}"
        )
    if not file.is_file():
        raise InputError(f"There is no file {file}. statistics must name a converted dataset_stats.json.")
    with reading(file):
        actions = read_json(file)["out_ori_act"]
        return bounds("min and max", actions["min"], actions["max"], axes)
