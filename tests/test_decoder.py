"""Drafter, depth and batch change the time, and never the tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import Scripted, finish, greedy, tiny

from vla_runtime.decode import decoder as decoder_module
from vla_runtime.decode import draft_model
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.errors import DecodeError
from vla_runtime.decode.lookup import LookupDrafter, continuation
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Sequence

PROMPT = [5, 9, 2, 44, 17]
STOCK = tiny()
ANSWER = greedy(STOCK, PROMPT, 40)


@pytest.fixture(scope="module", params=[False, True], ids=["tuned", "portable"])
def decoder(request):
    return Decoder(Runner(tiny(), portable=request.param))


@pytest.fixture(scope="module")
def twin():
    """The target's own weights in int8: mostly right."""
    return ModelDrafter(Runner(tiny(), int8=True), 61)


def spaced(output):
    """Two fixed tokens after each pair of free ones; 21 tokens in all."""
    return () if len(output) == 21 else [range(10, 40), {1, 2, 50}, (7,), [8]][len(output) % 4]


requests = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 60), min_size=1, max_size=40),
        "max_tokens": st.integers(1, 70),
        "stop_tokens": st.sets(st.integers(0, 60), max_size=2),
        "grammar": st.sampled_from([None, spaced]),
        "sampling": st.builds(
            Sampling,
            temperature=st.sampled_from([0.0, 0.7, 1.5]),
            top_k=st.sampled_from([0, 5]),
            top_p=st.sampled_from([1.0, 0.8]),
            seed=st.integers(0, 99),
        ),
    }
)
drafters = st.sampled_from(["perfect", "partly", "useless", "lookup", "model"])


@given(st.lists(st.tuples(requests, drafters, st.integers(0, 8)), min_size=1, max_size=5), st.randoms())
def test_any_drafter_depth_and_arrival_gives_the_plain_tokens(decoder, twin, plans, random):
    alone = [finish(decoder, Sequence(**request)) for request, _, _ in plans]
    together = []
    for (request, kind, steps_before_next), plain in zip(plans, alone, strict=True):
        wrong_at = {"partly": range(1, 99, 3), "useless": range(99)}.get(kind, ())
        drafter = {"lookup": LookupDrafter(), "model": twin}.get(kind) or Scripted(plain.output, wrong_at)
        together.append(Sequence(**request, drafter=drafter, depth=random.randint(0, 12)))
        decoder.add(together[-1])
        for _ in range(steps_before_next):
            decoder.step()
            random.choice(together).depth = random.randint(0, 12)
    while decoder.running:
        decoder.step()
    for ours, plain in zip(together, alone, strict=True):
        assert (ours.output, ours.finish_reason) == (plain.output, plain.finish_reason)
        assert (ours.chosen_tokens, ours.grammar_tokens) == (plain.chosen_tokens, plain.grammar_tokens)
    assert decoder.runner.cache.used_blocks == twin.runner.cache.used_blocks == 0


@pytest.mark.parametrize(("depth", "wrong_at", "passes"), [(0, (), 40), (7, (), 5), (7, range(40), 40), (39, {9}, 2)])
def test_passes_follow_from_what_is_accepted(decoder, depth, wrong_at, passes):
    done = finish(decoder, Sequence(prompt=PROMPT, max_tokens=40, drafter=Scripted(ANSWER, wrong_at), depth=depth))
    assert (done.output, done.passes, done.finish_reason) == (ANSWER, passes, "length")


@pytest.mark.parametrize("options", [{}, {"sampling": Sampling(temperature=1.0, seed=3)}, {"grammar": spaced}])
def test_a_good_draft_model_is_mostly_accepted(decoder, twin, options):
    done = finish(decoder, Sequence(prompt=PROMPT, max_tokens=60, drafter=twin, depth=5, **options))
    assert len(done.output) / done.passes > 3.5


def test_a_draft_model_catches_up_after_a_spell_at_depth_0(decoder):
    sequence = Sequence(prompt=PROMPT, max_tokens=40, drafter=ModelDrafter(Runner(tiny()), 61))
    decoder.add(sequence)
    for depth in (4, 0, 0, 0, 4):
        sequence.depth = depth
        decoder.step()
    assert sequence.output == ANSWER[:13]
    decoder.cancel(sequence)


@pytest.mark.parametrize("changes", [{"vocab_size": 50}, {"vocab_size": 80}, {"max_position_embeddings": 12}])
def test_a_drafter_of_another_size_changes_nothing(decoder, changes):
    drafter = ModelDrafter(Runner(tiny(seed=1, **changes)), 61)
    assert finish(decoder, Sequence(prompt=PROMPT, max_tokens=40, drafter=drafter, depth=4)).output == ANSWER


def test_an_end_inside_an_accepted_block(decoder):
    stop = ANSWER[6]
    length = ANSWER.index(stop) + 1
    for max_tokens in (40, length):  # the second: both ends at once
        request = Sequence(prompt=PROMPT, max_tokens=max_tokens, stop_tokens={stop}, drafter=Scripted(ANSWER), depth=20)
        assert (finish(decoder, request).output, request.finish_reason) == (ANSWER[:length], "stop")


def test_a_drafted_end_or_an_impossible_token_is_just_a_miss(decoder):
    unused = next(token for token in range(61) if token not in ANSWER)
    for token in (unused, 61, -5):
        request = Sequence(prompt=PROMPT, max_tokens=40, stop_tokens={unused}, drafter=Scripted([token] * 40), depth=4)
        assert finish(decoder, request).output == ANSWER


def test_drafting_stops_at_the_context_limit(decoder):
    prompt = list(range(45)) * 2
    done = finish(decoder, Sequence(prompt=prompt, max_tokens=50, drafter=Scripted([3] * 50), depth=20))
    assert (done.output, done.finish_reason) == (greedy(STOCK, prompt, 6), "length")


def test_tokens_that_the_grammar_fixes_cost_no_pass(decoder):
    done = finish(decoder, Sequence(prompt=PROMPT, max_tokens=50, grammar=spaced))
    allowed = lambda _, ids: list(spaced(ids[len(PROMPT) :]))  # noqa: E731
    assert done.output == greedy(STOCK, PROMPT, 21, prefix_allowed_tokens_fn=allowed)
    assert (done.passes, done.chosen_tokens, done.grammar_tokens, done.finish_reason) == (11, 11, 10, "stop")


@pytest.mark.parametrize("embedded", [False, True])
def test_a_forced_prefix_after_a_prompt_fed_in_pieces(decoder, twin, monkeypatch, embedded):
    monkeypatch.setattr(decoder_module, "PREFILL_ROWS", 2)
    monkeypatch.setattr(draft_model, "PREFILL_ROWS", 2)
    prompt = STOCK.model.embed_tokens(torch.tensor(PROMPT)).detach() if embedded else PROMPT
    done = finish(decoder, Sequence(prompt=prompt, output=[4, 4, 33], max_tokens=20, drafter=twin, depth=3))
    assert done.output == [4, 4, 33, *greedy(STOCK, [*PROMPT, 4, 4, 33], 17)]
    assert done.chosen_tokens == 17


@pytest.mark.parametrize("portable", [False, True])
def test_scattered_blocks_are_read_in_order(portable):
    decoder = Decoder(Runner(tiny(), portable=portable))
    fillers = [Sequence(prompt=[1], max_tokens=15) for _ in range(6)]
    for filler in fillers:
        decoder.add(filler)
    for filler in fillers[::2]:
        decoder.cancel(filler)
    sequence = Sequence(prompt=PROMPT, max_tokens=40, drafter=Scripted(ANSWER, {14}), depth=9)
    decoder.add(sequence)
    assert sequence.table.blocks == [0, 2, 4]
    while decoder.running:
        decoder.step()
    assert sequence.output == ANSWER


def test_nan_fails_its_sequence_alone(decoder):
    broken, healthy = (
        Sequence(prompt=torch.full((3, 64), torch.nan), max_tokens=40),
        Sequence(prompt=PROMPT, max_tokens=40),
    )
    finish(decoder, broken, healthy)
    assert (broken.finish_reason, broken.output, healthy.output) == ("error", [], ANSWER)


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
def test_a_bad_sequence_is_refused(decoder, prompt, max_tokens, message):
    with pytest.raises(DecodeError, match=message):
        decoder.add(Sequence(prompt=prompt, max_tokens=max_tokens))
    assert not decoder.running


def test_lookup_prefers_the_longest_match_then_the_latest():
    assert continuation([1, 2, 3, 4, 9, 2, 5, 1, 2], 3, 1) == [3, 4, 9]
    assert continuation([2, 3, 2, 4, 5, 2], 9, 1) == [4, 5]
    assert continuation([7, 8] * 6, 5, 1) == [7, 8, 7, 8, 7]
    assert continuation([1, 2, 3], 5, 1) == continuation([], 5, 1) == continuation([1, 2, 1], 5, 2) == []
