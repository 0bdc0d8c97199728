"""What openpi's training configurations say about serving. A checkpoint's folder holds none of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A robot or a simulator, as openpi's example client for it presents it."""

    name: str
    cameras: tuple[str, ...]  # They are in the order in which the network reads them.
    state_size: int
    action_size: int
    grippers: tuple[int, ...]  # These axes are never relative to the state.
    rate_hz: int  # With 0 it is the robot's.
    replan_steps: int
    state_keys: Mapping[str, range] = field(default_factory=dict)  # The client may send its state in parts.


DROID = Platform(
    name="DROID",
    cameras=("exterior_image_1_left", "wrist_image_left"),
    state_size=8,
    action_size=8,
    grippers=(7,),
    rate_hz=15,
    replan_steps=8,
    state_keys={"observation/joint_position": range(7), "observation/gripper_position": range(7, 8)},
)
LIBERO = Platform(
    name="LIBERO",
    cameras=("image", "wrist_image"),
    state_size=8,
    action_size=7,
    grippers=(6,),
    rate_hz=0,
    replan_steps=5,
)
ALOHA = Platform(
    name="ALOHA",
    cameras=("cam_high", "cam_left_wrist", "cam_right_wrist"),
    state_size=14,
    action_size=14,
    grippers=(6, 13),
    rate_hz=50,
    replan_steps=25,
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    platform: Platform
    cameras: tuple[str, ...]  # The platform's other cameras are masked.
    statistics: str  # This is their folder under assets/.
    action_horizon: int = 50
    is_pi05: bool = False  # pi0.5 is normalised by quantiles, and pi0 by the mean and the standard deviation.
    max_token_len: int = 48
    discrete_state_input: bool = False  # The state is written into the prompt.
    relative_actions: bool = False  # The network's actions are measured from the state.
    adapt_to_pi: bool = False  # ALOHA's joints and grippers are converted to the conventions of the base models.
    deltas: bool = False  # What the robot gets are velocities or small moves, and not targets.
    default_prompt: str | None = None
    reset_pose: tuple[float, ...] = ()
    reply_steps: int | None = None  # The example client insists on chunks of this length.


def _pi05(setup: Setup) -> Setup:
    return replace(setup, is_pi05=True, max_token_len=200, discrete_state_input=True)


_DROID = Setup(platform=DROID, cameras=DROID.cameras, statistics="droid", action_horizon=10)
_DROID_VELOCITIES = replace(_DROID, deltas=True, reply_steps=10)
_DROID_POSITIONS = replace(_DROID, relative_actions=True)
_LIBERO = Setup(platform=LIBERO, cameras=LIBERO.cameras, statistics="physical-intelligence/libero", deltas=True)
_ALOHA = Setup(platform=ALOHA, cameras=ALOHA.cameras, statistics="trossen", relative_actions=True, adapt_to_pi=True)
_ALOHA_WITH_RESET = replace(_ALOHA, reset_pose=(0, -1.5, 1.5, 0, 0, 0))
_ALOHA_PEN = replace(_ALOHA, default_prompt="uncap the pen")

# The keys are openpi's names for its configurations.
SETUPS = {
    "pi0_droid": _DROID_VELOCITIES,
    "pi05_droid": replace(_pi05(_DROID_VELOCITIES), action_horizon=15),
    "pi05_droid_finetune": replace(_pi05(_DROID_VELOCITIES), action_horizon=16),
    "pi05_full_droid_finetune": replace(_pi05(_DROID_POSITIONS), action_horizon=16),
    "pi0_droid_jointpos_polaris": replace(_DROID_POSITIONS, max_token_len=100),
    "pi0_droid_jointpos_100k_polaris": replace(_DROID_POSITIONS, max_token_len=100),
    "pi05_droid_jointpos_polaris": replace(_pi05(_DROID_POSITIONS), action_horizon=15),
    "pi0_libero": replace(_LIBERO, relative_actions=True),
    "pi0_libero_low_mem_finetune": replace(_LIBERO, relative_actions=True),
    "pi05_libero": replace(_pi05(_LIBERO), action_horizon=10, discrete_state_input=False),
    "pi0_aloha": _ALOHA_WITH_RESET,
    "pi05_aloha": _pi05(_ALOHA_WITH_RESET),
    "pi0_aloha_towel": replace(_ALOHA_WITH_RESET, default_prompt="fold the towel"),
    "pi0_aloha_tupperware": replace(
        _ALOHA_WITH_RESET, default_prompt="open the tupperware and put the food on the plate"
    ),
    "pi0_aloha_pen_uncap": _ALOHA_PEN,
    "pi05_aloha_pen_uncap": _pi05(_ALOHA_PEN),
    "pi0_aloha_sim": Setup(
        platform=replace(ALOHA, replan_steps=10),
        cameras=("cam_high",),
        statistics="lerobot/aloha_sim_transfer_cube_human",
        adapt_to_pi=True,
        default_prompt="Transfer cube",
    ),
}
