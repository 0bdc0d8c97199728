"""Turns a robot's type, `module:factory` or object into a driver."""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vla_runtime.common import extras, plugins
from vla_runtime.common.tables import check_keys
from vla_runtime.contracts import Driver, Floats, Observation, RobotSpec, Simulator
from vla_runtime.errors import DriverError, InputError, named

LEROBOT = "lerobot"  # the entry point that takes every type which has none of its own


class AlwaysOn:
    """A robot with nothing to connect, such as a simulator."""

    def __init__(self, robot: Any) -> None:
        self._robot, self.spec = robot, robot.spec
        self._unstaged: deque[str] = deque(maxlen=1)

    def stage(self, task: str) -> None:
        """A simulator that stands in for a robot gets the things that a planner's task speaks of, at its next step."""
        if isinstance(self._robot, Simulator) and callable(getattr(self._robot, "stage", None)):
            self._unstaged.append(task)

    def connect(self) -> None:
        if hasattr(self._robot, "connect"):
            self._robot.connect()

    def observe(self) -> Observation:
        observation: Observation = self._robot.observe()
        return observation

    def send_action(self, action: Floats) -> None:
        self._robot.send_action(action)
        if self._unstaged:
            with suppress(InputError):  # The task is for the policy to judge.
                self._robot.stage(self._unstaged.popleft())

    def disconnect(self, release: bool) -> None:
        if hasattr(self._robot, "disconnect"):
            self._robot.disconnect(release)


def make_driver(robot: Any, options: dict[str, Any], rate_hz: int | None = None, task: str | None = None) -> Driver:
    rate = {} if rate_hz is None else {"rate_hz": rate_hz}
    with blaming_driver("be made"):
        made = _call_factory(robot, options, rate) if isinstance(robot, str) else robot
        if isinstance(made, str) or hasattr(made, "action_features"):
            extras.require("lerobot")
            made = plugins.find("robot", LEROBOT)(made, options if isinstance(made, str) else {}, **rate)
        if isinstance(robot, str) and plugins.is_named("env", robot) and isinstance(made, Simulator):
            with suppress(InputError):  # The task is for the policy to judge.
                made.reset(0, task)  # Its scene then holds the things that the task speaks of.
    if not (isinstance(getattr(made, "spec", None), RobotSpec) and {"observe", "send_action"} <= set(dir(made))):
        raise InputError(
            f"{robot} gave a {type(made).__name__}, which is not a robot. "
            "It needs spec (a RobotSpec), observe and send_action."
        )
    if rate_hz not in (None, made.spec.rate_hz):
        raise InputError(f"This driver runs at {made.spec.rate_hz} Hz, and takes no rate_hz.")
    return made if isinstance(made, Driver) else AlwaysOn(made)


@contextmanager
def blaming_driver(doing: str) -> Iterator[None]:
    try:
        yield
    except (InputError, DriverError):
        raise
    except Exception as error:  # a driver may raise anything
        raise DriverError(f"The robot's driver could not {doing} ({named(error)}).") from error


def _call_factory(ref: str, options: dict[str, Any], rate: dict[str, int]) -> Any:
    """Gives the name back if it is for LeRobot to look up."""
    kind: plugins.Kind = "env" if plugins.is_named("env", ref) else "robot"
    if kind == "env":
        extras.require("sim")
    elif ref == LEROBOT or not (":" in ref or plugins.is_named("robot", ref)):
        return ref
    factory = plugins.find(kind, ref)
    signature = inspect.signature(factory)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        check_keys(options, list(signature.parameters), "options.")
    arguments = (rate if "rate_hz" in signature.parameters else {}) | options
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot make the robot {ref!r} ({error}). Give it with --option KEY=VALUE.") from error
    return factory(**arguments)
