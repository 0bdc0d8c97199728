"""The conveyor as a Gymnasium environment."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vla_envs.conveyor.simulator import SPEC, Conveyor
from vla_runtime.contracts import Floats, Image

ENV_ID = "vla/Conveyor-v0"


def register() -> None:
    """Makes `gymnasium.make(ENV_ID)` work."""
    if ENV_ID not in gymnasium.registry:
        gymnasium.register(ENV_ID, entry_point=f"{__name__}:ConveyorEnv")


class ConveyorEnv(gymnasium.Env[dict[str, Any], Floats]):
    """The reward is 1 for the named block in the named bin. `reset` takes the option "task"."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": SPEC.rate_hz}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self.world = render_mode, Conveyor()
        low, high = np.array([(axis.low, axis.high) for axis in SPEC.axes], dtype=np.float32).T
        self.action_space = spaces.Box(low, high)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (*SPEC.cameras["front"], 3), np.uint8),
            state=spaces.Box(-1000.0, 1000.0, (len(SPEC.state_names),)),
            task=spaces.Text(2000, charset=string.printable),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.world.reset(int(self.np_random.integers(2**31)) if seed is None else seed, (options or {}).get("task"))
        return self._observation(), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.world.send_action(action)
        outcome = self.world.outcome()
        success, truncated = outcome == "success", outcome == "timeout"
        info = {"outcome": outcome, "is_success": success}
        return self._observation(), float(success), outcome is not None and not truncated, truncated, info

    def render(self) -> Image | None:
        return self.world.render() if self.render_mode == "rgb_array" else None

    def _observation(self) -> dict[str, Any]:
        observation = self.world.observe()
        return {"image": observation.images["front"], "state": observation.state, "task": observation.task}
