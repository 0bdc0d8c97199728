"""A linear layer whose weights are packed for the kernel."""

import numpy as np
import torch
from torch import Tensor, nn

from vla_runtime.decode.kernels.codegen import Layout, Storage
from vla_runtime.decode.kernels.compile import kernel_for

ROWS_PER_CALL = 84  # more rows than this no longer stay in the cache while the weights stream past
MIN_PRODUCTS_PER_THREAD = 100_000  # less work than this does not pay for waking a thread


def lossless_storage(weight: Tensor) -> Storage:
    """The narrowest type that holds these weights exactly. Reading them is most of a decoding step's time."""
    narrow: tuple[Storage, ...] = ("bfloat16", "float16")
    for storage in narrow:
        dtype = getattr(torch, storage)
        if weight.dtype == dtype or all(torch.equal(w.to(dtype).to(w.dtype), w) for w in (weight[:1], weight)):
            return storage
    return "float32"


class PackedLinear(nn.Module):
    """Takes and returns fp32. int8 storage is lossy, with one scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None, layout: Layout) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.layout, self._matmul = layout, kernel_for(layout).matmul
        padding = -self.out_features % layout.width
        self._outputs = self.out_features + padding
        self._scale, self._bias = torch.ones(self._outputs), torch.zeros(self._outputs)
        self._has_bias = bias is not None
        if bias is not None:
            self._bias[: self.out_features] = bias
        if padding:
            weight = nn.functional.pad(weight, (0, 0, 0, padding))
        if layout.storage == "int8":
            self._scale = weight.abs().amax(dim=1).float().clamp(min=1e-12) / 127
            weight = (weight / self._scale[:, None]).round_()
        halves = 2 if layout.storage == "bfloat16" else 1  # interleaved, as the kernel unpacks them
        panels = weight.reshape(-1, halves, layout.width // halves, self.in_features).permute(0, 3, 2, 1)
        self._panels = _aligned_empty(panels.shape, getattr(torch, layout.storage)).copy_(panels)

    @property
    def weight(self) -> Tensor:
        """Unpacked anew each time. A few stock models look at their layers' weights."""
        rows = self._panels.permute(0, 3, 2, 1).reshape(self._outputs, self.in_features)
        return (rows * self._scale[:, None])[: self.out_features]

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)

    def multiply(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in] -> [rows, out], plus `residual` if one is given."""
        rows, inputs, outputs = x.shape[0], self.in_features, self._outputs
        # The kernel sees only addresses, so a wrong shape or type here would read out of bounds.
        if x.shape != (rows, inputs) or x.dtype != torch.float32 or not x.is_cpu:
            raise TypeError(f"expected float32 [rows, {inputs}] on the CPU, got {x.dtype} {list(x.shape)}")
        add, add_stride = self._bias, 0
        if residual is not None and not self._has_bias and residual.shape == (rows, outputs):
            add, add_stride, residual = residual.float().contiguous(), outputs, None
        x, out = x.contiguous(), x.new_empty((rows, outputs))
        threads = max(1, min(torch.get_num_threads(), rows * inputs * outputs // MIN_PRODUCTS_PER_THREAD))
        for first in range(0, rows, ROWS_PER_CALL):
            self._matmul(
                x.data_ptr() + 4 * first * inputs,
                min(ROWS_PER_CALL, rows - first),
                inputs,
                self._panels.data_ptr(),
                outputs // self.layout.width,
                self._scale.data_ptr(),
                add.data_ptr() + 4 * first * add_stride,
                add_stride,
                out.data_ptr() + 4 * first * outputs,
                threads,
            )
        if outputs != self.out_features:
            out = out[:, : self.out_features].contiguous()
        return out if residual is None else out.add_(residual)


def _aligned_empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Allocated through numpy, which asks Linux for huge pages."""
    size = shape.numel() * dtype.itemsize
    raw = torch.from_numpy(np.empty(size + 64, np.uint8))
    start = -raw.data_ptr() % 64
    return raw[start : start + size].view(dtype).view(shape)
