"""A head's compiled draft works on raw addresses, so it is tried at the edges of all that it indexes."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from tiny_heads import runner_with, student_for
from tiny_models import finish, fixed_costs, model_of, tiny

from vla_runtime.backends import choose
from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BLOCK_TOKENS, BlockTable
from vla_runtime.backends.cache import KVCache
from vla_runtime.models.heads.loading import build_head
from vla_runtime.models.heads.passes import EagerPasses, Entries, context_rows, make_passes
from vla_runtime.speculation.sequence import Sequence

LANES = choose.cpu_lanes(torch.device("cpu"), torch.float32)
if LANES is None:
    pytest.skip("It needs AVX2.", allow_module_level=True)

from vla_runtime.models.heads import compiled  # noqa: E402

COSTS = {1: 0.01, 64: 0.011}
BLOCKS_EACH = 5
LEVELS = 8


@cache
def small_parts(backend="cpu"):
    network = model_of(tiny(num_hidden_layers=3, head_dim=16), backend, costs=fixed_costs(COSTS)).network
    return network, build_head(student_for(network).checkpoint(), network)


def caches_for(head, sequences):
    slots = sequences * BLOCKS_EACH * BLOCK_TOKENS
    cpu = torch.device("cpu")
    target_cache = KVCache({}, cpu, torch.float32, slots, head.taps)
    target_cache.states().normal_(generator=torch.Generator().manual_seed(0))
    return KVCache(head.cache_shapes, cpu, torch.float32, slots), target_cache


def drafted(passes, lengths):
    """Each sequence's blocks lie in falling order, and its states anywhere."""
    entries = []
    for number, length in enumerate(lengths):
        blocks = list(reversed(range(number * BLOCKS_EACH, (number + 1) * BLOCKS_EACH)))
        tokens = [(60 + 7 * place * (number + 1)) % 61 for place in range(length)]
        entries.append(Entries(BlockTable(blocks), tokens, [(3 * place + number) % 80 for place in range(length)]))
    return torch.tensor(completed(passes.draft(entries, LEVELS, 0.0)))


def assert_same_drafts(ours, theirs):
    assert torch.equal(ours[..., :2], theirs[..., :2])
    torch.testing.assert_close(ours[..., 2], theirs[..., 2], atol=5e-3, rtol=0)


@pytest.mark.parametrize("lanes", sorted({8, LANES}))
def test_a_full_batch_on_several_threads_stays_in_its_scratch_and_drafts_what_torch_calls_do(monkeypatch, lanes):
    """The head is rounded as in service, and is wide enough for three threads and for AMX. The rows fill its room."""
    monkeypatch.setattr(choose, "cpu_lanes", lambda *_: lanes)
    network = model_of(tiny(hidden_size=320, num_hidden_layers=3, head_dim=16), costs=fixed_costs(COSTS)).network
    head = build_head(student_for(network, range(0, 61, 3)).checkpoint(), network)
    lengths = [1, 16, context_rows(4) - 34, 17]
    passes = make_passes(head, *caches_for(head, 4), 0, 4)
    margins = []
    for name, scratch in passes._scratch.items():
        if name != "candidates":
            fenced = torch.full((len(scratch) + 2048,), torch.nan)
            passes._table[name] = fenced[1024:].data_ptr()
            margins += [fenced[:1024], fenced[-1024:]]
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = drafted(passes, lengths)
        torch.set_num_threads(3)
        assert torch.equal(drafted(passes, lengths), alone)
    finally:
        torch.set_num_threads(threads)
    assert torch.cat(margins).isnan().all()
    assert_same_drafts(alone, drafted(EagerPasses(head, *caches_for(head, 4), head.backend), lengths))


@pytest.mark.parametrize("lengths", [[1, 1, 1], [context_rows(2) + 1]])
def test_a_draft_that_the_scratch_cannot_hold_is_left_to_torch_calls(lengths):
    _, head = small_parts()
    passes = make_passes(head, *caches_for(head, 3), 0, 2)
    passes._draft = lambda *_: pytest.fail("The kernel would have written past its scratch.")
    eager = EagerPasses(head, *caches_for(head, 3), head.backend)
    assert_same_drafts(drafted(passes, lengths), drafted(eager, lengths))


def test_states_that_hold_nan_give_no_candidate_and_spare_the_other_sequences():
    _, head = small_parts()
    own_cache, target_cache = caches_for(head, 2)
    passes = make_passes(head, own_cache, target_cache, 0, 2)
    healthy = drafted(passes, [2, 2])
    target_cache.states()[0] = torch.nan
    spoilt, spared = drafted(passes, [2, 2])
    assert (spoilt[..., 2] == -torch.inf).all()
    assert torch.equal(spared, healthy[1])


def test_a_draft_that_does_not_compile_is_left_to_torch_calls(monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError("LLVM ERROR")

    network, head = small_parts()
    monkeypatch.setattr(compiled, "_library", failing)
    runner = runner_with(head, network, costs=fixed_costs(COSTS))
    finish(runner, Sequence(prompt=[1], max_tokens=4, depth=4))
    assert "LLVM ERROR" in caplog.text
    assert any(drafter == "head" for drafter, _, _ in runner.stats.drafts)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("token", [-1, 61, 2**40])
def test_a_grammar_that_fixes_a_token_outside_the_vocabulary_fails_only_its_own_sequence(backend, token, caplog):
    """The head sees a fixed token before the target has checked it."""
    network, head = small_parts(backend)
    runner = runner_with(head, network, costs=fixed_costs(COSTS))

    def grammar(output):
        return [token] if len(output) == 1 else range(61)

    faulty = Sequence(prompt=[1], max_tokens=6, depth=4, grammar=grammar)
    healthy = Sequence(prompt=[2], max_tokens=6, depth=4)
    finish(runner, faulty, healthy)
    assert f"Token {token} is outside" in faulty.error
    assert (len(healthy.output), caplog.text) == (6, "")


@pytest.mark.parametrize("rows", [24, 80])
def test_a_borrowed_readout_may_have_other_rows_than_the_embedding(rows):
    module = tiny(num_hidden_layers=3, head_dim=16)
    module.lm_head = torch.nn.Linear(64, rows, bias=False)
    network = model_of(module, costs=fixed_costs(COSTS)).network
    checkpoint = student_for(network, range(20)).checkpoint()
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in ("lm_head.weight", "d2t")}
    head = build_head(replace(checkpoint, tensors=tensors), network)
    ours = drafted(make_passes(head, *caches_for(head, 1), 0, 1), [5])
    assert_same_drafts(ours, drafted(EagerPasses(head, *caches_for(head, 1), head.backend), [5]))
    assert ours[..., 0].max() < min(rows, 61)
