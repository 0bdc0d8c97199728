"""Drafts that branch change the time, and never the tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import Scripted, finish, greedy, tiny

from vla_runtime.decode import trees
from vla_runtime.decode.acceptance import Acceptance, Guess
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Sequence

PROMPT = [5, 9, 2, 44, 17]
PATHS = {
    "compiled": ("llama", {}, False),
    "fused": ("mistral", {"sliding_window": 4}, True),
    "hooked": ("gemma2", {"head_dim": 16, "sliding_window": 4}, True),
}


@pytest.fixture(scope="module", params=PATHS)
def decoder(request):
    family, changes, portable = PATHS[request.param]
    return Decoder(Runner(tiny(family, **changes), portable=portable))


class Bushy:
    """A random tree, in which the answer lies along the branches that are marked right."""

    def __init__(self, answer, shape):
        self.answer, self.shape = answer, shape

    def propose(self, sequence, depth):
        guess, depths = Guess("bushy", parents=[]), {-1: 0}
        for node, (pick, right) in enumerate(self.shape):
            parent = pick % (node + 1) - 1
            depths[node] = depths[parent] + 1
            truth = self.answer[(len(sequence.output) + depths[parent]) % len(self.answer)]
            guess.tokens.append(truth if right else (truth + 1 + node) % 61)
            guess.grades.append(0)
            guess.parents.append(parent)
        return guess

    def observe(self, sequence, predicted):
        pass


@given(
    shape=st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1, max_size=14),
    sampling=st.sampled_from([Sampling(), Sampling(temperature=0.9, frequency_penalty=0.8, repetition_penalty=1.3)]),
    grammar=st.sampled_from([None, lambda output: [range(10, 50), (7,), {1, 2, 50}][len(output) % 3]]),
    length=st.sampled_from([5, 25, 200]),  # the last runs into the end of the context
)
def test_any_tree_gives_the_tokens_of_plain_decoding(decoder, shape, sampling, grammar, length):
    request = {"prompt": PROMPT * (1 if length < 99 else 16), "max_tokens": length, "sampling": sampling}
    plain = finish(decoder, Sequence(**request, grammar=grammar))
    pair = [
        Sequence(**request, grammar=grammar, drafter=Bushy(plain.output, own), depth=14) for own in (shape, shape[::-1])
    ]
    finish(decoder, *pair)
    assert [(own.output, own.finish_reason) for own in pair] == [(plain.output, "length")] * 2


class Torn:
    """The answer is one of two tokens, and more often the one that it would not choose for a chain."""

    def __init__(self, answer):
        self.answer = answer

    def options(self, output):
        truth = self.answer[len(output) % len(self.answer)]
        return dict(zip([truth, (truth + 1) % 61][:: -1 if len(output) % 3 else 1], ("first", "second"), strict=True))

    def propose(self, sequence, depth):
        return Guess("torn", [next(iter(self.options(sequence.output)))], [0])

    def show(self, output):
        pass

    def observe(self, sequence, predicted):
        pass


@pytest.mark.parametrize(("costs", "branches"), [({1: 0.02, 64: 0.021}, True), ({1: 0.001, 64: 0.02}, False)])
def test_the_planner_grows_trees_only_where_rows_are_cheap(costs, branches):
    answer, decoder = greedy(tiny(), PROMPT, 80), Decoder(Runner(tiny()), costs=CostCurve(costs, learns=False))
    sequence = finish(decoder, Sequence(prompt=PROMPT, max_tokens=80, drafter=Torn(answer), depth=None))
    assert sequence.output == answer
    assert (trees.NAME in decoder.stats.drafted, sequence.passes < 25) == (branches, branches)


def test_a_drafted_token_that_overflows_changes_nothing():
    model, answer = tiny(), greedy(tiny(), PROMPT, 12)
    poison = next(token for token in range(61) if token not in PROMPT + answer)
    runner = Runner(model, portable=True)
    runner.embed.weight[poison] = float("nan")
    sequence = Sequence(prompt=PROMPT, max_tokens=12, drafter=Scripted([*answer[:5], *[poison] * 7]), depth=3)
    assert finish(Decoder(runner, costs=CostCurve({1: 1, 2: 2})), sequence).output == answer


def test_a_tree_takes_the_likeliest_tokens_first():
    drafter, acceptance = Torn(list(range(60))), Acceptance()
    trees.learn(drafter, list(range(60)), 60, acceptance)
    guess, chances = trees.grow(drafter, [0], acceptance, 20, 20)
    assert (guess.tokens[0], chances[0]) == (1, pytest.approx(2 / 3, abs=0.08))
    assert chances == sorted(chances, reverse=True)
    assert all(parent < node for node, parent in enumerate(guess.parents))
