"""vla replay"""

from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common.encoding import printable
from vla_runtime.common.progress import progress

HEADINGS = ("axis", "mean error", "holding's", "ratio", "largest")


def register(commands: Any) -> None:
    summary = "Run a policy over a dataset with no robot, and give its error by axis."
    parser = shared.add_command(commands, "replay", summary, run, show)
    parser.add_argument("dataset", metavar="DATASET", help="a LeRobotDataset's folder or Hugging Face id")
    shared.add_policy(parser)
    shared.add_policy_options(parser)
    parser.add_argument("--episodes", type=int, metavar="N", help="only the first so many (default: all)")
    parser.add_argument("--task", metavar="TEXT", help="the instruction (default: the recorded one)")
    shared.add_table(parser, "--rename-camera", "rename_cameras", None, "DATASET'S=POLICY'S", plain=True)
    about = "how to bring frames to the policy's size, as its training data was (default: they must have it)"
    parser.add_argument("--resize-cameras", choices=("stretch", "crop", "pad"), help=about)
    shared.add_speculation(parser)
    shared.add_model_options(parser)
    shared.add_out(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.rollout.replay.run import replay_dataset

    with progress() as on_progress:
        return replay_dataset(**options, on_progress=on_progress)


def show(report: Result) -> str:
    faults = f"{report['faults']} of {report['chunks']} chunks"
    if report["faults"]:
        faults += f", which the errors leave out. The first was in {report['first_fault']}"
    facts = {
        "episodes": f"{report['episodes']}, with {report['compared_frames']} of {report['frames']} frames compared",
        "faults": faults,
        "fingerprint": report["fingerprint"],
        "files": report["out"],
    }
    lines = [*_table(report), ""] if report["compared_frames"] else []
    lines += [f"{name:<12} {value}" for name, value in facts.items()]
    return "\n".join(map(printable, lines))


def _table(report: Result) -> list[str]:
    rows: list[tuple[str, ...]] = [HEADINGS]
    for name, error in report["mean_absolute_error"].items():
        baseline = report["baseline_mean_absolute_error"][name]
        ratio = f"{error / baseline:.2f}" if baseline else "-"
        rows.append((name, f"{error:.4g}", f"{baseline:.4g}", ratio, f"{report['max_absolute_error'][name]:.4g}"))
    width = max(len(row[0]) for row in rows)
    lines = [f"{name:<{width}}" + "".join(f"{figure:>12}" for figure in figures) for name, *figures in rows]
    return [*lines, "Holding repeats the recorded action from before each chunk. A ratio below 1 beats that."]
