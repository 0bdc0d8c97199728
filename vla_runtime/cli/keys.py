"""vla keys"""

import shlex
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "keys", "Make keys for an engine and its robots, or add robots.", run, show)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("robots", metavar="NAME", nargs="*", default=["robot"], help="default: robot")


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.protocol.keys import ENGINE, make_keys

    folders = {name: str(folder) for name, folder in make_keys(options["folder"], options["robots"]).items()}
    return {"engine": folders.pop(ENGINE), "robots": folders}


def show(result: Result) -> str:
    lines = [f"On the engine's machine:  vla serve --bind 0.0.0.0:5570 --keys {shlex.quote(result['engine'])}"]
    for name, folder in result["robots"].items():
        lines.append(f"Move to {name}, and there:  vla robot --server HOST:5570 --keys {shlex.quote(folder)} ...")
    return "\n".join(lines)
