"""How much memory the KV cache may take."""

import contextlib
import copy
from pathlib import Path

import psutil
import torch

from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockPool
from vla_runtime.decode.cache import KVCache
from vla_runtime.decode.runner import Runner
from vla_runtime.errors import DecodeError

MEGABYTE = 2**20
START_BYTES = 256 * MEGABYTE  # finished requests' prefixes are kept in this much, or in what load has grown it to
START_BLOCKS = 4096
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def with_budget(runners: list[Runner], megabytes: float | None) -> list[Runner]:
    """A model and its drafter, with new caches for equally many tokens. The default is half the free memory."""
    budget = free_bytes(runners[0].device) // 2 if megabytes is None else megabytes * MEGABYTE
    block_bytes = BLOCK_TOKENS * sum(runner.token_bytes for runner in runners)
    if budget < block_bytes:
        raise DecodeError(
            f"A KV cache of {budget / MEGABYTE:.3g} MB holds no tokens of this model. "
            f"Give it over {block_bytes / MEGABYTE:.3g} MB for every {BLOCK_TOKENS}."
        )
    copies = [copy.copy(runner) for runner in runners]  # the weights stay shared
    for runner in copies:
        runner.cache = KVCache(BlockPool(int(budget // block_bytes), min(START_BYTES // block_bytes, START_BLOCKS)))
    return copies


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = [psutil.virtual_memory().available]
    for path in CGROUP_LIMITS:  # a container sees the host's memory, and is killed at its own limit
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(min(free), 0)
