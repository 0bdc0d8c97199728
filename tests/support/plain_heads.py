"""Small random heads in each published layout, and slow implementations that read their files and keep no KV cache.

Nothing here imports vla_runtime. The target is a transformers model.
"""

import json
from functools import cache

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

DRAFT_TOKENS = 40
TARGET_NAME = "maker/tiny-llama-70m"
remembered = cache  # The tests ask the same questions for each back end.


class RandomTensors(dict):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def norm(self, name, width):
        """Far from 1, so that a norm which is left out or swapped shows."""
        self[f"{name}.weight"] = 0.4 + 1.2 * torch.rand(width, generator=self.generator)

    def linear(self, name, outputs, inputs, gain=1.0, bias=False):
        self[f"{name}.weight"] = gain * torch.randn(outputs, inputs, generator=self.generator) / inputs**0.5
        if bias:
            self[f"{name}.bias"] = 0.3 * torch.randn(outputs, generator=self.generator)

    def layer(self, name, sizes, inputs, qk_norm):
        hidden = sizes["hidden_size"]
        inner = sizes["intermediate_size"]
        head_dim = sizes.get("head_dim", hidden // sizes["num_attention_heads"])
        queries = sizes["num_attention_heads"] * head_dim
        keys = sizes["num_key_value_heads"] * head_dim
        bias = sizes.get("attention_bias", False)
        self.linear(f"{name}.self_attn.q_proj", queries, inputs, bias=bias)
        self.linear(f"{name}.self_attn.k_proj", keys, inputs, bias=bias)
        self.linear(f"{name}.self_attn.v_proj", keys, inputs, bias=bias)
        self.linear(f"{name}.self_attn.o_proj", hidden, queries, gain=2, bias=bias)
        bias = sizes.get("mlp_bias", False)
        self.linear(f"{name}.mlp.gate_proj", inner, hidden, bias=bias)
        self.linear(f"{name}.mlp.up_proj", inner, hidden, bias=bias)
        self.linear(f"{name}.mlp.down_proj", hidden, inner, bias=bias)
        self.norm(f"{name}.input_layernorm", hidden)
        self.norm(f"{name}.post_attention_layernorm", hidden)
        if qk_norm:
            self.norm(f"{name}.self_attn.q_norm", head_dim)
            self.norm(f"{name}.self_attn.k_norm", head_dim)

    def vocabulary(self, draft_tokens, target_tokens, hidden):
        self.linear("lm_head", draft_tokens, hidden, gain=2)
        if draft_tokens < target_tokens:
            kept = torch.randperm(target_tokens, generator=self.generator)[:draft_tokens].sort().values
            self["d2t"] = kept - torch.arange(draft_tokens)
            self["t2d"] = torch.isin(torch.arange(target_tokens), kept)

    def embedding(self, tokens, hidden):
        self["embed_tokens.weight"] = torch.randn(tokens, hidden, generator=self.generator)


def _sizes(target, changes):
    sizes = {
        "model_type": "llama",
        "vocab_size": target.config.vocab_size,
        "hidden_size": target.config.hidden_size,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    return sizes | (changes or {})


def _speculators(kind, architecture, sizes):
    return {
        "architectures": [architecture],
        "auto_map": {"": "config.SpeculatorConfig"},
        "speculators_model_type": kind,
        "speculators_version": "0.5.0",
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": TARGET_NAME},
        },
        "target_hidden_size": None,
        "transformer_layer_config": sizes,
    }


def _save(folder, config, tensors, dtype):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stored = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def make_eagle3(folder, target, layout, layer=None, embedding=False, draft_tokens=DRAFT_TOKENS, **settings):
    """`layout` is "safeailab", "specforge" or "speculators". `layer` changes the layer's settings."""
    sizes = _sizes(target, layer)
    hidden = sizes["hidden_size"]
    target_hidden = target.config.hidden_size
    if layout == "speculators":
        config = _speculators("eagle3", "Eagle3Speculator", sizes)
    else:
        config = sizes | {"architectures": ["LlamaForCausalLM" if layout == "safeailab" else "LlamaForCausalLMEagle3"]}
    config |= {"draft_vocab_size": draft_tokens} | settings
    if hidden != target_hidden:
        config["target_hidden_size"] = target_hidden
    taps = len(settings.get("eagle_aux_hidden_state_layer_ids") or range(3))
    tensors = RandomTensors()
    first = "layers.0" if layout == "speculators" else "midlayer"
    qk_norm = layout == "speculators" and sizes["model_type"] == "qwen3"
    tensors.layer(first, sizes, 2 * hidden, qk_norm)
    tensors.norm(f"{first}.hidden_norm", hidden)
    for number in range(1, sizes["num_hidden_layers"]):
        tensors.layer(f"layers.{number}", sizes, hidden, qk_norm)
    has_tap_norm = settings.get("norm_before_fc") or settings.get("fc_norm")
    # The target's streams are large, and would drown all that the head's layer adds.
    tensors.linear("fc", hidden, taps * target_hidden, gain=2 if has_tap_norm else 0.2)
    tensors.norm("norm", hidden)
    tensors.vocabulary(draft_tokens, sizes["vocab_size"], hidden)
    if settings.get("norm_before_fc"):
        tensors.norm("input_norm", taps * target_hidden)
    for number in range(taps if settings.get("fc_norm") else 0):
        tensors.norm(f"fc_norm.{number}", target_hidden)
    if layout == "specforge" and "d2t" not in tensors:  # It saves these even when they change nothing.
        tensors["d2t"] = torch.zeros(draft_tokens, dtype=torch.int64)
        tensors["t2d"] = torch.ones(draft_tokens, dtype=torch.bool)
    if embedding:
        tensors.embedding(sizes["vocab_size"], hidden)
    return _save(folder, config, tensors, torch.float16 if layout == "safeailab" else torch.bfloat16)


def make_dflash(folder, target, layout, layer=None, draft_tokens=DRAFT_TOKENS, **settings):
    """`layout` is "specforge", which is also z-lab's, or "speculators". Only the second has a vocabulary of its own."""
    usual = {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2, "rope_theta": 1000000}
    sizes = _sizes(target, usual | (layer or {}))
    sizes.setdefault("layer_types", ["full_attention"] * sizes["num_hidden_layers"])
    hidden = sizes["hidden_size"]
    tensors = RandomTensors()
    if layout == "speculators":
        config = _speculators("dflash", "DFlashDraftModel", sizes)
        config |= {"aux_hidden_state_layer_ids": [1, 4, 6], "block_size": 5, "mask_token_id": 7}
        config |= {"draft_vocab_size": draft_tokens} | settings
        taps = len(config["aux_hidden_state_layer_ids"])
        tensors.vocabulary(draft_tokens, sizes["vocab_size"], hidden)
        tensors.embedding(sizes["vocab_size"], hidden)
    else:
        config = sizes | {"architectures": ["DFlashDraftModel"], "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
        config |= {"block_size": 5, "num_target_layers": target.config.num_hidden_layers}
        config |= {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 4, 6]}} | settings
        taps = len(config["dflash_config"].get("target_layer_ids", range(sizes["num_hidden_layers"])))
    for number in range(sizes["num_hidden_layers"]):
        tensors.layer(f"layers.{number}", sizes, hidden, qk_norm=True)
    tensors.linear("fc", hidden, taps * target.config.hidden_size)
    tensors.norm("hidden_norm", hidden)
    tensors.norm("norm", hidden)
    return _save(folder, config, tensors, torch.bfloat16)


@remembered
def target_streams(target, tokens):
    """The embedding, then what leaves each layer. Transformers gives the last only after the final norm."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    return [state[0] for state in (*states[:-1], *last)]


class PlainHead:
    def __init__(self, folder, target):
        self.folder = folder
        self.target = target
        self.config = json.loads((folder / "config.json").read_text())
        self.is_speculators = "transformer_layer_config" in self.config
        self.sizes = self.config.get("transformer_layer_config", self.config)
        self.tensors = load_file(folder / "model.safetensors")
        self.heads = self.sizes["num_attention_heads"]
        self.head_dim = self.sizes.get("head_dim") or self.sizes["hidden_size"] // self.heads
        rope = {key: self.sizes[key] for key in ("rope_theta", "rope_scaling", "rope_parameters") if key in self.sizes}
        self.rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=self.head_dim, **json.loads(json.dumps(rope))))

    def streams(self, tokens):
        return target_streams(self.target, tuple(tokens))

    def embed(self, tokens):
        table = self.tensors.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        return table[torch.tensor(tokens)].float()

    def norm(self, name, x):
        mean_square = x.pow(2).mean(-1, keepdim=True)
        return x / (mean_square + self.sizes["rms_norm_eps"]).sqrt() * self.tensors[f"{name}.weight"].float()

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].float().T + self.tensors.get(f"{name}.bias", 0)

    def window(self, number):
        kinds = self.sizes.get("layer_types")
        return self.sizes["sliding_window"] if kinds and kinds[number] == "sliding_attention" else None

    def attention(self, layer, rows, query_rows, is_causal, window):
        """Row i of `rows` is at position i and gives a key and a value. The last `query_rows` also ask."""
        name = f"{layer}.self_attn"
        q, k, v = (self.linear(f"{name}.{part}_proj", rows).unflatten(1, (-1, self.head_dim)) for part in "qkv")
        if f"{name}.q_norm.weight" in self.tensors:
            q = self.norm(f"{name}.q_norm", q)
            k = self.norm(f"{name}.k_norm", k)
        positions = torch.arange(len(rows))
        cos, sin = (table[0, :, None] for table in self.rotary(rows, positions[None]))
        half = self.head_dim // 2
        q, k = (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))
        k, v = (x.repeat_interleave(self.heads // x.shape[1], dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[-query_rows:], k) / self.head_dim**0.5
        distance = positions[-query_rows:, None] - positions
        if is_causal:
            scores = scores.masked_fill(distance < 0, -torch.inf)
        if window is not None:
            scores = scores.masked_fill(distance.abs() >= window, -torch.inf)
        return self.linear(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    def mlp(self, layer, x):
        x = self.norm(f"{layer}.post_attention_layernorm", x)
        gated = F.silu(self.linear(f"{layer}.mlp.gate_proj", x)) * self.linear(f"{layer}.mlp.up_proj", x)
        return self.linear(f"{layer}.mlp.down_proj", gated)

    def over_target_tokens(self, state):
        """It goes by the mask `t2d`, so that it shares no reading of `d2t` with the code under test."""
        table = self.tensors.get("lm_head.weight", self.target.lm_head.weight)
        probabilities = (table.float() @ self.norm("norm", state)).softmax(-1)
        if "t2d" not in self.tensors:
            return probabilities
        return torch.zeros(len(self.tensors["t2d"])).masked_scatter(self.tensors["t2d"], probabilities)


class PlainEagle3(PlainHead):
    @torch.no_grad()
    def probabilities(self, tokens, path=()):
        """Of the token after `tokens` and the drafted `path`. The target has read all but the last of `tokens`."""
        _, state = self.step(tuple(tokens), tuple(path))
        return self.over_target_tokens(state)

    @remembered
    def step(self, tokens, path):
        """The states that go in, each paired with the token after it, and the last one that comes out."""
        if path:
            states, state = self.step(tokens, path[:-1])
            if self.config.get("norm_output"):
                state = self.norm("norm", state)
            states = torch.cat([states, state[None]])
        else:
            states = self.features(tokens[:-1])
        return states, self.layers(states, tokens[1:] + path)[-1]

    def features(self, tokens):
        streams = self.streams(tokens)
        depth = self.target.config.num_hidden_layers
        if "eagle_config" in self.config:
            outputs = streams[1:]
            tapped = [outputs[n] for n in self.config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]]
        elif self.config.get("eagle_aux_hidden_state_layer_ids"):
            tapped = [streams[n] for n in self.config["eagle_aux_hidden_state_layer_ids"]]
        else:
            tapped = [stream for n, stream in enumerate(streams) if n in (2, depth // 2, depth - 3)]
        if self.config.get("fc_norm"):
            tapped = [self.norm(f"fc_norm.{n}", stream) for n, stream in enumerate(tapped)]
        joined = torch.cat(tapped, -1)
        if self.config.get("norm_before_fc"):
            joined = self.norm("input_norm", joined)
        return self.linear("fc", joined)

    def layers(self, states, tokens):
        for number in range(self.sizes["num_hidden_layers"]):
            layer = f"layers.{number}" if self.is_speculators else "midlayer"
            if number == 0:
                normed = self.norm(f"{layer}.hidden_norm", states)
                rows = torch.cat([self.norm(f"{layer}.input_layernorm", self.embed(tokens)), normed], -1)
                if self.config.get("norm_before_residual"):
                    states = normed
            else:
                rows = self.norm(f"{layer}.input_layernorm", states)
            states = states + self.attention(layer, rows, len(rows), True, self.window(number))
            states = states + self.mlp(layer, states)
        return states


class PlainDFlash(PlainHead):
    """A window is counted from each row, as in SpecForge and z-lab. Speculators counts from the block's start."""

    def __init__(self, folder, target):
        super().__init__(folder, target)
        self.settings = self.config | self.config.get("dflash_config", {})

    @torch.no_grad()
    def probabilities(self, tokens, path=()):
        """Of the token after `tokens` and the drafted `path`, of which only the length counts."""
        row = len(path) if self.settings.get("sample_from_anchor") else len(path) + 1
        return self.over_target_tokens(self.block(tuple(tokens))[row])

    @remembered
    def block(self, tokens):
        context = self.norm("hidden_norm", self.linear("fc", torch.cat(self.tapped(tokens[:-1]), -1)))
        states = self.embed([tokens[-1]] + [self.settings["mask_token_id"]] * (self.settings["block_size"] - 1))
        two_way = self.settings.get("sliding_window_non_causal") or self.settings.get("is_causal") is False
        for number in range(self.sizes["num_hidden_layers"]):
            layer = f"layers.{number}"
            window = self.window(number)
            rows = torch.cat([context, self.norm(f"{layer}.input_layernorm", states)])  # The context skips this norm.
            states = states + self.attention(layer, rows, len(states), window is not None and not two_way, window)
            states = states + self.mlp(layer, states)
        return states

    def tapped(self, tokens):
        streams = self.streams(tokens)
        if self.is_speculators:
            return [streams[n] for n in self.settings["aux_hidden_state_layer_ids"]]
        outputs = streams[1:]
        if "target_layer_ids" in self.settings:
            return [outputs[n] for n in self.settings["target_layer_ids"]]
        count = self.sizes["num_hidden_layers"]
        if count == 1:
            return [outputs[len(outputs) // 2]]
        return [outputs[n] for n in torch.linspace(1, len(outputs) - 3, count).round().long()]
