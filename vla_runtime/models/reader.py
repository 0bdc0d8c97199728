"""Takes a flow policy's weights from its files to a back end, one product at a time, and checks each on the way."""

import re
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Self

import torch
from torch import Tensor

from vla_runtime.backends.base import Backend
from vla_runtime.backends.choose import make_backend
from vla_runtime.backends.weights import Architecture, LayerWeights, Linear, Rope, TorchLinear, Weights
from vla_runtime.models.weights import WeightFiles

__all__ = ["Architecture", "Mismatch", "WeightReader"]

ROPE_BASE = 10_000  # All these policies have the same.
NO_PRODUCT = Linear()  # It stands for one that is never run.


class Mismatch(Exception):
    """The files do not hold the weights that were asked for."""


class WeightReader:
    def __init__(
        self, files: WeightFiles, stored_names: Mapping[str, str], backend: str, device: str, dtype: torch.dtype
    ) -> None:
        """Weights are asked for by the keys of `stored_names`."""
        self.backend: Backend = make_backend(backend, torch.device(device), dtype)
        self._files = files
        self._stored_names = stored_names
        self._unread = set(self._stored_names)
        self._scope = ""

    def within(self, scope: str) -> Self:
        inner = copy(self)
        inner._scope = f"{self._scope}{scope}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._scope + name in self._stored_names

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise Mismatch(f"{self._scope}{name} is missing")
        return self._files.shapes[self._stored_names[self._scope + name]]

    def tensor(self, name: str, *shape: int) -> Tensor:
        """It still lies in the file."""
        if self.shape(name) != shape:
            raise Mismatch(f"{self._scope}{name} has shape {list(self.shape(name))}, not {list(shape)}")
        self._unread.discard(self._scope + name)
        tensor = self._files[self._stored_names[self._scope + name]]
        if not tensor.is_floating_point() or tensor.max().isnan():
            raise Mismatch(f"{self._scope}{name} holds NaN")
        return tensor

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape).to(self.backend.device, torch.float32, copy=True)

    def embedding(self, name: str, tokens: int, width: int) -> Tensor:
        """Rows are widened as they are read, so a table that was stored in 16 bits stays so."""
        table = self.tensor(name, tokens, width)
        return table.to(self.backend.device, table.dtype if table.itemsize == 2 else self.backend.dtype, copy=True)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False, zero_outputs: int = 0) -> Linear:
        """One product for these layers, stacked. `zero_outputs` more outputs follow, which are always 0."""
        weights = [self.tensor(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        biases = torch.cat([self.tensor(f"{name}.bias", count) for name, count in outputs.items()]) if bias else None
        if zero_outputs:
            weights.append(weights[0].new_zeros(zero_outputs, inputs))
        made = self.backend.linear(weights, biases)
        if isinstance(made, TorchLinear) and made.weight.data_ptr() == weights[0].data_ptr():
            made.weight = made.weight.clone()  # It needed no conversion, so it still lay in the file.
        return made

    def float_linear(self, name: str, outputs: int, inputs: int) -> TorchLinear:
        """For a small product that 16 bits would make too coarse."""
        return TorchLinear(self.floats(f"{name}.weight", outputs, inputs), self.floats(f"{name}.bias", outputs))

    def layer(
        self,
        name: str,
        sizes: Architecture,
        norm: Callable[[str], Tensor],
        keys_only: bool = False,
        cross: bool = False,
    ) -> LayerWeights:
        """A layer as transformers names Llama's. A cross-attention layer makes no keys or values of its own."""
        query_width = sizes.heads * sizes.head_dim
        key_width = sizes.kv_heads * sizes.head_dim
        attention = f"{name}.self_attn"
        if cross:
            qkv = self.linear({f"{attention}.q_proj": query_width}, sizes.hidden, zero_outputs=2 * key_width)
        else:
            widths = zip("qkv", (query_width, key_width, key_width), strict=True)
            qkv = self.linear({f"{attention}.{part}_proj": width for part, width in widths}, sizes.hidden)
        gate_up = dict.fromkeys((f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"), sizes.intermediate)
        if keys_only:  # The rest of it is never run, but a checkpoint that lacks it is damaged.
            self.tensor(f"{attention}.o_proj.weight", sizes.hidden, query_width)
            for part in gate_up:
                self.tensor(f"{part}.weight", sizes.intermediate, sizes.hidden)
            self.tensor(f"{name}.mlp.down_proj.weight", sizes.hidden, sizes.intermediate)
        return LayerWeights(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=qkv,
            qk_norm=None,
            output=NO_PRODUCT if keys_only else self.linear({f"{attention}.o_proj": sizes.hidden}, query_width),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=NO_PRODUCT if keys_only else self.linear(gate_up, sizes.hidden),
            down=NO_PRODUCT if keys_only else self.linear({f"{name}.mlp.down_proj": sizes.hidden}, sizes.intermediate),
            window=None,
        )

    def transformer(
        self,
        sizes: Architecture,
        layers: list[LayerWeights],
        *,
        embedding: Tensor | None = None,
        final_norm: Tensor | None = None,
        head: Linear = NO_PRODUCT,
    ) -> Weights:
        """A prefix has only the embedding, unless it writes text, and an expert only the other two."""
        nothing = torch.empty(0, device=self.backend.device)
        frequencies = 1.0 / ROPE_BASE ** (torch.arange(0, sizes.head_dim, 2, dtype=torch.float32) / sizes.head_dim)
        return Weights(
            architecture=sizes,
            embedding=nothing if embedding is None else embedding,
            rope=Rope(frequencies.to(self.backend.device)),
            layers=layers,
            final_norm=nothing if final_norm is None else final_norm,
            head=head,
        )

    def require_all_read(self, except_for: Collection[str] = ()) -> None:
        """`except_for` holds patterns for the weights that have no part in the result."""
        unneeded = re.compile("|".join(except_for) or "(?!)")
        if unread := sorted(name for name in self._unread if not unneeded.search(name)):
            raise Mismatch(f"there is no place for {unread[0]}")
