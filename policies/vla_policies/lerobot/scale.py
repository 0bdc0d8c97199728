"""LeRobot's normalisation, for the token policies that are saved in its format. Needs neither it nor torch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.saved import ACTION, name_of
from vla_policies.lerobot.statistics import NEEDED, NORMALISERS
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

PLAIN_STEPS = ("rename_observations_processor", "to_batch_processor", "device_processor", *NORMALISERS)


@dataclass(frozen=True)
class Scale:
    base: Floats  # the mean, or what becomes -1
    span: Floats  # the standard deviation, or from there to what becomes 1
    by_mean: bool
    eps: float

    @classmethod
    def of(cls, checkpoint: Checkpoint, key: str, width: int) -> Self:
        step, kind = (NORMALISERS[1], "ACTION") if key == ACTION else (NORMALISERS[0], "STATE")
        mode, eps = _mode(checkpoint, step, kind), float(checkpoint.saved.settings(step).get("eps", 1e-8))
        if mode == "IDENTITY":
            return cls(np.zeros(width, np.float32), np.ones(width, np.float32), True, 0.0)
        if mode not in NEEDED:
            raise ValueError(f"it normalises {key} by {mode}, which is none of {', '.join(NEEDED)}")
        first, second = (checkpoint.statistics[key][part].reshape(width) for part in NEEDED[mode])
        if mode == "MEAN_STD":
            return cls(first, second, True, eps)
        return cls(first, np.where(second == first, np.float32(eps), second - first), False, eps)

    @property
    def spread(self) -> Floats:
        """A value is `centre + spread * normalised`."""
        return self.span.astype(np.float64) / (1 if self.by_mean else 2)

    @property
    def centre(self) -> Floats:
        return self.base.astype(np.float64) + (0 if self.by_mean else self.spread)

    def normalised(self, values: Floats) -> Floats:
        """In float32 and in LeRobot's order, so that a joint at its limit falls into the same bin."""
        moved = values.astype(np.float32) - self.base
        return np.asarray(moved / (self.span + self.eps) if self.by_mean else 2 * moved / self.span - 1)


def check_pipelines(checkpoint: Checkpoint, own_steps: Collection[str] = ()) -> None:
    """The saved steps are not run, so one that would change what the model sees or says must be refused."""
    saved = checkpoint.saved
    if unknown := [name_of(step) for step in saved.steps if name_of(step) not in (*PLAIN_STEPS, *own_steps)]:
        raise InputError(f"{saved.folder} has the processor step {unknown[0]}, which a {saved.type} policy cannot run.")
    if _mode(checkpoint, NORMALISERS[0], "VISUAL") != "IDENTITY":
        raise InputError(f"{saved.folder} normalises its images, which a {saved.type} policy cannot do.")


def _mode(checkpoint: Checkpoint, step: str, kind: str) -> str:
    saved = checkpoint.saved
    return str(
        saved.settings(step).get("norm_map", saved.config.get("normalization_mapping", {})).get(kind, "IDENTITY")
    )
