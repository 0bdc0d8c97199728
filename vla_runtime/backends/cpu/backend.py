"""Packs weights for the CPU's kernels, and runs a network on as many of those kernels as fit it."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vla_runtime.backends.base import DraftBuffer, Executor, Network
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choose import Rounding
from vla_runtime.backends.cpu import amx, convolution
from vla_runtime.backends.cpu.builder import RUN
from vla_runtime.backends.cpu.draft_buffer import CpuDraftBuffer
from vla_runtime.backends.cpu.executor import CpuExecutor, compiled_pass, fits_the_kernels
from vla_runtime.backends.cpu.matmul import Layout, Storage
from vla_runtime.backends.cpu.packed import PackedLinear, lossless_storage
from vla_runtime.backends.memory import Arena
from vla_runtime.backends.reference.backend import TorchBackend, TorchExecutor
from vla_runtime.backends.weights import Linear, Weights
from vla_runtime.errors import named

CHECK_EVERY_OUTPUTS = 13  # It is coprime with a panel's width, so every lane is tried.
MIN_AMX_WEIGHTS = 2**18  # A smaller product does not pay for setting the tiles up.
CHECK_TOLERANCES = {None: 1e-4, "int8": 0.05, "int6": 0.15}


class CpuBackend(TorchBackend):
    name = "cpu"

    def __init__(self, lanes: int, rounding: Rounding = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.rounding = rounding
        self._lanes = lanes
        self._arena = Arena()

    def linear(self, weights: list[Tensor], bias: Tensor | None, is_head: bool = False) -> Linear:
        """Each product is compared with torch's here, since the check of a whole pass has it on both sides."""
        if self.name == "torch":
            return super().linear(weights, bias)
        # A draft model's head feels rounding the most.
        rounding: Rounding = "int8" if is_head and self.rounding == "int6" else self.rounding
        try:
            layout = Layout(rounding or self._exact_storage(weights), self._lanes)
            packed = PackedLinear(weights, bias, layout, self._arena)
            if not _differs(packed, weights, bias, CHECK_TOLERANCES[rounding]):
                return packed
            problem = "differs from torch's"
        except RuntimeError as error:  # This is how llvmlite reports code that it cannot compile.
            problem = f"failed ({named(error)})"
        logging.getLogger(__name__).warning("Using the torch back end: the cpu back end's product %s.", problem)
        self.name = "torch"
        return super().linear(weights, bias)

    def convolutions(self, layers: nn.Sequential) -> nn.Module:
        if self.name == "torch" or not convolution.fits(layers, self._lanes):
            return layers
        packed = convolution.PackedConvolutions(layers, self._lanes)
        image = torch.randn(1, packed.channels, 32, 48, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        try:
            with torch.inference_mode():
                expected = layers(image)
                if not (packed(image) - expected).norm() > CHECK_TOLERANCES[None] * expected.norm():
                    return packed
            problem = "differ from torch's"
        except RuntimeError as error:
            problem = f"failed ({named(error)})"
        logging.getLogger(__name__).warning("Using torch's convolutions: the cpu back end's %s.", problem)
        return layers

    def draft_buffer(
        self, weights: Weights, cache: KVCache, rows: int, sequences: int, logit_rows: int, longest: int
    ) -> DraftBuffer:
        sizes = weights.architecture
        if self.name == "torch" or sizes.hidden % RUN or sizes.intermediate % RUN:
            return super().draft_buffer(weights, cache, rows, sequences, logit_rows, longest)
        return CpuDraftBuffer(weights, cache, compiled_pass(sizes, False, self._lanes))

    def executor(self, network: Network, cache: KVCache, context_tokens: int, max_batch: int) -> Executor:
        if self.name == "torch":
            return TorchExecutor(network, cache)
        rounded = f" as {self.rounding}" if self.rounding else ""
        op_by_op = TorchExecutor(network, cache, "cpu", f"packed products{rounded}")
        if network.weights is None or not fits_the_kernels(network.weights):
            return op_by_op
        return CpuExecutor(network.weights, cache, op_by_op, f"compiled layers{rounded}")

    def _exact_storage(self, weights: list[Tensor]) -> Storage:
        storage = lossless_storage(weights)
        is_large = sum(weight.numel() for weight in weights) >= MIN_AMX_WEIGHTS
        return "amx" if storage == "bfloat16" and is_large and self._lanes == 16 and amx.is_usable() else storage


def _differs(packed: PackedLinear, weights: list[Tensor], bias: Tensor | None, tolerance: float) -> bool:
    """Weights that hold NaN do not count as a difference. The check of the whole pass names those."""
    x = torch.randn(2, packed.in_features, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    products = packed(x) if bias is None else packed(x) - bias
    for weight, product in zip(weights, products.split([len(weight) for weight in weights], dim=1), strict=True):
        sample = weight[::CHECK_EVERY_OUTPUTS].float()
        expected = F.linear(x, sample)
        # The later terms keep the scale up where the few sums cancel, or are lost beside the bias.
        scale = expected.norm() + sample.norm() + (0 if bias is None else bias.float().norm())
        if (product[:, ::CHECK_EVERY_OUTPUTS] - expected).norm() > tolerance * scale:
            return True
    return False
