"""What `auto` does with real models, on made-up cost curves."""

import pytest
import torch
from tiny_models import Scripted, finish, fixed_costs, greedy, model_of, tiny

from vla_runtime.backends.choose import make_backend
from vla_runtime.config import Batching
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence

KNEE = {1: 0.05, 8: 0.055, 12: 0.06, 64: 0.32}  # from 12 rows on, each costs its full share


class Watched(Model):
    """The target's own weights. It counts its passes, which take 5 ms each on its clock, and can be made wrong."""

    passes = 0
    useless = False

    def run(self, *arguments, **options):
        busy_s = self.busy_s
        sampled = yield from super().run(*arguments, **options)
        self.passes += 1
        self.busy_s = busy_s + 0.005
        sampled.tokens = [(token + self.useless) % 61 for token in sampled.tokens]
        return sampled


@pytest.fixture
def runner():
    network = from_module(tiny(), make_backend("auto", torch.device("cpu"), torch.float32))
    small = Watched(network, costs=fixed_costs({1: 0.005, 32: 0.03}))
    return TokenRunner(Model(network, costs=fixed_costs(KNEE)), ModelDrafter(small, 61))


def serve(runner, concurrent, rounds=1):
    """The draft model's passes, and the tokens for each of the target's."""
    small, done = runner.speculator.model.model, []
    small.passes = 0
    for number in range(rounds):
        done += (batch := [Sequence(prompt=[number, n], max_tokens=60, depth=None) for n in range(concurrent)])
        finish(runner, *batch)
    return small.passes, 60 * len(done) / sum(sequence.passes for sequence in done)


def test_nothing_is_drafted_at_saturation_and_drafting_comes_back(runner):
    assert serve(runner, 1)[1] > 4
    assert serve(runner, 32) == (0, 1)
    assert serve(runner, 1)[1] > 4
    assert min(runner.stats.steps["memory"], runner.stats.steps["compute"]) > 0


def test_a_useless_drafter_is_dropped_and_taken_up_again_when_it_mends(runner):
    runner.speculator.model.model.useless = True
    serve(runner, 1)
    runner.stats.clear()
    passes, _ = serve(runner, 1, rounds=5)
    assert passes * 0.005 < 0.02 * 300 * 0.05  # under 2% of the time
    runner.speculator.model.model.useless = False
    serve(runner, 1, rounds=2)
    assert serve(runner, 1)[1] > 4


def test_in_one_batch_the_predictable_goes_deep_and_the_unpredictable_gets_little():
    runner = TokenRunner(model_of(tiny(), costs=fixed_costs({1: 0.05, 32: 0.3})))
    answer = greedy(tiny(), [1], 90)
    easy, hard = (
        Sequence(prompt=[1], max_tokens=90, drafter=Scripted(answer, wrong), depth=None) for wrong in ((), range(90))
    )
    finish(runner, easy, hard)
    summary = runner.stats.summary()
    assert easy.passes < 20
    assert summary["wasted_tokens"] < 60  # in the other's 90 passes
    assert set(summary["drafters"]["scripted"]["acceptance_by_position"][1:]) == {1}  # so it never got two


@pytest.mark.parametrize("depth", [4, None])
def test_the_switch_disables_speculation_above_a_batch_size(runner, depth):
    runner.batching = Batching(disable_speculation_above=2)
    for concurrent, drafts in ((3, False), (2, True)):
        first = finish(runner, *(Sequence(prompt=[n], max_tokens=30, depth=depth) for n in range(concurrent)))
        assert (first.passes < 30, runner.speculator.model.model.passes > 0) == (drafts, drafts)


def test_between_rare_plans_a_tiny_model_still_drafts_less_when_the_batch_grows():
    runner = TokenRunner(model_of(tiny(), costs=fixed_costs({1: 1e-3, 12: 1.5e-3, 512: 0.06})))
    answer = greedy(tiny(), [1], 90)

    def drafted_for_each_pass(concurrent):
        runner.stats.clear()
        drafters = [Scripted(answer, wrong_at=range(3, 90, 4)) for _ in range(concurrent)]
        batch = [Sequence(prompt=[1], max_tokens=90, drafter=drafter, depth=None) for drafter in drafters]
        finish(runner, *batch)
        assert all(sequence.output == answer for sequence in batch)
        drafted = sum(depth * count for (_, depth, _), count in runner.stats.drafts.items())
        return drafted / sum(sequence.passes for sequence in batch)

    alone = [drafted_for_each_pass(1) for _ in range(15)]
    assert alone[-1] > 4
    assert drafted_for_each_pass(32) < alone[-1] / 2


def test_the_steps_between_plans_teach_a_new_acceptance_rate():
    runner = TokenRunner(model_of(tiny(), costs=fixed_costs({1: 1e-3, 32: 5e-3})))
    answer = greedy(tiny(), [1], 90)

    def passes(wrong_at):
        sequence = Sequence(prompt=[1], max_tokens=90, drafter=Scripted(answer, wrong_at), depth=None)
        return finish(runner, sequence).passes

    for _ in range(6):
        passes(wrong_at=range(1, 90, 2))
    assert [passes(wrong_at=()) for _ in range(8)][-1] <= 10


def test_a_drafter_that_is_never_right_is_seldom_asked_until_it_is():
    class Counted(Scripted):
        asked = 0

        def propose(self, sequence, depth):
            self.asked += 1
            return super().propose(sequence, depth)

    runner = TokenRunner(model_of(tiny(), costs=fixed_costs(KNEE)))
    answer = greedy(tiny(), [1], 90)
    wrong = Counted(answer, wrong_at=range(90))
    assert finish(runner, Sequence(prompt=[1], max_tokens=90, drafter=wrong, depth=None)).output == answer
    assert wrong.asked < 40
    assert finish(runner, Sequence(prompt=[1], max_tokens=90, drafter=Scripted(answer), depth=None)).passes < 50
