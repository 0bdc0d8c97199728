"""A Gymnasium environment as a simulator that fits one policy."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
from gymnasium import spaces

from vla_envs.gym.axes import adopted, declared_axes, with_kinds
from vla_envs.gym.mapping import SCENE, STATE, match, vectors_read
from vla_envs.gym.observations import INFO, RENDER, Selection, as_rgb, flatten, is_numbers, is_picture
from vla_envs.gym.traits import Env, Settings, Traits, explained
from vla_runtime.common.compatibility import STAND_IN_RATE_HZ, names_of_scene
from vla_runtime.contracts import Floats, Image, Observation, PolicySpec, RobotSpec
from vla_runtime.control.safety import STAYING
from vla_runtime.errors import InputError

MAX_TICKS = 10_000  # for an environment that declares no limit
MAX_ASPECT_ERROR = 0.02
SUCCESS_KEYS = ("is_success", "success", "succeed")
TASK_KEYS = ("task_description", "language_instruction", "instruction", "prompt", "task")


class GymSimulator:
    """An episode ends at its first success, as LeRobot's evaluation counts it. It starts out reset with seed 0."""

    def __init__(
        self, env: Env, traits: Traits, settings: Settings, mapping: Mapping[str, str], policy: PolicySpec | None
    ) -> None:
        self._env, self._default_task, self._overruled = env, traits.task, False
        self._outcome: str | None = None
        self._max_ticks = settings.max_ticks or getattr(env.spec, "max_episode_steps", None) or MAX_TICKS
        axes, rate_hz = declared_axes(env.action_space, traits, policy), _rate_hz(env, traits, settings, policy)
        self._begin(0, None)
        self._sources = sources = match(policy, self._table, mapping)

        known = {traits.state or "": traits.state_names}
        state_names = sources.state.names(self._table, known)
        scene_names = names_of_scene(len(sources.scene.numbers(self._table)))
        if policy is not None:
            read = vectors_read(policy)
            state_names, scene_names = adopted(state_names, read[STATE], STATE), read[SCENE]
        named = all(axis.name in state_names for axis in axes)
        self._positions, self._measured = self._measures(traits, settings, [a.name for a in axes], state_names)
        self._axes = with_kinds(axes, settings, self._measured, named)
        self.spec = RobotSpec(
            rate_hz=rate_hz,
            axes=(),
            state_names=state_names + scene_names,
            cameras={name: self._camera_shape(name, policy, settings.stretch) for name in sources.cameras},
        )
        self._measure_starts()
        if traits.expert is not None:
            self.expert_action = traits.expert

    def reset(self, seed: int, task: str | None = None) -> None:
        if self.rewards or self._begun != (seed, task):  # a reset may rebuild a whole scene
            self._begin(seed, task)
            self._measure_starts()
        if task is not None and self._task() != task and not self._overruled:
            self._overruled = True
            logging.getLogger(__name__).warning("--task is not used: the environment sets it (%r).", self._task())

    def observe(self) -> Observation:
        images = {name: _resized(self._picture(name), shape) for name, shape in self.spec.cameras.items()}
        state = np.concatenate([self._sources.state.numbers(self._table), self._sources.scene.numbers(self._table)])
        return Observation(images=images, state=state, task=self._task())

    def send_action(self, action: Floats) -> None:
        if np.shape(action) != (len(self._axes),) or not np.isfinite(action).all():
            raise InputError(f"An action is {len(self._axes)} finite numbers, not {action}.")
        if self._outcome is not None:  # the hold that ends every episode: an environment may not step past its end
            return
        with explained("The environment could not take a step"):
            command = spaces.unflatten(self._env.action_space, np.array(action))
            observation, reward, terminated, truncated, info = self._env.step(command)
        self._take(observation, info)
        self.rewards.append(float(reward))
        verdicts = [bool(np.all(info[key])) for key in SUCCESS_KEYS if key in info]
        if any(verdicts):
            self._outcome = "success"
        elif terminated or truncated or len(self.rewards) >= self._max_ticks:
            failure = info.get("outcome") if isinstance(info.get("outcome"), str) else None
            self._outcome = (failure or ("failure" if terminated else "timeout")) if verdicts else "ended"

    def outcome(self) -> str | None:
        return self._outcome

    def render(self) -> Image:
        """What the environment draws, or else one of its cameras."""
        camera = next((value for value in self._table.values() if is_picture(value)), None)
        if RENDER not in self._table and camera is not None:
            return as_rgb(camera)
        return as_rgb(self._drawn())

    def close(self) -> None:
        self._env.close()

    def _begin(self, seed: int, task: str | None) -> None:
        space = self._env.observation_space
        takes_task = task is not None and isinstance(space, spaces.Dict) and "task" in space.spaces
        with explained("The environment could not be reset"):
            observation, info = self._env.reset(seed=seed, **({"options": {"task": task}} if takes_task else {}))
        self._take(observation, info)
        self._episode_task = _text(info) or self._attribute_task() or task or self._default_task
        self._outcome = None
        self.rewards: list[float] = []
        self._begun = seed, task

    def _take(self, observation: Any, info: Mapping[str, Any]) -> None:
        self._table = flatten(observation) | flatten(info, INFO.removesuffix("."))
        if self._env.render_mode == "rgb_array":
            self._table.setdefault(RENDER, None)  # drawn when it is read, which most ticks never do

    def _drawn(self) -> Any:
        if RENDER not in self._table:
            raise InputError("The environment draws no pictures: it has no render_mode rgb_array.")
        if self._table[RENDER] is None:
            with explained("The environment could not draw a picture"):
                self._table[RENDER] = as_rgb(np.asarray(self._env.render()))
        return self._table[RENDER]

    def _picture(self, camera: str) -> Image:
        selection = self._sources.cameras[camera]
        if selection.keys == (RENDER,):
            self._drawn()
        return selection.picture(self._table)

    def _camera_shape(self, camera: str, policy: PolicySpec | None, stretch: bool) -> tuple[int, int]:
        height, width, colours = self._picture(camera).shape
        if not height * width or colours != 3:
            raise InputError(f"--map leaves no RGB picture for {camera!r}, but {height}x{width}x{colours} values.")
        if policy is None or not all(wanted := policy.cameras[camera]):
            return height, width
        if abs(height * wanted[1] / (width * wanted[0]) - 1) > MAX_ASPECT_ERROR and not stretch:
            raise InputError(
                f"The policy's {camera} is {wanted[0]}x{wanted[1]}, and the environment's is {height}x{width}. Set its "
                "size, crop it with --map, or pass --env-option vla.stretch=true if the policy was trained on that."
            )
        return wanted[0], wanted[1]

    def _measures(
        self, traits: Traits, settings: Settings, axis_names: list[str], state_names: tuple[str, ...]
    ) -> tuple[Selection, dict[int, int]]:
        """What measures the axes, and each measured axis's index in it."""
        in_order = {index: index for index in range(len(axis_names))}
        if (text := settings.positions or traits.positions) is not None:
            selection = Selection.parse(text, self._table)
            numeric = all(is_numbers(self._table[key]) for key in selection.keys)
            if not numeric or len(selection.numbers(self._table)) != len(axis_names):
                raise InputError(f"vla.positions must give one number for each of the {len(axis_names)} axes.")
            return selection, in_order
        selection = self._sources.state
        if traits.axes and traits.state is not None and traits.state in self._table:
            selection, state_names = Selection.of(traits.state), traits.state_names
            axis_names = [axis.name for axis in traits.axes]
        elif not state_names and "agent_pos" in self._table:
            selection = Selection.of("agent_pos")
        by_name = {index: state_names.index(name) for index, name in enumerate(axis_names) if name in state_names}
        return selection, by_name or (in_order if len(selection.numbers(self._table)) == len(axis_names) else {})

    def _measure_starts(self) -> None:
        positions, axes = self._positions.numbers(self._table), list(self._axes)
        for index, column in self._measured.items():
            if axes[index].kind in STAYING and axes[index].start is None:
                axes[index] = replace(axes[index], start=float(positions[column]))
        self.spec = replace(self.spec, axes=tuple(axes))

    def _task(self) -> str:
        return _text(self._table) or self._episode_task

    def _attribute_task(self) -> str | None:
        with suppress(AttributeError):
            return _text({"task": self._env.get_wrapper_attr("task_description")})
        return None


def _text(table: Mapping[str, Any]) -> str | None:
    return next((str(table[key]) for key in TASK_KEYS if isinstance(table.get(key), str) and table[key].strip()), None)


def _rate_hz(env: Env, traits: Traits, settings: Settings, policy: PolicySpec | None) -> int:
    step_s, wanted = getattr(env.unwrapped, "dt", None), policy.rate_hz if policy else 0
    drawn = round(env.metadata.get("render_fps") or 0)
    stepped = round(1 / step_s) if isinstance(step_s, float) and step_s > 0 and not (traits.axes and drawn) else 0
    own = wanted if wanted and wanted in (drawn, stepped) else drawn or stepped
    rate_hz = settings.rate_hz or own or wanted or STAND_IN_RATE_HZ
    if stepped not in (0, rate_hz) and not (settings.rate_hz or wanted):  # dt may be a step's, or only a substep's
        logging.getLogger(__name__).warning(
            "A tick is taken to be 1/%d s, but the environment's dt is 1/%d s. Choose with --env-option vla.rate_hz=N.",
            rate_hz,
            stepped,
        )
    if wanted not in (0, rate_hz):
        raise InputError(
            f"The policy was trained at {wanted} Hz, and the environment steps at {rate_hz} Hz. "
            f"If one of its steps is one step of the policy all the same, pass --env-option vla.rate_hz={wanted}."
        )
    return int(rate_hz)


def _resized(picture: Image, shape: tuple[int, int]) -> Image:
    if picture.shape[:2] == shape:
        return picture
    return np.array(PIL.Image.fromarray(picture).resize(shape[::-1], PIL.Image.Resampling.BILINEAR))
