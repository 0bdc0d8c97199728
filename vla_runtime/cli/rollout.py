"""vla rollout"""

import itertools
import sys
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common.encoding import printable


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "rollout", "Run a policy in closed loop on a simulator.", run, show)
    shared.add_policy_and_env(parser)
    shared.add_policy_options(parser)
    shared.add_table(parser, "--env-option", "env_options", "a keyword argument for the environment")
    about = "where a Gymnasium environment has one of the policy's features"
    shared.add_table(parser, "--map", "mapping", about, "POLICY'S=ENV'S", plain=True)
    parser.add_argument(
        "--task", metavar="TEXT", help="the instruction (default: the simulator draws one each episode)"
    )
    shared.add_goal(parser, "a chat model's folder or Hugging Face id; with --server, one of its models")
    parser.add_argument("--episodes", type=int, metavar="N", help="default: 5")
    parser.add_argument("--seed", type=int, metavar="S", help="the first episode's; the rest count on (default: 0)")
    parser.add_argument("--execution", choices=("async", "sync"), help="sync is stop-and-go (default: async)")
    parser.add_argument("--no-prefix", dest="prefix", action="store_false", help="do not force the committed actions")
    shared.add_head(parser)
    shared.add_speculation(parser)
    parser.add_argument("--clock", choices=("wall", "virtual"), help="virtual repeats bit for bit (default: wall)")
    parser.add_argument("--latency-ms", type=float, metavar="N", help="added delay; all of it on the virtual clock")
    shared.add_server(parser)
    shared.add_ray_address(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="on Ray (default: one for each GPU, or else core)")
    shared.add_model_options(parser)
    shared.add_out(parser)
    shared.add_recording(parser)
    parser.add_argument("--no-pictures", dest="pictures", action="store_false", help="skip the GIF and the timeline")


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.rollout.run import run_rollout

    numbers = itertools.count(1)

    def announce(episode: Result) -> None:
        decided = "; ".join(step["task"] or step["verdict"] for step in episode.get("decisions", ()))
        tasks = printable(decided or episode["task"])
        print(f"episode {next(numbers)}: {episode['outcome']:<11} {tasks}", file=sys.stderr, flush=True)

    if sys.stderr.isatty() and "server" not in options:
        print("Starting the engine...", file=sys.stderr)
    return run_rollout(**options, on_episode=announce)


def show(report: Result) -> str:
    from vla_runtime.rollout.report import headlines, milliseconds

    lines = headlines(report) | {
        "tick lateness": report["settings"]["clock"] == "wall" and milliseconds(report["tick_lateness_ms"]),
        "engine": report["settings"]["engine"],
        "files": report["out"],
    }
    return "\n".join(f"{name:<16} {value}" for name, value in lines.items() if value)
