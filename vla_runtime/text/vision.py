"""The eyes of a vision-language model of the SmolVLM or Idefics3 family."""

from collections import OrderedDict
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from vla_runtime.decode.linears import LinearMaker
from vla_runtime.text.pictures import Picture

FAMILIES = ("smolvlm", "idefics3")
MARKERS = ("<fake_token_around_image>", "<image>", "<global-img>")
IMAGES_REMEMBERED = 16  # so that a conversation's next turn does not look at its images again
CPU_PATCHES = 84  # at a time. A whole layer of the smallest tower would keep a robot waiting for 300 ms


class Tiling:
    """How an image is cut up and spelt in a prompt. Needs no weights."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._processor: Any = SmolVLMImageProcessorPil.from_pretrained(folder)
        patches = config.vision_config.image_size // config.vision_config.patch_size
        self._tile_tokens = patches**2 // config.scale_factor**2
        self.image_token: int = config.image_token_id

    def spell(self, picture: Picture) -> str:
        _, rows, columns = self._processor.get_number_of_image_patches(
            picture.height, picture.width, self._options(picture)
        )
        return str(get_image_prompt_string(rows, columns, self._tile_tokens, *MARKERS))

    def tiles(self, picture: Picture) -> Tensor:
        """[tiles, 3, height, width]"""
        processed = self._processor([[picture.pixels()]], return_tensors="pt", do_pad=False, **self._options(picture))
        tiles: Tensor = processed["pixel_values"][0]
        return tiles

    def _options(self, picture: Picture) -> dict[str, bool]:
        return {} if picture.tiled else {"do_image_splitting": False}


class Tower:
    """Takes the vision half of a model over."""

    def __init__(self, model: Any, tiling: Tiling, maker: LinearMaker) -> None:
        self._tiling, self._maker = tiling, maker
        self._vision, self._connector = model.model.vision_model, model.model.connector
        for part in (self._vision, self._connector):
            part.eval().requires_grad_(False)
            maker.convert(part)
            part.to(maker.device, maker.dtype)
        self._cutter = ThreadPoolExecutor(1, "vla-tiles")  # resizing cannot be paused, but leaves the GIL free
        self._seen: OrderedDict[bytes, Tensor] = OrderedDict()

    def look(self, picture: Picture) -> Generator[None, None, Tensor]:
        """Gives the image's rows of the prompt. It yields often, so that others can run in between."""
        if picture.digest not in self._seen:
            cutting, features = self._cutter.submit(self._tiling.tiles, picture), []
            while not wait([cutting], timeout=0.002).done:
                yield
            for tile in cutting.result():
                pixels = tile[None].to(self._maker.device, self._maker.dtype)
                side = pixels.shape[-1] // self._vision.patch_size
                hidden = self._vision.embeddings(pixels, pixels.new_ones(1, side, side, dtype=torch.bool))[0]
                for layer in self._vision.encoder.layers:
                    hidden = yield from _in_pieces(layer, hidden)
                features.append(self._connector(self._vision.post_layernorm(hidden[None]))[0])
            self._seen[picture.digest] = torch.cat(features)
        self._seen.move_to_end(picture.digest)
        while len(self._seen) > IMAGES_REMEMBERED:
            self._seen.popitem(last=False)
        return self._seen[picture.digest]


def _in_pieces(layer: Any, hidden: Tensor) -> Generator[None, None, Tensor]:
    """One encoder layer on [patches, width]. Once all keys and values are known, patches do not need each other."""
    attention, pieces = layer.self_attn, hidden.split(CPU_PATCHES if hidden.is_cpu else len(hidden))
    projected, outputs = [], []
    for piece in pieces:
        yield
        normed = layer.layer_norm1(piece)
        projected.append(torch.stack([p(normed) for p in (attention.q_proj, attention.k_proj, attention.v_proj)]))
    by_head = torch.cat(projected, dim=1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2).contiguous()
    queries, keys, values = by_head.split(1)
    for piece, own in zip(pieces, queries.split(len(pieces[0]), dim=2), strict=True):
        yield
        attended = F.scaled_dot_product_attention(own, keys, values)[0].transpose(0, 1).flatten(1)
        piece = piece + attention.out_proj(attended)
        outputs.append(piece + layer.mlp(layer.layer_norm2(piece)))
    return torch.cat(outputs)


def language_half(model: Any) -> Any:
    """The same weights as a plain causal model, which every forward pass of ours can run."""
    layers = model.get_decoder()
    # Qwen's vision-language models have no causal class of their own.
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(layers.config), transformers.Qwen2ForCausalLM)
    with torch.device("meta"):
        plain = kind(layers.config)
    plain.model, plain.lm_head = layers, model.lm_head
    return plain
