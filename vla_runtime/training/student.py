"""An EAGLE-3 head in plain torch, for training. `models/heads/eagle.py` runs what it learns."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from vla_runtime.models.heads.config import HeadCheckpoint, HeadConfig
from vla_runtime.models.loading import AnyNetwork

EPS = 1e-5
ROPE_THETA = 10_000.0
MLP_FACTOR = 3
SAVED_NAMES = {
    "input_layernorm": "layers.0.input_layernorm",
    "hidden_norm": "layers.0.hidden_norm",
    "post_attention_layernorm": "layers.0.post_attention_layernorm",
    **{f"{part}_proj": f"layers.0.self_attn.{part}_proj" for part in "qkvo"},
    **{f"{part}_proj": f"layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def taps_for(layers: int) -> tuple[int, ...]:
    """The last tap holds what the target is about to say, and the earlier ones what it has read."""
    return tuple(sorted({layers // 4, 5 * layers // 8, layers}))


class Student(nn.Module):
    """It keeps the target's embedding and readout, and starts as the target's last state passed straight through."""

    embedding: Tensor
    readout: Tensor
    target_norm: Tensor | None
    target_tokens: Tensor

    def __init__(self, target: AnyNetwork, taps: tuple[int, ...], target_tokens: Tensor) -> None:
        """`target_tokens` are those that it may guess, in rising order."""
        super().__init__()
        hidden = target.hidden_size
        self.taps = taps
        self.head_dim = 64 if hidden >= 256 else 32 if hidden >= 64 else 16
        self.heads = max(hidden // self.head_dim, 1)
        # A wide head shares its keys, which keeps its cache small beside the target's.
        self.kv_heads = next(n for n in range(1, self.heads + 1) if self.heads % n == 0 and n >= min(self.heads, 4))
        self.intermediate = -(-MLP_FACTOR * hidden // 64) * 64
        self._context_tokens = target.context_tokens
        norm, readout = target.readout()
        self.register_buffer("embedding", target.embedding.detach(), persistent=False)
        self.register_buffer("readout", readout[target_tokens.to(readout.device)].float().clone(), persistent=False)
        self.register_buffer("target_norm", None if norm is None else norm.clone(), persistent=False)
        self.register_buffer("target_tokens", target_tokens, persistent=False)

        def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=False)
            nn.init.normal_(layer.weight, std=scale * inputs**-0.5)
            return layer

        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, EPS) for _ in taps)
        self.fc = linear(len(taps) * hidden, hidden, 0.3)
        self.input_layernorm = nn.RMSNorm(hidden, EPS)
        self.hidden_norm = nn.RMSNorm(hidden, EPS)
        self.q_proj = linear(2 * hidden, self.heads * self.head_dim)
        self.k_proj = linear(2 * hidden, self.kv_heads * self.head_dim)
        self.v_proj = linear(2 * hidden, self.kv_heads * self.head_dim)
        self.o_proj = linear(self.heads * self.head_dim, hidden, 0.3)
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPS)
        self.gate_proj = linear(hidden, self.intermediate)
        self.up_proj = linear(hidden, self.intermediate)
        self.down_proj = linear(self.intermediate, hidden, 0.3)
        self.norm = nn.RMSNorm(hidden, EPS)
        with torch.no_grad():
            self.fc.weight[:, -hidden:] += torch.eye(hidden)
            if norm is not None:
                self.norm.weight.copy_(norm)

    def teacher_state(self, last_tap: Tensor) -> Tensor:
        """What the target's readout reads."""
        if self.target_norm is None:
            return last_tap.float()
        return F.rms_norm(last_tap.float(), self.target_norm.shape, self.target_norm, EPS)

    def forward(self, states: Tensor, tokens: Tensor, first_row: int, steps: int) -> list[Tensor]:
        """Drafts `steps` tokens from each row on, as it will in service: each step reads the one before it.

        `states` is [batch, rows, taps, hidden], and `tokens` is [batch, rows + steps]. For each step it gives the
        normed state of the rows from `first_row` on. That of row t in step s is to guess token t + s + 2.
        """
        rows = states.shape[1]
        normed = [norm(states[:, :, column].float()) for column, norm in enumerate(self.fc_norm)]
        stream = self.fc(torch.cat(normed, dim=2))
        places = torch.arange(rows, device=states.device)
        seen = places <= places[first_row:, None]
        # A later step sees the entries up to its row, and of the steps between only its own row.
        own_row = torch.eye(rows - first_row, dtype=torch.bool, device=states.device)
        keys = []
        values = []
        outputs = []
        for step in range(steps):
            start = first_row if step else 0
            stream = self.hidden_norm(stream.float())
            embedded = self.input_layernorm(
                F.embedding(tokens[:, start + step + 1 : rows + step + 1], self.embedding).float()
            )
            x = torch.cat([embedded, stream], dim=2)
            keys.append(self._rotated(self.k_proj(x), places[start:] + step))
            values.append(self._by_head(self.v_proj(x)))
            x = x[:, first_row - start :]
            stream = stream[:, first_row - start :]
            queries = self._rotated(self.q_proj(x), places[first_row:] + step)
            mask = torch.cat([seen, *[own_row] * step], dim=1)
            attended = F.scaled_dot_product_attention(
                queries, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
            )
            stream = stream + self.o_proj(attended.transpose(1, 2).flatten(2))
            x = self.post_attention_layernorm(stream)
            stream = stream + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
            outputs.append(self.norm(stream))
        return outputs

    def checkpoint(self) -> HeadCheckpoint:
        vocabulary, hidden = self.embedding.shape
        layer = transformers.AutoConfig.for_model(
            "llama",
            vocab_size=vocabulary,
            hidden_size=hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=1,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            rms_norm_eps=EPS,
            max_position_embeddings=self._context_tokens,
            rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
            bos_token_id=None,
            eos_token_id=None,
        )
        tensors = {"lm_head.weight": self.readout}
        for name, weight in self.state_dict().items():
            module = name.removesuffix(".weight")
            tensors[f"{SAVED_NAMES.get(module, module)}.weight"] = weight
        tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in tensors.items()}
        tensors["d2t"] = self.target_tokens.cpu() - torch.arange(len(self.target_tokens))
        config = HeadConfig(kind="eagle3", layer=layer, taps=self.taps, fc_norm=True, norm_before_residual=True)
        return HeadCheckpoint(config, tensors)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.head_dim).transpose(1, 2)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        angles = positions[:, None] / ROPE_THETA**exponents
        cos = angles.cos().to(x.dtype)
        sin = angles.sin().to(x.dtype)
        low, high = self._by_head(x).chunk(2, dim=3)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)
