"""vla compare"""

import json
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "compare", "Compare two rollouts, seed by seed if they allow it.", run, show)
    parser.add_argument("a", metavar="A", help="a rollout's folder, or its report.json")
    parser.add_argument("b", metavar="B", help="another")


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.rollout.compare import compare_runs

    return compare_runs(**options)


def show(result: Result) -> str:
    from vla_runtime.rollout.report import headlines

    a, b = (
        {"file": run["file"], "episodes": f"{run['episodes']}{'' if run.get('complete', True) else ' (cut short)'}"}
        | headlines(run)
        for run in (result["a"], result["b"])
    )
    rows = [("", "A", "B"), *((name, a.get(name, "-"), b.get(name, "-")) for name in a | b)]
    rows += [(name, _setting(x), _setting(y)) for name, (x, y) in result["differing_settings"].items()]
    name_width, width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{name:<{name_width}}  {first:<{width}}  {second}" for name, first, second in rows]
    return "\n".join([*lines, "", *_verdict(result)])


def _setting(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)


def _verdict(result: Result) -> list[str]:
    if result["same_actions"]:
        return ["Both runs sent exactly the same actions."]
    if (success := result["success"]) is None:
        return ["Success is not compared, since an environment does not judge it."]
    difference, low, high = (100 * value for value in (success["difference"], *success["interval"]))
    how = "The seeds differ, so the episodes are not paired."
    if pairs := success["paired_seeds"]:
        how = f"Paired on {pairs} seeds: only A solved {len(success['only_a'])}, only B {len(success['only_b'])}."
    verdict = f"{success['better'].upper()} is better" if success["better"] else "That may be chance"
    size = f"{difference:+.0f} points (95%: {low:+.0f} to {high:+.0f})"
    return [how, f"B's success less A's: {size}. {verdict} (p = {success['p_value']:.2g})."]
