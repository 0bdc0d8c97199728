"""What the commands' parsers share. An option left out keeps the Python API's default."""

import argparse
import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TextIO

from vla_runtime.config import BACKENDS, Placement

MODEL_OPTIONS = tuple(field.name for field in fields(Placement))
Options = dict[str, Any]
Result = dict[str, Any]
Run = Callable[[Options, TextIO | None], Result | None]  # the stream is where text may go as it comes; None with --json


class Entry(argparse.Action):
    """KEY=VALUE, into a table. Unless `const`, dots in a key nest, and a value that is JSON is read as that."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        key, equals, value = values.partition("=")
        if not key.strip() or not equals:
            raise argparse.ArgumentError(self, f"{values!r} is not {self.metavar}")
        *path, last = [key.strip()] if self.const else key.strip().split(".")
        table = vars(namespace).setdefault(self.dest, {})
        for name in path:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise argparse.ArgumentError(self, f"{name} is given both as a value and as a table")
        try:
            table[last] = value if self.const else json.loads(value)
        except (ValueError, RecursionError):
            table[last] = value


def add_table(
    parser: argparse.ArgumentParser,
    flag: str,
    name: str,
    about: str | None,
    form: str = "KEY=VALUE",
    plain: bool = False,
) -> None:
    parser.add_argument(flag, dest=name, action=Entry, const=plain, metavar=form, help=about)


def add_command(
    commands: Any, name: str, summary: str, run: Run, show: Callable[[Result], str]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=run, show=show)
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object")
    return parser


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: the best one present)")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument(
        "--dtype",
        help="float32, bfloat16, float16, or for text int8, which is lossy (default: bfloat16 on CUDA, else float32)",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="whose kernels run the model (default: the fastest here)")
    parser.add_argument("--portable", action="store_true", help="the same as --backend torch")


def add_draft(parser: argparse.ArgumentParser) -> None:
    about = "an EAGLE-3 or DFlash head, or a small model with the same tokenizer (default: lookup)"
    parser.add_argument("--draft", metavar="REF", help=about)


def add_head(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--draft", metavar="REF", help="a head for a token policy, from `vla train drafter`")


def add_speculation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--speculation", metavar="auto|off|DEPTH", help="tokens drafted for each pass (default: auto)")


def add_policy(parser: argparse.ArgumentParser) -> None:
    about = "a checkpoint's folder or Hugging Face id, a name, or module:factory (default: reference)"
    parser.add_argument("--policy", metavar="REF", help=about)


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    add_table(parser, "--policy-option", "policy_options", "for the policy's family; `vla inspect` lists them")


def add_policy_and_env(parser: argparse.ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument("--env", metavar="ID", help="a name, a Gymnasium id, lerobot/TYPE or module:factory")


def add_goal(parser: argparse.ArgumentParser, about_planner: str) -> None:
    parser.add_argument("--goal", metavar="TEXT", help="in everyday words; the planner chooses the tasks for it")
    parser.add_argument("--planner", metavar="MODEL", help=about_planner)
    about = "to choose among: a text, JSON or CSV file, or a dataset (default: the policy's known tasks)"
    parser.add_argument("--tasks", metavar="FILE|DIR", help=about)
    parser.add_argument("--task-s", type=float, metavar="S", help="after which a task counts as done (default: 10)")
    parser.add_argument("--planner-timeout-s", type=float, metavar="S", help="then the robot holds (default: 60)")


def add_recording(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--record", metavar="DIR", help="write a LeRobotDataset to this new folder")
    parser.add_argument("--append", action="store_true", help="continue the dataset in --record, if there is one")
    about = "show the run in Rerun: in a new viewer, in FILE.rrd, or at a viewer's URL"
    parser.add_argument("--rerun", nargs="?", const="live", metavar="FILE.rrd", help=about)


def add_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", metavar="HOST:PORT", help="the address of a `vla serve`")
    parser.add_argument("--keys", metavar="DIR", help="this robot's folder from `vla keys`")
    parser.add_argument("--insecure", action="store_true", help="connect beyond loopback with no keys")
    parser.add_argument("--frames", choices=("auto", "raw", "jpeg"), help="auto: raw on loopback, JPEG elsewhere")


def add_event_log(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--event-log", metavar="FILE", help="JSON lines (default: in ~/.local/state/vla-runtime)")


def add_ray_address(parser: argparse.ArgumentParser) -> None:
    about = "a Ray cluster's head; local starts a private cluster on this machine"
    parser.add_argument("--ray-address", metavar="HOST:PORT|local", help=about)


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder (default: a new one under outputs/)")
