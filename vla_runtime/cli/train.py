"""vla train"""

import shlex
import time
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli import train_drafter
from vla_runtime.cli.options import Options, Result
from vla_runtime.common import extras, outputs, plugins
from vla_runtime.common.progress import progress
from vla_runtime.errors import InputError


def register(commands: Any) -> None:
    summary = "Train a small token policy on your demonstrations, or on the conveyor's expert; or train a drafter."
    parser = shared.add_command(commands, "train", summary, run, show)
    about = "a LeRobotDataset's folder or Hugging Face id (default: the conveyor's expert)"
    parser.add_argument("--dataset", metavar="PATH_OR_ID", help=about)
    parser.add_argument("--out", metavar="DIR", help="a new folder, or an interrupted run's (default: under outputs/)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="scales data and steps (default: 1)")
    about = "how it spells a chunk: a token for each value, or FAST's codes, on the conveyor only (default: bins)"
    parser.add_argument("--codec", choices=("bins", "fast"), default="bins", help=about)
    shared.add_device(parser)
    train_drafter.register(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    seed, effort = options["seed"], options["effort"]
    if not 0 < effort <= 10:
        raise InputError(f"effort must be above 0 and at most 10, not {effort}.")
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    dataset = [options["dataset"]] if "dataset" in options else []
    codec = {"codec": "fast"} if options.get("codec") == "fast" else {}
    if dataset and codec:
        raise InputError("--codec fast trains on the conveyor's expert only. Leave out --dataset or --codec.")
    extras.require("engine", "lerobot datasets" if dataset else "sim")
    from vla_runtime.backends.choose import resolve_device

    device = str(resolve_device(options.get("device", "auto")))
    folder, started = outputs.make_folder(options.get("out"), "train"), time.monotonic()
    try:
        with progress() as on_progress:
            trainer = plugins.find("trainer", "dataset" if dataset else "reference")
            trainer(folder, *dataset, seed=seed, effort=effort, device=device, on_progress=on_progress, **codec)
    except KeyboardInterrupt as error:
        error.add_note(f"To carry on from the last save, run the same command with --out {folder}")
        raise
    except InputError:
        if "out" not in options and not any(folder.iterdir()):
            folder.rmdir()
        raise
    return {
        "out": str(folder),
        "dataset": options.get("dataset"),
        "minutes": round((time.monotonic() - started) / 60, 1),
    }


def show(result: Result) -> str:
    command = "Try it: vla rollout --policy" if result["dataset"] is None else "See what it expects: vla inspect"
    return f"Trained in {result['minutes']} minutes. {command} {shlex.quote(result['out'])}"
