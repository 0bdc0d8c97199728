"""pi0, pi0.5 and SmolVLA on our own transformer. LeRobot's processors run on the host, and never see the frames."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.processed import Memory, ProcessedPolicy
from vla_policies.lerobot.saved import ACTION, STATE, TOKEN_MASK, TOKENS
from vla_policies.lerobot.subtask_writers import pi05_writer
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.models.denoiser import Begun
from vla_runtime.models.flow import FlowInput, FlowParts, checked_denoiser
from vla_runtime.models.subtasks import sight_of


class FlowPolicy(ProcessedPolicy):
    def __init__(
        self, checkpoint: Checkpoint, config: Any, parts: FlowParts, processors: tuple[Any, Any], tuning: Tuning
    ) -> None:
        super().__init__(checkpoint, config, processors, tuning)
        self.tolerance = tuning.tolerance or 0.0
        self._network, self.denoiser = checked_denoiser(parts)
        self._cameras = [
            checkpoint.wiring.cameras[key] for key in config.image_features if key in checkpoint.wiring.cameras
        ]
        self._inputs.cameras = {}
        self.subtask_writer = None
        if (settings := tuning.subtasks) is not None:
            self.subtask_writer = pi05_writer(checkpoint, settings, config, processors[0], self._network, self._cameras)

    def check_task(self, task: str) -> None:
        if self.subtask_writer is not None:
            self.subtask_writer.check_task(task)

    def batch_key(self, request: ChunkRequest) -> Hashable:
        return None

    @torch.inference_mode()
    def begin(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> Begun:
        batch, delays = self._preprocess(requests, memories)
        tokens = batch[TOKENS].numpy()
        masks = batch[TOKEN_MASK].numpy().astype(bool)
        states = batch[STATE].numpy()
        inputs = []
        for row, request in enumerate(requests):
            frames = [request.observation.images[name] for name in self._cameras]
            own = FlowInput(frames, tokens[row][masks[row]].tolist(), states[row], sight=sight_of(request.observation))
            if delays is not None:
                own = own._replace(
                    target=batch[ACTION].numpy()[row],
                    guidance=delays.weights.numpy()[row, :, 0],
                    given_steps=0 if delays.given is None else int(delays.given.numpy()[row].sum()),
                )
            inputs.append(own)
        self._network.condition(inputs)
        noise = np.stack(
            [torch.randn(self._network.shape, generator=own).numpy() for own in self._generators(requests)]
        )

        @torch.inference_mode()
        def finish(points: np.ndarray) -> list[Floats]:
            return self._postprocess(requests, memories, torch.from_numpy(points[:, :, : len(self.spec.action_names)]))

        return Begun(noise, None, finish)

    def _predict(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        return self.denoiser.plainly(self.begin(requests, memories))
