"""Checks that a robot, and what it sends, are what a policy was trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from vla_runtime.common.encoding import is_utf8
from vla_runtime.contracts import ChunkRequest, Observation, PolicySpec, RobotSpec
from vla_runtime.errors import InputError

STAND_IN_RATE_HZ, STAND_IN_CAMERA = 30, (224, 224)
ENVIRONMENT_STATE = "environment_state."  # begins the names of state values that describe the scene, not the robot
MAX_TASK_CHARACTERS = 2000
MAX_RATE_HZ = 10_000
MAX_CAMERA_SIDE = 4096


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
    if not is_utf8(task):
        raise InputError("The task is not valid UTF-8. Check your terminal's encoding.")


def check_robot(policy: PolicySpec, robot: RobotSpec | Layout) -> PolicySpec:
    """Gives `policy` with all that it leaves open taken from the robot, and with its names in the robot's order.

    The robot may have more cameras than the policy reads.
    """
    if policy.deltas and isinstance(robot, RobotSpec) and not any(a.kind in ("delta", "velocity") for a in robot.axes):
        raise InputError(
            "The policy's actions are deltas, and this robot's axes take positions. "
            "If it was trained on positions, serve it with --policy-option deltas=false."
        )
    robot = Layout.of(robot) if isinstance(robot, RobotSpec) else robot
    cameras = robot.cameras
    if cameras.keys() >= policy.cameras.keys():
        cameras = {name: cameras[name] for name in policy.cameras}
    if _is_reordering(policy, robot):
        policy = replace(policy, action_names=robot.action_names, state_names=robot.state_names)
    policy = replace(
        policy,
        rate_hz=policy.rate_hz or robot.rate_hz,
        action_names=_completed(policy.action_names, robot.action_names),
        state_names=_completed(policy.state_names, robot.state_names) or robot.state_names,
        cameras={name: own if any(own) else cameras.get(name, own) for name, own in policy.cameras.items()},
    )
    sides = {
        "rate in Hz": (policy.rate_hz, robot.rate_hz),
        "axes": (_listed(policy.action_names), _listed(robot.action_names)),
        "state": (_listed(policy.state_names), _listed(robot.state_names)),
        "cameras": tuple(
            {name: tuple(shape) if any(shape) else "any size" for name, shape in side.items()}
            for side in (policy.cameras, cameras)
        ),
    }
    if differences := [
        f"{what}: policy {ours}, robot {theirs}" for what, (ours, theirs) in sides.items() if ours != theirs
    ]:
        hint = " Cameras can be renamed." if cameras and cameras.keys() != policy.cameras.keys() else ""
        if any(tuple(cameras[name]) != tuple(policy.cameras[name]) for name in cameras.keys() & policy.cameras.keys()):
            hint += " A robot can resize its frames: set --resize-cameras (resize_cameras) to stretch, crop or pad."
        if any(ours != theirs for what, (ours, theirs) in sides.items() if what != "cameras") and _alike(policy, robot):
            hint += " If a LeRobot checkpoint's names or rate are stale, see its options check_names and rate_hz."
        raise InputError(f"The policy does not fit this robot ({'; '.join(differences)}).{hint}")
    if not 0 < policy.rate_hz <= MAX_RATE_HZ:
        raise InputError(f"The robot's rate must be from 1 to {MAX_RATE_HZ} Hz, not {policy.rate_hz}.")
    for name, shape in policy.cameras.items():
        if not all(0 < side <= MAX_CAMERA_SIDE for side in shape):
            raise InputError(f"The camera {name!r} must have sides of 1 to {MAX_CAMERA_SIDE} pixels, not {shape}.")
    return policy


def fitting_policy(
    served: Mapping[str, PolicySpec], name: str | None, robot_for: Callable[[PolicySpec], RobotSpec | Layout]
) -> str:
    """With no name, the one policy that fits. `robot_for` gives the robot as a policy would see it."""
    if name is not None and name not in served:
        raise InputError(f"The engine has no policy {name!r}. It has: {', '.join(served)}.")
    fitting = []
    misfits = []
    for candidate in served if name is None else [name]:
        try:
            check_robot(served[candidate], robot_for(served[candidate]))
            fitting.append(candidate)
        except InputError as error:
            misfits.append(f"{candidate}: {error}" if len(served) > 1 else str(error))
    if not fitting:
        raise InputError(" ".join(misfits) or "The engine serves no policy.")
    if len(fitting) > 1:
        raise InputError(f"Several policies fit this robot: {', '.join(fitting)}. Name one with --policy.")
    return fitting[0]


def changes_between(old: PolicySpec, new: PolicySpec) -> str:
    """In words, and empty if there are none."""
    before = vars(old)
    return ", ".join(f"{name} from {before[name]} to {own}" for name, own in vars(new).items() if own != before[name])


def left_open(policy: PolicySpec) -> tuple[str, ...]:
    """What cannot be checked against a robot."""
    known = {"rate": policy.rate_hz, "axes' order": all(policy.action_names), "state's order": all(policy.state_names)}
    return tuple(what for what, said in known.items() if not said)


def with_stand_ins(policy: PolicySpec) -> PolicySpec:
    """For running a policy with no robot."""
    cameras = {name: shape if any(shape) else STAND_IN_CAMERA for name, shape in policy.cameras.items()}
    return replace(policy, rate_hz=policy.rate_hz or STAND_IN_RATE_HZ, cameras=cameras)


def blank_observation(policy: PolicySpec, task: str) -> Observation:
    """Grey frames and a state of zeros."""
    images = {name: np.full((*shape, 3), 127, np.uint8) for name, shape in with_stand_ins(policy).cameras.items()}
    return Observation(images=images, state=np.zeros(len(policy.state_names), np.float32), task=task)


def names_of_scene(width: int) -> tuple[str, ...]:
    return tuple(f"{ENVIRONMENT_STATE}{index}" for index in range(width))


def replan_ticks(policy: PolicySpec) -> int:
    """An asynchronous robot asks for a chunk this often, and the engine counts on that."""
    return max(min(policy.replan_steps, policy.chunk_steps // 2), 1)


def _is_reordering(policy: PolicySpec, robot: Layout) -> bool:
    """Only if the policy names everything: an unnamed state would stay in an order that is known to be in doubt."""
    pairs = (policy.action_names, robot.action_names), (policy.state_names or robot.state_names, robot.state_names)
    return all(all(ours) and len(set(ours)) == len(ours) and sorted(ours) == sorted(theirs) for ours, theirs in pairs)


def _alike(policy: PolicySpec, robot: Layout) -> bool:
    """In their widths, and not merely in another order."""
    pairs = (policy.action_names, robot.action_names), (policy.state_names, robot.state_names)
    return all(len(ours) == len(theirs) and (ours == theirs or set(ours) != set(theirs)) for ours, theirs in pairs)


def _completed(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(own or other for own, other in zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else ours


def _listed(names: tuple[str, ...]) -> list[str] | str:
    return list(names) if any(names) or not names else f"{len(names)} unnamed values"


def check_observation(reader: PolicySpec | RobotSpec, observation: Observation) -> None:
    for name, shape in reader.cameras.items():
        image = observation.images.get(name)
        if image is None or image.shape != (*shape, 3) or image.dtype != np.uint8:
            got = "nothing" if image is None else f"{image.dtype} {image.shape}"
            raise InputError(f"The camera {name!r} must give uint8 {(*shape, 3)}, and gave {got}.")
    if observation.state.shape != (len(reader.state_names),) or not np.isfinite(observation.state).all():
        raise InputError(f"The state must be {len(reader.state_names)} finite numbers, and is {observation.state}.")


def check_request(policy: PolicySpec, request: ChunkRequest) -> None:
    if len(request.history) != policy.history_ticks:
        raise InputError(f"The policy reads {policy.history_ticks} earlier observations, not {len(request.history)}.")
    for observation in (*request.history, request.observation):
        check_observation(policy, observation)
    prefix = request.prefix
    if prefix.shape[1:] != (len(policy.action_names),) or len(prefix) >= policy.chunk_steps:
        raise InputError(f"A prefix of shape {prefix.shape} does not fit chunks of {policy.chunk_steps} steps.")
    if not np.isfinite(prefix).all():
        raise InputError("The prefix holds NaN or infinity.")
