"""vla train"""

import shlex
import time
from typing import Any, TextIO

from vla_runtime import extras, outputs, plugins
from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.cli.progress import progress
from vla_runtime.errors import InputError


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "train", "Train the reference policy on the conveyor's expert.", run, show)
    parser.add_argument("--out", metavar="DIR", help="a new folder, or an interrupted run's (default: under outputs/)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="scales data and steps (default: 1)")
    shared.add_device(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    seed, effort = options["seed"], options["effort"]
    if not 0 < effort <= 10:
        raise InputError(f"effort must be above 0 and at most 10, not {effort}.")
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    extras.require("engine", "sim")
    from vla_runtime.decode.devices import resolve_device

    device = str(resolve_device(options.get("device", "auto")))
    folder, started = outputs.make_folder(options.get("out"), "train"), time.monotonic()
    try:
        with progress() as report:
            plugins.find("trainer", "reference")(folder, seed=seed, effort=effort, device=device, report=report)
    except KeyboardInterrupt as error:
        error.add_note(f"To carry on from the last save, run the same command with --out {folder}")
        raise
    return {"out": str(folder), "minutes": round((time.monotonic() - started) / 60, 1)}


def show(result: Result) -> str:
    return f"Trained in {result['minutes']} minutes. Try it: vla rollout --policy {shlex.quote(result['out'])}"
