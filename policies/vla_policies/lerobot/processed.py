"""What ACT, Diffusion and the flow policies share: LeRobot's processors around the network, and each robot's memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lerobot.policies import prepare_observation_for_inference
from torch import Tensor

from vla_policies.denoising import noise_seed
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.ensembling import Ensemble
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.realtime import Delays, Guidance
from vla_policies.lerobot.saved import ACTION, SCENE, STATE
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats, Observation

MAX_BATCH = 64
Batch = dict[str, Any]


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
        self.max_batch = 1 if checkpoint.saved.unusual_steps() else MAX_BATCH
        self._checkpoint = checkpoint
        self._config = config
        self._processors = processors
        self._tuning = tuning
        self._inputs = Inputs(checkpoint, config.device)
        self._history_keys: list[str] = []  # The network takes these as [robots, frames, ...].
        if config.type == "diffusion" or getattr(config, "use_visual_memory", False):
            self._history_keys += checkpoint.wiring.cameras
        if config.type == "diffusion" or getattr(config, "use_proprioceptive_memory", False):
            self._history_keys += [key for key in (STATE, SCENE) if key in checkpoint.wiring.vectors]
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
            for start in range(0, len(rows), MAX_BATCH):
                some = rows[start : start + MAX_BATCH]
                together = self._predict([requests[row] for row in some], [memories[row] for row in some])
                chunks.update(zip(some, together, strict=True))
        return [chunks[row] for row in range(len(requests))]

    @torch.inference_mode()
    def call_directly(self, request: ChunkRequest) -> Floats:
        """One chunk the way LeRobot's own examples get it, for benchmarks to compare with."""
        network, (pre, post) = self._stock_parts()
        inputs = Inputs(self._checkpoint, network.config.device)

        def prepared(age: int) -> Any:
            observation = _seen(request, age)
            frame: dict[str, Any] = {key: observation.images[name] for key, name in inputs.cameras.items()}
            frame |= {key: observation.state[part].astype(np.float32) for key, part in inputs.vectors.items()}
            return pre(prepare_observation_for_inference(frame, inputs.device, observation.task))

        chunk: Floats = post(network.predict_action_chunk(self._with_history([request], prepared)))[0].numpy()
        return chunk

    @abstractmethod
    def _predict(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        """The requests have one `batch_key`."""

    @abstractmethod
    def _stock_parts(self) -> tuple[Any, tuple[Any, Any]]:
        """LeRobot's network as it comes, and processors for its device."""

    def _preprocess(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> tuple[Batch, Delays | None]:
        """With real-time chunking the batch also holds an action: the steps that each new chunk is to continue."""
        pre, _ = memories[0].processors
        steps = self.spec.chunk_steps
        device = self._inputs.device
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

        def prepared(age: int) -> Any:
            return pre(self._inputs([_seen(request, age) for request in requests]) | ({} if age else newest))

        return self._with_history(requests, prepared), delays

    def _postprocess(
        self, requests: Sequence[ChunkRequest], memories: Sequence[Memory], actions: Tensor
    ) -> list[Floats]:
        """It must follow `_preprocess` of the same robots, which has left their relative actions' anchors."""
        _, post = memories[0].processors
        chunks = post(actions.float()).cpu().double().numpy()
        return [self._remember(*own) for own in zip(requests, memories, chunks, strict=True)]

    def _generators(self, requests: Sequence[ChunkRequest]) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(noise_seed(self._tuning.seed, request)) for request in requests]

    def _with_history(self, requests: Sequence[ChunkRequest], prepared: Callable[[int], Batch]) -> Batch:
        """Frames are preprocessed oldest first, as LeRobot's loop does, so relative actions start from the newest."""
        ages = self._checkpoint.wiring.ages_ticks
        frames = [prepared(age) for age in ages]
        batch = frames[-1] | {key: torch.stack([own[key] for own in frames], 1) for key in self._history_keys}
        if self._config.type == "pi05" and self._history_keys:
            too_old = [[age > request.tick for age in ages] for request in requests]
            batch |= {f"{key}_is_pad": torch.tensor(too_old, device=self._inputs.device) for key in self._history_keys}
        return batch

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


def _seen(request: ChunkRequest, age_ticks: int) -> Observation:
    return request.history[-age_ticks] if age_ticks else request.observation
