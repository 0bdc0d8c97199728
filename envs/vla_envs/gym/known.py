"""PushT, ALOHA and the conveyor, set up for a policy. The first two follow LeRobot, as its checkpoints expect."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces

from vla_envs.gym.mapping import SCENE, STATE, vectors_read
from vla_envs.gym.observations import INFO
from vla_envs.gym.traits import Env, Traits
from vla_runtime.contracts import Axis, PolicySpec

PUSHT_SIDE, PUSHT_STATE_WIDTH, PUSHT_KEYPOINT_WIDTH = 512, 5, 16
ALOHA_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
ALOHA_STEPS = 400  # its demonstrations' length; the package itself stops at 300
TASKS = {  # as in the datasets that checkpoints were trained on
    "gym_pusht/PushT-v0": "Push the T-shaped block onto the T-shaped target.",
    "gym_aloha/AlohaInsertion-v0": "Insert the peg into the socket.",
    "gym_aloha/AlohaTransferCube-v0": "Pick up the cube with the right arm and transfer it to the left arm.",
}


def size_options(policy: PolicySpec | None, prefix: str = "observation_") -> dict[str, int]:
    """The picture size that the policy asks for, if it asks for just one."""
    shapes = {tuple(shape) for shape in policy.cameras.values() if all(shape)} if policy else set()
    return dict(zip((f"{prefix}height", f"{prefix}width"), shapes.pop(), strict=True)) if len(shapes) == 1 else {}


def pusht_mode(policy: PolicySpec | None) -> str:
    if policy is None or policy.cameras:
        return "pixels_agent_pos"
    return "state" if len(policy.state_names) == PUSHT_STATE_WIDTH else "environment_state_agent_pos"


def pusht(env_id: str, options: Mapping[str, Any], policy: PolicySpec | None) -> tuple[Env, Traits]:
    chosen = {"obs_type": pusht_mode(policy), "visualization_width": 384, "visualization_height": 384}
    made = {**chosen, **size_options(policy), **options}
    env = gymnasium.make(env_id, **made)
    if made["obs_type"] == "pixels_agent_pos" and policy is not None and vectors_read(policy)[SCENE]:
        env = _with_keypoints(env)
    names = ("agent.x", "agent.y")
    axes = tuple(Axis(name, 0, PUSHT_SIDE) for name in names)
    return env, Traits(
        axes=axes, state="agent_pos", state_names=names, positions=f"{INFO}pos_agent", task=TASKS[env_id]
    )


def _with_keypoints(env: Env) -> Env:
    """None of the package's modes gives both the picture and the block's corners."""
    world: Any = env.unwrapped
    space = spaces.Dict({**world.observation_space, SCENE: spaces.Box(-math.inf, math.inf, (PUSHT_KEYPOINT_WIDTH,))})
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: seen | {SCENE: world.get_keypoints(world._block_shapes).ravel()}, space
    )


def aloha(env_id: str, options: Mapping[str, Any], policy: PolicySpec | None) -> tuple[Env, Traits]:
    env = gymnasium.make(env_id, **{"obs_type": "pixels_agent_pos", "max_episode_steps": ALOHA_STEPS, **options})
    names = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in ALOHA_JOINTS)
    # The space says -1 to 1, yet these are radians, and the elbow starts at 1.16. MuJoCo applies the true ranges.
    axes = tuple(Axis(name, -math.inf, math.inf, "gripper" if "gripper" in name else "position") for name in names)
    return env, Traits(axes=axes, state="agent_pos", state_names=names, task=TASKS[env_id])


def conveyor(env_id: str, options: Mapping[str, Any], policy: PolicySpec | None) -> tuple[Env, Traits]:
    from vla_envs.conveyor.simulator import SPEC  # brings MuJoCo

    env = gymnasium.make(env_id, **{"render_mode": "rgb_array", **options})
    expert = env.get_wrapper_attr("world").expert_action
    return env, Traits(axes=SPEC.axes, state=STATE, state_names=SPEC.state_names, expert=expert)
