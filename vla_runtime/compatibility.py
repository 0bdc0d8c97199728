"""Checks that a robot, and what it sends, are what a policy was trained on."""

import numpy as np

from vla_runtime.contracts import ChunkRequest, PolicySpec, RobotSpec
from vla_runtime.errors import InputError


def check_robot(policy: PolicySpec, robot: RobotSpec) -> None:
    """The robot may have more cameras than the policy reads."""
    cameras = robot.cameras
    if cameras.keys() >= policy.cameras.keys():
        cameras = {name: cameras[name] for name in policy.cameras}
    sides = {
        "rate in Hz": (policy.rate_hz, robot.rate_hz),
        "axes": (list(policy.action_names), [axis.name for axis in robot.axes]),
        "state": (list(policy.state_names), list(robot.state_names)),
        "cameras": tuple({name: tuple(shape) for name, shape in side.items()} for side in (policy.cameras, cameras)),
    }
    if differences := [
        f"{what}: policy {ours}, robot {theirs}" for what, (ours, theirs) in sides.items() if ours != theirs
    ]:
        raise InputError(f"The policy does not fit this robot ({'; '.join(differences)}).")


def check_request(policy: PolicySpec, request: ChunkRequest) -> None:
    observation, prefix = request.observation, request.prefix
    for name, shape in policy.cameras.items():
        image = observation.images.get(name)
        if image is None or image.shape != (*shape, 3) or image.dtype != np.uint8:
            got = "nothing" if image is None else f"{image.dtype} {image.shape}"
            raise InputError(f"The camera {name!r} must give uint8 {(*shape, 3)}, and gave {got}.")
    if observation.state.shape != (len(policy.state_names),) or not np.isfinite(observation.state).all():
        raise InputError(f"The state must be {len(policy.state_names)} finite numbers, and is {observation.state}.")
    if prefix.shape[1:] != (len(policy.action_names),) or len(prefix) >= policy.chunk_steps:
        raise InputError(f"A prefix of shape {prefix.shape} does not fit chunks of {policy.chunk_steps} steps.")
    if not np.isfinite(prefix).all():
        raise InputError("The prefix holds NaN or infinity.")
