"""How much memory the KV cache may take, and what to say when the device has too little."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from vla_runtime.backends.batch import BLOCK_TOKENS
from vla_runtime.backends.cache import token_bytes
from vla_runtime.errors import DecodeError
from vla_runtime.models.blocks import blocks_for
from vla_runtime.models.loading import AnyNetwork

MEGABYTE = 2**20
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
START_BYTES = 256 * MEGABYTE
START_BLOCKS = 4096
NO_MEMORY_SIGNS = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def block_bytes(networks: Sequence[AnyNetwork], head_bytes: int = 0) -> int:
    """`head_bytes` is what a head drafter keeps for each token."""
    return BLOCK_TOKENS * (head_bytes + sum(token_bytes(own.cache_shapes, own.backend.dtype) for own in networks))


def cache_blocks(
    networks: Sequence[AnyNetwork], max_batch: int, megabytes: float | None, share: float = 0.5, head_bytes: int = 0
) -> int:
    """The blocks for each of a model and its draft model. By default they take `share` of the free memory together."""
    size = block_bytes(networks, head_bytes)
    device = networks[0].backend.device
    budget = free_bytes(device) * share if megabytes is None else megabytes * MEGABYTE
    if budget < size:
        raise DecodeError(
            f"A KV cache of {budget / MEGABYTE:.3g} MB holds no tokens of this model. "
            f"Give it over {size / MEGABYTE:.3g} MB for every {BLOCK_TOKENS}."
        )
    blocks = int(budget // size)
    if megabytes is None and is_allocated_once(networks[0]):
        blocks = min(blocks, max_batch * blocks_for(networks[0].context_tokens))
        if device.type == "cpu":  # Triton's interpreter is far too slow to fill any more.
            blocks = min(blocks, start_blocks(networks))
    return blocks


def start_blocks(networks: Sequence[AnyNetwork]) -> int:
    """A cache that grows starts with this many. Finished requests' prefixes are kept in what it has grown to."""
    return min(START_BYTES // block_bytes(networks), START_BLOCKS)


def is_allocated_once(network: AnyNetwork) -> bool:
    return network.backend.device.type == "cuda" or network.backend.name == "cuda"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    free = [psutil.virtual_memory().available]
    for path in CGROUP_LIMITS:  # A container sees the host's memory, and is killed at its own limit.
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(min(free), 0)


@contextlib.contextmanager
def memory_for(what: str, device: torch.device, remedy: str) -> Iterator[None]:
    """Turns running out of device memory at load into an error that names the sizes and the remedy."""
    free = free_bytes(device)
    try:
        yield
    except RuntimeError as error:
        # The driver and cuBLAS take memory too, and report the lack of it in errors of no special class.
        if not isinstance(error, torch.OutOfMemoryError) and not any(sign in str(error) for sign in NO_MEMORY_SIGNS):
            raise
        raise DecodeError(f"{device} had {gigabytes(free)} free, which is too little for {what}. {remedy}") from error


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.3g} GB"
