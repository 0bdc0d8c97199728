"""The kernels compile for four chips, and fit their shared memory. It needs no GPU.

Compiling is slow, so these are the sizes that come nearest to a limit, and each variant of a kernel's code at least
once. `python tests/support/compile_kernels.py` does every kernel for nine models, three dtypes and the four chips.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_support import needs_triton

pytestmark = needs_triton
SHARED_KB = {80: 163, 89: 99, 90: 227, 120: 99}
# The norm comes with and without its addition, and attention with narrow and wide tiles.
KERNELS = ["add_norm", "add_norm", "attend", "attend", "choose", "edit_logits", "embed", "gate", "join"]
KERNELS += ["rotate_and_cache", "tap"]
# Each is a model, a dtype, a chip, and the kernels if not all.
WHOLE = [("smollm2-1.7b", "bfloat16", chip, None) for chip in SHARED_KB]
WIDEST_HEADS = [("gemma-2b", "bfloat16", chip, ["attend"]) for chip in SHARED_KB]
WIDEST_HEADS += [("gemma-2b", "float32", 89, ["attend"])]
VARIANTS = [
    ("gemma-2b", "bfloat16", 90, ["gate"]),
    ("qwen3-8b", "float16", 80, ["rotate_and_cache"]),
    ("qwen2.5-vl-3b", "bfloat16", 120, ["rotate_and_cache"]),
    ("reference", "float32", 89, ["rotate_and_cache"]),
]
FLOWS = [("pi05", "bfloat16", chip, ["add_adaptive_norm", "attend", "rotate_and_cache"]) for chip in SHARED_KB]


@pytest.fixture(scope="module")
def reports():
    """Triton cannot compile in a process that interprets, so this starts another."""
    jobs = WHOLE + WIDEST_HEADS + VARIANTS + FLOWS
    code = f"import compile_kernels; compile_kernels.print_reports({jobs!r})"
    support = Path(__file__).parents[1] / "support"
    # The limit is long because .ci/run gives this file only the time that other tests leave.
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=support, timeout=1800)
    return dict(zip(map(repr, jobs), map(json.loads, printed.splitlines()), strict=True))


@pytest.mark.parametrize("job", WHOLE + WIDEST_HEADS + VARIANTS, ids=lambda job: "-".join(map(str, job[:3])))
def test_the_kernels_of_every_graph_compile_and_fit(reports, job):
    _, dtype, chip, only = job
    report = reports[repr(job)]
    assert sorted(kernel["name"] for kernel in report["kernels"]) == [
        name for name in KERNELS if name in (only or KERNELS)
    ]
    assert report["compiled_after_load"] == 0
    for kernel in report["kernels"]:
        assert kernel["shared_bytes"] <= SHARED_KB[chip] * 1024, kernel
        # Tensor cores would round float32, and 16 bits are slow without them.
        assert kernel["uses_tensor_cores"] == (kernel["name"] == "attend" and dtype != "float32"), kernel


@pytest.mark.parametrize("job", FLOWS, ids=lambda job: str(job[2]))
def test_a_flow_policys_kernels_compile_and_fit(reports, job):
    kernels = reports[repr(job)]["kernels"]
    assert {kernel["name"] for kernel in kernels} == set(job[3])
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KB[job[2]] * 1024
