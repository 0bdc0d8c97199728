"""ACT, Diffusion and the flow policies: their chunk is a function of its inputs, so robots share one call."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lerobot.policies import prepare_observation_for_inference
from torch import Tensor

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.ensembling import Ensemble
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.realtime import Guidance
from vla_policies.lerobot.saved import ACTION, FLOW_TYPES, SCENE, STATE
from vla_policies.lerobot.sessions import copy_state, noise_seed
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats, Observation

MAX_BATCH = 64
Batch = dict[str, Any]


@dataclass
class Memory:
    processors: tuple[Any, ...]
    task: str = ""  # what was planned for another is neither continued nor averaged
    tick: int = 0
    chunk: Floats | None = None  # the last, from `tick` on
    ensemble: Ensemble | None = None

    def plan(self, request: ChunkRequest) -> Floats:
        """What is left of the last chunk."""
        if self.chunk is None or request.observation.task != self.task or request.tick < self.tick:
            return request.prefix[:0]
        return self.chunk[request.tick - self.tick :]


class BatchedPolicy:
    def __init__(self, checkpoint: Checkpoint, network: Any, processors: tuple[Any, Any], tuning: Tuning) -> None:
        config, self._type = network.config, checkpoint.saved.type
        self.spec, self._processors, self._tuning = checkpoint.spec, processors, tuning
        # LeRobot calls eval() on every module for each chunk, which costs more than all that the engine adds.
        self.network, self._untouched = copy(network), network
        self.network.eval = lambda: self.network
        self._inputs, self._ages_ticks = Inputs(checkpoint, config.device), checkpoint.wiring.ages_ticks
        # The usual steps keep nothing beyond one call: a relative action's anchor is set for each row of each batch.
        self.max_batch = 1 if checkpoint.saved.unusual_steps() else MAX_BATCH
        self._history_keys: list[str] = []  # which the network takes as [robots, frames, ...]
        if self._type == "diffusion" or getattr(config, "use_visual_memory", False):
            self._history_keys += checkpoint.wiring.cameras
        if self._type == "diffusion" or getattr(config, "use_proprioceptive_memory", False):
            self._history_keys += [key for key in (STATE, SCENE) if key in checkpoint.wiring.vectors]
        self._guidance = None
        if tuning.rtc:
            guidance = Guidance(config.rtc_config, checkpoint.statistics.get(ACTION, {}), tuning.trained_delay_ticks)
            self._guidance = network.model.rtc_processor = guidance

    def check_task(self, task: str) -> None:
        """Any will do: a policy either reads free text, or none."""

    def new_memory(self) -> Memory:
        return Memory(self._processors if self.max_batch > 1 else copy_state(*self._processors))

    @torch.inference_mode()
    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        alike: dict[Any, list[int]] = {}  # frames of different sizes cannot be stacked, and only the policy may resize
        for row, (request, memory) in enumerate(zip(requests, memories, strict=True)):
            sizes = tuple(request.observation.images[name].shape for name in self.spec.cameras)
            alike.setdefault((sizes, id(memory.processors)), []).append(row)
        chunks: dict[int, Floats] = {}
        for rows in alike.values():
            together = self._predict([requests[row] for row in rows], [memories[row] for row in rows])
            if not np.isfinite(together).all():  # or it would spoil the robot's later chunks too
                raise ValueError("the policy's chunk holds NaN or infinity")
            chunks.update(zip(rows, together, strict=True))
        return [self._remember(requests[row], memories[row], chunks[row]) for row in range(len(requests))]

    @torch.inference_mode()
    def call_directly(self, request: ChunkRequest) -> Floats:
        """One chunk the way LeRobot's own examples get it, for benchmarks to compare with."""
        (pre, post), inputs = self._processors, self._inputs

        def prepared(observation: Observation) -> Any:
            frame: dict[str, Any] = {key: observation.images[name] for key, name in inputs.cameras.items()}
            frame |= {key: observation.state[part].astype(np.float32) for key, part in inputs.vectors.items()}
            return pre(prepare_observation_for_inference(frame, inputs.device, observation.task))

        batch = self._with_history([request], lambda age: prepared(_seen(request, age)))
        chunk: Floats = post(self._untouched.predict_action_chunk(batch))[0].numpy()
        return chunk

    def _predict(self, requests: list[ChunkRequest], memories: list[Memory]) -> Floats:
        """[robots, steps, axes]."""
        (pre, post), steps = memories[0].processors, self.spec.chunk_steps
        guided: Batch = {}
        extra: Batch = {}
        if self._guidance is not None and any(delays := [len(request.prefix) for request in requests]):
            targets = [self._guidance.target(own, kept.plan(own)) for own, kept in zip(requests, memories, strict=True)]
            guided["inference_delay"] = self._guidance.delays(delays, targets, steps, self._inputs.device)
            # The preprocessor treats them as it did in training: made relative to the present state, then normalised.
            padded = np.stack([np.pad(target, ((0, steps - len(target)), (0, 0))) for target in targets])
            extra[ACTION] = torch.from_numpy(padded).to(self._inputs.device, torch.float32)

        def prepared(age: int) -> Any:
            return pre(self._inputs([_seen(request, age) for request in requests]) | ({} if age else extra))

        batch = self._with_history(requests, prepared)
        if guided:
            target, aloha = batch.pop(ACTION), getattr(self.network.config, "adapt_to_pi_aloha", False)
            guided["prev_chunk_left_over"] = self.network._pi_aloha_encode_actions_inv(target) if aloha else target
        chunks: Floats = post(self._sample(batch, requests, guided).float()).cpu().double().numpy()
        return chunks

    def _with_history(self, requests: Sequence[ChunkRequest], prepared: Callable[[int], Batch]) -> Batch:
        """Frames are preprocessed oldest first, as LeRobot's loop does, so relative actions start from the newest."""
        frames = [prepared(age) for age in self._ages_ticks]
        batch = frames[-1] | {key: torch.stack([own[key] for own in frames], 1) for key in self._history_keys}
        if self._type == "pi05" and self._history_keys:
            too_old = [[age > request.tick for age in self._ages_ticks] for request in requests]
            batch |= {f"{key}_is_pad": torch.tensor(too_old, device=self._inputs.device) for key in self._history_keys}
        return batch

    def _sample(self, batch: Batch, requests: list[ChunkRequest], guided: Batch) -> Tensor:
        predict: Callable[..., Tensor] = self.network.predict_action_chunk
        if self._type == "act":
            return predict(batch)
        config, flows = self.network.config, self._type in FLOW_TYPES
        shape = (config.chunk_size, config.max_action_dim) if flows else (config.horizon, len(self.spec.action_names))
        generators = [torch.Generator().manual_seed(noise_seed(self._tuning.seed, request)) for request in requests]
        noise = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
        if flows:
            return predict(batch, noise=noise, **guided)
        # DDPM adds noise at each step. Its scheduler takes a generator for each row, but LeRobot passes none down.
        model = self.network.diffusion
        model.conditional_sample = partial(model.conditional_sample, generator=generators)
        try:
            return predict(batch, noise=noise)
        finally:
            del model.conditional_sample

    def _remember(self, request: ChunkRequest, memory: Memory, chunk: Floats) -> Floats:
        task = request.observation.task
        if (coefficient := self._tuning.ensemble_coefficient) is not None:
            earlier = memory.ensemble if task == memory.task else None
            memory.ensemble = Ensemble.after(earlier, request.tick - request.slipped_ticks, chunk, coefficient)
            chunk = memory.ensemble.actions
        if self._guidance is not None:
            memory.chunk = np.concatenate([request.prefix, chunk[len(request.prefix) :]])
        memory.task, memory.tick = task, request.tick
        return chunk


def _seen(request: ChunkRequest, age_ticks: int) -> Observation:
    return request.history[-age_ticks] if age_ticks else request.observation
