"""Checks that a robot, and what it sends, are what a policy was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from vla_runtime.contracts import ChunkRequest, Observation, PolicySpec, RobotSpec
from vla_runtime.errors import InputError

REPLAN_TICKS = 8  # a robot asks for a chunk this often, and the engine counts on that
MAX_TASK_CHARACTERS = 2000


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a policy must know of a robot."""

    rate_hz: int
    action_names: tuple[str, ...]
    state_names: tuple[str, ...]
    cameras: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, robot: RobotSpec) -> Self:
        names = tuple(axis.name for axis in robot.axes)
        return cls(rate_hz=robot.rate_hz, action_names=names, state_names=robot.state_names, cameras=robot.cameras)


def check_task(task: str) -> None:
    if not isinstance(task, str) or not 0 < len(task.strip()) <= len(task) <= MAX_TASK_CHARACTERS:
        raise InputError(f"The task must have 1 to {MAX_TASK_CHARACTERS} characters.")
    if any("\ud800" <= character <= "\udfff" for character in task):
        raise InputError("The task is not valid UTF-8. Check your terminal's encoding.")


def check_robot(policy: PolicySpec, robot: RobotSpec | Layout) -> None:
    """The robot may have more cameras than the policy reads."""
    robot = Layout.of(robot) if isinstance(robot, RobotSpec) else robot
    cameras = robot.cameras
    if cameras.keys() >= policy.cameras.keys():
        cameras = {name: cameras[name] for name in policy.cameras}
    sides = {
        "rate in Hz": (policy.rate_hz, robot.rate_hz),
        "axes": (list(policy.action_names), list(robot.action_names)),
        "state": (list(policy.state_names), list(robot.state_names)),
        "cameras": tuple({name: tuple(shape) for name, shape in side.items()} for side in (policy.cameras, cameras)),
    }
    if differences := [
        f"{what}: policy {ours}, robot {theirs}" for what, (ours, theirs) in sides.items() if ours != theirs
    ]:
        hint = " Cameras can be renamed." if cameras and cameras.keys() != policy.cameras.keys() else ""
        raise InputError(f"The policy does not fit this robot ({'; '.join(differences)}).{hint}")


def check_observation(reader: PolicySpec | RobotSpec, observation: Observation) -> None:
    for name, shape in reader.cameras.items():
        image = observation.images.get(name)
        if image is None or image.shape != (*shape, 3) or image.dtype != np.uint8:
            got = "nothing" if image is None else f"{image.dtype} {image.shape}"
            raise InputError(f"The camera {name!r} must give uint8 {(*shape, 3)}, and gave {got}.")
    if observation.state.shape != (len(reader.state_names),) or not np.isfinite(observation.state).all():
        raise InputError(f"The state must be {len(reader.state_names)} finite numbers, and is {observation.state}.")


def check_request(policy: PolicySpec, request: ChunkRequest) -> None:
    check_observation(policy, request.observation)
    prefix = request.prefix
    if prefix.shape[1:] != (len(policy.action_names),) or len(prefix) >= policy.chunk_steps:
        raise InputError(f"A prefix of shape {prefix.shape} does not fit chunks of {policy.chunk_steps} steps.")
    if not np.isfinite(prefix).all():
        raise InputError("The prefix holds NaN or infinity.")
