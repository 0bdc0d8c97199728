"""SigLIP's vision transformer, which PaliGemma and SmolVLM both use."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.weights import Linear
from vla_runtime.models.reader import WeightReader
from vla_runtime.models.tower_sizes import TowerSizes

Norm = tuple[Tensor, Tensor]  # Its weight and its bias, in float32.


@dataclass(frozen=True, kw_only=True)
class _Layer:
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class Siglip:
    def __init__(self, reader: WeightReader, sizes: TowerSizes, places: int, eps: float) -> None:
        """`places` is how many patches its table of positions is for."""
        self._sizes = sizes
        self._eps = eps
        self._dtype = reader.backend.dtype
        width = sizes.width
        mlp_width = sizes.mlp_width

        def norm(name: str) -> Norm:
            return reader.floats(f"{name}.weight", width), reader.floats(f"{name}.bias", width)

        kernel = reader.tensor("embeddings.patch_embedding.weight", width, 3, sizes.patch, sizes.patch)
        bias = reader.tensor("embeddings.patch_embedding.bias", width)
        self._embed = reader.backend.linear([kernel.flatten(1).clone()], bias.clone())
        self.positions = reader.floats("embeddings.position_embedding.weight", places, width)  # One for each patch.
        self._layers = [
            _Layer(
                attention_norm=norm(f"{layer}.layer_norm1"),
                qkv=reader.linear({f"{layer}.self_attn.{part}_proj": width for part in "qkv"}, width, bias=True),
                output=reader.linear({f"{layer}.self_attn.out_proj": width}, width, bias=True),
                mlp_norm=norm(f"{layer}.layer_norm2"),
                up=reader.linear({f"{layer}.mlp.fc1": mlp_width}, width, bias=True),
                down=reader.linear({f"{layer}.mlp.fc2": width}, mlp_width, bias=True),
            )
            for layer in (f"encoder.layers.{number}" for number in range(sizes.layers))
        ]
        self._final_norm = norm("post_layernorm")

    def __call__(self, pixels: Tensor) -> Tensor:
        """[images, 3, height, width] -> [images, patches, width]. The residual stream is float32."""
        patch = self._sizes.patch
        patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        stream: Tensor = self._embed(patches.flatten(3).flatten(1, 2).to(self._dtype)) + self.positions
        for layer in self._layers:
            qkv = layer.qkv(self._norm(stream, layer.attention_norm))
            queries, keys, values = qkv.unflatten(2, (3, self._sizes.heads, -1)).permute(2, 0, 3, 1, 4)
            stream += layer.output(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
            stream += layer.down(F.gelu(layer.up(self._norm(stream, layer.mlp_norm)), approximate="tanh"))
        return self._norm(stream, self._final_norm)

    def _norm(self, stream: Tensor, norm: Norm) -> Tensor:
        return torch.layer_norm(stream, (self._sizes.width,), *norm, self._eps).to(self._dtype)
