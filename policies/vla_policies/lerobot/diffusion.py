"""Diffusion Policy: LeRobot's own encoder and U-Net, with the engine taking the steps of DDPM or DDIM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.processed import Memory, ProcessedPolicy
from vla_policies.lerobot.recording import RecordedCall, blank_request
from vla_policies.lerobot.tuning import MAX_BATCH, Tuning
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.models.denoiser import Begun, Denoiser, Schedule
from vla_runtime.models.graphs import Device

NORMAL_DRAWS_AT_ONCE = 16  # torch draws in runs of this many, so whole runs are the same in one call as in several.


class DiffusionNetwork:
    backend = "torch"

    def __init__(self, model: Any, shape: tuple[int, int], conditioning: Tensor) -> None:
        """`conditioning` is one robot's."""
        self.shape = shape
        self._unet = model.unet
        self._conditioning = conditioning.new_zeros(MAX_BATCH, conditioning.shape[1])
        config = model.config
        self._clip = config.clip_sample_range if config.clip_sample else torch.inf
        model.noise_scheduler.set_timesteps(model.num_inference_steps)
        self._timesteps = model.noise_scheduler.timesteps.to(conditioning.device)
        self.schedule, by_step = _schedule(model.noise_scheduler, config)
        self._by_step = by_step.to(conditioning.device)

    def condition(self, conditioning: Tensor) -> None:
        self._conditioning[: len(conditioning)] = conditioning

    def assign(self, robots: list[int]) -> None:
        """A row finds its robot's conditioning by index."""

    def aims(self, points: Tensor, steps: Tensor, robots: Tensor) -> Tensor:
        output = self._unet(points, self._timesteps[steps], global_cond=self._conditioning[robots])
        of_point, of_output, divisor, unclipped_share = self._by_step[steps][:, :, None, None].unbind(1)
        clean: Tensor = (of_point * points + of_output * output) / divisor
        return clean.clamp(-self._clip, self._clip).lerp_(clean, unclipped_share)


def _schedule(scheduler: Any, config: Any) -> tuple[Schedule, Tensor]:
    """diffusers' step in the engine's form, and for each step the four numbers that turn an output into an aim."""
    timesteps = scheduler.timesteps
    is_ddpm = config.noise_scheduler_type == "DDPM"
    if is_ddpm:
        following = torch.cat([timesteps[1:], torch.tensor([-1])])
    else:
        following = timesteps - config.num_train_timesteps // len(timesteps)
    signal = scheduler.alphas_cumprod[timesteps]  # The clean chunk's share of the variance.
    next_signal = torch.where(following >= 0, scheduler.alphas_cumprod[following.clamp(min=0)], 1.0)
    ones = torch.ones_like(signal)
    if is_ddpm:
        beta = 1 - signal / next_signal
        keep = (1 - beta).sqrt() * (1 - next_signal) / (1 - signal)
        pull = next_signal.sqrt() * beta / (1 - signal)
        spread = ((1 - next_signal) / (1 - signal) * beta).sqrt()
        unclipped_share = 0 * ones
    else:
        keep = ((1 - next_signal) / (1 - signal)).sqrt()
        pull = next_signal.sqrt() - keep * signal.sqrt()
        spread = 0 * ones
        # DDIM clips the clean chunk, but keeps the noise that it worked out from the unclipped one.
        unclipped_share = -keep * signal.sqrt() / pull
    if config.prediction_type == "epsilon":
        to_clean = [ones, -(1 - signal).sqrt(), signal.sqrt()]
    else:
        to_clean = [0 * ones, ones, ones]
    return Schedule(keep.numpy(), pull.numpy(), spread.numpy()), torch.stack([*to_clean, unclipped_share], dim=1)


class DiffusionPolicy(ProcessedPolicy):
    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, network: Any, processors: tuple[Any, Any], tuning: Tuning, recorder: Device | None
    ) -> None:
        super().__init__(checkpoint, network.config, processors, tuning)
        self.network = network
        self.tolerance = tuning.tolerance or 0.0
        self._encode = RecordedCall(self._encode_plainly, "The image encoder")
        example = self._observed([blank_request(checkpoint)], [self.new_memory()])
        if recorder is not None:
            self._encode.record(recorder, example, self.max_batch)
        shape = (network.config.horizon, len(self.spec.action_names))
        self._denoising = DiffusionNetwork(network.diffusion, shape, self._encode(example))
        self.denoiser = Denoiser(self._denoising, self._inputs.device, recorder)

    @torch.inference_mode()
    def begin(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> Begun:
        self._denoising.condition(self._encode(self._observed(requests, memories)))
        schedule = self._denoising.schedule
        has_kicks = bool(schedule.spread.any())
        noise = np.stack([self._draw(own, 1 + has_kicks * len(schedule)) for own in self._generators(requests)])
        first_step = self._config.n_obs_steps - 1  # The chunk starts at the oldest observation's tick.

        @torch.inference_mode()
        def finish(points: np.ndarray) -> list[Floats]:
            return self._postprocess(requests, memories, torch.from_numpy(points[:, first_step:]))

        return Begun(noise[:, 0], noise[:, 1:] if has_kicks else None, finish)

    def _predict(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        return self.denoiser.plainly(self.begin(requests, memories))

    def _observed(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> dict[str, Tensor]:
        batch, _ = self._preprocess(requests, memories)
        return {key: batch[key] for key in self._inputs.history_keys}

    def _encode_plainly(self, batch: dict[str, Tensor]) -> Tensor:
        if cameras := self._config.image_features:
            batch = batch | {"observation.images": torch.stack([batch[key] for key in cameras], dim=2)}
        conditioning: Tensor = self.network.diffusion._prepare_global_conditioning(batch)
        return conditioning

    def _draw(self, generator: torch.Generator, count: int) -> np.ndarray:
        """The same numbers as LeRobot draws: for the first point, and then for each step."""
        steps, axes = self._denoising.shape
        if steps * axes % NORMAL_DRAWS_AT_ONCE == 0:
            return torch.randn(count, steps, axes, generator=generator).numpy()
        return np.stack([torch.randn(steps, axes, generator=generator).numpy() for _ in range(count)])
