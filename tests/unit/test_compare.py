"""A report's figures, and two reports side by side."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from vla_runtime import InputError
from vla_runtime.cli.compare import show
from vla_runtime.control.trace import TickRecord, Trace
from vla_runtime.rollout import proportions
from vla_runtime.rollout.compare import compare_runs
from vla_runtime.rollout.episodes import Episode
from vla_runtime.rollout.report import describe, summarise

LATER_KEYS = ("success_interval", "mean_return", "mean_max_reward", "chunk_jump")
runs = st.lists(st.booleans(), min_size=1, max_size=60)


def episode(seed, outcome, ticks=((0, 0.0),)):
    records = [TickRecord(command=np.array([x, 0]), request_id=i, limited=False, lateness_ns=0) for i, x in ticks]
    return Episode(seed, "go", outcome, Trace(ticks=records))


def save(folder, outcomes, first_seed=0, without=(), encoding="utf-8", **settings):
    """`outcomes` has + for a success, - for a failure and ? for neither."""
    names = {"+": "success", "-": "timeout", "?": "ended"}
    played = [episode(seed, names[sign], [(0, ord(sign))]) for seed, sign in enumerate(outcomes, first_seed)]
    report = {"format_version": 1, "complete": True, **summarise(played), "settings": settings}
    report = {key: value for key, value in report.items() if key not in without}
    folder.mkdir()
    (folder / "report.json").write_text(json.dumps(report | {"by_episode": list(map(describe, played))}), encoding)
    return folder


def test_jumps_at_joins_pass_over_holds_and_never_span_episodes():
    ticks = [(None, 50), (0, 0), (0, 1), (0, 2), (None, 0), (1, 7), (1, 8), (2, 5)]
    jump = summarise([episode(0, "success", ticks), episode(1, "success", [(3, 100)])])["chunk_jump"]
    assert jump == {"joins": 2, "at_joins": 4, "largest_at_joins": 5, "within_chunks": 1, "ratio": 4}
    assert set(summarise([])["chunk_jump"].values()) == {0, None}


def test_an_environment_that_speaks_only_of_success_fails_in_silence():
    assert summarise([episode(0, "success"), episode(1, "ended")])["success_rate"] == 0.5


@given(runs, runs)
def test_intervals_and_tests_agree_with_scipy(first, second):
    wins, losses = sum(first), len(first) - sum(first)
    test = stats.binomtest(wins, len(first))
    assert proportions.interval(wins, len(first)) == pytest.approx(test.proportion_ci(method="wilson"))
    assert proportions.paired_p_value(wins, losses) == pytest.approx(test.pvalue)
    fisher = stats.fisher_exact([[wins, losses], [sum(second), len(second) - sum(second)]])
    assert proportions.unpaired_p_value(first, second) == pytest.approx(fisher.pvalue)


@pytest.mark.parametrize("paired", [True, False])
def test_the_differences_interval_covers_the_truth_95_times_in_100(paired):
    rng = np.random.default_rng(0)
    luck, other = rng.random((2, 2000, 50))
    other = np.where(rng.random(luck.shape) < 0.7, luck, other) if paired else other
    samples = zip((luck < 0.5).tolist(), (other < 0.7).tolist(), strict=True)
    low, high = np.array([proportions.difference_interval(a, b, paired) for a, b in samples]).T
    assert 0.935 < np.mean((low <= 0.2) & (high >= 0.2)) < 0.975


def test_pairing_shows_a_difference_that_the_totals_hide(tmp_path):
    a, better = save(tmp_path / "a", "+" * 10 + "-" * 20, latency_ms=200), "+" * 17 + "-" * 13
    result = compare_runs(a, save(tmp_path / "b", better, latency_ms=0) / "report.json")
    success = result["success"]
    assert (success["paired_seeds"], success["only_a"], success["only_b"]) == (30, [], list(range(10, 17)))
    assert (success["difference"], success["p_value"]) == pytest.approx((7 / 30, 2 / 2**7))
    assert result["differing_settings"] == {"latency_ms": [200, 0]}
    assert "+23 points" in show(result)
    assert "B is better" in show(result)
    apart = compare_runs(a, save(tmp_path / "c", better, first_seed=25))
    assert (apart["success"]["paired_seeds"], apart["success"]["better"]) == (0, None)
    assert apart["success"]["interval"][0] < 0 < success["interval"][0]
    assert "not paired" in show(apart)


def test_a_run_cut_short_is_paired_on_the_seeds_that_it_has(tmp_path):
    success = compare_runs(save(tmp_path / "a", "+-----"), save(tmp_path / "b", "+-"))["success"]
    assert (success["paired_seeds"], success["difference"], success["p_value"]) == (2, 0, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_an_earlier_release_opens(tmp_path, encoding):
    old = save(tmp_path / "a", "++-", without=LATER_KEYS, encoding=encoding)
    result = compare_runs(old, save(tmp_path / "b", "++-", env_options={}))
    assert result["a"]["success_interval"] == result["b"]["success_interval"]
    assert result["differing_settings"] == {}
    assert "exactly the same actions" in show(result)


def test_success_is_not_compared_where_it_is_not_judged(tmp_path):
    result = compare_runs(save(tmp_path / "a", "??"), save(tmp_path / "b", "+-"))
    assert result["success"] is None
    assert "not compared" in show(result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "Cannot read"),
        ("{", "not JSON"),
        ("[]", "not a report"),
        ('{"format_version": 1, "points": []}', "not a report"),
        ({"format_version": 2}, "format_version 2"),
        ({"by_episode": []}, "no finished episode"),
        ({"by_episode": [{"seed": 0, "outcome": "success"}] * 2}, "seed of its own"),
        ({"starved_tick_rate": "low"}, "not a report"),
    ],
)
def test_what_is_no_report_is_refused(tmp_path, change, message):
    good = save(tmp_path / "a", "+-")
    if isinstance(change, dict):
        change = json.dumps(json.loads((good / "report.json").read_text()) | change)
    if change is not None:
        (tmp_path / "report.json").write_text(change)
    with pytest.raises(InputError, match=message):
        compare_runs(good, tmp_path)
