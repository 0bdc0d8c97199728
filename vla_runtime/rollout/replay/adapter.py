"""Makes a dataset stand for a policy's robot, or says why it cannot."""

from collections.abc import Mapping
from dataclasses import replace

from vla_runtime.common.compatibility import ENVIRONMENT_STATE, Layout, check_robot, left_open
from vla_runtime.common.resizing import Resizing, resize
from vla_runtime.contracts import Observation, PolicySpec
from vla_runtime.errors import InputError


class Adapter:
    """`layout` is the robot that the engine is told of. Its axes keep the dataset's order."""

    def __init__(
        self,
        policy: PolicySpec,
        recorded: Layout,
        rename_cameras: Mapping[str, str],
        resize_cameras: Resizing | None,
    ) -> None:
        self._resizing = resize_cameras
        self._recorded_cameras = _recorded_cameras(recorded, rename_cameras)
        cameras = {name: recorded.cameras[old] for name, old in self._recorded_cameras.items()}
        if resize_cameras is not None:
            # A policy that takes any size says (0, 0), and gets the dataset's own.
            cameras |= {name: size for name, size in policy.cameras.items() if any(size) and name in cameras}
        layout = replace(recorded, cameras=cameras, state_names=_state_for(policy, recorded))
        self.layout = _with_trusted_names(policy, layout)
        try:
            self.spec = check_robot(policy, self.layout)
        except InputError as error:
            raise InputError(f"{error}\nThe dataset stands for the robot. {_remedy(policy, self.layout)}") from error
        unnamed = replace(policy, action_names=layout.action_names)
        if policy.state_names:
            unnamed = replace(unnamed, state_names=layout.state_names)
        # This is what the policy or the dataset does not say, so that it could not be compared.
        self.unchecked = list(dict.fromkeys(left_open(policy) + left_open(unnamed)))

    @property
    def axis_names(self) -> list[str]:
        return [name or f"action.{column}" for column, name in enumerate(self.spec.action_names)]

    def __call__(self, recorded: Observation) -> Observation:
        """What a robot would send: only the policy's cameras, under its names and in its sizes."""
        images = {}
        for name, size in self.spec.cameras.items():
            image = recorded.images[self._recorded_cameras[name]]
            images[name] = image if self._resizing is None else resize(image, size, self._resizing)
        state = recorded.state[: len(self.layout.state_names)]
        return Observation(images=images, state=state, task=recorded.task)


def _recorded_cameras(recorded: Layout, renamed: Mapping[str, str]) -> dict[str, str]:
    """The policy's name for each camera -> the dataset's."""
    if unknown := [name for name in renamed if name not in recorded.cameras]:
        known = ", ".join(map(repr, recorded.cameras)) or "none"
        raise InputError(f"The dataset has no camera {unknown[0]!r} to rename. It has: {known}.")
    names = {renamed.get(name, name): name for name in recorded.cameras}
    if len(names) < len(recorded.cameras):
        raise InputError(f"Two of the cameras {list(recorded.cameras)} would have the same name. Rename the other too.")
    return names


def _state_for(policy: PolicySpec, recorded: Layout) -> tuple[str, ...]:
    """A dataset may end its state with values of the scene, which most policies do not read."""
    without_scene = tuple(name for name in recorded.state_names if not name.startswith(ENVIRONMENT_STATE))
    if len(policy.state_names) == len(without_scene) and recorded.state_names[: len(without_scene)] == without_scene:
        return without_scene
    return recorded.state_names


def _with_trusted_names(policy: PolicySpec, recorded: Layout) -> Layout:
    """Values that the dataset does not name are taken to be in the policy's order, unless its others are not."""
    action_names = _filled(recorded.action_names, policy.action_names)
    state_names = _filled(recorded.state_names, policy.state_names)
    for names, wanted in ((action_names, policy.action_names), (state_names, policy.state_names)):
        if names != wanted and sorted(names) == sorted(wanted):
            return recorded
    return replace(recorded, action_names=action_names, state_names=state_names)


def _filled(names: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) != len(wanted):
        return names
    return tuple(name or other for name, other in zip(names, wanted, strict=True))


def _remedy(policy: PolicySpec, dataset: Layout) -> str:
    if policy.rate_hz not in (0, dataset.rate_hz):
        return f"Replay one that was recorded at {policy.rate_hz} Hz."
    lacks_a_camera = not dataset.cameras.keys() >= policy.cameras.keys()
    if lacks_a_camera and dataset.cameras and len(dataset.action_names) == len(policy.action_names):
        return "If it has the camera under another name, give --rename-camera DATASET'S=POLICY'S."
    return "Replay one with the axes, state and cameras that `vla inspect` lists for the policy."
