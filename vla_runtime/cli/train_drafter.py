"""vla train drafter"""

import argparse
import shlex
from typing import TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common.progress import progress
from vla_runtime.errors import InputError

# `vla train` has these with defaults of its own, and they reach its subcommand too.
NOT_FOR_HEADS = {"effort": 1.0, "codec": "bins"}


def register(train: argparse.ArgumentParser) -> None:
    summary = "Train a head that drafts for a text model or a token policy, on that target's own outputs."
    parser = shared.add_command(train.add_subparsers(metavar="[drafter]"), "drafter", summary, run, show)
    parser.add_argument("--model", metavar="REF", help="a text model's folder or Hugging Face id")
    about = "a prompt on each line, or .jsonl with prompts or messages (default: the model makes up its own)"
    parser.add_argument("--prompts", metavar="FILE", help=about)
    parser.add_argument("--policy", metavar="REF", help="a token policy")
    shared.add_policy_options(parser)
    parser.add_argument("--dataset", metavar="PATH_OR_ID", help="a LeRobotDataset, whose observations it is shown")
    parser.add_argument("--env", metavar="ID", help="or else the simulator of its rollouts (default: conveyor)")
    shared.add_table(parser, "--env-option", "env_options", "a keyword argument for the environment")
    parser.add_argument("--task", metavar="TEXT", help="the instruction (default: the dataset's or the simulator's)")
    parser.add_argument(
        "--tokens", type=int, metavar="N", help="of the target's output to learn from (default: 1000000)"
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="default: 6")
    parser.add_argument("--max-disk-gb", type=float, metavar="GB", help="all that it keeps in --out (default: 20)")
    parser.add_argument("--out", metavar="DIR", help="a new folder, or an interrupted run's (default: under outputs/)")
    parser.add_argument("--seed", type=int, metavar="S", help="default: 0")
    shared.add_model_options(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.training.run import train_drafter

    for name, default in NOT_FOR_HEADS.items():
        if options.pop(name, default) != default:
            raise InputError(f"--{name} is for training a policy. A head's training is sized by --tokens and --epochs.")
    with progress() as on_progress:
        return train_drafter(**options, on_progress=on_progress)


def show(result: Result) -> str:
    lines = [f"Trained on {result['tokens']} tokens in {result['minutes']} minutes."]
    if result["acceptance"] is not None:
        lines += [
            f"On {result['held_out_tokens']} held-out tokens, with drafts of {result['draft_tokens']}:",
            f"  {result['acceptance']:.0%} of its drafts got a token or more accepted.",
            f"  A pass gave {result['tokens_per_pass']:.2f} tokens, "
            f"against {result['tokens_per_pass_untrained']:.2f} with the untrained drafter.",
        ]
    return "\n".join([*lines, f"Use it with --draft {shlex.quote(result['out'])}"])
