"""Compiles the cuda back end's kernels for chips that are not here, and prints what each needs, as lines of JSON.

    python tests/support/compile_kernels.py [MODEL ...] [--dtypes DTYPE ...] [--chips CHIP ...] [--only KERNEL ...]

It loads a model of one layer on the meta device, through the product's own code. Triton binds each launch of each
graph as it would on a GPU, so the kernels get a real launch's constants, types and alignments, and only the launch
itself is left out. Meta tensors hold no values, so a pass that read one back would fail here.
"""

import argparse
import json
import os
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is imported.

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache, Taps
from vla_runtime.backends.choices import Choices
from vla_runtime.backends.cuda.backend import CudaBackend
from vla_runtime.backends.weights import Architecture, LayerWeights, Rope, TorchLinear, Weights
from vla_runtime.config import MAX_BATCH
from vla_runtime.models.denoiser import PADDED_ROWS
from vla_runtime.models.expert import ActionExpert, PrefixTransformer
from vla_runtime.models.flow import FlowInput, FlowNetwork, FlowParts
from vla_runtime.models.transformer import Transformer

META = torch.device("meta")
CONTEXT_TOKENS = 2048
# A block's most shared memory in KB, and the multiprocessors: an A100, an RTX 4090, an H100 and an RTX 5090.
CHIPS = {80: (163, 108), 89: (99, 128), 90: (227, 132), 120: (99, 170)}


def sizes(vocabulary, hidden, intermediate, heads, kv_heads, head_dim, **more):
    widths = {"vocabulary": vocabulary, "hidden": hidden, "intermediate": intermediate}
    return Architecture(**widths, heads=heads, kv_heads=kv_heads, head_dim=head_dim, eps=1e-6, **more)


MODELS = {
    "tiny": sizes(61, 64, 128, 4, 2, 16),
    "reference": sizes(1280, 128, 256, 4, 4, 32),
    "smollm2-135m": sizes(49152, 576, 1536, 9, 3, 64),
    "smollm2-1.7b": sizes(49152, 2048, 8192, 32, 32, 64),
    "qwen3-8b": sizes(151936, 4096, 12288, 32, 8, 128, qk_norm=True),
    "qwen2.5-vl-3b": sizes(151936, 2048, 11008, 16, 2, 128),
    "gemma-2b": sizes(257152, 2048, 16384, 8, 1, 256, gelu=True, embedding_scale=2048**0.5),
}
FLOWS = {"pi05": sizes(61, 1024, 4096, 8, 1, 256, gelu=True), "smolvla": sizes(61, 720, 2048, 15, 5, 64)}
MODELS |= FLOWS


class AbsentChip:
    """It is the back end's device, and as much of Triton's driver as compiling needs."""

    method = "compiled"

    def __init__(self, capability):
        kilobytes, self.multiprocessors = CHIPS[capability]
        self.shared_bytes = kilobytes * 1024
        self.capability = capability
        self.graphs = 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by this number.

    def get_current_stream(self, device):
        return 0

    def current(self):
        return nullcontext()

    def record(self, work):
        work()
        self.graphs += 1
        return work

    def upload(self, target, pinned):
        pass

    def download(self, pinned, source):
        pass

    def wait(self):
        pass


def one_layer(name, backend):
    model = MODELS[name]

    def linear(outputs, inputs):
        return TorchLinear(torch.empty(outputs, inputs, dtype=backend.dtype, device=META), None)

    norm = torch.empty(model.hidden, device=META)
    layer = LayerWeights(
        attention_norm=norm,
        qkv=linear(model.qkv_width, model.hidden),
        qk_norm=torch.empty(2, model.head_dim, device=META) if model.qk_norm else None,
        output=linear(model.hidden, model.heads * model.head_dim),
        mlp_norm=norm,
        gate_up=linear(2 * model.intermediate, model.hidden),
        down=linear(model.hidden, model.intermediate),
        window=None,
    )
    frequencies = torch.empty(model.head_dim // 2, device=META)
    rope = Rope(frequencies, axes=frequencies.long() if "-vl-" in name else None)
    head = linear(model.vocabulary, model.hidden)
    weights = Weights(architecture=model, embedding=head.weight, rope=rope, layers=[layer], final_norm=norm, head=head)
    return Transformer(weights, backend, CONTEXT_TOKENS)


def record_flow(name, backend):
    """A prefix and an adaptive expert of these sizes, as a flow policy records them."""
    weights = one_layer(name, backend).weights
    hidden = weights.architecture.hidden
    table = torch.empty(11, 3, hidden, device=META)
    layer = replace(weights.layers[0], attention_norm=table, mlp_norm=table)
    action_in, head = (TorchLinear(torch.empty(*shape, device=META), None) for shape in ((hidden, 32), (32, hidden)))
    senses = SimpleNamespace(rows=512, rows_after_tokens=0, pixel_shape=(2, 3, 8, 8))
    senses.pixels = lambda frames: frames.permute(0, 3, 1, 2).float()
    senses.encode = lambda pixels, _: pixels.new_empty(len(pixels), 512, hidden)
    parts = FlowParts(
        backend=backend,
        senses=senses,
        prefix=PrefixTransformer(weights=replace(weights, layers=weights.layers * 2)),
        expert=ActionExpert(
            weights=replace(weights, layers=[layer], final_norm=table, head=head), cache_layers=[0], action_in=action_in
        ),
        shape=(50, 32),
        state_size=32,
        most_tokens=200,
        steps=10,
    )
    network = FlowNetwork(parts, backend)
    network.condition([FlowInput([np.zeros((8, 8, 3), np.uint8)] * 2, [1, 2, 3], np.zeros(6))])
    for rows in PADDED_ROWS:
        network.assign([0] * rows)
        indices = torch.empty(rows, dtype=torch.int64, device=META)
        network.aims(torch.empty(rows, 50, 32, device=META), indices, indices)


def compile_model(name, dtype, capability, only=None):
    """`only` names the kernels to compile. The others' launches are passed over."""
    chip = AbsentChip(capability)
    triton.runtime.driver.set_active(chip)
    compiled = {}

    def compile_instead(function, grid):
        def launch(*arguments, **options):
            if only is None or function.__name__ in only:
                kernel = function.run(*arguments, grid=grid, warmup=True, **options)
                compiled[kernel.hash] = kernel

        return launch

    triton.JITFunction.__getitem__ = compile_instead
    backend = CudaBackend(META, getattr(torch, dtype), chip)
    if name in FLOWS:
        record_flow(name, backend)
        at_load = len(compiled)
    else:
        network = one_layer(name, backend)
        cache = KVCache(network.cache_shapes, META, backend.dtype, CONTEXT_TOKENS, Taps((0, 1), network.hidden_size))
        executor = backend.executor(network, cache, CONTEXT_TOKENS, MAX_BATCH)
        at_load = len(compiled)
        # This prompt is longer than any graph, so its kernels are launched one by one.
        prompt = Segment(BlockTable(list(range(CONTEXT_TOKENS // 16))), [0] * 1501, 3)
        completed(executor.run(Batch([prompt]), Choices([0] * 3, [1] * 3), False))
    return {
        "model": name,
        "dtype": dtype,
        "chip": capability,
        "graphs": chip.graphs,
        "compiled_after_load": len(compiled) - at_load,
        "kernels": [describe(kernel) for kernel in compiled.values()],
    }


def describe(kernel):
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "uses_tensor_cores": any(name in kernel.asm["ptx"] for name in ("mma.sync", "wgmma.mma_async")),
    }


def print_reports(jobs):
    for job in jobs:
        print(json.dumps(compile_model(*job)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--chips", nargs="+", type=int, default=list(CHIPS))
    parser.add_argument("--only", nargs="+")
    given = parser.parse_args()
    print_reports(product(given.models, given.dtypes, given.chips, [given.only]))
