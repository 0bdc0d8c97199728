"""Turns robots' observations into the batch that LeRobot's preprocessor takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.saved import STATE
from vla_runtime.contracts import Observation


class Inputs:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        def fed_as(key: str) -> str:  # the preprocessor drops a key without this prefix before it can rename it
            source = checkpoint.saved.source_key(key)
            return source if source.startswith("observation.") else key

        self.cameras = {fed_as(key): name for key, name in checkpoint.wiring.cameras.items()}
        # ACT looks up the state's device even if it reads no state.
        vectors = {STATE: slice(0, 0)} if checkpoint.saved.type == "act" else {}
        self.vectors = {fed_as(key): part for key, part in (vectors | dict(checkpoint.wiring.vectors)).items()}
        self.device = torch.device(device)

    def __call__(self, observations: Sequence[Observation]) -> dict[str, Any]:
        """Frames keep their size, since each policy has its own way to resize; so all must have the same."""
        batch: dict[str, Any] = {"task": [observation.task for observation in observations]}
        for key, part in self.vectors.items():
            values = np.array([observation.state[part] for observation in observations], np.float32)
            batch[key] = torch.from_numpy(values).to(self.device)
        for key, name in self.cameras.items():
            frames = torch.from_numpy(np.stack([observation.images[name] for observation in observations]))
            # LeRobot would take uint8 too, and give wrong actions. [robots, 3, height, width], from 0 to 1
            batch[key] = frames.to(self.device).permute(0, 3, 1, 2).contiguous().float().div_(255)
        return batch
