"""A reference-flow checkpoint's `vla_policy.json`."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from vla_policies.reference.config import ReferenceConfig, read_manifest
from vla_runtime.common.checkpoints import MANIFEST
from vla_runtime.contracts import Floats

FAMILY = "reference-flow"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class FlowConfig(ReferenceConfig):
    """It sees what the reference policy sees. Its actions are measured from the present pose."""

    action_scale: list[float]  # For each axis: the move, in the robot's units, that becomes 1.
    denoising_steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.action_scale) != len(self.action_names) or not all(0 < x < math.inf for x in self.action_scale):
            raise ValueError("action_scale must hold a number above 0 for each axis")
        if type(self.denoising_steps) is not int or self.denoising_steps < 1:
            raise ValueError("denoising_steps must be a whole number above 0")
        if len(self.cameras) != 1 or not self.words:
            raise ValueError("it must have one camera, and words")

    def normalised(self, actions: Floats, state: Floats) -> Floats:
        return np.asarray((actions - self.pose(state)) / self.action_scale)

    def actions(self, normalised: Floats, state: Floats) -> Floats:
        """They stay within what the demonstrations reached."""
        actions: Floats = self.pose(state) + normalised * self.action_scale
        return actions.clip(self.action_low, self.action_high)

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "family": FAMILY, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "FlowConfig":
        return read_manifest(cls, folder, {FORMAT_VERSION: dict})
