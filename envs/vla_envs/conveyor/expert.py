"""A scripted expert. It reads the true block positions, and corrects from wherever the last command left the arm."""

import numpy as np

from vla_envs.conveyor import scene
from vla_envs.conveyor.simulator import Conveyor
from vla_runtime.contracts import Floats

GAIN = 0.25  # share of the remaining way covered in a tick
MAX_STEP_RAD = 0.05
SERVO_LAG_TICKS = 0.7
PICK_ZONE_X = (-0.24, 0.44)
GRASP_Z = scene.BELT_TOP + 2 * scene.BLOCK_HALF - 0.006
HOVER_Z = GRASP_Z + 0.07
CARRY_Z = 0.23


def expert_action(world: Conveyor, misjudge: Floats | None = None, assume_held: bool = False) -> Floats:
    """The next command. `misjudge` (an x, y error) and `assume_held` make it err as a learner would."""
    command = np.array(world.data.ctrl)
    cup = scene.cup_position(command)
    block = world.block_position(world.task.colour)
    if assume_held or world.vacuum == 1 or block[1] > scene.BELT_HALF_WIDTH:
        goal, suction = _deliver(cup, world.task.bin, carrying=assume_held or world.held is not None)
    else:
        goal, suction = _pick(cup, block[:2] if misjudge is None else block[:2] + misjudge)
        suction |= world.held is not None
    step = GAIN * (scene.joints_for(*goal) - command)
    step /= max(1.0, abs(step).max() / MAX_STEP_RAD)
    return np.append(command + step, float(suction))


def _pick(cup: Floats, block: Floats) -> tuple[tuple[float, float, float], bool]:
    """Follows the block, and sinks towards it as the aim gets better."""
    per_tick = scene.BELT_SPEED / scene.RATE_HZ
    x = block[0] + per_tick * SERVO_LAG_TICKS
    miss = float(np.hypot(x - cup[0], block[1] - cup[1]))
    height = np.interp(miss, [0.015, 0.06], [GRASP_Z, HOVER_Z])
    lead_x = np.clip(x + per_tick / GAIN, *PICK_ZONE_X)
    return (lead_x, block[1], height), bool(miss < 0.04 and cup[2] < GRASP_Z + 0.045)


def _deliver(cup: Floats, bin_name: str, carrying: bool) -> tuple[tuple[float, float, float], bool]:
    """Lifts clear of the other blocks, swings to the bin and lets go."""
    to_bin = np.array(scene.BIN_CENTRES[bin_name]) - cup[:2]
    distance = float(np.linalg.norm(to_bin))
    stride = np.interp(cup[2], [GRASP_Z + 0.03, GRASP_Z + 0.075], [0.0, 0.14])
    x, y = cup[:2] + to_bin * min(1.0, stride / max(distance, 1e-9))
    return (x, y, CARRY_Z), carrying and distance > 0.025
