"""LeRobot's other types. They may keep anything between calls, so each robot steps a copy, as LeRobot's loop would."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vla_policies.denoising import noise_seed
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.saved import ACTION
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.errors import InputError

DELTA_INDICES = ("observation_delta_indices", "image_observation_delta_indices", "state_observation_delta_indices")


class SteppedPolicy:
    max_batch = 1

    def __init__(self, checkpoint: Checkpoint, network: Any, processors: tuple[Any, Any], tuning: Tuning) -> None:
        self.spec, self.network, self._processors, self._seed = checkpoint.spec, network, processors, tuning.seed
        self._inputs = Inputs(checkpoint, network.config.device)
        oldest = min(index for name in DELTA_INDICES for index in getattr(network.config, name, None) or [0])
        if -oldest > self.spec.history_ticks:
            raise InputError(
                f"This {checkpoint.saved.type} checkpoint looks {-oldest} ticks back, beyond its n_obs_steps. "
                "That is not supported: run it with LeRobot's own loop."
            )

    def check_task(self, task: str) -> None:
        """Any will do: a policy either reads free text, or none."""

    def new_memory(self) -> tuple[Any, ...]:
        parts = copy_state(self.network, *self._processors)
        for part in parts:
            part.reset()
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
