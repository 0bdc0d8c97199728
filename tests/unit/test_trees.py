"""Drafts that branch change the time, and never the tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import Scripted, finish, fixed_costs, greedy, model_of, tiny

from vla_runtime.models.costs import CostModel
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.acceptance import Acceptance
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters import trees
from vla_runtime.speculation.sequence import Sequence

PROMPT = [5, 9, 2, 44, 17]
PATHS = {
    "cpu": ("llama", {}, "auto"),
    "cpu with a window": ("mistral", {"sliding_window": 4}, "auto"),
    "torch": ("mistral", {"sliding_window": 4}, "torch"),
    "fallback": ("gemma2", {"head_dim": 16, "sliding_window": 4}, "torch"),
}


@pytest.fixture(scope="module", params=PATHS)
def runner(request):
    family, changes, backend = PATHS[request.param]
    return TokenRunner(model_of(tiny(family, **changes), backend))


class Bushy:
    """A random tree, in which the answer lies along the branches that are marked right."""

    def __init__(self, answer, shape):
        self.answer, self.shape = answer, shape

    def propose(self, sequence, depth):
        draft, depths = Draft("bushy", parents=[]), {-1: 0}
        for node, (pick, right) in enumerate(self.shape):
            parent = pick % (node + 1) - 1
            depths[node] = depths[parent] + 1
            truth = self.answer[(len(sequence.output) + depths[parent]) % len(self.answer)]
            draft.tokens.append(truth if right else (truth + 1 + node) % 61)
            draft.categories.append(0)
            draft.parents.append(parent)
        return draft

    def observe(self, sequence, predicted):
        pass


@given(
    shape=st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1, max_size=14),
    sampling=st.sampled_from([Sampling(), Sampling(temperature=0.9, frequency_penalty=0.8, repetition_penalty=1.3)]),
    grammar=st.sampled_from([None, lambda output: [range(10, 50), (7,), {1, 2, 50}][len(output) % 3]]),
    length=st.sampled_from([5, 25, 200]),  # the last runs into the end of the context
)
def test_any_tree_gives_the_tokens_of_plain_decoding(runner, shape, sampling, grammar, length):
    request = {"prompt": PROMPT * (1 if length < 99 else 16), "max_tokens": length, "sampling": sampling}
    plain = finish(runner, Sequence(**request, grammar=grammar))
    pair = [
        Sequence(**request, grammar=grammar, drafter=Bushy(plain.output, nodes), depth=14)
        for nodes in (shape, shape[::-1])
    ]
    finish(runner, *pair)
    assert [(done.output, done.finish_reason) for done in pair] == [(plain.output, "length")] * 2


class Torn:
    """The answer is one of two tokens, and more often the one that it would not choose for a chain."""

    def __init__(self, answer):
        self.answer = answer

    def options(self, output):
        truth = self.answer[len(output) % len(self.answer)]
        return dict(zip([truth, (truth + 1) % 61][:: -1 if len(output) % 3 else 1], ("first", "second"), strict=True))

    def propose(self, sequence, depth):
        return Draft("torn", [next(iter(self.options(sequence.output)))], [0])

    def show(self, output):
        pass

    def observe(self, sequence, predicted):
        pass


@pytest.mark.parametrize(("costs", "branches"), [({1: 0.02, 64: 0.021}, True), ({1: 0.001, 64: 0.02}, False)])
def test_the_planner_grows_trees_only_where_rows_are_cheap(costs, branches):
    answer = greedy(tiny(), PROMPT, 80)
    runner = TokenRunner(model_of(tiny(), costs=fixed_costs(costs)))
    sequence = finish(runner, Sequence(prompt=PROMPT, max_tokens=80, drafter=Torn(answer), depth=None))
    assert sequence.output == answer
    assert (trees.NAME in runner.stats.drafted, sequence.passes < 25) == (branches, branches)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_drafted_token_that_overflows_changes_nothing(backend):
    answer = greedy(tiny(), PROMPT, 12)
    poison = next(token for token in range(61) if token not in PROMPT + answer)
    model = model_of(tiny(), backend, costs=CostModel({1: 1, 2: 2}))
    model.network.weights.embedding[poison] = float("nan")
    sequence = Sequence(prompt=PROMPT, max_tokens=12, drafter=Scripted([*answer[:5], *[poison] * 7]), depth=3)
    assert finish(TokenRunner(model), sequence).output == answer


def test_a_tree_takes_the_likeliest_tokens_first():
    drafter, acceptance = Torn(list(range(60))), Acceptance()
    trees.learn(drafter, list(range(60)), 60, acceptance)
    draft, chances = trees.grow(drafter, [0], acceptance, 20, 20)
    assert (draft.tokens[0], chances[0]) == (1, pytest.approx(2 / 3, abs=0.08))
    assert chances == sorted(chances, reverse=True)
    assert all(parent < node for node, parent in enumerate(draft.parents))
