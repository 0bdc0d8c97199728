"""Reads the parts of an action expert that know the denoising step, and turns them into tables."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.weights import Architecture, Linear, TorchLinear
from vla_runtime.models.expert import ActionExpert
from vla_runtime.models.flow import flow_times
from vla_runtime.models.reader import WeightReader


def time_waves(times: Tensor, width: int, min_period: float, max_period: float) -> Tensor:
    """[...] -> float32 [..., width]: sines, then cosines."""
    periods = min_period * (max_period / min_period) ** torch.linspace(0, 1, width // 2, dtype=torch.float64)
    angles = times.cpu()[..., None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).to(times.device, torch.float32)


def embed_times(steps: int, width: int, min_period: float, max_period: float) -> Tensor:
    """A row for each step, and one for time 0."""
    return time_waves(F.pad(flow_times(steps), (0, 1)), width, min_period, max_period)


def action_time_mlp(reader: WeightReader, axes: int, times: Tensor) -> tuple[Linear, Tensor, Linear]:
    """pi0 and SmolVLA mix an action with its time in an MLP. Its first product splits into one for each of the two."""
    hidden = times.shape[1]
    action_in = reader.float_linear("action_in_proj", hidden, axes)
    mixing = reader.float_linear("time_mlp_in", hidden, 2 * hidden)
    of_action, of_time = mixing.weight.chunk(2, dim=1)
    assert action_in.bias is not None
    folded = TorchLinear(of_action @ action_in.weight, of_action @ action_in.bias)
    step_biases = F.linear(times.to(of_time.device), of_time, mixing.bias)
    return folded, step_biases, reader.float_linear("time_mlp_out", hidden, hidden)


def adaptive_expert(
    reader: WeightReader, name: str, sizes: Architecture, depth: int, axes: int, times: Tensor
) -> ActionExpert:
    """pi0.5's expert, in which the time sets each norm."""
    hidden = sizes.hidden
    conditions = times.to(reader.backend.device)
    for layer in ("time_mlp_in", "time_mlp_out"):
        conditions = F.silu(reader.float_linear(layer, hidden, hidden)(conditions))

    def norm(norm_name: str) -> Tensor:
        table: Tensor = reader.float_linear(f"{norm_name}.dense", 3 * hidden, hidden)(conditions).view(-1, 3, hidden)
        table[:, 0] += 1
        return table

    layers = [reader.layer(f"{name}.layers.{number}", sizes, norm) for number in range(depth)]
    head = reader.float_linear("action_out_proj", axes, hidden)
    return ActionExpert(
        weights=reader.transformer(sizes, layers, final_norm=norm(f"{name}.norm"), head=head),
        cache_layers=list(range(depth)),
        action_in=reader.float_linear("action_in_proj", hidden, axes),
    )
