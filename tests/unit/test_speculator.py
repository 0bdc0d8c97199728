"""What `auto` does with real models, on made-up cost curves."""

import pytest
from tiny_models import Scripted, finish, greedy, tiny

from vla_runtime.config import Batching
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sequence import Sequence

KNEE = {1: 0.05, 8: 0.055, 12: 0.06, 64: 0.32}  # from 12 rows on, each costs its full share


class Watched(Runner):
    """The target's own weights. It counts its passes, and can be made wrong."""

    passes, useless = 0, False

    def forward(self, feeds):
        self.passes += 1
        return [logits.roll(int(self.useless), dims=1) for logits in super().forward(feeds)]


@pytest.fixture
def decoder():
    small = ModelDrafter(Watched(tiny()), 61)
    small.costs, small.runner.passes = CostCurve({1: 0.005, 32: 0.03}, learns=False), 0
    return Decoder(Runner(tiny()), small, costs=CostCurve(KNEE, learns=False))


def serve(decoder, concurrent, rounds=1):
    """The draft model's passes, and the tokens for each of the target's."""
    small, done = decoder.speculator.model.runner, []
    small.passes = 0
    for number in range(rounds):
        done += (batch := [Sequence(prompt=[number, n], max_tokens=60, depth=None) for n in range(concurrent)])
        finish(decoder, *batch)
    return small.passes, 60 * len(done) / sum(sequence.passes for sequence in done)


def test_nothing_is_drafted_at_saturation_and_drafting_comes_back(decoder):
    assert serve(decoder, 1)[1] > 4
    assert serve(decoder, 32) == (0, 1)
    assert serve(decoder, 1)[1] > 4
    assert min(decoder.stats.steps["memory"], decoder.stats.steps["compute"]) > 0


def test_a_useless_drafter_is_dropped_and_taken_up_again_when_it_mends(decoder):
    decoder.speculator.model.clock = lambda: decoder.speculator.model.runner.passes * 0.005
    decoder.speculator.model.runner.useless = True
    serve(decoder, 1)
    decoder.stats.clear()
    passes, _ = serve(decoder, 1, rounds=5)
    assert passes * 0.005 < 0.02 * 300 * 0.05  # under 2% of the time
    decoder.speculator.model.runner.useless = False
    serve(decoder, 1, rounds=2)
    assert serve(decoder, 1)[1] > 4


def test_in_one_batch_the_predictable_goes_deep_and_the_unpredictable_gets_little():
    decoder, answer = (
        Decoder(Runner(tiny()), costs=CostCurve({1: 0.05, 32: 0.3}, learns=False)),
        greedy(tiny(), [1], 90),
    )
    easy, hard = (
        Sequence(prompt=[1], max_tokens=90, drafter=Scripted(answer, wrong), depth=None) for wrong in ((), range(90))
    )
    finish(decoder, easy, hard)
    summary = decoder.stats.summary()
    assert easy.passes < 20
    assert summary["wasted_tokens"] < 60  # in the other's 90 passes
    assert set(summary["drafters"]["scripted"]["acceptance_by_position"][1:]) == {1}  # so it never got two


@pytest.mark.parametrize("depth", [4, None])
def test_the_switch_disables_speculation_above_a_batch_size(decoder, depth):
    decoder.batching = Batching(disable_speculation_above=2)
    for concurrent, drafts in ((3, False), (2, True)):
        first = finish(decoder, *(Sequence(prompt=[n], max_tokens=30, depth=depth) for n in range(concurrent)))
        assert (first.passes < 30, decoder.speculator.model.runner.passes > 0) == (drafts, drafts)
