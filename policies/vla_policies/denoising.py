"""What the families that denoise have in common. It needs no torch."""

import numpy as np

from vla_runtime.contracts import ChunkRequest
from vla_runtime.errors import InputError

MAX_TOLERANCE = 0.1
SPECULATION_ADVICE = (
    "Speculation over its denoising steps, which is on by default on a GPU in 16 bits. "
    "Elsewhere --policy-option tolerance=0.003 turns it on. It gains most where there are many steps."
)


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and not 0 <= tolerance <= MAX_TOLERANCE:
        raise InputError(f"tolerance must be from 0 to {MAX_TOLERANCE}, in normalised units, not {tolerance}.")
    return tolerance


def noise_seed(seed: int, request: ChunkRequest) -> int:
    """A robot's noise does not depend on its neighbours in the batch."""
    entropy = [number % 2**64 for number in (seed, request.episode, request.tick)]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
