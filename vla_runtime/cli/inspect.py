"""vla inspect"""

import textwrap
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result

UNSAID = "the robot's"


def register(commands: Any) -> None:
    summary = "Say what a checkpoint expects, and what will speed it up."
    parser = shared.add_command(commands, "inspect", summary, run, show)
    parser.add_argument("policy", metavar="REF", help="a checkpoint's folder or Hugging Face id, or a name")
    shared.add_policy_options(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.common.inspection import inspect_policy

    return inspect_policy(options["policy"], **options.get("policy_options", {}))


def show(result: Result) -> str:
    spec = result["spec"]
    sizes = {name: f"{height}x{width}" if height else "any size" for name, (height, width) in spec["cameras"].items()}
    rows = [
        ("kind", result["kind"]),
        ("folder", result["folder"]),
        ("rate", f"{spec['rate_hz']} Hz" if spec["rate_hz"] else f"not saved: {UNSAID}"),
        ("cameras", ", ".join(f"{name} ({size})" for name, size in sizes.items()) or "none"),
        ("state", _names(spec["state_names"])),
        ("actions", _names(spec["action_names"])),
        ("chunk", f"{spec['chunk_steps']} steps, of which stop-and-go plays {spec['replan_steps']}"),
        ("history", spec["history_ticks"] and f"{spec['history_ticks']} earlier ticks"),
        *result["facts"].items(),
        ("options", ", ".join(result["options"])),
        *(("speed", advice) for advice in result["speed"]),
        *(("problem", problem) for problem in result["problems"]),
    ]
    width = max(len(name) for name, _ in rows) + 2
    wrapper = textwrap.TextWrapper(100, "", " " * width, break_long_words=False, break_on_hyphens=False)
    lines = [wrapper.fill(f"{name:<{width}}{value}") for name, value in rows if value]
    # A checkpoint's text must not steer the terminal.
    return "".join(own if own.isprintable() or own == "\n" else "?" for own in "\n".join(lines))


def _names(names: list[str]) -> str:
    if not any(names):
        return f"{len(names)} values, unnamed: {UNSAID} order is trusted" if names else "none"
    return f"{len(names)}: {', '.join(name or '?' for name in names)}"
