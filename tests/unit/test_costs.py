"""What the cost model predicts, and what it learns."""

from random import Random

import pytest

from vla_runtime.models.costs import CostModel, PassSize

PADDED_S = {1: 0.0015, 4: 0.0016, 16: 0.0018, 64: 0.003, 256: 0.009}


def padded(learns=False):
    return CostModel(PADDED_S, tuple(PADDED_S), learns)


def test_it_learns_a_shape_that_it_was_not_told_and_follows_the_machine():
    random = Random(0)
    costs = CostModel({1: 0.02, 32: 0.03})
    true = lambda rows: 0.02 + 0.002 * rows  # noqa: E731
    for slowdown, passes in ((1, 1500), (2, 40)):
        for _ in range(passes):
            rows = random.randint(1, 32 if slowdown == 1 else 2)  # The slowdown shows only in small passes.
            costs.observe(PassSize(rows), slowdown * true(rows) * random.uniform(0.9, 1.1))
        for rows in (1, 8, 30):
            assert costs.seconds(PassSize(rows)) == pytest.approx(slowdown * true(rows), rel=0.15)
    assert (costs.is_compute_bound(1), costs.is_compute_bound(16)) == (False, True)


def test_a_pass_costs_what_the_next_padded_size_does():
    costs = padded()
    for rows in range(1, 257):
        size = min(size for size in PADDED_S if size >= rows)
        assert costs.seconds(PassSize(rows)) == pytest.approx(PADDED_S[size])
    assert 0.009 < costs.seconds_for_rows(300) < costs.seconds_for_rows(600)


def test_without_padding_every_row_costs():
    costs = CostModel(PADDED_S, learns=False)
    assert costs.seconds_for_rows(40) == pytest.approx((0.0018 + 0.003) / 2)


@pytest.mark.parametrize("rows", [1, 3, 4, 17, 64, 200, 256])
def test_rows_that_fill_the_padding_are_free_and_the_next_pays_for_the_whole_step(rows):
    costs = padded()
    extra_s = costs.extra_s(rows)[: 257 - rows]
    expected = [costs.seconds_for_rows(rows + more) - costs.seconds_for_rows(rows) for more in range(len(extra_s))]
    assert extra_s == pytest.approx(expected)


def test_a_budget_is_filled_with_a_padded_size_that_fits_it():
    costs = padded()
    assert [costs.rows_within(ms / 1000) for ms in (1.7, 2.9, 3.1, 8.9, 9.1)] == [4, 16, 64, 64, 256]


def test_what_is_learnt_of_one_pass_holds_for_all_that_are_padded_alike():
    costs = padded(learns=True)
    for _ in range(300):
        costs.observe(PassSize(20), 0.004)
        costs.observe(PassSize(16), 0.0018)
    assert costs.seconds(PassSize(17)) == costs.seconds(PassSize(64)) == pytest.approx(0.004, rel=0.1)
    assert costs.seconds(PassSize(5)) == pytest.approx(0.0018, rel=0.1)
