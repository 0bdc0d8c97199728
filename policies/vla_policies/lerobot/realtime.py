"""Real-time chunking: a flow policy's new chunk is steered to continue the actions that its robot is committed to.

LeRobot's guidance takes one delay for a whole batch. This is the same arithmetic with a delay for each row. Its
gradient does not pass through the network, so it is just the weighted error, and needs no autograd.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lerobot.policies.rtc.modeling_rtc import RTCProcessor
from torch import Tensor
from torch.nn import functional

from vla_runtime.contracts import ChunkRequest, Floats

ON_PLAN_SPREADS = 0.25  # a robot whose commands differ from its last chunk by more has held, or has been limited


class Delays(NamedTuple):
    weights: Tensor  # [robots, steps, 1]: 1 during a robot's delay, then falling to 0 at its target's end
    given: Tensor | None  # [robots, steps]: in place of guidance, the network is shown these steps free of noise


class Guidance:
    """Stands where the network keeps its RTCProcessor."""

    def __init__(self, config: Any, action_statistics: Mapping[str, Floats], trained_delay_ticks: int) -> None:
        self._trained_delay_ticks = trained_delay_ticks
        self.rtc_config, self._schedule = config, RTCProcessor(config).get_prefix_weights
        self._tolerance = ON_PLAN_SPREADS * _spread(action_statistics) + 1e-6

    def target(self, request: ChunkRequest, plan: Floats) -> Floats:
        """The committed actions, then the rest of the last chunk, in the robot's units. `plan` starts at its tick."""
        delay = len(request.prefix)
        if 0 < delay < len(plan) and (np.abs(plan[delay - 1] - request.prefix[-1]) <= self._tolerance).all():
            return np.concatenate([request.prefix, plan[delay : self.rtc_config.execution_horizon]])
        return request.prefix

    def delays(self, ticks: Sequence[int], targets: Sequence[Floats], steps: int, device: torch.device) -> Delays:
        weights, given = torch.zeros(len(ticks), steps, 1), torch.zeros(len(ticks), steps, dtype=torch.bool)
        for row, (delay, target) in enumerate(zip(ticks, targets, strict=True)):
            if delay <= self._trained_delay_ticks:
                given[row, :delay] = True
            else:
                weights[row, :, 0] = self._schedule(delay, len(target), steps)
        return Delays(weights.to(device), given.to(device) if self._trained_delay_ticks else None)

    def denoise_step(
        self,
        x_t: Tensor,
        prev_chunk_left_over: Tensor | None,
        inference_delay: Delays,
        time: float,
        original_denoise_step_partial: Callable[..., Tensor],
        execution_horizon: None = None,
    ) -> Tensor:
        """The guided velocity. Time runs from 1, all noise, to 0. LeRobot hands `inference_delay` on unread."""
        if prev_chunk_left_over is None:
            return original_denoise_step_partial(x_t)
        target = functional.pad(prev_chunk_left_over, (0, x_t.shape[-1] - prev_chunk_left_over.shape[-1]))
        if (given := inference_delay.given) is None:
            velocity = original_denoise_step_partial(x_t)
        else:
            velocity = original_denoise_step_partial(torch.where(given[..., None], target, x_t), time * ~given)
        error = (target - (x_t - time * velocity)) * inference_delay.weights
        gain: float = self.rtc_config.max_guidance_weight
        if time < 1:
            gain = min(gain, (time**2 + (1 - time) ** 2) / (time * (1 - time)))
        return velocity - gain * error

    def is_debug_enabled(self) -> bool:
        return False


def _spread(statistics: Mapping[str, Floats]) -> Floats:
    """About a standard deviation of each axis."""
    spread = statistics.get("std")
    for low, high in (("q01", "q99"), ("min", "max"), ("q10", "q90")):
        if spread is None and low in statistics and high in statistics:
            spread = (statistics[high] - statistics[low]) / 4
    return np.ones(1) if spread is None else spread.reshape(-1, spread.shape[-1])[0]
