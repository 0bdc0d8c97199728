import ctypes

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import finish, greedy, model_of, tiny

from vla_runtime.backends import choose
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.weights import Architecture
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence

LANES = choose.cpu_lanes(torch.device("cpu"), torch.float32)
if LANES is None:
    pytest.skip("the cpu back end cannot run on this machine", allow_module_level=True)

from llvmlite import ir  # noqa: E402

from vla_runtime.backends.cpu import amx, backend, convolution, packed  # noqa: E402
from vla_runtime.backends.cpu.builder import RUN  # noqa: E402
from vla_runtime.backends.cpu.compile import Library  # noqa: E402
from vla_runtime.backends.cpu.layers import write_operations  # noqa: E402
from vla_runtime.backends.cpu.matmul import Layout  # noqa: E402
from vla_runtime.backends.cpu.packed import PackedLinear, lossless_storage  # noqa: E402
from vla_runtime.backends.cpu.store import cached  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def onto_residual(layer, x, residual):
    """Calls the product as a compiled pass does, which has it add its result to the residual stream in place."""
    stream = torch.nn.functional.pad(residual, (0, layer.padded_outputs - layer.out_features)).clone()
    staged = torch.empty(len(x), 2 * (layer.in_features + 2 * RUN))
    team = torch.zeros(1, dtype=torch.int64)
    kernel, product = layer.addresses
    multiply = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(kernel)
    if len(x):
        multiply(product, x.data_ptr(), len(x), *(tensor.data_ptr() for tensor in (stream, stream, staged, team)))
    return stream[:, : layer.out_features]


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
@pytest.mark.parametrize("storage", ["float32", "bfloat16", "float16", "int8", "int6"])
@given(
    rows=st.integers(0, 30) | st.sampled_from([84, 85, 200]),
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 200) | st.sampled_from([64, 1024]),
    biased=st.booleans(),
)
def test_product_equals_torch(lanes, storage, rows, inputs, outputs, biased):
    torch.manual_seed(rows)
    weight = torch.randn(outputs, inputs).to(torch.float32 if "int" in storage else getattr(torch, storage))
    bias = torch.randn(outputs) if biased else None
    x = torch.randn(rows, inputs)
    residual = torch.randn(rows, outputs)
    layer = PackedLinear([weight], bias, Layout(storage, lanes))
    rounding = weight.abs().max().item() * {"int8": 0.51, "int6": 3.01}.get(storage, 0) / 127
    torch.testing.assert_close(layer.weight, weight.float(), atol=rounding, rtol=0)
    expected = torch.nn.functional.linear(x, layer.weight, bias)
    close = {"atol": 5e-3 if "int" in storage else 2e-4, "rtol": 1e-4}  # there, inputs are rounded to 16 bits
    torch.testing.assert_close(layer(x[None])[0], expected, **close)
    # The residual takes the bias's place, so a model with a bias there is not compiled.
    torch.testing.assert_close(onto_residual(layer, x, residual), x @ layer.weight.T + residual, **close)


needs_amx = pytest.mark.skipif(not amx.is_usable(), reason="this processor has no AMX")


@needs_amx
@given(
    rows=st.integers(0, 50) | st.just(200),
    inputs=st.integers(1, 300) | st.just(4096),
    outputs=st.integers(1, 200),
    biased=st.booleans(),
)
def test_the_matrix_units_lose_nothing_of_float32(rows, inputs, outputs, biased):
    torch.manual_seed(rows)
    weight = torch.randn(outputs, inputs).bfloat16()
    bias = torch.randn(outputs) if biased else None
    x = torch.randn(rows, inputs)
    residual = torch.randn(rows, outputs)
    layer = PackedLinear([weight], bias, Layout("amx", 16))
    assert torch.equal(layer.weight, weight.float())
    exact = x.double() @ weight.double().T
    close = {"atol": 6e-6 * inputs**0.5, "rtol": 0}
    torch.testing.assert_close(layer(x).double(), exact + (bias if biased else 0), **close)
    torch.testing.assert_close(onto_residual(layer, x, residual).double(), exact + residual, **close)
    # With two parts in place of three, the last 8 bits of an input would be lost here.
    assert torch.equal(PackedLinear([torch.eye(inputs)[:outputs]], None, layer.layout)(x), x[:, :outputs])


@needs_amx
def test_a_compiled_pass_on_the_matrix_units_equals_transformers(monkeypatch):
    monkeypatch.setattr(backend, "MIN_AMX_WEIGHTS", 0)
    reference = tiny("llama").bfloat16().float()
    tokens = [index % 50 for index in range(35)]
    with torch.inference_mode():
        expected = reference(torch.tensor([tokens])).logits[0]
    model = model_of(reference, "cpu")
    assert {linear.layout.storage for linear in model.network.weights.linears} == {"amx"}
    assert "compiled layers" in model.path
    logits = model.logits([Segment(BlockTable(), tokens, len(tokens))])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("storage", ["float32", "int6", pytest.param("amx", marks=needs_amx)])
def test_a_row_does_not_depend_on_its_neighbours(storage):
    torch.manual_seed(0)
    layer, x = PackedLinear([torch.randn(512, 700)], None, Layout(storage, LANES)), torch.randn(100, 700)
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
def test_integer_sums_neither_overflow_nor_hide_nan(lanes):
    layer = PackedLinear([torch.ones(3, 20_001)], None, Layout("int8", lanes))
    x = torch.tensor([1.0, -1e20, 1e-20, 0, 1, 1])[:, None].repeat(1, 20_001)
    x[4, -1], x[5, 7] = torch.nan, torch.inf
    out = layer(x)
    torch.testing.assert_close(out[:4], x[:4].sum(1, keepdim=True).expand(4, 3), rtol=1e-3, atol=0)
    assert not out[4:].isfinite().any()


def test_compiled_code_is_kept_and_a_damaged_or_shared_file_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [cached("a", lambda: b"first"), cached("a", lambda: b"second")] == [b"first", b"first"]
    (file,) = (tmp_path / "vla-runtime/kernels").iterdir()
    assert cached("b", lambda: b"other") == b"other"
    file.write_bytes(file.read_bytes()[:-1])
    assert [cached("a", lambda: b"third"), cached("a", lambda: b"fourth")] == [b"third", b"third"]
    next(other for other in file.parent.iterdir() if other != file).replace(file)
    assert cached("a", lambda: b"its own") == b"its own"
    file.chmod(0o666)
    assert cached("a", lambda: b"fifth") == b"fifth"
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # nothing can be written below a file
    assert cached("a", lambda: b"sixth") == b"sixth"


def test_storage_is_narrowed_only_without_loss():
    weight = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    assert lossless_storage([weight]) == "float32"
    assert lossless_storage([weight.bfloat16().float()]) == "bfloat16"
    assert lossless_storage([weight.half().float()]) == "float16"
    assert lossless_storage([torch.cat([torch.zeros(1, 8), weight])]) == "float32"
    assert lossless_storage([weight.bfloat16().float(), weight]) == "float32"


@pytest.mark.parametrize("x", [torch.zeros(2, 7), torch.zeros(2, 8, dtype=torch.float16), torch.zeros(2, 8, 1)])
def test_input_that_would_be_read_out_of_bounds_is_refused(x):
    with pytest.raises(TypeError):
        PackedLinear([torch.zeros(4, 8)], None, Layout("float32", LANES))(x)


def operations_module(sizes):
    module = ir.Module()
    write_operations(module, sizes, False)
    return module


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
def test_swiglu_equals_torch_out_to_the_extremes(lanes):
    sizes = Architecture(vocabulary=16, hidden=16, intermediate=4096, heads=1, kv_heads=1, head_dim=16, eps=1e-6)
    library = Library(operations_module, (sizes,), lanes)
    gate = torch.cat([torch.linspace(-30, 30, 4090), torch.tensor([-300, -100, 100, 1e30, 0, torch.nan])])
    gate_up, out = torch.cat([gate, torch.full((4096,), 2.0)]), torch.empty(4096)
    library.function("gate", 3)(gate_up.data_ptr(), 1, out.data_ptr())
    expected = 2 * torch.nn.functional.silu(gate.double()).float()
    torch.testing.assert_close(out, expected, rtol=4e-7, atol=1e-18, equal_nan=True)


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
@pytest.mark.parametrize("head_dim", [8, 16, 40, 128])
def test_the_compiled_pass_takes_many_rows(monkeypatch, lanes, head_dim):
    monkeypatch.setattr(choose, "cpu_lanes", lambda *_: lanes)
    model, tokens = tiny(head_dim=head_dim, max_position_embeddings=400), [(7 * i * i + i) % 61 for i in range(300)]
    expected = model(torch.tensor([tokens])).logits[0, 229:].detach()
    ours = model_of(model)
    table = BlockTable()
    assert ours.path == "cpu back end, compiled layers"
    logits = [ours.logits([Segment(table, tokens[:230], 1)]), ours.logits([Segment(table, tokens[230:], 70)])]
    torch.testing.assert_close(torch.cat(logits), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 16), (8, 2, 128), (5, 1, 64)])
def test_query_heads_that_share_keys_attend_in_groups_that_fit_the_registers(heads, kv_heads, head_dim):
    """Three go together, then two of four, and then each of five alone. The last two tokens are siblings."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    model = tiny(hidden_size=32 * heads, num_hidden_layers=1, **sizes)
    tokens = list(range(20))
    with torch.inference_mode():
        expected = model(torch.tensor([[*tokens, 30], [*tokens, 40]])).logits[:, -1]
    ours = model_of(model)
    assert ours.path == "cpu back end, compiled layers"
    logits = ours.logits([Segment(BlockTable(), [*tokens, 30, 40], 2, [-1, -1])])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def test_a_kernel_that_disagrees_with_torch_is_caught_at_load(monkeypatch, caplog):
    honest = packed.transpose
    monkeypatch.setattr(packed, "transpose", lambda words, *rest: honest(words.flip(0), *rest))
    model = model_of(tiny())
    assert "the cpu back end's product differs from torch's" in caplog.text
    assert model.backend == "torch"
    assert finish(TokenRunner(model), Sequence(prompt=[5, 9], max_tokens=20)).output == greedy(tiny(), [5, 9], 20)


def test_the_default_dtype_does_not_reach_the_kernel():
    weight, x = torch.eye(32), torch.arange(32.0)[None]
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(PackedLinear([weight], None, Layout("float32", LANES))(x), x)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
@settings(max_examples=12)
@given(
    rows=st.integers(9, 40),
    columns=st.integers(9, 70),
    window=st.sampled_from([1, 3, 4]),
    stride=st.integers(1, 2),
    padding=st.integers(0, 2),
    vectors=st.integers(1, convolution.MOST_VECTORS),
)
def test_convolutions_equal_torch(lanes, rows, columns, window, stride, padding, vectors):
    torch.manual_seed(rows)
    first = torch.nn.Conv2d(3, vectors * lanes, window, stride, padding)
    second = torch.nn.Conv2d(vectors * lanes, lanes, 3, padding=1)
    layers = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU())
    assert convolution.fits(layers, lanes)
    ours = convolution.PackedConvolutions(layers, lanes)
    broken, whole = torch.randn(2, 1, 3, rows, columns)
    broken[0, 0, 0, 0] = torch.nan
    with torch.inference_mode():
        for image in (broken, whole):  # A NaN must reach the result, and must not stay in the buffers.
            torch.testing.assert_close(ours(image), layers(image), atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "layers",
    [
        [],
        [torch.nn.Linear(16, 16), torch.nn.ReLU()],
        [torch.nn.Conv2d(3, 16, 3)],
        [torch.nn.Conv2d(3, 16, 3), torch.nn.GELU()],
        [torch.nn.Conv2d(3, 12, 3), torch.nn.ReLU()],
        [torch.nn.Conv2d(3, 16, (3, 5)), torch.nn.ReLU()],
        [torch.nn.Conv2d(3, 16, 3, dilation=2), torch.nn.ReLU()],
        [torch.nn.Conv2d(3, 16, 3, bias=False), torch.nn.ReLU()],
        [torch.nn.Conv2d(3, 16, 3, padding="same"), torch.nn.ReLU()],
    ],
)
def test_other_layers_are_left_to_torch(layers):
    assert not convolution.fits(torch.nn.Sequential(*layers), 8)


def test_the_kernels_get_the_memory_of_the_host_whatever_the_default_device_is():
    """A tensor on the meta device has the address 0, so a kernel that was given one would end the process."""
    model = model_of(tiny())
    tokens = list(range(50))
    convolutions = convolution.PackedConvolutions(
        torch.nn.Sequential(torch.nn.Conv2d(3, LANES, 3), torch.nn.ReLU()), LANES
    )
    image = torch.ones(1, 3, 8, 8)
    expected = model_of(tiny()).logits([Segment(BlockTable(), tokens, 50)])
    model.network.weights.rope.table(64)
    with torch.device("meta"), torch.inference_mode():
        assert torch.equal(model.logits([Segment(BlockTable(), tokens, 50)]), expected)
        assert convolutions(image).is_cpu


def test_weights_that_are_on_no_device_are_not_read_by_address():
    with pytest.raises(NotImplementedError, match="meta"):
        PackedLinear([torch.empty(64, 64, device="meta")], None, Layout("float32", LANES))
