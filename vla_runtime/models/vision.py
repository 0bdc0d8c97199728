"""The vision tower of a SmolVLM or Idefics3 model, run in bounded slices."""

from collections.abc import Generator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.base import Backend, completed
from vla_runtime.models.graphs import Function, recorder_for
from vla_runtime.models.loading import convert_linears

CPU_PATCHES = 84  # So many go at a time. A whole layer of the smallest tower would keep a robot waiting for 300 ms.


class VisionTower:
    """Takes the vision half of a transformers model over."""

    def __init__(self, model: Any, backend: Backend) -> None:
        self._device = backend.device
        self._dtype = backend.dtype
        self._vision = model.model.vision_model
        self._connector = model.model.connector
        for part in (self._vision, self._connector):
            part.eval().requires_grad_(False)
            convert_linears(part, backend)
            part.to(self._device, self._dtype)
        self._whole: Function = lambda embedded: completed(self._encode(embedded))
        self._is_sliced = self._device.type == "cpu"
        if (record := recorder_for(backend.name, self._device)) is not None:
            self._is_sliced = False
            side = self._vision.config.image_size
            with torch.inference_mode():
                self._whole = record(self._whole, self._embed(torch.zeros(3, side, side)))

    def encode(self, tile: Tensor) -> Generator[None, None, Tensor]:
        """[3, height, width] -> the tile's rows of the prompt. It yields between slices of the work."""
        if self._is_sliced:
            return (yield from self._encode(self._embed(tile)))
        rows = self._whole(self._embed(tile))
        if not rows.is_cpu:
            # The wait keeps tiles from queueing up on the device, ahead of a robot's work.
            torch.accelerator.synchronize(self._device)
        yield
        return rows

    def _embed(self, tile: Tensor) -> Tensor:
        """This part stays outside the graph, because transformers indexes by a mask here, which reads values back."""
        pixels = tile[None].to(self._device, self._dtype)
        side = pixels.shape[-1] // self._vision.patch_size
        embedded: Tensor = self._vision.embeddings(pixels, pixels.new_ones(1, side, side, dtype=torch.bool))[0]
        return embedded

    def _encode(self, hidden: Tensor) -> Generator[None, None, Tensor]:
        for layer in self._vision.encoder.layers:
            hidden = yield from _encoder_layer(layer, hidden)
        rows: Tensor = self._connector(self._vision.post_layernorm(hidden[None]))[0]
        return rows


def _encoder_layer(layer: Any, hidden: Tensor) -> Generator[None, None, Tensor]:
    """[patches, width] in and out. Once all keys and values are known, patches do not need each other."""
    attention = layer.self_attn
    runs = hidden.split(CPU_PATCHES if hidden.is_cpu else len(hidden))
    projected = []
    for run in runs:
        yield
        normed = layer.layer_norm1(run)
        projected.append(torch.stack([p(normed) for p in (attention.q_proj, attention.k_proj, attention.v_proj)]))
    by_head = torch.cat(projected, dim=1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2).contiguous()
    queries, keys, values = by_head.split(1)
    outputs = []
    for run, run_queries in zip(runs, queries.split(len(runs[0]), dim=2), strict=True):
        yield
        attended = F.scaled_dot_product_attention(run_queries, keys, values)[0].transpose(0, 1).flatten(1)
        run = run + attention.out_proj(attended)
        outputs.append(run + layer.mlp(layer.layer_norm2(run)))
    return torch.cat(outputs)
