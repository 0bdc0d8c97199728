"""The cuda back end on a real GPU: `pytest tests/gpu`. It needs only the engine extra and pytest, and no download."""

import subprocess
import sys

import pytest
import torch
from cuda_engine_checks import EngineChecks, counted_model, outputs, small
from cuda_flow_checks import FlowChecks
from cuda_operation_checks import OperationChecks
from cuda_support import ONE_OF_EACH, needs_gpu
from cuda_vision_checks import VisionChecks
from tiny_models import model_of

from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.cuda.device import Gpu
from vla_runtime.backends.cuda.shapes import PADDED_ROWS
from vla_runtime.bench import device as bench_device
from vla_runtime.errors import DecodeError
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence

pytestmark = needs_gpu


@pytest.fixture
def device():
    return torch.device("cuda:0")


class TestOperations(OperationChecks):
    @pytest.fixture(params=["float32", "bfloat16", "float16"])
    def dtype(self, request):
        return getattr(torch, request.param)


class TestEngine(EngineChecks):
    tokens = 40
    batches = (1, 7, 64)
    policy_steps = 16


class TestFlow(FlowChecks):
    batches = (1, 7, 32)
    depths = (0, 3)


class TestVision(VisionChecks):
    @pytest.fixture
    def recording_device(self, device):
        return Gpu(device)


def test_every_graph_gives_torchs_logits_in_any_order(device):
    """The graphs share their memory, so each is replayed after others. The last size is larger than any of them."""
    sizes = [(rows, count) for rows in (*PADDED_ROWS, 1100) for count in (1, 3, 16, 40) if count <= rows]
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0)).tolist()
    models = [
        model_of(small(layers=2, max_position_embeddings=2048), backend, device=device, cache_blocks=256)
        for backend in ("cuda", "torch")
    ]
    assert models[0].path == "cuda back end, in graphs"
    for rows, count in (sizes[index] for index in order):
        prompts = [part.tolist() for part in torch.randint(61, (rows,)).tensor_split(count)]
        results = []
        for model in models:
            segments = [Segment(BlockTable(), prompt, min(len(prompt), 2)) for prompt in prompts]
            results.append(model.logits(segments))
            for segment in segments:
                model.pool.release(segment.table)
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_policy_loads_in_graphs_as_the_first_model_of_its_process():
    """Its vision pass is then the first graph, which sets up state that all later graphs share."""
    code = "from vla_runtime.engine.policy import PolicyRunner; from vla_policies.reference.family import load; "
    code += "print(PolicyRunner(load(device='cuda:0')).path)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert "cuda back end, in graphs" in result.stdout, result.stderr
    assert "which is slower" not in result.stderr


def test_serving_allocates_no_device_memory(device):
    model, _ = counted_model(small(), device, cache_blocks=64)
    allocations = torch.cuda.memory_stats(device)["allocation.all.allocated"]
    outputs(TokenRunner(model), [Sequence(prompt=list(range(n + 1)), max_tokens=30) for n in range(20)])
    assert torch.cuda.memory_stats(device)["allocation.all.allocated"] == allocations


def test_a_cache_that_does_not_fit_is_named_and_the_device_goes_on(device):
    with pytest.raises(DecodeError, match=r"KV cache of .* Lower --max-batch"):
        model_of(small(layers=8, head_dim=256), "cuda", device=device, cache_blocks=2**23)
    assert model_of(small(), "cuda", device=device, cache_blocks=4).backend == "cuda"


def test_the_benchmark_checks_and_counts(device):
    result = bench_device.measure(shape="tiny", device=str(device), policies=[], on_progress=lambda *_: None)
    assert {result["path"], *(row["path"] for row in result["exactness"])} == {"cuda back end, in graphs"}
    assert result["step_counts"] == [{"sequences": count} | ONE_OF_EACH for count in (1, 32)]


def test_lerobots_policies_run_in_graphs(device):
    pytest.importorskip("lerobot")
    options = {"robots": [1, 3], "compiles": False, "on_progress": lambda *_: None}
    result = bench_device.measure(shape="tiny", device=str(device), **options)
    assert ["in graphs" in row["path"] for row in result["policy_loading"]] == [True] * 5
    assert {row["waits"] for row in result["policy_chunks"] if row["policy"] == "pi05"} == {1}
