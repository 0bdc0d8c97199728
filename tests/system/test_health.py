"""Every health check, while a policy or a model hangs, and after it."""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from foreign import Openpi, as_npy, groot_client
from processes import eventually
from stalls import POLICY_STALL, Stall, Stalling, answer, fetch, send, served_here
from tiny_models import save_text_model
from websockets.sync.client import connect

from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import DOWN_S, Member, Roster
from vla_runtime.common.addresses import Address
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.server import heartbeat
from vla_runtime.server.api.listener import Listener
from vla_runtime.server.loop import Loop
from vla_runtime.server.replicas import health
from vla_runtime.server.replicas.balancer import Balancer

ANY_PORT = "127.0.0.1:0"
OBSERVATION = {"state": np.zeros(1), "prompt": "go"}
WELL = 200, 200, "status"
STUCK = 503, 503, "error"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    ports = {"bind": ANY_PORT, "openpi": ANY_PORT, "groot": ANY_PORT}
    with served_here(policy="stalls:Stalling", model=folder, stuck_after_s=1, **ports) as ready:
        yield ready


@pytest.fixture
def model_stall(server, folder, monkeypatch):
    stall = Stall()
    model = server["services"][folder].runner.tokens.model
    run = model.run
    monkeypatch.setattr(model, "run", lambda *arguments: stall() or run(*arguments))
    return stall


def checks(server):
    with groot_client(server["groot"], as_npy, zmq.REQ) as groot:
        pong = groot.call("ping")
    return fetch(server["http"], "/health")[0], fetch(server["openpi"], "/healthz")[0], next(iter(pong))


@pytest.mark.parametrize(
    ("stuck_after_s", "chunk_s", "robots", "limit_s"),
    [(None, 0.01, 1, 10), (None, 20, 0, 60), (None, 20, 2, 120), (None, 20, 9, 240), (5, 20, 1, 5)],
)
def test_the_limit_allows_for_a_slow_policy_and_holds_for_each_step(
    monkeypatch, stuck_after_s, chunk_s, robots, limit_s
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: clock.now))
    runner = PolicyRunner(Stalling())
    runner.max_batch = 4
    runner.meter.start_from(chunk_s)
    runner.meter.robots = robots
    loop = Loop(SimpleNamespace(fleet=Fleet({"slow": runner}), receive=lambda: None), stuck_after_s=stuck_after_s)
    runner.meter.start_from(1000)  # What a hang teaches the meter must not hide the next one.
    for _ in range(3):
        loop.step()
        clock.now += limit_s - 0.1
        assert loop.heartbeat.trouble() is None
    clock.now += 0.2
    assert f"the limit is {limit_s}.0 s" in loop.heartbeat.trouble()


def test_a_policy_that_hangs_fails_every_check_until_it_returns(server):
    eventually(lambda: checks(server) == WELL)
    with connect(server["openpi"], proxy=None) as connection:
        robot = Openpi(connection)
        with POLICY_STALL.closed():
            robot.send(OBSERVATION)
            eventually(lambda: checks(server) == STUCK)
            error = json.loads(fetch(server["http"], "/health")[1])["error"]
            assert error["code"] == "engine_stuck"
            assert "the limit is 1.0 s" in error["message"]
        assert robot.receive().shape == (16, 1)
    eventually(lambda: checks(server) == WELL)


def test_a_model_that_hangs_fails_every_check_until_it_returns(server, folder, model_stall):
    with model_stall.closed():
        asked = send(server["http"], "/v1/completions", {"model": folder, "prompt": "a"})
        eventually(lambda: checks(server) == STUCK)
    assert answer(asked)[0] == 200
    eventually(lambda: checks(server) == WELL)


def test_the_front_door_passes_over_a_stuck_replica_until_it_returns(server, folder, model_stall, monkeypatch):
    monkeypatch.setattr(health, "ASK_EVERY_S", 0.2)
    roster = Roster()
    roster.members = [Member(0, None, Status(http=server["http"], api_key="key"), heard_at=time.monotonic() + 600)]
    roster.open = True
    request = {"model": folder, "prompt": "a"}
    with ExitStack() as stack:
        watch = stack.enter_context(health.HealthWatch(roster))
        door = stack.enter_context(Listener(Balancer(roster, watch, None, 8).app, Address("127.0.0.1", 0))).url
        with model_stall.closed():
            assert fetch(door, "/v1/completions", request)[0] == 503
            assert fetch(door, "/health")[0] == 503
            assert 'vla_replica_up{replica="0"} 0.0' in fetch(door, "/metrics")[1]
        eventually(lambda: fetch(door, "/health") == (200, '{"status": "ok", "replicas": 1}'))
        assert fetch(door, "/v1/completions", request)[0] == 200

        # A replica in a long step is silent on its robots' socket, and is not stuck.
        roster.members[0].heard_at = time.monotonic() - 2 * DOWN_S
        assert fetch(door, "/health")[0] == 200
