"""Policies without tokens: batches, each robot's memory, observation history, and layouts that are left open."""

from dataclasses import replace

import numpy as np
import pytest
from probes import own_loop
from toys import Rail

from vla_runtime import InputError, run_rollout
from vla_runtime.common.clock import VirtualClock
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.contracts import ChunkRequest, Observation, PolicySpec
from vla_runtime.control.controller import Pacing
from vla_runtime.control.history import History
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.protocol.client import served_policies
from vla_runtime.rollout.episodes import play
from vla_runtime.rollout.virtual_link import VirtualLink

MS = 10**6
OPEN = PolicySpec(rate_hz=0, action_names=("", ""), state_names=("", ""), cameras={}, chunk_steps=40)


class Counter:
    """Its first axis says how many chunks this robot has had. A call takes 20 ms, and 10 more for each robot."""

    def __init__(self, history_ticks: int = 0, replan_steps: int = 8):
        self.spec = replace(OPEN, history_ticks=history_ticks, replan_steps=replan_steps)
        self.batches, self.now_ns = [], 0

    def check_task(self, task):
        pass

    def new_memory(self):
        return []

    def predict_batch(self, requests, memories):
        self.batches.append(list(requests))
        self.now_ns += (20 + 10 * len(requests)) * MS
        if any(request.observation.task == "explode" for request in requests):
            raise RuntimeError("boom")
        for memory in memories:
            memory.append(None)
        return [np.full((40, 2), [len(memory), 0.0]) for memory in memories]


def served():
    policy = Counter()
    return policy, PolicyRunner(policy, clock=lambda: policy.now_ns)


def ask(runner, session, task="go", episode=0, budget_ms=1000, state=(0, 0)):
    seen = Observation(state=np.array(state), task=task)
    prefix = np.empty((0, 2))
    request = ChunkRequest(request_id=0, episode=episode, tick=0, observation=seen, prefix=prefix)
    runner.submit(session, replace(request, budget_ns=budget_ms * MS))


def test_robots_share_a_call_and_keep_their_own_memory():
    policy, runner = served()
    first, second = runner.open_session("go"), runner.open_session("go")
    counts = []
    for asks in ([(first, 0)], [(first, 0), (second, 0)], [(first, 1), (second, 0)]):
        for session, episode in asks:
            ask(runner, session, episode=episode)
        counts.append([chunk.actions[0, 0] for _, chunk in runner.step()])
    assert counts == [[1], [2, 1], [1, 2]]
    assert list(map(len, policy.batches)) == [1, 2, 2]


def test_one_robot_s_bad_request_costs_the_others_nothing():
    _, runner = served()
    for options in ({}, {"task": "explode"}, {"state": (np.nan, 0)}, {}):
        ask(runner, runner.open_session("go"), **options)
    faults = [chunk.fault and chunk.fault[:20] for _, chunk in runner.step()]
    assert faults == [None, "RuntimeError: boom", "InputError: The stat", None]


@pytest.mark.parametrize(
    ("budgets_ms", "sizes"),
    [
        ([500] * 8, [8]),
        ([55] + [500] * 7, [3, 5]),  # three take 50 ms
        ([0] + [500] * 7, [8]),  # late in any case
        ([55] + [101] * 7, [8]),  # saving one would make five late
    ],
)
def test_a_batch_is_as_large_as_the_deadlines_allow(budgets_ms, sizes):
    policy, runner = served()
    sessions = [runner.open_session("go") for _ in range(8)]
    for round_ms in ([1000], [1000] * 8, budgets_ms):
        policy.batches.clear()
        for session, budget_ms in zip(sessions, round_ms, strict=False):
            ask(runner, session, budget_ms=budget_ms)
        while runner.busy:
            runner.step()
    assert list(map(len, policy.batches)) == sizes


@pytest.mark.parametrize(("execution", "every"), [("sync", 30), ("async", 20)])
def test_the_policy_says_how_often_to_ask_and_gets_consecutive_ticks(execution, every):
    policy, clock = Counter(history_ticks=2, replan_steps=30), VirtualClock()
    link = VirtualLink(PolicyRunner(policy), "go", clock, 0, Layout.of(Rail.spec))
    list(play(Rail(), link, clock, Pacing(execution=execution), [0, 1]))
    ticks = [[seen.state[1] for seen in (*request.history, request.observation)] for (request,) in policy.batches]
    assert ticks == 2 * [[0, 0, 0], *([tick - 2, tick - 1, tick] for tick in range(every, 120, every))]


def test_in_stop_and_go_a_request_tells_how_many_steps_were_played():
    policy, clock = Counter(replan_steps=2), VirtualClock()
    link = VirtualLink(PolicyRunner(policy), "go", clock, 100 * MS, Layout.of(Rail.spec))
    list(play(Rail(), link, clock, Pacing(execution="sync"), [0]))
    ticks = [(request.tick, request.tick - request.slipped_ticks) for (request,) in policy.batches]
    assert ticks[:3] == [(0, 0), (5, 2), (10, 4)]


def test_history_survives_a_reused_buffer_and_a_missed_tick():
    history, buffer = History(3, every_tick=False), np.zeros((2, 2, 3), np.uint8)
    for tick in (1, 2, 4, 5):
        buffer[:] = tick
        history.look(tick, lambda: Observation(images={"top": buffer}, state=np.zeros(1)))
    assert [seen.images["top"].max() for seen in history.before(5)] == [2, 4, 4]


@pytest.mark.parametrize("frames", ["raw", "jpeg"])
def test_history_crosses_the_wire(endpoint, frames, caplog):
    assert served_policies(endpoint)["historian"].history_ticks == 2
    with own_loop(endpoint, rename_cameras={"top": "past"}, frames=frames) as probe:
        for _ in range(4):
            probe.runs()
    assert probe.moves()[-1][3:] == (1, 200)  # three readings, in order; the oldest one's pixel
    assert "does not say its rate. Make sure" in caplog.text


def test_what_a_policy_leaves_open_comes_from_the_robot():
    robot = Layout(rate_hz=50, action_names=("a", "b"), state_names=("a", "b"), cameras={"top": (4, 6), "side": (8, 8)})
    policy = replace(OPEN, cameras={"top": (0, 0)})
    assert check_robot(policy, robot) == PolicySpec(**vars(robot) | {"cameras": {"top": (4, 6)}}, chunk_steps=40)
    assert check_robot(replace(policy, state_names=()), robot).state_names == ("a", "b")
    for change, cause in [
        ({"action_names": ("a", "b", "c")}, r"axes: policy 2 unnamed values, robot \['a', 'b', 'c'\]"),
        ({"cameras": {"side": (8, 8)}}, "'top': 'any size'"),
        ({"cameras": {"top": (10**6, 8)}}, "sides of 1 to 4096"),
        ({"rate_hz": 0}, "rate must be from 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_robot(policy, replace(robot, **change))


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    ("options", "cause"), [({"replan": 3}, "Did you mean 'replan_steps'"), ({"replan_steps": "a"}, "whole number")]
)
def test_a_wrong_policy_option_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        run_rollout("test_batching:Counter", "toys:Rail", policy_options=options, clock="virtual")
