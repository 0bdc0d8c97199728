"""LeRobot's other types. They may keep anything between calls, so each robot steps a copy, as LeRobot's loop would."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vla_policies.denoising import noise_seed
from vla_policies.lerobot import module_graphs
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.recording import blank_request
from vla_policies.lerobot.saved import ACTION
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats, Observation
from vla_runtime.errors import InputError, named
from vla_runtime.models.graphs import Device

CHECKED_CHUNKS = 6
# A graph may have frozen the task that it was recorded with. One of these is as long as that, and one is longer.
CHECKED_TASKS = ("put down the bottle", "slide the drawer shut and then wave at the camera")
DELTA_INDICES = ("observation_delta_indices", "image_observation_delta_indices", "state_observation_delta_indices")


class SteppedPolicy:
    max_batch = 1

    def __init__(
        self, checkpoint: Checkpoint, network: Any, processors: tuple[Any, Any], tuning: Tuning, recorder: Device | None
    ) -> None:
        self.spec, self.network, self._processors, self._seed = checkpoint.spec, network, processors, tuning.seed
        self._inputs = Inputs(checkpoint, network.config.device)
        oldest = min(index for name in DELTA_INDICES for index in getattr(network.config, name, None) or [0])
        if -oldest > self.spec.history_ticks:
            raise InputError(
                f"This {checkpoint.saved.type} checkpoint looks {-oldest} ticks back, beyond its n_obs_steps. "
                "That is not supported: run it with LeRobot's own loop."
            )
        self._graphs: dict[str, module_graphs.Graphs] = {}
        if recorder is not None and (problem := self._record(blank_request(checkpoint), recorder)):
            self._graphs = {}
            logging.getLogger(__name__).warning("LeRobot's network runs without a graph, which is slower: %s.", problem)

    @property
    def is_recorded(self) -> bool:
        return bool(self._graphs)

    def check_task(self, task: str) -> None:
        """Any will do: a policy either reads free text, or none."""

    def new_memory(self) -> tuple[Any, ...]:
        parts = copy_state(self.network, *self._processors)
        for part in parts:
            part.reset()
        module_graphs.install(parts[0], self._graphs)
        return parts

    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[tuple[Any, ...]]) -> list[Floats]:
        chunks, device = [], self._inputs.device
        for request, parts in zip(requests, memories, strict=True):
            devices = [] if device.type == "cpu" else [device.index or 0]
            # Not inference_mode: some planners take gradients.
            with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
                torch.manual_seed(noise_seed(self._seed, request))
                try:
                    chunks.append(self._predict(request, *parts))
                except Exception:
                    for part in parts:  # it stopped half-way
                        part.reset()
                    raise
        return chunks

    def _record(self, blank: ChunkRequest, recorder: Device) -> str | None:
        """The graphs are trusted only if two robots that take turns get their plain chunks. If not, it says why."""
        requests = [_random_request(blank, seed, CHECKED_TASKS[seed % 2]) for seed in range(CHECKED_CHUNKS)]
        recorded = [_random_request(blank, CHECKED_CHUNKS + seed, blank.observation.task) for seed in range(2)]

        def in_turns() -> Floats:
            memories = [self.new_memory(), self.new_memory()]
            return np.stack(self.predict_batch(requests, memories * (CHECKED_CHUNKS // 2)))

        try:
            expected = in_turns()
            memory = self.new_memory()
            run = partial(self.predict_batch, recorded, [memory] * 2)
            self._graphs = module_graphs.record_modules(memory[0], run, recorder)
            if not self._graphs:
                return "none of its modules could be recorded"
            return None if np.allclose(in_turns(), expected, 1e-3, 1e-4) else "its graphs differ from the plain call"
        except Exception as error:  # A network of an unknown type may raise anything on made-up observations.
            return f"it could not be recorded ({named(error)})"

    def _predict(self, request: ChunkRequest, network: Any, pre: Any, post: Any) -> Floats:
        steps = self.spec.chunk_steps
        for observation in request.history:
            self._queue_a_blank(network)  # so that it only takes the observation in
            network.select_action(pre(self._inputs([observation])))
        network.drop_queued_actions()
        batch, actions = pre(self._inputs([request.observation])), []
        for step in range(steps):
            if step and not network.count_queued_actions():  # it would plan again, from an observation that is past
                raise ValueError(f"the policy planned {step} steps, and its config.json says {steps}")
            action = network.select_action(dict(batch))
            actions.append(post(action[ACTION] if isinstance(action, Mapping) else action)[0])
        chunk: Floats = torch.stack(actions).cpu().double().numpy()
        return chunk

    def _queue_a_blank(self, network: Any) -> None:
        for name in network._action_queue_attrs:
            queue = getattr(network, name, None)
            if (queue := queue.get(ACTION) if isinstance(queue, dict) else queue) is not None:
                queue.append(torch.zeros(1, len(self.spec.action_names), device=self._inputs.device))


def _random_request(request: ChunkRequest, seed: int, task: str) -> ChunkRequest:
    random = np.random.default_rng(seed)

    def observe() -> Observation:
        blank = request.observation
        images = {name: random.integers(0, 256, frame.shape, np.uint8) for name, frame in blank.images.items()}
        return replace(blank, images=images, state=random.standard_normal(len(blank.state)), task=task)

    return replace(request, tick=seed, observation=observe(), history=tuple(observe() for _ in request.history))
