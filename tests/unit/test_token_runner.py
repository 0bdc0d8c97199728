"""Drafter, depth and batch change the time, and never the tokens."""

from itertools import pairwise
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import Scripted, finish, fixed_costs, greedy, model_of, tiny

from vla_runtime.config import Batching
from vla_runtime.errors import DecodeError
from vla_runtime.models.model import Model
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners import tokens as tokens_module
from vla_runtime.runners.base import WorkItem
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.lookup import LookupDrafter, continuation
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence

PROMPT = [5, 9, 2, 44, 17]
STOCK = tiny()
ANSWER = greedy(STOCK, PROMPT, 40)


@pytest.fixture(scope="module", params=["auto", "torch"])
def runner(request):
    return TokenRunner(model_of(tiny(), request.param))


@pytest.fixture(scope="module")
def twinned(runner):
    """Its draft model has the target's own weights, rounded: mostly right."""
    return TokenRunner(emptied(runner.model), ModelDrafter(model_of(tiny(), rounding="int8"), 61))


@pytest.fixture(scope="module")
def fastest():
    return model_of(tiny())


def spaced(output):
    """Two fixed tokens after each pair of free ones; 21 tokens in all."""
    return () if len(output) == 21 else [range(10, 40), {1, 2, 50}, (7,), [8]][len(output) % 4]


STEMS = [[], list(range(35)), [*range(20), *range(40, 60)]]  # so that prompts share blocks
tails = st.lists(st.integers(0, 60), min_size=1, max_size=30)
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(list.__add__, st.sampled_from(STEMS), tails),
        "max_tokens": st.integers(1, 70),
        "stop_tokens": st.sets(st.integers(0, 60), max_size=2),
        "grammar": st.sampled_from([None, None, spaced]),
        "weight": st.sampled_from([1.0, 1.0, 5.0]),
        "sampling": st.builds(
            Sampling,
            temperature=st.sampled_from([0.0, 0.7, 1.5]),
            top_k=st.sampled_from([0, 5]),
            top_p=st.sampled_from([1.0, 0.8]),
            seed=st.integers(0, 99),
            presence_penalty=st.sampled_from([0.0, 1.5]),
            frequency_penalty=st.sampled_from([0.0, -0.3, 0.8]),
        ),
    }
)
arrivals = st.tuples(requests, st.sampled_from(["perfect", "partly", "useless", "lookup"]), st.integers(0, 8))


def emptied(model, blocks=2**20, costs=None):
    """The same weights, with a cache of their own."""
    return Model(model.network, blocks, costs=costs or model.costs)


@settings(max_examples=60)
@given(st.lists(arrivals, min_size=2, max_size=7), st.sampled_from([6, 9, 99]), st.booleans(), st.integers(0, 999))
def test_drafter_depth_arrivals_slices_and_memory_change_no_token(twinned, fastest, plans, blocks, with_model, seed):
    random = Random(seed)
    budget_s = random.choice([None, 0.0])  # With none to spend, an item ends after each layer of either model.
    costs = fixed_costs({1: 0.02, 32: 0.03})
    alone = [finish(TokenRunner(emptied(fastest, costs=costs)), Sequence(**request)) for request, _, _ in plans]
    small = emptied(twinned.speculator.model.model, blocks, fixed_costs({1: 0.001, 32: 0.002}))
    batching = Batching(max_batch=random.choice([2, 64]))
    runner = TokenRunner(
        emptied(twinned.model, blocks, costs), ModelDrafter(small, 61) if with_model else None, batching
    )
    together, depths = [], [None, None, None, *range(13)]
    for (request, kind, steps_before_next), plain in zip(plans, alone, strict=True):
        wrong_at = {"partly": range(1, 99, 3), "useless": range(99)}.get(kind, ())
        drafter = LookupDrafter() if kind == "lookup" else Scripted(plain.output, wrong_at)
        together.append(Sequence(**request, drafter=drafter, depth=random.choice(depths)))
        runner.add(together[-1])
        for _ in range(steps_before_next):
            runner.launch(WorkItem(runner, 0.0, budget_s=budget_s))
            runner.finish()
            random.choice(together).depth = random.choice(depths)
            if random.random() < 0.05:
                runner.cancel(random.choice(together))
    while runner.sequences:
        runner.step()
    for ours, plain in zip(together, alone, strict=True):
        if ours.finish_reason == "cancelled":
            assert ours.output == plain.output[: len(ours.output)]
        else:
            assert (ours.output, ours.finish_reason) == (plain.output, plain.finish_reason)
            assert (ours.chosen_tokens, ours.grammar_tokens) == (plain.chosen_tokens, plain.grammar_tokens)
    assert runner.model.pool.used_blocks == small.pool.used_blocks == 0
    assert runner.model.pool.capacity_blocks <= blocks


def test_beyond_the_budget_a_seeded_sequence_is_recomputed_to_the_same_tokens(runner):
    def asks():
        return [Sequence(prompt=[n], max_tokens=60, sampling=Sampling(temperature=1.0, seed=n)) for n in range(4)]

    tight, roomy, squeezed = TokenRunner(emptied(runner.model, 7)), asks(), asks()
    finish(runner, *roomy)
    finish(tight, *squeezed)
    assert tight.stats.preemptions > 0
    assert [sequence.output for sequence in squeezed] == [sequence.output for sequence in roomy]


def test_a_shared_prefix_is_computed_once(runner):
    runner, system = TokenRunner(emptied(runner.model)), list(range(50))
    first, second = (Sequence(prompt=[*system, token], max_tokens=20) for token in (1, 2))
    finish(runner, first, second)
    next_turn = finish(runner, Sequence(prompt=[*first.tokens, 3], max_tokens=5))
    assert (first.reused_tokens, second.reused_tokens, next_turn.reused_tokens) == (0, 48, 64)
    for sequence in first, second, next_turn:
        assert sequence.output == greedy(STOCK, sequence.prompt, sequence.max_tokens)


def test_a_long_prompt_does_not_stall_the_others():
    runner = TokenRunner(model_of(tiny(max_position_embeddings=600), costs=fixed_costs({1: 0.02, 32: 0.05})))
    talking, long = Sequence(prompt=PROMPT, max_tokens=99), Sequence(prompt=[7, 8, 9] * 170, max_tokens=1)
    runner.add(talking)
    runner.add(long)
    for steps in range(1, 99):
        runner.step()
        assert len(talking.output) == steps
        if long.finish_reason:
            break
    assert 10 < steps < 20  # 42 rows take three times as long as one


def test_penalties_and_logprobs_are_those_of_their_definitions_at_any_depth(runner):
    expected, logprobs = [], []
    for _ in range(30):
        logits = STOCK(torch.tensor([PROMPT + expected])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(expected, dtype=torch.long), minlength=61)
        expected.append(int((logits - 0.5 * counts - 1.0 * (counts > 0)).argmax()))
        logprobs.append(float(logits.log_softmax(0)[expected[-1]]))
    assert expected != ANSWER[:30]
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=1.0)
    for depth in (0, 29):
        asked = {"sampling": sampling, "top_logprobs": 2, "drafter": Scripted(expected), "depth": depth}
        done = finish(runner, Sequence(prompt=PROMPT, max_tokens=30, **asked))
        assert (done.output, done.passes) == (expected, 30 - depth)
        assert [scored.chosen for scored in done.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(("depth", "wrong_at", "passes"), [(0, (), 40), (7, (), 5), (7, range(40), 40), (39, {9}, 2)])
def test_passes_follow_from_what_is_accepted(runner, depth, wrong_at, passes):
    done = finish(runner, Sequence(prompt=PROMPT, max_tokens=40, drafter=Scripted(ANSWER, wrong_at), depth=depth))
    assert (done.output, done.passes, done.finish_reason) == (ANSWER, passes, "length")


@pytest.mark.parametrize("options", [{}, {"sampling": Sampling(temperature=1.0, seed=3)}, {"grammar": spaced}])
def test_a_good_draft_model_is_mostly_accepted(twinned, options):
    done = finish(twinned, Sequence(prompt=PROMPT, max_tokens=60, depth=5, **options))
    assert len(done.output) / done.passes > 3.5


def test_six_bits_still_make_a_good_draft_model(runner):
    rounded = TokenRunner(emptied(runner.model), ModelDrafter(model_of(tiny(), rounding="int6"), 61))
    done = finish(rounded, Sequence(prompt=PROMPT, max_tokens=60, depth=5))
    assert (done.output[:40], len(done.output) / done.passes > 2.5) == (ANSWER, True)


def test_a_draft_model_catches_up_after_a_spell_at_depth_0(runner):
    runner = TokenRunner(runner.model, ModelDrafter(model_of(tiny()), 61))
    runner.add(sequence := Sequence(prompt=PROMPT, max_tokens=40))
    for depth in (4, 0, 0, 0, 4):
        sequence.depth = depth
        runner.step()
    assert sequence.output == ANSWER[:13]
    runner.cancel(sequence)


@pytest.mark.parametrize("depth", [4, None])
@pytest.mark.parametrize("changes", [{"vocab_size": 50}, {"vocab_size": 80}, {"max_position_embeddings": 12}])
def test_a_drafter_of_another_size_changes_nothing(runner, changes, depth, caplog):
    target = emptied(runner.model, costs=fixed_costs({1: 1.0, 32: 1.1}))
    runner = TokenRunner(target, ModelDrafter(model_of(tiny(seed=1, **changes)), 61))
    assert finish(runner, Sequence(prompt=PROMPT, max_tokens=40, depth=depth)).output == ANSWER
    assert runner.stats.drafted["model"].total() > 0
    assert not caplog.text


def test_an_end_inside_an_accepted_block(runner):
    stop = ANSWER[6]
    length = ANSWER.index(stop) + 1
    for max_tokens in (40, length):  # the second: both ends at once
        request = Sequence(prompt=PROMPT, max_tokens=max_tokens, stop_tokens={stop}, drafter=Scripted(ANSWER), depth=20)
        assert (finish(runner, request).output, request.finish_reason) == (ANSWER[:length], "stop")


def test_a_drafted_end_or_an_impossible_token_is_just_a_miss(runner):
    unused = next(token for token in range(61) if token not in ANSWER)
    for token in (unused, 61, -5):
        request = Sequence(prompt=PROMPT, max_tokens=40, stop_tokens={unused}, drafter=Scripted([token] * 40), depth=4)
        assert finish(runner, request).output == ANSWER


def test_drafting_stops_at_the_context_limit(runner):
    prompt = list(range(45)) * 2
    done = finish(runner, Sequence(prompt=prompt, max_tokens=50, drafter=Scripted([3] * 50), depth=20))
    assert (done.output, done.finish_reason) == (greedy(STOCK, prompt, 6), "length")


def test_tokens_that_the_grammar_fixes_cost_no_pass(runner):
    done = finish(runner, Sequence(prompt=PROMPT, max_tokens=50, grammar=spaced))
    allowed = lambda _, ids: list(spaced(ids[len(PROMPT) :]))  # noqa: E731
    assert done.output == greedy(STOCK, PROMPT, 21, prefix_allowed_tokens_fn=allowed)
    assert (done.passes, done.chosen_tokens, done.grammar_tokens, done.finish_reason) == (11, 11, 10, "stop")


@pytest.mark.parametrize("embedded", [False, True])
def test_a_forced_prefix_after_a_prompt_prefilled_in_chunks(twinned, monkeypatch, embedded):
    monkeypatch.setattr(tokens_module, "MAX_PREFILL_ROWS", 2)
    prompt = STOCK.model.embed_tokens(torch.tensor(PROMPT * 3)).detach() if embedded else PROMPT * 3
    done = finish(twinned, Sequence(prompt=prompt, output=[4, 4, 33], max_tokens=20, depth=3))
    assert done.output == [4, 4, 33, *greedy(STOCK, [*PROMPT * 3, 4, 4, 33], 17)]
    assert done.chosen_tokens == 17


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_scattered_blocks_are_read_in_order(backend):
    runner = TokenRunner(model_of(tiny(), backend))
    sequence = Sequence(prompt=PROMPT, max_tokens=40, drafter=Scripted(ANSWER, {14}), depth=9)
    runner.add(sequence)
    while sequence.finish_reason is None:
        blocks = list(sequence.table.blocks)
        runner.add(Sequence(prompt=[1], max_tokens=15))  # takes the next block
        runner.step()
    assert all(later > earlier + 1 for earlier, later in pairwise(blocks))
    assert sequence.output == ANSWER


def test_nan_fails_its_sequence_alone(runner):
    broken, healthy = (
        Sequence(prompt=torch.full((3, 64), torch.nan), max_tokens=40),
        Sequence(prompt=PROMPT, max_tokens=40),
    )
    finish(runner, broken, healthy)
    assert (broken.finish_reason, broken.output, healthy.output) == ("error", [], ANSWER)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_nan_in_a_prefill_chunk_spoils_no_later_prompt_that_begins_alike(monkeypatch, backend):
    monkeypatch.setattr(tokens_module, "MAX_PREFILL_ROWS", 24)
    runner, start = TokenRunner(model_of(tiny(), backend)), list(range(17))
    runner.model.network.weights.embedding[59] = torch.nan
    assert finish(runner, Sequence(prompt=[*start, 59, *start, *start], max_tokens=5)).finish_reason == "error"
    assert finish(runner, Sequence(prompt=start, max_tokens=5)).output == greedy(STOCK, start, 5)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ([], 5, "empty"),
        ([1] * 96, 5, "96 tokens"),
        ([61], 5, "outside"),
        ([1], 0, "at least 1"),
        (torch.tensor([1, 2]), 5, "list of token ids"),
        (torch.zeros(1, 3, 64), 5, "list of token ids"),
        ([[1]], 5, "list of token ids"),
    ],
)
def test_a_bad_sequence_is_refused(runner, prompt, max_tokens, message):
    with pytest.raises(DecodeError, match=message):
        runner.add(Sequence(prompt=prompt, max_tokens=max_tokens))
    assert not runner.sequences


def test_a_grammar_or_a_drafter_that_raises_harms_no_other_sequence(runner):
    broken = Sequence(prompt=PROMPT, max_tokens=40, grammar=lambda output: range(61 // (len(output) < 3)))
    undrafted = Sequence(prompt=PROMPT, max_tokens=40, drafter=object(), depth=3)
    finish(runner, broken, undrafted)
    assert (broken.finish_reason, undrafted.output) == ("error", ANSWER)
    assert "ZeroDivisionError" in broken.error


def test_a_drafter_that_raises_when_it_is_told_of_a_miss_fails_nothing(runner, caplog):
    drafter = Scripted(ANSWER, {1})
    drafter.observe = lambda sequence, predicted: 1 / 0
    assert finish(runner, Sequence(prompt=PROMPT, max_tokens=40, drafter=drafter, depth=5)).output == ANSWER
    assert caplog.text.count("ZeroDivisionError") == 1


def test_lookup_prefers_the_longest_match_then_the_latest():
    assert continuation([1, 2, 3, 4, 9, 2, 5, 1, 2], 3).tokens == [3, 4, 9]
    assert continuation([2, 3, 2, 4, 5, 2], 9).tokens == [4, 5]
    assert continuation([7, 8] * 6, 5).tokens == [7, 8, 7, 8, 7]
    assert continuation([1, 2, 3], 5).tokens == continuation([], 5).tokens == []
