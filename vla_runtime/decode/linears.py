"""Swaps a model's linear layers for the fastest exact ones that this machine has."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vla_runtime.decode.kernels.arena import Arena, empty_in_huge_pages
from vla_runtime.errors import DecodeError

CHECK_EVERY_OUTPUTS = 13  # coprime with a panel's width, so that every lane is tried
CHECK_TOLERANCES = {None: 1e-4, "int8": 0.05, "int6": 0.15}
Rounding = Literal["int8", "int6"] | None  # of the weights, which is lossy


class Linear(Protocol):
    def multiply(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in] -> [rows, out], plus `residual` if one is given."""


class PortableLinear(nn.Module):
    """torch's own product, for any device."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias, self.weight_bytes = weight, bias, weight.nbytes

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def multiply(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = self.forward(x)
        return out if residual is None else out.add_(residual)


class Columns(nn.Module):
    """Some outputs of a joined layer. It keeps the stock model working without a second copy of the weights."""

    def __init__(self, joined: nn.Module, start: int, stop: int) -> None:
        super().__init__()
        self.joined, self.columns = joined, slice(start, stop)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.joined(x)[..., self.columns]
        return out


def packing_lanes(device: torch.device, dtype: torch.dtype) -> int | None:
    """The vector width that the packed kernel would use here, or None where only the portable path runs."""
    if device.type != "cpu" or dtype != torch.float32 or find_spec("llvmlite") is None:
        return None
    from vla_runtime.decode.kernels.compile import vector_lanes

    return vector_lanes()


@dataclass(frozen=True)
class LinearMaker:
    device: torch.device
    dtype: torch.dtype
    lanes: int | None  # None: portable
    rounding: Rounding = None  # only when packed
    arena: Arena = field(default_factory=Arena)

    def make(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        if self.lanes is None:
            bias = None if bias is None else bias.to(self.device, self.dtype)
            return PortableLinear(weight.to(self.device, self.dtype), bias)
        from vla_runtime.decode.kernels.matmul import Layout
        from vla_runtime.decode.kernels.packed import PackedLinear, lossless_storage

        layout = Layout(self.rounding or lossless_storage(weight), self.lanes)
        packed = PackedLinear(weight, bias, layout, self.arena)
        # The check of the whole model has these layers on both sides, so each is tried against torch here.
        x = torch.randn(2, weight.shape[1], dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        some = slice(None, None, CHECK_EVERY_OUTPUTS)
        sample = weight[some].float()
        expected = F.linear(x, sample, None if bias is None else bias[some].float())
        scale = expected.norm() + sample.norm()  # the second term, in case the few sums cancel
        if (packed(x)[:, some] - expected).norm() > CHECK_TOLERANCES[self.rounding] * scale:
            raise DecodeError("The packed kernel disagrees with torch on this machine. Choose the portable path.")
        return packed

    def join(self, parent: nn.Module, names: tuple[str, ...]) -> Any:
        """One product for sibling layers that read the same input."""
        parts = [getattr(parent, name) for name in names]
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        weights = [part.weight for part in parts]
        shape = sum(map(len, weights)), weights[0].shape[1]
        room = empty_in_huge_pages(shape, weights[0].dtype) if weights[0].is_cpu else None
        joined, start = self.make(torch.cat(weights, out=room), bias), 0
        for name, part in zip(names, parts, strict=True):
            setattr(parent, name, Columns(joined, start, start + part.out_features))
            start += part.out_features
        return joined

    def convert(self, model: Any) -> None:
        """One layer at a time, so that the old and the new weights are never both in memory."""
        for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
            old = model.get_submodule(name)
            is_head = self.rounding == "int6" and old is model.get_output_embeddings()
            maker = replace(self, rounding="int8") if is_head else self  # a drafter's head feels rounding most
            model.set_submodule(name, maker.make(old.weight.T if isinstance(old, Conv1D) else old.weight, old.bias))
