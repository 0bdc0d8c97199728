"""From a robot's frames and state to the network's, and from the network's actions to the robot's."""

import numpy as np

from vla_policies.openpi.setups import ALOHA, Setup
from vla_policies.openpi.statistics import Statistics
from vla_runtime.contracts import Floats

# The base models turn each arm's shoulder and elbow the other way than ALOHA's software does.
ALOHA_SIGNS = np.tile([1.0, -1.0, -1.0, 1.0, 1.0, 1.0, 1.0], 2)
ALOHA_GRIPPERS = list(ALOHA.grippers)
# ALOHA measures a gripper by its fingers' travel and commands it by its servo's angle, each from 0, closed, to 1.
FINGER_TRAVEL_M = (0.01844, 0.058)
COMMANDED_ANGLES_RAD = (-0.6213, 1.491)
# The base models' data has the servo's angle, from 0 to 1 over this range.
TRAINED_ANGLES_RAD = (0.5476, 1.6296)
HORN_M = 0.022
LINK_M = 0.036


class Transforms:
    def __init__(self, setup: Setup, statistics: Statistics) -> None:
        self._setup = setup
        self._statistics = statistics
        platform = setup.platform
        self._joints = [axis for axis in range(platform.action_size) if axis not in platform.grippers]

    def state(self, measured: Floats) -> Floats:
        """[state_size], normalised."""
        return self._statistics.state.normalised(self._adapted(measured))

    def actions(self, points: Floats, measured: Floats) -> Floats:
        """`points` is the network's chunk, [steps, padded axes], and `measured` the state that it was made from."""
        actions = self._statistics.actions.restored(points[:, : self._setup.platform.action_size].astype(np.float64))
        if self._setup.relative_actions:
            actions[:, self._joints] += self._adapted(measured)[self._joints]
        if self._setup.adapt_to_pi:
            actions *= ALOHA_SIGNS
            # openpi shifts a gripper's action and does not scale it, so this is not the inverse of the state's way in.
            angles_rad = actions[:, ALOHA_GRIPPERS] + TRAINED_ANGLES_RAD[0]
            actions[:, ALOHA_GRIPPERS] = _share(angles_rad, COMMANDED_ANGLES_RAD)
        return actions

    def _adapted(self, measured: Floats) -> Floats:
        state = measured.astype(np.float64)
        if self._setup.adapt_to_pi:
            state *= ALOHA_SIGNS
            closed_m, open_m = FINGER_TRAVEL_M
            travel_m = closed_m + state[ALOHA_GRIPPERS] * (open_m - closed_m)
            # The servo's horn, its link and the finger's travel make a triangle, so the law of cosines gives the angle.
            sine = (HORN_M**2 + travel_m**2 - LINK_M**2) / (2 * HORN_M * travel_m)
            state[ALOHA_GRIPPERS] = _share(np.arcsin(sine.clip(-1, 1)), TRAINED_ANGLES_RAD)
        return state


def _share(values: Floats, ends: tuple[float, float]) -> Floats:
    low, high = ends
    return (values - low) / (high - low)
