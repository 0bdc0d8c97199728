"""Models and runs on the cuda back end under Triton's interpreter, and the torch back end's own code for a GPU."""

import pytest
import torch
from cuda_engine_checks import EngineChecks
from cuda_support import needs_interpreter
from torch._subclasses.fake_tensor import FakeTensorMode

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, RowRule
from vla_runtime.backends.choose import make_backend
from vla_runtime.backends.reference import attention, sampler
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.backends.reference.ops import TorchOps
from vla_runtime.errors import DecodeError
from vla_runtime.models import budget, building, checks


@needs_interpreter
class TestInterpreted(EngineChecks):
    tokens = 6
    batches = (1, 6)
    policy_steps = 1

    @pytest.fixture
    def device(self):
        return torch.device("cpu")

    @pytest.fixture(autouse=True)
    def short_check_at_load(self, monkeypatch):
        """The whole check would take the interpreter longer than most of these tests do."""
        monkeypatch.setattr(checks, "LONG_PROBE_TOKENS", 2)


def test_the_cuda_back_end_is_refused_on_a_cpu_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(DecodeError, match=r"needs an NVIDIA GPU.*TRITON_INTERPRET=1"):
        make_backend("cuda", torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: out of memory", DecodeError),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", DecodeError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_the_drivers_lack_of_memory_is_told_from_its_other_errors(message, raised):
    with pytest.raises(raised), budget.memory_for("the weights", torch.device("cpu"), "Lower it."):
        raise RuntimeError(message)


def test_the_torch_back_end_makes_no_tensor_on_the_wrong_device():
    """Fake tensors have a device and a shape, and refuse to meet those of another device."""
    from transformers import Qwen3Config

    config = Qwen3Config(vocab_size=61, hidden_size=64, intermediate_size=32, num_hidden_layers=1, head_dim=16)
    config.num_key_value_heads = 2
    sizes = building.architecture_of(config)
    backend = TorchBackend(torch.device("cuda:0"), torch.bfloat16)
    batch = Batch([Segment(BlockTable([2, 0], 15), [1, 2, 3], 3, [-1, -1]), Segment(BlockTable([1]), [4, 5], 1)])
    rules = [
        RowRule(row=0, temperature=1.0, top_k=5, top_p=0.9, edits={3: (1.2, -1.0)}),
        RowRule(row=2, allowed=[1, 5]),
    ]
    with FakeTensorMode(allow_non_fake_inputs=True):
        shapes = building.expected_shapes(config, sizes)
        tensors = {name: torch.empty(shape, device=backend.device) for name, shape in shapes.items()}

        def linear(names):
            return backend.linear([tensors[f"{name}.weight"] for name in names], None)

        embedding = tensors[f"{building.EMBEDDING}.weight"]
        network = building.build_transformer(config, sizes, backend, tensors, embedding, linear)
        cache = KVCache(network.cache_shapes, backend.device, backend.dtype, 48)
        logits = completed(network.forward(TorchOps(batch, cache, network.weights), False))
        chosen = sampler.sample(logits, Choices([0] * 4, [9, 61, 61, 61], rules))
        assert (logits.dtype, chosen.device, chosen.shape) == (torch.bfloat16, backend.device, (4,))
        with pytest.raises(Exception, match="device"):
            logits + torch.ones(61)


def test_shared_heads_as_rows_attend_alike():
    queries = torch.randn(1, 6, 3, 8)
    keys, values = torch.randn(2, 1, 2, 5, 8)
    mask = torch.randn(3, 5)
    folded = attention.grouped_as_rows(queries, keys, values, mask, 0.3).reshape(queries.shape)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(folded, expected)
