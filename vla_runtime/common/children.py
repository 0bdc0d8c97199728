"""Child processes that answer their parent in lines of JSON, and notice however it ends.

A child's standard input is its lifeline: the system closes that pipe when the parent ends, even by SIGKILL.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from subprocess import PIPE, Popen
from typing import Any


def start_child(module: str, orders: object = None, environment: Mapping[str, str] | None = None) -> Popen[bytes]:
    """Runs a module that makes a `Parent`. The orders are plain data, and other users can read them in `ps`."""
    # With -P, no file in the working folder can shadow a package.
    command = [sys.executable, "-P", "-m", module, json.dumps(orders)]
    # The child has its own session, so Ctrl-C reaches only the parent, which decides what ends first.
    return Popen(command, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True)


def read_answer(child: Popen[bytes]) -> dict[str, Any] | None:
    """Waits for the child's next answer. Returns None if the child ends without one."""
    assert child.stdout is not None
    line = child.stdout.readline()
    return json.loads(line) if line else None


class Parent:
    """A child's view of the process that called `start_child`."""

    def __init__(self) -> None:
        self.orders: Any = json.loads(sys.argv[1])
        self._answers = os.fdopen(os.dup(1), "w")
        # Whatever a library or a policy prints goes to standard error, where it cannot pass for an answer.
        os.dup2(2, 1)

    def answer(self, **fields: object) -> None:
        print(json.dumps(fields), file=self._answers, flush=True)


def end_with_parent(lifeline: Connection | None = None, clean_up: Callable[[], None] | None = None) -> threading.Thread:
    """Starts a thread that ends this process, whatever it is doing, once the lifeline closes.

    The lifeline is standard input, unless a worker of `multiprocessing`, which has none, gives its own.
    """

    def watch() -> None:
        if lifeline is None:
            os.read(0, 1)
        else:
            lifeline.poll(None)
        if clean_up is not None:
            clean_up()
        os._exit(0)

    watcher = threading.Thread(target=watch, name="vla-lifeline", daemon=True)
    watcher.start()
    return watcher


def lower_priority(niceness: int) -> None:
    """On a busy machine, the control loop must run before its children do."""
    if hasattr(os, "nice"):
        os.nice(niceness)
