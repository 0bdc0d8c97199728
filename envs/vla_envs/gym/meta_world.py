"""One Meta-World task, seen as LeRobot's checkpoints saw it. It draws only the pictures that are read."""

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vla_envs.gym.known import size_options
from vla_envs.gym.mapping import SCENE
from vla_envs.gym.packages import free_renderers, require
from vla_envs.gym.traits import Env, Maker, Traits
from vla_runtime.common import tables
from vla_runtime.contracts import Axis, Floats, Image, PolicySpec
from vla_runtime.errors import InputError

ID = re.compile(r"meta-?world(?:[/-](.*))?", re.IGNORECASE)
ONE_TASK_IDS = ("", "MT1", "goal_observable", "goal_hidden")  # the package's own, which take the task as env_name
CORNER_CAMERA, CORNER_CAMERA_POSITION = "corner2", (0.75, 0.075, 0.7)
STATE_NAMES = ("eef.x", "eef.y", "eef.z", "gripper.opening")
AXES = (
    *(Axis(f"eef.delta.{name}", -1, 1, "delta") for name in "xyz"),
    Axis("gripper.command", -1, 1, "gripper", start=-1),  # an effort: at zero its grip would slacken
)


@dataclass(frozen=True, kw_only=True)
class Options:
    env_name: str
    camera_name: str = CORNER_CAMERA
    height: int = 480
    width: int = 480
    max_episode_steps: int = 500
    reward_function_version: str = "v2"


def prepare(env_id: str, name: str, options: Mapping[str, Any]) -> Maker:
    """`name` is the id without its namespace."""
    require("metaworld")
    import metaworld

    given = dict(options) if name in ONE_TASK_IDS else {"env_name": name, **options}
    if "env_name" not in given or re.match(r"M[TL]\d|custom-", str(given["env_name"])):
        raise InputError(
            f"{env_id} is not one task. Name one, as in Meta-World/push-v3; for several, "
            "use --env lerobot/metaworld --env-option task=easy,medium."
        )
    task = tables.build(Options, given).env_name
    tables.check_keys([task], metaworld.MT1.ENV_NAMES, of=" among Meta-World's tasks")

    def make(policy: PolicySpec | None) -> tuple[Env, Traits]:
        chosen = tables.build(Options, size_options(policy, prefix="") | given)
        env = MetaWorld(metaworld.MT1(task, seed=42), chosen, goal_hidden=name == "goal_hidden")
        traits = Traits(
            axes=AXES, state="agent_pos", state_names=STATE_NAMES, task=_instruction(task), expert=env.expert_action
        )
        return gymnasium.wrappers.TimeLimit(env, chosen.max_episode_steps), traits

    return make


class MetaWorld(gymnasium.Env[dict[str, Floats], Floats]):
    """`agent_pos` is the first four of the package's 39 numbers, and `environment_state` is all of them."""

    def __init__(self, benchmark: Any, options: Options, goal_hidden: bool) -> None:
        from metaworld.policies import ENV_POLICY_MAP

        self._expert = ENV_POLICY_MAP[options.env_name]()
        self.render_mode, self._upside_down = "rgb_array", options.camera_name == CORNER_CAMERA
        world = benchmark.train_classes[options.env_name](
            render_mode=self.render_mode,
            camera_name=options.camera_name,
            height=options.height,
            width=options.width,
            reward_function_version=options.reward_function_version,
        )
        self._world: Any = world
        cameras = [world.model.camera(index).name for index in range(world.model.ncam)]
        tables.check_keys([options.camera_name], cameras, of=" among Meta-World's cameras")
        world.model.camera(CORNER_CAMERA).pos = CORNER_CAMERA_POSITION
        world.set_task(benchmark.train_tasks[0])
        world.reset()
        world._freeze_rand_vec, world.seeded_rand_vec = False, True  # so that the seed places objects and goal
        world._partially_observable, world.max_path_length = goal_hidden, options.max_episode_steps
        self.metadata, self.action_space = dict(world.metadata), world.action_space
        widths = {"agent_pos": (len(STATE_NAMES),), SCENE: world.observation_space.shape}
        space: Any = spaces.Dict({key: spaces.Box(-np.inf, np.inf, width) for key, width in widths.items()})
        self.observation_space = space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._world.seed(seed)  # its own reset ignores the seed
        self._values, info = self._world.reset()
        return self._observation(), info

    def step(self, action: Floats) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._values, reward, terminated, truncated, info = self._world.step(action)
        return self._observation(), reward, terminated, truncated, info

    def expert_action(self) -> Floats:
        with warnings.catch_warnings(action="ignore"):  # that it asks for more than 1
            action: Floats = self._expert.get_action(self._values.copy())
        return action.clip(-1, 1)

    def render(self) -> Any:
        picture: Image = self._world.render()
        return picture[::-1, ::-1] if self._upside_down else picture

    def close(self) -> None:
        if self._world is not None:
            self._world.close()
        self._world = None
        free_renderers()

    def _observation(self) -> dict[str, Floats]:
        return {"agent_pos": self._values[: len(STATE_NAMES)], SCENE: self._values}


def _instruction(task: str) -> str:
    """LeRobot's words where it is installed, read without importing it and torch. Else the task's name."""
    lerobot = find_spec("lerobot")
    files = Path(lerobot.origin).parent.glob("sim/*/metaworld_config.json") if lerobot and lerobot.origin else ()
    words: dict[str, str] = next((json.loads(file.read_bytes())["TASK_DESCRIPTIONS"] for file in files), {})
    return str(words.get(task, task.removesuffix("-v3").replace("-", " ")))
