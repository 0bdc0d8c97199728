"""What the tests of the cuda back end share, whether they run on a GPU or under Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest
import torch

HAS_TRITON = find_spec("triton") is not None
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ONE_OF_EACH = {"uploads": 1, "replays": 1, "downloads": 1, "waits": 1, "recordings": 0, "other_operations": 0}

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
needs_interpreter = pytest.mark.skipif(
    not (HAS_TRITON and IS_INTERPRETED), reason="it needs Triton, and beside a GPU also TRITON_INTERPRET=1"
)
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or IS_INTERPRETED, reason="it needs an NVIDIA GPU, and TRITON_INTERPRET unset"
)

if HAS_TRITON and IS_INTERPRETED:
    import quick_interpreter

    quick_interpreter.install()


def assert_close(ours, expected):
    """The tolerance is that of the dtype's rounding. NaN equals NaN, since the tests put it into unused slots."""
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[ours.dtype]
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
