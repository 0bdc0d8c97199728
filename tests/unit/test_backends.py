"""The back ends of the CPU agree. One that does not, or that runs out of memory, does no more harm than it must."""

from random import Random

import numpy as np
import pytest
import torch
from tiny_models import Scripted, finish, fixed_costs, greedy, model_of, save_text_model, tiny
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.reference.policy import load

from vla_runtime import DecodeError, TextGenerator
from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choose import cpu_lanes
from vla_runtime.backends.reference.backend import TorchBackend, TorchExecutor
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.models import budget
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model
from vla_runtime.models.transformer import Transformer
from vla_runtime.runners import tokens as tokens_module
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence

CPU = torch.device("cpu")
PROMPT = [5, 9, 2, 44, 17]
ANSWER = greedy(tiny(), PROMPT, 20)
needs_cpu_backend = pytest.mark.skipif(
    cpu_lanes(CPU, torch.float32) is None, reason="the cpu back end cannot run on this machine"
)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@needs_cpu_backend
@pytest.mark.parametrize(
    ("family", "changes", "method"),
    [
        ("llama", {}, "compiled layers"),
        ("llama", {"attention_bias": True}, "packed products"),
        ("llama", {"mlp_bias": True}, "packed products"),
        ("llama", {"intermediate_size": 100}, "packed products"),
        ("mistral", {"sliding_window": 6}, "compiled layers"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, "compiled layers"),
        ("qwen3", {"head_dim": 32}, "compiled layers"),
        ("gemma", {"head_dim": 32, "num_key_value_heads": 1, "tie_word_embeddings": True}, "compiled layers"),
    ],
)
def test_the_cpu_back_end_equals_torch(family, changes, method, caplog):
    stock = tiny(family, **changes)
    tokens = Random(0).choices(range(61), k=40)
    given = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    answer = greedy(stock, PROMPT, 30)
    logits = {}
    for backend in ("cpu", "torch"):
        model = model_of(tiny(family, **changes), backend)
        assert model.path == {"cpu": f"cpu back end, {method}", "torch": "torch back end, op by op"}[backend]
        first = BlockTable()
        second = BlockTable()
        passes = [
            [Segment(first, tokens[:20], 20), Segment(second, tokens[:4], 0, embeddings=given, two_way_rows=5)],
            [Segment(second, tokens[4:5], 1), Segment(first, tokens[20:26], 6, parents=[-1, 0, -1, 2, 0])],
        ]
        logits[backend] = torch.cat([model.logits(segments) for segments in passes])
        sequence = Sequence(prompt=PROMPT, max_tokens=30, drafter=Scripted(answer, {7, 8, 20}), depth=4)
        assert finish(TokenRunner(model), sequence).output == answer
    torch.testing.assert_close(logits["cpu"], logits["torch"], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(logits["torch"][:20], stock(torch.tensor([tokens[:20]])).logits[0], atol=2e-4, rtol=1e-4)
    assert not caplog.text


class Flawed(TorchBackend):
    """Its executor is torch's own, with one flaw around each pass."""

    name = "flawed"

    def __init__(self, flaw):
        super().__init__(CPU, torch.float32)
        self.flaw = flaw

    def executor(self, network, cache, context_tokens, max_batch):
        executor = TorchExecutor(network, cache, self.name)
        honest = executor.run

        def run(batch, choices, sliced):
            yield from ()
            return self.flaw(lambda: completed(honest(batch, choices, False)), batch, choices)

        executor.run = run
        return executor


def scaled_logits(factor):
    def flaw(run, batch, choices):
        sampled = run()
        logits = sampled.logits() * factor
        sampled.logits = lambda: logits
        return sampled

    return flaw


def trees_as_chains(run, batch, choices):
    batch.hidden = [0] * batch.rows
    return run()


def no_sampling(run, batch, choices):
    rules = choices.rules
    choices.rules = []
    sampled = run()
    choices.rules = rules
    return sampled


def no_compiler(run, batch, choices):
    raise OSError("ptxas was not found")


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        (scaled_logits(1.01), "differs from torch's by 1.00%"),
        (scaled_logits(torch.nan), "differs from torch's"),
        (trees_as_chains, "differs from torch's"),
        (no_sampling, "chooses other tokens"),
        (no_compiler, "failed (OSError: ptxas was not found"),
    ],
)
def test_a_flawed_back_end_is_reported_at_load_and_torch_serves_in_its_place(flaw, said, caplog):
    model = Model(from_module(tiny(), Flawed(flaw)))
    assert f"Using the torch back end, which is slower: the flawed back end {said}" in caplog.text
    assert model.backend == "torch"
    sequence = Sequence(prompt=PROMPT, max_tokens=20, drafter=Scripted(ANSWER, {5}), depth=3)
    assert finish(TokenRunner(model), sequence).output == ANSWER


def test_a_sound_back_end_is_kept(caplog):
    model = Model(from_module(tiny(), Flawed(lambda run, *_: run())))
    assert (model.backend, caplog.text) == ("flawed", "")


@needs_cpu_backend
@pytest.mark.parametrize("part", ["packed", "executor"])
def test_kernels_that_do_not_compile_are_reported_and_the_text_is_the_same(tmp_path, monkeypatch, caplog, part):
    def refuse(*_):
        raise RuntimeError("LLVM IR parsing error")

    folder = save_text_model(tmp_path)
    expected = TextGenerator(folder, backend="torch", kv_cache_mb=1).generate("a", max_tokens=12).token_ids
    monkeypatch.setattr(
        f"vla_runtime.backends.cpu.{part}.{'compiled_pass' if part == 'executor' else '_library'}", refuse
    )
    generator = TextGenerator(folder, backend="cpu", kv_cache_mb=1)
    assert (generator.backend, generator.generate("a", max_tokens=12).token_ids) == ("torch", expected)
    assert caplog.text.count("Using the torch back end") == caplog.text.count("LLVM IR parsing error") == 1


def test_a_model_that_our_transformer_gets_wrong_runs_in_its_own_layers(caplog):
    def changed():
        module = tiny()
        module.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        return module

    model = model_of(changed())
    assert "Running transformers' own layers" in caplog.text
    assert not isinstance(model.network, Transformer)
    output = finish(TokenRunner(model), Sequence(prompt=PROMPT, max_tokens=20)).output
    assert output == greedy(changed(), PROMPT, 20) != ANSWER


@pytest.mark.parametrize(
    ("owner", "method", "said"),
    [
        (TorchBackend, "linear", r"the 0\.000398 GB of weights of .*Choose a smaller --dtype"),
        (KVCache, "allocate", r"a KV cache of 0\.5 GB and its passes, beside 0\.000336 GB of .*Lower --kv-cache-mb"),
        (TorchBackend, "executor", r"a KV cache of 0\.5 GB .*Lower --kv-cache-mb"),
    ],
)
def test_running_out_of_memory_at_load_names_the_sizes_and_the_option(tmp_path, monkeypatch, owner, method, said):
    monkeypatch.setattr(budget, "free_bytes", lambda device: 2**28)
    monkeypatch.setattr(budget, "is_allocated_once", lambda network: True)
    monkeypatch.setattr(KVCache, "allocate", lambda cache: None)
    monkeypatch.setattr(owner, method, out_of_memory)
    with pytest.raises(DecodeError, match=rf"cpu had 0\.25 GB free, which is too little for {said}"):
        TextGenerator(save_text_model(tmp_path), backend="torch", kv_cache_mb=512)


def test_a_policy_that_runs_out_of_memory_at_load_names_its_own_option(monkeypatch):
    monkeypatch.setattr(TorchBackend, "executor", out_of_memory)
    with pytest.raises(DecodeError, match=r"a KV cache of .* GB .*Lower --max-batch"):
        PolicyRunner(load(), backend="torch")


def test_a_policy_on_a_host_with_little_free_memory_still_makes_whole_chunks(monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda device: 0)
    runner = PolicyRunner(load())
    seen = Conveyor().observe()
    request = ChunkRequest(request_id=0, episode=0, tick=0, observation=seen, prefix=np.empty((0, 5)))
    parts = runner.run(runner.open_session(seen.task), request)
    assert sum(len(part.actions) for part in parts) == runner.spec.chunk_steps


def short_of_memory(model, most_rows):
    """A larger pass runs out of memory, after it has written to the cache."""
    honest = model.executor.run

    def run(batch, choices, sliced):
        sampled = yield from honest(batch, choices, sliced)
        return sampled if batch.rows <= most_rows else out_of_memory()

    model.executor.run = run
    return model


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_running_out_of_memory_in_service_fails_one_request_and_the_others_go_on(backend):
    runner = TokenRunner(short_of_memory(model_of(tiny(), backend, costs=fixed_costs({1: 1, 512: 2})), 30))
    before = Sequence(prompt=PROMPT, max_tokens=20, drafter=Scripted(ANSWER, {5}), depth=3)
    large = Sequence(prompt=list(range(50)), max_tokens=20)
    after = Sequence(prompt=PROMPT, max_tokens=20)
    finish(runner, before, large, after)
    assert (large.finish_reason, large.output) == ("error", [])
    assert "out of memory" in large.error
    assert before.output == after.output == finish(runner, Sequence(prompt=PROMPT, max_tokens=20)).output == ANSWER
    assert runner.model.pool.used_blocks == 0


def test_a_batch_that_is_too_large_only_as_a_whole_fails_nobody():
    sequences = [Sequence(prompt=PROMPT, max_tokens=20) for _ in range(3)]
    finish(TokenRunner(short_of_memory(model_of(tiny()), len(PROMPT))), *sequences)
    assert [sequence.output for sequence in sequences] == [ANSWER] * 3


def test_a_draft_that_is_too_large_fails_nobody():
    sequence = Sequence(prompt=PROMPT, max_tokens=20, drafter=Scripted(ANSWER), depth=9)
    assert finish(TokenRunner(short_of_memory(model_of(tiny()), len(PROMPT))), sequence).output == ANSWER


def test_a_draft_model_that_runs_out_of_memory_fails_nobody(caplog):
    small = short_of_memory(model_of(tiny()), 0)
    runner = TokenRunner(model_of(tiny()), ModelDrafter(small, 61))
    assert finish(runner, Sequence(prompt=PROMPT, max_tokens=20, depth=3)).output == ANSWER
    assert "out of memory" in caplog.text
    assert small.pool.used_blocks == 0


def test_log_probabilities_that_run_out_of_memory_fail_only_their_own_request(tmp_path, monkeypatch):
    def at_most_two(logits, rows, tokens, top):
        calls.append(top)
        return honest(logits, rows, tokens, top) if top <= 2 or len(calls) < 3 else out_of_memory()

    calls = []
    honest = tokens_module.logprobs_of
    generator = TextGenerator(save_text_model(tmp_path), kv_cache_mb=1)
    options = {"max_tokens": 12, "speculation": 0, "logit_bias": {256: -100}}
    expected = generator.generate("a", logprobs=2, **options).text
    monkeypatch.setattr(tokens_module, "logprobs_of", at_most_two)
    modest = generator.stream("a", logprobs=2, **options)
    first = next(modest)
    calls.clear()
    with pytest.raises(DecodeError, match=r"Generation failed: .*out of memory"):
        generator.generate("b", logprobs=5, **options)
    assert 2 in calls
    assert first + "".join(modest) == expected
