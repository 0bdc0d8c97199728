"""How sequences share a model. Needs no torch, so that a mistake shows before anything is loaded."""

import math
from dataclasses import dataclass

from vla_runtime.decode.errors import DecodeError

MAX_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Batching:
    max_batch: int = 64  # sequences in one pass; the others wait
    kv_cache_mb: float | None = None
    disable_speculation_above: int | None = None  # decoding sequences

    def __post_init__(self) -> None:
        if not isinstance(self.max_batch, int) or not 1 <= self.max_batch <= MAX_BATCH:
            raise DecodeError(f"max_batch must be a whole number from 1 to {MAX_BATCH}, not {self.max_batch}.")
        if self.kv_cache_mb is not None and not 0 < self.kv_cache_mb < math.inf:
            raise DecodeError(f"kv_cache_mb must be above 0, not {self.kv_cache_mb}.")
        if (above := self.disable_speculation_above) is not None and (not isinstance(above, int) or above < 0):
            raise DecodeError(f"disable_speculation_above must be a whole number, 0 or more, not {above}.")
