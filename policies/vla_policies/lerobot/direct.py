"""Gets chunks the way LeRobot's own examples do, for benchmarks to compare with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lerobot.policies import prepare_observation_for_inference

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.inputs import Batch, Inputs
from vla_policies.lerobot.loading import load_config, load_network, load_processors
from vla_runtime.contracts import ChunkRequest, Floats, Observation


class DirectCall:
    """It has a network and processors of its own, and takes several robots as one batch."""

    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype, changes: dict[str, Any]) -> None:
        config = load_config(checkpoint, device, dtype, **changes)
        self._pre, self._post = load_processors(checkpoint, config)
        self._network = load_network(checkpoint, config, dtype)
        self._inputs = Inputs(checkpoint, config.device)

    @torch.inference_mode()
    def __call__(self, requests: Sequence[ChunkRequest]) -> Floats:
        batch = self._inputs.with_history(requests, lambda observations, _: self._preprocess(observations))
        chunks: Floats = self._post(self._network.predict_action_chunk(batch)).float().numpy()
        return chunks

    def _preprocess(self, observations: Sequence[Observation]) -> Batch:
        first, *others = (self._prepare(observation) for observation in observations)
        if others:
            keys = (*self._inputs.cameras, *self._inputs.vectors)
            first |= {key: torch.cat([frame[key] for frame in (first, *others)]) for key in keys}
            first["task"] = [observation.task for observation in observations]
        batch: Batch = self._pre(first)
        return batch

    def _prepare(self, observation: Observation) -> Batch:
        inputs = self._inputs
        frame: Batch = {key: observation.images[name] for key, name in inputs.cameras.items()}
        frame |= {key: observation.state[part].astype(np.float32) for key, part in inputs.vectors.items()}
        prepared: Batch = prepare_observation_for_inference(frame, inputs.device, observation.task)
        return prepared
