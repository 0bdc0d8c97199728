"""A linear layer whose weights are packed for the kernel."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.cpu import amx
from vla_runtime.backends.cpu.builder import RUN
from vla_runtime.backends.cpu.compile import Library
from vla_runtime.backends.cpu.matmul import FOURTH_SHIFTS, Layout, Storage, matmul_module
from vla_runtime.backends.cpu.transpose import transpose
from vla_runtime.backends.memory import Arena
from vla_runtime.backends.weights import Linear

PACKED_AT_ONCE = 2**20  # In weights.


@cache
def _library(layout: Layout) -> Library:
    if layout.storage == "amx":
        if not amx.is_usable():
            raise RuntimeError("this process cannot use AMX")
        return Library(amx.amx_module, (), layout.lanes)
    return Library(matmul_module, (layout,), layout.lanes)


def lossless_storage(weights: list[Tensor]) -> Storage:
    """The narrowest type that holds these weights exactly. Reading them is most of a decoding step's time."""
    narrow: tuple[Storage, ...] = ("bfloat16", "float16")
    for storage in narrow:
        if all(_fits(weight, getattr(torch, storage)) for weight in weights):
            return storage
    return "float32"


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """The first row is tried first, since it usually settles the matter."""
    return weight.dtype == dtype or all(torch.equal(w.to(dtype).to(w.dtype), w) for w in (weight[:1], weight))


class PackedLinear(Linear):
    """Takes and returns fp32. Integer storage is lossy, with one scale for each output."""

    def __init__(self, weights: list[Tensor], bias: Tensor | None, layout: Layout, arena: Arena | None = None) -> None:
        """The weights, each [outputs, inputs], are stacked along their outputs."""
        super().__init__()
        self.layout = layout
        self.in_features = weights[0].shape[1]
        self.out_features = sum(len(weight) for weight in weights)
        self.padded_outputs = self.out_features + -self.out_features % layout.width
        self.padded = self.padded_outputs > self.out_features
        self.has_bias = bias is not None
        self._bias = torch.zeros(self.padded_outputs, dtype=torch.float32, device="cpu")
        if bias is not None:
            self._bias[: self.out_features] = bias
        self._scale = torch.ones_like(self._bias)
        self._panels = self._pack(weights, arena or Arena())
        self.weight_bytes = self._panels.nbytes
        words = self._panels[0].nbytes // layout.bytes_per_word
        tensors = (self._panels.data_ptr(), len(self._panels), self._scale.data_ptr(), self._bias.data_ptr())
        self._product = torch.tensor((self.in_features, words, *tensors), dtype=torch.int64, device="cpu")
        library = _library(layout)
        self._matmul = library.function("matmul", 5)
        self.addresses = (library.address("share"), self._product.data_ptr())  # Another kernel calls it with these.

    def _pack(self, weights: list[Tensor], arena: Arena) -> Tensor:
        """[panels, words, width / halves, halves]; for integers and for AMX, [panels, words, width, 2 inputs]."""
        layout = self.layout
        if any(len(weight) % layout.width for weight in weights):
            weights = [F.pad(torch.cat(weights), (0, 0, 0, self.padded_outputs - self.out_features))]
        # A few panels go at a time, so that what is made on the way stays in the processor's cache.
        rows_at_once = max(PACKED_AT_ONCE // self.in_features // layout.width, 1) * layout.width
        panels: Tensor | None = None
        done = 0
        for block in (block for weight in weights for block in weight.split(rows_at_once)):
            if layout.is_integer:
                words = self._rounded(block, self._scale[done : done + len(block)]).view(torch.int16)
            elif layout.storage == "amx":
                block = F.pad(block, (0, missing)) if (missing := -self.in_features % amx.STEP_INPUTS) else block
                words = block.to(torch.bfloat16).contiguous().view(torch.int32)
            else:
                words = block.to(getattr(torch, layout.storage))
            if panels is None:
                panels = arena.take(self.padded_outputs * words[0].nbytes).view(words.dtype)
                panels = panels.view(-1, words.shape[1], layout.width)
            transpose(words, panels[done // layout.width :], layout)
            done += len(block)
        assert panels is not None
        halves = 2 if layout.storage == "bfloat16" else 1
        packed: Tensor = panels.unflatten(2, (-1, halves))
        if layout.storage == "amx":
            return packed.view(torch.bfloat16)
        return packed.view(torch.int8) if layout.is_integer else packed

    def _rounded(self, block: Tensor, scale: Tensor) -> Tensor:
        """The block as int8, in which six-bit weights are packed further. It fills in each output's scale."""
        block = F.pad(block, (0, -self.in_features % RUN))
        scale.copy_(block.abs().amax(dim=1).float().clamp(min=1e-12) / 127)
        block = block / scale[:, None]
        return (block.round_() if self.layout.storage == "int8" else _in_six_bits(block)).to(torch.int8).contiguous()

    @property
    def weight(self) -> Tensor:
        """Unpacked anew each time. A few stock models look at their layers' weights."""
        pairs_inputs = self.layout.is_integer or self.layout.storage == "amx"
        rows = self._panels.permute((0, 2, 1, 3) if pairs_inputs else (0, 3, 2, 1)).reshape(self.padded_outputs, -1)
        if self.layout.storage == "int6":
            words, shifts = rows.unflatten(1, (-1, 3, 2)), torch.tensor(FOURTH_SHIFTS, dtype=torch.int8)[:, None]
            fourth = ((words & 3) << shifts).sum(2, keepdim=True, dtype=torch.int8)
            rows = torch.cat([words, fourth], dim=2).flatten(1)
        return torch.mul(rows, self._scale[:, None])[: self.out_features, : self.in_features]

    def forward(self, x: Tensor) -> Tensor:
        # The kernel sees only addresses, so a wrong shape or type here would read out of bounds.
        if x.shape[-1] != self.in_features or x.dtype != torch.float32 or not x.is_cpu:
            raise TypeError(f"expected float32 [rows, {self.in_features}] on the CPU, got {x.dtype} {list(x.shape)}")
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], self.padded_outputs))
        if rows := x.numel() // self.in_features:
            self._matmul(self.addresses[1], x.data_ptr(), rows, out.data_ptr(), torch.get_num_threads())
        return out[..., : self.out_features].contiguous() if self.padded else out


def _in_six_bits(weight: Tensor) -> Tensor:
    """[outputs, 8 n] -> [outputs, 6 n]. The kernel leaves the borrowed bits in, so each byte is rounded around them."""
    words: Tensor = weight.unflatten(1, (-1, 4, 2))
    fourth = (words[:, :, 3:] / 4).round_().clamp_(-32, 31).mul_(4).to(torch.int8)
    borrowed = (fourth >> torch.tensor(FOURTH_SHIFTS, dtype=torch.int8)[:, None]) & 3
    return (words[:, :, :3] - borrowed).div_(4).round_().clamp_(-32, 31).mul_(4).add_(borrowed).flatten(1)
