"""All of the CUDA path that a CPU can show: fixed shapes, replay, devices, and the waits for the host."""

import logging
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import Scripted, finish, greedy, tiny
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vla_runtime.decode import attention, sampling
from vla_runtime.decode.batch import Batch, Feed
from vla_runtime.decode.blocks import BlockTable
from vla_runtime.decode.cache import KVCache
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.fused import FusedForward
from vla_runtime.decode.linears import LinearMaker
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Sequence
from vla_runtime.decode.static import StaticBatch, bucket_for

COSTS = {1: 0.001, 32: 0.002}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 9},
    "gemma2": {"head_dim": 16, "sliding_window": 9},
}
HOST_READS = ("tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays operators on the tensors that they had, and runs no Python of ours."""

    replays = 0

    def __init__(self, work):
        super().__init__()
        self.steps = []
        work()
        with self:
            work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            raise RuntimeError(f"{operator} reads a value back")
        self.steps.append((operator, args, kwargs or {}, result))
        return result

    def __call__(self):
        Tape.replays += 1
        fresh = {}
        for operator, args, kwargs, result in self.steps:
            args, kwargs = tree_map_only(torch.Tensor, lambda old: fresh.get(id(old), old), (args, kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True))


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts.update({getattr(function, "__name__", "")} & set(HOST_READS))
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module", params=FAMILIES)
def runners(request):
    changes = FAMILIES[request.param] | {"max_position_embeddings": 400}
    return [Runner(tiny(request.param, **changes), portable=True, capture=capture) for capture in (None, Tape)]


@st.composite
def passes(draw):
    """For each sequence: how many tokens come before the draft, and the draft's parents."""
    trees = st.lists(st.integers(0, 9), max_size=6).map(lambda picks: [p % (n + 1) for n, p in enumerate(picks)])
    feeds = st.tuples(st.sampled_from([1, 1, 2, 70]), trees)
    return draw(st.lists(st.dictionaries(st.integers(0, 2), feeds, min_size=1), min_size=2, max_size=4))


@settings(max_examples=8)
@given(plan=passes(), seed=st.integers(0, 99))
def test_a_replayed_pass_of_fixed_shape_equals_the_ragged_one(runners, plan, seed):
    results = []
    for runner in runners:
        tables, random, logits = [BlockTable() for _ in range(3)], torch.Generator().manual_seed(seed), []
        for feeds in plan:
            starts = [table.length for table in tables]
            for _ in range(3):  # recorded, compared, and then replayed alone
                batch = []
                for number, (count, parents) in feeds.items():
                    tables[number].length = starts[number]
                    tokens = torch.randint(61, (count + len(parents),), generator=random).tolist()
                    batch.append(Feed(tables[number], tokens, 1 + len(parents), parents=parents))
                logits += runner.forward(batch)
            for number, (count, _) in feeds.items():
                tables[number].length = starts[number] + count
        for table in tables:
            runner.cache.pool.release(table)
        results.append(torch.cat(logits))
    assert "in graphs" in runners[1].path
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


def test_decoding_through_graphs_is_exact_while_the_cache_grows():
    prompts, stock = [[5, 9, 2], list(range(20)), [7]], tiny()
    answers = [greedy(stock, prompt, 60) for prompt in prompts]
    decoder, Tape.replays = Decoder(Runner(tiny(), portable=True, capture=Tape), costs=CostCurve(COSTS)), 0
    sequences = [
        Sequence(prompt=prompt, max_tokens=60, drafter=Scripted(answer, range(0, 60, 3)), depth=3)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    finish(decoder, *sequences)
    assert ([sequence.output for sequence in sequences], Tape.replays > 12) == (answers, True)


def stale(work):
    work()
    return lambda: None


def failing(work):
    raise RuntimeError("operation not permitted\nwhen stream is capturing")


@pytest.mark.parametrize(("capture", "why"), [(stale, "differs from eager"), (failing, "could not be captured")])
def test_a_bad_graph_is_dropped_at_load(capture, why, caplog):
    with caplog.at_level(logging.WARNING):
        runner = Runner(tiny(), portable=True, capture=capture)
    assert (why in caplog.text, runner.path) == (True, "fused, portable")
    assert finish(Decoder(runner), Sequence(prompt=[3, 4], max_tokens=9)).output == greedy(tiny(), [3, 4], 9)


def test_a_step_waits_for_the_device_once():
    decoder = Decoder(Runner(tiny(), portable=True, capture=Tape), costs=CostCurve(COSTS))
    warm = Sampling(temperature=0.8, top_k=9, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.1)
    for token in range(3):
        grammar = (lambda output: range(5, 50) if len(output) % 2 else {1, 2, 7}) if token else None
        decoder.add(
            Sequence(prompt=[token], max_tokens=40, sampling=warm, grammar=grammar, drafter=Scripted([7] * 40), depth=3)
        )
    decoder.step(), decoder.step()
    with HostReads() as reads:
        decoder.step()
    assert reads.counts == {"tolist": 1}


def static_step(model, device, dtype):
    forward, cache = FusedForward(model, LinearMaker(device, dtype, None)), KVCache()
    batch = Batch([Feed(BlockTable(), [1, 2, 3], 3), Feed(BlockTable(), [4], 1)], cache, device, dtype, lambda: None)
    embeddings = model.model.embed_tokens(batch.indices([1, 2, 3, 4]))
    static = StaticBatch(bucket_for(batch), cache, embeddings)
    return forward, batch, embeddings, static, static.load(embeddings, batch)


@torch.no_grad()
def test_the_step_traces_as_one_graph():
    forward, batch, embeddings, static, wanted = static_step(tiny(), torch.device("cpu"), torch.float32)
    expected = forward(embeddings, batch)
    traced = torch.compile(lambda: forward(static.embeddings, static), backend="eager", fullgraph=True)
    torch.testing.assert_close(traced()[wanted], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_no_tensor_is_made_on_the_wrong_device():
    """Fake tensors have a device and a shape, and refuse to meet those of another device."""
    model, cuda = tiny().bfloat16(), torch.device("cuda:0")
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                store.update(
                    {n: torch.empty(t.shape, dtype=t.dtype, device=cuda) for n, t in store.items() if t is not None}
                )
        forward, batch, embeddings, static, wanted = static_step(model, cuda, torch.bfloat16)
        settings = Sampling(temperature=1.0, top_k=5, top_p=0.9, presence_penalty=1.0, repetition_penalty=1.2)
        for logits in (forward(embeddings, batch), forward(static.embeddings, static).index_select(0, wanted)):
            scores = sampling.penalise(logits, settings, [3], [[], [4], [4, 5], [9]])
            chosen = sampling.choose(scores, settings, [1, 2, 3, 2], [range(9), {1, 5}, range(61), [2]])
            assert (logits.dtype, chosen.device, chosen.shape) == (torch.bfloat16, cuda, (4,))
        with pytest.raises(Exception, match="device"):
            embeddings + torch.ones(64)


def test_shared_heads_as_rows_attend_alike():
    q, (k, v), mask = torch.randn(2, 6, 3, 8), torch.randn(2, 2, 2, 5, 8), torch.randn(2, 1, 3, 5)
    folded = attention.grouped_as_rows(q, k, v, mask, 0.3).reshape(q.shape)
    torch.testing.assert_close(folded, attention.attention(q, k, v, mask, 0.3, None, None))
