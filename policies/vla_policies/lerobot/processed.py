"""What ACT, Diffusion and the flow policies share: LeRobot's processors around the network, and each robot's memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_policies.denoising import noise_seed
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.ensembling import Ensemble
from vla_policies.lerobot.inputs import Batch, Inputs, is_padded_centrally
from vla_policies.lerobot.realtime import Delays, Guidance
from vla_policies.lerobot.saved import ACTION
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats, Observation


@dataclass
class Memory:
    processors: tuple[Any, ...]
    task: str = ""  # What was planned for another task is neither continued nor averaged.
    tick: int = 0
    chunk: Floats | None = None  # The last one, from `tick` on.
    ensemble: Ensemble | None = None

    def plan(self, request: ChunkRequest) -> Floats:
        """What is left of the last chunk."""
        if self.chunk is None or request.observation.task != self.task or request.tick < self.tick:
            return request.prefix[:0]
        return self.chunk[request.tick - self.tick :]


class ProcessedPolicy(ABC):
    def __init__(self, checkpoint: Checkpoint, config: Any, processors: tuple[Any, Any], tuning: Tuning) -> None:
        """The processors work on `config.device`."""
        self.spec = checkpoint.spec
        # The usual steps keep nothing beyond one call: a relative action's anchor is set for each row of each batch.
        self.max_batch = 1 if checkpoint.saved.unusual_steps() else tuning.max_batch
        self._config = config
        self._processors = processors
        self._tuning = tuning
        self._inputs = Inputs(checkpoint, config.device)
        self._watches_padding = checkpoint.saved.type == "smolvla" and not all(map(any, self.spec.cameras.values()))
        self._guidance = None
        if tuning.rtc:
            statistics = checkpoint.statistics.get(ACTION, {})
            self._guidance = Guidance(config.rtc_config, statistics, tuning.trained_delay_ticks)

    def check_task(self, task: str) -> None:  # noqa: B027
        """Any will do: a policy either reads free text, or none."""

    def new_memory(self) -> Memory:
        return Memory(self._processors if self.max_batch > 1 else copy_state(*self._processors))

    def batch_key(self, request: ChunkRequest) -> Hashable:
        """Frames of different sizes cannot be stacked, and only the policy may resize them."""
        return tuple(request.observation.images[name].shape for name in self.spec.cameras)

    @torch.inference_mode()
    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        alike: dict[Hashable, list[int]] = {}
        for row, (request, memory) in enumerate(zip(requests, memories, strict=True)):
            alike.setdefault((self.batch_key(request), id(memory.processors)), []).append(row)
        chunks: dict[int, Floats] = {}
        for rows in alike.values():
            for start in range(0, len(rows), self.max_batch):
                some = rows[start : start + self.max_batch]
                together = self._predict([requests[row] for row in some], [memories[row] for row in some])
                chunks.update(zip(some, together, strict=True))
        return [chunks[row] for row in range(len(requests))]

    @abstractmethod
    def _predict(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        """The requests have one `batch_key`."""

    def _preprocess(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> tuple[Batch, Delays | None]:
        """With real-time chunking the batch also holds an action: the steps that each new chunk is to continue."""
        pre, _ = memories[0].processors
        steps = self.spec.chunk_steps
        device = self._inputs.device
        if self._watches_padding:
            self._warn_of_padding([own for own, kept in zip(requests, memories, strict=True) if not kept.task])
        delays = None
        newest: Batch = {}
        if self._guidance is not None:
            targets = [self._guidance.target(own, kept.plan(own)) for own, kept in zip(requests, memories, strict=True)]
            delays = self._guidance.delays([len(request.prefix) for request in requests], targets, steps, device)
            padded = np.zeros((len(requests), steps, len(self.spec.action_names)), np.float32)
            for row, target in zip(padded, targets, strict=True):
                row[: len(target)] = target
            # The preprocessor treats them as it did in training: made relative to the present state, then normalised.
            newest[ACTION] = torch.from_numpy(padded).to(device)

        def preprocess(observations: list[Observation], age_ticks: int) -> Any:
            return pre(self._inputs(observations) | ({} if age_ticks else newest))

        return self._inputs.with_history(requests, preprocess), delays

    def _warn_of_padding(self, first_requests: Sequence[ChunkRequest]) -> None:
        """Dark edges may be the scene's own, so they are not cut off."""
        frames = ((name, request.observation.images[name]) for request in first_requests for name in self.spec.cameras)
        if (camera := next((name for name, frame in frames if is_padded_centrally(frame)), None)) is not None:
            self._watches_padding = False
            logging.getLogger(__name__).warning(
                "The frames of %r seem to be padded to a square on both sides, as by openpi's resize_with_pad. SmolVLA "
                "was trained with its padding at the top and left, so it sees the scene shifted. Send them unpadded.",
                camera,
            )

    def _postprocess(
        self, requests: Sequence[ChunkRequest], memories: Sequence[Memory], actions: Tensor
    ) -> list[Floats]:
        """It must follow `_preprocess` of the same robots, which has left their relative actions' anchors."""
        _, post = memories[0].processors
        chunks = post(actions.float()).cpu().double().numpy()
        return [self._remember(*own) for own in zip(requests, memories, chunks, strict=True)]

    def _generators(self, requests: Sequence[ChunkRequest]) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(noise_seed(self._tuning.seed, request)) for request in requests]

    def _remember(self, request: ChunkRequest, memory: Memory, chunk: Floats) -> Floats:
        if not np.isfinite(chunk).all():  # The engine makes it a fault. Kept, it would spoil the later chunks too.
            return chunk
        task = request.observation.task
        if (coefficient := self._tuning.ensemble_coefficient) is not None:
            earlier = memory.ensemble if task == memory.task else None
            memory.ensemble = Ensemble.after(earlier, request.tick - request.slipped_ticks, chunk, coefficient)
            chunk = memory.ensemble.actions
        if self._guidance is not None:
            memory.chunk = np.concatenate([request.prefix, chunk[len(request.prefix) :]])
        memory.task = task
        memory.tick = request.tick
        return chunk
