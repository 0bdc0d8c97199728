"""Turns robots' observations into the batch that LeRobot's preprocessor takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.saved import SCENE, STATE
from vla_runtime.contracts import ChunkRequest, Image, Observation

Batch = dict[str, Any]
BLACK = 4


def is_padded_centrally(frame: Image) -> bool:
    """Whether a square frame has black bars of about one width on two opposite sides."""
    if frame.shape[0] != frame.shape[1]:
        return False
    for is_lit in (frame.max(axis=(1, 2)) > BLACK, frame.max(axis=(0, 2)) > BLACK):
        before, after = int(is_lit.argmax()), int(is_lit[::-1].argmax())
        # JPEG smears a bar's edge over up to 8 pixels.
        if min(before, after) >= max(len(frame) // 32, 1) and abs(before - after) <= 8:
            return True
    return False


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
        self._ages_ticks = checkpoint.wiring.ages_ticks
        saved = checkpoint.saved
        self.history_keys: list[str] = []  # The network takes these as [robots, frames, ...].
        if saved.type == "diffusion" or saved.config.get("use_visual_memory"):
            self.history_keys += checkpoint.wiring.cameras
        if saved.type == "diffusion" or saved.config.get("use_proprioceptive_memory"):
            self.history_keys += [key for key in (STATE, SCENE) if key in checkpoint.wiring.vectors]
        self._marks_padding = saved.type == "pi05"

    def __call__(self, observations: Sequence[Observation]) -> Batch:
        """Frames keep their size, since each policy has its own way to resize; so all must have the same."""
        batch: Batch = {"task": [observation.task for observation in observations]}
        for key, part in self.vectors.items():
            values = np.array([observation.state[part] for observation in observations], np.float32)
            batch[key] = torch.from_numpy(values).to(self.device)
        for key, name in self.cameras.items():
            frames = torch.from_numpy(np.stack([observation.images[name] for observation in observations]))
            # LeRobot would take uint8 too, and give wrong actions. [robots, 3, height, width], from 0 to 1
            batch[key] = frames.to(self.device).permute(0, 3, 1, 2).contiguous().float().div_(255)
        return batch

    def with_history(
        self, requests: Sequence[ChunkRequest], preprocess: Callable[[list[Observation], int], Batch]
    ) -> Batch:
        """`preprocess` gets the robots' observations of one age, and that age in ticks.

        The oldest go first, as in LeRobot's loop, so relative actions start from the newest.
        """
        frames = []
        for age in self._ages_ticks:
            observations = [request.history[-age] if age else request.observation for request in requests]
            frames.append(preprocess(observations, age))
        batch = frames[-1] | {key: torch.stack([frame[key] for frame in frames], 1) for key in self.history_keys}
        if self._marks_padding:
            too_old = [[age > request.tick for age in self._ages_ticks] for request in requests]
            batch |= {f"{key}_is_pad": torch.tensor(too_old, device=self.device) for key in self.history_keys}
        return batch
