"""A stock model's vision pass, with as much of it in a CUDA graph as transformers' code allows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils

from vla_runtime.models.graphs import Record

PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
Inputs = Mapping[str, Tensor]  # What the model's processor gives, still on the host.
RecordedPass = Callable[[Inputs], Tensor | None]  # It gives None for inputs that its graph is not for.


class VisionPass:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._recorded: RecordedPass = lambda inputs: None

    def __call__(self, inputs: Inputs) -> Tensor:
        """The images' rows of the prompt, [rows, hidden]."""
        if (rows := self._recorded(inputs)) is not None:
            return rows
        pixels = {name: _placed(self._model, inputs[name]) for name in PIXEL_INPUTS if name in inputs}
        return _features(self._model, **pixels)

    @torch.inference_mode()
    def record(self, record: Record, example: Inputs) -> None:
        """Images of another size than the example's go on without a graph."""
        if "image_grid_thw" in example:
            self._recorded = _record_qwen(self._model, record, example)
        elif self._model.config.model_type in ("smolvlm", "idefics3"):
            self._recorded = _record_tiles(self._model, record, example)
        else:
            self._recorded = _record_whole(self._model, record, example)


def _record_whole(model: Any, record: Record, example: Inputs) -> RecordedPass:
    graph = record(lambda pixels: _features(model, pixel_values=pixels), _placed(model, example["pixel_values"]))
    return lambda inputs: graph(_placed(model, inputs["pixel_values"]))


def _record_tiles(model: Any, record: Record, example: Inputs) -> RecordedPass:
    """The patches' embeddings stay outside the graph, because transformers reads values back to make them."""
    tower = model.model.vision_model

    def embed(inputs: Inputs) -> Tensor:
        tiles = _placed(model, inputs["pixel_values"][0])
        patches = [side // tower.patch_size for side in tiles.shape[2:]]
        embedded: Tensor = tower.embeddings(tiles, tiles.new_ones(len(tiles), *patches, dtype=torch.bool))
        return embedded

    def encode(embedded: Tensor) -> Tensor:
        hidden = tower.post_layernorm(tower.encoder(inputs_embeds=embedded).last_hidden_state)
        rows: Tensor = model.model.connector(hidden).flatten(0, 1)
        return rows

    def run(inputs: Inputs) -> Tensor | None:
        # transformers masks the pixels that are padding, and takes a tile of zeros for padding too.
        is_masked = "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all()
        if is_masked or not inputs["pixel_values"].flatten(2).any(dim=2).all():
            return None
        return graph(embed(inputs))

    graph = record(encode, embed(example))
    return run


def _record_qwen(model: Any, record: Record, example: Inputs) -> RecordedPass:
    """What follows from the grid of patches is made once. Lengths stay on the host, where attention reads them."""
    tower = model.model.visual
    grid = example["image_grid_thw"]
    layout = {
        "position_ids": vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size).to(model.device),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
    }
    if hasattr(tower, "window_size"):
        order, ends = vision_utils.get_vision_window_index(
            grid, tower.spatial_merge_size, tower.window_size, tower.patch_size
        )
        layout["window_index"] = order.to(model.device)
        layout["cu_window_seqlens"] = ends

    def run(inputs: Inputs) -> Tensor | None:
        return graph(_placed(model, inputs["pixel_values"])) if inputs["image_grid_thw"].equal(grid) else None

    graph = record(lambda pixels: tower(pixels, grid, **layout).pooler_output, _placed(model, example["pixel_values"]))
    return run


def _features(model: Any, **pixels: Tensor) -> Tensor:
    parts = model.model.get_image_features(**pixels, return_dict=True).pooler_output
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _placed(model: Any, tensor: Tensor) -> Tensor:
    return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
