"""Times a head's draft against its target's pass. The weights are random, so it says nothing of acceptance."""

import time
from collections import defaultdict
from statistics import median
from typing import Any

import torch
import transformers

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.choices import Choices
from vla_runtime.bench.device_models import Workload, random_prompt
from vla_runtime.config import Batching
from vla_runtime.models import building
from vla_runtime.models.blocks import blocks_for
from vla_runtime.models.heads.config import HeadCheckpoint, HeadConfig
from vla_runtime.models.heads.loading import build_head
from vla_runtime.models.heads.network import WIDTH
from vla_runtime.models.loading import AnyNetwork
from vla_runtime.models.model import Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.training.student import taps_for

# These are the sizes of the published heads. Their layers are as wide as the target's.
EAGLE_VOCABULARY = 32_000
DFLASH_LAYERS = 5
DFLASH_BLOCK = 16
EAGLE_LEVELS = (2, 4, 8)
SPREAD = 0.02


def time_heads(target: AnyNetwork, workload: Workload) -> list[dict[str, Any]]:
    """One sequence, with the host's work. The draft and the pass take turns."""
    taps = taps_for(len(target.windows))
    blocks = blocks_for(workload.prompt_tokens) + 3
    model = Model(target, blocks, blocks, 1, "--shape", taps=taps)
    runner = TokenRunner(model, batching=Batching(max_batch=1))
    sequence = Sequence(prompt=random_prompt(workload.prompt_tokens, model.vocabulary, 0), max_tokens=9)
    runner.add(sequence)
    while not sequence.output:
        runner.step()
    model.pool.reserve(sequence.table, sequence.length)
    rows = []
    for is_eagle in (True, False):
        drafter = HeadDrafter(build_head(_random_head(target, taps, is_eagle), target), model, 1)
        for levels in EAGLE_LEVELS if is_eagle else drafter.head.levels:
            seconds = defaultdict(list)
            for _ in range(workload.timings + 1):
                step = Segment(BlockTable(sequence.table.blocks, sequence.table.length), [1], 1)
                passes = {
                    "draft": drafter.draft([sequence], levels, 0.0, False),
                    "pass": model.run([step], Choices([0], [1])),
                }
                for name, work in passes.items():
                    began = time.perf_counter()
                    completed(work)
                    seconds[name].append(time.perf_counter() - began)
            draft_s, pass_s = (median(own[1:]) for own in seconds.values())
            sizes = {"head": drafter.head.config.kind, "levels": levels, "candidates": levels * WIDTH}
            rows.append(sizes | {"draft_ms": 1000 * draft_s, "pass_ms": 1000 * pass_s, "ratio": draft_s / pass_s})
    return rows


def _random_head(target: AnyNetwork, taps: tuple[int, ...], is_eagle: bool) -> HeadCheckpoint:
    assert target.weights is not None
    sizes = target.weights.architecture
    layer = transformers.AutoConfig.for_model(
        "llama" if is_eagle else "qwen3",
        vocab_size=min(sizes.vocabulary, EAGLE_VOCABULARY),
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=1 if is_eagle else DFLASH_LAYERS,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
    )
    own_sizes = building.architecture_of(layer)
    assert own_sizes is not None
    shapes = {name.removeprefix("model."): shape for name, shape in building.expected_shapes(layer, own_sizes).items()}
    del shapes["embed_tokens.weight"]
    shapes["fc.weight"] = (sizes.hidden, len(taps) * sizes.hidden)
    shapes["layers.0.hidden_norm.weight" if is_eagle else "hidden_norm.weight"] = (sizes.hidden,)
    if is_eagle:
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            shapes[name] = (shapes[name][0], 2 * sizes.hidden)
    else:
        del shapes["lm_head.weight"]
    device = target.backend.device
    tensors = {name: SPREAD * torch.randn(shape, device=device, dtype=torch.bfloat16) for name, shape in shapes.items()}
    config = HeadConfig(kind="eagle3" if is_eagle else "dflash", layer=layer, taps=taps, block_size=DFLASH_BLOCK)
    return HeadCheckpoint(config, tensors)
