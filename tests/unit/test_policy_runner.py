"""Which robot goes first, and which is admitted, on made-up time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Clockwork, Rail
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.reference.policy import load

from vla_runtime.bench.fleet import modelled
from vla_runtime.bench.fleet.run import record
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.fleet import EngineFull, Fleet
from vla_runtime.engine.policy import PolicyRunner

MS = 10**6


def request(budget_ms=0, observation=None, prefix=None):
    observation, prefix = observation or Rail().observe(), np.empty((0, 2)) if prefix is None else prefix
    return ChunkRequest(
        request_id=0, episode=0, tick=0, observation=observation, prefix=prefix, budget_ns=budget_ms * MS
    )


def drain(runner):
    chunks = []
    while runner.busy:
        chunks += runner.step()
    return chunks


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in a server. On a busy machine two are many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def runner():
    return PolicyRunner(load())


@pytest.fixture(scope="module")
def recording(runner):
    return record(runner, "conveyor")


@settings(max_examples=10)
@given(st.lists(st.tuples(*(st.integers(0, most) for most in (300, 8, 400, 3))), min_size=2, max_size=12))
def test_each_chunk_in_a_batch_is_the_one_that_it_would_be_alone(runner, recording, robots):
    asked, chunks = {}, []
    for tick, steps, budget_ms, _ in robots:
        seen = recording.ticks[tick]
        session, one = runner.open_session(seen.task), request(budget_ms, seen, np.tile(seen.state[:5], (steps, 1)))
        (plain := runner.open_session(seen.task)).depth = 0
        asked[session] = one, np.concatenate([chunk.actions for chunk in runner.run(plain, one)])
    for (session, (one, _)), (*_, passes_before_next) in zip(asked.items(), robots, strict=True):
        runner.submit(session, one)
        chunks += [chunk for _ in range(passes_before_next) for chunk in runner.step()]
    chunks += drain(runner)
    for session, (_, alone) in asked.items():
        assert np.concatenate([chunk.actions for to, chunk in chunks if to is session]).tolist() == alone.tolist()


def test_the_robot_with_the_least_time_left_goes_first():
    runner = PolicyRunner(Clockwork(), clock=lambda: 0)
    budgets = {runner.open_session("go"): budget_ms for budget_ms in (200, 50, 400, 100)}
    for session, budget_ms in budgets.items():
        runner.submit(session, request(budget_ms))
    assert [budgets[session] for session, _ in drain(runner)] == [50, 100, 200, 400]


def test_the_urgent_robot_gets_the_deeper_drafts():
    runner, seen, passes = PolicyRunner(load(), clock=lambda: 0), Conveyor().observe(), []
    runner.plan_repeatably()
    sessions = [runner.open_session(seen.task) for _ in range(12)]
    for session in sessions:
        runner.submit(session, request(0 if session is sessions[-1] else 3000, seen, np.empty((0, 5))))
    for session, chunk in drain(runner):
        passes += [(sessions.index(session), chunk.passes)] * chunk.final
    (first, fewest), *others = passes
    assert first == 11
    assert fewest < min(count for _, count in others)


def test_a_robot_that_never_stops_asking_loses_its_urgency():
    runner = PolicyRunner(Clockwork(), clock=lambda: 0)
    greedy, modest = runner.open_session("go"), runner.open_session("go")
    runner.submit(modest, request(300))
    served = []
    for _ in range(12):
        runner.submit(greedy, request(0))
        served.append(runner.step()[0][0])
    assert served.index(modest) == 9


def test_urgency_starves_fewer_ticks_than_first_come_first_served(recording):
    """Summed over loads near the engine's limit, since one short run of a small fleet is chaotic."""
    urgent, in_order = [PolicyRunner(load()) for _ in range(3)], [PolicyRunner(load()) for _ in range(3)]
    for runner in in_order:
        runner.weights = modelled.first_come_first_served
    costs = [modelled.DeviceCosts(4, row_ms) for row_ms in (0.09, 0.1, 0.11)]
    ours, theirs = (
        sum(modelled.starved_share(runner, recording, 25, cost, 2) for runner, cost in zip(runners, costs, strict=True))
        for runners in (urgent, in_order)
    )
    assert ours < theirs


def test_admission_follows_the_measured_load():
    class Timed(Clockwork):
        now_ns, cost_ms = 0, 40

        def predict(self, observation, prefix):
            self.now_ns += self.cost_ms * MS
            return super().predict(observation, prefix)

    def fill(fleet):
        with pytest.raises(EngineFull):
            while True:
                sessions.append(fleet.admit(None, Layout.of(Rail.spec), "go")[1])
        return len(sessions)

    policy, sessions = Timed(), []
    runner = PolicyRunner(policy, clock=lambda: policy.now_ns)
    fleet = Fleet({"timed": runner})
    fleet.warm_up()
    assert fill(fleet) == 5  # 15% each
    policy.cost_ms = 20
    for _ in range(1000):
        fleet.submit(sessions[0], request())
        runner.step()
    assert fill(fleet) == 11
    policy.predict = lambda *_: setattr(policy, "now_ns", policy.now_ns + 20 * MS)  # faults, which leave the load alone
    for _ in range(1000):
        fleet.submit(sessions[0], request())
        runner.step()
    fleet.leave(sessions.pop())
    assert fill(fleet) == 11


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_prefix_is_completed_from_the_chunk_that_is_still_on_its_way(is_finished):
    runner = PolicyRunner(policy := Clockwork())
    session = runner.open_session("go")
    runner.submit(session, request())
    chunks = drain(runner) if is_finished else []
    later = replace(Rail().observe(), state=np.array([0.0, 3]))
    runner.submit(session, replace(request(0, later, np.array([[-3.0, 0]])), request_id=1, tick=3, prefix_steps=4))
    chunks += drain(runner)
    assert [(chunk.request_id, chunk.first_step) for _, chunk in chunks] == [(0, 0), (1, 4)]
    assert policy.prefixes[3] == [[-3, 0], [4, 0.5], [5, 0.5], [6, 0.5]]
