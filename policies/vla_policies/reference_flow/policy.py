"""reference-flow as the runtime sees it."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vla_policies.denoising import noise_seed
from vla_policies.reference_flow.config import FlowConfig
from vla_policies.reference_flow.network import EPS, PERIODS, SENSED_ROWS, Sensing
from vla_policies.tensors import AGAIN, check_values, weight_files
from vla_runtime.common import checkpoints, tasks
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.errors import InputError
from vla_runtime.models import expert_reading
from vla_runtime.models.denoiser import Begun, default_tolerance
from vla_runtime.models.expert import PrefixTransformer
from vla_runtime.models.flow import FlowInput, FlowParts, checked_denoiser
from vla_runtime.models.reader import Architecture, Mismatch, WeightReader
from vla_runtime.models.weights import WeightFiles

TASKS_REMEMBERED = 256


class ConveyorSenses:
    """The words choose the locator's filter, which comes to the device after the state."""

    rows = SENSED_ROWS
    rows_after_tokens = 0

    def __init__(self, reader: WeightReader, config: FlowConfig) -> None:
        self._sensing = Sensing(config).requires_grad_(False).to(reader.backend.device)
        for name, weight in self._sensing.state_dict().items():
            weight.copy_(reader.tensor(name, *weight.shape))
        self._state_size = len(config.state_names)
        self.filter_size = self._sensing.locator.filter.embedding_dim
        self.pixel_shape: tuple[int, ...] = (1, *config.view_shape(*config.cameras), 3)

    def filters(self, words: list[int]) -> np.ndarray:
        locator = self._sensing.locator
        return locator.filters(torch.tensor([words], device=locator.filter.weight.device)).flatten().cpu().numpy()

    def pixels(self, frames: Tensor) -> Tensor:
        if frames.shape[1:] == self.pixel_shape[1:]:
            return frames.float()
        resized = F.interpolate(frames.permute(0, 3, 1, 2).float(), self.pixel_shape[1:3], mode="area")
        return resized.permute(0, 2, 3, 1)

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        locator = self._sensing.locator
        filters = states[:, self._state_size :].unflatten(1, locator.filter_shape).transpose(0, 1)
        rows: Tensor = self._sensing(locator.locate(pixels.unbind(1), filters), states[:, : self._state_size])
        return rows


class ReferenceFlowPolicy:
    fingerprint: str | None = None  # Of its checkpoint.
    known_tasks: tuple[str, ...] = ()

    def __init__(
        self, config: FlowConfig, parts: FlowParts, senses: ConveyorSenses, seed: int, tolerance: float
    ) -> None:
        self.config = config
        self.spec = config.spec
        self.example_task = config.words[0]
        self.tolerance = tolerance
        self._network, self.denoiser = checked_denoiser(parts)
        self._senses = senses
        self._seed = seed
        self._read_task = lru_cache(TASKS_REMEMBERED)(self._read_new_task)

    def check_task(self, task: str) -> None:
        self._read_task(task)

    def new_memory(self) -> None:
        """The committed actions, which each request brings, are all that it continues."""

    def batch_key(self, request: ChunkRequest) -> Hashable:
        return None

    def predict_batch(self, requests: Sequence[ChunkRequest], memories: Sequence[None]) -> list[Floats]:
        return self.denoiser.plainly(self.begin(requests, memories))

    def begin(self, requests: Sequence[ChunkRequest], memories: Sequence[None]) -> Begun:
        self._network.condition([self._input(request) for request in requests])
        generators = [np.random.default_rng(noise_seed(self._seed, request)) for request in requests]
        noise = np.stack([generator.standard_normal(self._network.shape, np.float32) for generator in generators])

        def finish(points: np.ndarray) -> list[Floats]:
            points = np.where(np.isfinite(points), points, np.nan)  # Clipping would hide an infinity.
            return [self.config.actions(own, r.observation.state) for own, r in zip(points, requests, strict=True)]

        return Begun(noise, None, finish)

    def _input(self, request: ChunkRequest) -> FlowInput:
        observation = request.observation
        tokens, filters = self._read_task(observation.task)
        return FlowInput(
            frames=[observation.images[name] for name in self.config.cameras],
            tokens=tokens,
            state=np.concatenate([observation.state, filters]),
            target=self.config.normalised(request.prefix, observation.state),
            given_steps=len(request.prefix),
        )

    def _read_new_task(self, task: str) -> tuple[list[int], np.ndarray]:
        self.config.check_task(task)
        words = self.config.word_ids(task)
        return [word for word in words if word], self._senses.filters(words)


def load(
    folder: Path, seed: int, tolerance: float | None, device: str, dtype: torch.dtype, backend: str
) -> ReferenceFlowPolicy:
    config = FlowConfig.load(folder)
    files = WeightFiles(weight_files(folder))
    reader = WeightReader(files, {name: name for name in files}, backend, device, dtype)
    try:
        senses = ConveyorSenses(reader.within("sensing"), config)
        parts = _read_parts(reader, config, senses)
    except Mismatch as error:
        check_values(folder)
        raise InputError(f"The weights in {folder} do not fit its vla_policy.json: {error}. {AGAIN}") from error
    if tolerance is None:
        tolerance = default_tolerance(torch.device(device), dtype)
    policy = ReferenceFlowPolicy(config, parts, senses, seed, tolerance)
    policy.fingerprint = checkpoints.digest(folder)
    policy.known_tasks = tasks.of_checkpoint(folder)
    return policy


def _read_parts(reader: WeightReader, config: FlowConfig, senses: ConveyorSenses) -> FlowParts:
    sizes = Architecture(
        vocabulary=len(config.words) + 1,
        hidden=config.hidden,
        intermediate=config.intermediate,
        heads=config.heads,
        kv_heads=1,
        head_dim=config.hidden // config.heads,
        eps=EPS,
    )
    embedding = reader.floats("embed_tokens.weight", sizes.vocabulary, sizes.hidden)
    last = config.layers - 1
    layers = [
        reader.layer(
            f"prefix.layers.{number}",
            sizes,
            lambda name: reader.floats(f"{name}.weight", sizes.hidden),
            keys_only=number == last,
        )
        for number in range(config.layers)
    ]
    axes = len(config.action_names)
    times = expert_reading.embed_times(config.denoising_steps, sizes.hidden, *PERIODS)
    expert = expert_reading.adaptive_expert(reader, "expert", sizes, config.layers, axes, times)
    reader.require_all_read()
    return FlowParts(
        backend=reader.backend,
        senses=senses,
        prefix=PrefixTransformer(weights=reader.transformer(sizes, layers, embedding=embedding)),
        expert=expert,
        shape=(config.chunk_steps, axes),
        state_size=len(config.state_names) + senses.filter_size,
        most_tokens=config.task_words + 1,
        steps=config.denoising_steps,
    )
