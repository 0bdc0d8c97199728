"""A linear layer whose weights are packed for the kernel."""

import ctypes
from functools import cache

import torch
from torch import Tensor, nn

from vla_runtime.decode.kernels.arena import Arena
from vla_runtime.decode.kernels.builder import RUN
from vla_runtime.decode.kernels.compile import Library
from vla_runtime.decode.kernels.matmul import FOURTH_SHIFTS, Layout, Storage, matmul_module


@cache
def _library(layout: Layout) -> Library:
    return Library(matmul_module(layout), layout.lanes)


def lossless_storage(weight: Tensor) -> Storage:
    """The narrowest type that holds these weights exactly. Reading them is most of a decoding step's time."""
    narrow: tuple[Storage, ...] = ("bfloat16", "float16")
    for storage in narrow:
        dtype = getattr(torch, storage)
        if weight.dtype == dtype or all(torch.equal(w.to(dtype).to(w.dtype), w) for w in (weight[:1], weight)):
            return storage
    return "float32"


class PackedLinear(nn.Module):
    """Takes and returns fp32. Integer storage is lossy, with one scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None, layout: Layout, arena: Arena | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.layout, library = layout, _library(layout)
        self._matmul = library.function("matmul")
        padding = -self.out_features % layout.width
        self._outputs = self.out_features + padding
        self._scale, self._bias = torch.zeros(2, self._outputs, dtype=torch.float32, device="cpu")
        self._scale += 1
        self.has_bias, self.padded = bias is not None, padding > 0
        if bias is not None:
            self._bias[: self.out_features] = bias
        if any(paddings := (0, -self.in_features % RUN if layout.is_integer else 0, 0, padding)):
            weight = nn.functional.pad(weight, paddings)
        if layout.is_integer:
            self._scale = weight.abs().amax(dim=1).float().clamp(min=1e-12) / 127
            weight = weight / self._scale[:, None]
            weight = (weight.round_() if layout.storage == "int8" else _in_six_bits(weight)).to(torch.int8)
        else:
            weight = weight.to(getattr(torch, layout.storage))
        self._panels = _pack(weight, layout, arena or Arena())
        self.weight_bytes = self._panels.nbytes
        panels, words = len(self._panels), self._panels[0].nbytes // layout.bytes_per_word
        product = (
            self.in_features,
            words,
            self._panels.data_ptr(),
            panels,
            *(t.data_ptr() for t in (self._scale, self._bias)),
        )
        self._product = torch.tensor(product, dtype=torch.int64, device="cpu")
        self.addresses = library.address("share"), self._product.data_ptr()  # with which another kernel may call it

    @property
    def weight(self) -> Tensor:
        """Unpacked anew each time. A few stock models look at their layers' weights."""
        rows = self._panels.permute((0, 2, 1, 3) if self.layout.is_integer else (0, 3, 2, 1)).reshape(self._outputs, -1)
        if self.layout.storage == "int6":
            words, shifts = rows.unflatten(1, (-1, 3, 2)), torch.tensor(FOURTH_SHIFTS, dtype=torch.int8)[:, None]
            fourth = ((words & 3) << shifts).sum(2, keepdim=True, dtype=torch.int8)
            rows = torch.cat([words, fourth], dim=2).flatten(1)
        return torch.mul(rows, self._scale[:, None])[: self.out_features, : self.in_features]

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)

    def multiply(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in] -> [rows, out], plus `residual` if one is given."""
        rows, inputs, outputs = x.shape[0], self.in_features, self._outputs
        # The kernel sees only addresses, so a wrong shape or type here would read out of bounds.
        if x.shape != (rows, inputs) or x.dtype != torch.float32 or not x.is_cpu:
            raise TypeError(f"expected float32 [rows, {inputs}] on the CPU, got {x.dtype} {list(x.shape)}")
        x, out = x.contiguous(), x.new_empty((rows, outputs))
        if rows:
            self._matmul(self.addresses[1], x.data_ptr(), rows, out.data_ptr(), torch.get_num_threads())
        if self.padded:
            out = out[:, : self.out_features].contiguous()
        return out if residual is None else out.add_(residual)


def _in_six_bits(weight: Tensor) -> Tensor:
    """[outputs, 8 n] -> [outputs, 6 n]. The kernel leaves the borrowed bits in, so each byte is rounded around them."""
    words: Tensor = weight.unflatten(1, (-1, 4, 2))
    fourth = (words[:, :, 3:] / 4).round_().clamp_(-32, 31).mul_(4).to(torch.int8)
    borrowed = (fourth >> torch.tensor(FOURTH_SHIFTS, dtype=torch.int8)[:, None]) & 3
    return (words[:, :, :3] - borrowed).div_(4).round_().clamp_(-32, 31).mul_(4).add_(borrowed).flatten(1)


def _pack(weight: Tensor, layout: Layout, arena: Arena) -> Tensor:
    """[outputs, inputs] -> [panels, words, width / halves, halves]; for integers, [panels, words, width, 2 inputs]"""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # or the layers already packed and freed would stay resident
    dtype = weight.dtype
    if layout.is_integer:
        weight = weight.contiguous().view(torch.int16)
    halves = 2 if layout.storage == "bfloat16" else 1  # interleaved, as the kernel unpacks them
    panels = weight.reshape(-1, halves, layout.width // halves, weight.shape[1]).permute(0, 3, 2, 1)
    packed = arena.take(weight.nbytes).view(weight.dtype).view(panels.shape)
    for half in range(halves):  # apart, since torch is slow to copy an innermost run of two
        packed[..., half] = panels[..., half]
    return packed.view(dtype)
