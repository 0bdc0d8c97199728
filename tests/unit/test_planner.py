"""The planner against brute force, and what it learns from."""

from itertools import accumulate, product
from operator import mul
from random import Random
from statistics import fmean

import pytest

from vla_runtime.speculation.acceptance import Acceptance, Belief
from vla_runtime.speculation.planner import Prices, Prospect, plan

CURVES = {  # seconds for a pass of so many rows
    "flat": lambda rows: 0.01 + 1e-5 * rows,
    "steep": lambda rows: 0.01 + 0.004 * rows,
    "staircase": lambda rows: 0.01 + 0.006 * -(-rows // 6),
}


def prices_on(curve, sequences, **drafting):
    extra_s = [curve(sequences + rows) - curve(sequences) for rows in range(200)]
    return Prices(plain_s=curve(sequences), extra_s=extra_s, **drafting)


def chances(random, most):
    return list(accumulate((random.uniform(0.1, 1) for _ in range(random.randint(0, most))), mul))


def rate(prospects, prices, depths, by_model):
    tokens, seconds, passes = 0, prices.plain_s + prices.extra_s[sum(depths)], 0
    for prospect, depth, modelled in zip(prospects, depths, by_model, strict=True):
        tokens += prospect.weight * (1 + sum((prospect.model if modelled else prospect.free)[:depth]))
        seconds += depth * (prospect.row_s + modelled * prices.draft_row_s)
        passes = max(passes, depth * modelled)
    return tokens / (seconds + passes * prices.draft_pass_s)


def share_of_the_best(prospects, prices):
    options = [
        [(depth, False) for depth in range(len(prospect.free) + 1)]
        + [(d + 1, True) for d in range(len(prospect.model))]
        for prospect in prospects
    ]
    best = max(rate(prospects, prices, *zip(*choice, strict=True)) for choice in product(*options))
    ours = plan(prospects, prices)
    return rate(prospects, prices, ours.depths, ours.by_model) / best


@pytest.mark.parametrize("drafter", ["free", "model"])
@pytest.mark.parametrize("curve", CURVES)
def test_with_one_drafter_the_plan_is_the_best(curve, drafter):
    random = Random(0)
    for _ in range(150):
        prospects = [
            Prospect(weight=random.choice([1, 1, 4]), row_s=random.choice([0, 5e-4]), **{drafter: chances(random, 5)})
            for _ in range(random.randint(1, 4))
        ]
        prices = prices_on(CURVES[curve], len(prospects), draft_pass_s=random.uniform(0, 0.004), draft_row_s=2e-4)
        assert share_of_the_best(prospects, prices) == pytest.approx(1)


@pytest.mark.parametrize("curve", CURVES)
def test_with_two_drafters_the_plan_is_near_the_best(curve):
    random, shares = Random(1), []
    for _ in range(150):
        prospects = [Prospect(free=chances(random, 4), model=chances(random, 4)) for _ in range(random.randint(1, 3))]
        prices = prices_on(CURVES[curve], len(prospects), draft_pass_s=random.uniform(0, 0.004), draft_row_s=2e-4)
        shares.append(share_of_the_best(prospects, prices))
    assert min(shares) > 0.93
    assert fmean(shares) > 0.998


def test_depth_falls_to_nothing_as_the_machine_fills():
    prospect = Prospect(model=[0.7**depth for depth in range(1, 9)])
    curve = lambda rows: max(0.02, 0.002 * rows)  # noqa: E731
    depths = [fmean(plan([prospect] * n, prices_on(curve, n, draft_pass_s=0.001)).depths) for n in (1, 2, 5, 16)]
    assert depths == [6, 4, 1, 0]


def test_rows_go_to_the_predictable_and_to_the_urgent():
    easy, hard = ([chance**depth for depth in range(1, 9)] for chance in (0.97, 0.3))
    prices = prices_on(CURVES["steep"], 2)
    assert plan([Prospect(free=easy), Prospect(free=hard)], prices).depths == [8, 0]
    urgent, idle = plan([Prospect(free=easy, weight=9), Prospect(free=easy)], prices).depths
    assert urgent > idle == 0


def test_acceptance_is_calibrated_for_each_category_and_each_sequence():
    random, acceptance, truth = Random(0), Acceptance(), {"sure": 0.9, "weak": 0.3}
    said = {category: [] for category in truth}
    for _ in range(100):
        offset = Belief()
        for category in random.choices(list(truth), k=30):
            said[category].append(acceptance.chances("d", [category], offset)[0])
            acceptance.observe("d", category, offset, random.random() < truth[category])
    assert {category: fmean(rates[200:]) for category, rates in said.items()} == pytest.approx(truth, abs=0.03)
    lucky = Belief()
    for _ in range(15):
        acceptance.observe("d", "weak", lucky, True)
    assert acceptance.chances("d", ["weak"], lucky)[0] > 0.65 > 0.5 > acceptance.chances("d", ["weak"], Belief())[0]
