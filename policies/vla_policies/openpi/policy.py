"""An openpi checkpoint on our own transformer, between openpi's transforms."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_policies.denoising import noise_seed
from vla_policies.openpi.checkpoint import Checkpoint
from vla_policies.openpi.setups import Setup
from vla_policies.openpi.transforms import Transforms
from vla_policies.pi.layout import plain_name
from vla_policies.pi.network import read_parts
from vla_policies.pi.subtask_writer import PiSubtaskWriter
from vla_policies.tensors import AGAIN, check_values, weight_files
from vla_runtime.common.resizing import resize
from vla_runtime.contracts import ChunkRequest, Floats, Observation
from vla_runtime.errors import InputError
from vla_runtime.models.denoiser import Begun, default_tolerance
from vla_runtime.models.flow import FlowInput, FlowNetwork, FlowParts, checked_denoiser
from vla_runtime.models.reader import Mismatch, WeightReader
from vla_runtime.models.subtasks import sight_of
from vla_runtime.models.weights import WeightFiles

TIME_PERIODS = (4e-3, 4.0)


class OpenpiPolicy:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype, backend: str, max_batch: int) -> None:
        """The checkpoint has no problems."""
        assert checkpoint.statistics is not None
        assert checkpoint.prompts is not None
        options = checkpoint.options
        setup = checkpoint.setup
        self.spec = checkpoint.spec
        self.openpi_defaults = _gateway_defaults(setup)
        self.masked_cameras = tuple(name for name in setup.platform.cameras if name not in setup.cameras)
        self.tolerance = default_tolerance(torch.device(device), dtype)
        if options.tolerance is not None:
            self.tolerance = options.tolerance
        self._seed = options.seed
        self._prompts = checkpoint.prompts
        self._transforms = Transforms(setup, checkpoint.statistics)
        parts = _read_weights(checkpoint, device, dtype, backend)
        self.max_batch = min(max_batch, parts.most_robots)
        self._network, self.denoiser = checked_denoiser(replace(parts, most_robots=self.max_batch))
        self.subtask_writer = _subtask_writer(checkpoint, self._network, self._transforms)

    def check_task(self, task: str) -> None:
        (self.subtask_writer or self._prompts).check_task(task)

    def new_memory(self) -> None:
        """Each chunk is made from its observation alone, as in openpi."""

    def batch_key(self, request: ChunkRequest) -> Hashable:
        return None

    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[None]) -> list[Floats]:
        chunks = []
        for start in range(0, len(requests), self.max_batch):
            some = slice(start, start + self.max_batch)
            chunks += self.denoiser.plainly(self.begin(requests[some], memories[some]))
        return chunks

    def begin(self, requests: Sequence[ChunkRequest], memories: Sequence[None]) -> Begun:
        self._network.condition([self._input(request.observation) for request in requests])
        generators = [np.random.default_rng(noise_seed(self._seed, request)) for request in requests]
        noise = np.stack([generator.standard_normal(self._network.shape, np.float32) for generator in generators])

        def finish(points: np.ndarray) -> list[Floats]:
            pairs = zip(points, requests, strict=True)
            return [self._transforms.actions(chunk, request.observation.state) for chunk, request in pairs]

        return Begun(noise, None, finish)

    def _input(self, observation: Observation) -> FlowInput:
        """A masked camera takes no position and is never attended to, so leaving it out changes nothing."""
        state = self._transforms.state(observation.state)
        frames = [observation.images[name] for name in self.spec.cameras]
        return FlowInput(frames, self._prompts.tokens(observation.task, state), state, sight=sight_of(observation))


def _subtask_writer(checkpoint: Checkpoint, network: FlowNetwork, transforms: Transforms) -> PiSubtaskWriter | None:
    if checkpoint.subtasks is None:
        return None
    assert checkpoint.subtask_prompts is not None
    assert checkpoint.prompts is not None
    return PiSubtaskWriter(
        network,
        checkpoint.subtasks,
        checkpoint.subtask_prompts,
        list(checkpoint.spec.cameras),
        lambda observation: transforms.state(observation.state),
        checkpoint.prompts.check_task,
    )


def _read_weights(checkpoint: Checkpoint, device: str, dtype: torch.dtype, backend: str) -> FlowParts:
    assert checkpoint.sizes is not None
    files = WeightFiles(weight_files(checkpoint.folder))
    names = {plain_name(name): name for name in files}
    # These networks were trained in bfloat16, and may overflow float16.
    reader = WeightReader(files, names, backend, device, dtype if dtype == torch.float32 else torch.bfloat16)
    try:
        return read_parts(
            reader,
            checkpoint.sizes,
            cameras=len(checkpoint.setup.cameras),
            resize=_resize,
            chunk_steps=checkpoint.setup.action_horizon,
            most_tokens=checkpoint.setup.max_token_len,
            denoising_steps=checkpoint.options.denoising_steps,
            periods=TIME_PERIODS,
            writes=checkpoint.subtasks is not None,
        )
    except Mismatch as error:
        check_values(checkpoint.folder)
        raise InputError(f"The weights in {checkpoint.folder} are damaged: {error}. {AGAIN}") from error


def _resize(frames: Tensor, side: int) -> Tensor:
    """It goes through the host, to get openpi's pixels exactly. openpi's clients send frames that need none of it."""
    squares = np.stack([resize(frame, (side, side), "pad") for frame in frames.cpu().numpy()])
    return torch.from_numpy(squares).to(frames.device) / 255


def _gateway_defaults(setup: Setup) -> dict[str, Any]:
    """These are keys of the [openpi] table, set as this set-up's example client needs them."""
    state_keys = setup.platform.state_keys
    defaults: dict[str, Any] = {
        "state": {key: {"start": span.start, "end": span.stop} for key, span in state_keys.items()},
        "task": setup.default_prompt,
        "reply_steps": setup.reply_steps and min(setup.reply_steps, setup.action_horizon),
        "metadata": {"reset_pose": list(setup.reset_pose)} if setup.reset_pose else None,
    }
    return {key: value for key, value in defaults.items() if value}
