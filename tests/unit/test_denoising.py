"""Speculated denoising, on a network whose aims are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.models.costs import CostModel
from vla_runtime.models.denoiser import MAX_ROWS, Begun, Denoiser, Schedule, default_tolerance
from vla_runtime.runners.denoising import DenoisingRunner
from vla_runtime.runners.opaque import Call
from vla_runtime.speculation.windows import Path, WindowPlanner

STEPS = 60
SCHEDULE = Schedule(*(np.full(STEPS, value, np.float32) for value in (0.92, 0.08, 0.05)))
FREE_ROWS = {1: 1e-3, MAX_ROWS: 1.2e-3}
DEAR_ROWS = {1: 1e-3, MAX_ROWS: 64e-3}


class Toy:
    """It aims near the state, and a little towards where the point lies. It is its own network."""

    schedule = SCHEDULE
    shape = (4, 2)
    backend = "torch"

    def __init__(self, tolerance):
        self.tolerance = tolerance
        self.goals = torch.zeros(1)
        self.rows = []
        self.denoiser = Denoiser(self, torch.device("cpu"), None)

    def assign(self, robots):
        self.rows.append(len(robots))

    def aims(self, points, steps, robots):
        return self.goals[robots, None, None] + 0.3 * points.sin()

    def batch_key(self, request):
        return request.observation.task

    def new_memory(self):
        pass

    def begin(self, requests, memories):
        if any(request.episode < 0 for request in requests):
            raise ValueError("no such episode")
        self.goals = torch.tensor([float(request.observation.state[0]) for request in requests])
        draws = [
            np.random.default_rng(r.episode).standard_normal((STEPS + 1, *self.shape), np.float32) for r in requests
        ]
        return Begun(np.stack(draws)[:, 0], np.stack(draws)[:, 1:], list)


def call(episode, depth, goal=1.0, task="go"):
    observation = Observation(images={}, state=np.array([goal]), task=task)
    request = ChunkRequest(request_id=0, episode=episode, tick=0, observation=observation, prefix=np.empty((0, 2)))
    return Call(request=request, memory=None, deadline_ns=0, depth=depth)


def runner_of(policy):
    policy.spec = policy.check_task = policy.predict_batch = lambda: None
    runner = DenoisingRunner(policy, MAX_ROWS, lambda: 0)
    runner.plan_repeatably()
    policy.rows.clear()
    return runner


def serve(runner, *calls):
    for own in calls:
        runner.add(own)
    while runner.propose(0) is not None:
        runner.step()
    return calls


def by_hand(episode, goal=1.0):
    point, *kicks = np.random.default_rng(episode).standard_normal((STEPS + 1, 4, 2), np.float32)
    for kick in kicks:
        point = 0.92 * point + 0.08 * (goal + 0.3 * np.sin(point)) + 0.05 * kick
    return point


@pytest.mark.parametrize(("tolerance", "depth"), [(0.0, None), (0.0, 7), (0.003, 0)])
def test_tolerance_0_and_depth_0_are_the_plain_sampler_with_one_wait(tolerance, depth):
    policy = Toy(tolerance)
    (done,) = serve(runner_of(policy), call(1, depth))
    np.testing.assert_allclose(done.result, by_hand(1), atol=1e-5)
    assert (done.passes, policy.rows) == (STEPS, [1])


@given(depths=st.lists(st.none() | st.integers(0, 70), min_size=1, max_size=5))
def test_each_robots_chunk_is_near_its_plain_one_whatever_the_depths(depths):
    policy = Toy(0.003)
    calls = serve(runner_of(policy), *(call(n, depth, goal=n) for n, depth in enumerate(depths)))
    assert max(policy.rows) <= MAX_ROWS
    for n, done in enumerate(calls):
        np.testing.assert_allclose(done.result, by_hand(n, n), atol=0.003)
        assert done.passes == STEPS if done.depth == 0 else done.passes < STEPS


def test_a_tighter_tolerance_takes_more_passes_and_comes_nearer():
    loose, tight = (serve(runner_of(Toy(tolerance)), call(1, 15))[0] for tolerance in (0.03, 1e-4))
    assert loose.passes < tight.passes < STEPS / 2
    assert abs(tight.result - by_hand(1)).max() < abs(loose.result - by_hand(1)).max() / 10


def paths(count):
    return [Path(SCHEDULE, np.zeros((4, 2), np.float32), None, None) for _ in range(count)]


def taught(costs, kept):
    planner = WindowPlanner(CostModel(costs, learns=False))
    for path in paths(60):
        planner.learn(path, 16, kept)
    return planner


def test_the_planner_goes_wide_where_rows_are_free_and_declines_where_it_does_not_pay():
    assert taught(FREE_ROWS, kept=8).windows(paths(1))[0] > 12
    assert taught(DEAR_ROWS, kept=8).windows(paths(1)) == [1]
    assert taught(FREE_ROWS, kept=1).windows(paths(1)) == [1]
    assert taught(FREE_ROWS, kept=8).windows(paths(MAX_ROWS)) == [1] * MAX_ROWS


def test_a_path_that_lags_gets_the_wider_window():
    ahead, behind, *others = paths(8)
    ahead.step = STEPS - 20
    windows = taught(FREE_ROWS, kept=8).windows([ahead, behind, *others])
    assert sum(windows) <= MAX_ROWS
    assert windows[0] < windows[1]


def test_a_request_that_raises_fails_alone():
    bad, good = serve(runner_of(Toy(0.003)), call(-1, 7), call(1, 7))
    assert str(bad.result) == "no such episode"
    np.testing.assert_allclose(good.result, by_hand(1), atol=0.003)


def test_a_path_that_is_not_finite_does_not_hold_its_batch_up():
    policy = Toy(0.003)
    bad, good = serve(runner_of(policy), call(0, 15, goal=np.inf), call(1, 15))
    assert not np.isfinite(bad.result).any()
    assert len(policy.rows) == good.passes < STEPS / 2


def test_a_cancelled_request_takes_no_more_rows():
    policy = Toy(0.003)
    runner = runner_of(policy)
    runner.add(cancelled := call(0, 7))
    runner.add(kept := call(1, 7))
    runner.step()
    runner.cancel(cancelled)
    serve(runner)
    assert policy.rows[:3] == [2, 16, 8]
    np.testing.assert_allclose(kept.result, by_hand(1), atol=0.003)


def test_only_requests_with_one_key_share_a_batch():
    policy = Toy(0.0)
    serve(runner_of(policy), call(0, 0), call(1, 0, task="stop"), call(2, 0))
    assert policy.rows == [2, 1]


def test_speculation_is_on_by_default_only_on_a_gpu_in_16_bits():
    placements = [("cuda", torch.bfloat16), ("cuda", torch.float32), ("cpu", torch.bfloat16)]
    assert [default_tolerance(torch.device(name), dtype) for name, dtype in placements] == [0.003, 0, 0]
