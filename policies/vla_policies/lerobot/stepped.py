"""LeRobot's other types. They may keep anything between calls, so each robot has a copy of its own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vla_policies.denoising import noise_seed
from vla_policies.lerobot import module_graphs, proof
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.loading import guarded
from vla_policies.lerobot.recording import blank_request
from vla_policies.lerobot.routes import Route, StepByStep, whole_chunks
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.subtask_writers import OwnSubtaskWriter
from vla_policies.lerobot.tuning import Tuning
from vla_policies.lerobot.types import OWN_LOOP, STEPPED_TYPES
from vla_runtime.contracts import ChunkRequest, Floats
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
        self.network = network
        self._processors = processors
        self._seed = tuning.seed
        self._inputs = Inputs(checkpoint, network.config.device)
        oldest = min(index for name in DELTA_INDICES for index in getattr(network.config, name, None) or [0])
        if -oldest > checkpoint.spec.history_ticks:
            raise InputError(
                f"This {checkpoint.saved.type} checkpoint looks {-oldest} ticks back, beyond its n_obs_steps. "
                f"{OWN_LOOP}"
            )
        self._graphs: dict[str, module_graphs.Graphs] = {}
        self._route = self._choose_route(checkpoint)
        self.subtask_writer = None
        if tuning.subtasks is not None:
            self.subtask_writer = OwnSubtaskWriter(checkpoint, tuning.subtasks, network, processors[0], tuning.seed)
        spec = self._route.spec
        played = checkpoint.options.replan_steps or spec.replan_steps
        self.spec = replace(spec, replan_steps=min(played, spec.chunk_steps))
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
                    chunks.append(self._route(request, *parts))
                except Exception:
                    for part in parts:  # it stopped half-way
                        part.reset()
                    raise
        return chunks

    def _choose_route(self, checkpoint: Checkpoint) -> Route:
        stepped = StepByStep(checkpoint.spec, self._inputs)
        if checkpoint.saved.type in STEPPED_TYPES:
            return stepped
        blank = blank_request(checkpoint)
        with guarded(checkpoint):
            # A step may load its tokenizer on its first call. After this one, the robots' copies share it.
            self._processors[0](self._inputs([blank.observation]))
            whole = whole_chunks(self.network, checkpoint.spec, self._inputs)
            flaws = []
            routes: list[Route] = [stepped] if whole is None else [whole, stepped]
            for route in routes:
                if (flaw := proof.flaw(route, self.new_memory, blank)) is None:
                    return route
                flaws.append(flaw)
            if (failure := proof.own_failure(stepped, self.new_memory, blank)) is not None:
                raise InputError(
                    f"This {checkpoint.saved.type} policy fails on a made-up observation, in LeRobot's own loop too "
                    f"({failure}). Check its config.json, and whether it needs another --device or --dtype."
                )
        raise InputError(f"This {checkpoint.saved.type} policy cannot be run a chunk at a time: {flaws[0]}. {OWN_LOOP}")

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


def _random_request(request: ChunkRequest, seed: int, task: str) -> ChunkRequest:
    blank = replace(request.observation, task=task)
    count = len(request.history) + 1
    *history, present = (proof.random_observation(blank, seed * count + age) for age in range(count))
    return replace(request, tick=seed, observation=present, history=tuple(history))
