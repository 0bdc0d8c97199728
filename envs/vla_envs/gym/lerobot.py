"""LeRobot's environment configs, built and processed by LeRobot itself. They bring torch into the robot's process."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from vla_envs.gym.known import pusht_mode, size_options
from vla_envs.gym.packages import free_renderers, require
from vla_envs.gym.traits import Env, Maker, Traits, explained
from vla_runtime.common import extras, tables
from vla_runtime.common.encoding import read_text
from vla_runtime.contracts import Axis, Floats, PolicySpec
from vla_runtime.errors import InputError

PREFIX = "lerobot/"
PACKAGES = {  # of the types that may also be named without the prefix
    "aloha": "gym_aloha",
    "libero": "libero",
    "libero_plus": "libero",
    "metaworld": "metaworld",
    "pusht": "gym_pusht",
}
STATE_KEY, OPEN = "observation.state", -1.0
NOT_FROM_A_FILE = ("trust_remote_code", "server")  # a file may have come with a stranger's checkpoint
FILLED_IN_BY_LEROBOT = ("features", "features_map")


def prepare_file(file: str, options: Mapping[str, Any]) -> Maker:
    """From an environment's config as JSON, or a train_config.json that holds one."""
    text = read_text(file, tables.MAX_FILE_BYTES)
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}).") from error
    saved = table.get("env", table) if isinstance(table, dict) else None
    if not isinstance(saved, dict) or not isinstance(saved.get("type"), str):
        raise InputError(f'{file} names no environment: it needs a "type", or an "env" with one.')
    return prepare(saved.pop("type"), options, saved)


def prepare(kind: str, options: Mapping[str, Any], saved: Mapping[str, Any]) -> Maker:
    extras.require("lerobot")
    require(PACKAGES.get(kind, ""))
    import draccus
    from lerobot.envs import EnvConfig
    from lerobot.utils.import_utils import register_third_party_plugins

    register_third_party_plugins()
    known = EnvConfig.get_known_choices()
    if kind not in known:
        raise InputError(f"LeRobot has no environment {kind!r}. Choose {', '.join(sorted(known))}.")
    fields = [field.name for field in dataclasses.fields(known[kind])]
    tables.check_keys(options, fields, of=f" for {PREFIX}{kind}")
    usable = {key: saved[key] for key in fields if key in saved and key not in NOT_FROM_A_FILE + FILLED_IN_BY_LEROBOT}
    if left := [key for key, value in saved.items() if value and key not in (*usable, *FILLED_IN_BY_LEROBOT)]:
        logging.getLogger(__name__).warning("Not taken from the file: %s.", ", ".join(left))

    def configured(chosen: Mapping[str, Any]) -> Any:
        with explained(f"The options do not fit {PREFIX}{kind}"):
            config = draccus.decode(known[kind], {**chosen, **usable, **options})
            config.sim_settings()
        return config

    def make(policy: PolicySpec | None) -> tuple[Env, Traits]:
        chosen: dict[str, Any] = {key: value for key, value in size_options(policy).items() if key in fields}
        if kind == "pusht" and pusht_mode(policy) != "state":  # LeRobot takes no bare array
            chosen["obs_type"] = pusht_mode(policy)
        env = Suite(configured(chosen), policy)
        return env, env.traits()

    configured({})
    return make


class Suite(gymnasium.Env[dict[str, Any], Floats]):
    """With n tasks, seed s plays task s % n, and in LIBERO its initial state s // n."""

    def __init__(self, config: Any, policy: PolicySpec | None) -> None:
        from lerobot.envs import make_env

        self._tasks = [env for group in make_env(config).values() for env in group.values()]
        self._config, self._playing = config, self._tasks[0]
        self._before, self._after = config.get_env_processors()
        self._descriptor = descriptor = self._playing.descriptor
        self.metadata, self.observation_space = {"render_fps": descriptor.fps}, descriptor.observation_space()
        self.action_space = descriptor.action_space()
        if self._after.steps and policy is not None:  # which may turn the policy's actions into others
            self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(policy.action_names),))

    def traits(self) -> Traits:
        state = next((feature.names for feature in self._descriptor.features if feature.name == STATE_KEY), ())
        names = () if self._after.steps else self._descriptor.action_feature.names
        axes = tuple(_axis(name, self._descriptor.control_mode) for name in names)
        traits = Traits(axes=axes, state=STATE_KEY, state_names=tuple(state))
        return dataclasses.replace(traits, task=self._default_task() or traits.task)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        from lerobot.envs import make_task_env

        repeat, index = divmod(seed or 0, len(self._tasks))
        if self._tasks[index] is not self._playing:
            self._playing.close()  # one at a time: each holds a scene and an OpenGL context
            free_renderers()
            if (chosen := self._tasks[index]).closed:
                self._tasks[index] = make_task_env(self._config, chosen.task_group, chosen.task_id)
            self._playing = self._tasks[index]
        self._playing.call("_max_episode_steps")  # builds the simulator
        for world in getattr(self._playing, "_envs", ()):
            if hasattr(world, "init_state_id"):  # left alone, it counts resets, and a seed would not repeat
                world.init_state_id = repeat
        self._before.reset()
        self._after.reset()
        observation, info = self._playing.reset(seed=seed)
        return self._processed(observation, info), {} if self._default_task() else {"task": info["task"][0]}

    def step(self, action: Floats) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        from lerobot.envs import prepare_canonical_observation

        actions = action[None]
        if self._after.steps:
            actions = self._after(prepare_canonical_observation({"action": actions}))["action"].cpu().numpy()
        observation, rewards, terminated, truncated, info = self._playing.step(actions)
        success = {"is_success": info["is_success"][0]}
        return self._processed(observation, info), rewards[0], terminated[0], truncated[0], success

    def close(self) -> None:
        for task in self._tasks:
            task.close()
        free_renderers()

    def _default_task(self) -> str | None:
        """An instruction that the config supplies, and not the simulator, gives way to the user's."""
        instruction: str | None = self._config.sim_settings().get("kwargs", {}).get("instruction")
        return instruction

    def _processed(self, batch: dict[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
        from lerobot.envs import prepare_canonical_observation

        if not self._before.steps:
            return {key: values[0] for key, values in batch.items()}
        tensors = self._before(prepare_canonical_observation(batch) | {"task": list(info["task"])})
        arrays = {key: value[0].cpu().numpy() for key, value in tensors.items() if key.startswith("observation.")}
        return {key: _as_bytes(key, value) if "image" in key else value for key, value in arrays.items()}


def _as_bytes(key: str, picture: Floats) -> Any:
    """[3, height, width] from 0 to 1 -> uint8, which is how pictures travel."""
    levels = np.rint(picture * 255)
    if levels.min() < 0 or levels.max() > 255:
        raise InputError(f"The env processors take {key} outside 0 to 1. Normalise it in the policy's processors.")
    return levels.astype(np.uint8).transpose(1, 2, 0)


def _axis(name: str, control_mode: str) -> Axis:
    """Unbounded, as LeRobot sends them."""
    if name == "gripper.command":  # an effort, in robosuite and Meta-World
        return Axis(name, -math.inf, math.inf, "gripper", start=OPEN)
    if "gripper" in name or name.endswith(".mode"):
        return Axis(name, -math.inf, math.inf, "gripper")
    return Axis(name, -math.inf, math.inf, "delta" if control_mode == "delta" else "position")
