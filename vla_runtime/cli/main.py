"""Parses the command line, runs a command, and turns a user's mistake into a line or two."""

import argparse
import contextlib
import io
import json
import logging
import os
import re
import signal
import sys
from typing import Any, NoReturn

from vla_runtime.cli import bench, compare, fleet, generate, inspect, keys, replay, robot, rollout, serve, train
from vla_runtime.errors import DecodeError, EngineError, InputError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line feed.


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when an option is added

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def make_parser() -> Parser:
    parser = Parser(prog="vla", description="Run vision-language-action policies in real time.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (rollout, compare, replay, generate, serve, robot, fleet, inspect, keys, train, bench):
        command.register(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    run, show, as_json = options.pop("run"), options.pop("show"), options.pop("json")

    logging.basicConfig(format="warning: %(message)s")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # These end a run as tidily as Ctrl-C does.
    for ending in (getattr(signal, name, signal.SIGTERM) for name in ("SIGTERM", "SIGHUP", "SIGQUIT")):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    if isinstance(stdout := sys.stdout, io.TextIOWrapper) and stdout.errors in ("strict", "surrogateescape"):
        stdout.reconfigure(errors="backslashreplace")  # a terminal that cannot show a name must not lose the result
    try:
        # Standard output carries the result alone, whatever a user's policy or simulator prints.
        with contextlib.redirect_stdout(sys.stderr):
            result = run(options, None if as_json else stdout)
        if result is not None and (text := json.dumps(result) if as_json else show(result)):
            print(text, flush=True)
        if result is not None and result.get("failure"):
            _complain(f"error: {result['failure']}")
            return 1
    except (InputError, DecodeError) as error:
        return _fail(f"error: {error}", error, 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())  # or the flush at exit fails again
        return 141
    except (EngineError, OSError) as error:
        return _fail(f"error: {error}", error, 1)
    except KeyboardInterrupt as error:
        return _fail("Interrupted.", error, 130)
    return 0


def _fail(message: str, error: BaseException, status: int) -> int:
    _complain(message, *getattr(error, "__notes__", ()))
    return status


def _complain(*lines: str) -> None:
    """An error may quote a dataset, a checkpoint or a robot, whose text must not steer the terminal."""
    print(CONTROL_CHARACTERS.sub(" ", "\n".join(lines)), file=sys.stderr)
