"""A small image encoder's convolutions, each with its ReLU. On one small image, torch's spend most time on set-up."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor, nn

from vla_runtime.backends.cpu.builder import F32, I64, Body
from vla_runtime.backends.cpu.compile import Library

MOST_VECTORS = 4  # A pixel's outputs must fit in so many registers.


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Images are [rows, columns, channels], so each row of a window is one run of memory."""

    inputs: int
    outputs: int
    window: int
    stride: int
    input_columns: int  # With the padding.
    rows: int  # These two are the output's, without the next layer's padding.
    columns: int
    output_columns: int  # With that padding.
    lanes: int


def fits(layers: nn.Sequential, lanes: int) -> bool:
    """They must be plain, square convolutions with a bias, and a ReLU must follow each."""
    if not layers or len(layers) % 2 or not all(type(layer) is nn.ReLU for layer in layers[1::2]):
        return False
    return all(
        type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        and layer.bias is not None
        and layer.out_channels in range(lanes, MOST_VECTORS * lanes + 1, lanes)
        for layer in layers[::2]
    )


class PackedConvolutions(nn.Module):
    """Takes one image, [1, channels, height, width]. Its result is valid until its next call."""

    def __init__(self, layers: nn.Sequential, lanes: int) -> None:
        super().__init__()
        self._layers: list[Any] = list(layers[::2])
        self._weights = [layer.weight.detach().permute(2, 3, 1, 0).float().contiguous() for layer in self._layers]
        self._biases = [layer.bias.detach().float().clone() for layer in self._layers]
        self.channels = self._layers[0].in_channels
        self._lanes = lanes
        self._plans: dict[torch.Size, tuple[Tensor, list[Any], list[Tensor], Tensor]] = {}

    def forward(self, image: Tensor) -> Tensor:
        if image.shape not in self._plans:
            self._plans[image.shape] = self._plan(image.shape)
        first_inside, calls, _, result = self._plans[image.shape]
        first_inside.copy_(image)
        for kernel, addresses in calls:
            kernel(*addresses)
        return result

    @torch.inference_mode()
    def _plan(self, shape: torch.Size) -> tuple[Tensor, list[Any], list[Tensor], Tensor]:
        """Each layer writes inside the zero border that the next one needs. The kernels see only addresses."""
        _, _, rows, columns = shape
        paddings = [*(layer.padding[0] for layer in self._layers), 0]
        source, first_inside = _bordered(rows, columns, self.channels, paddings[0])
        buffers = [source]
        calls = []
        for layer, weight, bias, padding in zip(self._layers, self._weights, self._biases, paddings[1:], strict=True):
            window = layer.kernel_size[0]
            stride = layer.stride[0]
            rows, columns = ((side - window) // stride + 1 for side in source.shape[:2])
            target, inside = _bordered(rows, columns, layer.out_channels, padding)
            geometry = Geometry(
                inputs=layer.in_channels,
                outputs=layer.out_channels,
                window=window,
                stride=stride,
                input_columns=source.shape[1],
                rows=rows,
                columns=columns,
                output_columns=target.shape[1],
                lanes=self._lanes,
            )
            addresses = [tensor.data_ptr() for tensor in (source, weight, bias, inside)]
            calls.append((_library(geometry).function("convolve", 4), addresses))
            buffers.append(target)
            source = target
        return first_inside, calls, buffers, inside


def _bordered(rows: int, columns: int, channels: int, padding: int) -> tuple[Tensor, Tensor]:
    """A buffer, and its inside as [1, channels, rows, columns]."""
    buffer = torch.zeros(rows + 2 * padding, columns + 2 * padding, channels, dtype=torch.float32, device="cpu")
    inside = buffer[padding : padding + rows, padding : padding + columns]
    return buffer, inside.permute(2, 0, 1)[None]


@cache
def _library(geometry: Geometry) -> Library:
    return Library(convolution_module, (geometry,), geometry.lanes)


def convolution_module(shape: Geometry) -> Any:
    """A tile is a run of pixels in one row, with all their sums in registers."""
    module = ir.Module()
    b = Body(module, "convolve", 4)
    source, weights, bias, target = b.function.args
    floats = ir.VectorType(F32, shape.lanes)
    starts = range(0, shape.outputs, shape.lanes)
    most_pixels = (2 * shape.lanes - len(starts) - 1) // len(starts)
    tiles = -(-shape.columns // most_pixels)
    pixels = -(-shape.columns // tiles)
    run = shape.window * shape.inputs
    with b.loop(I64(0), I64(shape.rows)) as row, b.loop(I64(0), I64(shape.columns), I64(pixels)) as column:
        column = b.smaller(column, I64(shape.columns - pixels))  # The last tile may overlap the one before it.
        sums = [[b.variable(b.read(floats, b.offset(bias, 4 * start))) for start in starts] for _ in range(pixels)]
        corner = b.offset(source, b.offset(column, row, shape.input_columns), 4 * shape.stride * shape.inputs)
        with b.loop(I64(0), I64(shape.window)) as line, b.loop(I64(0), I64(run)) as k:
            taps = b.offset(weights, b.offset(k, line, run), 4 * shape.outputs)
            vectors = [b.read(floats, b.offset(taps, 4 * start)) for start in starts]
            values = b.offset(corner, b.offset(k, line, shape.input_columns * shape.inputs), 4)
            for pixel, totals in enumerate(sums):
                value = b.spread(b.read(F32, b.offset(values, 4 * pixel * shape.stride * shape.inputs)), shape.lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    b.store(b.multiply_add(value, vector, b.load(total)), total)
        first = b.offset(target, b.offset(column, row, shape.output_columns), 4 * shape.outputs)
        for pixel, totals in enumerate(sums):
            for total, start in zip(totals, starts, strict=True):
                b.write(b.larger(floats(None), b.load(total)), b.offset(first, 4 * (pixel * shape.outputs + start)))
    b.ret_void()
    return module
