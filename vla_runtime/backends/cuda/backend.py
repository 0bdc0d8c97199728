"""Runs our own transformer on the Triton kernels, where they fit its sizes."""

import torch

from vla_runtime.backends.base import BatchBuffer, DraftBuffer, Executor, Network
from vla_runtime.backends.batch import BLOCK_TOKENS
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.cuda.batch_buffer import CudaBatchBuffer
from vla_runtime.backends.cuda.device import Device, device_for
from vla_runtime.backends.cuda.executor import CudaExecutor
from vla_runtime.backends.reference.backend import TorchBackend, TorchExecutor
from vla_runtime.backends.weights import Architecture, Weights

HEAD_DIMS = (16, 32, 64, 128, 256)
MAX_GROUP = 64  # The most query heads that may share one key head.
MAX_VOCABULARY = 2**24  # A chosen token comes back as a float32.


class CudaBackend(TorchBackend):
    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype, recorder: Device | None = None) -> None:
        """`recorder` stands in for the device's own way to run the work, for example to count it."""
        super().__init__(device, dtype)
        self._recorder = recorder

    @property
    def recorder(self) -> Device:
        if self._recorder is None:
            self._recorder = device_for(self.device)
        return self._recorder

    def batch_buffer(self, weights: Weights, cache: KVCache, rows: int, sequences: int, longest: int) -> BatchBuffer:
        self._check(weights.architecture)
        return CudaBatchBuffer(weights, cache, rows, sequences, longest, self.recorder)

    def draft_buffer(
        self, weights: Weights, cache: KVCache, rows: int, sequences: int, logit_rows: int, longest: int
    ) -> DraftBuffer:
        self._check(weights.architecture)
        return CudaBatchBuffer(weights, cache, rows, sequences, longest, self.recorder, logit_rows, BLOCK_TOKENS)

    def executor(self, network: Network, cache: KVCache, context_tokens: int, max_batch: int) -> Executor:
        weights = network.weights
        if weights is None:
            return TorchExecutor(network, cache)
        self._check(weights.architecture)
        device = self._recorder or device_for(self.device)
        return CudaExecutor(network, weights, cache, context_tokens, max_batch, device)

    def _check(self, sizes: Architecture) -> None:
        if sizes.head_dim not in HEAD_DIMS:
            raise ValueError(f"it has no kernel for heads of width {sizes.head_dim}")
        if sizes.heads // sizes.kv_heads > MAX_GROUP or sizes.vocabulary > MAX_VOCABULARY:
            raise ValueError("it has no kernel for so many query heads on one key head, or for so many tokens")
        if self.device.type == "cpu" and self.dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter has no bfloat16")
