"""Who goes first, on made-up time."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import save_text_model
from toys import Clockwork, Rail
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.reference.policy import load

from vla_runtime.bench.fleet import modelled
from vla_runtime.bench.fleet.run import record
from vla_runtime.common.compatibility import Layout
from vla_runtime.config import Batching
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.engine import Engine
from vla_runtime.engine.fleet import EngineFull, Fleet
from vla_runtime.server.turns import Turns
from vla_runtime.text.engine import TextEngine
from vla_runtime.text.model import TextModel
from vla_runtime.text.settings import Settings

MS = 10**6


def request(budget_ms=0, observation=None, prefix=None):
    observation, prefix = observation or Rail().observe(), np.empty((0, 2)) if prefix is None else prefix
    return ChunkRequest(
        request_id=0, episode=0, tick=0, observation=observation, prefix=prefix, budget_ns=budget_ms * MS
    )


def drain(engine):
    pieces = []
    while engine.busy:
        pieces += engine.step()
    return pieces


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in a server. On a busy machine two are many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def engine():
    return Engine(load())


@pytest.fixture(scope="module")
def recording(engine):
    return record(engine, "conveyor")


@settings(max_examples=10)
@given(st.lists(st.tuples(*(st.integers(0, most) for most in (300, 8, 400, 3))), min_size=2, max_size=12))
def test_each_chunk_in_a_batch_is_the_one_that_it_would_be_alone(engine, recording, robots):
    asked, pieces = {}, []
    for tick, steps, budget_ms, _ in robots:
        seen = recording.ticks[tick]
        session, one = engine.open_session(seen.task), request(budget_ms, seen, np.tile(seen.state[:5], (steps, 1)))
        (plain := engine.open_session(seen.task)).depth = 0
        asked[session] = one, np.concatenate([piece.actions for piece in engine.run(plain, one)])
    for (session, (one, _)), (*_, passes_before_next) in zip(asked.items(), robots, strict=True):
        engine.submit(session, one)
        pieces += [piece for _ in range(passes_before_next) for piece in engine.step()]
    pieces += drain(engine)
    for session, (_, alone) in asked.items():
        assert np.concatenate([piece.actions for own, piece in pieces if own is session]).tolist() == alone.tolist()


def test_the_robot_with_the_least_time_left_goes_first():
    engine = Engine(Clockwork(), clock=lambda: 0)
    budgets = {engine.open_session("go"): budget_ms for budget_ms in (200, 50, 400, 100)}
    for session, budget_ms in budgets.items():
        engine.submit(session, request(budget_ms))
    assert [budgets[session] for session, _ in drain(engine)] == [50, 100, 200, 400]


def test_the_urgent_robot_gets_the_deeper_drafts():
    engine, seen, passes = Engine(load(), clock=lambda: 0), Conveyor().observe(), []
    engine.plan_repeatably()
    sessions = [engine.open_session(seen.task) for _ in range(12)]
    for session in sessions:
        engine.submit(session, request(0 if session is sessions[-1] else 3000, seen, np.empty((0, 5))))
    for session, piece in drain(engine):
        passes += [(sessions.index(session), piece.passes)] * piece.final
    (first, fewest), *others = passes
    assert first == 11
    assert fewest < min(count for _, count in others)


def test_a_robot_that_never_stops_asking_loses_its_urgency():
    engine = Engine(Clockwork(), clock=lambda: 0)
    greedy, modest = engine.open_session("go"), engine.open_session("go")
    engine.submit(modest, request(300))
    served = []
    for _ in range(12):
        engine.submit(greedy, request(0))
        served.append(engine.step()[0][0])
    assert served.index(modest) == 9


def test_urgency_starves_fewer_ticks_than_first_come_first_served(recording):
    """Summed over loads near the engine's limit, since one short run of a small fleet is chaotic."""
    urgent, in_order = [Engine(load()) for _ in range(3)], [Engine(load()) for _ in range(3)]
    for engine in in_order:
        engine.weights = modelled.first_come_first_served
    costs = [modelled.CostModel(4, row_ms) for row_ms in (0.09, 0.1, 0.11)]
    ours, theirs = (
        sum(modelled.starved_share(engine, recording, 25, own, 2) for engine, own in zip(engines, costs, strict=True))
        for engines in (urgent, in_order)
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
    fleet = Fleet({"timed": Engine(policy, clock=lambda: policy.now_ns)})
    fleet.warm_up()
    assert fill(fleet) == 5  # 15% each
    policy.cost_ms = 20
    for _ in range(1000):
        fleet.submit(sessions[0], request())
        fleet.step()
    assert fill(fleet) == 11
    policy.predict = lambda *_: setattr(policy, "now_ns", policy.now_ns + 20 * MS)  # faults, which leave the load alone
    for _ in range(1000):
        fleet.submit(sessions[0], request())
        fleet.step()
    fleet.leave(sessions.pop())
    assert fill(fleet) == 11


@pytest.mark.parametrize(("robots_busy", "share"), [(1.0, 0.2), (0.95, 0.2), (0.5, 0.5), (0.0, 1.0)])
def test_text_gets_the_slack_and_never_less_than_its_share(robots_busy, share):
    world = SimpleNamespace(text_ms=0, robots_ms=0, fleet=SimpleNamespace(busy=False), longest_wait_ms=0)

    def robots_step():
        assert not torch.is_inference_mode_enabled()
        due_ms = robots_busy * 100 * ((world.text_ms + world.robots_ms) // 100 + 1)  # their work comes in bursts
        world.robots_ms += world.robots_ms < due_ms
        world.fleet.busy = world.robots_ms < due_ms

    @torch.inference_mode()
    def text_step():
        for _ in range(30):  # layers
            turns.give_way()
            world.text_ms += 2

    world.step = robots_step
    turns = Turns(world, 0.2, lambda: (world.text_ms + world.robots_ms) / 1000)
    turns.texts = [SimpleNamespace(busy=True, step=text_step)]
    for _ in range(100):
        turns.step()
    turns.close()
    assert world.text_ms / (world.text_ms + world.robots_ms) == pytest.approx(share, abs=0.02)
    assert turns.text_clock() == pytest.approx(world.text_ms / 1000)


@pytest.mark.parametrize("portable", [False, True])
def test_robots_served_inside_a_pass_of_text_change_neither(engine, recording, tmp_path, portable):
    model, seen = TextModel.load(save_text_model(tmp_path), portable=portable), recording.ticks[20]
    one, chunks, outputs = replace(request(), observation=seen, prefix=np.empty((0, 5))), set(), []

    def serve():
        chunks.add(
            np.concatenate([piece.actions for piece in engine.run(engine.open_session(seen.task), one)]).tobytes()
        )
        pauses.append(None)

    for shared in (False, True):
        text, pauses = TextEngine(model, Batching()), []
        text.give_way_to(serve) if shared else serve()
        text.submit(job := text.prepare(text.prompter.raw("hello there"), Settings(max_tokens=6, speculation=0)))
        while text.jobs:
            text.step()
        outputs.append(job.token_ids)
    layers = model.runner.layer_count
    making_cache = layers if "compiled" in model.runner.path else 0
    assert (outputs[0], len(chunks), len(pauses)) == (outputs[1], 1, 6 * (layers + 1) + making_cache)
