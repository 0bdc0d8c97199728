import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vla_runtime.decode.linears import packing_lanes

LANES = packing_lanes(torch.device("cpu"), torch.float32)
if LANES is None:
    pytest.skip("this machine takes the portable path", allow_module_level=True)

from vla_runtime.decode.kernels.codegen import Layout  # noqa: E402
from vla_runtime.decode.kernels.packed import PackedLinear, lossless_storage  # noqa: E402


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
@pytest.mark.parametrize("storage", ["float32", "bfloat16", "float16", "int8"])
@given(
    rows=st.integers(0, 30) | st.sampled_from([84, 85, 200]),
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 200) | st.sampled_from([64, 1024]),
    biased=st.booleans(),
)
def test_product_equals_torch(lanes, storage, rows, inputs, outputs, biased):
    torch.manual_seed(rows)
    weight = torch.randn(outputs, inputs).to(torch.float32 if storage == "int8" else getattr(torch, storage))
    bias, x, residual = torch.randn(outputs) if biased else None, torch.randn(rows, inputs), torch.randn(rows, outputs)
    layer = PackedLinear(weight, bias, Layout(storage, lanes))
    rounding = weight.abs().max().item() / 253 if storage == "int8" else 0
    torch.testing.assert_close(layer.weight, weight.float(), atol=rounding, rtol=0)
    expected = torch.nn.functional.linear(x, layer.weight, bias)
    torch.testing.assert_close(layer(x[None])[0], expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(layer.multiply(x, residual), expected + residual, atol=2e-4, rtol=1e-4)


def test_a_row_does_not_depend_on_its_neighbours():
    torch.manual_seed(0)
    layer, x = PackedLinear(torch.randn(512, 700), None, Layout("float32", LANES)), torch.randn(100, 700)
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


def test_storage_is_narrowed_only_without_loss():
    weight = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    assert lossless_storage(weight) == "float32"
    assert lossless_storage(weight.bfloat16().float()) == "bfloat16"
    assert lossless_storage(weight.half().float()) == "float16"
    assert lossless_storage(torch.cat([torch.zeros(1, 8), weight])) == "float32"


@pytest.mark.parametrize("x", [torch.zeros(2, 7), torch.zeros(2, 8, dtype=torch.float16), torch.zeros(2, 8, 1)])
def test_input_that_would_be_read_out_of_bounds_is_refused(x):
    with pytest.raises(TypeError):
        PackedLinear(torch.zeros(4, 8), None, Layout("float32", LANES)).multiply(x)
