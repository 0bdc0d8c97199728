"""The operator's end of an engine's HTTP address. It needs only the base install."""

import getpass
import json
import os
import socket
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vla_runtime.common import plugins
from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.encoding import printable
from vla_runtime.control.goals import check_goal
from vla_runtime.errors import EngineError, InputError, named
from vla_runtime.protocol.keys import check_name

DEFAULT_HTTP = "127.0.0.1:8000"
KEY_VARIABLE = "VLA_OPERATOR_KEY"
ORDER_S = 2.0  # An order is confirmed within this time, or fails.
ANSWER_S = 0.1  # Of that time, so much is left for the server's answer to come back.
STATUS_S = 5.0


class FleetClient:
    """An order returns once its robot has confirmed it.

    It raises InputError if the order is refused, and EngineError if it is not confirmed within 2 s. An order that has
    failed is never carried out later.
    """

    def __init__(self, http: str = DEFAULT_HTTP, *, operator_key: str | None = None) -> None:
        """The key is $VLA_OPERATOR_KEY by default."""
        self._address = Address.parse(http, "http")
        self._headers = {"Content-Type": "application/json"}
        if key := operator_key or os.environ.get(KEY_VARIABLE):
            self._headers["Authorization"] = f"Bearer {checked_key(key)}"

    def status(self) -> dict[str, Any]:
        """It has `robots`, `policies`, the engine's `load` and `trouble`, and recent `events`."""
        return self._call("/fleet", None, STATUS_S)

    def set_task(self, name: str, task: str) -> dict[str, Any]:
        """This, `set_goal`, `pause` and `resume` give the robot's status."""
        check_task(task)
        return self._order_robot(name, "task", task=task)

    def set_goal(self, name: str, goal: str) -> dict[str, Any]:
        """The robot holds until its planner has chosen the first task. A later `set_task` ends the goal."""
        check_goal(goal)
        return self._order_robot(name, "goal", goal=goal)

    def pause(self, name: str) -> dict[str, Any]:
        return self._order_robot(name, "pause")

    def resume(self, name: str) -> dict[str, Any]:
        return self._order_robot(name, "resume")

    def pause_all(self) -> list[dict[str, Any]]:
        """It pauses all that it can, and then raises EngineError if any robot is left, as one without a name is."""
        robots: list[dict[str, Any]] = self._order("/fleet/pause", {})["robots"]
        return robots

    def swap(self, policy: str, ref: str | Path) -> dict[str, Any]:
        """Returns when the robots have changed over. Interrupting it calls the swap off.

        A folder is one on the engine's machine. On loopback, a relative one is looked for here first.
        """
        ref = str(ref)
        if self._address.is_loopback and not plugins.is_named("policy", ref) and os.path.isdir(ref):  # noqa: PTH112
            ref = str(Path(ref).absolute())
        return self._call("/fleet/swap", {"policy": policy, "ref": ref, "by": _who()}, None)

    def _order_robot(self, name: str, action: str, **body: str) -> dict[str, Any]:
        if not name.startswith("#"):  # The engine says why a robot without a name takes no orders.
            check_name(name)
        robot: dict[str, Any] = self._order(f"/fleet/robots/{quote(name, safe='')}/{action}", body)["robots"][0]
        return robot

    def _order(self, path: str, body: dict[str, str]) -> dict[str, Any]:
        """The server's clock was read before its answer came, so the expiry is no later than our own deadline."""
        deadline_s = time.monotonic() + ORDER_S
        clock_s = self._call("/fleet/clock", None, ORDER_S)["clock_s"]
        left_s = max(deadline_s - time.monotonic(), 0.001)
        return self._call(path, {**body, "by": _who(), "expires_s": clock_s + left_s - ANSWER_S}, left_s)

    def _call(self, path: str, body: dict[str, Any] | None, timeout_s: float | None) -> dict[str, Any]:
        try:
            with closing(
                HTTPConnection(self._address.host, self._address.port, timeout=timeout_s or STATUS_S)
            ) as connection:
                connection.request(
                    "GET" if body is None else "POST", path, None if body is None else json.dumps(body), self._headers
                )
                connection.sock.settimeout(timeout_s)
                reply = connection.getresponse()
                text = reply.read()
        except TimeoutError as error:
            late = "" if path == "/fleet" else " It will not carry the order out later."
            raise EngineError(f"The engine at {self._address} did not answer in time.{late}") from error
        except (OSError, HTTPException) as error:
            raise EngineError(
                f"No engine answered at {self._address} ({named(error)}). Give the address of its --http."
            ) from error
        return self._read(reply.status, text)

    def _read(self, status: int, text: bytes) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = {**json.loads(text)}
            if status == 200:
                return answer
            message = printable(str(answer["error"]["message"]))
            code = answer["error"]["code"]
        except (ValueError, KeyError, TypeError):
            raise EngineError(f"{self._address} is not an engine's --http address (HTTP {status}).") from None
        if status == 404 and code is None:
            raise InputError(f"The engine at {self._address} serves no robots, or its release has no `vla fleet`.")
        raise (EngineError if status >= 500 or code == "not_all_paused" else InputError)(message)


def checked_key(key: str) -> str:
    """It travels in a header, and is typed on phones. A file that it was read from may have left a line end."""
    key = key.strip()
    if not key or not key.isascii() or not key.isprintable():
        raise InputError("The operator's key must be of printable ASCII characters.")
    return key


def _who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = "someone"
    return f"{user}@{socket.gethostname()}"
