"""vla fleet"""

import argparse
import sys
from typing import TYPE_CHECKING, Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common.encoding import printable

if TYPE_CHECKING:
    from vla_runtime.protocol.fleet_client import FleetClient

SHOWN_DIGITS = 12  # Of a fingerprint.
HEADINGS = ("ROBOT", "STATE", "POLICY", "CHECKPOINT", "LATENCY", "STARVED", "TASK")


def register(commands: Any) -> None:
    summary = "See an engine's robots, give them orders, and swap its policies."
    fleet = commands.add_parser("fleet", help=summary, description=summary)
    _add_address(fleet)
    fleet.add_argument("--json", action="store_true", help="print one JSON object")
    actions = fleet.add_subparsers(required=True, metavar="ACTION")

    def add(name: str, about: str, run: shared.Run, show: Any = show_robots) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = actions.add_parser(
            name, help=about, description=about, argument_default=argparse.SUPPRESS
        )
        parser.set_defaults(run=run, show=show)
        _add_address(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    add("status", "List the robots and the policies.", _status, show_status)
    task = add("task", "Give a robot a new task.", _task)
    task.add_argument("name", metavar="NAME")
    task.add_argument("task", metavar="TEXT")
    goal = add("goal", "Give a robot a goal, whose tasks a served model chooses.", _goal)
    goal.add_argument("name", metavar="NAME")
    goal.add_argument("goal", metavar="TEXT")
    whom = add("pause", "Pause a robot, or all of them.", _pause).add_mutually_exclusive_group(required=True)
    whom.add_argument("name", metavar="NAME", nargs="?", default=None)
    whom.add_argument("--all", action="store_true")
    add("resume", "Resume a robot, unless it was paused at the robot.", _resume).add_argument("name", metavar="NAME")
    swap = add("swap", "Change a served policy's checkpoint while its robots run.", _swap, show_swap)
    swap.add_argument("policy", metavar="POLICY", help="its name, as `vla fleet status` shows it")
    swap.add_argument(
        "ref", metavar="REF", help="a checkpoint's folder on the engine's machine, a Hugging Face id or a name"
    )


def show_status(result: Result) -> str:
    lines = [show_robots(result), ""]
    for policy in result["policies"]:
        facts = [f"{policy['ref']} ({_short(policy['checkpoint'])})", f"load {policy['load']:.0%}"]
        if policy["tokens_per_pass"] is not None:
            facts.append(f"{policy['tokens_per_pass']} tokens a pass")
        elif policy["passes_per_chunk"] is not None:
            facts.append(f"{policy['passes_per_chunk']} passes a chunk")
        if policy["swapping_to"] is not None:
            facts.append(f"loading {policy['swapping_to']}")
        where = f" on replica {policy['replica']}" if "replica" in policy else ""
        lines.append(printable(f"Policy {policy['name']}{where}: {', '.join(facts)}"))
    if result["trouble"] is not None:
        lines.append(printable(result["trouble"]))
    return "\n".join(lines)


def show_robots(result: Result) -> str:
    if not (robots := result["robots"]):
        return "No robot is connected."
    rows = [HEADINGS, *(_cells(robot) for robot in robots)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    lines = [heading]
    for line, robot in zip(table, robots, strict=True):
        lines.append(line)
        if robot.get("goal") is not None:  # An engine of an earlier release has neither of these.
            lines.append(printable(f"  Goal ({robot['goal_state']}): {robot['goal']}"))
        if robot.get("subtask") is not None:
            lines.append(printable(f"  Subtask: {robot['subtask']}"))
        if robot["reason"] is not None:
            lines.append(f"  {printable(robot['reason'])}")
    return "\n".join(lines)


def show_swap(result: Result) -> str:
    change = f"{_short(result['replaced'])} to {_short(result['checkpoint'])}"
    return printable(f"{result['policy']} now serves {result['ref']}. Its checkpoint went from {change}.")


def _cells(robot: Result) -> tuple[str, ...]:
    latency = "-" if robot["latency_ms"] is None else f"{robot['latency_ms']:.0f} ms"
    starved = "-" if robot["starved_ticks"] is None else f"{robot['starved_ticks']} of {robot['ticks']}"
    cells = robot["id"], robot["state"], robot["policy"], _short(robot["checkpoint"]), latency, starved, robot["task"]
    return tuple(map(printable, cells))


def _short(fingerprint: str | None) -> str:
    return "-" if fingerprint is None else fingerprint[:SHOWN_DIGITS]


def _add_address(parser: argparse.ArgumentParser) -> None:
    about = "the engine's --http address (default: 127.0.0.1:8000)"
    parser.add_argument("--http", metavar="HOST:PORT", default=argparse.SUPPRESS, help=about)
    about = "default: $VLA_OPERATOR_KEY, or none"
    parser.add_argument("--operator-key", metavar="KEY", default=argparse.SUPPRESS, help=about)


def _client(options: Options) -> "FleetClient":
    from vla_runtime.protocol.fleet_client import FleetClient

    return FleetClient(**{name: options[name] for name in ("http", "operator_key") if name in options})


def _status(options: Options, stream: TextIO | None) -> Result:
    return _client(options).status()


def _task(options: Options, stream: TextIO | None) -> Result:
    return {"robots": [_client(options).set_task(options["name"], options["task"])]}


def _goal(options: Options, stream: TextIO | None) -> Result:
    return {"robots": [_client(options).set_goal(options["name"], options["goal"])]}


def _pause(options: Options, stream: TextIO | None) -> Result:
    client = _client(options)
    return {"robots": client.pause_all() if options.get("all") else [client.pause(options["name"])]}


def _resume(options: Options, stream: TextIO | None) -> Result:
    return {"robots": [_client(options).resume(options["name"])]}


def _swap(options: Options, stream: TextIO | None) -> Result:
    if stream is not None:
        print("Loading it beside the old one. Ctrl-C calls the swap off.", file=sys.stderr)
    return _client(options).swap(options["policy"], options["ref"])
