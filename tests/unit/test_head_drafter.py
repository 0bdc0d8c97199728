"""A head changes no token, and drafts the same whatever its sequence has been through."""

import math
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_heads import eagle_for, runner_with, student_for, watch_drafts
from tiny_models import finish, fixed_costs, model_of, tiny

from vla_runtime.backends.base import Stage, completed
from vla_runtime.models.heads.loading import build_head
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.acceptance import Acceptance, Belief
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters.head_trees import HeadTree
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.drafting_budget import DraftingBudget
from vla_runtime.speculation.head_planning import HeadPlanning
from vla_runtime.speculation.sequence import Sequence

CHEAP_ROWS = {1: 0.01, 64: 0.011}
COMMON = range(0, 61, 4)  # These are the tokens that the head can guess.
PREFIX = list(range(1, 41))


def common(output):
    return COMMON


def with_fixed_tokens(output):
    return [8] if len(output) % 5 in (2, 3) else COMMON


@cache
def parts(family, backend):
    network = model_of(tiny(family, num_hidden_layers=3, head_dim=16), backend).network
    student = student_for(network)
    return network, student, eagle_for(network, student)


def expected_first_level(family, backend, tokens):
    """The trainer's own forward pass, on transformers' own hidden states."""
    network, student, _ = parts(family, backend)
    module = reference_module(family)
    with torch.no_grad():
        streams = list(module(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states)
        if network.weights is not None:
            streams[-1] = module.before_final_norm
        states = torch.stack([streams[tap] for tap in student.taps], dim=2)
        (guessed,) = student(states, torch.tensor([tokens]), len(tokens) - 2, 1)
        return (guessed[0, 0] @ student.readout.T).log_softmax(0).topk(4)


@cache
def reference_module(family):
    module = tiny(family, num_hidden_layers=3, head_dim=16)
    module.model.norm.register_forward_pre_hook(lambda _, inputs: setattr(module, "before_final_norm", inputs[0]))
    return module


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.tuples(
            st.sampled_from([[], PREFIX[:16], PREFIX]), st.lists(st.integers(0, 60), min_size=1, max_size=3)
        ).map(lambda pair: pair[0] + pair[1]),
        "max_tokens": st.integers(2, 24),
        "grammar": st.sampled_from([common, common, with_fixed_tokens]),
        "sampling": st.sampled_from([Sampling(), Sampling(), Sampling(temperature=0.8, seed=5, presence_penalty=0.5)]),
    }
)


@pytest.mark.parametrize(("family", "backend"), [("llama", "auto"), ("qwen3", "torch"), ("gemma2", "auto")])
@settings(max_examples=8)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=4),
    depths=st.lists(st.sampled_from([0, 0, 1, 5, 20, None]), min_size=1, max_size=7),
    cache_blocks=st.sampled_from([5, 64]),
    budget_s=st.sampled_from([None, 1e-9]),
)
def test_tokens_and_drafts_depend_on_nothing_but_the_sequence(
    family, backend, requests, depths, cache_blocks, budget_s
):
    network, _, head = parts(family, backend)
    plain = TokenRunner(runner_with(head, network, costs=fixed_costs(CHEAP_ROWS)).model)
    answers = [finish(plain, Sequence(**request)).output for request in requests]
    runner = runner_with(head, network, cache_blocks=cache_blocks, costs=fixed_costs(CHEAP_ROWS))
    drafts = watch_drafts(runner)
    sequences = [Sequence(**request, drafter=LookupDrafter()) for request in requests]
    waiting = sequences.copy()
    while waiting or runner.sequences:
        if (waiting and runner.rounds >= 2 * (len(sequences) - len(waiting))) or not runner.sequences:
            runner.add(waiting.pop(0))
        if runner._round is None:
            for number, sequence in enumerate(sequences):
                sequence.depth = depths[(runner.rounds + number) % len(depths)]
        work = runner.propose(0)
        work.budget_s = budget_s
        runner.launch(work)
        runner.finish()
    assert [sequence.output for sequence in sequences] == answers
    assert (runner.speculator.drafter.pool.used_blocks, runner.speculator._failures) == (0, 0)
    for sequence, tokens, candidates in drafts:
        # The target has no state yet for a token that the grammar has just fixed.
        is_guessing = sequence.grammar is with_fixed_tokens and (len(tokens) - sequence.prompt_length) % 5 == 4
        if not is_guessing and not sequence.sampling.temperature:
            values, indices = expected_first_level(family, backend, tokens)
            torch.testing.assert_close(candidates[0, :, 2], values, atol=2e-3, rtol=0)
            assert candidates[0, 0, 0] == COMMON[indices[0]]


def test_branches_are_accepted_and_a_prefix_is_shared_with_the_heads_entries():
    network, _, head = parts("llama", "auto")
    runner = runner_with(head, network)
    drafter = runner.speculator.drafter
    paths, written = [], []
    note_path, entries = drafter.note_path, drafter._entries
    drafter.note_path = lambda *arguments: (paths.append(arguments[2]), note_path(*arguments))
    drafter._entries = lambda *arguments: (written.append(len((own := entries(*arguments)).tokens)), own)[1]
    finish(runner, Sequence(prompt=PREFIX, max_tokens=50, grammar=common, depth=16))
    assert any(path != list(range(len(path))) for path in paths)
    assert written[0] == len(PREFIX)
    written.clear()
    finish(runner, Sequence(prompt=[*PREFIX, 7], max_tokens=4, grammar=common, depth=16))
    assert written[0] == len(PREFIX) + 1 - 32


def test_the_head_adds_the_targets_noise_and_so_foresees_its_draws():
    network, _, head = parts("llama", "auto")
    hot = Sampling(temperature=50, seed=3)
    sequence = finish(
        runner_with(head, network), Sequence(prompt=[1], max_tokens=80, grammar=common, sampling=hot, depth=8)
    )
    assert sequence.passes < 30


def test_a_head_that_fails_fails_no_sequence_and_is_given_up(caplog):
    network, _, head = parts("llama", "auto")
    runner = runner_with(head, network)
    answer = finish(runner, Sequence(prompt=[1], max_tokens=12)).output

    def failing(*_):
        yield Stage.IN_FLIGHT
        raise RuntimeError("out of memory")

    runner.speculator.drafter._passes.draft = failing
    assert finish(runner, Sequence(prompt=[1], max_tokens=12, depth=4)).output == answer
    assert caplog.text.count("The head failed") == 3


def test_the_compiled_draft_stops_at_the_first_level_whose_best_path_is_too_unlikely():
    network, _, head = parts("llama", "auto")
    if network.backend.name != "cpu":
        pytest.skip("Only the cpu back end compiles a draft.")
    runner = runner_with(head, network)
    runner.add(sequence := Sequence(prompt=PREFIX[:5], max_tokens=9))
    runner.step()
    drafter = runner.speculator.drafter
    whole = completed(drafter.draft([sequence], 6, 0.0, False))[sequence]
    assert len(whole) == 6
    scores = [0.0]
    for depth, level in enumerate(whole[:5], 1):
        scores = [scores[int(parent)] + own for _, parent, own in level]
        just_above = 1.01 * math.exp(scores[0])
        assert completed(drafter.draft([sequence], 6, just_above, False))[sequence] == whole[:depth]


def test_the_untrained_drafter_hears_what_the_target_chose_along_its_chain_in_a_heads_tree():
    network, _, head = parts("llama", "auto")
    plain = TokenRunner(runner_with(head, network).model)
    heard = []

    class Stubborn:
        def propose(self, sequence, depth):
            self.shown = sequence.output + [4] * depth
            return Draft("stubborn", [4] * depth, [0] * depth)

        def observe(self, sequence, predicted):
            if runner.stats.drafts.total() > counted(runner, "stubborn") + counted(runner, ""):
                heard.append((sequence.prompt + self.shown[: len(sequence.output)], predicted[0]))

    def counted(runner, name):
        return sum(count for (drafter, _, _), count in runner.stats.drafts.items() if drafter == name)

    for prompt in [1, 2], [3, 4], [5, 6]:
        runner = runner_with(head, network, costs=fixed_costs(CHEAP_ROWS))
        finish(runner, Sequence(prompt=prompt, max_tokens=8, grammar=common, drafter=Stubborn(), depth=None))
    assert len(heard) >= 2
    for shown, predicted in heard:
        assert finish(plain, Sequence(prompt=shown, max_tokens=1, grammar=common)).output == [predicted]


@pytest.mark.parametrize(
    ("cost", "gain", "least", "most"), [(0.3, 0.1, 0.03, 0.07), (0.3, 0.5, 1, 1), (0.005, 0, 1, 1)]
)
def test_an_untrained_drafter_rests_while_it_takes_more_time_than_it_saves(cost, gain, least, most):
    """Its cost and its gain are in steps. One stall of the machine is among them."""
    budget = DraftingBudget()
    drafted = []
    for step in range(2000):
        drafted.append(budget.allows())
        if drafted[-1]:
            budget.spend(1000 if step == 1500 else cost, step_s=1.0)
            budget.earn(gain)
    assert least <= sum(drafted[1000:]) / 1000 <= most


def test_a_wide_heads_weights_pass_the_check_of_their_rounding(caplog):
    network = model_of(tiny(hidden_size=1024, num_hidden_layers=3, head_dim=16)).network
    head = build_head(student_for(network).checkpoint(), network)
    assert (head.backend.name, caplog.text) == (network.backend.name, "")


def test_the_chain_joins_the_tree_and_goes_on_beyond_the_head():
    half = -0.693
    candidates = [[[5, 0, half], [6, 0, 2 * half], [7, 0, float("nan")]], [[8, 1, 0.0], [9, 0, 3 * half]]]
    acceptance = Acceptance()
    for _ in range(5):
        acceptance.observe("lookup", 1, Belief(), False)
    assert acceptance.rate("lookup", 1, Belief()) < 0.25
    tree = HeadTree(candidates, True, Draft("lookup", [6, 8, 3], [1, 2, 3]), False, acceptance)
    draft, chances, depths = tree.grow(nodes=9, deepest=9, least=0.01)
    assert (draft.tokens, draft.parents, depths) == ([5, 6, 8, 3, 9], [-1, -1, 1, 2, 0], [1, 1, 2, 3, 2])
    assert chances == pytest.approx([0.5, 0.25, 0.25, 0.125, 0.0625], abs=0.001)


def test_a_head_that_doubts_a_chain_which_has_been_right_does_not_shorten_it():
    acceptance = Acceptance()
    for _ in range(50):
        acceptance.observe("action", 0, Belief(), True)
    candidates = [[[5, 0, -0.1], [6, 0, -3.0]], [[7, 0, -0.1], [8, 1, -3.0]]]
    tree = HeadTree(candidates, True, Draft("action", [6, 8, 3], [0, 0, 0]), False, acceptance)
    draft, chances, _ = tree.grow(nodes=3, deepest=9, least=0.01)
    assert (draft.tokens, draft.parents) == ([6, 8, 3], [-1, 0, 1])
    assert chances == pytest.approx(acceptance.chances("action", [0, 0, 0], Belief()))


@pytest.mark.parametrize("level_s", [0.01, 0.15, 0.45, 0.9])
def test_the_head_drafts_as_many_levels_as_pay_and_notices_a_change(level_s):
    possible = (1, 2, 3, 4, 6, 8)
    planning = HeadPlanning(possible)
    for gains, steps in ([0.6, 0.35, 0.2, 0.1, 0.05, 0.02, 0, 0], 600), ([0.0] * 8, 2000), ([1.5] * 8, 8000):
        surpluses = {levels: sum(gains[:levels]) - level_s * levels for levels in (0, *possible)}
        chosen = []
        for _ in range(steps):
            chosen.append(levels := planning.levels_for(1, step_s=1.0))
            if levels:
                planning.learn(1, gains[:levels], level_s * levels, rate=1.0)
        # Probing may lose a hundredth of a step's one token, and the last probe of the stretch a little more.
        assert sum(surpluses[levels] for levels in chosen[-400:]) / 400 > max(surpluses.values()) - 0.02
