"""The conveyor for `lerobot-eval`, which imports this package when given --env.discover_packages_path."""

from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium import spaces
from lerobot.envs.configs import EnvConfig

from vla_envs.conveyor.env import ConveyorEnv
from vla_envs.conveyor.simulator import MAX_TICKS, SPEC

ENV_ID = "vla/ConveyorForLeRobot-v0"


class LeRobotsConveyor(ConveyorEnv):
    """With LeRobot's names for the observations, and one task for all episodes."""

    def __init__(self, task: str) -> None:
        super().__init__("rgb_array")
        self.task_description, own = task, self.observation_space
        assert isinstance(own, spaces.Dict)
        self.observation_space = spaces.Dict(pixels=spaces.Dict(front=own["image"]), agent_pos=own["state"])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return super().reset(seed=seed, options={"task": self.task_description})

    def _observation(self) -> dict[str, Any]:
        seen = self.world.observe()
        return {"pixels": dict(seen.images), "agent_pos": seen.state}


@EnvConfig.register_subclass("conveyor")
@dataclass
class ConveyorConfig(EnvConfig):  # type: ignore[misc]
    task: str = "put the red block in the left bin"
    fps: int = SPEC.rate_hz

    def sim_settings(self) -> dict[str, Any]:
        return {
            "type": "gym",
            "task": self.task,
            "fps": self.fps,
            "control_mode": "position",
            "semantics": "conveyor-position-v1",
            "state_names": SPEC.state_names,
            "action_names": tuple(axis.name for axis in SPEC.axes),
            "kwargs": {"gym_id": ENV_ID, "gym_kwargs": {"task": self.task}},
        }


gymnasium.register(ENV_ID, entry_point=f"{__name__}:LeRobotsConveyor", max_episode_steps=MAX_TICKS)
