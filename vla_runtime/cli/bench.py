"""vla bench"""

import argparse
import importlib
import json
from functools import partial
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common import extras, outputs
from vla_runtime.common.encoding import printable
from vla_runtime.common.progress import progress
from vla_runtime.errors import InputError

FORMAT_VERSION = 1
REPLAY_OPTIONS = ("codecs", "fast_tokenizer")
MODEL_OPTIONS = ("policy", "policy_options", "env", *shared.MODEL_OPTIONS)


def register(commands: Any) -> None:
    summary = "Measure speed and success, side by side with the baselines."
    names = commands.add_parser("bench", help=summary, description=summary).add_subparsers(
        required=True, metavar="NAME"
    )

    def add(name: str, summary: str, *needs: str) -> argparse.ArgumentParser:
        parser = shared.add_command(names, name, summary, partial(run, name, needs), show)
        shared.add_model_options(parser)
        shared.add_out(parser)
        return parser

    summary = "Chunk latency by depth, exactness, and a run on the wall clock; or tokens per pass on a recording."
    actions = add("actions", summary, "engine", "sim")
    shared.add_policy_and_env(actions)
    shared.add_policy_options(actions)
    shared.add_head(actions)
    actions.add_argument("--episodes", type=int, metavar="N", help="default: 20")
    actions.add_argument("--depths", type=int, nargs="+", metavar="D", help="beside off and auto; for a recording, 12")
    actions.add_argument("--dataset", metavar="DIR", help="replay this LeRobot dataset's actions, with no policy")
    about = "for the replay: names or module:factory (default: bins integers fast)"
    actions.add_argument("--codecs", nargs="+", metavar="CODEC", help=about)
    actions.add_argument("--fast-tokenizer", metavar="DIR", help="for the replay (default: fitted on other episodes)")

    calls = add("calls", "A policy without tokens: the engine against direct calls, alone and batched.", "engine")
    calls.add_argument("--policy", required=True, metavar="REF", help="a checkpoint's folder or Hugging Face id")
    shared.add_policy_options(calls)
    calls.add_argument("--robots", type=int, metavar="N", help="in the batch (default: 8)")
    calls.add_argument("--rounds", type=int, metavar="N", help="default: 50")

    delay = add("delay", "Success against delay, and with the image or the instruction spoilt.", "engine", "sim")
    shared.add_policy_and_env(delay)
    shared.add_policy_options(delay)
    delay.add_argument("--episodes", type=int, metavar="N", help="for each point (default: 200)")
    delay.add_argument("--delays-ms", type=int, nargs="+", metavar="MS", help="default: 0 100 200 300 400")

    text = add(
        "text", "Tokens per second against transformers and other servers, on the same prompts.", "engine", "sim"
    )
    text.add_argument("--model", metavar="REF", help="default: SmolLM2-1.7B-Instruct")
    text.add_argument("--draft", metavar="REF", help="default: SmolLM2-135M-Instruct")
    text.add_argument("--max-tokens", type=int, metavar="N", help="default: 64")
    text.add_argument("--prompts", type=int, metavar="N", help="default: 6")
    text.add_argument("--spec-bench", metavar="FILE", help="a question.jsonl, in place of the built-in chat prompts")
    text.add_argument("--concurrent", type=int, metavar="N", help="also time this many requests at once")
    about = "a server with OpenAI's chat route and the same model; may be given again"
    text.add_argument("--peer-url", dest="peer_urls", action="append", metavar="URL", help=about)
    text.add_argument("--no-transformers", dest="transformers", action="store_false", help="skip transformers")
    text.add_argument("--structured", action="store_true", help="instead, time answers in JSON against free ones")
    text.add_argument("--depths", type=int, nargs="+", metavar="D", help="beside off and auto")

    device = add(
        "device", "Exactness, and the time for a pass and a chunk on this device. It downloads nothing.", "engine"
    )
    device.add_argument("--shape", choices=("tiny", "135m", "1.7b"), help="of the model that is timed (default: 135m)")
    about = "LeRobot's, at their published sizes unless the shape is tiny (default: all on a GPU, else none)"
    device.add_argument("--policies", nargs="*", choices=("act", "diffusion", "smolvla", "pi0", "pi05"), help=about)
    device.add_argument("--robots", type=int, nargs="+", metavar="N", help="that ask together (default: 1 8 32)")
    device.add_argument("--no-compile", dest="compiles", action="store_false", help="skip LeRobot's compile_model")

    load = add(
        "load", "The planner against fixed depths under load, and batches against transformers.", "engine", "sim"
    )
    load.add_argument("--model", metavar="REF", help="default: SmolLM2-360M-Instruct")
    load.add_argument("--draft", metavar="REF", help="default: SmolLM2-135M-Instruct")
    load.add_argument("--spec-bench", metavar="FILE", help="a question.jsonl, in place of the built-in chat prompts")
    load.add_argument("--loads", type=int, nargs="+", metavar="N", help="concurrent requests (default: 1 2 4 8 16 32)")
    load.add_argument("--mix-loads", type=int, nargs="*", metavar="N", help="for easy and hard prompts (default: 2 8)")
    load.add_argument("--depths", type=int, nargs="+", metavar="D", help="for each drafter (default: 1 2 4)")
    load.add_argument("--requests", type=int, metavar="N", help="the fewest at one load (default: 8)")
    load.add_argument("--max-tokens", type=int, metavar="N", help="default: 48")
    load.add_argument("--no-peer", dest="peer", action="store_false", help="skip transformers")

    fleet = add("fleet", "Starved ticks against the number of robots, and robots beside text.", "engine", "sim")
    shared.add_policy_and_env(fleet)
    shared.add_policy_options(fleet)
    parts = ("capacity", "text", "images", "modelled", "overhead", "client", "page", "swap", "endurance")
    fleet.add_argument("--parts", nargs="+", choices=parts, help="default: all but images, page, swap and endurance")
    fleet.add_argument("--robots", type=int, nargs="+", metavar="N", help="default: more until a fifth of ticks starve")
    fleet.add_argument("--seconds", type=float, metavar="S", help="for each point (default: 15)")
    fleet.add_argument("--minutes", type=float, metavar="M", help="of endurance (default: 20)")
    fleet.add_argument("--model", metavar="REF", help="beside the robots (default: SmolLM2-135M-Instruct)")

    summary = "How often a planner picks the conveyor's right task for an everyday goal, and the arm then does it."
    goals = add("goals", summary, "engine", "sim")
    goals.add_argument("--planner", metavar="MODEL", help="default: SmolLM2-1.7B-Instruct")
    goals.add_argument(
        "--goals",
        type=int,
        metavar="N",
        help="of one step (default: all 40). A quarter as many are followed to their end",
    )

    summary = "How long robots hold when a replica's node is killed or frozen, on a private Ray cluster."
    failover = add("failover", summary, "engine", "sim", "ray")
    shared.add_policy_and_env(failover)
    shared.add_policy_options(failover)
    failover.add_argument("--robots", type=int, metavar="N", help="default: 4")
    failover.add_argument("--rounds", type=int, metavar="N", help="of each failure (default: 3)")

    summary = "Seeded schedules of faults against the robot's side, with a checker of its promises."
    faults = shared.add_command(names, "faults", summary, partial(run, "faults", ("engine",)), show)
    shared.add_out(faults)
    faults.add_argument("--schedules", type=int, metavar="N", help="default: 10000")
    faults.add_argument("--seed", type=int, metavar="N", help="of the first (default: 0)")

    soak = add("soak", "Cache and memory of a real server over many requests, a third of them abandoned.", "engine")
    soak.add_argument("--model", metavar="REF", help="default: SmolLM2-135M-Instruct")
    shared.add_draft(soak)
    soak.add_argument("--requests", type=int, metavar="N", help="default: 1000")


def run(name: str, needs: tuple[str, ...], options: Options, stream: TextIO | None) -> Result:
    for count in ("episodes", "max_tokens", "prompts", "requests"):
        if options.get(count, 1) < 1:
            raise InputError(f"{count.replace('_', '-')} must be at least 1, not {options[count]}.")
    module = name
    if "dataset" in options:
        module, needs = "recorded", ("engine",)
        _refuse(options, (*MODEL_OPTIONS, "draft"), "--dataset replays a recording, and runs no policy")
    else:
        _refuse(options, REPLAY_OPTIONS, "Only a replay, with --dataset, chooses its codecs")
    extras.require(*needs)
    out = options.pop("out", None)
    outputs.check_folder(out)
    from vla_runtime.bench.machine import describe_machine

    benchmark = importlib.import_module(f"vla_runtime.bench.{module}")
    with progress(live=False) as on_progress:
        figures = benchmark.measure(**options, on_progress=on_progress)
    folder = outputs.make_folder(out, f"bench-{name}")
    result = {
        "format_version": FORMAT_VERSION,
        "benchmark": name,
        **figures,
        "machine": describe_machine(),
        "out": str(folder),
    }
    (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    if hasattr(benchmark, "plot"):
        benchmark.plot(figures, folder / f"{name}.png")
    return result


def _refuse(options: Options, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if name in options]:
        flag = given[0].replace("policy_options", "policy_option").replace("_", "-")
        raise InputError(f"{reason}. Leave out --{flag}.")


def show(result: Result) -> str:
    """Lists of rows become tables; everything else is a line."""
    lines = []
    for name, value in result.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            cells = [list(value[0]), *([_cell(cell) for cell in row.values()] for row in value)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += [f"{name}:", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]
        elif name != "format_version":
            lines.append(f"{name}: {_cell(value)}")
    return "\n".join(lines)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_cell(item)}" for key, item in value.items())
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))
