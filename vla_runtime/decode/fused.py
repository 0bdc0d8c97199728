"""The Llama family's forward pass with joined projections and few calls. For a small model, calls are the cost."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.decode.batch import Batch
from vla_runtime.decode.limits import context_tokens, layer_windows
from vla_runtime.decode.linears import Linear, LinearMaker
from vla_runtime.decode.static import StaticBatch

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text")


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [query heads + key heads, dim]
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    window: int | None


class FusedForward:
    name = "fused"

    @staticmethod
    def supports(model: Any) -> bool:
        if model.config.model_type not in FAMILIES or model.config.hidden_act != "silu":
            return False
        # Adapters such as LoRA wrap the projections.
        return all(
            type(m) is torch.nn.Linear for name, m in model.named_modules() if name.endswith(("_proj", "lm_head"))
        )

    def __init__(self, model: Any, maker: LinearMaker) -> None:
        config, stock_layers = model.config, model.model.layers
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.eps, self._eps_tensor = config.rms_norm_eps, torch.tensor(config.rms_norm_eps)
        self._context = context_tokens(config)
        joined = [
            (
                maker.join(layer.self_attn, ("q_proj", "k_proj", "v_proj")),
                maker.join(layer.mlp, ("gate_proj", "up_proj")),
            )
            for layer in stock_layers
        ]
        maker.convert(model)
        self.layers = [
            Layer(
                layer.input_layernorm.weight,
                qkv,
                self._qk_norm(layer.self_attn, maker),
                layer.self_attn.o_proj,
                layer.post_attention_layernorm.weight,
                gate_up,
                layer.mlp.down_proj,
                window,
            )
            for layer, (qkv, gate_up), window in zip(stock_layers, joined, layer_windows(config), strict=True)
        ]
        self.final_norm: Tensor = model.model.norm.weight
        self.head: Linear = model.lm_head
        self._rotary = model.model.rotary_emb
        self.multimodal = hasattr(self._rotary, "mrope_section")  # its sequences bring positions of their own
        self._turns = torch.empty(0)  # [positions, cos or signed sin, 1, half, dim / 2]

    def __call__(self, x: Tensor, batch: Batch | StaticBatch) -> Tensor:
        rows, heads, rotated = x.shape[0], self.heads, self.heads + self.kv_heads
        if batch.end_position is not None and batch.positions.ndim == 1:  # the table moves as it grows
            cos, sin = self.turn_table(batch.end_position, x).index_select(0, batch.positions).unbind(1)
        else:
            cos, sin = self._turns_at(batch.positions, x).unbind(1)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv.multiply(self._norm(x, layer.attention_norm)).view(rows, rotated + self.kv_heads, 2, -1)
            qk = qkv[:, :rotated]
            if layer.qk_norm is not None:
                qk.copy_(self._norm(qk.flatten(2), layer.qk_norm).view_as(qk))
            swapped = qk.flip(2)
            qk.mul_(cos).addcmul_(swapped, sin)
            by_head = qkv.view(1, rows, rotated + self.kv_heads, -1).transpose(1, 2)
            q, k, v = by_head.split_with_sizes((heads, self.kv_heads, self.kv_heads), dim=1)
            x = layer.output.multiply(batch.attend(index, q, k, v, None, layer.window).reshape(rows, -1), x)
            if index == len(self.layers) - 1 and batch.logit_rows is not None:
                x = x.index_select(0, batch.logit_rows)  # the other rows have left all they owe in the cache
            gate, up = layer.gate_up.multiply(self._norm(x, layer.mlp_norm)).chunk(2, dim=1)
            x = layer.down.multiply(F.silu(gate).mul_(up), x)
        return self.head.multiply(self._norm(x, self.final_norm))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32:
            return F.rms_norm(x, x.shape[-1:], eps=self.eps) * weight
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # on a CPU, F.rms_norm makes twice the calls
        return (x * weight).mul_(torch.addcmul(self._eps_tensor, length, length, value=1 / x.shape[-1]).rsqrt_())

    def _qk_norm(self, attention: Any, maker: LinearMaker) -> Tensor | None:
        if not hasattr(attention, "q_norm"):
            return None
        weights = attention.q_norm.weight.expand(self.heads, -1), attention.k_norm.weight.expand(self.kv_heads, -1)
        return torch.cat(weights).to(maker.device, maker.dtype)

    def turn_table(self, length: int, like: Tensor) -> Tensor:
        if length > self._turns.shape[0]:
            positions = torch.arange(min(max(2 * length, 128), self._context), device=like.device)
            self._turns = self._turns_at(positions, like)
        return self._turns

    def _turns_at(self, positions: Tensor, like: Tensor) -> Tensor:
        cos, sin = (t.view(positions.shape[-1], 1, 2, -1) for t in self._rotary(like, positions.unsqueeze(-2)))
        return torch.stack([cos, torch.cat([-sin[:, :, :1], sin[:, :, 1:]], dim=2)], dim=1)
